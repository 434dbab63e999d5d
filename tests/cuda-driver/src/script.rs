//! What a test wants the simulated machine to be, and to do wrong.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Script {
    pub(crate) driver_version: i32,
    pub(crate) devices: Vec<Model>,
    pub(crate) fail: Vec<Failure>,
    /// Functions that do not return until the script changes.
    pub(crate) hang: Vec<String>,
    /// No queued work runs until the script changes.
    pub(crate) hold: bool,
    /// How many times a poll finds work unfinished before it runs.
    pub(crate) delay_polls: u32,
    /// With less of the device's memory free, cuBLAS does not start and no module loads.
    pub(crate) headroom: usize,
}

impl Default for Script {
    fn default() -> Self {
        Self {
            driver_version: 13000,
            devices: vec![Model::default()],
            fail: Vec::new(),
            hang: Vec::new(),
            hold: false,
            delay_polls: 1,
            headroom: 0,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Model {
    pub(crate) major: i32,
    pub(crate) minor: i32,
    pub(crate) memory: usize,
    pub(crate) clock_khz: i32,
    /// The host may touch managed memory while kernels run.
    pub(crate) concurrent_managed: bool,
    pub(crate) compute_mode: i32,
    /// It has the virtual-memory calls.
    pub(crate) shares_memory: bool,
}

impl Default for Model {
    fn default() -> Self {
        let (memory, clock_khz) = (1 << 30, 1_500_000);
        Self {
            major: 9,
            minor: 0,
            memory,
            clock_khz,
            concurrent_managed: true,
            compute_mode: 0,
            shares_memory: true,
        }
    }
}

/// A function's scripted result. One that ends a context does so here too.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Failure {
    function: String,
    code: i32,
    /// Without it, every call fails.
    times: Option<u32>,
}

impl Script {
    pub(crate) fn read() -> Self {
        let text = std::fs::read(beside_library(".json")).unwrap_or_else(|_| b"{}".to_vec());
        serde_json::from_slice(&text).expect("the simulated driver's script")
    }

    /// The code that this call of `function` is to fail with.
    pub(crate) fn failure(&mut self, function: &str) -> Option<i32> {
        let due = |failure: &&mut Failure| failure.function == function && failure.times != Some(0);
        let failure = self.fail.iter_mut().find(due)?;
        failure.times = failure.times.map(|times| times - 1);
        Some(failure.code)
    }
}

/// This library's path, with `suffix` added.
pub(crate) fn beside_library(suffix: &str) -> PathBuf {
    // SAFETY: zeros are a valid `Dl_info`, and an address in a loaded file yields its name.
    let own = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        assert_ne!(libc::dladdr(beside_library as *const _, &mut found), 0);
        CStr::from_ptr(found.dli_fname)
    };
    OsStr::from_bytes(&[own.to_bytes(), suffix.as_bytes()].concat()).into()
}
