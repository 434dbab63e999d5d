//! Which GPUs the config admits, and in what order.

use std::cmp::Reverse;

use hotbay_plugin_api::{Error, Result};

use crate::config::{Config, DeviceName, Preference, UnifiedMemory};
use crate::discovery::{self, DeviceInfo};

/// The devices to offer, best first, and why others were left out. It fails if none is left.
pub(crate) fn choose(config: &Config) -> Result<(Vec<DeviceInfo>, Vec<Error>)> {
    let found: Vec<_> = (0..discovery::count()?).map(discovery::detect).collect();
    let wanted = match &config.devices {
        None => found,
        Some(names) => names.iter().map(|name| named(name, &found)).collect::<Result<_>>()?,
    };
    let (mut chosen, mut left_out) = (Vec::<DeviceInfo>::new(), Vec::new());
    for device in wanted {
        match device
            .and_then(|one| one.objection(config.min_compute_capability).map_or(Ok(one), Err))
        {
            Ok(device) if chosen.iter().any(|other| other.ordinal == device.ordinal) => {}
            Ok(device) => chosen.push(device),
            Err(error) => left_out.push(error),
        }
    }
    if let ([], [reason, ..]) = (&chosen[..], &left_out[..]) {
        return Err(reason.clone());
    }
    if config.unified_memory == UnifiedMemory::Always
        && let Some(device) = chosen.iter().find(|device| !device.unified_memory)
    {
        return Err(Error::bad_config(
            format!("`unified_memory` is \"always\", and cuda:{} has none", device.ordinal),
            "change `unified_memory`, or leave that GPU out of `devices`",
        ));
    }
    match config.prefer {
        Preference::First => {}
        Preference::HighestComputeCapability => {
            chosen.sort_by_key(|device| Reverse(device.compute_capability));
        }
        Preference::MostMemory => chosen.sort_by_key(|device| Reverse(device.total_memory)),
        Preference::FastestClock => chosen.sort_by_key(|device| Reverse(device.clock_khz)),
    }
    Ok((chosen, left_out))
}

/// What detection made of the device called `name`. It fails if there is no such device.
fn named(name: &DeviceName, found: &[Result<DeviceInfo>]) -> Result<Result<DeviceInfo>> {
    let device = match name {
        DeviceName::Ordinal(ordinal) => found.get(*ordinal as usize),
        // The driver does not tell `GPU-` from `MIG-`.
        DeviceName::Uuid(uuid) => found.iter().find(|device| {
            let digits = |uuid: &str| uuid.get(4..).map(str::to_ascii_lowercase);
            device.as_ref().is_ok_and(|device| digits(&device.uuid) == digits(uuid))
        }),
    };
    device.cloned().ok_or_else(|| {
        let shown = found.iter().flatten().map(|one| format!("{} ({})", one.ordinal, one.uuid));
        Error::bad_config(
            format!("`devices` names {name}, which the driver does not show"),
            format!("name some of {}", shown.collect::<Vec<_>>().join(", ")),
        )
    })
}
