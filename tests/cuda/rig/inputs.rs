//! The files and kernels that the tests work with.

use std::path::PathBuf;
use std::process::Command;

use hotbay::{Kernel, KernelSource, Language, Stream};

pub const REVERSE: &str = include_str!("reverse.ptx");
/// A change to the built-in ops that has `add` take its length for its first address.
pub const WILD_ADD: (&str, &str) = ("[hb_add_param_0]", "[hb_add_param_3]");

/// The built-in ops' code in the file of this name.
pub fn shipped_ptx(name: &str) -> String {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../plugins/cuda-backend/src/built_in/ptx");
    std::fs::read_to_string(format!("{folder}/{name}.ptx")).unwrap()
}

/// One of NVIDIA's files.
pub fn installed(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set: run .ci/cuda"))
        .into()
}

/// Some code with the signature of [`REVERSE`].
pub fn reverse(language: Language, code: impl Into<Vec<u8>>) -> KernelSource {
    let source = KernelSource::native(language, "reverse", code);
    source.in_out::<f32>("data").scalar::<f32>("scale").scalar::<u32>("start")
}

pub fn compile(stream: &Stream, source: &KernelSource) -> hotbay::Result<Kernel> {
    // SAFETY: the tests' kernels stay inside their arguments, except on the simulated driver, which
    // checks every access.
    unsafe { stream.context().compile(source) }
}

/// The cubin that ptxas makes for an architecture such as 75.
pub fn assemble(ptx: &str, arch: u32) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let (input, output) = (dir.path().join("in.ptx"), dir.path().join("out.cubin"));
    std::fs::write(&input, ptx).unwrap();
    let mut ptxas = Command::new(installed("HOTBAY_TEST_PTXAS"));
    ptxas.args(["--warning-as-error", &format!("-arch=sm_{arch}"), "-o"]).args([&output, &input]);
    let ran = ptxas.output().expect("ptxas is needed; name it in HOTBAY_TEST_PTXAS");
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    std::fs::read(output).unwrap()
}
