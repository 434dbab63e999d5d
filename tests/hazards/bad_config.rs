//! Config files as people save them, and as they get them wrong.

use std::fs;

use hotbay_test_support::{CPlugin, Fixture, Ran, Site};
use serde_json::json;

use crate::{Rig, assert_mentions, code};

#[test]
fn every_way_of_saving_reads_the_same() {
    let site = Site::new();
    let clean = "{\n  \"plugins\": {\n    \"cpu\": { \"config\": { \"threads\": 1, \"memory_limit_bytes\": 4000000 } }\n  }\n}\n";
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let variants = [
        clean.into(),
        format!("\u{feff}{clean}").into(),
        utf16(&format!("\u{feff}{}", clean.replace('\n', "\r\n"))),
        format!("// one\r\n/* two */{}", clean.replace("}\n  }", "}, // three\n  },")).into(),
        clean.replacen('{', "{ \"$schema\": \"../schemas/config.json\",", 1).into(),
        clean.replace("4000000", "4e6").into(),
    ];
    for bytes in variants {
        fs::write(site.path("config.json"), bytes).unwrap();
        let cpu = site.run(&["devices", "--json"]).exits(0).json()[0].clone();
        assert_eq!([&cpu["details"]["threads"], &cpu["total_memory"]], [1, 4_000_000]);
    }
    for empty in ["", " \r\n", "\u{feff}", "// nothing yet"] {
        fs::write(site.path("config.json"), empty).unwrap();
        site.run(&["devices"]).exits(0);
    }
}

#[test]
fn all_problems_are_named_at_once() {
    let site = Site::new();
    let text = r#"{
        "plugin_dir": [], "policy": "prefer_gpu", "timeout_seconds": "30", "drain_seconds": -1,
        "rescan_seconds": 1, "rescan_seconds": 2,
        "plugins": { "cpu": { "enable": true, "version": "newest", "sha256": ["abc"],
                              "config": { "thread": 2, "pool_bytes": -5, "debug_kernels": "yes" } } }
    }"#;
    fs::write(site.path("config.json"), text).unwrap();
    let ran = site.run(&["devices", "--json"]).exits(2);
    assert_eq!(code(&ran.json()), "bad-config");
    for words in [
        "config.json: 11 problems",
        "/plugin_dir: unknown key; did you mean \"plugin_dirs\"?",
        "/policy: \"prefer_gpu\" is not allowed; did you mean \"prefer-gpu\"?",
        "/timeout_seconds: \"30\" is not of type \"number\"",
        "/drain_seconds: -1 is less than",
        "/rescan_seconds: this key is repeated",
        "/plugins/cpu/enable: unknown key; did you mean \"enabled\"?",
        "/plugins/cpu/version: ",
        "/plugins/cpu/sha256/0: ",
        "/plugins/cpu/config/thread: unknown key; did you mean \"threads\"?",
        "/plugins/cpu/config/pool_bytes: ",
        "/plugins/cpu/config/debug_kernels: ",
    ] {
        assert!(ran.stderr.contains(words), "no {words} in\n{}", ran.stderr);
    }
}

#[test]
fn what_is_no_config_is_refused_at_once() {
    let site = Site::new();
    let cases: [(Vec<u8>, &str); 6] = [
        ("{\n  \"policy\": prefer-gpu\n}".into(), "line 2"),
        ("[]".into(), "not of type \"object\""),
        (b"{\"staging_dir\": \"caf\xe9\"}".into(), "UTF-8"),
        (format!("{}{}", "[".repeat(65), "]".repeat(65)).into(), "64 deep"),
        ("[".repeat(1 << 20).into(), "nesting"),
        (" ".repeat((1 << 20) + 1).into(), "1 MiB"),
    ];
    for (bytes, words) in cases {
        fs::write(site.path("config.json"), bytes).unwrap();
        assert_mentions(&site.run(&["list", "--json"]).exits(2).json(), words);
    }
    Ran::of(std::process::Command::new("mkfifo").arg(site.path("fifo"))).exits(0);
    for path in ["absent.json", "plugins", "fifo"] {
        assert_mentions(&site.run(&["list", "--json", "--config", path]).exits(2).json(), path);
    }
}

#[test]
fn bad_config_for_the_gpu_never_falls_back_to_the_cpu() {
    let site = Site::with_cpu();
    site.install("libgpu.so", &Fixture::gpu(1).bytes());
    // The schema refuses the first, and the plugin's own check the second.
    for dial in [json!("high"), json!(101)] {
        site.configure(json!({ "plugins": { "gpu": { "config": { "dial": dial } } } }));
        let events = site.run(&["run", "--once", "--json"]).exits(2).events();
        assert_eq!(code(events.last().unwrap()), "bad-config");
        assert!(events.iter().all(|event| event["event"] != "fallback"));
        let best = site.builder().start().and_then(|host| host.accelerators().best());
        assert_eq!(*best.unwrap_err().code(), hotbay::Code::BAD_CONFIG);
    }
}

#[test]
fn a_section_for_an_absent_plugin_is_a_warning() {
    let site = Site::new();
    site.configure(json!({ "plugins": { "cpus": { "config": { "anything": 1 } } } }));
    for command in ["list", "devices"] {
        let log = site.run(&[command]).exits(0).stderr;
        assert!(
            log.contains("WARN") && log.contains("\"cpus\"") && log.contains("did you mean"),
            "{log}"
        );
    }
}

#[test]
fn a_bad_edit_leaves_the_old_settings() {
    let pinned = json!({ "plugins": { "fix": { "version": "=1.1.0" } } });
    let mut rig = Rig::fixture(pinned, |_| Fixture::new(1));
    rig.site.install("newer.so", &Fixture::new(2).bytes());
    let file = rig.site.path("config.json");
    for edit in
        [Some("{ \"plugins\": "), Some(r#"{"plugins": {"fix": {"config": {"dial": -1}}}}"#), None]
    {
        edit.map_or_else(
            || fs::remove_file(&file).unwrap(),
            |text| rig.site.put(&file, text.as_bytes()),
        );
        assert_eq!(code(&rig.events.expect("error")), "bad-config");
        assert_eq!(*rig.host.reload("fix").unwrap_err().code(), hotbay::Code::BAD_CONFIG);
        assert_eq!((rig.answer(), rig.host.status().config_error.is_some()), (1, true));
    }
    rig.site.configure(json!({}));
    rig.swaps_to(2);
    assert_eq!(rig.host.status().config_error, None);
}

#[test]
fn folders_come_from_the_flag_then_the_environment_then_the_config_and_never_the_current_one() {
    let site = Site::new();
    let places = ["flag", "plugins", "etc/beside", "home/.local/share/hotbay/plugins", ""];
    for (answer, dir) in (1..).zip(places) {
        fs::create_dir_all(site.path(dir)).unwrap();
        fs::write(site.path(dir).join("libx.so"), CPlugin::new(answer).bytes()).unwrap();
    }
    let found = |args: &[&str], variables: &[(&str, &str)]| {
        let mut command = site.command(&[&["list", "--json", "--no-builtin"], args].concat());
        let list = Ran::of(command.envs(variables.iter().copied())).exits(0).json();
        list.as_array()
            .unwrap()
            .iter()
            .map(|file| file["version"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    fs::write(site.path("etc/config.json"), r#"{"plugin_dirs": ["beside"]}"#).unwrap();
    let config = ["--config", "etc/config.json"];
    assert_eq!(found(&["--plugins", "flag", "--plugins", "etc/beside"], &[]), ["1.1.0", "1.3.0"]);
    assert_eq!(found(&config, &[("HOTBAY_PLUGINS", ":plugins:")]), ["1.2.0"]);
    assert_eq!(found(&config, &[("HOTBAY_PLUGINS", "")]), ["1.3.0"]);
    assert_eq!(found(&[], &[("HOTBAY_PLUGINS", ""), ("HOTBAY_CONFIG", "")]), ["1.4.0"]);
    fs::create_dir_all(site.path("home/.config/hotbay")).unwrap();
    fs::write(site.path("home/.config/hotbay/config.json"), r#"{"plugin_dirs": []}"#).unwrap();
    assert_eq!(found(&[], &[("HOTBAY_PLUGINS", ""), ("HOTBAY_CONFIG", "")]), [""; 0]);
}
