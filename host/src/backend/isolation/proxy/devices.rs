//! A proxy's devices, and the calls that ask about them.

use std::collections::BTreeMap;

use hotbay_plugin_api::{DeviceKind, Health, HealthReport, MemoryKind};
use serde_json::Value;

use super::{Proxy, State, Using};
use crate::backend::command::{Command, Op};
use crate::backend::handles::{DeviceHandle, KernelHandle, Place};
use crate::backend::isolation::death::Cause;
use crate::backend::isolation::wire::entry::Encoded;
use crate::backend::isolation::wire::message::{Request, Way};
use crate::backend::reports::{ListedDevice, bounded_metrics, check_listing};
use crate::error::{Code, Error, Result};

/// The coarsest granularity of blocks that is believed.
const COARSEST: usize = 1 << 30;
/// The most freed memory that is kept for a backend that names no limit.
const USUAL_POOL_LIMIT: usize = 256 << 20;

pub(super) struct KnownDevice {
    pub(super) stable_id: String,
    pub(super) is_gpu: bool,
    /// What has been found out about each kind of memory.
    ways: Vec<(MemoryKind, Option<Way>)>,
    /// It is asked for with the first buffer under each config.
    pub(super) pool_limit: Option<usize>,
    /// A worker was killed because it found the device lost, and none has found it well since.
    was_lost: bool,
}

impl KnownDevice {
    fn way(&self, kind: MemoryKind) -> Option<Option<Way>> {
        self.ways.iter().find(|(known, _)| *known == kind).map(|(_, way)| *way)
    }

    /// Whether a new buffer has to wait for the work of every stream.
    pub(super) fn adopts(&self) -> bool {
        self.ways.iter().any(|(_, way)| matches!(way, Some(Way::Adopt { .. })))
    }

    /// Whether the host can lend out its own addresses as the device's.
    pub(super) fn is_leasable(&self) -> bool {
        !self.is_gpu && self.way(MemoryKind::Device).flatten().is_some_and(Way::is_native)
    }
}

impl State {
    pub(super) fn device(&mut self, device: DeviceHandle) -> &mut KnownDevice {
        &mut self.devices[device.0 as usize - 1]
    }
}

impl Using<'_> {
    /// Has the worker list its devices, and returns them under the host's handles.
    pub(super) fn list(&self) -> Result<Vec<ListedDevice>> {
        let mut listed: Vec<ListedDevice> = self.call(Request::Devices, self.step)?;
        check_listing(&listed).map_err(|error| self.garbage(error))?;
        let (mut state, mut handles) = (self.proxy.state.lock(), self.devices.lock());
        for ListedDevice { handle, facts } in &mut listed {
            let known = state.devices.iter().position(|it| it.stable_id == facts.stable_id);
            let index = known.unwrap_or_else(|| {
                state.devices.push(KnownDevice {
                    stable_id: facts.stable_id.clone(),
                    is_gpu: facts.kind == DeviceKind::Gpu,
                    ways: Vec::new(),
                    pool_limit: None,
                    was_lost: false,
                });
                state.devices.len() - 1
            });
            let own = DeviceHandle(index as u64 + 1);
            handles.insert(own, std::mem::replace(handle, own));
        }
        Ok(listed)
    }

    /// How the device uses the host's memory for this kind of buffer, if it can.
    pub(super) fn way(&self, device: DeviceHandle, kind: MemoryKind) -> Result<Option<Way>> {
        if let Some(known) = self.proxy.state.lock().device(device).way(kind) {
            return Ok(known);
        }
        let way = self.call(Request::FindWay(self.device(device)?, kind), self.work)?;
        if let Some(Way::Share { granularity }) = way
            && !(kind == MemoryKind::Device
                && granularity.is_power_of_two()
                && granularity <= COARSEST)
        {
            return Err(self.garbage("a granularity that cannot be"));
        }
        self.proxy.state.lock().device(device).ways.push((kind, way));
        Ok(way)
    }

    pub(super) fn learn_pool_limit(&self, device: DeviceHandle) -> Result<()> {
        if self.proxy.state.lock().device(device).pool_limit.is_none() {
            let limit = self.call(Request::PoolLimit(self.device(device)?), self.work);
            self.record()?.device(device).pool_limit = Some(limit.unwrap_or(USUAL_POOL_LIMIT));
        }
        Ok(())
    }

    /// Takes from a device's claims the memory that the program could not see from its own process.
    fn mask(&self, ListedDevice { handle, facts }: &mut ListedDevice) -> Result<()> {
        let claims = &mut facts.capabilities;
        if facts.kind == DeviceKind::Gpu {
            // Trying would make a context on a device that may never be used.
            let offers = self.proxy.state.lock().offers;
            claims.pinned_memory &= offers.has_import;
            claims.unified_memory &= offers.has_import && !offers.has_shared_memory;
        } else {
            let has_way = |kind| self.way(*handle, kind).map(|way| way.is_some());
            has_way(MemoryKind::Device)?;
            claims.pinned_memory = claims.pinned_memory && has_way(MemoryKind::Pinned)?;
            claims.unified_memory = claims.unified_memory && has_way(MemoryKind::Unified)?;
        }
        Ok(())
    }
}

impl Proxy {
    pub(crate) fn devices(&self) -> Result<Vec<ListedDevice>> {
        self.ask(|worker| {
            let mut listed = worker.list()?;
            listed.iter_mut().try_for_each(|device| worker.mask(device)).map(|()| listed)
        })
    }

    /// What isolation cannot do for these devices, if there is such a thing.
    pub(crate) fn warning(&self, devices: &[ListedDevice]) -> Option<Error> {
        let mut state = self.state.lock();
        let has_import = state.offers.has_import;
        let message = devices.iter().find_map(|listed| {
            match state.device(listed.handle).way(MemoryKind::Device) {
                Some(Some(Way::Adopt { .. })) => {
                    Some("its own memory limit does not hold while it is isolated")
                }
                Some(Some(_)) => None,
                None if has_import => None,
                _ => Some("its buffers are in its worker's memory, so a crash loses them"),
            }
        })?;
        let help = "use a build that can import memory (`hotbay.import/1`)";
        Some(Error::new(Code::UNSUPPORTED, message, help))
    }

    pub(crate) fn has_native(&self) -> bool {
        self.state.lock().devices.iter().any(KnownDevice::is_leasable)
    }

    /// A device that is reported lost gets a new worker. It counts as lost only if that is no cure.
    pub(crate) fn health(&self, device: DeviceHandle) -> Result<HealthReport> {
        if self.state.lock().devices.is_empty() {
            // It is an op plugin, whose one handle is the same in every worker.
            return self.ask(|worker| worker.call(Request::Health(device), worker.step));
        }
        self.ask(|worker| {
            let report: HealthReport =
                worker.call(Request::Health(worker.device(device)?), worker.step)?;
            let is_lost = report.status == Health::Critical;
            let was_lost =
                std::mem::replace(&mut worker.record()?.device(device).was_lost, is_lost);
            if is_lost && !was_lost {
                return Err(worker.end(Cause::DeviceLost(Error::new(
                    Code::DEVICE_LOST,
                    report.reason,
                    "",
                ))));
            }
            Ok(report)
        })
    }

    /// The backend takes the host's spares for buffers in use, so those figures are put right.
    pub(crate) fn metrics(&self) -> Result<BTreeMap<String, f64>> {
        let worker = self.present(&mut self.state.lock()).ok_or_else(|| {
            Error::new(Code::UNSUPPORTED, "there are no figures between two workers", "ask again")
        })?;
        worker.unmap_unused(worker.work)?;
        let all: BTreeMap<String, Value> = worker.call(Request::Metrics, worker.step)?;
        let (mut all, spare) =
            (bounded_metrics(all), self.state.lock().ledger.spare_bytes(None) as f64);
        for (name, change) in [("memory_used_bytes", -spare), ("memory_pooled_bytes", spare)] {
            if let Some(bytes) = all.get_mut(name) {
                *bytes = (*bytes + change).max(0.0);
            }
        }
        Ok(all)
    }

    pub(crate) fn supports_op(&self, device: DeviceHandle, op: Op<Place>) -> bool {
        let words = Encoded::of(&Command::<_, KernelHandle>::Op(op)).words;
        let ask = |worker: &Using| {
            worker.call(Request::Supports(worker.device(device)?, words.to_vec()), worker.work)
        };
        self.ask(ask).unwrap_or(false)
    }

    pub(crate) fn free_memory(&self, device: DeviceHandle) -> Result<u64> {
        let free: u64 = self
            .ask(|worker| worker.call(Request::FreeMemory(worker.device(device)?), worker.work))?;
        let mut state = self.state.lock();
        let (spare, stable_id) =
            (state.ledger.spare_bytes(Some(device)), state.device(device).stable_id.clone());
        drop(state);
        Ok(free.saturating_add((spare + self.heap.free_bytes_on(&stable_id)) as u64))
    }
}
