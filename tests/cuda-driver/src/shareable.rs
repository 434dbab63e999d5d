//! The virtual-memory calls. Shareable memory is a file in memory, so it lives as the real thing does:
//! for as long as any process has a handle, a descriptor or a mapping of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

use crate::entries;
use crate::memory::{Access, Block, Kind, POISON};
use crate::state::{Code, INVALID_VALUE, OUT_OF_MEMORY, Objects, State, misuse, require};

const GRANULARITY: usize = 2 << 20;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const DESCRIPTOR: u32 = 1;
const NOT_SUPPORTED: Code = 801;

#[derive(Default)]
pub(crate) struct Shareable {
    pub(crate) handles: Objects<File>,
    /// The size of each reserved range, by its address.
    reserved: BTreeMap<u64, usize>,
}

#[repr(C)]
#[derive(PartialEq)]
struct Location {
    /// 1 stands for a device.
    sort: u32,
    id: i32,
}

#[repr(C)]
struct Properties {
    /// 1 stands for memory that does not migrate.
    sort: u32,
    handle_types: u32,
    location: Location,
    windows_attributes: usize,
    flags: [u8; 8],
}

#[repr(C)]
struct AccessDescriptor {
    location: Location,
    flags: u32,
}

fn location(device: usize) -> Location {
    Location { sort: 1, id: device as i32 }
}

impl State {
    fn check_properties(&self, device: usize, it: &Properties) -> Result<(), Code> {
        self.devices[device].model.shares_memory.then_some(()).ok_or(NOT_SUPPORTED)?;
        require(
            it.sort == 1 && it.location == location(device),
            "memory of another sort or device",
        )?;
        require(it.handle_types == DESCRIPTOR, "memory that cannot be exported as a descriptor")?;
        require(it.windows_attributes == 0 && it.flags == [0; 8], "properties that must be 0")
    }

    /// The mapping that is exactly this range.
    fn mapping(&mut self, device: usize, address: u64, size: usize) -> Result<&mut Block, Code> {
        let is_it = |block: &&mut Block| {
            (block.device, block.size) == (device, size) && matches!(block.kind, Kind::Mapped(_))
        };
        let found = self.memory.blocks.get_mut(&address).filter(is_it);
        found.ok_or_else(|| misuse(INVALID_VALUE, "the range is not one whole mapping"))
    }
}

entries! {
    fn cuMemGetAllocationGranularity(state in device, out: *mut usize, properties: *const Properties, which: u32) {
        state.check_properties(device, &*properties)?;
        require(which <= 1, "no such granularity")?;
        *out = GRANULARITY;
    }

    fn cuMemCreate(state in device, out: *mut u64, size: usize, properties: *const Properties, flags: u64) {
        state.check_properties(device, &*properties)?;
        require(flags == 0 && size > 0 && size.is_multiple_of(GRANULARITY), "a wrong size or flag")?;
        (size <= state.free_bytes(device)).then_some(()).ok_or(OUT_OF_MEMORY)?;
        let descriptor = libc::memfd_create(c"simulated-gpu".as_ptr(), libc::MFD_CLOEXEC);
        let file = (descriptor >= 0).then(|| File::from_raw_fd(descriptor)).ok_or(OUT_OF_MEMORY)?;
        let poison = vec![POISON; GRANULARITY];
        for offset in (0..size as u64).step_by(GRANULARITY) {
            file.write_all_at(&poison, offset).map_err(|_| OUT_OF_MEMORY)?;
        }
        *out = state.shareable.handles.add(device, file);
    }

    fn cuMemRelease(state in device, handle: u64) {
        state.shareable.handles.remove(device, handle)?;
    }

    fn cuMemExportToShareableHandle(state in device, out: *mut i32, handle: u64, sort: u32, flags: u64) {
        require(sort == DESCRIPTOR && flags == 0, "an export of another sort")?;
        let file = state.shareable.handles.get(device, handle)?.try_clone();
        *out = file.map_err(|_| OUT_OF_MEMORY)?.into_raw_fd();
    }

    fn cuMemImportFromShareableHandle(state in device, out: *mut u64, descriptor: usize, sort: u32) {
        let name = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default();
        let is_ours = name.to_string_lossy().starts_with("/memfd:simulated-gpu");
        require(sort == DESCRIPTOR && is_ours, "an import of what was not exported")?;
        let own = BorrowedFd::borrow_raw(descriptor as i32).try_clone_to_owned();
        *out = state.shareable.handles.add(device, own.map_err(|_| OUT_OF_MEMORY)?.into());
    }

    fn cuMemAddressReserve(state, out: *mut u64, size: usize, align: usize, wanted: u64, flags: u64) {
        let is_plain = (align, wanted, flags) == (0, 0, 0);
        require(is_plain && size > 0 && size.is_multiple_of(4096), "a wrong reservation")?;
        *out = state.memory.fresh_addresses(size, GRANULARITY);
        state.shareable.reserved.insert(*out, size);
    }

    fn cuMemAddressFree(state, address: u64, size: usize) {
        require(!state.memory.blocks.contains_key(&address), "freeing addresses that are mapped")?;
        require(state.shareable.reserved.remove(&address) == Some(size), "freeing no reservation")?;
    }

    fn cuMemMap(state in device, address: u64, size: usize, offset: usize, handle: u64, flags: u64) {
        let is_free = state.shareable.reserved.get(&address) == Some(&size)
            && !state.memory.blocks.contains_key(&address);
        require(is_free && (offset, flags) == (0, 0), "mapping at what is no free reservation")?;
        let file = state.shareable.handles.get(device, handle)?;
        require(file.metadata().is_ok_and(|it| it.len() == size as u64), "mapping another size")?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let host = libc::mmap(std::ptr::null_mut(), size, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
        (host != libc::MAP_FAILED).then_some(()).ok_or(OUT_OF_MEMORY)?;
        let (kind, host) = (Kind::Mapped(Access::None), host.expose_provenance());
        state.memory.blocks.insert(address, Block { device, kind, size, host });
    }

    fn cuMemSetAccess(state in device, address: u64, size: usize, access: *const AccessDescriptor, count: usize) {
        require(count == 1 && (*access).location == location(device), "access for another device")?;
        let access = match (*access).flags {
            1 => Access::Read,
            3 => Access::Write,
            _ => return Err(misuse(INVALID_VALUE, "no such access")),
        };
        state.mapping(device, address, size)?.kind = Kind::Mapped(access);
    }

    // It waits for no work, so work that still uses the range faults.
    fn cuMemUnmap(state in device, address: u64, size: usize) {
        let host = state.mapping(device, address, size)?.host;
        state.memory.blocks.remove(&address);
        libc::munmap(std::ptr::with_exposed_provenance_mut(host), size);
    }
}
