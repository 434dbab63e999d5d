//! A *provider* is one generation that has named ops: an op plugin's, or a backend's. A *plan* is one of
//! its ops, prepared for one of the program's handles.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use hotbay_plugin_api::{DeviceFacts, DeviceKind, abi};
use parking_lot::Mutex;

use super::Bay;
use super::device::Device;
use super::queue::{Progress, Queue};
use crate::backend::{CallGuard, DeviceHandle, Handle, ListedDevice, PlanHandle, PlanTerms, Space};
use crate::definition::Offering;
use crate::error::{Error, Result};
use crate::observe::OpMeter;

/// The stable id of a [`stand_in`].
const STAND_IN: &str = "op plugin";

/// An op plugin lists no device. This takes the place of one in its bay, to keep its health and its count
/// of faults as a backend's are kept. No program is offered it.
pub(crate) fn stand_in() -> ListedDevice {
    let facts = DeviceFacts::new(0, STAND_IN, STAND_IN, DeviceKind::Other);
    ListedDevice { handle: DeviceHandle(abi::OP_PLUGIN_DEVICE), facts }
}

pub(crate) fn is_stand_in(facts: &DeviceFacts) -> bool {
    facts.stable_id == STAND_IN
}

/// Its generation is not stopped while it, or any of its plans, exists.
pub(crate) struct Provider {
    pub(crate) id: String,
    pub(crate) offering: Offering,
    pub(crate) instance: CallGuard,
    /// One for each definition.
    meters: Vec<Arc<OpMeter>>,
    /// Where an op plugin's failures are counted.
    stand_in: Option<Arc<Device>>,
    is_retired: AtomicBool,
}

impl Bay {
    /// A provider whose calls are counted in this bay. The instance must be running.
    pub(crate) fn provider(
        &self,
        id: &str,
        offering: &Offering,
        instance: CallGuard,
    ) -> Arc<Provider> {
        let stand_in = (offering.is_op_plugin() && !self.is_private)
            .then(|| self.devices.know(stand_in().facts));
        let mut meters = self.op_meters.lock();
        let meters = offering.definitions.iter().map(|definition| {
            let new = || Arc::new(OpMeter::new(stand_in.as_ref().map(|device| &device.meter)));
            meters.entry(definition.name().to_owned()).or_insert_with(new).clone()
        });
        Arc::new(Provider {
            id: id.to_owned(),
            offering: offering.clone(),
            instance,
            meters: meters.collect(),
            stand_in,
            is_retired: AtomicBool::new(false),
        })
    }
}

impl Provider {
    /// Whether it defines the op, and can work on the device's memory.
    pub(super) fn offers(&self, op: &str, device: &Device, space: Space) -> bool {
        let reaches = match self.offering.memory {
            Some(memory) => space.memory() == Some(memory),
            None => device.plugin() == self.id,
        };
        reaches && self.offering.find(op).is_some()
    }

    /// From now on its plans are destroyed when its generation stops. So whoever drops one, such as a
    /// keeper, calls no plugin.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Release);
    }

    /// `bay` has the streams that will run the plan.
    pub(super) fn prepare(
        self: &Arc<Self>,
        bay: &Arc<Bay>,
        terms: &PlanTerms,
    ) -> Result<Arc<Plan>> {
        let index = self.offering.definitions.iter().position(|it| it.name() == terms.op);
        let meter = self.meters[index.expect("it offers the op")].clone();
        let handle = self.instance.prepare(terms).map_err(|error| error.about(&self.id))?;
        Ok(Arc::new(Plan {
            provider: self.clone(),
            handle,
            meter,
            bay: bay.clone(),
            uses: Mutex::default(),
        }))
    }

    fn release(&self, plan: PlanHandle) {
        if self.is_retired.load(Acquire) {
            self.instance.destroy_later([Handle::Plan(plan)]);
        } else if let Err(error) = self.instance.destroy(Handle::Plan(plan)) {
            tracing::warn!(plugin = self.id, "a plan was not released: {error}");
        }
    }
}

pub(crate) struct Plan {
    pub(crate) provider: Arc<Provider>,
    pub(crate) handle: PlanHandle,
    pub(super) meter: Arc<OpMeter>,
    bay: Arc<Bay>,
    /// The streams on which it has queued work, each with the number of its last command there.
    uses: Mutex<Vec<(Arc<Queue>, u64)>>,
}

impl Plan {
    pub(super) fn note_use(&self, queue: &Arc<Queue>, number: u64) {
        let mut uses = self.uses.lock();
        uses.retain(|(other, last)| !Arc::ptr_eq(other, queue) && other.history.settled() < *last);
        uses.push((queue.clone(), number));
    }

    /// Counts a failure against its provider. An op plugin's does not count against the backend of
    /// `device`, where it happened.
    #[cold]
    pub(crate) fn count_failure(&self, error: &Error, device: &Device, is_unchecked: bool) {
        self.meter.count_error(error);
        let Provider { offering, stand_in, .. } = &*self.provider;
        match if offering.is_op_plugin() { stand_in.as_deref() } else { Some(device) } {
            Some(blamed) if is_unchecked => blamed.count_provoked_failure(error),
            Some(blamed) => blamed.count_failure(error),
            None => {}
        }
    }
}

/// A plan whose work is still queued keeps its provider's code until that work has ended.
impl Drop for Plan {
    fn drop(&mut self) {
        let (mut uses, handle) = (std::mem::take(self.uses.get_mut()), self.handle);
        uses.retain(|(queue, number)| queue.history.settled() < *number);
        if uses.is_empty() {
            return self.provider.release(handle);
        }
        // With no thread to be had, the provider is never dropped, and its code stays mapped.
        let mut provider = Some(ManuallyDrop::new(self.provider.clone()));
        let _ = self.bay.releases.add(move || {
            uses.retain(|(queue, number)| {
                !matches!(queue.progress(*number, Duration::ZERO), Progress::Settled)
            });
            if let Some(provider) = provider.take_if(|_| uses.is_empty()) {
                ManuallyDrop::into_inner(provider).release(handle);
            }
            provider.is_none()
        });
    }
}
