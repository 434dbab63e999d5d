//! Pinned and unified buffers, seen from the host with no copy.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, Release};

use hotbay_plugin_api::{Element, MemoryKind};
use parking_lot::MutexGuard;

use super::Buffer;
use super::gate::{Drain, SLICE};
use crate::error::{Error, Result};

/// A buffer's elements, in place. While it lives, a swap that would have to copy the buffer fails.
pub struct View<'a, T> {
    buffer: &'a Buffer<T>,
    elements: NonNull<[T]>,
}

/// A buffer's elements, in place, to change. It pins the buffer as a [`View`] does.
pub struct ViewMut<'a, T>(View<'a, T>);

// SAFETY: a view is a borrow of plain elements, and its drop only changes an atomic.
unsafe impl<T: Element> Send for View<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for View<'_, T> {}

impl<T: Element> Buffer<T> {
    /// Waits for the queued work that writes this pinned or unified buffer, and lends its elements.
    pub fn view(&self) -> Result<View<'_, T>> {
        self.pin(false)
    }

    /// Waits for all queued work that uses this pinned or unified buffer, and lends its elements.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_, T>> {
        self.pin(true).map(ViewMut)
    }

    fn pin(&self, writes: bool) -> Result<View<'_, T>> {
        let (bay, cell) = (self.allocation.context.bay(), &self.allocation.cell);
        bay.process.check()?;
        if cell.kind == MemoryKind::Device {
            let help = "download it, or allocate it as pinned or unified memory";
            return Err(Error::invalid("device memory cannot be viewed from the host", help));
        }
        for (_, stream) in bay.users(&cell.usage, writes) {
            let mut queue = stream.lock();
            while !queue.drain(SLICE) {
                MutexGuard::bump(&mut queue);
            }
            queue.failure.clone().map_or(Ok(()), Err)?;
        }
        let registry = bay.control.lock();
        let (serving, raw) = (registry.open()?.clone(), cell.raw.load(Relaxed));
        cell.pins.fetch_add(1, Relaxed);
        drop(registry);
        let mut view =
            View { buffer: self, elements: NonNull::slice_from_raw_parts(NonNull::dangling(), 0) };
        let address = cell.device.outcome(serving.instance.host_address(raw))?;
        let first = NonNull::new(std::ptr::with_exposed_provenance_mut(address as usize));
        view.elements =
            NonNull::slice_from_raw_parts(first.expect("the address is not 0"), self.len());
        Ok(view)
    }
}

impl<T> Deref for View<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the pin keeps the memory in place, the writes to it have ended, and the borrow
        // of the buffer allows no new one.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> Deref for ViewMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for ViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `View`; all uses have ended, and the buffer is borrowed exclusively.
        unsafe { self.0.elements.as_mut() }
    }
}

impl<T> Drop for View<'_, T> {
    fn drop(&mut self) {
        self.buffer.allocation.cell.pins.fetch_sub(1, Release);
    }
}

impl<T: fmt::Debug> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
