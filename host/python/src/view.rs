//! Elements of some storage, with a type, a shape and strides.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use arrayvec::ArrayVec;
use hotbay::plugin_api::{AllocRequest, HostMemory};
use hotbay::{Code, DataType, Error, MemoryKind, Result, Stream};

use crate::device::{Device, Space};
use crate::error::invalid;
use crate::storage::Storage;

pub const MOST_AXES: usize = 8;
pub type Axes<T> = ArrayVec<T, MOST_AXES>;

/// Neither its number of bytes nor the distance between any two of them overflows an `isize`.
#[derive(Clone)]
pub struct Layout {
    pub data_type: DataType,
    pub shape: Axes<usize>,
    /// In bytes. An axis with fewer than two elements has the stride that it would in a dense array.
    pub strides: Axes<isize>,
    pub count: usize,
    /// Its bytes, counted from its first element.
    pub reach: Range<isize>,
    /// The elements lie side by side, last axis first.
    pub is_dense: bool,
}

#[cold]
pub fn too_many_axes(rank: usize) -> Error {
    invalid(format!("an array has at most {MOST_AXES} axes, not {rank}"), "reshape it")
}

impl Layout {
    /// Without `strides`, it is dense. It is made in a box, since moving it would show in a small call.
    #[inline]
    pub fn new(
        data_type: DataType,
        shape: &[usize],
        strides: Option<&[isize]>,
    ) -> Result<Box<Self>> {
        if shape.len() > MOST_AXES {
            return Err(too_many_axes(shape.len()));
        }
        let (empty, zeros) = (Axes::new(), Axes::new());
        let mut layout = Box::write(
            Box::new_uninit(),
            Self { data_type, shape: empty, strides: zeros, count: 0, reach: 0..0, is_dense: true },
        );
        match layout.fill(shape, strides) {
            Some(()) => Ok(layout),
            None => {
                Err(invalid(format!("no memory can hold the shape {shape:?}"), "correct the shape"))
            }
        }
    }

    #[inline]
    fn fill(&mut self, shape: &[usize], strides: Option<&[isize]>) -> Option<()> {
        let (size, mut is_empty) = (self.data_type.size() as isize, false);
        for &len in shape {
            self.shape.push(len);
            self.strides.push(0);
            is_empty |= len == 0;
        }
        let (mut dense, mut count, mut reach) = (size, 1, 0..size);
        for (axis, &len) in shape.iter().enumerate().rev() {
            let len = isize::try_from(len).ok()?;
            let stride = match strides {
                Some(strides) if len > 1 && !is_empty => *strides.get(axis)?,
                _ => dense,
            };
            let step = stride.checked_mul(len.max(1) - 1)?;
            let end = if step < 0 { &mut reach.start } else { &mut reach.end };
            *end = end.checked_add(step)?;
            self.is_dense &= stride == dense;
            self.strides[axis] = stride;
            dense = dense.checked_mul(len.max(1))?;
            count *= len as usize;
        }
        reach.end.checked_sub(reach.start)?;
        (self.count, self.reach) = (count, if is_empty { 0..0 } else { reach });
        Some(())
    }

    pub fn dense(&self) -> Box<Self> {
        Self::new(self.data_type, &self.shape, None).expect("its number of bytes is known to fit")
    }

    /// Whether two of its elements may share bytes. Each stride must step over all that the smaller ones reach.
    pub fn may_overlap(&self) -> bool {
        let strides = self.strides.iter().map(|stride| stride.unsigned_abs());
        let mut axes: Axes<_> = strides.zip(&self.shape).filter(|(_, len)| **len > 1).collect();
        axes.sort_unstable();
        let mut reach = self.data_type.size();
        axes.into_iter().any(|(stride, len)| {
            let next = reach + stride * (len - 1);
            stride < std::mem::replace(&mut reach, next)
        })
    }

    /// The strides in elements. They must be multiples of the element's size, and not negative.
    #[inline]
    pub fn steps(&self) -> Axes<usize> {
        let shift = self.data_type.size().trailing_zeros();
        self.strides.iter().map(|&stride| stride as usize >> shift).collect()
    }
}

/// All of its elements lie inside its storage. Those of a resident are aligned, and never step backwards.
#[derive(Clone)]
pub struct View {
    pub storage: Arc<Storage>,
    /// The first element's address, or its offset in a resident buffer.
    pub start: u64,
    pub layout: Box<Layout>,
}

impl View {
    /// # Safety
    ///
    /// The elements must be valid for as long as `keeper` lives, and writable unless they are read-only.
    #[inline]
    pub unsafe fn at_address(
        (space, start): (Space, u64),
        layout: Box<Layout>,
        is_read_only: bool,
        keeper: Box<dyn std::any::Any + Send + Sync>,
    ) -> Result<Self> {
        let ends = [layout.reach.start, layout.reach.end];
        let is_valid = |end: isize| start.checked_add_signed(end as i64).is_some_and(|it| it > 0);
        if layout.count > 0 && !ends.into_iter().all(is_valid) {
            return Err(invalid("the tensor has no memory", "pass one that holds data"));
        }
        let storage = Arc::new(Storage::Fixed { space, is_read_only, _keeper: keeper });
        Ok(Self { storage, start, layout })
    }

    /// Zeros in the process's own memory, which depend on no host and no plugin.
    pub fn in_host(layout: Box<Layout>) -> Result<Self> {
        let mut request = AllocRequest::new(0, layout.reach.len().max(1), MemoryKind::Device);
        request.zeroed = true;
        let block = HostMemory::new(&request)
            .map_err(|error| Error::new(Code::OUT_OF_MEMORY, error.message(), "allocate less"))?;
        let start = block.start().as_ptr().wrapping_offset(-layout.reach.start).expose_provenance();
        // SAFETY: the block is as large as the layout's reach, which begins at its start.
        unsafe { Self::at_address((Space::Host, start as u64), layout, false, Box::new(block)) }
    }

    /// Arbitrary values or zeros on a stream's device. The layout must be dense.
    pub fn on_device(
        (device, stream): (&Device, &Stream),
        layout: Box<Layout>,
        is_zeroed: bool,
    ) -> Result<Self> {
        let bytes = layout.reach.len();
        let buffer = if is_zeroed { stream.alloc_zeroed(bytes) } else { stream.alloc(bytes) }?;
        Ok(Self { storage: Arc::new(Storage::resident(buffer, device)), start: 0, layout })
    }

    /// Other elements within the reach of these. `offset` and `steps` count elements, and without the latter it is dense.
    pub fn within(&self, offset: usize, shape: &[usize], steps: Option<&[usize]>) -> Result<Self> {
        let size = self.layout.data_type.size();
        let bytes = |count: usize| count.saturating_mul(size).min(isize::MAX as usize) as isize;
        let strides: Option<Vec<_>> = steps.map(|it| it.iter().map(|&step| bytes(step)).collect());
        let layout = Layout::new(self.layout.data_type, shape, strides.as_deref())?;
        let offset = if layout.count == 0 { 0 } else { bytes(offset) };
        if layout.reach.end > self.layout.reach.end - offset || !self.is_regular() {
            return Err(invalid("the view reaches outside its array", "correct the indices"));
        }
        Ok(Self { storage: self.storage.clone(), start: self.start + offset as u64, layout })
    }

    /// Its bytes, counted as `start` is.
    #[inline]
    pub fn bytes(&self) -> Range<u64> {
        let at = |offset: isize| self.start.wrapping_add_signed(offset as i64);
        at(self.layout.reach.start)..at(self.layout.reach.end)
    }

    /// The space of its address, unless it is resident.
    #[inline]
    pub fn fixed_in(&self) -> Option<Space> {
        match *self.storage {
            Storage::Fixed { space, .. } => Some(space),
            Storage::Resident(..) => None,
        }
    }

    /// Whether its elements are aligned and never step backwards, as plugins need.
    #[inline]
    pub fn is_regular(&self) -> bool {
        let all = self.layout.strides.iter().fold(self.start, |all, &stride| all | stride as u64);
        self.layout.reach.start == 0 && all & (self.layout.data_type.size() as u64 - 1) == 0
    }

    /// Its bytes, which must be in the host's memory.
    pub fn host_bytes(&self) -> *mut [u8] {
        assert!(self.fixed_in() == Some(Space::Host));
        let first = match self.layout.count {
            0 => std::ptr::dangling_mut(),
            _ => with_exposed_provenance_mut(self.bytes().start as usize),
        };
        std::ptr::slice_from_raw_parts_mut(first, self.layout.reach.len())
    }

    /// Copies each element of `from`, which has the same type and shape. Both are in the host's memory.
    pub fn copy_from(&self, from: &Self) {
        /// Each of `steps` has an axis's length, and its strides in the two views.
        unsafe fn copy(from: *const u8, to: *mut u8, steps: &[(usize, [isize; 2])], run: usize) {
            // SAFETY: the caller's promise that every step stays inside both views.
            unsafe {
                let Some((&(len, [source, target]), rest)) = steps.split_first() else {
                    return to.copy_from(from, run);
                };
                for index in 0..len as isize {
                    copy(from.offset(index * source), to.offset(index * target), rest, run);
                }
            }
        }
        let (source, target) = (&from.layout, &self.layout);
        assert!(source.shape == target.shape && source.data_type == target.data_type);
        assert!(!self.storage.is_read_only());
        let strides = source.strides.iter().zip(&target.strides).map(|(&from, &to)| [from, to]);
        let mut steps: Axes<_> = source.shape.iter().copied().zip(strides).collect();
        let mut run = source.data_type.size();
        while let Some(&(len, _)) = steps.last().filter(|(_, it)| *it == [run as isize; 2]) {
            run *= len;
            steps.pop();
        }
        let first =
            |view: &Self| view.host_bytes().cast::<u8>().wrapping_offset(-view.layout.reach.start);
        if source.count > 0 {
            // SAFETY: the steps are those of the two layouts, whose elements are valid.
            unsafe { copy(first(from), first(self), &steps, run) };
        }
    }
}
