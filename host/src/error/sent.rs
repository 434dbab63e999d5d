//! An error on its way from a child process.

use hotbay_plugin_api::ErrorKind;
use serde::{Deserialize, Serialize};

use super::{Code, Error};

/// An [`Error`] with its kind, which users' JSON leaves out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SentError {
    code: Code,
    message: String,
    help: String,
    kind: usize,
}

const KINDS: [ErrorKind; 6] = [
    ErrorKind::Fault,
    ErrorKind::Invalid,
    ErrorKind::Unsupported,
    ErrorKind::OutOfMemory,
    ErrorKind::Unavailable,
    ErrorKind::DeviceLost,
];

impl From<Error> for SentError {
    fn from(error: Error) -> Self {
        let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
        let (message, help) = (error.message().to_owned(), error.help().to_owned());
        Self { code: error.code().clone(), message, help, kind }
    }
}

impl From<SentError> for Error {
    fn from(SentError { code, message, help, kind }: SentError) -> Self {
        Self::new(code, message, help).of_kind(*KINDS.get(kind).unwrap_or(&ErrorKind::Fault))
    }
}
