//! The libraries that a plugin needs: absent, of another version, or beside it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hotbay_test_support::{CPlugin, Ran, Shipment, Site, answer_of, stay_in_process, stream_on};
use serde_json::json;

use crate::{assert_mentions, code, list, listed};

/// Puts `libacme.so.<major>` in `dir`, and returns a plugin whose answer comes from it.
fn linked_to(site: &Site, dir: &str, major: u32, runpath: &str) -> CPlugin {
    let name = format!("libacme.so.{major}");
    fs::create_dir_all(site.path(dir)).unwrap();
    let path = site.path(dir).join(&name);
    fs::write(&path, acme(&name, 41)).unwrap();
    CPlugin::new(1)
        .define("ANSWER", "sibling_answer()")
        .flags(&[path.to_str().unwrap(), &format!("-Wl,-rpath,{runpath}")])
}

fn acme(name: &str, answer: u32) -> Vec<u8> {
    Shipment::library(name, answer)
}

#[test]
fn one_that_is_absent_or_of_another_version_is_named() {
    let site = Site::new();
    site.install("libx.so", &linked_to(&site, "build", 3, "$ORIGIN").bytes());
    let refusal = |words| {
        let list = list(&site);
        assert_eq!(code(listed(&list, "libx.so")), "missing-dependency");
        assert_mentions(listed(&list, "libx.so"), words);
    };
    refusal("needs libacme.so.3, which was not found");
    site.install("libacme.so.2", &acme("libacme.so.2", 1));
    refusal("libacme.so.3");
    site.install("libacme.so.3", &acme("libacme.so.3", 1)[..9000]);
    refusal("libacme.so.3");
    site.install("libacme.so.3", &CPlugin::library("int other;", &["-Wl,-soname,libacme.so.3"]));
    refusal("sibling_answer");
}

#[test]
fn one_beside_the_plugin_is_found_by_origin() {
    // Each has another soname, since this process keeps every one that it has loaded.
    for (major, dir, runpath) in [
        (4, "plugins", "$ORIGIN"),
        (5, "plugins/lib", "${ORIGIN}/lib"),
        (6, "lib", "$ORIGIN/../lib"),
    ] {
        let site = Site::new();
        site.install("libx.so", &linked_to(&site, dir, major, runpath).bytes());
        let (host, _) = site.host();
        assert_eq!(answer_of(&stream_on(&host, "plain:0")).unwrap(), 41, "{runpath}");
    }
}

#[test]
fn one_that_arrives_late_is_picked_up() {
    let site = Site::new();
    site.install("libx.so", &linked_to(&site, "build", 7, "$ORIGIN").bytes());
    let (_host, mut events) = site.host();
    site.install("libacme.so.7", &acme("libacme.so.7", 1));
    events.expect_state("running");
}

#[test]
fn one_upgraded_under_its_soname_needs_a_restart() {
    stay_in_process("each worker loads the libraries anew");
    let site = Site::new();
    site.install("libx.so", &linked_to(&site, "plugins", 8, "$ORIGIN").bytes());
    let (host, mut events) = site.host();
    site.install("libacme.so.8", &acme("libacme.so.8", 42));
    let warning = events.expect("warning");
    assert_eq!(code(&warning), "restart-required");
    assert_mentions(&warning, "libacme.so.8");
    host.reload("plain").unwrap();
    assert_eq!(answer_of(&stream_on(&host, "plain:0")).unwrap(), 41);
}

#[test]
fn isolated_it_is_a_swap() {
    let site = Site::isolated();
    site.install("libx.so", &linked_to(&site, "plugins", 8, "$ORIGIN").bytes());
    let (host, mut events) = site.host();
    let stream = stream_on(&host, "plain:0");
    assert_eq!(answer_of(&stream), Ok(41));
    site.install("libacme.so.8", &acme("libacme.so.8", 42));
    events.expect("swapped");
    assert_eq!(answer_of(&stream), Ok(42));
}

#[test]
fn whatever_the_loader_finds_from_the_plugins_folder_is_found() {
    // The folder of the library, its soname, and the run path.
    let cases = [
        ("plugins", "$ORIGIN/libfar.so", "/nowhere"),
        ("plugins/glibc-hwcaps/x86-64-v2", "libfar.so", "$ORIGIN"),
        ("plugins/{LIB}", "libfar.so", "$ORIGIN/$LIB"),
        ("plugins/{PLATFORM}", "libfar.so", "${ORIGIN}/${PLATFORM}"),
        ("far/away", "libfar.so", "$ORIGIN/../../{SITE}/far/away"),
    ];
    for (dir, soname, run_path) in cases {
        let site = Site::new();
        // Each system gives the two words one of these meanings.
        let libs = ["lib/x86_64-linux-gnu", "lib64"].map(|it| dir.replace("{LIB}", it));
        let dirs = libs
            .iter()
            .flat_map(|dir| ["x86_64", "haswell"].map(|it| dir.replace("{PLATFORM}", it)));
        for dir in dirs {
            fs::create_dir_all(site.path(&dir)).unwrap();
            fs::write(site.path(dir).join("libfar.so"), acme(soname, 1)).unwrap();
        }
        fs::write(site.path("linked.so"), acme(soname, 1)).unwrap();
        let run_path =
            run_path.replace("{SITE}", site.path("").file_name().unwrap().to_str().unwrap());
        let flags =
            [site.path("linked.so").to_str().unwrap().to_owned(), format!("-Wl,-rpath,{run_path}")];
        let plugin =
            CPlugin::new(1).define("ANSWER", "sibling_answer()").flags(&[&flags[0], &flags[1]]);
        site.install("libx.so", &plugin.bytes());
        assert_eq!(listed(&list(&site), "libx.so")["state"], "running", "{dir}");
    }
}

#[test]
fn one_beside_the_plugin_comes_before_the_search_path_as_in_release_1_0() {
    let site = Site::new();
    let plugin = linked_to(&site, "plugins", 9, "$ORIGIN").flags(&["-Wl,--enable-new-dtags"]);
    site.install(
        "libx.so",
        &plugin.define("CONSTRUCTOR", "if (sibling_answer() != 41) abort()").bytes(),
    );
    fs::write(site.path("libacme.so.9"), acme("libacme.so.9", 5)).unwrap();
    let mut command = site.command(&["run", "--once", "--no-builtin"]);
    Ran::of(command.env("LD_LIBRARY_PATH", site.path(""))).exits(0);
}

#[test]
fn a_plugin_opens_and_loads_what_is_beside_it_and_above_it() {
    let site = Site::new();
    Shipment::new(1, "libnear.so.1", 40).write(&site.path("plugins"));
    fs::write(site.plugin("data/number"), "2").unwrap();
    let (host, _) = site.host();
    assert_eq!(answer_of(&stream_on(&host, "plain:0")), Ok(42));

    let site = Site::new();
    fs::create_dir(site.path("share")).unwrap();
    fs::create_dir(site.plugin("lower")).unwrap();
    fs::write(site.path("share/kernels.bin"), acme("kernels", 1)).unwrap();
    let late = "void *dlopen(const char *, int); if (!dlopen(\"$ORIGIN/../../share/kernels.bin\", 2)) abort()";
    site.install(
        "lower/libx.so",
        &CPlugin::new(1).define("CONSTRUCTOR", late).flags(&["-ldl"]).bytes(),
    );
    site.run(&["run", "--once", "--no-builtin", "--plugins", "plugins/lower"]).exits(0);
    assert!(site.path("share/kernels.bin").exists(), "removing the copy follows no link");
}

#[test]
fn a_plugin_sees_nothing_in_a_folder_above_it_that_every_user_may_write_to() {
    let folders = [("top/middle", "../planted.bin"), ("top", "../../planted.bin")];
    // In a protected folder the plugin does find the file, and so crashes its trial.
    for (mode, status) in [(0o777, 0), (0o755, 1)] {
        for (above, planted) in folders {
            let site = Site::new();
            fs::create_dir_all(site.path("top/middle/own")).unwrap();
            fs::write(site.path(above).join("planted.bin"), acme("planted", 1)).unwrap();
            fs::set_permissions(site.path(above), fs::Permissions::from_mode(mode)).unwrap();
            let late = format!(
                "void *dlopen(const char *, int); if (dlopen(\"$ORIGIN/{planted}\", 2)) abort()"
            );
            let plugin = CPlugin::new(1).define("CONSTRUCTOR", &late).flags(&["-ldl"]);
            fs::write(site.path("top/middle/own/libx.so"), plugin.bytes()).unwrap();
            site.run(&["run", "--once", "--no-builtin", "--plugins", "top/middle/own"])
                .exits(status);
        }
    }
}

#[test]
fn each_error_of_the_loader_has_its_own_cause_and_cure() {
    let mut for_arm = acme("libacme.so.10", 1);
    for_arm[18] = 183;
    let huge_tls = "__thread char huge[1 << 22] __attribute__((tls_model(\"initial-exec\")));
                    int sibling_answer(void) { return huge[5]++; }";
    let cases = [
        (for_arm, "built for aarch64", "use the plugin's build for"),
        (b"libacme.so.10.1".to_vec(), "is no library", "saved as text"),
        (acme("libacme.so.10", 1)[..9000].to_vec(), "cut off", "let the copy finish"),
        (CPlugin::library(huge_tls, &[]), "thread-local data", "-ftls-model"),
        (CPlugin::library("int sibling_answer;", &["-Wl,-z,nodlopen"]), "may not load", "nodlopen"),
    ];
    for (library, cause, cure) in cases {
        let site = Site::new();
        site.install("libx.so", &linked_to(&site, "plugins", 10, "$ORIGIN").bytes());
        site.install("libacme.so.10", &library);
        let list = list(&site);
        [cause, cure]
            .into_iter()
            .for_each(|words| assert_mentions(listed(&list, "libx.so"), words));
    }

    // The plugin is linked to a stand-in for a C library of the future.
    let site = Site::new();
    fs::write(site.path("versions"), "GLIBC_99.0 { sibling_answer; };").unwrap();
    let script = format!("-Wl,--version-script={}", site.path("versions").display());
    let source = "int sibling_answer(void) { return 1; }";
    let future = CPlugin::library(source, &["-Wl,-soname,libm.so.6", &script]);
    fs::write(site.path("future.so"), future).unwrap();
    let plugin = CPlugin::new(1).define("ANSWER", "sibling_answer()");
    site.install("libx.so", &plugin.flags(&[site.path("future.so").to_str().unwrap()]).bytes());
    assert_mentions(&list(&site)[0], "a newer C library than this system has");
}

#[test]
fn a_plugins_own_library_is_no_fault_and_doctor_names_a_folder_that_is_not_searched() {
    let site = Site::new();
    fs::create_dir(site.plugin("vendor")).unwrap();
    site.install("vendor/libx.so", &linked_to(&site, "plugins", 11, "$ORIGIN").bytes());
    fs::rename(site.plugin("libacme.so.11"), site.plugin("vendor/libacme.so.11")).unwrap();
    let report = site.run(&["doctor", "--json"]).exits(0).json();
    assert_eq!(report["unsearched"], json!([site.plugin("vendor")]));
    assert!(report["next"].as_str().unwrap().contains("vendor.hotbay"), "{report}");

    for file in ["libx.so", "libacme.so.11"] {
        fs::rename(site.plugin("vendor").join(file), site.plugin(file)).unwrap();
    }
    site.install("libstray.so", &acme("libstray.so", 1));
    let list = list(&site);
    let library = listed(&list, "libacme.so.11");
    assert_eq!((&library["state"], &library["error"]), (&json!("library"), &json!(null)));
    assert_eq!(code(listed(&list, "libstray.so")), "not-a-plugin");
}
