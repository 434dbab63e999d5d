//! Tests that count the process's threads, fill its pools or fork it, and so must be alone in it.

use std::process::Command;

use crate::Ran;

/// Set in the process that runs one test alone.
const IS_ALONE: &str = "HOTBAY_TEST_IS_ALONE";

/// Runs the calling test again in a new process, and there runs `body`.
#[track_caller]
pub fn in_own_process(body: impl FnOnce()) {
    in_own_process_under(&[], body);
}

/// [`in_own_process`], run by another program such as `valgrind`.
#[track_caller]
pub fn in_own_process_under(wrapper: &[&str], body: impl FnOnce()) {
    if std::env::var_os(IS_ALONE).is_some() {
        return body();
    }
    let (tests, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let name = thread.name().expect("the harness names each thread after its test");
    let mut words = wrapper.iter().copied().chain([tests.to_str().unwrap()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["--exact", name, "--include-ignored", "--nocapture"]);
    let ran = Ran::of(command.env(IS_ALONE, "1")).exits(0);
    print!("{}", ran.stdout);
    assert!(ran.stdout.contains("1 passed"), "{name} did not run: {}", ran.stdout);
}

/// How many threads the process has.
pub fn thread_count() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}
