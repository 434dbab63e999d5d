//! Gives buffers and slices the shapes and strides with which a named op sees them.

use hotbay_plugin_api::Element;

use super::argument::{Arg, Form};
use super::buffer::{Buffer, Slice, SliceMut};
use crate::definition::Layout;
use crate::error::Result;

impl<'a, T: Element> Slice<'a, T> {
    /// An input of this shape, which all the elements fill, last axis first.
    #[inline]
    pub fn shaped(self, shape: impl AsRef<[usize]>) -> Result<Arg<'a>> {
        Ok(Arg::from(self).in_form(Form::Shaped(Layout::dense(shape.as_ref(), self.len())?)))
    }

    /// An input that starts at the first element, and whose neighbours on each axis are `strides`
    /// elements apart. A stride of 0 repeats elements.
    pub fn strided(
        self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
    ) -> Result<Arg<'a>> {
        let layout = Layout::strided(shape.as_ref(), strides.as_ref(), self.len(), false)?;
        Ok(Arg::from(self).in_form(Form::Shaped(layout)))
    }
}

impl<'a, T: Element> SliceMut<'a, T> {
    /// As [`Slice::shaped`], for an operand that is written.
    #[inline]
    pub fn shaped(self, shape: impl AsRef<[usize]>) -> Result<Arg<'a>> {
        let layout = Layout::dense(shape.as_ref(), self.len())?;
        Ok(Arg::from(self).in_form(Form::Shaped(layout)))
    }

    /// As [`Slice::strided`], for an operand that is written. Each stride must step over all that the
    /// smaller strides reach, so that no element is written twice.
    pub fn strided(
        self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
    ) -> Result<Arg<'a>> {
        let layout = Layout::strided(shape.as_ref(), strides.as_ref(), self.len(), true)?;
        Ok(Arg::from(self).in_form(Form::Shaped(layout)))
    }
}

impl<T: Element> Buffer<T> {
    /// [`Slice::shaped`], for the whole buffer.
    #[inline]
    pub fn shaped(&self, shape: impl AsRef<[usize]>) -> Result<Arg<'_>> {
        Slice::from(self).shaped(shape)
    }

    /// [`SliceMut::shaped`], for the whole buffer.
    #[inline]
    pub fn shaped_mut(&mut self, shape: impl AsRef<[usize]>) -> Result<Arg<'_>> {
        SliceMut::from(self).shaped(shape)
    }

    /// [`Slice::strided`], for the whole buffer.
    pub fn strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
    ) -> Result<Arg<'_>> {
        Slice::from(self).strided(shape, strides)
    }

    /// [`SliceMut::strided`], for the whole buffer.
    pub fn strided_mut(
        &mut self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
    ) -> Result<Arg<'_>> {
        SliceMut::from(self).strided(shape, strides)
    }
}
