//! `hotbay.lifecycle/1`: an instance from its creation to its end.

use abi_stable::StableAbi;

use super::{Bytes, Device, ErrorSink, Host, Instance, JsonSink, Status};

/// The name of `LifecycleTable`, which every plugin has.
pub const LIFECYCLE_INTERFACE: &str = "hotbay.lifecycle/1";

/// Tells a slow step that the host no longer waits for it.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Cancel {
    /// The argument of `is_cancelled`.
    pub context: *mut (),
    /// Returns 1 once the step should give up, else 0. Threads: any, until the step returns.
    pub is_cancelled: unsafe extern "C" fn(context: *mut ()) -> u32,
}

/// The order is `create`, `validate`, `initialize`, then `start` and `stop` in turn, `destroy`.
///
/// Those six run one at a time, with no other call on the instance in progress. One that has
/// nothing to do returns "ok": any other status fails the step.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct LifecycleTable {
    /// Makes an instance, without touching a driver or a device.
    pub create: unsafe extern "C" fn(host: Host, out: *mut Instance, error: ErrorSink) -> Status,

    /// Says what stands against `config` on this machine. The config is JSON that matches the
    /// manifest's schema, with defaults filled in. A relative path whose schema has
    /// `"format": "path"` has been joined to the config file's folder.
    ///
    /// Writes nothing, or an array of `{"severity": "error" or "warning", "code", "message",
    /// "help"}`. After an error whose code is `bad-config`, no other backend stands in for this
    /// one. State: loaded.
    pub validate: unsafe extern "C" fn(
        instance: Instance,
        config: Bytes,
        findings: JsonSink,
        error: ErrorSink,
    ) -> Status,

    /// Takes the config and finds the devices. State: loaded.
    pub initialize: unsafe extern "C" fn(
        instance: Instance,
        config: Bytes,
        cancel: Cancel,
        error: ErrorSink,
    ) -> Status,

    /// Gets ready for work. State: initialized or stopped.
    pub start: unsafe extern "C" fn(instance: Instance, cancel: Cancel, error: ErrorSink) -> Status,

    /// Goes idle. Queued work has ended. Handles stay valid: they can be destroyed while stopped,
    /// and used again after `start`. State: running.
    pub stop: unsafe extern "C" fn(instance: Instance, cancel: Cancel, error: ErrorSink) -> Status,

    /// Applies all of a new config, or none of it. On any failure the host swaps in a new
    /// instance instead, so "unsupported" is a fine answer.
    ///
    /// State: running. Threads: beside any call of another table.
    pub reconfigure:
        unsafe extern "C" fn(instance: Instance, config: Bytes, error: ErrorSink) -> Status,

    /// Checks one device, cheaply. Writes nothing for "healthy", or `{"status": "healthy",
    /// "degraded", "unhealthy" or "critical", "reason"}`.
    ///
    /// State: running. Threads: beside any call that needs that state.
    pub health: unsafe extern "C" fn(
        instance: Instance,
        device: Device,
        report: JsonSink,
        error: ErrorSink,
    ) -> Status,

    /// Writes nothing, or an object of named numbers.
    ///
    /// State: running. Threads: beside any call that needs that state.
    pub metrics:
        unsafe extern "C" fn(instance: Instance, metrics: JsonSink, error: ErrorSink) -> Status,

    /// Ends the instance, even if it reports a failure. Every handle has been destroyed.
    /// State: any but running.
    pub destroy: unsafe extern "C" fn(instance: Instance, error: ErrorSink) -> Status,

    /// Says whether the code may be unmapped. It may if no thread of its own is alive and nothing
    /// outside, such as a thread-local destructor or a callback, points into it.
    ///
    /// "Pending" asks the host to try again shortly. After a failure the code stays mapped, and
    /// the message is reported as the reason. State: every instance is destroyed.
    pub can_unload: unsafe extern "C" fn(error: ErrorSink) -> Status,
}
