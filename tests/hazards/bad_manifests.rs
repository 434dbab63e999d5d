//! A manifest is data from a stranger.

use std::net::TcpListener;

use hotbay_test_support::{CPlugin, Site};
use serde_json::{Value, json};

use crate::bad_files::leaves_trace;
use crate::{assert_mentions, code, list, listed};

fn nested(depth: usize) -> Value {
    (0..depth).fold(json!(0), |inner, _| json!([inner]))
}

#[test]
fn each_fault_is_refused_before_any_code_runs() {
    let site = Site::new();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/schema.json", listener.local_addr().unwrap());
    let plugin = || CPlugin::new(1).define("CONSTRUCTOR", &leaves_trace(&site));
    let schema = |schema| plugin().manifest("config_schema", schema);
    let cases = [
        (plugin().manifest("abi", json!(2)), "abi-mismatch", "ABI 2, and this host speaks ABI 1"),
        (
            plugin().manifest("abi", json!(2)).manifest("id", json!(7)),
            "abi-mismatch",
            "upgrade hotbay",
        ),
        (plugin().manifest("abi", json!(0)), "abi-mismatch", "upgrade the plugin"),
        (plugin().manifest("id", json!("../../etc")), "bad-manifest", "the id"),
        (plugin().manifest("id", json!("")), "bad-manifest", "the id"),
        (plugin().manifest("version", json!("1.2")), "bad-manifest", "version"),
        (plugin().manifest_text("{\"abi\": 1"), "bad-manifest", "EOF"),
        (plugin().manifest_text("[1, \"plain\", \"1.0.0\"]"), "bad-manifest", "object"),
        (plugin().manifest("description", json!("x".repeat(1 << 20))), "bad-manifest", "1 MiB"),
        (plugin().manifest("deep", nested(64)), "bad-manifest", "64"),
        (plugin().manifest_text("[".repeat(100_000)), "bad-manifest", "limit"),
        (schema(json!({ "type": "sandwich" })), "bad-manifest", "config_schema"),
        (schema(json!({ "$ref": url })), "bad-manifest", &url),
        (schema(json!({ "$schema": url })), "bad-manifest", "config_schema"),
        (
            schema(json!({ "items": { "$ref": "file:///dev/zero" } })),
            "bad-manifest",
            "file:///dev/zero",
        ),
        (
            plugin().manifest("capabilities", json!({ "platforms": ["plan9"] })),
            "wrong-architecture",
            "plan9",
        ),
    ];
    for (index, (plugin, ..)) in cases.iter().enumerate() {
        site.install(&format!("{index}.so"), &plugin.bytes());
    }
    let list = list(&site);
    for (index, (_, expected, words)) in cases.iter().enumerate() {
        let file = listed(&list, &format!("{index}.so"));
        assert_eq!(code(file), *expected, "{file}");
        assert_mentions(file, words);
    }
    assert!(!site.path("ran").exists());
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "a schema was fetched");
}

#[test]
fn what_is_merely_unknown_loads() {
    let site = Site::new();
    let text = json!({
        "abi": 1, "id": "plain", "version": "1.0.0", "deep": nested(63), "swap": "teleport",
        "capabilities": { "data_types": ["f8"], "mind_reading": true },
    });
    site.install(
        "libx.so",
        &CPlugin::new(1).manifest_text(format!("\u{feff}{text}\0\0\0")).bytes(),
    );
    assert_eq!(list(&site)[0]["state"], "running");
    assert_eq!(site.run(&["inspect", "--json", "plugins/libx.so"]).exits(0).json(), text);
}

#[test]
fn a_schema_that_refers_to_itself_ends() {
    let site = Site::new();
    let endless = json!({ "allOf": [{ "$ref": "#" }, { "$ref": "#" }], "properties": { "a": { "$ref": "#", "default": {} } } });
    site.install("libx.so", &CPlugin::new(1).manifest("config_schema", endless).bytes());
    let ran = site.run(&["list", "--json", "--no-builtin"]);
    assert!(matches!(ran.code, Some(0 | 2)), "{ran:?}");
}

#[test]
fn control_characters_stay_text() {
    let site = Site::new();
    let nasty = "a\u{1b}[2J\"b\"\n\u{9b}c\u{7}";
    let plugin =
        CPlugin::new(1).manifest("name", json!(nasty)).manifest("description", json!(nasty));
    site.install("lib\u{1b}[1m.so", &plugin.bytes());
    site.install(
        "bad\u{1b}[1m.so",
        &plugin.manifest("capabilities", json!({ "platforms": [nasty] })).bytes(),
    );
    let inspect = ["inspect", "plugins/lib\u{1b}[1m.so"];
    for args in [
        &inspect[..],
        &["inspect", "no\u{1b}[1m.so"],
        &["list"],
        &["devices"],
        &["doctor"],
        &["run", "--once"],
    ] {
        for json in [&[][..], &["--json"]] {
            let ran = site.run(&[args, json].concat());
            assert_ne!(ran.stdout.len() + ran.stderr.len(), 0);
            assert!(
                !(ran.stdout.clone() + &ran.stderr).contains(|c: char| c.is_control() && c != '\n'),
                "{ran:?}"
            );
        }
    }
    assert_eq!(site.run(&[&inspect[..], &["--json"]].concat()).json()["name"], nasty);
}

#[test]
fn the_config_decides_what_is_admitted() {
    let site = Site::with_cpu();
    for answer in [1, 2, 3] {
        site.install(&format!("{answer}.so"), &CPlugin::new(answer).bytes());
    }
    let states = |plain: Value| {
        site.configure(json!({ "plugins": { "plain": plain } }));
        let list = list(&site);
        ["1.so", "2.so", "3.so"].map(|name| listed(&list, name)).map(|file| {
            format!("{} {}", file["state"].as_str().unwrap(), code(file)).trim().to_owned()
        })
    };
    assert_eq!(states(json!({})), ["shadowed", "shadowed", "running"]);
    assert_eq!(
        states(json!({ "version": "<1.3" })),
        ["shadowed", "running", "rejected version-not-allowed"]
    );
    assert_eq!(states(json!({ "enabled": false })), ["disabled"; 3]);
    assert_eq!(states(json!({ "requires": ["f64"] })), ["rejected missing-capability"; 3]);

    // The manifest has JIT, and the device turns out not to.
    site.configure(
        json!({ "plugins": { "cpu": { "requires": ["jit"], "config": { "compiler": null } } } }),
    );
    assert_eq!(code(listed(&list(&site), "libhotbay_cpu.so")), "missing-capability");
}

#[test]
fn a_schema_whose_work_doubles_at_each_level_is_refused_however_it_refers() {
    /// `level` makes a part from the part that refers to the next.
    fn doubling(to: fn(usize) -> String, level: fn(Value) -> Value) -> Value {
        let mut parts = json!({ "d 40": { "$anchor": "d40", "required": ["q"] } });
        for n in 0..40 {
            parts[format!("d {n}")] = level(json!({ "$ref": to(n + 1) }));
            parts[format!("d {n}")]["$anchor"] = json!(format!("d{n}"));
        }
        json!({ "$ref": to(0), "$defs": parts })
    }
    let pointer = |n| format!("#/$defs/d%20{n}");
    let deep = (0..40).fold(json!({}), |inner, _| json!({ "a": inner }));
    let recursive = json!({ "properties": { "a": { "anyOf": [{ "$ref": "#" }, { "$ref": "#" }] } }, "required": ["q"] });
    let cases = [
        (doubling(pointer, |next| json!({ "anyOf": [next, next] })), json!({}), "bad-manifest"),
        (
            doubling(|n| format!("#d{n}"), |next| json!({ "allOf": [next, next] })),
            json!({}),
            "bad-manifest",
        ),
        (doubling(pointer, |next| json!({ "if": next, "else": next })), json!({}), "bad-manifest"),
        (
            doubling(pointer, |next| json!({ "allOf": [next], "unevaluatedProperties": false })),
            json!({}),
            "bad-manifest",
        ),
        // These double only with a config that is as deep.
        (
            doubling(
                pointer,
                |next| json!({ "properties": { "a": next }, "patternProperties": { "a": next } }),
            ),
            deep.clone(),
            "bad-config",
        ),
        (recursive, deep, "bad-config"),
    ];
    let run = |schema: &Value, config: &Value| {
        let site = Site::new();
        site.install("libx.so", &CPlugin::new(1).manifest("config_schema", schema.clone()).bytes());
        site.configure(json!({ "plugins": { "plain": { "config": config } } }));
        // A runaway must not take the machine with it.
        let limited = ["sh", "-c", r#"ulimit -v 4000000; exec "$0" "$@""#];
        hotbay_test_support::Ran::of(
            &mut site.wrapped(&limited, &["list", "--json", "--no-builtin"]),
        )
        .json()
    };
    for (schema, config, expected) in cases {
        let printed = run(&schema, &config);
        let refusal = printed.get(0).unwrap_or(&printed);
        assert_eq!(code(refusal), expected, "{printed}");
        assert_mentions(refusal, "more than 100000 steps");
    }
    let wide = doubling(pointer, |next| json!({ "properties": { "a": next, "b": next } }));
    assert_eq!(run(&wide, &json!({ "a": { "b": {} } }))[0]["state"], "running");
}
