//! What the host offers to one plugin file: its log, and its thread-exit callbacks.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use hotbay_plugin_api::{abi, catch_panic};
use parking_lot::RwLock;
use tracing::Level;

use super::sinks::text;

pub(super) struct Services {
    plugin: String,
    /// Whether the file's code may still be called. A callback holds it for reading.
    mapped: RwLock<bool>,
}

impl Services {
    pub(super) fn new(plugin: &str) -> Arc<Self> {
        Arc::new(Self { plugin: plugin.to_owned(), mapped: RwLock::new(true) })
    }

    /// Valid for as long as `self` is.
    pub(super) fn host(self: &Arc<Self>) -> abi::Host {
        abi::Host { context: Arc::as_ptr(self).cast_mut().cast(), query }
    }

    /// Runs this thread's callback, waits for others that are running, and drops those still to
    /// come. Returns false if one keeps running. The file's code must be called no more.
    pub(super) fn forget_threads(&self) -> bool {
        let own = EXITS.try_with(|exits| {
            let is_ours = |exit: &mut (Arc<Self>, _)| std::ptr::eq(&*exit.0, self);
            Exits(exits.borrow_mut().0.extract_if(.., is_ours).collect())
        });
        drop(own);
        let mapped = self.mapped.try_write_for(std::time::Duration::from_secs(5));
        mapped.map(|mut mapped| *mapped = false).is_some()
    }
}

unsafe extern "C" fn query(_: *mut (), name: abi::Bytes, size: *mut u64) -> *const () {
    fn found<T>(table: &'static T) -> (*const (), usize) {
        (std::ptr::from_ref(table).cast(), size_of::<T>())
    }
    // SAFETY: by the ABI's contract the name is live, and `size` is null or valid.
    let (name, size) = unsafe { (text(name), size.as_mut()) };
    let (table, bytes) = match name.as_str() {
        abi::LOG_SERVICE => found(&abi::LogService { enabled, log }),
        abi::THREAD_EXIT_SERVICE => found(&abi::ThreadExitService { register }),
        abi::KEEP_SERVICE => found(&hotbay_plugin_api::driver::KEEP),
        _ => (std::ptr::null(), 0),
    };
    if let Some(size) = size {
        *size = bytes as u64;
    }
    table
}

/// Expands a `tracing` macro, whose level must be a constant, for a level that is not.
macro_rules! at_level {
    ($level:expr, $macro:ident $(, $($rest:tt)*)?) => {
        match $level {
            abi::LOG_ERROR => tracing::$macro!(target: "hotbay::plugin", Level::ERROR $(, $($rest)*)?),
            abi::LOG_WARN => tracing::$macro!(target: "hotbay::plugin", Level::WARN $(, $($rest)*)?),
            abi::LOG_INFO => tracing::$macro!(target: "hotbay::plugin", Level::INFO $(, $($rest)*)?),
            abi::LOG_DEBUG => tracing::$macro!(target: "hotbay::plugin", Level::DEBUG $(, $($rest)*)?),
            _ => tracing::$macro!(target: "hotbay::plugin", Level::TRACE $(, $($rest)*)?),
        }
    };
}

/// Where a worker sends its plugin's log, and the levels that its host wants.
pub(super) struct LogRelay {
    pub(super) levels: Vec<abi::LogLevel>,
    pub(super) send: fn(abi::LogLevel, &str),
}

/// It is set only in a worker.
pub(super) static LOG_RELAY: OnceLock<LogRelay> = OnceLock::new();

// The program's subscriber may panic, and that must not unwind into the plugin.

pub(super) fn is_logged(level: abi::LogLevel) -> bool {
    if let Some(relay) = LOG_RELAY.get() {
        return relay.levels.contains(&level);
    }
    catch_panic(|| Ok(at_level!(level, enabled))).unwrap_or(false)
}

pub(super) fn write_log(plugin: &str, level: abi::LogLevel, message: &str) {
    if let Some(relay) = LOG_RELAY.get() {
        return (relay.send)(level, message);
    }
    let _ = catch_panic(|| {
        at_level!(level, event, plugin, "{message}");
        Ok(())
    });
}

unsafe extern "C" fn enabled(_: *mut (), level: abi::LogLevel) -> u32 {
    is_logged(level).into()
}

unsafe extern "C" fn log(context: *mut (), level: abi::LogLevel, message: abi::Bytes) {
    // SAFETY: the context is the one in `Services::host`, and the message is live for the call.
    let (services, message) = unsafe { (&*context.cast::<Services>(), text(message)) };
    write_log(&services.plugin, level, &message);
}

/// The callbacks to run when a thread ends.
struct Exits(Vec<(Arc<Services>, abi::ThreadExit)>);

thread_local! {
    static EXITS: RefCell<Exits> = const { RefCell::new(Exits(Vec::new())) };
}

impl Drop for Exits {
    fn drop(&mut self) {
        for (services, exit) in self.0.drain(..).rev() {
            let mapped = services.mapped.read();
            if *mapped {
                // SAFETY: the plugin asked for this call, and the lock keeps it mapped.
                unsafe { (exit.run)() };
            }
        }
    }
}

unsafe extern "C" fn register(context: *mut (), exit: abi::ThreadExit) -> u32 {
    // SAFETY: the context is the pointer of an `Arc` that lives while the plugin is mapped.
    let services = unsafe {
        Arc::increment_strong_count(context.cast::<Services>());
        Arc::from_raw(context.cast::<Services>())
    };
    let registered = EXITS.try_with(|exits| {
        let exits = &mut exits.borrow_mut().0;
        // A long-lived thread sees many generations come and go.
        exits.retain(|(earlier, _)| earlier.mapped.try_read().is_none_or(|mapped| *mapped));
        exits.push((services, exit));
    });
    registered.is_ok().into()
}
