//! What the host offers to a plugin.

use abi_stable::StableAbi;

use super::Bytes;

/// The host's services, looked up by name as a plugin's tables are.
///
/// It and every table that it returns stay valid while the plugin is mapped.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Host {
    /// The first argument of `query` and of every service function.
    pub context: *mut (),
    /// Returns the service called `name` and stores its size, or returns null. Threads: any.
    pub query: unsafe extern "C" fn(context: *mut (), name: Bytes, size: *mut u64) -> *const (),
}

/// The name of `LogService`.
pub const LOG_SERVICE: &str = "hotbay.log/1";

/// How much a log record matters.
pub type LogLevel = u32;
/// Something failed.
pub const LOG_ERROR: LogLevel = 1;
/// Something deserves a look.
pub const LOG_WARN: LogLevel = 2;
/// Normal progress.
pub const LOG_INFO: LogLevel = 3;
/// Detail for debugging.
pub const LOG_DEBUG: LogLevel = 4;
/// Finer detail.
pub const LOG_TRACE: LogLevel = 5;

/// Writes to the program's log. Threads: any.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct LogService {
    /// Returns 1 if a record of this level would be kept, else 0.
    pub enabled: unsafe extern "C" fn(context: *mut (), level: LogLevel) -> u32,
    /// Writes one record.
    pub log: unsafe extern "C" fn(context: *mut (), level: LogLevel, message: Bytes),
}

/// The name of `ThreadExitService`.
pub const THREAD_EXIT_SERVICE: &str = "hotbay.thread-exit/1";

/// Code of the plugin's that runs when a thread ends.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct ThreadExit {
    /// Runs on the thread that is ending.
    pub run: unsafe extern "C" fn(),
}

/// Runs a plugin's thread-local destructors without tying the plugin to the thread's life.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct ThreadExitService {
    /// Has `exit` run once when the calling thread ends, unless the plugin was unmapped before.
    /// The plugin stays mapped while it runs.
    ///
    /// Returns 1, or 0 if the thread is already too far into its exit. Threads: any.
    pub register: unsafe extern "C" fn(context: *mut (), exit: ThreadExit) -> u32,
}

/// The name of `KeepService`.
pub const KEEP_SERVICE: &str = "hotbay.keep/1";

/// Holds a driver's handles, such as a context, for all generations of all plugins in the process.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct KeepService {
    /// Returns the handle kept under `name`. If there is none, it keeps `handle` until the process
    /// ends and returns that; a `handle` of 0 only looks.
    ///
    /// A kept handle is never released, and must need no plugin's code. Threads: any.
    pub keep: unsafe extern "C" fn(context: *mut (), name: Bytes, handle: u64) -> u64,
}
