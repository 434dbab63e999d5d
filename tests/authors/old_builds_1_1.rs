//! What release 1.1 added goes on working. `tests/frozen/1.1` holds it.

#[path = "../frozen/1.1/program.rs"]
mod program;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::{
    CheckingGlobals, check_layout_compatibility_with_globals,
};
use hotbay::plugin_api::abi;
use hotbay::{Code, Host, State, args};
use hotbay_frozen_1_1::abi as old;
use hotbay_test_support::{Fixture, Ran, Site, built_library};
use serde_json::{Value, json};

use crate::builds::repository;
use crate::old_builds::old_c_plugin;

fn frozen(path: &str) -> PathBuf {
    repository("tests/frozen/1.1").join(path)
}

fn old_op_plugin(site: &Site) -> Vec<u8> {
    let mut cc = Command::new("cc");
    Ran::of(cc.args(["-shared", "-fPIC", "-o"]).arg(site.path("op.so")).arg(frozen("c/op.c")))
        .exits(0);
    fs::read(site.path("op.so")).unwrap()
}

#[test]
fn its_program_runs() {
    let site = Site::new();
    fs::write(site.path("bias"), [1.0_f32, 2.0].map(f32::to_ne_bytes).concat()).unwrap();
    program::run(site.builder().builtin(true), &site.path("bias")).unwrap();
}

/// The host compares a Rust plugin's tables so.
#[test]
fn its_tables_have_todays_layouts() {
    fn agree<Host: StableAbi, Plugin: StableAbi>() -> bool {
        check_layout_compatibility_with_globals(
            Host::LAYOUT,
            Plugin::LAYOUT,
            &CheckingGlobals::new(),
        )
        .is_ok()
    }
    assert!(agree::<abi::CallTable, old::CallTable>());
    assert!(agree::<abi::FenceTable, old::FenceTable>());
    assert!(agree::<abi::ImportTable, old::ImportTable>());
    assert!(agree::<abi::PoolTable, old::PoolTable>());
    assert!(agree::<abi::ThreadsTable, old::ThreadsTable>());
    assert!(!agree::<abi::FenceTable, old::ImportTable>());
}

#[test]
fn its_op_plugin_serves_from_a_bundle_that_has_its_old_hash() {
    for site in [Site::new(), Site::isolated()] {
        let bundle = site.plugin("acme.hotbay");
        fs::create_dir_all(bundle.join("data")).unwrap();
        fs::write(bundle.join("libacme.so"), old_op_plugin(&site)).unwrap();
        std::os::unix::fs::symlink("../libacme.so", bundle.join("data/link")).unwrap();
        let hash =
            Ran::of(Command::new("sh").arg(frozen("bundle-hash.sh")).current_dir(&bundle)).exits(0);
        site.configure(json!({ "plugins": { "acme": { "sha256": [hash.stdout[..64]] } } }));

        let host = site.builder().builtin(true).start().unwrap();
        let context = host.accelerators().best().unwrap().create_context().unwrap();
        let (stream, op) =
            (context.create_stream().unwrap(), context.op("acme.scale/1", json!({})));
        let (x, mut out) = (stream.upload(&[1.5_f32]).unwrap(), stream.alloc::<f32>(1).unwrap());
        stream.call(&op.unwrap(), args![&x, &mut out]).unwrap();
        assert_eq!(stream.download(&out).unwrap(), [3.0]);
    }
}

#[test]
fn its_quarantine_records_are_read_whole_and_hold() {
    let records: Vec<_> = fs::read_dir(frozen("quarantine")).unwrap().flatten().collect();
    assert_eq!(records.len(), 2);
    for record in records {
        let site = Site::new();
        site.configure(json!({ "state_dir": "old-state" }));
        site.install("libacme.so", &fs::read(old_c_plugin(&site)).unwrap());
        let files = || site.run(&["list", "--json", "--no-builtin"]).exits(0).json();
        let hash = files()[0]["sha256"].as_str().unwrap().to_owned();
        let text = fs::read_to_string(record.path()).unwrap().replace("HASH", &hash);
        let name = record.file_name().to_str().unwrap().replace("HASH", &hash);
        fs::create_dir_all(site.path("old-state/quarantine")).unwrap();
        fs::write(site.path("old-state/quarantine").join(name), &text).unwrap();
        // With no other build, a quarantined one would load as a last resort.
        site.install(
            "libother.so",
            &Fixture::new(0)
                .manifest("id", json!("acme"))
                .manifest("version", json!("0.0.1"))
                .bytes(),
        );
        assert_eq!(files()[0]["error"]["code"], Code::QUARANTINED.as_str());

        let (mut stored, listed): (Value, _) = (
            serde_json::from_str(&text).unwrap(),
            site.run(&["quarantine", "list", "--json"]).exits(0).json(),
        );
        stored.as_object_mut().unwrap().remove("format");
        assert!(
            stored.as_object().unwrap().iter().all(|(key, value)| listed[0][key] == *value),
            "{listed}"
        );
    }
}

#[test]
fn its_config_is_taken_whole() {
    let site = Site::with_cpu();
    site.install("libhotbay_cuda.so", &fs::read(built_library("hotbay_cuda")).unwrap());
    fs::copy(frozen("config.json"), site.path("old.json")).unwrap();
    let builder = Host::builder().probe_command(hotbay_test_support::hotbay_path(), &[]);
    let host = builder
        .config_file(site.path("old.json"))
        .builtin(false)
        .auto_start(false)
        .start()
        .unwrap();
    host.reload("cpu").unwrap();
    let [cpu, cuda] = &host.status().plugins[..] else { panic!("there are two plugins") };
    assert!(cpu.worker_pid.is_some() && cpu.probation_left.is_none());
    assert_eq!(cuda.state, State::Discovered);
}

/// A host refuses a provider whose signature differs, so another author's plugin relies on these.
#[test]
fn a_provider_of_its_bundled_ops_is_admitted_beside_todays() {
    let site = Site::with_cpu();
    site.install("libattention.so", &fs::read(built_library("hotbay_attention")).unwrap());
    let mut ops: Value = serde_json::from_slice(&fs::read(frozen("ops.json")).unwrap()).unwrap();
    let refusal = |ops: &Value| {
        fs::write(
            site.path("libother.so"),
            Fixture::new(1).manifest("named_ops", ops.clone()).bytes(),
        )
        .unwrap();
        site.builder().install(site.path("libother.so")).err().map(|error| error.code().clone())
    };
    assert_ne!(refusal(&ops), Some(Code::SIGNATURE_MISMATCH));
    ops[0]["constraints"] = json!([]);
    assert_eq!(refusal(&ops), Some(Code::SIGNATURE_MISMATCH));
}
