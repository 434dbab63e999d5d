//! A [`Local`]'s calls on the memory that the host keeps for it. Only a worker makes them.

#![cfg(unix)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use hotbay_plugin_api::abi;

use super::{Local, fetch, invoke, non_zero, offered};
use crate::backend::handles::DeviceHandle;
use crate::backend::sinks::{broken, call};
use crate::error::Result;

impl Local {
    pub(crate) fn has_import(&self) -> bool {
        self.tables.import.is_some()
    }

    pub(crate) fn has_shared_memory(&self) -> bool {
        self.tables.shared.is_some()
    }

    /// The most freed memory that may be kept on a device.
    pub(crate) fn pool_limit(&self, device: DeviceHandle) -> Result<u64> {
        fetch!(self, offered(&self.tables.pool, "pool")?.limit, device.0)
    }

    fn shared(&self) -> Result<&abi::SharedTable> {
        offered(&self.tables.shared, "memory that outlives its process")
    }

    pub(crate) fn block_granularity(&self, device: DeviceHandle) -> Result<u64> {
        non_zero(fetch!(self, self.shared()?.granularity, device.0))
    }

    pub(crate) fn create_block(&self, device: DeviceHandle, size: u64) -> Result<OwnedFd> {
        match fetch!(self, self.shared()?.create, device.0, size)? {
            // SAFETY: by the ABI's contract the descriptor is open, and is the caller's to close.
            descriptor @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
            _ => Err(broken("returned a negative descriptor")),
        }
    }

    pub(crate) fn map_block(
        &self,
        device: DeviceHandle,
        file: BorrowedFd,
        size: u64,
    ) -> Result<u64> {
        non_zero(fetch!(self, self.shared()?.map, device.0, file.as_raw_fd(), size))
    }

    pub(crate) fn protect_block(
        &self,
        device: DeviceHandle,
        (address, size): (u64, u64),
        is_writable: bool,
    ) -> Result<()> {
        invoke!(call, self, self.shared()?.protect, device.0, address, size, is_writable.into())
    }

    pub(crate) fn unmap_block(
        &self,
        device: DeviceHandle,
        (address, size): (u64, u64),
    ) -> Result<()> {
        invoke!(call, self, self.shared()?.unmap, device.0, address, size)
    }
}
