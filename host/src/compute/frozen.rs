//! Buffers that nothing writes to any more.

use std::fmt;
use std::ops::Deref;

use hotbay_plugin_api::Element;

use super::argument::Arg;
use super::buffer::{Buffer, Slice};
use crate::error::Result;

/// A buffer that can only be read, such as a model's weights. It goes wherever a `&Buffer` does.
///
/// An isolated backend's worker cannot write to it either, if it is in the host's memory. So it is
/// sure to be intact after a crash, whereas a dying backend may have written over any other buffer.
///
/// ```compile_fail,E0596
/// # fn must_not_compile(stream: hotbay::Stream) -> hotbay::Result<()> {
/// let mut weights = stream.upload(&[1.0_f32, 2.0])?.freeze()?;
/// stream.fill(&mut *weights, 0.0)
/// # }
/// ```
pub struct Frozen<T>(Buffer<T>);

impl<T: Element> Buffer<T> {
    /// Waits for the queued work that uses this buffer, and makes it read-only for good. Like a
    /// [`read`](crate::Stream::read), it fails if any element comes from work that failed.
    pub fn freeze(self) -> Result<Frozen<T>> {
        let allocation = &self.allocation;
        allocation.context.bay().freeze(&allocation.cell, self.len() * size_of::<T>())?;
        Ok(Frozen(self))
    }
}

impl<T> Deref for Frozen<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.0
    }
}

impl<'a, T: Element> From<&'a Frozen<T>> for Slice<'a, T> {
    #[inline]
    fn from(frozen: &'a Frozen<T>) -> Self {
        Self::from(&frozen.0)
    }
}

impl<'a, T: Element> From<&'a Frozen<T>> for Arg<'a> {
    fn from(frozen: &'a Frozen<T>) -> Self {
        Self::from(&frozen.0)
    }
}

impl<T: Element> fmt::Debug for Frozen<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "frozen {:?}", self.0)
    }
}
