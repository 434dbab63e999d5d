//! What the backend holds on each device.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use hotbay_plugin_api::driver::{self, Recent};
use hotbay_plugin_api::{DeviceKind, Error, ErrorKind, Result};
use opencl3::context::context as cl;

use crate::config::Config;
use crate::discovery::Info;
use crate::driver::{Doing, Handle, Raw};
use crate::probe::Probe;
use crate::program::{Function, Program};

/// What all devices add to.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) memory_used: AtomicU64,
    pub(crate) launches: AtomicU64,
    pub(crate) programs_built: AtomicU64,
    pub(crate) uploaded: AtomicU64,
    pub(crate) downloaded: AtomicU64,
    pub(crate) copied: AtomicU64,
}

/// The built-in ops of one family of types.
pub(crate) struct Functions {
    pub(crate) zip: Function,
    pub(crate) reduce: Function,
    pub(crate) matmul: Function,
}

pub(crate) struct Device {
    pub(crate) info: Info,
    /// Work-items in a group of the backend's own loops.
    pub(crate) threads: usize,
    /// For each family of types, once they have been built.
    pub(crate) built_ins: [OnceLock<Functions>; 4],
    pub(crate) recent: Recent<Function>,
    pub(crate) counts: Arc<Counts>,
    context: OnceLock<Raw>,
    queue: OnceLock<Handle>,
    /// Made with the first queue, while the device still works.
    probe: OnceLock<Probe>,
    lost: OnceLock<Error>,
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
            built_ins: Default::default(),
            recent: Recent::default(),
            counts: Arc::clone(counts),
            context: OnceLock::new(),
            queue: OnceLock::new(),
            probe: OnceLock::new(),
            lost: OnceLock::new(),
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
            None => self.new_queue().map(|queue| self.queue.get_or_init(|| queue)),
        }
    }

    pub(crate) fn new_queue(&self) -> Result<Handle> {
        let context = self.context()?;
        if self.probe.get().is_none() {
            let probe = Probe::new(context, self.info.id)?;
            self.probe.get_or_init(|| probe);
        }
        self.watch(Handle::queue(context, self.info.id))
    }

    pub(crate) fn build(&self, source: &str, options: &str) -> Result<Program> {
        let context = self.context()?;
        self.counts.programs_built.fetch_add(1, Relaxed);
        self.watch(Program::build(context, self.info.id, source, options))
    }

    /// The error that ended the device, if it has been used and is now lost.
    pub(crate) fn loss(&self) -> Option<&Error> {
        self.lost.get().or_else(|| {
            let lost = self.probe.get()?.loss()?;
            Some(self.lost.get_or_init(|| lost))
        })
    }

    /// Passes on the result of a call, unless it failed because the device is lost.
    pub(crate) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error.kind() {
            ErrorKind::DeviceLost => self.lost.get_or_init(|| error).clone(),
            ErrorKind::Fault | ErrorKind::OutOfMemory => self.loss().cloned().unwrap_or(error),
            _ => error,
        })
    }
}
