//! The handle from which a device's streams, buffers and kernels come.

use std::sync::Arc;

use hotbay_plugin_api::{Element, KernelSource, MemoryKind};

use super::bay::Bay;
use super::device::Device;
use super::{Accelerator, Buffer, Kernel, Stream};
use crate::error::{Error, Result};
use crate::task::Task;

/// A device in use. Clones are cheap, and all contexts of one device share its memory.
#[derive(Clone, Debug)]
pub struct Context {
    accelerator: Accelerator,
    _in_use: Arc<()>,
}

impl Context {
    pub(super) fn new(accelerator: Accelerator) -> Self {
        Self { _in_use: accelerator.device.contexts.clone(), accelerator }
    }

    #[inline]
    pub(super) fn bay(&self) -> &Bay {
        &self.accelerator.bay
    }

    #[inline]
    pub(super) fn device(&self) -> &Arc<Device> {
        &self.accelerator.device
    }

    /// Fails unless `other`, the context of some `what`, is of the same device.
    #[inline]
    pub(super) fn check_owns(&self, other: &Self, what: &str) -> Result<()> {
        if self.accelerator == other.accelerator {
            return Ok(());
        }
        Err(self.foreign(other, what))
    }

    #[cold]
    fn foreign(&self, other: &Self, what: &str) -> Error {
        let (ours, theirs) = (self.device().id(), other.device().id());
        let message =
            format!("this call is for {ours}, and its {what} belongs to another device, {theirs}");
        Error::invalid(message, format!("make the {what} on the device that uses it"))
    }

    /// Its device.
    pub fn accelerator(&self) -> &Accelerator {
        &self.accelerator
    }

    /// Makes a queue of work.
    pub fn create_stream(&self) -> Result<Stream> {
        Stream::new(self)
    }

    /// Allocates `len` elements of device memory, with arbitrary values.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len, MemoryKind::Device, false)
    }

    /// Allocates `len` zeros in device memory.
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len, MemoryKind::Device, true)
    }

    /// Allocates `len` zeros in any kind of memory. Pinned and unified buffers can be
    /// [viewed](Buffer::view) from the host.
    pub fn alloc_in<T: Element>(&self, kind: MemoryKind, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self, len, kind, true)
    }

    /// Compiles a kernel. The source is kept, to compile it again after a swap.
    ///
    /// # Safety
    ///
    /// The code is as powerful as C. For every launch that the program makes, it must read and
    /// write only inside its arguments, write only where its signature says, race with nothing
    /// and do nothing else that is undefined, such as dividing an integer by zero. A native
    /// kernel's parameters must be those of the signature.
    pub unsafe fn compile(&self, source: &KernelSource) -> Result<Kernel> {
        Kernel::new(self, source)
    }

    /// [`compile`](Self::compile), as a future.
    ///
    /// # Safety
    ///
    /// As for that function.
    pub unsafe fn compile_async(&self, source: &KernelSource) -> Task<Kernel> {
        let (context, source) = (self.clone(), source.clone());
        Task::spawn(move |_| Kernel::new(&context, &source))
    }
}
