//! What a health check has found against a build, and how to look for the same again.

use hotbay_cases::Case;
use hotbay_plugin_api::ErrorKind;

use crate::compute::Examinee;
use crate::error::{Code, Error, Result};

/// A wrong answer or a fault on one device.
#[derive(Clone)]
pub(super) struct Evidence {
    /// The device's stable id.
    pub(super) device: String,
    pub(super) error: Error,
    /// The case that failed, if it was not the known answers or the backend's own check.
    pub(super) case: Option<Case>,
    /// It failed again when it was tried again at once.
    pub(super) repeats: bool,
    pub(super) is_of_named_op: bool,
}

impl Evidence {
    /// Evidence from the program's own calls, which cannot be made again.
    pub(super) fn of_calls(device: String, error: Error) -> Self {
        Self { device, error, case: None, repeats: false, is_of_named_op: false }
    }

    /// As [`gather`](Self::gather), for a check of named ops, which `again` makes once more.
    pub(super) fn of_named_op(
        device: &str,
        error: &Error,
        again: impl FnOnce() -> Result<()>,
    ) -> Option<Self> {
        is_fault(error).then(|| Self {
            repeats: again().is_err_and(|again| is_fault(&again)),
            is_of_named_op: true,
            ..Self::of_calls(device.to_owned(), error.clone())
        })
    }

    /// Evidence of `error`, if a build could be to blame for such an error. A slow, full, absent or
    /// lost device proves nothing against the build that runs on it.
    pub(super) fn gather(examinee: Examinee, error: &Error, case: Option<Case>) -> Option<Self> {
        is_fault(error).then(|| Self {
            device: examinee.device.facts.stable_id.clone(),
            error: error.clone(),
            case,
            repeats: examine(examinee, case).is_err_and(|again| is_fault(&again)),
            is_of_named_op: false,
        })
    }

    pub(super) fn is_wrong_answer(&self) -> bool {
        *self.error.code() == Code::WRONG_ANSWER
    }
}

fn is_fault(error: &Error) -> bool {
    error.kind() == ErrorKind::Fault
}

/// Asks the backend about the device, and then runs `case`, or else the known answers.
pub(super) fn examine(examinee: Examinee, case: Option<Case>) -> Result<()> {
    match examinee.instance.health(examinee.device.handle) {
        // A backend need not have a check of its own.
        Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
        _ => {}
    }
    match case {
        Some(case) => examinee.run_cases([case], &[], |_| true).map(drop),
        None => examinee.check_known_answers().map(drop),
    }
}
