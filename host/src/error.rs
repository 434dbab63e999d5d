//! What went wrong, and what to do about it.

mod sent;

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use hotbay_plugin_api::ErrorKind;
use serde::{Deserialize, Serialize};

pub(crate) use sent::SentError;

use crate::state::IllegalTransition;

/// The result of a call to hotbay.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Names a failure for programs, such as `no-driver`. A backend may use codes of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Code(Cow<'static, str>);

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $text:literal, $kind:ident;)*) => {
        impl Code {
            $($(#[$doc])* pub const $name: Self = Self(Cow::Borrowed($text));)*

            /// The kind of an error that the host raises with this code.
            fn kind(&self) -> ErrorKind {
                match self.as_str() {
                    $($text => ErrorKind::$kind,)*
                    _ => ErrorKind::Unavailable,
                }
            }
        }
    };
}

codes! {
    /// The file is no shared library, or has no manifest.
    NOT_A_PLUGIN = "not-a-plugin", Invalid;
    /// The file or folder cannot be read.
    UNREADABLE = "unreadable", Unavailable;
    /// The file ends too early.
    TRUNCATED = "truncated", Invalid;
    /// The file is past a stated limit.
    TOO_LARGE = "too-large", Invalid;
    /// Every user may write to the file or its folder.
    WORLD_WRITABLE = "world-writable", Invalid;
    /// The file is for another processor or system.
    WRONG_ARCHITECTURE = "wrong-architecture", Unsupported;
    /// The manifest or its config schema is not valid.
    BAD_MANIFEST = "bad-manifest", Invalid;
    /// The bundle holds something that a bundle may not, such as a link that leaves it.
    BAD_BUNDLE = "bad-bundle", Invalid;
    /// The plugin speaks another ABI.
    ABI_MISMATCH = "abi-mismatch", Unsupported;
    /// The config's `version` excludes the plugin.
    VERSION_NOT_ALLOWED = "version-not-allowed", Invalid;
    /// The config's `sha256` does not list the file.
    HASH_NOT_ALLOWED = "hash-not-allowed", Invalid;
    /// The plugin lacks something that the config requires, or that the program is using.
    MISSING_CAPABILITY = "missing-capability", Unsupported;
    /// The plugin defines a named op otherwise than its other providers do.
    SIGNATURE_MISMATCH = "signature-mismatch", Unavailable;
    /// A library that the plugin needs is absent, or of another version.
    MISSING_DEPENDENCY = "missing-dependency", Unavailable;
    /// The process has already loaded another library under the name of one that the plugin brings.
    LIBRARY_CONFLICT = "library-conflict", Unsupported;
    /// The plugin exports C++ statics, which the loader shares between its builds.
    SHARED_STATICS = "shared-statics", Invalid;
    /// The settings are not valid.
    BAD_CONFIG = "bad-config", Invalid;
    /// No private copy of the plugin could be made.
    STAGING_FAILED = "staging-failed", Unavailable;
    /// The plugin ended the process that tried it.
    PROBE_CRASHED = "probe-crashed", Fault;
    /// A deadline passed.
    TIMEOUT = "timeout", Unavailable;
    /// The request was cancelled.
    CANCELLED = "cancelled", Unavailable;
    /// The backend computed a wrong result.
    WRONG_ANSWER = "wrong-answer", Fault;
    /// A new build of a named op gives another answer than the provider that serves.
    DISAGREES = "disagrees", Invalid;
    /// The build is in the quarantine.
    QUARANTINED = "quarantined", Invalid;
    /// The build is slower than the serving one, on the shapes that the program uses.
    TOO_SLOW = "too-slow", Invalid;
    /// The build's trial could not be run, or not all of it, through no fault of the build's.
    UNTRIED = "untried", Unavailable;
    /// The program's own check refused the build.
    REFUSED = "refused", Invalid;
    /// The device's driver is not installed.
    NO_DRIVER = "no-driver", Unavailable;
    /// A link-time stand-in was found in place of the driver.
    STUB_DRIVER = "stub-driver", Unavailable;
    /// The driver is older than the backend needs.
    DRIVER_TOO_OLD = "driver-too-old", Unavailable;
    /// The driver does not start in a process that was forked after its parent had started it.
    FORKED = "forked", Unavailable;
    /// No device is there, or none fits.
    NO_DEVICE = "no-device", Unavailable;
    /// The device is unusable until the process restarts.
    DEVICE_LOST = "device-lost", DeviceLost;
    /// The change takes effect only in a new process.
    RESTART_REQUIRED = "restart-required", Unsupported;
    /// No plugin has this id.
    UNKNOWN_PLUGIN = "unknown-plugin", Invalid;
    /// The plugin's state does not allow the step. See [`Error::illegal_transition`].
    ILLEGAL_TRANSITION = "illegal-transition", Invalid;
    /// The call's arguments do not fit together.
    INVALID_ARGUMENT = "invalid-argument", Invalid;
    /// The kernel does not compile.
    COMPILE_ERROR = "compile-error", Invalid;
    /// The device has no compiler for kernels.
    NO_COMPILER = "no-compiler", Unsupported;
    /// The backend's code panicked.
    PANIC = "panic", Fault;
    /// The backend or the device does not offer this.
    UNSUPPORTED = "unsupported", Unsupported;
    /// The device has too little memory.
    OUT_OF_MEMORY = "out-of-memory", OutOfMemory;
    /// The backend is not running.
    UNAVAILABLE = "unavailable", Unavailable;
    /// The backend or its driver failed.
    BACKEND_FAULT = "backend-fault", Fault;
    /// An isolated backend's worker ended before the work did. The work can be done again. The kind
    /// is `Fault` if only the build can have caused it.
    BACKEND_CRASHED = "backend-crashed", Unavailable;
    /// The buffer was in a worker's own memory when the worker ended. Writing it again mends it.
    BUFFER_LOST = "buffer-lost", Unavailable;
}

impl Code {
    /// The code as it stands in JSON.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A backend's code, or the kind's default if it is not short kebab-case. Only the host knows
    /// whether it has called something off, so a backend's "cancelled" is a failure like any other.
    pub(crate) fn from_backend(text: &str, kind: ErrorKind) -> Self {
        let plain = |c: u8| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-';
        if (1..=48).contains(&text.len()) && text.bytes().all(plain) && text != "cancelled" {
            Self(text.to_owned().into())
        } else {
            Self(kind.default_code().into())
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A failure: a code for programs, what happened, and what to do about it.
///
/// `{}` prints what happened, and `{:#}` adds the help on a second line.
#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
struct Details {
    code: Code,
    message: String,
    help: String,
    #[serde(skip)]
    kind: ErrorKind,
    #[serde(skip)]
    transition: Option<IllegalTransition>,
}

impl Error {
    /// An error of the kind that goes with `code`.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>, help: impl Into<String>) -> Self {
        let (kind, message, help) = (code.kind(), message.into(), help.into());
        Self(Box::new(Details { code, message, help, kind, transition: None }))
    }

    pub(crate) fn invalid(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self::new(Code::INVALID_ARGUMENT, message, help)
    }

    pub(crate) fn unreadable(path: &Path, cause: &std::io::Error) -> Self {
        if is_busy(cause) {
            let message = format!("{} is held open by another program", path.display());
            return Self::new(Code::UNREADABLE, message, "let the copy finish");
        }
        let message = format!("{} cannot be read: {cause}", path.display());
        Self::new(Code::UNREADABLE, message, "check the path and its permissions")
    }

    pub(crate) fn of_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Names what the message is about, unless it already does.
    pub(crate) fn about(mut self, subject: impl fmt::Display) -> Self {
        let subject = subject.to_string();
        if !self.0.message.starts_with(&subject) {
            self.0.message = format!("{subject}: {}", self.0.message);
        }
        self
    }

    /// Adds what follows from it to the message.
    pub(crate) fn followed_by(mut self, consequence: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {consequence}", self.0.message);
        self
    }

    /// The code.
    pub fn code(&self) -> &Code {
        &self.0.code
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What happened.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to do about it.
    pub fn help(&self) -> &str {
        &self.0.help
    }

    /// Whether it is a fault of one call's. A crash fails many calls at once, and is weighed once.
    pub(crate) fn is_fault_of_call(&self) -> bool {
        self.kind() == ErrorKind::Fault && *self.code() != Code::BACKEND_CRASHED
    }

    /// The state and the step, if this is [`Code::ILLEGAL_TRANSITION`].
    pub fn illegal_transition(&self) -> Option<IllegalTransition> {
        self.0.transition
    }
}

impl From<IllegalTransition> for Error {
    fn from(transition: IllegalTransition) -> Self {
        let states: Vec<_> = transition.step.allowed_from().iter().map(|s| s.to_string()).collect();
        let help = format!("that step needs the state {}", states.join(" or "));
        let mut error = Self::new(Code::ILLEGAL_TRANSITION, transition.to_string(), help);
        error.0.transition = Some(transition);
        error
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        if f.alternate() && !self.help().is_empty() {
            write!(f, "\n  help: {}", self.help())?;
        }
        Ok(())
    }
}

/// Reads well when `main` returns it.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {self:#}", self.code())
    }
}

impl std::error::Error for Error {}

/// Whether another program has the file open and shares it with nobody, as during a copy.
pub(crate) fn is_busy(error: &std::io::Error) -> bool {
    const SHARING_VIOLATION: i32 = 32;
    const LOCK_VIOLATION: i32 = 33;
    cfg!(windows) && matches!(error.raw_os_error(), Some(SHARING_VIOLATION | LOCK_VIOLATION))
}
