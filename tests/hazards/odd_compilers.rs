//! The CPU backend's compiler hangs, is hard to find, or has nowhere to work.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hotbay::{Code, KernelSource};
use hotbay_test_support::{Ran, Site, wait_until};
use serde_json::{Value, json};

use crate::bad_arrays::{npy, read_npy};
use crate::{Rig, assert_mentions};

const DOUBLE: [&str; 7] = ["compute", "map", "out = 2 * x", "x=x.npy", "-o", "out.npy", "--json"];

/// Writes `bin/cc`, which hangs in a child of its own while the file `hang` exists.
fn site_with(mut config: Value, compiler: &str) -> Site {
    let site = Site::new();
    let (hang, real) = (
        site.path("hang"),
        Ran::of(std::process::Command::new("sh").args(["-c", "command -v cc"])),
    );
    let script = format!(
        "#!/bin/sh\nif [ -e {0} ]; then sleep 600 & echo $! >> {0}; wait; fi\nexec {1} \"$@\"\n",
        hang.display(),
        real.stdout.trim()
    );
    fs::create_dir(site.path("bin")).unwrap();
    // A file that this process had open for writing could not be run while a forked child holds it.
    fs::write(site.path("script"), script).unwrap();
    Ran::of(std::process::Command::new("install").args([site.path("script"), site.path("bin/cc")]))
        .exits(0);
    fs::write(site.path("x.npy"), npy("<f4", &[1], &[2.0_f32])).unwrap();
    let own = &mut config["plugins"]["cpu"]["config"];
    own["compiler"] = json!(compiler.replace("SITE", site.path("").to_str().unwrap()));
    own["cache_dir"] = json!("kernels");
    site.configure(config);
    site
}

/// Waits until every compiler that has hung is gone, and returns how many there were.
fn wait_for_the_hung(site: &Site) -> usize {
    let pids = fs::read_to_string(site.path("hang")).unwrap();
    let is_alive = |pid| {
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    wait_until("the compilers have ended", || !pids.lines().any(is_alive));
    pids.lines().count()
}

#[test]
fn one_that_hangs_at_the_start_is_ended_in_time_for_the_built_in_ops() {
    let site = site_with(json!({ "timeout_seconds": 6 }), "SITE/bin/cc");
    fs::write(site.path("hang"), "").unwrap();
    site.run(&["compute", "sum", "x.npy", "-o", "out.npy"]).exits(0);
    assert_mentions(&site.run(&DOUBLE).exits(1).json(), "took more than 2s");
    assert_eq!(
        (read_npy::<f32>(&site.path("out.npy")).1, wait_for_the_hung(&site)),
        (vec![2.0], 2)
    );
}

#[test]
fn one_that_hangs_later_fails_that_kernel_alone() {
    let site = site_with(json!({}), "SITE/bin/cc").and_cpu();
    let mut rig = Rig::start(site, "cpu:0");
    let mut config: Value =
        serde_json::from_slice(&fs::read(rig.site.path("config.json")).unwrap()).unwrap();
    config["plugins"]["cpu"]["config"]["compile_seconds"] = json!(1);
    rig.site.configure(config);
    rig.events.expect("reconfigured");
    fs::write(rig.site.path("hang"), "").unwrap();
    // SAFETY: the body touches only its own element.
    let error =
        unsafe { rig.stream.context().compile(&KernelSource::map("x = 7").output::<u8>("x")) };
    assert_eq!((error.unwrap_err().code(), wait_for_the_hung(&rig.site)), (&Code::TIMEOUT, 1));
    rig.stream.context().accelerator().check_known_answers().unwrap();
}

#[test]
fn one_that_hangs_ends_with_a_host_that_is_killed() {
    let site = site_with(json!({ "timeout_seconds": 1e4 }), "SITE/bin/cc");
    fs::write(site.path("hang"), "").unwrap();
    let host = site.serve(&[]);
    wait_until("the compiler hangs", || fs::metadata(site.path("hang")).unwrap().len() > 0);
    host.stop(libc::SIGKILL);
    assert_eq!(wait_for_the_hung(&site), 1);
}

#[test]
fn it_is_found_as_a_shell_finds_it() {
    // Neither a file that cannot be run nor a folder hides it. A relative folder counts.
    for path in [Some("unusable:folder:bin"), Some("SITE/bin"), None] {
        let site = site_with(json!({}), "cc");
        ["unusable", "folder/cc"].iter().for_each(|it| fs::create_dir_all(site.path(it)).unwrap());
        fs::write(site.path("unusable/cc"), "").unwrap();
        fs::set_permissions(site.path("unusable/cc"), fs::Permissions::from_mode(0o644)).unwrap();
        let mut command = site.command(&DOUBLE);
        let path = path.map(|it| it.replace("SITE", site.path("").to_str().unwrap()));
        Ran::of(command.env_remove("PATH").envs(path.map(|it| ("PATH", it)))).exits(0);
        assert_eq!(read_npy::<f32>(&site.path("out.npy")).1, [4.0]);
    }
}

#[test]
#[ignore = "needs the right to mount, in a namespace of its own"]
fn a_noexec_or_full_folder_gives_way_to_the_next_and_the_last_names_the_cure() {
    let site = site_with(json!({}), "cc");
    ["kernels", "home"].iter().for_each(|dir| fs::create_dir(site.path(dir)).unwrap());
    let double_with = |options: &str, places: &str| {
        let script = format!(
            r#"for p in {places}; do mount -t tmpfs -o {options} none $p || exit 9; done; exec "$0" "$@""#
        );
        Ran::of(
            &mut site
                .wrapped(&["unshare", "--map-root-user", "--mount", "sh", "-c", &script], &DOUBLE),
        )
    };
    for (options, cause) in [("noexec", "noexec"), ("size=8k", "No space")] {
        double_with(options, "tmp kernels home").exits(0);
        let failure = double_with(options, "tmp kernels home /dev/shm").exits(1).json();
        assert_mentions(&failure, cause);
        assert!(failure["error"]["help"].as_str().unwrap().contains("`cache_dir`"), "{failure}");
    }
}
