//! The command's output, for people and for programs.

use std::process::{Command, Stdio};

use hotbay_test_support::{CPlugin, Fixture, Ran, Site, hotbay_path};
use serde_json::{Value, json};

#[test]
fn run_once_takes_the_plugin_file_through_every_state() {
    let site = Site::with_cpu();
    let events = site.run(&["run", "--once", "--json"]).exits(0).events();
    let named = |name: &'static str| events.iter().filter(move |event| event["event"] == name);
    let states: Vec<_> = named("state").map(|event| event["to"].as_str().unwrap()).collect();
    assert_eq!(
        states.join(" "),
        "loading loaded initializing initialized starting running stopping stopped unloading unloaded"
    );
    assert_eq!(events[0]["reason"], json!(site.plugin("libhotbay_cpu.so")));
    assert_eq!(named("ready").next().unwrap()["devices"], json!(["cpu:0"]));
    assert!(named("checked").next().unwrap()["answers"].as_u64() > Some(80));
    assert!(named("metrics").next().unwrap()["metrics"]["calls"].as_u64() > Some(80));
    assert_eq!(named("retained").count(), 0);

    let text = site.run(&["run", "--once"]).exits(0).stdout;
    assert_eq!(text.lines().count(), events.len());
    assert!(text.contains("starting -> running") && text.contains("right answers"), "{text}");
}

#[test]
fn the_built_in_backend_serves_when_there_is_no_file() {
    let site = Site::new();
    let list = site.run(&["list", "--json"]).exits(0).json();
    assert_eq!(
        list,
        json!([{ "path": null, "id": "cpu", "version": env!("CARGO_PKG_VERSION"), "sha256": null, "state": "running", "error": null }])
    );
    let cpu = site.run(&["devices", "--json"]).exits(0).json()[0].clone();
    assert_eq!([&cpu["id"], &cpu["plugin"], &cpu["kind"]], ["cpu:0", "cpu", "cpu"]);
    assert!(
        cpu["default"] == true
            && cpu["total_memory"].as_u64() > Some(0)
            && cpu["capabilities"]["jit"] == true
    );
    let table = site.run(&["devices"]).exits(0).stdout;
    let columns: Vec<_> = table
        .lines()
        .zip(["MEMORY", cpu_memory_start(&table)])
        .map(|(line, cell)| line.find(cell))
        .collect();
    assert!(columns[0] == columns[1] && table.contains("iB"), "{table}");
    site.run(&["run", "--once", "--no-builtin"]).exits(1);
}

fn cpu_memory_start(table: &str) -> &str {
    table.lines().nth(1).unwrap().split_whitespace().nth(2).unwrap()
}

#[test]
fn the_whole_schema_has_each_plugins_in_its_place() {
    let site = Site::with_cpu();
    let own = json!({ "properties": { "level": { "$ref": "#/$defs/level" } }, "$defs": { "level": { "type": "integer" } } });
    site.install(
        "libfix.so",
        &Fixture::new(1).manifest("config_schema", own.clone()).fault("validate", "abort").bytes(),
    );
    site.configure(json!({ "plugins": { "cpu": { "config": { "threads": "a mistake that it helps to mend" } } } }));
    assert_eq!(site.run(&["schema", "fix"]).exits(0).json(), own);
    site.run(&["schema", "nope"]).exits(2);
    let validator = jsonschema::validator_for(&site.run(&["schema"]).exits(0).json()).unwrap();
    let accepts = |id: &str, config: Value| {
        validator.is_valid(&json!({ "plugins": { id: { "config": config } } }))
    };
    assert!(
        accepts("cpu", json!({ "threads": 2 }))
            && accepts("fix", json!({ "level": 1 }))
            && accepts("other", json!({ "x": 1 }))
    );
    assert!(!accepts("cpu", json!({ "thread": 2 })) && !accepts("fix", json!({ "level": "1" })));
}

#[test]
fn the_doctor_names_the_cause_and_the_next_step() {
    let site = Site::with_cpu();
    let next = |args: &[&str], status| {
        site.run(&[&["doctor", "--json"], args].concat()).exits(status).json()["next"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(next(&[], 0).contains(site.path("plugins").to_str().unwrap()));
    site.install("libgpu.so", &Fixture::gpu(1).fault("validate", "no-driver").bytes());
    assert!(next(&["--policy", "require-gpu"], 1).starts_with("follow the script"));
    let text =
        hotbay_test_support::Ran::of(site.command(&["doctor"]).env("CUDA_VISIBLE_DEVICES", "-1"))
            .exits(0)
            .stdout;
    for words in [
        "searched",
        "libgpu.so",
        "no-driver",
        "cpu:0",
        "CUDA driver library",
        "\"-1\"",
        "Next: follow the script",
    ] {
        assert!(text.contains(words), "no {words} in\n{text}");
    }
    site.install("libgpu.so", &Fixture::gpu(1).bytes());
    assert_eq!(next(&[], 0), "nothing; gpu:0 is in use.");
    assert!(next(&["--policy", "cpu-only"], 0).contains("cpu-only"));
    site.configure(json!({ "plugins": { "gpu": { "enabled": false } } }));
    assert!(next(&[], 0).contains("/plugins/gpu/enabled"));
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    let site = Site::new();
    for args in [
        &["run"][..],
        &["run", "--json"],
        &["list"],
        &["devices", "--json"],
        &["schema"],
        &["doctor"],
        &["completions", "bash"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = site
            .command(args)
            .stdout(writer)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
            .wait_with_output()
            .unwrap();
        assert_eq!(
            (output.status.code(), &*String::from_utf8_lossy(&output.stderr)),
            (Some(0), ""),
            "{args:?}"
        );
    }
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(
        site.command(&["schema"]).stdout(full).stderr(Stdio::null()).status().unwrap().code(),
        Some(1)
    );
}

#[test]
fn bench_reports_the_benchmarks_that_were_asked_for() {
    let site = Site::with_cpu();
    let results = site.run(&["bench", "--json", "--only", "4mib"]).exits(0).json();
    assert_eq!(
        (results.as_array().unwrap().len(), &results[0]["name"]),
        (1, &json!("swap-pause-4mib"))
    );
    assert!(results[0]["median_seconds"].as_f64() > Some(0.0));
    assert!(site.run(&["bench", "--only", "nothing"]).exits(2).stderr.contains("call-bare"));

    let names = [
        "call-bare",
        "call-host",
        "call-shared-2-threads",
        "call-shared-10-streams",
        "matmul-f64-64",
        "launch-and-wait",
        "start-warm",
    ];
    let flags = names.map(|name| format!("--only={name}"));
    let args: Vec<_> =
        ["bench", "--json"].into_iter().chain(flags.iter().map(AsRef::as_ref)).collect();
    let results = site.run(&args).exits(0).json();
    let found: Vec<_> = results.as_array().unwrap().iter().map(|row| &row["name"]).collect();
    assert_eq!(found, names);
    assert_eq!(results[4]["flops"], 2 * 64 * 64 * 64);
}

#[test]
fn bench_leaves_out_what_a_device_lacks_and_fails_on_a_wrong_result() {
    let site = Site::new();
    site.install("libplain.so", &CPlugin::new(1).bytes());
    let ran = site.run(&["bench", "--json", "--no-builtin", "--only", "matmul-f32-64"]).exits(1);
    assert_eq!(ran.json()["error"]["code"], "unsupported");
    assert!(ran.stderr.contains("matmul-f32-64 was left out"), "{ran:?}");

    let ran = site.run(&["bench", "--no-builtin", "--only", "beside", "--only", "shared"]).exits(1);
    for name in
        ["call-shared-10000-streams", "request-beside-queue", "request-beside-queue-swapping"]
    {
        assert!(ran.stderr.contains(&format!("{name} was left out")), "{ran:?}");
    }

    // It passes its known answers, and goes wrong later.
    site.install("libfix.so", &Fixture::new(1).fault_after(100, "arithmetic", "fault").bytes());
    let ran = site.run(&["bench", "--device", "fix:0", "--only", "call-host"]).exits(1);
    assert!(ran.stderr.contains("call-host: the sum is wrong"), "{ran:?}");
}

#[test]
fn wrong_usage_exits_with_2() {
    let site = Site::new();
    for args in [
        &["frobnicate"][..],
        &["run", "--policy", "fast"],
        &["run", "--resident", "1GiB"],
        &["run", "--listen", "nonsense"],
        &[],
    ] {
        assert_ne!(site.run(args).exits(2).stderr, "");
    }
    assert!(site.run(&["completions", "zsh"]).exits(0).stdout.contains("--no-builtin"));
}

#[test]
fn doctor_points_to_plugins_that_a_build_left_beside_the_command() {
    let site = Site::new();
    let (command, plugin) = (site.path("hotbay"), site.path("libfix.so"));
    // By another process, so that no thread here forks while the copy is open for writing.
    Ran::of(Command::new("cp").arg(hotbay_path()).arg(&command)).exits(0);
    let next = || {
        let mut doctor = Command::new(&command);
        doctor
            .args(["doctor", "--json"])
            .envs(site.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
        Ran::of(&mut doctor).exits(0).json()["next"].as_str().unwrap().to_owned()
    };
    assert!(!next().contains("--plugins"));
    std::fs::write(plugin, Fixture::gpu(1).bytes()).unwrap();
    assert!(next().contains("are not searched; pass `--plugins "));
}
