//! A process holds one library for each soname, so a build may not get the one that it brings.

use std::fs;
use std::path::PathBuf;

use hotbay::{Code, Host};
use hotbay_test_support::{
    CPlugin, Events, Running, Shipment, Site, answer_of, seal, stay_in_process, stream_on,
};
use serde_json::json;

use crate::{Rig, assert_mentions, code, listed};

fn site() -> Site {
    stay_in_process("each worker loads the libraries anew");
    Site::new()
}

fn is_up_to_date(host: &Host, id: &str) -> bool {
    let (metrics, start) =
        (host.status().to_prometheus(), format!("hotbay_plugin_up_to_date{{plugin=\"{id}\"}}"));
    let line = metrics.lines().find(|line| line.starts_with(&start)).unwrap();
    line.ends_with(" 1")
}

/// Makes a bundle aside, and moves it in.
fn drop_in(site: &Site, name: &str, shipment: &Shipment) {
    fs::rename(shipment.write_sealed(&site.path(name)), site.plugin(name)).unwrap();
}

#[test]
fn a_bundle_with_other_bytes_under_a_loaded_soname_waits_for_one_of_the_ways_out() {
    let site = site();
    drop_in(&site, "1.hotbay", &Shipment::new(1, "libheld.so.1", 1));
    let mut rig = Rig::start(site, "plain:0");
    drop_in(&rig.site, "2.hotbay", &Shipment::new(2, "libheld.so.1", 2));
    let refusal = rig.events.expect("swap-failed");
    assert_eq!((code(&refusal), rig.answer()), ("restart-required", 1));
    for words in ["2.hotbay/lib/libheld", "1.hotbay/lib/libheld", "restart", "isolation", "soname"]
    {
        assert_mentions(&refusal, words);
    }
    assert!(!is_up_to_date(&rig.host, "plain"));

    drop_in(&rig.site, "3.hotbay", &Shipment::new(3, "libheld.so.2", 3));
    rig.events.expect("swapped");
    assert!(rig.answer() == 3 && is_up_to_date(&rig.host, "plain"));
    drop_in(&rig.site, "4.hotbay", &Shipment::new(4, "libheld.so.2", 4));
    rig.events.expect("swap-failed");
    rig.site.configure(json!({ "isolation": "process" }));
    rig.events.expect("swapped");
    assert!(rig.answer() == 4 && is_up_to_date(&rig.host, "plain"));
}

#[test]
fn a_build_that_lacks_its_library_does_not_borrow_the_last_ones() {
    let site = site();
    drop_in(&site, "1.hotbay", &Shipment::new(1, "liblent.so.1", 1));
    let mut rig = Rig::start(site, "plain:0");
    let next = Shipment::new(2, "liblent.so.1", 2).write(&rig.site.path("2.hotbay"));
    fs::remove_file(next.join("lib/liblent.so.1")).unwrap();
    seal(&next);
    fs::rename(next, rig.site.plugin("2.hotbay")).unwrap();
    assert_mentions(&rig.events.expect("swap-failed"), "it brings no liblent.so.1");
}

#[test]
fn a_single_file_is_held_to_the_same_rule_wherever_its_run_path_leads() {
    for (soname, is_absolute) in [("libloose.so.1", false), ("libloose.so.2", true)] {
        let site = site();
        let release = |number: u32| {
            let dir = site.path(format!("v{number}"));
            fs::create_dir(&dir).unwrap();
            fs::write(dir.join(soname), Shipment::library(soname, number)).unwrap();
            let folder = if is_absolute { dir.to_str().unwrap() } else { "$ORIGIN" };
            let flags =
                [dir.join(soname).to_str().unwrap().to_owned(), format!("-Wl,-rpath,{folder}")];
            let plugin = CPlugin::new(number.into()).define("ANSWER", "sibling_answer()");
            plugin.flags(&[&flags[0], &flags[1]]).bytes()
        };
        let [first, second] = [1, 2].map(release);
        fs::write(site.path("v1/libx.so"), first).unwrap();
        let host =
            site.builder().plugin_dir(site.path("v1")).plugin_dir(site.path("v2")).start().unwrap();
        let stream = stream_on(&host, "plain:0");
        fs::write(site.path("v2/libx.so"), second).unwrap();
        assert_eq!(*host.reload("plain").unwrap_err().code(), Code::RESTART_REQUIRED, "{soname}");
        assert_eq!(answer_of(&stream), Ok(1));
    }
}

#[test]
fn a_library_that_changes_under_a_serving_file_shows_until_it_changes_back() {
    let site = site();
    Shipment::new(1, "libunder.so.1", 1).write(&site.path("plugins"));
    let mut rig = Rig::start(site, "plain:0");
    let library = rig.site.plugin("lib/libunder.so.1");
    let original = fs::read(&library).unwrap();
    rig.site.put(&library, &Shipment::library("libunder.so.1", 2));
    rig.host.accelerators().refresh().unwrap();
    assert_eq!(code(&rig.events.expect("warning")), "restart-required");
    let status = rig.status();
    assert_eq!(status.serving.unwrap().foreign_libraries, std::slice::from_ref(&library));
    assert_eq!(status.error.as_slice(), status.warnings);
    assert!(!is_up_to_date(&rig.host, "plain"));

    rig.site.put(&library, &original);
    rig.host.accelerators().refresh().unwrap();
    assert!(is_up_to_date(&rig.host, "plain") && rig.status().warnings.is_empty());
}

#[test]
fn isolated_a_file_that_goes_back_without_its_library_says_so() {
    let site = Site::isolated();
    Shipment::new(1, "libback.so.1", 1).write(&site.path("plugins"));
    let (host, _) = Events::start(site.builder());
    let stream = stream_on(&host, "plain:0");
    let next = Shipment::new(2, "libback.so.1", 2).write(&site.path("next"));
    for file in ["lib/libback.so.1", "libx.so"] {
        fs::rename(next.join(file), site.plugin(file)).unwrap();
    }
    host.reload("plain").unwrap();
    host.roll_back("plain").unwrap();
    let serving = host.status().plugins.remove(0).serving.unwrap();
    assert_eq!((answer_of(&stream), serving.version.minor), (Ok(2), 1));
    assert_eq!(serving.foreign_libraries, [site.plugin("lib/libback.so.1")]);
}

#[test]
fn two_vendors_libraries_of_one_soname_give_a_lasting_warning_unless_they_are_the_same() {
    for (soname, numbers) in [("libmath.so.3", [1, 2]), ("libmath.so.4", [1, 1])] {
        let site = site();
        for (id, number) in ["a", "b"].into_iter().zip(numbers) {
            let shipment = Shipment::new(1, soname, number).manifest("id", json!(id));
            drop_in(&site, &format!("{id}.hotbay"), &shipment);
        }
        let (host, _) = site.host();
        for (id, number) in ["a", "b"].into_iter().zip(numbers) {
            host.reload(id).unwrap();
            let is_own = answer_of(&stream_on(&host, &format!("{id}:0"))) == Ok(number.into());
            let status = host.status().plugins.into_iter().find(|it| it.id == id).unwrap();
            assert_eq!([is_up_to_date(&host, id), status.warnings.is_empty()], [is_own; 2]);
            for warning in status.warnings {
                assert_eq!(*warning.code(), Code::LIBRARY_CONFLICT);
                assert!(
                    ["a", "b"]
                        .iter()
                        .all(|it| warning.message().contains(&format!("{it}.hotbay/lib/{soname}")))
                );
            }
        }
        let mixed = ["a", "b"].iter().filter(|id| !is_up_to_date(&host, id)).count();
        assert_eq!(mixed, usize::from(numbers[0] != numbers[1]));
    }
}

#[test]
fn a_library_that_the_program_has_loaded_is_named_in_a_worker_too() {
    let site = Site::new();
    drop_in(&site, "acme.hotbay", &Shipment::new(1, "libown.so.1", 1));
    let programs: PathBuf = site.path("libown.so.1");
    fs::write(&programs, Shipment::library("libown.so.1", 2)).unwrap();
    for flags in [&[][..], &["--isolate"]] {
        let mut command = site.command(&[&["doctor", "--json", "--no-builtin"], flags].concat());
        let report =
            hotbay_test_support::Ran::of(command.env("LD_PRELOAD", &programs)).exits(0).json();
        let warnings = report["plugins"][0]["warnings"].as_array().unwrap();
        let conflict = warnings.iter().find(|it| it["code"] == "library-conflict").unwrap();
        assert!(conflict["message"].as_str().unwrap().contains(programs.to_str().unwrap()));
        assert_eq!(listed(&report["files"], "acme.hotbay")["state"], "running");
    }
}

#[test]
fn install_never_pairs_a_file_with_other_libraries_than_its_own() {
    let site = Site::new();
    let [first, second] =
        [1, 2].map(|n| Shipment::new(n.into(), "libleft.so.1", n).write(&site.path(n.to_string())));
    let install =
        |dir: &PathBuf| site.run(&["install", "--json", dir.join("libx.so").to_str().unwrap()]);
    let refusal = install(&first).exits(1).json();
    assert_eq!(code(&refusal), "missing-dependency");
    assert_mentions(&refusal, "in a folder named plain.hotbay");

    fs::create_dir(site.plugin("lib")).unwrap();
    fs::copy(first.join("lib/libleft.so.1"), site.plugin("lib/libleft.so.1")).unwrap();
    std::os::unix::fs::symlink(first.join("data"), site.plugin("data")).unwrap();
    assert_eq!(install(&first).exits(0).json()["warnings"], json!([]));
    let refusal = install(&second).exits(1).json();
    assert_eq!(code(&refusal), "library-conflict");
    assert_mentions(&refusal, "2/lib/libleft.so.1 would not come along");
    assert_eq!(hotbay::inspect(site.plugin("libx.so")).unwrap()["version"], "1.1.0");
}

/// Writes a bundle whose library has this C source, and is linked by a run path.
fn bundle_with(site: &Site, version: u64, (soname, source): (&str, &str), data: &str) {
    let dir = Shipment::new(version, soname, 0).write(&site.path("next.hotbay"));
    let flags = ["-D_GNU_SOURCE", "-ldl", &format!("-Wl,-soname,{soname}")];
    fs::write(dir.join("lib").join(soname), CPlugin::library(source, &flags)).unwrap();
    fs::write(dir.join("lib/table"), data).unwrap();
    seal(&dir);
    fs::rename(dir, site.plugin(format!("{version}.hotbay"))).unwrap();
}

#[test]
fn an_unchanged_library_that_may_read_the_old_bundles_files_holds_the_upgrade_back() {
    let looks = "#include <dlfcn.h>
                 int sibling_answer(void) { Dl_info me; return dladdr(sibling_answer, &me); }";
    let site = site();
    bundle_with(&site, 1, ("libcurious.so.1", looks), "old");
    let mut rig = Rig::start(site, "plain:0");
    bundle_with(&rig.site, 2, ("libcurious.so.1", looks), "old");
    rig.events.expect("swapped");
    bundle_with(&rig.site, 3, ("libcurious.so.1", looks), "new");
    let refusal = rig.events.expect("swap-failed");
    assert_eq!(code(&refusal), "restart-required");
    assert_mentions(&refusal, "would go on using the files beside");
}

#[test]
fn a_new_soname_that_shares_statics_with_the_old_one_gives_a_warning() {
    // This is how GCC defines the static of an inline function in C++.
    let source = r#"__asm__(".data\n.globl tile\n.type tile, @gnu_unique_object\ntile: .long 1\n.text");
                    int sibling_answer(void) { return 1; }"#;
    let site = site();
    bundle_with(&site, 1, ("libstatics.so.1", source), "");
    let mut rig = Rig::start(site, "plain:0");
    assert_eq!(rig.status().warnings, []);
    bundle_with(&rig.site, 2, ("libstatics.so.2", source), "");
    let warning = rig.events.expect("warning");
    assert_eq!(code(&warning), "shared-statics");
    assert_mentions(&warning, "such as tile");
}

#[test]
fn a_library_from_elsewhere_that_an_earlier_build_has_loaded_counts_as_that_builds() {
    for is_bundled in [true, false] {
        let site = site();
        let first = Shipment::new(1, "libsystem.so.1", 1).write(&site.path("first"));
        let (system, library) = (first.join("lib"), first.join("lib/libsystem.so.1"));
        let plugin = |version| {
            let run_path = format!(
                "-Wl,-rpath,{}",
                if is_bundled { "/nowhere" } else { system.to_str().unwrap() }
            );
            let flags = [library.to_str().unwrap(), &run_path];
            CPlugin::new(version).define("ANSWER", "sibling_answer()").flags(&flags).bytes()
        };
        site.install("libx.so", &plugin(1));
        let mut command = site.command(&["run", "--json", "--no-builtin"]);
        let mut host =
            Running::start(command.envs(is_bundled.then_some(("LD_LIBRARY_PATH", &system))));
        assert_eq!(host.events.expect("ready")["devices"], json!(["plain:0"]));
        if is_bundled {
            drop_in(&site, "2.hotbay", &Shipment::new(2, "libsystem.so.1", 2));
        } else {
            site.put(&library, &Shipment::library("libsystem.so.1", 2));
            site.install("libx.so", &plugin(2));
        }
        assert_eq!(code(&host.events.expect("swap-failed")), "restart-required");
    }
}
