//! The generation that a bay holds, and its handles for the bay's devices.

use std::ops::Deref;
use std::sync::Arc;

use hotbay_plugin_api::DeviceFacts;
use parking_lot::Mutex;

use super::device::{Alarm, Device};
use crate::backend::{CallGuard, DeviceHandle, Instance, ListedDevice};
use crate::error::{Code, Error, Result};

/// A started instance and its devices.
pub(crate) struct Serving {
    pub(super) instance: Arc<Instance>,
    devices: Mutex<Vec<Offered>>,
}

struct Offered {
    device: Arc<Device>,
    handle: DeviceHandle,
    /// It was in the latest listing. The program's handles on a device that has dropped out of the
    /// listing still work if they can.
    is_listed: bool,
}

impl Serving {
    pub(super) fn handle_of(&self, device: &Device) -> Result<DeviceHandle> {
        let devices = self.devices.lock();
        let offered = devices.iter().find(|offered| std::ptr::eq(&*offered.device, device));
        offered.map(|offered| offered.handle).ok_or_else(|| {
            let message = format!("{} is gone", device.id());
            Error::new(Code::NO_DEVICE, message, "select another accelerator")
        })
    }

    /// The devices of the latest listing, best first.
    pub(super) fn listed(&self) -> Vec<(Arc<Device>, DeviceHandle)> {
        let devices = self.devices.lock();
        let listed = devices.iter().filter(|offered| offered.is_listed);
        listed.map(|offered| (offered.device.clone(), offered.handle)).collect()
    }
}

/// The serving generation, with the right to call it. A call through this holds up no swap, but
/// the generation is not stopped before it is dropped.
pub(crate) struct ServingGuard {
    pub(super) serving: Arc<Serving>,
    guard: CallGuard,
}

impl ServingGuard {
    pub(super) fn new(serving: &Arc<Serving>) -> Self {
        Self { serving: serving.clone(), guard: serving.instance.guard() }
    }

    pub(crate) fn handle_of(&self, device: &Device) -> Result<DeviceHandle> {
        self.serving.handle_of(device)
    }

    pub(crate) fn listed(&self) -> Vec<(Arc<Device>, DeviceHandle)> {
        self.serving.listed()
    }

    /// Trims the pool of each listed device, even if one fails.
    pub(super) fn trim_pools(&self) -> Result<()> {
        let trimmed: Vec<_> = self.listed().iter().map(|&(_, it)| self.trim_pool(it)).collect();
        trimmed.into_iter().collect()
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.serving, &other.serving)
    }
}

impl Deref for ServingGuard {
    type Target = CallGuard;

    fn deref(&self) -> &CallGuard {
        &self.guard
    }
}

/// Every device that any generation of a backend has had.
pub(super) struct KnownDevices {
    plugin: String,
    all: Mutex<Vec<Arc<Device>>>,
    alarm: Alarm,
}

impl KnownDevices {
    pub(super) fn new(plugin: &str, alarm: Alarm) -> Self {
        Self { plugin: plugin.to_owned(), all: Mutex::default(), alarm }
    }

    pub(super) fn all(&self) -> Vec<Arc<Device>> {
        self.all.lock().clone()
    }

    /// The device that has these facts' stable id. It is added if it is new.
    pub(super) fn know(&self, facts: DeviceFacts) -> Arc<Device> {
        let mut all = self.all.lock();
        let index = self.index_of(&mut all, facts);
        all[index].clone()
    }

    fn index_of(&self, all: &mut Vec<Arc<Device>>, facts: DeviceFacts) -> usize {
        let known = all.iter().position(|device| device.facts().stable_id == facts.stable_id);
        let index = known.unwrap_or(all.len());
        match all.get(index) {
            Some(device) => device.set_facts(facts),
            None => all.push(Arc::new(Device::new(&self.plugin, index, facts, self.alarm.clone()))),
        }
        index
    }

    /// An instance with its handles for the devices that are known already. It changes no device,
    /// so a swap can make it early, and [`take_listing`](Self::take_listing) after the pause.
    pub(super) fn serving(
        &self,
        instance: Arc<Instance>,
        listing: &[ListedDevice],
    ) -> Arc<Serving> {
        let all = self.all.lock();
        let known = listing.iter().filter_map(|ListedDevice { handle, facts }| {
            let device = all.iter().find(|it| it.facts().stable_id == facts.stable_id)?.clone();
            Some(Offered { device, handle: *handle, is_listed: true })
        });
        Arc::new(Serving { instance, devices: Mutex::new(known.collect()) })
    }

    /// Gives `serving` a new listing. A device is the same as before if its stable id is.
    pub(super) fn take_listing(&self, serving: &Serving, listing: Vec<ListedDevice>) {
        let mut all = self.all.lock();
        // A vanished device gives up its id before another takes it.
        for device in all.iter() {
            let own = device.facts();
            if listing.iter().all(|listed| listed.facts.stable_id != own.stable_id)
                && listing.iter().any(|listed| listed.facts.ordinal == own.ordinal)
            {
                device.displace();
            }
        }
        let mut offered = Vec::new();
        for ListedDevice { handle, facts } in listing {
            let index = self.index_of(&mut all, facts);
            offered.push(Offered { device: all[index].clone(), handle, is_listed: true });
        }
        let mut devices = serving.devices.lock();
        for earlier in devices.drain(..) {
            if !offered.iter().any(|now| Arc::ptr_eq(&now.device, &earlier.device)) {
                offered.push(Offered { is_listed: false, ..earlier });
            }
        }
        *devices = offered;
    }
}
