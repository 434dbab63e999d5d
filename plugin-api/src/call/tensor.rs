//! The operands of a named op: described wherever they are, and viewed if they are in the host's memory.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use crate::glue::slice;
use crate::{DataType, Element, Error, Result, abi};

impl DataType {
    /// The same type as a tensor names it.
    #[doc(hidden)]
    #[inline]
    pub const fn tensor_type(self) -> abi::TensorType {
        let code = match self {
            Self::Bf16 => abi::TENSOR_BFLOAT,
            Self::F16 | Self::F32 | Self::F64 => abi::TENSOR_FLOAT,
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => abi::TENSOR_INT,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => abi::TENSOR_UINT,
        };
        abi::TensorType { code, bits: 8 * self.size() as u8, lanes: 1 }
    }
}

#[inline]
fn sizes<const N: usize>(values: &[i64]) -> [usize; N] {
    let values: &[i64; N] = values.try_into().expect("the tensor has another number of axes");
    values.map(|value| value as usize)
}

/// One operand of a [`Call`](crate::Call), in any memory.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    raw: &'a abi::Tensor,
    shape: &'a [i64],
    strides: &'a [i64],
}

impl<'a> Operand<'a> {
    /// # Safety
    ///
    /// `raw` must be as the ABI describes it during `'a`.
    #[inline]
    pub(super) unsafe fn new(raw: &'a abi::Tensor) -> Option<Self> {
        // SAFETY: the caller's promise.
        let axes = |first| unsafe { slice(first, raw.ndim as u64) };
        (raw.dtype.bits != 0).then(|| Self {
            raw,
            shape: axes(raw.shape),
            strides: axes(raw.strides),
        })
    }

    /// Its elements, if they are of this type and in the host's memory.
    ///
    /// # Safety
    ///
    /// Nothing may write to the elements while the result reads them.
    #[inline]
    pub(super) unsafe fn in_host<T: Element>(self) -> Option<Tensor<'a, T>> {
        let Self { raw, shape, strides } = self;
        let is_here = raw.device.device_type == abi::TENSOR_HOST && !raw.data.is_null();
        let tensor = Tensor { first: raw.data.cast(), shape, strides, elements: PhantomData };
        (is_here && self.is::<T>()).then_some(tensor)
    }

    /// Whether its elements are of this type.
    #[inline]
    pub fn is<T: Element>(self) -> bool {
        self.raw.dtype == T::TYPE.tensor_type()
    }

    /// The length of each axis.
    ///
    /// # Panics
    ///
    /// If it does not have `N` axes.
    pub fn shape<const N: usize>(self) -> [usize; N] {
        sizes(self.shape)
    }

    /// The distance in elements between neighbours on each axis.
    ///
    /// # Panics
    ///
    /// If it does not have `N` axes.
    pub fn strides<const N: usize>(self) -> [usize; N] {
        sizes(self.strides)
    }

    /// The address of its first element, such as a `CUdeviceptr`.
    pub fn address(self) -> u64 {
        self.raw.data.expose_provenance() as u64 + self.raw.byte_offset
    }

    /// It has the layout of DLPack's `DLTensor`, for a library that takes one.
    pub fn raw(self) -> &'a abi::Tensor {
        self.raw
    }
}

/// Elements to read, which may be strided. Index it as `x[i]` or `x[[row, col]]`.
///
/// Like a slice, it panics at an index that is out of bounds or has another number of axes.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a, T> {
    first: *mut T,
    shape: &'a [i64],
    strides: &'a [i64],
    elements: PhantomData<&'a [T]>,
}

// SAFETY: it is a borrow of plain elements, as `&[T]` is.
unsafe impl<T: Element> Send for Tensor<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Tensor<'_, T> {}

impl<'a, T: Element> Tensor<'a, T> {
    /// The length of its first axis.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape[0] as usize
    }

    /// Whether its first axis has the length 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The length of each of its `N` axes.
    #[inline]
    pub fn shape<const N: usize>(&self) -> [usize; N] {
        sizes(self.shape)
    }

    /// The distance in elements between neighbours on each of its `N` axes.
    #[inline]
    pub fn strides<const N: usize>(&self) -> [usize; N] {
        sizes(self.strides)
    }

    /// Its first element.
    pub fn as_ptr(&self) -> *const T {
        self.first
    }

    /// The part at one index of its first axis, which has the other axes.
    #[inline]
    pub fn at(&self, index: usize) -> Self {
        assert!(index < self.len(), "index {index} is outside an axis of {}", self.len());
        let first = self.first.wrapping_add(index * self.strides[0] as usize);
        Self { first, shape: &self.shape[1..], strides: &self.strides[1..], ..*self }
    }

    /// Its elements in order, if they lie side by side. Otherwise the error is "unsupported", so
    /// returning it passes the call to the next provider.
    #[inline]
    pub fn as_slice(&self) -> Result<&'a [T]> {
        // SAFETY: these are exactly its elements, which nothing writes during `'a`.
        self.dense().map(|elements| unsafe { &*elements })
    }

    #[inline]
    fn dense(&self) -> Result<*mut [T]> {
        if self.shape.contains(&0) {
            return Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0));
        }
        let mut count = 1;
        for (&len, &stride) in self.shape.iter().zip(self.strides).rev() {
            if len > 1 && stride != count {
                return Err(Error::unsupported("this provider does not take such strides")
                    .with_help("copy the operand so that its elements lie side by side"));
            }
            count *= len;
        }
        Ok(std::ptr::slice_from_raw_parts_mut(self.first, count as usize))
    }

    #[inline]
    fn element<const N: usize>(&self, index: [usize; N]) -> *mut T {
        let (shape, strides, mut offset) = (self.shape::<N>(), self.strides::<N>(), 0);
        for ((at, len), stride) in index.into_iter().zip(shape).zip(strides) {
            assert!(at < len, "index {at} is outside an axis of {len}");
            offset += at * stride;
        }
        self.first.wrapping_add(offset)
    }
}

/// Elements to write, which may be strided. It is indexed as a [`Tensor`] is.
#[derive(Debug)]
pub struct TensorMut<'a, T>(Tensor<'a, T>);

impl<'a, T: Element> TensorMut<'a, T> {
    /// # Safety
    ///
    /// The elements must be writable and distinct, and nothing else may use them during `'a`.
    #[inline]
    pub(super) unsafe fn new(tensor: Tensor<'a, T>) -> Self {
        Self(tensor)
    }

    /// The same elements, to read.
    #[inline]
    pub fn as_tensor(&self) -> Tensor<'_, T> {
        self.0
    }

    /// The length of each of its `N` axes.
    #[inline]
    pub fn shape<const N: usize>(&self) -> [usize; N] {
        self.0.shape()
    }

    /// Its first element.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.0.first
    }

    /// The part at one index of its first axis, which has the other axes.
    #[inline]
    pub fn at_mut(&mut self, index: usize) -> TensorMut<'_, T> {
        TensorMut(self.0.at(index))
    }

    /// [`Tensor::as_slice`], to write.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: these are exactly its elements, and it is borrowed exclusively.
        self.0.dense().map(|elements| unsafe { &mut *elements })
    }
}

impl<T: Element, const N: usize> Index<[usize; N]> for Tensor<'_, T> {
    type Output = T;

    #[inline]
    fn index(&self, index: [usize; N]) -> &T {
        // SAFETY: `element` has checked the index, and nothing writes to the elements.
        unsafe { &*self.element(index) }
    }
}

impl<T: Element> Index<usize> for Tensor<'_, T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self[[index]]
    }
}

impl<'a, T: Element, I> Index<I> for TensorMut<'a, T>
where
    Tensor<'a, T>: Index<I, Output = T>,
{
    type Output = T;

    #[inline]
    fn index(&self, index: I) -> &T {
        &self.0[index]
    }
}

impl<T: Element, const N: usize> IndexMut<[usize; N]> for TensorMut<'_, T> {
    #[inline]
    fn index_mut(&mut self, index: [usize; N]) -> &mut T {
        // SAFETY: `element` has checked the index, and the tensor is borrowed exclusively.
        unsafe { &mut *self.0.element(index) }
    }
}

impl<T: Element> IndexMut<usize> for TensorMut<'_, T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self[[index]]
    }
}
