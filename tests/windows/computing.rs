//! The bundled backends.

use std::fs;
use std::process::Command;

use hotbay_test_support::{Ran, Site, wait_until};
use serde_json::json;

use crate::wine::{MINGW, built, compile, hotbay, list, program, windows_path, with_cpu};
use crate::{assert_error, listed};

fn save(site: &Site, name: &str, shape: &str, values: &[f32]) {
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}\n");
    let len = (header.len() as u16).to_le_bytes();
    let parts = [b"\x93NUMPY\x01\0", &len[..], header.as_bytes(), bytemuck::cast_slice(values)];
    fs::write(site.path(name), parts.concat()).unwrap();
}

fn load(site: &Site, name: &str) -> Vec<f32> {
    let bytes = fs::read(site.path(name)).unwrap();
    npyz::NpyFile::new(&bytes[..]).unwrap().into_vec().unwrap()
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn the_cpu_plugin_gives_the_known_answers_and_multiplies() {
    let site = with_cpu();
    let events = hotbay(&site, &["run", "--once", "--no-builtin", "--json"]).exits(0).events();
    let checked = events.iter().find(|event| event["event"] == "checked").unwrap();
    assert!(checked["answers"].as_u64() > Some(50), "{checked}");

    save(&site, "a.npy", "(2, 3)", &[1., 2., 3., 4., 5., 6.]);
    save(&site, "b.npy", "(3, 2)", &[1., 0., 10., 1., 100., 2.]);
    let args = ["compute", "matmul", "a.npy", "b.npy", "-o", "c.npy", "--json"];
    assert!(hotbay(&site, &args).exits(0).json()["sha256"].is_string());
    assert_eq!(load(&site, "c.npy"), [321., 8., 654., 17.]);
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn with_no_file_and_no_compiler_the_built_in_backend_serves() {
    let site = Site::new();
    let report = hotbay(&site, &["doctor", "--json"]).exits(0).json();
    let cpu = &report["plugins"][0]["devices"][0];
    assert!(cpu["id"] == "cpu:0" && cpu["total_memory"].as_u64() > Some(0), "{report:#}");
    save(&site, "x.npy", "(1,)", &[1.]);
    let ran = hotbay(&site, &["compute", "map", "out = x", "x=x.npy", "-o", "y.npy", "--json"]);
    assert_error(&ran.exits(1).json(), "no-compiler", "install gcc or clang");
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn isolation_is_a_clear_error() {
    let site = Site::new();
    let by_flag = hotbay(&site, &["devices", "--json", "--isolate"]);
    site.configure(json!({ "plugins": { "cpu": { "isolation": "process" } } }));
    for ran in [by_flag, hotbay(&site, &["devices", "--json"])] {
        assert_error(&ran.exits(2).json(), "bad-config", "isolation needs Linux");
    }
}

/// A `gcc.exe` that leaves its arguments for the test, which has the cross-compiler.
const RELAY: &str = r#"
#include <stdio.h>
#include <windows.h>
int main(int count, char **args) {
    FILE *file = fopen(SITE "/asking", "wb");
    for (int n = 1; n < count; n++) fprintf(file, "%s\n", args[n]);
    fclose(file);
    MoveFileA(SITE "/asking", SITE "/asked");
    while (GetFileAttributesA(SITE "/asked") != INVALID_FILE_ATTRIBUTES) Sleep(10);
}"#;

#[test]
#[ignore = "needs Wine and the Windows build"]
fn a_portable_kernel_is_compiled_by_gcc_and_then_cached() {
    let site = Site::new();
    compile(&site, "gcc.exe", RELAY, &[&format!("-DSITE=\"Z:{}\"", site.path(".").display())]);
    let values: Vec<_> = (0..1000).map(|n| n as f32).collect();
    save(&site, "x.npy", "(1000,)", &values);
    let run_and_count_builds = || {
        let args = ["compute", "map", "out = sqrt(x * x) + exp(0 * x)", "x=x.npy", "-o", "y.npy"];
        let mut command = program(&site, built("hotbay.exe"), &args);
        command.env("WINEPATH", windows_path(&site.path("")));
        let (run, mut builds) = (std::thread::spawn(move || Ran::of(&mut command)), 0);
        wait_until("the command ends", || {
            if let Ok(asked) = fs::read_to_string(site.path("asked")) {
                // Temporary files are on drive C.
                let drive = format!("{}/drive_c", std::env::var("WINEPREFIX").unwrap());
                let args = asked.replace('\\', "/").replace("C:", &drive);
                Ran::of(Command::new(MINGW).args(args.lines())).exits(0);
                builds += usize::from(args.contains("-shared"));
                fs::remove_file(site.path("asked")).unwrap();
            }
            run.is_finished()
        });
        run.join().unwrap().exits(0);
        assert_eq!(load(&site, "y.npy"), values.iter().map(|x| x + 1.).collect::<Vec<_>>());
        builds
    };
    assert!(run_and_count_builds() > 0);
    assert_eq!(run_and_count_builds(), 0);
}

#[test]
#[ignore = "needs Wine and the Windows build"]
fn the_cuda_plugin_loads_and_finds_no_driver() {
    let site = Site::new();
    site.install("hotbay_cuda.dll", &fs::read(built("hotbay_cuda.dll")).unwrap());
    assert_error(listed(&list(&site), "hotbay_cuda.dll"), "no-driver", "nvcuda.dll");

    // The toolkit's stub answers so.
    compile(&site, "stub.dll", "int cuInit(unsigned flags) { return 34; }", &[]);
    site.configure(
        json!({ "plugins": { "cuda": { "config": { "driver_library": "stub.dll" } } } }),
    );
    assert_error(listed(&list(&site), "hotbay_cuda.dll"), "stub-driver", "error 34");
}
