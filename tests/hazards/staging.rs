//! Private copies: where they go, who can see them, and who clears them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use hotbay_test_support::{CPlugin, Ran, Site};
use serde_json::json;

use crate::{assert_mentions, code, list};

fn roots(site: &Site) -> Vec<PathBuf> {
    let entries = fs::read_dir(site.path("tmp")).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.to_str().unwrap().contains("hotbay-stage-")).collect()
}

#[test]
fn a_killed_hosts_copies_are_cleared_and_a_living_hosts_are_not() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    let start = || {
        let mut running = site.serve(&["--no-builtin"]);
        running.events.expect("ready");
        running
    };
    let mut living = start();
    let its_root = roots(&site).remove(0);
    assert_eq!(fs::metadata(&its_root).unwrap().permissions().mode() & 0o777, 0o700);
    start().stop(libc::SIGKILL);
    assert_eq!(roots(&site).len(), 2);
    let stale = roots(&site).into_iter().find(|root| *root != its_root).unwrap();

    let mut second = start();
    assert!(its_root.exists() && !stale.exists());
    site.install("libx.so", &CPlugin::new(2).bytes());
    for running in [&mut living, &mut second] {
        assert_eq!(running.events.expect("swapped")["version"], "1.2.0");
    }
    assert_eq!([living, second].map(|running| running.stop(libc::SIGTERM).0), [Some(0); 2]);
    assert_eq!(roots(&site), [] as [PathBuf; 0]);
}

#[test]
fn a_place_that_cannot_be_made_gives_way_to_the_next() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    site.configure(json!({ "staging_dir": "config.json/below-a-file" }));
    assert_eq!(list(&site)[0]["state"], "running");
}

#[test]
fn a_cleaner_of_temporary_files_breaks_no_swap() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    let (host, _) = site.host();
    fs::remove_dir_all(site.path("tmp")).unwrap();
    host.reload("plain").unwrap();
}

#[test]
#[ignore = "needs the right to mount, in a namespace of its own"]
fn noexec_read_only_and_full_places_are_passed_over() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    site.configure(json!({ "staging_dir": "first" }));
    ["first", "home"].iter().for_each(|dir| fs::create_dir(site.path(dir)).unwrap());
    let list_with = |options: &str, places: &str| {
        let script = format!(
            r#"for p in {places}; do mount -t tmpfs -o {options} none $p || exit 9; done; exec "$0" "$@""#
        );
        let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", &script];
        Ran::of(&mut site.wrapped(&wrapper, &["list", "--json", "--no-builtin"])).exits(0).json()[0]
            .clone()
    };
    for (options, cause) in [("noexec", "noexec"), ("ro", "Read-only"), ("size=4k", "No space")] {
        assert_eq!(list_with(options, "first tmp")["state"], "running", "{options}");
        let file = list_with(options, "first tmp home /dev/shm");
        assert_eq!(code(&file), "staging-failed");
        assert_mentions(&file, "staging_dir");
        assert_mentions(&file, cause);
    }
}
