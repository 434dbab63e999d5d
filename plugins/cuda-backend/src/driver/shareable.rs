//! Device memory that several processes can map, and that lives while any has its descriptor.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};

use cust::device::Device;
use cust::sys::{
    self, CUdevice_attribute, CUdeviceptr, CUmemAccess_flags, CUmemAllocationHandleType,
    CUmemGenericAllocationHandle, CUmemLocation,
};
use hotbay_plugin_api::{Error, Result};

use super::context::Context;
use super::status::Checked;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

pub(crate) fn has_attribute(device: Device, attribute: CUdevice_attribute) -> Result<bool> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device.as_raw()) }.checked()?;
    Ok(value != 0)
}

/// The driver's virtual-memory calls, on one device.
pub(crate) struct Shareable<'a> {
    pub(crate) context: &'a Context,
    pub(crate) device: Device,
}

/// This process's reference to some memory. A descriptor or a mapping is a reference too.
struct Reference<'a>(&'a Context, CUmemGenericAllocationHandle);

impl Drop for Reference<'_> {
    fn drop(&mut self) {
        // SAFETY: the driver gave this handle, and this is its last use.
        self.0.release(|| unsafe { sys::cuMemRelease(self.1) });
    }
}

impl Shareable<'_> {
    fn location(&self) -> CUmemLocation {
        CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.device.as_raw(),
        }
    }

    fn properties(&self) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: self.location(),
            win32HandleMetaData: null_mut(),
            allocFlags: Default::default(),
        }
    }

    pub(crate) fn granularity(&self) -> Result<usize> {
        use CUdevice_attribute as Has;
        if !(has_attribute(
            self.device,
            Has::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
        )? && has_attribute(
            self.device,
            Has::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        )?) {
            return Err(Error::unsupported("this GPU cannot share its memory between processes"));
        }
        let which = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        let (mut granularity, properties) = (0, self.properties());
        // SAFETY: the pointers are to locals.
        self.context.call(|| unsafe {
            sys::cuMemGetAllocationGranularity(&mut granularity, &properties, which)
        })?;
        Ok(granularity)
    }

    /// Returns the descriptor of new memory.
    pub(crate) fn create(&self, size: usize) -> Result<c_int> {
        let (mut handle, mut descriptor, properties): (_, c_int, _) = (0, -1, self.properties());
        // SAFETY: the pointers are to locals.
        self.context.call(|| unsafe { sys::cuMemCreate(&mut handle, size, &properties, 0) })?;
        let (_reference, out) = (Reference(self.context, handle), (&raw mut descriptor).cast());
        // SAFETY: for this sort of handle, the driver stores an `int`.
        let export = || unsafe { sys::cuMemExportToShareableHandle(out, handle, DESCRIPTOR, 0) };
        self.context.call(export)?;
        Ok(descriptor)
    }

    /// Maps all of the memory behind `descriptor`, for reading and writing.
    pub(crate) fn map(&self, descriptor: c_int, size: usize) -> Result<CUdeviceptr> {
        // The driver takes the descriptor itself in place of a pointer.
        let (mut handle, mut address, shareable) =
            (0, 0, without_provenance_mut(descriptor as usize));
        // SAFETY: the only pointer that the driver follows is to a local.
        self.context.call(|| unsafe {
            sys::cuMemImportFromShareableHandle(&mut handle, shareable, DESCRIPTOR)
        })?;
        let _reference = Reference(self.context, handle);
        // SAFETY: the pointer is to a local.
        self.context.call(|| unsafe { sys::cuMemAddressReserve(&mut address, size, 0, 0, 0) })?;
        // SAFETY: the range has just been reserved.
        let mapped = self.context.call(|| unsafe { sys::cuMemMap(address, size, 0, handle, 0) });
        if mapped.is_err() {
            // SAFETY: nothing is mapped in the range.
            self.context.release(|| unsafe { sys::cuMemAddressFree(address, size) });
        }
        mapped?;
        // SAFETY: this is the whole mapping, and nobody has its address yet.
        let undo = |_: &Error| drop(unsafe { self.unmap(address, size) });
        self.protect(address, size, true).inspect_err(undo)?;
        Ok(address)
    }

    pub(crate) fn protect(
        &self,
        address: CUdeviceptr,
        size: usize,
        is_writable: bool,
    ) -> Result<()> {
        let flags = match is_writable {
            true => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            false => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
        };
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        // SAFETY: the pointer is to one local. The driver refuses a range that is no mapping.
        self.context.call(|| unsafe { sys::cuMemSetAccess(address, size, &access, 1) })
    }

    /// # Safety
    ///
    /// The range must be all that one call of [`map`](Self::map) gave, and no work may use it.
    pub(crate) unsafe fn unmap(&self, address: CUdeviceptr, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.call(|| unsafe { sys::cuMemUnmap(address, size) })?;
        // SAFETY: the range is only a reservation now.
        self.context.call(|| unsafe { sys::cuMemAddressFree(address, size) })
    }
}
