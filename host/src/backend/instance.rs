//! One instance of a backend, wherever it runs: the count of calls in progress, and its end.

mod calls;
mod imports;
mod isolated;
mod plans;

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

pub(crate) use calls::Description;

use super::foreign::ForeignMemory;
use super::handles::{BufferHandle, Handle};
use super::image::Image;
#[cfg(unix)]
use super::isolation::Proxy;
use super::local::{Ending, Local};
use crate::error::Result;
use crate::process::Process;
use crate::sync::{AtomicBool, AtomicUsize, Mutex};
use crate::time_limit::{Cancel, TimeLimit};

/// A backend that its plugin has created.
///
/// Its callers keep the ABI's rules on states and threads, and pass only live handles of this
/// instance: `supervisor` does so for the lifecycle, and `bay` for the rest. Once it is shared, a
/// call is made only inside a stream's gate or through a [`CallGuard`], so that a stop can tell when
/// no call is in progress.
pub(crate) struct Instance {
    home: Home,
    /// No other instance in the process has this number, and it is never 0.
    pub(crate) serial: u64,
    /// The number of [`CallGuard`]s.
    guards: AtomicUsize,
    /// The last guard must unload the instance.
    is_unloading: AtomicBool,
    /// Handles that nothing refers to, and that could not be destroyed where they were let go.
    leftovers: Mutex<Vec<Handle>>,
    /// The program's memory under each buffer that was imported. It is dropped after `home`.
    imports: parking_lot::Mutex<HashMap<BufferHandle, Arc<ForeignMemory>>>,
    /// It spares the lock to a backend that has never imported anything.
    has_imported: std::sync::atomic::AtomicBool,
    process: Process,
}

#[cfg_attr(unix, expect(clippy::large_enum_variant, reason = "a call reads the tables in place"))]
enum Home {
    Here(Local),
    #[cfg(unix)]
    Worker(Arc<Proxy>),
}

/// Calls a method that both homes have.
macro_rules! forward {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        match &$self.home {
            Home::Here(local) => local.$method($($argument),*),
            #[cfg(unix)]
            Home::Worker(proxy) => proxy.$method($($argument),*),
        }
    };
}

/// Evaluates `then` with the proxy if the instance is isolated, and `otherwise` if it is not.
macro_rules! if_isolated {
    ($instance:expr, $proxy:pat => $then:expr, else $otherwise:expr) => {
        match &$instance.home {
            #[cfg(unix)]
            Home::Worker($proxy) => $then,
            Home::Here(_) => $otherwise,
        }
    };
}

use {forward, if_isolated};

/// The right to call an instance from outside a stream's gate. Stopping and unloading wait until
/// every guard has been dropped, including those of threads that were abandoned.
pub(crate) struct CallGuard(Arc<Instance>);

impl CallGuard {
    pub(crate) fn instance(&self) -> &Arc<Instance> {
        &self.0
    }
}

impl Deref for CallGuard {
    type Target = Instance;

    fn deref(&self) -> &Instance {
        &self.0
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        if self.guards.fetch_sub(1, SeqCst) == 1 && self.is_unloading.load(SeqCst) {
            self.end().warn();
        }
    }
}

impl Instance {
    /// An instance in this process.
    pub(crate) fn create(image: Image) -> Result<Self> {
        Local::create(image).map(|local| Self::at(Home::Here(local)))
    }

    fn at(home: Home) -> Self {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        Self {
            home,
            serial: NEXT.fetch_add(1, SeqCst),
            guards: AtomicUsize::new(0),
            is_unloading: AtomicBool::new(false),
            leftovers: Mutex::default(),
            imports: Default::default(),
            has_imported: Default::default(),
            process: Process::current(),
        }
    }

    /// The caller must know that no stop or unload has begun, or be the one that makes it.
    pub(crate) fn guard(self: &Arc<Self>) -> CallGuard {
        self.guards.fetch_add(1, SeqCst);
        CallGuard(self.clone())
    }

    /// Whether no call outside a stream is in progress.
    pub(crate) fn is_quiet(&self) -> bool {
        self.guards.load(SeqCst) == 0
    }

    pub(crate) fn wait_until_quiet(&self, limit: &TimeLimit) -> Result<()> {
        limit.poll("a call into the backend", || self.is_quiet())
    }

    /// Destroys the leftovers, and stops the instance if it was started.
    pub(crate) fn stop(&self, flag: &Cancel) -> Result<()> {
        self.destroy_leftovers();
        forward!(self.stop(flag))
    }

    /// Keeps handles for [`destroy_leftovers`](Self::destroy_leftovers). It calls no plugin.
    pub(crate) fn destroy_later(&self, handles: impl IntoIterator<Item = Handle>) {
        self.leftovers.lock().extend(handles);
    }

    pub(crate) fn destroy_leftovers(&self) {
        self.destroy_all(self.take_leftovers());
    }

    pub(crate) fn take_leftovers(&self) -> Vec<Handle> {
        std::mem::take(&mut *self.leftovers.lock())
    }

    pub(crate) fn destroy_all(&self, handles: Vec<Handle>) {
        let failures = handles.into_iter().filter_map(|handle| self.destroy(handle).err());
        if let Some(error) = failures.last() {
            tracing::warn!("a backend did not release a handle: {error}");
        }
    }

    /// Stops, destroys and unmaps the instance. No stream may be left on it, and no new guard may
    /// be taken. While a guard is still held, the last guard does the work. The result is then
    /// `None`, unless the code was in a worker, which can be killed.
    pub(crate) fn unload(&self) -> Option<Ending> {
        self.is_unloading.store(true, SeqCst);
        if self.is_quiet() {
            return Some(self.end());
        }
        if_isolated!(self, proxy => Some(proxy.abandon()), else None)
    }

    fn end(&self) -> Ending {
        self.destroy_leftovers();
        forward!(self.end())
    }
}

/// An instance that was never unloaded, as when its loading was abandoned, is unloaded here.
impl Drop for Instance {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.end().warn();
        } else {
            // A forked child shares the buffers' memory with its parent, and must not release it.
            if_isolated!(self, proxy => std::mem::forget(proxy.clone()), else ());
        }
    }
}
