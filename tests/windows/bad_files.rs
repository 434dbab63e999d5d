//! What may be found in a plugin directory.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use hotbay_test_support::{CPlugin, Site};
use serde_json::json;

use crate::wine::{built, compile, dll, hotbay, list, windows_path};
use crate::{assert_error, listed};

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_manifest_is_read_on_windows_and_refused_on_linux() {
    let (site, file) = (Site::new(), built("hotbay_cpu.dll"));
    assert_eq!(
        hotbay(&site, &["inspect", "--json", &windows_path(&file)]).exits(0).json()["id"],
        "cpu"
    );
    let refusal = site.run(&["inspect", "--json", file.to_str().unwrap()]).exits(1).json();
    assert_error(&refusal, "wrong-architecture", "built for Windows");
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn each_bad_file_has_its_own_code_and_the_good_one_loads() {
    let site = Site::new();
    let good = dll(&site, &CPlugin::new(1), &[]);
    let header = u32::from_le_bytes(good[60..64].try_into().unwrap()) as usize;
    let for_machine = |machine: u16| {
        [&good[..header + 4], &machine.to_le_bytes()[..], &good[header + 6..]].concat()
    };
    let cases = [
        ("empty.dll", Vec::new(), "not-a-plugin", "empty"),
        ("text.dll", b"some text".to_vec(), "not-a-plugin", "not a shared library"),
        ("dos.dll", [b"MZ".as_slice(), &[0; 500]].concat(), "not-a-plugin", "not a shared library"),
        (
            "library.dll",
            compile(&site, "x.dll", "int x;", &[]),
            "not-a-plugin",
            "no hotbay manifest",
        ),
        ("program.dll", compile(&site, "x.exe", "int main(){}", &[]), "not-a-plugin", "a program"),
        ("x86.dll", for_machine(0x14c), "wrong-architecture", "32-bit"),
        ("arm.dll", for_machine(0xaa64), "wrong-architecture", "aarch64"),
        ("liblinux.so", CPlugin::new(2).bytes(), "wrong-architecture", "built for Linux"),
    ];
    for (name, bytes, ..) in &cases {
        site.install(name, bytes);
    }
    site.install("GOOD.DLL", &good);
    let open = site.install("open.dll", &good);
    fs::set_permissions(open, fs::Permissions::from_mode(0o666)).unwrap();

    let list = list(&site);
    cases.iter().for_each(|(name, _, code, words)| assert_error(listed(&list, name), code, words));
    assert_error(listed(&list, "open.dll"), "world-writable", "icacls");
    assert_eq!(listed(&list, "GOOD.DLL")["state"], "running");
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_file_cut_off_anywhere_is_truncated() {
    let site = Site::new();
    let mut count = 0;
    for (kind, flags) in [("symbols", &[][..]), ("stripped", &["-s"])] {
        let whole = dll(&site, &CPlugin::new(1), flags);
        for len in (1..1200).step_by(37).chain((1..whole.len()).rev().step_by(whole.len() / 30)) {
            site.install(&format!("{kind}-{count}.dll"), &whole[..len]);
            count += 1;
        }
    }
    let list = list(&site);
    assert_eq!(list.as_array().unwrap().len(), count);
    list.as_array().unwrap().iter().for_each(|file| assert_error(file, "truncated", "cut off"));
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_damaged_header_never_crashes_the_scan() {
    let site = Site::new();
    // No file is loaded, since the manifest is from the future.
    let whole = dll(&site, &CPlugin::new(1).manifest("abi", json!(99)), &["-s"]);
    let offsets = (60..900).step_by(3);
    for offset in offsets.clone() {
        let mut damaged = whole.clone();
        damaged[offset] ^= 0xff;
        site.install(&format!("{offset}.dll"), &damaged);
    }
    let list = list(&site);
    let rejected = list.as_array().unwrap().iter().filter(|file| file["state"] == "rejected");
    assert_eq!(rejected.count(), offsets.count());
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_constructor_that_crashes_or_hangs_runs_only_in_the_probe() {
    let site = Site::new();
    site.configure(json!({ "timeout_seconds": 10 }));
    let cases = [
        ("fault", "*(volatile int *)8 = 1", "probe-crashed", "DllMain"),
        ("trap", "__builtin_trap()", "probe-crashed", "DllMain"),
        ("exit", "_exit(7)", "probe-crashed", "while loading"),
        ("hang", "for (;;) sleep(1)", "timeout", "child process"),
    ];
    for (id, body, ..) in cases {
        let body =
            format!(r#"FILE *log = fopen("{id}.log", "a"); fputc('x', log); fclose(log); {body}"#);
        let plugin = CPlugin::new(1).manifest("id", json!(id)).define("CONSTRUCTOR", &body);
        site.install(&format!("{id}.dll"), &dll(&site, &plugin, &[]));
    }
    let printing = CPlugin::new(1).define("CONSTRUCTOR", r#"puts("no JSON"); fflush(stdout)"#);
    site.install("printing.dll", &dll(&site, &printing, &[]));

    let list = list(&site);
    for (id, _, code, words) in cases {
        assert_error(listed(&list, &format!("{id}.dll")), code, words);
        assert_eq!(fs::read_to_string(site.path(format!("{id}.log"))).unwrap(), "x", "{id}");
    }
    assert_eq!(listed(&list, "printing.dll")["state"], "running");
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_library_is_taken_from_beside_the_plugin_or_named_as_missing() {
    let site = Site::new();
    // They are built in the current folder, where the loader must not look.
    let base = compile(&site, "base.dll", "int base(void) { return 41; }", &[]);
    let source = "int base(void); int sibling_answer(void) { return base(); }";
    let acme = compile(&site, "acme.dll", source, &["base.dll"]);
    let plugin = CPlugin::new(1).define("CONSTRUCTOR", "if (sibling_answer() != 41) abort()");
    site.install("x.dll", &dll(&site, &plugin, &["acme.dll"]));
    let refusal = |words| assert_error(listed(&list(&site), "x.dll"), "missing-dependency", words);

    refusal("needs acme.dll, which was not found");
    site.install("acme.dll", &acme);
    refusal("needs base.dll, which was not found");
    site.install("base.dll", &base);
    assert_eq!(listed(&list(&site), "x.dll")["state"], "running");
    let checked = hotbay(&site, &["check", "plugins\\x.dll", "--only", "swap"]).exits(0);
    assert!(checked.stdout.contains("ok    swap"), "{checked:?}");
}
