//! Bundles: folders that hold a plugin with its libraries and data, whole, half copied or malformed.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use hotbay_test_support::{
    CPlugin, Ran, Shipment, Site, Traffic, answer_of, seal, snippets, stream_on,
};
use serde_json::{Value, json};

use crate::{Rig, assert_mentions, code, list, listed};

const NAME: &str = "acme.hotbay";

fn the_bundle(site: &Site) -> Value {
    listed(&list(site), NAME).clone()
}

fn install(site: &Site, bundle: &Path) -> Value {
    site.run(&["install", "--json", bundle.to_str().unwrap()]).exits(0).json()
}

#[test]
fn it_runs_from_a_copy_and_any_change_inside_it_is_a_new_build() {
    let site = Site::new();
    // Only file events can bring the changes below.
    site.configure(json!({ "rescan_seconds": 1e6 }));
    let bundle = Shipment::new(1, "libwhole.so.1", 40).write(&site.plugin(NAME));
    let mut rig = Rig::start(site, "plain:0");
    assert_eq!(rig.answer(), 40);
    fs::write(bundle.join("data/number"), "2").unwrap();
    let swapped = rig.events.expect("swapped");
    assert_eq!((rig.answer(), &swapped["sha256"]), (42, &the_bundle(&rig.site)["sha256"]));
    // The library that is already loaded has the same bytes, so it is not loaded again.
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let code = maps.lines().filter(|line| line.contains("libwhole") && line.contains("r-xp"));
    assert!(code.count() <= 1, "{maps}");
    assert!(rig.status().warnings.iter().all(|it| it.message().contains("its worker's memory")));
    fs::remove_dir_all(bundle).unwrap();
    assert_eq!(rig.answer(), 42);
}

#[test]
fn its_hash_is_the_manuals_and_the_allow_list_covers_every_byte() {
    let site = Site::new();
    let bundle = Shipment::new(1, "libhashed.so.1", 1).write(&site.plugin(NAME));
    symlink("number", bundle.join("data/alias")).unwrap();
    // As bytes, a dash sorts before the slash of `data/`.
    fs::write(bundle.join("data-2"), "").unwrap();
    seal(&bundle);
    let script = snippets("docs/bundles.md", "sh").pop().unwrap();
    let by_hand = Ran::of(Command::new("sh").args(["-c", &script]).current_dir(&bundle)).exits(0);
    let hash = &by_hand.stdout[..64];
    assert_eq!(the_bundle(&site)["sha256"], hash);

    site.configure(json!({ "plugins": { "plain": { "sha256": [hash] } } }));
    assert_eq!(the_bundle(&site)["state"], "running");
    for file in ["lib/libhashed.so.1", "data/number", ".hidden"] {
        let before = fs::read(bundle.join(file));
        File::options()
            .create(true)
            .append(true)
            .open(bundle.join(file))
            .unwrap()
            .write_all(b" ")
            .unwrap();
        seal(&bundle);
        assert_eq!(code(&the_bundle(&site)), "hash-not-allowed", "{file}");
        before.inspect(|bytes| fs::write(bundle.join(file), bytes).unwrap()).ok();
    }
}

#[test]
fn a_sealed_one_is_refused_until_its_last_byte_has_come_whatever_the_order() {
    let site = Site::new();
    let source = Shipment::new(1, "libsealed.so.1", 1).write_sealed(&site.path(NAME));
    let files = ["libx.so", "lib/libsealed.so.1", "data/number", "SHA256SUMS"];
    let bundle = site.plugin(NAME);
    ["lib", "data"].iter().for_each(|dir| fs::create_dir_all(bundle.join(dir)).unwrap());
    let copy = |file: &str| fs::copy(source.join(file), bundle.join(file)).unwrap();
    files.into_iter().for_each(|file| _ = copy(file));
    for last in files {
        let whole = fs::read(source.join(last)).unwrap();
        fs::remove_file(bundle.join(last)).unwrap();
        assert_eq!(the_bundle(&site)["state"], "rejected", "without {last}");
        fs::write(bundle.join(last), &whole[..whole.len() / 2]).unwrap();
        assert_eq!(the_bundle(&site)["state"], "rejected", "with half of {last}");
        copy(last);
    }
    assert_eq!(the_bundle(&site)["state"], "running");

    // As Windows' tools write it.
    let lines = fs::read_to_string(bundle.join("SHA256SUMS")).unwrap();
    let line = |it: &str| format!("{} *{}\r\n", it[..64].to_uppercase(), &it[68..]);
    let text: String = lines.lines().map(line).collect();
    fs::write(bundle.join("SHA256SUMS"), format!("\u{feff}{text}\r\n")).unwrap();
    assert_eq!(the_bundle(&site)["state"], "running");
    fs::write(bundle.join("extra"), "").unwrap();
    assert_mentions(&the_bundle(&site), "does not list extra");
    for data in ["data/SHA256SUMS", "lib/libempty.so"] {
        fs::write(bundle.join(data), "").unwrap();
    }
    seal(&bundle);
    assert_eq!(the_bundle(&site)["state"], "running");
}

#[test]
fn an_unsealed_one_is_refused_while_it_is_written_or_lacks_part_of_a_library() {
    let site = Site::new();
    let bundle = Shipment::new(1, "libslow.so.1", 1).write(&site.plugin(NAME));
    let (writing, stopped) = mpsc::channel::<()>();
    let mut data = File::options().append(true).open(bundle.join("data/number")).unwrap();
    let writer = std::thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_millis(2)) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            data.write_all(b" ").unwrap();
        }
    });
    assert_mentions(&the_bundle(&site), "it is being written");
    drop(writing);
    writer.join().unwrap();

    let library = bundle.join("lib/libslow.so.1");
    File::options().write(true).open(&library).unwrap().set_len(9000).unwrap();
    assert_mentions(&the_bundle(&site), "lib/libslow.so.1 is cut off");
    fs::remove_file(library).unwrap();
    assert_mentions(&the_bundle(&site), "needs libslow.so.1, which was not found");
}

#[test]
fn what_a_bundle_may_not_hold_is_named() {
    type Spoil = fn(&Path) -> std::io::Result<()>;
    let cases: [(Spoil, &str, &str); 10] = [
        (|it| symlink("../outside", it.join("up")), "bad-bundle", "the link up leaves"),
        (|it| symlink(it.join("libx.so"), it.join("whole")), "bad-bundle", "the link whole leaves"),
        (
            |it| symlink(".", it.join("here")).and_then(|()| symlink("here/..", it.join("trick"))),
            "bad-bundle",
            "the link trick leaves",
        ),
        (|it| symlink("later", it.join("early")), "truncated", "the link early leads nowhere"),
        (
            |it| Command::new("mkfifo").arg(it.join("pipe")).status().map(drop),
            "bad-bundle",
            "pipe is not a regular file",
        ),
        (
            |it| fs::copy(it.join("libx.so"), it.join("liby.so")).map(drop),
            "bad-bundle",
            "two plugins",
        ),
        (|it| fs::remove_file(it.join("libx.so")), "not-a-plugin", "no library in it has"),
        (|it| File::create(it.join("huge"))?.set_len(17 << 30), "too-large", "16 GiB"),
        (
            |it| {
                (0..10_000)
                    .try_for_each(|n| fs::hard_link(it.join("libx.so"), it.join(n.to_string())))
            },
            "too-large",
            "10000 files",
        ),
        (
            |it| fs::set_permissions(it.join("SHA256SUMS"), fs::Permissions::from_mode(0o666)),
            "world-writable",
            "write to SHA256SUMS",
        ),
    ];
    let plugin = CPlugin::new(1).bytes();
    for (spoil, expected, words) in cases {
        let site = Site::new();
        let bundle = site.plugin(NAME);
        fs::create_dir(&bundle).unwrap();
        fs::write(bundle.join("libx.so"), &plugin).unwrap();
        seal(&bundle);
        spoil(&bundle).unwrap();
        let file = the_bundle(&site);
        assert_eq!(code(&file), expected, "{file}");
        assert_mentions(&file, words);
    }
}

fn shipped(site: &Site, version: u64, soname: &str, number: u32) -> PathBuf {
    Shipment::new(version, soname, number).write_sealed(&site.path(format!("{version}/{NAME}")))
}

#[test]
fn isolated_it_upgrades_its_library_under_one_soname_and_rolls_it_back() {
    let site = Site::isolated();
    install(&site, &shipped(&site, 1, "liblive.so.1", 41));
    let mut rig = Rig::start(site, "plain:0");
    let (traffic, kept) =
        (Traffic::of_copies(&rig.host, "plain:0"), rig.stream.upload(&[7_u8; 99]).unwrap());
    // The new bundle takes the old one's place, so only the host's own copy can bring that back.
    let installed = install(&rig.site, &shipped(&rig.site, 2, "liblive.so.1", 42));
    assert_eq!((&rig.events.expect("swapped")["sha256"], rig.answer()), (&installed["sha256"], 42));
    let status = rig.status();
    assert_eq!((&status.serving, status.error), (&status.wanted, None));
    rig.site.run(&["quarantine", "add", installed["path"].as_str().unwrap()]).exits(0);
    assert_eq!(rig.events.expect("rolled-back")["version"], "1.1.0");
    assert_eq!((rig.answer(), rig.stream.download(&kept).unwrap()), (41, vec![7; 99]));
    traffic.finish();
}

#[test]
fn inspect_check_and_install_take_one_and_installing_can_be_undone() {
    let site = Site::new();
    let bundle = shipped(&site, 1, "libtools.so.1", 1);
    let with_slash = format!("{}/", bundle.display());
    assert_eq!(site.run(&["inspect", "--json", &with_slash]).exits(0).json()["version"], "1.1.0");
    site.run(&["check", &with_slash, "--only", "swap,unload"]).exits(0);

    let first = install(&site, &bundle);
    let second = install(&site, &shipped(&site, 2, "libtools.so.2", 2));
    assert!(!site.plugin(NAME).join("lib/libtools.so.1").exists());
    let undone = install(&site, second["previous"].as_str().unwrap().as_ref());
    assert_eq!([&undone["sha256"], &the_bundle(&site)["sha256"]], [&first["sha256"]; 2]);
    assert_eq!(fs::read_dir(site.path("plugins")).unwrap().count(), 2, "it and `.previous`");
    fs::write(site.plugin(NAME).join("data/number"), "damaged").unwrap();
    install(&site, &bundle);
    assert_eq!(the_bundle(&site)["state"], "running");
}

#[test]
fn a_library_with_no_run_path_finds_its_neighbour_in_the_bundle() {
    let site = Site::new();
    let lib = site.plugin(NAME).join("lib");
    fs::create_dir_all(&lib).unwrap();
    let put = |name: &str, source: &str, flags: &[&str]| {
        let soname = format!("-Wl,-soname,{name}");
        fs::write(lib.join(name), CPlugin::library(source, &[flags, &[&soname]].concat())).unwrap();
        lib.join(name).to_str().unwrap().to_owned()
    };
    let base = put("libbase.so.1", "int base(void) { return 6; }", &[]);
    let source = "int base(void); int sibling_answer(void) { return 7 * base(); }";
    let upper = put("libupper.so.1", source, &[&base]);
    let plugin = CPlugin::new(1).define("ANSWER", "sibling_answer()").flags(&[&upper]);
    fs::write(lib.with_file_name("libx.so"), plugin.bytes()).unwrap();
    seal(&site.plugin(NAME));
    let (host, _) = site.host();
    assert_eq!(answer_of(&stream_on(&host, "plain:0")), Ok(42));
}
