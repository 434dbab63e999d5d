//! The shape and the strides that a program gives to a range of a buffer.

use crate::error::{Error, Result};

pub(super) const MOST_AXES: usize = 8;

/// Every element that it reaches lies in the range that it was made for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Layout {
    shape: [i64; MOST_AXES],
    strides: [i64; MOST_AXES],
    rank: usize,
    /// The number of elements from its first to just past its last.
    pub(crate) extent: usize,
}

/// The strides of elements that lie side by side, last axis first. No product may overflow.
#[inline]
pub(super) fn dense_strides(shape: &[i64], strides: &mut [i64]) -> Option<i64> {
    let (mut step, mut is_empty) = (1_i64, false);
    for (&len, stride) in shape.iter().zip(strides).rev() {
        *stride = step;
        step = step.checked_mul(len.max(1))?;
        is_empty |= len == 0;
    }
    Some(if is_empty { 0 } else { step })
}

#[cold]
fn misfit(message: String) -> Error {
    Error::invalid(message, "correct the shape or the strides, or take another slice")
}

impl Layout {
    /// Makes its elements lie side by side in this shape, last axis first.
    #[inline(always)]
    pub(crate) fn set_dense(&mut self, shape: &[usize]) -> Result<()> {
        let rank = shape.len();
        if rank > MOST_AXES {
            return Err(misfit(format!("a shape has at most {MOST_AXES} axes, not {rank}")));
        }
        let mut fits = true;
        for (to, &len) in self.shape.iter_mut().zip(shape) {
            *to = len as i64;
            fits &= *to >= 0;
        }
        let count = dense_strides(&self.shape[..rank], &mut self.strides[..rank]).filter(|_| fits);
        let count = count
            .ok_or_else(|| misfit(format!("the shape {shape:?} has more than 2^63 elements")))?;
        (self.rank, self.extent) = (rank, count as usize);
        Ok(())
    }

    /// Returns it with its number of elements.
    #[inline]
    fn of_shape(shape: &[usize]) -> Result<(Self, usize)> {
        let mut layout = Self::default();
        layout.set_dense(shape)?;
        Ok((layout, layout.extent))
    }

    /// For `len` elements that fill the shape, last axis first.
    #[inline]
    pub(crate) fn dense(shape: &[usize], len: usize) -> Result<Self> {
        match Self::of_shape(shape)? {
            (layout, count) if count == len => Ok(layout),
            (_, count) => {
                Err(misfit(format!("the shape {shape:?} has {count} elements, not {len}")))
            }
        }
    }

    /// For some of `len` elements. If they are to be written, no two places may coincide.
    pub(crate) fn strided(
        shape: &[usize],
        strides: &[usize],
        len: usize,
        is_written: bool,
    ) -> Result<Self> {
        let refuse = |what: &str| {
            Err(misfit(format!("the shape {shape:?} with the strides {strides:?} {what}")))
        };
        let (mut layout, count) = Self::of_shape(shape)?;
        if strides.len() != shape.len() {
            return refuse("has not one stride for each axis");
        }
        if count == 0 {
            return Ok(layout);
        }
        // An axis of one element keeps its dense stride, so that equal views look equal to an op.
        let mut axes = [(0, 0); MOST_AXES];
        for (axis, (&len, &stride)) in
            shape.iter().zip(strides).enumerate().filter(|(_, it)| *it.0 > 1)
        {
            (axes[axis], layout.strides[axis]) = ((stride, len), stride as i64);
        }
        axes.sort_unstable();
        layout.extent = 1;
        for (stride, count) in axes.into_iter().filter(|&(_, count)| count > 1) {
            if is_written && stride < layout.extent {
                return refuse("may reach one element twice, so it cannot be written");
            }
            layout.extent = layout.extent.saturating_add(stride.saturating_mul(count - 1));
        }
        if layout.extent > len {
            return refuse(&format!(
                "reaches over {} elements, and there are {len}",
                layout.extent
            ));
        }
        Ok(layout)
    }

    #[inline]
    pub(crate) fn shape(&self) -> &[i64] {
        &self.shape[..self.rank]
    }

    #[inline]
    pub(crate) fn strides(&self) -> &[i64] {
        &self.strides[..self.rank]
    }
}
