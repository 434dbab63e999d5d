//! What a backend says about its devices and its figures, and the rules that those keep.

use std::collections::BTreeMap;

use hotbay_plugin_api::DeviceFacts;
use serde_json::Value;

use super::handles::DeviceHandle;
use super::sinks::broken;
use crate::error::Result;

/// Each of a backend's own figures becomes a label, so their number and names are bounded.
const MOST_METRICS: usize = 64;
const LONGEST_METRIC_NAME: usize = 64;

/// A device, as its backend lists it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct ListedDevice {
    pub(crate) handle: DeviceHandle,
    #[serde(flatten)]
    pub(crate) facts: DeviceFacts,
}

pub(super) fn check_listing(devices: &[ListedDevice]) -> Result<()> {
    for (index, ListedDevice { handle, facts }) in devices.iter().enumerate() {
        let clashes = |other: &ListedDevice| {
            other.handle == *handle
                || other.facts.ordinal == facts.ordinal
                || other.facts.stable_id == facts.stable_id
        };
        if handle.0 == 0 {
            return Err(broken("returned a handle or address of 0"));
        }
        if devices[..index].iter().any(clashes) {
            return Err(broken("listed two devices with one handle, ordinal or stable id"));
        }
    }
    Ok(())
}

/// The figures that are numbers, within the bounds.
pub(super) fn bounded_metrics(all: BTreeMap<String, Value>) -> BTreeMap<String, f64> {
    let named = all.into_iter().filter(|(name, _)| name.len() <= LONGEST_METRIC_NAME);
    named.filter_map(|(name, value)| Some((name, value.as_f64()?))).take(MOST_METRICS).collect()
}
