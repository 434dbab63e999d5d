//! How a backend says that a call failed.

use crate::abi;

/// The result of a backend's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault a failure is, which decides what the host does about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The caller made a mistake.
    Invalid,
    /// The backend or the device does not offer this.
    Unsupported,
    /// The device has too little memory.
    OutOfMemory,
    /// It cannot be done now, or on this machine.
    Unavailable,
    /// The backend or its driver failed. This counts against the device's health.
    Fault,
    /// The device is unusable until the process restarts.
    DeviceLost,
}

impl ErrorKind {
    /// The kind that a failed call's status stands for.
    #[doc(hidden)]
    pub fn from_status(status: abi::Status) -> Self {
        match status {
            abi::STATUS_INVALID => Self::Invalid,
            abi::STATUS_UNSUPPORTED => Self::Unsupported,
            abi::STATUS_OUT_OF_MEMORY => Self::OutOfMemory,
            abi::STATUS_UNAVAILABLE => Self::Unavailable,
            abi::STATUS_DEVICE_LOST => Self::DeviceLost,
            _ => Self::Fault,
        }
    }

    pub(crate) fn status(self) -> abi::Status {
        match self {
            Self::Invalid => abi::STATUS_INVALID,
            Self::Unsupported => abi::STATUS_UNSUPPORTED,
            Self::OutOfMemory => abi::STATUS_OUT_OF_MEMORY,
            Self::Unavailable => abi::STATUS_UNAVAILABLE,
            Self::Fault => abi::STATUS_FAULT,
            Self::DeviceLost => abi::STATUS_DEVICE_LOST,
        }
    }

    /// The code of an error that names none of its own.
    #[doc(hidden)]
    pub fn default_code(self) -> &'static str {
        match self {
            Self::Invalid => "invalid-argument",
            Self::Unsupported => "unsupported",
            Self::OutOfMemory => "out-of-memory",
            Self::Unavailable => "unavailable",
            Self::Fault => "backend-fault",
            Self::DeviceLost => "device-lost",
        }
    }
}

/// A failure, with what happened and what to do about it.
///
/// ```
/// # use hotbay_plugin_api::Error;
/// let error = Error::unavailable("libacme.so.3 was not found")
///     .with_code("no-driver")
///     .with_help("install the Acme driver");
/// assert_eq!(error.code(), "no-driver");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    code: String,
    message: String,
    help: String,
}

impl Error {
    /// An error with its kind's default code and no help.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            code: kind.default_code().to_owned(),
            message: message.into(),
            help: String::new(),
        }))
    }

    /// See [`ErrorKind::Invalid`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// See [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// See [`ErrorKind::OutOfMemory`].
    pub fn out_of_memory(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::OutOfMemory, message)
    }

    /// See [`ErrorKind::Unavailable`].
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// See [`ErrorKind::Fault`].
    pub fn fault(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Fault, message)
    }

    /// See [`ErrorKind::DeviceLost`].
    pub fn device_lost(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::DeviceLost, message)
    }

    /// A setting that cannot be honoured, with the code `bad-config`. The host then fails instead
    /// of falling back to another backend.
    pub fn bad_config(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self::invalid(message).with_code("bad-config").with_help(help)
    }

    /// A kernel that does not build, with the code `compile-error`.
    pub fn compile(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self::invalid(message).with_code("compile-error").with_help(help)
    }

    /// Sets a short kebab-case code, such as `no-driver`.
    #[must_use]
    pub fn with_code(mut self, code: impl Into<String>) -> Self {
        self.0.code = code.into();
        self
    }

    /// Says what to do about it.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = help.into();
        self
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The code, for programs.
    pub fn code(&self) -> &str {
        &self.0.code
    }

    /// What happened.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to do about it; may be empty.
    pub fn help(&self) -> &str {
        &self.0.help
    }
}

/// Runs `work`, and turns a panic into a fault that carries its message.
///
/// The SDK does this for every call. A backend needs it only for work on its own threads.
#[inline]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = match (payload.downcast_ref::<&str>(), payload.downcast_ref::<String>()) {
            (Some(text), _) => (*text).to_owned(),
            (_, Some(text)) => text.clone(),
            _ => {
                // Dropping a payload of an unknown type could panic again.
                std::mem::forget(payload);
                "no message".to_owned()
            }
        };
        Err(Error::fault(format!("the backend panicked: {text}"))
            .with_code("panic")
            .with_help("report this to the backend's author"))
    })
}
