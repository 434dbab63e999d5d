//! Which devices the config admits, and in what order.

use hotbay_plugin_api::{DeviceKind, Error, Result};

use crate::config::Config;
use crate::discovery::{self, Info, no_device};

/// The devices to offer, best first, and why others were left out. It fails if none is left.
pub(crate) fn choose(config: &Config) -> Result<(Vec<Info>, Vec<Error>)> {
    let found = crate::signals::preserved(discovery::all)?;
    if let Some(absent) = config.devices.iter().flatten().find(|&&n| n as usize >= found.len()) {
        return Err(Error::bad_config(
            format!("`devices` names {absent}, which no platform shows"),
            format!("name ordinals below {}, in the order of `clinfo --list`", found.len()),
        ));
    }
    let (mut chosen, mut left_out) = (Vec::new(), Vec::new());
    for (ordinal, device) in (0..).zip(found) {
        match device {
            _ if config.devices.as_ref().is_some_and(|named| !named.contains(&ordinal)) => {}
            Ok(info) if info.facts.kind == DeviceKind::Cpu && !config.use_cpus => {}
            Ok(info) => chosen.push(info),
            Err(error) => left_out.push(error),
        }
    }
    if chosen.is_empty() {
        return Err(left_out.into_iter().next().unwrap_or_else(|| {
            let message = "OpenCL offers only CPUs, and `use_cpus` is false".to_owned();
            no_device(message, "install the GPU vendor's OpenCL driver, or set it to true")
        }));
    }
    chosen.sort_by_key(|Info { facts, .. }| (facts.kind != DeviceKind::Gpu, !facts.dedicated));
    Ok((chosen, left_out))
}
