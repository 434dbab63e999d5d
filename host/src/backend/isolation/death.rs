//! Why a worker has ended, and whether its build is to blame.

use hotbay_plugin_api::ErrorKind;

use super::launch::Exit;
use crate::error::{Code, Error};

/// Why the host kills a worker.
pub(super) enum Cause {
    /// The host has no more use for it.
    Dismissed,
    /// The text is a clause that follows "the worker".
    Hung(String),
    Garbage(String),
    DeviceLost(Error),
    /// It failed in the middle of giving a buffer other memory.
    DroppedBuffer(Error),
}

impl Cause {
    pub(super) fn garbage(what: impl std::fmt::Display) -> Self {
        Self::Garbage(what.to_string())
    }
}

pub(super) struct Death {
    /// Its kind is `Fault` if only the build can have caused the death.
    pub(super) error: Error,
    pub(super) manner: Manner,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Manner {
    Dismissed,
    /// Another process or the system killed it, so the same calls may well succeed next time.
    Killed,
    Failed,
}

const REDO: &str = "do the unfinished work again, as a new worker takes over";

impl Death {
    /// A death `is_provoked` if a kernel of the program's was being compiled or run, or an op was
    /// using its indices.
    pub(super) fn new(id: &str, cause: Option<&Cause>, exit: Exit, is_provoked: bool) -> Self {
        let Exit { how, was_killed, last_words } = exit;
        let (manner, how) = match cause {
            None => (if was_killed { Manner::Killed } else { Manner::Failed }, how),
            Some(Cause::Dismissed) => (Manner::Dismissed, "was ended by the host".to_owned()),
            Some(Cause::Hung(how)) => (Manner::Failed, format!("{how}, and was killed")),
            Some(Cause::Garbage(what)) => {
                (Manner::Failed, format!("wrote garbage ({what}), and was killed"))
            }
            Some(Cause::DroppedBuffer(error)) => {
                (Manner::Failed, format!("could not move a buffer ({error}), and was killed"))
            }
            Some(Cause::DeviceLost(error)) => {
                (Manner::Failed, format!("lost its device ({error}), and was killed"))
            }
        };
        // A busy machine or a long kernel looks like a hang, so a hang proves nothing.
        let is_hang = matches!(cause, Some(Cause::Hung(_)));
        let is_short =
            matches!(cause, Some(Cause::DroppedBuffer(it)) if it.kind() != ErrorKind::Fault);
        let is_fault = manner == Manner::Failed && !(is_hang || is_short || is_provoked);
        let advice = match manner {
            Manner::Dismissed => "",
            _ if is_short => "",
            Manner::Killed => ". If nobody killed it, the system may be short of memory",
            _ if is_hang => {
                ". If it was only slow, allow more time (`work_timeout_seconds`, `timeout_seconds`)"
            }
            _ if is_provoked => {
                ". A kernel or an unchecked op of the program's was in progress: check its indices"
            }
            _ => ", and report this to the backend's author",
        };
        let message = format!("the worker of \"{id}\" {how}{last_words}");
        let error = Error::new(Code::BACKEND_CRASHED, message, format!("{REDO}{advice}"));
        Self { error: if is_fault { error.of_kind(ErrorKind::Fault) } else { error }, manner }
    }
}
