//! Where one backend's generations dock, and the register of all that a program holds on it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hotbay_plugin_api::abi;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::buffer::BufferCell;
use super::device::Device;
use super::event::EventEntry;
use super::gate::{self, Gate};
use super::kernel::KernelCell;
use super::queue::Queue;
use super::release::Doomed;
use crate::backend::{Instance, ListedDevice};
use crate::budget::Budget;
use crate::error::{Code, Error, Result};
use crate::process::Process;

pub(crate) struct Bay {
    id: String,
    pub(super) process: Process,
    pub(super) control: Gate<Registry>,
    /// Something dropped is waiting for queued work to end.
    pub(super) has_doomed: AtomicBool,
    /// Every device that any generation has had.
    devices: Mutex<Vec<Arc<Device>>>,
    alarm: Arc<dyn Fn() + Send + Sync>,
}

/// A started instance and its devices.
///
/// Every call outside a stream is made through a clone of its `Arc`, and outside the control gate.
/// So a slow one holds up no swap, and the count of clones tells when the instance is quiet.
pub(crate) struct Serving {
    pub(crate) instance: Arc<Instance>,
    devices: Mutex<Vec<Docked>>,
}

struct Docked {
    device: Arc<Device>,
    handle: abi::Device,
    /// It was in the latest listing. Handles on one that was not still work if they can.
    listed: bool,
}

#[derive(Default)]
pub(super) struct Registry {
    pub(super) access: Access,
    pub(super) streams: Slab<Arc<Gate<Queue>>>,
    pub(super) buffers: Slab<Arc<BufferCell>>,
    pub(super) kernels: Slab<Arc<KernelCell>>,
    pub(super) events: Slab<EventEntry>,
    pub(super) doomed: VecDeque<Doomed>,
}

#[derive(Default)]
pub(super) enum Access {
    Open(Arc<Serving>),
    /// All work has ended. Things can be destroyed, and nothing else.
    Stopped(Arc<Serving>),
    /// A lifecycle step has the instance to itself. Drops wait for it.
    Away,
    /// There is no instance, or a step on it never returned. What is dropped is forgotten.
    #[default]
    Empty,
}

impl Registry {
    pub(super) fn open(&self) -> Result<&Arc<Serving>> {
        match &self.access {
            Access::Open(serving) => Ok(serving),
            _ => Err(not_running()),
        }
    }

    pub(super) fn stream_gates(&self) -> Vec<Arc<Gate<Queue>>> {
        self.streams.iter().map(|(_, gate)| gate.clone()).collect()
    }
}

#[cold]
pub(super) fn not_running() -> Error {
    let help = "start it again, or select another accelerator";
    Error::new(Code::UNAVAILABLE, "this accelerator's backend is not running", help)
}

impl Serving {
    pub(super) fn handle_of(&self, device: &Arc<Device>) -> Result<abi::Device> {
        let devices = self.devices.lock();
        let docked = devices.iter().find(|docked| Arc::ptr_eq(&docked.device, device));
        docked.map(|docked| docked.handle).ok_or_else(|| {
            Error::new(
                Code::NO_DEVICE,
                format!("{} is gone", device.id()),
                "select another accelerator",
            )
        })
    }

    /// The devices of the latest listing, best first.
    pub(crate) fn devices(&self) -> Vec<(Arc<Device>, abi::Device)> {
        let devices = self.devices.lock();
        devices
            .iter()
            .filter(|docked| docked.listed)
            .map(|docked| (docked.device.clone(), docked.handle))
            .collect()
    }

    /// Waits until no call outside a stream is in progress. The bay must have let go of it.
    pub(crate) fn quiet(self: &Arc<Self>, budget: &Budget) -> Result<()> {
        budget.poll("waiting for calls in flight", || Arc::strong_count(self) == 1)?;
        // Pairs with the release in each `Arc::drop`, so that those calls come before what follows.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        Ok(())
    }
}

impl Bay {
    /// `alarm` is called when a device is lost.
    pub(crate) fn new(id: &str, alarm: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            id: id.to_owned(),
            process: Process::current(),
            control: Gate::new(Registry::default()),
            has_doomed: AtomicBool::new(false),
            devices: Mutex::default(),
            alarm: Arc::new(alarm),
        })
    }

    pub(crate) fn all_devices(&self) -> Vec<Arc<Device>> {
        self.devices.lock().clone()
    }

    /// Makes a [`Serving`] of an instance that lists these devices.
    pub(crate) fn dock(&self, instance: Arc<Instance>, listed: Vec<ListedDevice>) -> Arc<Serving> {
        let serving = Arc::new(Serving { instance, devices: Mutex::default() });
        self.relist(&serving, listed);
        serving
    }

    /// Takes a new listing. A device is the same as before if its stable id is.
    pub(crate) fn relist(&self, serving: &Serving, listed: Vec<ListedDevice>) {
        let mut known = self.devices.lock();
        let mut now = Vec::new();
        for ListedDevice { handle, facts } in listed {
            let earlier =
                known.iter().find(|device| device.facts().stable_id == facts.stable_id).cloned();
            let device = earlier.unwrap_or_else(|| {
                known.push(Arc::new(Device::new(&self.id, facts.clone(), self.alarm.clone())));
                known[known.len() - 1].clone()
            });
            device.set_facts(facts);
            now.push(Docked { device, handle, listed: true });
        }
        let mut docked = serving.devices.lock();
        for earlier in docked.drain(..) {
            if !now.iter().any(|docked| Arc::ptr_eq(&docked.device, &earlier.device)) {
                now.push(Docked { listed: false, ..earlier });
            }
        }
        *docked = now;
    }

    /// The running generation.
    pub(crate) fn serving(&self) -> Result<Arc<Serving>> {
        self.process.check()?;
        self.control.lock().open().cloned()
    }

    /// Makes something on the running generation and registers it. If a swap comes between the
    /// two, it is undone and made again on the new generation.
    pub(super) fn make<R>(
        &self,
        device: &Arc<Device>,
        make: impl Fn(&Instance, abi::Device) -> Result<u64>,
        undo: fn(&Instance, u64) -> Result<()>,
        register: impl FnOnce(&mut Registry, &Serving, u64) -> R,
    ) -> Result<R> {
        self.process.check()?;
        device.meter.count_call();
        loop {
            let serving = device.outcome(self.serving())?;
            let made = serving.handle_of(device).and_then(|handle| make(&serving.instance, handle));
            let mut registry = self.control.enter();
            if registry.open().is_ok_and(|now| Arc::ptr_eq(now, &serving)) {
                return Ok(register(&mut registry, &serving, device.outcome(made)?));
            }
            drop(registry);
            if let Ok(raw) = made {
                let _ = device.outcome(undo(&serving.instance, raw));
            }
        }
    }

    /// Runs `action` with every gate closed and all queued work ended.
    pub(super) fn closed<R>(
        &self,
        budget: &Budget,
        action: impl FnOnce(&mut Registry, &mut [MutexGuard<'_, Queue>]) -> R,
    ) -> Result<(R, std::time::Duration)> {
        gate::close(&self.control, Registry::stream_gates, budget, action)
    }

    /// Lets calls in.
    pub(crate) fn open(&self, serving: Arc<Serving>) {
        let streams = {
            let mut registry = self.control.lock();
            registry.access = Access::Open(serving);
            registry.stream_gates()
        };
        streams.iter().for_each(|stream| stream.lock().running = true);
    }

    /// Lets queued work end, refuses further calls, and hands out the generation.
    pub(crate) fn shut(&self, budget: &Budget) -> Result<Arc<Serving>> {
        let shut = self.closed(budget, |registry, streams| {
            let serving = registry.open()?.clone();
            streams.iter_mut().for_each(|stream| stream.running = false);
            registry.access = Access::Away;
            Ok(serving)
        });
        shut?.0
    }

    /// Takes back a generation that has stopped, so that what is dropped can be destroyed.
    pub(crate) fn park(&self, serving: Arc<Serving>) {
        self.control.lock().access = Access::Stopped(serving);
        self.reap(true);
    }

    /// Hands out the generation that was parked.
    pub(crate) fn unpark(&self) -> Option<Arc<Serving>> {
        let mut registry = self.control.lock();
        let Access::Stopped(serving) = &registry.access else { return None };
        let serving = serving.clone();
        registry.access = Access::Away;
        Some(serving)
    }

    /// Forgets the generation that was handed out, and whatever still lives on it.
    pub(crate) fn vacate(&self) {
        self.control.lock().access = Access::Empty;
        self.reap(true);
    }

    /// Buffers, streams, events and kernels that have not been destroyed.
    pub(crate) fn objects(&self) -> usize {
        let registry = self.control.lock();
        registry.streams.len()
            + registry.buffers.len()
            + registry.kernels.len()
            + registry.events.len()
    }
}
