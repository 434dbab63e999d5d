//! What a check found, and how a child tells its parent.

use std::fs::File;
use std::io::Write;

use serde::{Deserialize, Serialize};

/// Why a check did not pass.
#[derive(Debug)]
pub enum Stop {
    Failed(String),
    /// The backend does not claim what it is about.
    Skipped(String),
}

pub type Checked<T = ()> = Result<T, Stop>;

impl From<hotbay::Error> for Stop {
    fn from(error: hotbay::Error) -> Self {
        Self::Failed(format!("[{}] {error}", error.code()))
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(format!("the check could not be set up: {error}"))
    }
}

pub fn skip<T>(reason: &str) -> Checked<T> {
    Err(Stop::Skipped(reason.to_owned()))
}

/// Puts the case that was being tried before a failure's message.
pub fn during<T>(case: impl std::fmt::Display, result: Checked<T>) -> Checked<T> {
    result.map_err(|stop| match stop {
        Stop::Failed(message) => Stop::Failed(format!("{case}: {message}")),
        skipped => skipped,
    })
}

/// Fails the check, with a formatted message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::check::report::Stop::Failed(format!($($message)+)));
        }
    }};
}
pub(super) use ensure;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize, Deserialize)]
pub struct Check {
    /// The group, then the check within it: `memory/fill`.
    pub name: String,
    pub device: Option<String>,
    pub result: Verdict,
    pub message: String,
}

impl Check {
    pub fn new(name: &str, device: Option<&str>, found: Checked) -> Self {
        let (result, message) = match found {
            Ok(()) => (Verdict::Passed, String::new()),
            Err(Stop::Failed(message)) => (Verdict::Failed, message),
            Err(Stop::Skipped(message)) => (Verdict::Skipped, message),
        };
        Self { name: name.to_owned(), device: device.map(str::to_owned), result, message }
    }
}

/// One line of a child's report.
#[derive(Serialize, Deserialize)]
pub enum Line {
    Began(String, Option<String>),
    Ended(Check),
    /// The whole group has run.
    Finished,
}

/// Appends to a file, so nothing that the plugin prints can pass for a result.
pub struct Reporter {
    pub group: String,
    /// If it is set, only the checks of this name, or below it, are run.
    pub only: Option<String>,
    pub file: File,
}

impl Reporter {
    pub fn write(&self, line: &Line) {
        let text = serde_json::to_string(line).expect("a line is plain data") + "\n";
        (&self.file).write_all(text.as_bytes()).expect("the report can be written");
    }

    /// Runs one check. If the process ends meanwhile, the parent blames this one.
    pub fn check(&self, name: &str, device: Option<&str>, check: impl FnOnce() -> Checked) {
        self.check_boxed(name, device, Box::new(check));
    }

    fn check_boxed(
        &self,
        name: &str,
        device: Option<&str>,
        check: Box<dyn FnOnce() -> Checked + '_>,
    ) {
        let name = format!("{}/{name}", self.group);
        if self
            .only
            .as_ref()
            .is_some_and(|only| !format!("{name}/").starts_with(&format!("{only}/")))
        {
            return;
        }
        self.write(&Line::Began(name.clone(), device.map(str::to_owned)));
        self.write(&Line::Ended(Check::new(&name, device, check())));
    }

    /// Runs checks and the work between them, whose failure counts against the group as a whole.
    pub fn around(&self, checks: impl FnOnce() -> Checked) {
        if let found @ Err(_) = checks() {
            self.write(&Line::Ended(Check::new(&self.group, None, found)));
        }
    }
}
