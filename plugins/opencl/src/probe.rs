//! Tells a lost device from a failed call.
//!
//! OpenCL has no status for a lost device. After a reset, NVIDIA's driver and others answer every
//! call with `CL_OUT_OF_RESOURCES`, which also means that one launch was too large or that memory is
//! short. So the probe runs a command that needs no resource which it does not have already.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hotbay_plugin_api::driver::poll;
use hotbay_plugin_api::{Error, Progress, Result};
use opencl3::command_queue::flush;
use opencl3::error_codes::{CL_CONTEXT_TERMINATED_KHR, CL_OUT_OF_RESOURCES, error_text};

use crate::driver::{Answer, Handle, Raw, Scratch};
use crate::ledger::Command;

/// A device that takes the command and has not failed it by then is busy, not lost.
const PATIENCE: Duration = Duration::from_millis(20);

pub(crate) struct Probe {
    queue: Handle,
    scratch: Scratch,
    /// Until the command has worked once, it may be failing for lack of memory.
    has_worked: AtomicBool,
}

impl Probe {
    pub(crate) fn new(context: Raw, device: Raw) -> Result<Self> {
        let probe = Self {
            queue: Handle::queue(context, device)?,
            scratch: Scratch::new(context)?,
            has_worked: false.into(),
        };
        // A driver may allocate a buffer only when it is first used.
        let _ = probe.run();
        Ok(probe)
    }

    fn run(&self) -> Answer<()> {
        let event = self.scratch.touch(self.queue.raw())?;
        // SAFETY: the driver gives the caller a reference to each command's event.
        let command = unsafe { Command::of(event, "probing the device") };
        flush(self.queue.raw())?;
        let is_running = || command.status().is_ok_and(|status| status > 0);
        let _ =
            poll(PATIENCE, || Ok(if is_running() { Progress::Pending } else { Progress::Done }));
        match command.status()? {
            failure @ ..0 => return Err(failure),
            0 => self.has_worked.store(true, Relaxed),
            _ => {}
        }
        Ok(())
    }

    /// The error for a lost device, if the command fails as on one, twice.
    pub(crate) fn loss(&self) -> Option<Error> {
        let fails = || {
            self.run()
                .err()
                .filter(|it| [CL_OUT_OF_RESOURCES, CL_CONTEXT_TERMINATED_KHR].contains(it))
        };
        let status = fails().and_then(|_| fails()).filter(|_| self.has_worked.load(Relaxed))?;
        let message =
            format!("the device is lost: even a fill of one byte gives {}", error_text(status));
        Some(Error::device_lost(message).with_help("restart the process"))
    }
}
