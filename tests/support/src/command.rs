//! Running the real command.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use serde_json::Value;

use crate::Events;

/// The command that Cargo built for these tests.
pub fn hotbay_path() -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    tests.parent().unwrap().with_file_name(format!("hotbay{}", std::env::consts::EXE_SUFFIX))
}

/// Sends a signal to a process that the test has started, such as a worker. Returns false if it has
/// gone.
pub fn signal(pid: u32, signal: i32) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(pid as i32, signal) == 0 }
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    /// Its exit status; none if a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Ran {
    /// Runs `command` to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command
            .stdin(Stdio::null())
            .output()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Asserts its exit status.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Its output, which must be one JSON document.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Its output, which must be one JSON document on each line.
    pub fn events(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

/// A `hotbay run --json` in progress. Dropping it kills it.
pub struct Running {
    child: Child,
    /// What it prints.
    pub events: Events,
}

impl Running {
    /// Starts `command`, which prints one event on each line.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let (sender, receiver) = mpsc::channel();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        std::thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        let next = move |timeout| {
            receiver
                .recv_timeout(timeout)
                .ok()
                .map(|line| serde_json::from_str(&line).expect(&line))
        };
        Self { child, events: Events::new(next) }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends `signal`, and returns the exit status and every event since the start.
    pub fn stop(mut self, signal: i32) -> (Option<i32>, Vec<Value>) {
        // SAFETY: the process is our child and has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
        let events = self.events.until_the_end();
        (self.child.wait().unwrap().code(), events)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
