//! The devices that the backend offers, and what it holds on each.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use hotbay_plugin_api::driver::{self, Recent};
use hotbay_plugin_api::{DeviceFacts, DeviceKind, Devices, Error, Result};
use opencl3::context::context as cl;

use crate::discovery::{self, Info, no_device};
use crate::driver::{Doing, Handle, Raw};
use crate::ops::BuiltIns;
use crate::program::Function;
use crate::{Config, Counts, OpenCl, stream};

pub(crate) struct Device {
    pub(crate) info: Info,
    /// Work-items in a group of the backend's own loops.
    pub(crate) threads: usize,
    pub(crate) built_ins: BuiltIns,
    pub(crate) recent: Recent<Function>,
    pub(crate) counts: Arc<Counts>,
    context: OnceLock<Raw>,
    queue: OnceLock<Handle>,
}

/// The devices to offer, best first, and why others were left out. It fails if none is left.
pub(crate) fn choose(config: &Config) -> Result<(Vec<Info>, Vec<Error>)> {
    let found = discovery::all()?;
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

impl Device {
    pub(crate) fn new(mut info: Info, config: &Config, counts: &Arc<Counts>) -> Result<Self> {
        let most = info.max_group.min(info.max_group_sides[0]);
        let threads = match config.work_group_size {
            Some(wanted) if wanted > most => {
                let ordinal = info.facts.ordinal;
                let message =
                    format!("`work_group_size` is {wanted}, and opencl:{ordinal} allows {most}");
                return Err(Error::bad_config(message, "lower that setting, or remove it"));
            }
            Some(wanted) => wanted,
            // A CPU runs a group on one core, where a plain loop vectorizes best.
            None if info.facts.kind == DeviceKind::Cpu => 1,
            None => [256, 64].into_iter().find(|&size| size <= most).unwrap_or(1),
        };
        info.facts.details.insert("work_group_size".to_owned(), threads.into());
        Ok(Self {
            info,
            threads,
            built_ins: BuiltIns::default(),
            recent: Recent::default(),
            counts: Arc::clone(counts),
            context: OnceLock::new(),
            queue: OnceLock::new(),
        })
    }

    /// The device's one context in this process, which lives as long. A buffer works only in the
    /// context that made it, so a handover needs every generation to have the same.
    pub(crate) fn context(&self) -> Result<Raw> {
        if let Some(&context) = self.context.get() {
            return Ok(context);
        }
        let Info { id, platform, .. } = self.info;
        let make = || {
            let properties = [cl::CL_CONTEXT_PLATFORM, platform.bits() as isize, 0];
            // It gets no callback, which would outlive this code.
            let made = cl::create_context(&[id.0], properties.as_ptr(), None, null_mut());
            made.doing("making a context").map(|context| Raw(context).bits())
        };
        // SAFETY: it is the context that `make` returned, and nothing has used it.
        let release =
            |spare| drop(unsafe { Handle::new(Raw::from_bits(spare).0, cl::release_context) });
        let kept = driver::keep(&format!("opencl/context/{:x}", id.bits()), make, release)?;
        Ok(*self.context.get_or_init(|| Raw::from_bits(kept)))
    }

    /// For work that belongs to no stream.
    pub(crate) fn queue(&self) -> Result<&Handle> {
        match self.queue.get() {
            Some(queue) => Ok(queue),
            None => stream::create_queue(self).map(|queue| self.queue.get_or_init(|| queue)),
        }
    }
}

impl OpenCl {
    pub(crate) fn device(&self, ordinal: u32) -> Result<&Arc<Device>> {
        (self.devices.iter().find(|device| device.info.facts.ordinal == ordinal))
            .ok_or_else(|| Error::invalid(format!("the backend offers no opencl:{ordinal}")))
    }
}

impl Devices for OpenCl {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        let mut all: Vec<_> = self.devices.iter().map(|device| device.info.facts.clone()).collect();
        all.iter_mut().for_each(|facts| facts.capabilities.max_devices = self.devices.len() as u32);
        Ok(all)
    }
}
