//! Gives the backend its buffers, in whichever way it can take them, and takes them back.

use hotbay_plugin_api::{ErrorKind, MemoryKind, abi};

use super::Worker;
use super::memory::Buffer;
use super::quiet::Drained;
use crate::backend::handles::{BufferHandle, DeviceHandle, Handle};
use crate::backend::isolation::pages::{Mapping, memory_file, no_memory, page_size};
use crate::backend::isolation::wire::message::{BufferShape, Placement, Way};
use crate::backend::local::Allocation;
use crate::error::Result;

/// "Unsupported" becomes `None`.
fn offered<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        other => other.map(Some),
    }
}

fn deallocator(is_from_malloc: bool) -> &'static str {
    if is_from_malloc { "free" } else { "munmap" }
}

impl Worker {
    /// Tries each way, best first, on one page.
    pub(super) fn find_way(&self, device: DeviceHandle, kind: MemoryKind) -> Result<Option<Way>> {
        let (local, size) = (&self.local, page_size());
        let page = (memory_file("hotbay-page", size).and_then(|file| Mapping::of(file, size)))
            .map_err(|error| no_memory("the worker could not map memory", &error))?;
        let range = abi::ForeignRange {
            address: page.at(0, size).expose_provenance() as u64,
            size: size as u64,
            space: abi::SPACE_HOST,
            kind: kind.code(),
            flags: abi::IMPORT_EXISTING,
        };
        if let Some(buffer) = offered(local.import(device, &range))? {
            let is_native = local.native_address(buffer) == Ok(range.address);
            return local.destroy(Handle::Buffer(buffer)).map(|()| Some(Way::Import { is_native }));
        }
        if kind == MemoryKind::Device
            && local.has_import()
            && let Some(granularity) = offered(local.block_granularity(device))?
        {
            return Ok(Some(Way::Share { granularity: granularity as usize }));
        }
        if !local.has_handover() {
            return Ok(None);
        }

        // A backend adopts what it would describe itself.
        let (own, mut description) = (local.alloc(device, 8, kind, false)?, Allocation::default());
        let _drained = self.quiet.drain();
        let described = offered(local.describe(own, 8, &mut description));
        let is_native = local.native_address(own).ok() == description.address();
        local.destroy(Handle::Buffer(own))?;
        let is_named = |it: &bool| deallocator(*it).as_bytes() == description.deallocator();
        let Some(is_from_malloc) = described?.and([true, false].into_iter().find(is_named)) else {
            return Ok(None);
        };
        let adopted = offered(local.adopt_range(device, deallocator(is_from_malloc), &range))?;
        let Some(adopted) = adopted else { return Ok(None) };
        local.destroy(Handle::Buffer(adopted))?;
        Ok(Some(Way::Adopt { is_native, is_from_malloc }))
    }

    /// After an error, the buffers that were made stay.
    pub(super) fn place(&self, placements: &[Placement]) -> Result<()> {
        let adopts = placements.iter().any(|it| matches!(it.way, Way::Adopt { .. }));
        self.free(placements.iter().map(|it| it.buffer))?;
        let drained = adopts.then(|| self.quiet.drain());
        if let Some(drained) = &drained {
            // One of those may have an address that is about to be adopted again.
            self.release_adopted(drained)?;
        }
        for &Placement { buffer, shape, block, offset, way, is_existing, is_frozen } in placements {
            let BufferShape { device, size, kind } = shape;
            let is_in_host = way.is_in_host();
            let range = abi::ForeignRange {
                address: self.memory.address_of(block) + offset as u64,
                size: size as u64,
                space: if is_in_host { abi::SPACE_HOST } else { abi::SPACE_DEVICE },
                kind: kind.code(),
                flags: if is_existing { abi::IMPORT_EXISTING } else { 0 },
            };
            // A driver may need to write to pages in order to pin them.
            let (frozen, is_pinned) =
                ((is_frozen && is_in_host).then_some(range.address), kind == MemoryKind::Pinned);
            if is_in_host {
                self.memory.prepare(range.address, size, is_frozen && !is_pinned)?;
            }
            let (handle, is_adopted) = match way {
                Way::Adopt { is_from_malloc, .. } => {
                    let handle =
                        self.local.adopt_range(device, deallocator(is_from_malloc), &range)?;
                    // A backend may keep its hands off memory that it has only borrowed. So it is
                    // told that it owns the memory, and is told otherwise before it frees it.
                    self.local.commit(&[handle], true);
                    (handle, true)
                }
                _ => (self.local.import(device, &range)?, false),
            };
            self.memory.add(buffer, Buffer { handle, device, size, is_adopted, frozen });
            if frozen.is_some() && is_pinned {
                self.memory.prepare(range.address, size, true)?;
            }
        }
        Ok(())
    }

    pub(super) fn alloc(&self, number: u64, shape: BufferShape, zeroed: bool) -> Result<()> {
        let BufferShape { device, size, kind } = shape;
        let handle = self.local.alloc(device, size, kind, zeroed)?;
        self.memory.add(number, Buffer { handle, device, size, is_adopted: false, frozen: None });
        Ok(())
    }

    /// It goes on after an error, and waits for no work.
    pub(super) fn free(&self, numbers: impl IntoIterator<Item = u64>) -> Result<()> {
        let mut freed = Ok(());
        for buffer in numbers.into_iter().filter_map(|number| self.memory.remove(number)) {
            if buffer.is_adopted {
                self.memory.unreleased.lock().push(buffer.handle);
            } else {
                freed = freed.and(self.local.destroy(Handle::Buffer(buffer.handle)));
            }
        }
        freed.and(self.release_adopted_if_quiet())
    }

    pub(super) fn release_adopted_if_quiet(&self) -> Result<()> {
        let has_any = !self.memory.unreleased.lock().is_empty();
        match has_any.then(|| self.quiet.try_drain()).flatten() {
            Some(drained) => self.release_adopted(&drained),
            None => Ok(()),
        }
    }

    fn release_adopted(&self, _: &Drained) -> Result<()> {
        let handles = std::mem::take(&mut *self.memory.unreleased.lock());
        if self.local.is_started() {
            self.local.commit(&handles, false);
        }
        handles.into_iter().try_for_each(|handle| self.local.destroy(Handle::Buffer(handle)))
    }

    /// A buffer may be freed while the backend is stopped, but not committed. So the backend owns
    /// what it has adopted only while it runs.
    pub(super) fn commit_adopted(&self, is_owned: bool) -> Result<()> {
        let drained = self.quiet.drain();
        let buffers = self.memory.buffers.read();
        let adopted = buffers.iter().flatten().filter(|buffer| buffer.is_adopted);
        let handles: Vec<BufferHandle> = adopted.map(|buffer| buffer.handle).collect();
        drop(buffers);
        if self.local.is_started() {
            self.local.commit(&handles, is_owned);
        }
        self.release_adopted(&drained)
    }
}
