//! A *bay* is where one backend's generations dock, one after another.
//!
//! It registers every *resident*: each buffer, kernel, stream and event that the program has made
//! on that backend. It orders their uses, destroys them when their work has ended, and moves them
//! to the next generation in a swap. It knows nothing of element types.
//!
//! `docs/architecture.md` has the order of the locks, and the paths of a call and of a swap.

// The parts. Each uses only those above it.
mod key;

mod bin;
mod dropped;
mod gate;
mod marks;
mod needs;
mod poller;
mod reads;
mod shapes;
mod stalls;

mod closing;
mod device;
mod room;

mod history;
mod serving;

mod queue;

mod usage;

mod cells;

mod provider;
mod register;

mod registry;

// What a bay does. Each adds methods to `Bay`, and uses only those above it.
mod release;

mod make;
mod submit;

mod reuse;
mod wait;

mod direct;
mod events;
mod phases;

mod named;
mod swap;

#[cfg(all(test, unix))]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

pub(crate) use cells::{BufferCell, Command, KernelCell, Region};
pub(crate) use device::Device;
pub(crate) use direct::Pin;
pub(crate) use named::{Answer, Attempt, Start};
pub(crate) use provider::{Plan, Provider, is_stand_in, stand_in};
pub(crate) use queue::Queue;
pub(crate) use registry::{OpCell, Rank, Registry, Wanted};
pub(crate) use release::WAIT_FOR_TRIM;
pub(crate) use serving::ServingGuard;
pub(crate) use swap::Held;

use crate::backend::ListedDevice;
use crate::error::{Error, Result};
use crate::observe::{OpMeter, OpStatus};
use crate::process::Process;
use crate::sync::{AtomicBool, AtomicUsize, Mutex};
use crate::task::Pool;
use bin::Bin;
use closing::Closing;
use gate::Gate;
use marks::Marks;
use poller::Poller;
use register::Register;
use room::{Occupant, Room};
use serving::KnownDevices;
use stalls::Stalls;

/// How often a dropped resident's work is looked at while the program makes no call.
const RELEASE_INTERVAL: Duration = Duration::from_millis(4);
/// The most kernels that are compiled at once for the program's futures.
const COMPILING_THREADS: usize = 4;

pub(crate) struct Bay {
    pub(crate) process: Process,
    /// The named ops that its streams can run, which all the bays of a host share.
    pub(crate) ops: Arc<Registry>,
    /// For each named op that any of its generations has provided.
    op_meters: parking_lot::Mutex<BTreeMap<String, Arc<OpMeter>>>,
    register: Arc<Gate<Register>>,
    devices: KnownDevices,
    marks: Arc<Marks>,
    bin: Arc<Bin>,
    /// How many residents the backend is destroying now, and how many it has destroyed.
    destroying: AtomicUsize,
    destroyed: AtomicUsize,
    /// Calls that ask for a buffer's address, or read a device's clock.
    queries: Arc<Room>,
    /// Checks of known answers, which queue work on streams of their own.
    checks: Arc<Room>,
    /// Passed to register a kernel. A swap closes it if new kernels keep outrunning their rebuild.
    new_kernels: Gate<()>,
    /// The latest swap or stop that has moved the doors.
    closing: Mutex<Option<Arc<Closing>>>,
    stalls: Arc<Stalls>,
    /// Freeing can block on a busy device, so it has a poller apart from the futures'.
    waits: Poller,
    releases: Poller,
    /// The release poller has a job that empties the bin.
    is_bin_polled: AtomicBool,
    pub(crate) compiling: Pool,
    /// The number of `Accelerator`s on this bay. Every other handle holds one.
    accelerators: AtomicUsize,
    /// Only the host's own checks use it, so no kernel on it is the program's.
    is_private: bool,
}

/// The right to queue work on the serving generation outside the bay's own streams. No handover
/// begins until it is dropped, by which time that work must have ended.
pub(crate) struct CheckPermit {
    pub(crate) serving: ServingGuard,
    _inside: Occupant,
}

impl Bay {
    /// `alarm` is called when a device is lost, or has had several faults.
    pub(crate) fn new(
        plugin: &str,
        ops: Arc<Registry>,
        alarm: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self::with_alarm(plugin, ops, alarm))
    }

    /// A bay for the checks that are made on a generation.
    pub(crate) fn private(plugin: &str) -> Arc<Self> {
        Arc::new(Self { is_private: true, ..Self::with_alarm(plugin, Registry::private(), || {}) })
    }

    fn with_alarm(
        plugin: &str,
        ops: Arc<Registry>,
        alarm: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self {
            process: Process::current(),
            ops,
            op_meters: Default::default(),
            register: Arc::default(),
            devices: KnownDevices::new(plugin, Arc::new(alarm)),
            marks: Arc::default(),
            bin: Arc::default(),
            destroying: AtomicUsize::new(0),
            destroyed: AtomicUsize::new(0),
            queries: Arc::default(),
            checks: Arc::default(),
            new_kernels: Gate::default(),
            closing: Mutex::default(),
            stalls: Arc::new(Stalls::new()),
            waits: Poller::new("hotbay-waits", Duration::ZERO),
            releases: Poller::new("hotbay-releases", RELEASE_INTERVAL),
            is_bin_polled: AtomicBool::new(false),
            compiling: Pool::new(COMPILING_THREADS),
            accelerators: AtomicUsize::new(0),
            is_private: false,
        }
    }

    /// The running generation.
    pub(crate) fn serving(&self) -> Result<ServingGuard> {
        self.process.check()?;
        self.register.bypass().guard()
    }

    /// Asks the running generation a question that passes no gate. If that fails because an isolated
    /// generation has made way for the next, the next is asked.
    pub(crate) fn ask<T>(&self, question: impl Fn(&ServingGuard) -> Result<T>) -> Result<T> {
        let mut serving = self.serving()?;
        loop {
            let answer = question(&serving);
            if answer.is_ok() || !serving.is_down() {
                return answer;
            }
            match self.register.enter().and_then(|register| register.guard()) {
                Ok(next) if !next.is_same_as(&serving) => serving = next,
                _ => return answer,
            }
        }
    }

    pub(crate) fn worker_pid(&self) -> Option<u32> {
        let serving = self.register.bypass().serving.clone();
        serving?.instance.worker_pid()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.register.bypass().running().is_ok()
    }

    /// Every device that any generation has had, in the order of their first appearance.
    pub(crate) fn all_devices(&self) -> Vec<Arc<Device>> {
        self.devices.all()
    }

    pub(crate) fn op_statuses(&self) -> Vec<OpStatus> {
        self.op_meters.lock().iter().map(|(name, meter)| OpStatus::new(name, meter)).collect()
    }

    /// The devices that the running generation last listed, best first.
    pub(crate) fn listed_devices(&self) -> Vec<Arc<Device>> {
        let listed = self.register.bypass().running().map(|serving| serving.listed());
        listed.into_iter().flatten().map(|(device, _)| device).collect()
    }

    /// Takes a new listing of the running generation's devices.
    pub(crate) fn relist(&self, listing: Vec<ListedDevice>) {
        if let Ok(serving) = self.register.bypass().running() {
            self.devices.take_listing(serving, listing);
        }
    }

    /// Waits out a handover, as one of the program's calls.
    pub(crate) fn permit_check(&self) -> Result<CheckPermit> {
        self.process.check()?;
        Ok(CheckPermit { _inside: self.checks.enter()?, serving: self.serving()? })
    }

    /// [`permit_check`](Self::permit_check), for the host's own checks. One that outlasts `limit`
    /// holds up no swap, since the swap may be its cure. That swap copies the buffers instead.
    pub(crate) fn permit_own_check(&self, limit: Duration) -> Result<CheckPermit> {
        Ok(CheckPermit { _inside: self.checks.enter_for(limit)?, serving: self.serving()? })
    }

    /// The number of residents that have not been destroyed.
    pub(crate) fn residents(&self) -> usize {
        self.register.bypass().residents()
    }

    pub(crate) fn accelerator_made(&self) {
        self.accelerators.fetch_add(1, Relaxed);
    }

    pub(crate) fn accelerator_dropped(&self) {
        self.accelerators.fetch_sub(1, Release);
    }

    /// Whether the program has any handle on this backend, or has dropped one whose work goes on.
    pub(crate) fn is_in_use(&self) -> bool {
        self.accelerators.load(Acquire) > 0 || self.residents() > 0
    }

    /// Sets how long a call of the host's may keep the program's callers waiting.
    pub(crate) fn set_stall_limit(&self, limit: Duration) {
        self.stalls.set_limit(limit);
    }

    /// Whether callers are stuck behind a call that the host made into the plugin.
    pub(crate) fn is_stalled(&self) -> bool {
        self.stalls.is_any_overdue()
    }

    /// Counts a call that the host refuses.
    #[cold]
    pub(crate) fn refuse(&self, device: &Device, error: Error) -> Error {
        if self.process.is_current() {
            device.meter.count_call();
            device.count_failure(&error);
        }
        error
    }
}
