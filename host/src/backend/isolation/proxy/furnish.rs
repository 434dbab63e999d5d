//! Gives a worker kernels, and gives a new worker all that the last one had.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hotbay_plugin_api::KernelSource;

use super::{Proxy, Using};
use crate::backend::handles::{BufferHandle, DeviceHandle, KernelHandle, Place};
use crate::backend::isolation::ledger::{Home, Record};
use crate::backend::isolation::life::Call;
use crate::backend::isolation::wire::message::{BufferShape, LONGEST_REPORT, Request};
use crate::error::Result;

impl Using<'_> {
    fn compile_as(&self, kernel: u64, device: DeviceHandle, source: &KernelSource) -> Result<()> {
        let request =
            Request::Compile { kernel, device: self.device(device)?, source: source.clone() };
        self.call_for_program(request, Call { bytes: &source.code, ..self.work })
    }

    pub(super) fn upload(&self, from: &[u8], to: Place) -> Result<()> {
        from.chunks(LONGEST_REPORT).enumerate().try_for_each(|(index, bytes)| {
            let to = Place { offset: to.offset + index * LONGEST_REPORT, ..to };
            self.call(Request::Upload(to), Call { bytes, ..self.work })
        })
    }

    /// Gives a worker that has just been started the ledger's buffers and kernels.
    pub(super) fn furnish(&self) -> Result<()> {
        if self.is_furnished.load(Relaxed) {
            return Ok(());
        }
        let state = self.proxy.state.lock();
        let buffers: Vec<_> = state.ledger.records().map(|(at, it)| (at, it.clone())).collect();
        let (kernels, has_devices) = (state.ledger.kernels.clone(), !state.devices.is_empty());
        drop(state);
        if has_devices {
            self.list()?;
        }
        self.place(&buffers, true)?;
        for (buffer, Record { shape, home }) in buffers {
            let Home::Worker { saved } = home else { continue };
            let shape = BufferShape { device: self.device(shape.device)?, ..shape };
            self.call::<()>(Request::Alloc { buffer, shape, zeroed: false }, self.work)?;
            if let Some(bytes) = saved {
                self.upload(&bytes, Place { buffer: BufferHandle(buffer), offset: 0 })?;
            }
        }
        for (kernel, (device, source)) in kernels {
            self.compile_as(kernel, device, &source)?;
        }
        self.is_furnished.store(true, Relaxed);
        Ok(())
    }
}

impl Proxy {
    pub(crate) fn compile(
        &self,
        device: DeviceHandle,
        source: &KernelSource,
    ) -> Result<KernelHandle> {
        let mut state = self.state.lock();
        state.ledger.last_kernel += 1;
        let kernel = state.ledger.last_kernel;
        drop(state);
        self.ask_with_room(|worker| {
            worker.compile_as(kernel, device, source)?;
            worker.record()?.ledger.kernels.insert(kernel, (device, Arc::new(source.clone())));
            Ok(KernelHandle(kernel))
        })
    }
}
