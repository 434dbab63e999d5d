//! What the end-to-end tests share: a folder to work in, plugin files, and the real command.

mod background;
mod brake;
mod c_plugin;
mod command;
mod events;
mod fixture;
mod own_process;
mod portable_language;
mod row_sum;
mod site;
mod switch;
mod traffic;
mod vendor;
mod watchdog;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use background::{Background, block_on};
pub use brake::Brake;
pub use c_plugin::CPlugin;
pub use command::{Ran, Running, hotbay_path, signal};
pub use events::Events;
pub use fixture::{Fixture, answer_of, with_section};
pub use own_process::{in_own_process, in_own_process_under, thread_count};
pub use portable_language::assert_portable_language;
pub use row_sum::RowSum;
pub use site::{Site, is_isolated_run, stay_in_process};
pub use switch::{Switch, SwitchedOn};
pub use traffic::{Traffic, answered, stream_on};
pub use vendor::{Shipment, seal};

/// How long a test waits for something that should happen before it fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The path of a `cdylib` that Cargo built as a dev-dependency, such as `hotbay_cpu`.
pub fn built_library(name: &str) -> PathBuf {
    use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
    let path =
        std::env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}{name}{DLL_SUFFIX}"));
    assert!(path.exists(), "{} was not built", path.display());
    path
}

fn page(name: &str) -> String {
    std::fs::read_to_string(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..").join(name))
        .unwrap()
}

/// The fenced blocks in one language on a page of the manual, such as `docs/cli.md`.
pub fn snippets(name: &str, language: &str) -> Vec<String> {
    let text = page(name);
    let fence = format!("```{language}\n");
    text.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

/// A `.npy` file of these values, whose type NumPy calls `descr`.
pub fn npy<T: hotbay::Element>(descr: &str, shape: &[usize], values: &[T]) -> Vec<u8> {
    let shape: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}\n");
    let values = hotbay::plugin_api::bytemuck::cast_slice(values);
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), values]
        .concat()
}

/// Waits for a condition that no event announces.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
