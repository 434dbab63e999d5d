//! An [`Instance`]'s buffers over the program's own memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use hotbay_plugin_api::{MemoryKind, abi};

use super::{Home, Instance, forward};
use crate::backend::foreign::ForeignMemory;
use crate::backend::handles::{BufferHandle, DeviceHandle, Handle};
use crate::error::Result;

impl Instance {
    /// Makes a buffer over `memory`, with no copy. "Unsupported" means that the device cannot use it. If
    /// it `is_existing`, an earlier generation had the buffer.
    pub(crate) fn import(
        &self,
        device: DeviceHandle,
        memory: &Arc<ForeignMemory>,
        is_existing: bool,
    ) -> Result<BufferHandle> {
        match &self.home {
            Home::Here(local) => {
                let range = abi::ForeignRange {
                    address: memory.address,
                    size: memory.size as u64,
                    space: if memory.is_in_host { abi::SPACE_HOST } else { abi::SPACE_DEVICE },
                    kind: MemoryKind::Device.code(),
                    flags: if is_existing { abi::IMPORT_EXISTING } else { 0 },
                };
                let buffer = local.import(device, &range)?;
                self.imports.lock().insert(buffer, memory.clone());
                self.has_imported.store(true, Release);
                Ok(buffer)
            }
            #[cfg(unix)]
            Home::Worker(proxy) => proxy.import(device, memory, is_existing),
        }
    }

    /// Destroys a handle. The program's memory under a buffer is let go only after that.
    #[inline]
    pub(crate) fn destroy(&self, handle: Handle) -> Result<()> {
        let _memory = match handle {
            Handle::Buffer(buffer) if self.has_imported.load(Acquire) => {
                self.imports.lock().remove(&buffer)
            }
            _ => None,
        };
        forward!(self.destroy(handle))
    }
}
