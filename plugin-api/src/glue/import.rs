//! `hotbay.import/1` from [`Import`], and `hotbay.shared/0` from [`SharedMemory`].

use super::boundary::{into_handle, null, ordinal, store, unknown, with_backend};
use super::device::entries;
use crate::abi::{self, ErrorSink, Instance, Status};
use crate::{Foreign, Import, Mapping, MemoryKind, SharedMemory};

pub(super) const fn table<B: Import>() -> abi::ImportTable {
    abi::ImportTable { import: import::<B> }
}

entries! {
    Import;

    fn import(backend, device: abi::Device, range: *const abi::ForeignRange, out: *mut u64) {
        let raw = range.as_ref().filter(|range| range.address != 0).ok_or_else(null)?;
        if raw.flags & !abi::IMPORT_EXISTING != 0 {
            return Err(unknown("import flag"));
        }
        if ![abi::SPACE_HOST, abi::SPACE_DEVICE].contains(&raw.space) {
            return Err(unknown("address space"));
        }
        let kind = MemoryKind::from_code(raw.kind).ok_or_else(|| unknown("memory kind"))?;
        store(out, || backend.import(ordinal(device)?, Foreign { raw, kind }).map(into_handle))
    }
}

pub(super) const fn shared_table<B: SharedMemory>() -> abi::SharedTable {
    abi::SharedTable {
        granularity: granularity::<B>,
        create: create::<B>,
        map: map::<B>,
        protect: protect::<B>,
        unmap: unmap::<B>,
    }
}

entries! {
    SharedMemory;

    fn granularity(backend, device: abi::Device, out: *mut u64) {
        store(out, || Ok(backend.granularity(ordinal(device)?)? as u64))
    }

    fn create(backend, device: abi::Device, size: u64, out: *mut i32) {
        store(out, || backend.create_block(ordinal(device)?, size as usize))
    }

    fn map(backend, device: abi::Device, descriptor: i32, size: u64, out: *mut u64) {
        store(out, || backend.map_block(ordinal(device)?, descriptor, size as usize))
    }

    fn protect(backend, device: abi::Device, address: u64, size: u64, writable: u32) {
        let mapping = Mapping { address, size: size as usize };
        backend.protect_block(ordinal(device)?, mapping, writable != 0)
    }

    fn unmap(backend, device: abi::Device, address: u64, size: u64) {
        backend.unmap_block(ordinal(device)?, Mapping { address, size: size as usize })
    }
}
