//! Pinned, unified and imported buffers, seen from the host with no copy.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use hotbay_plugin_api::{Element, MemoryKind};

use super::buffer::Buffer;
use crate::bay::Pin;
use crate::error::{Error, Result};

/// A buffer's elements, in place. While it lives, a swap that would have to copy the buffer fails.
pub struct View<'a, T> {
    _pin: Pin<'a>,
    buffer: PhantomData<&'a Buffer<T>>,
    elements: NonNull<[T]>,
}

/// A buffer's elements, in place, to change. It pins the buffer as a [`View`] does.
pub struct ViewMut<'a, T>(View<'a, T>);

// SAFETY: a view is a borrow of plain elements, and its drop only changes an atomic.
unsafe impl<T: Element> Send for View<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for View<'_, T> {}

impl<T: Element> Buffer<T> {
    /// Waits for the queued work that writes this pinned, unified or imported buffer, and lends its elements.
    /// Like a [`read`](crate::Stream::read), it fails if any comes from work that failed.
    pub fn view(&self) -> Result<View<'_, T>> {
        self.pin(false)
    }

    /// Waits for all queued work that uses this pinned, unified or imported buffer, and lends its elements.
    /// They count as written anew, so an earlier failure to compute them is forgotten.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_, T>> {
        self.pin(true).map(ViewMut)
    }

    fn pin(&self, writes: bool) -> Result<View<'_, T>> {
        let is_imported = self.allocation.cell.foreign.as_ref().is_some_and(|it| it.is_in_host);
        if self.kind() == MemoryKind::Device && !is_imported {
            let help = "download it, or allocate it as pinned or unified memory";
            return Err(Error::invalid("device memory cannot be viewed from the host", help));
        }
        let pin = self.allocation.context.bay().pin(&self.allocation.cell, writes)?;
        let first = NonNull::new(std::ptr::with_exposed_provenance_mut(pin.address as usize));
        let elements = NonNull::slice_from_raw_parts(first.expect("no address is 0"), self.len());
        Ok(View { _pin: pin, buffer: PhantomData, elements })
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
