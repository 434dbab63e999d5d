//! A call that has been checked against its signature, with the shape of every operand.

use arrayvec::ArrayVec;
use hotbay_plugin_api::DataType;
use hotbay_plugin_api::abi::Number;

use super::document::Role;
use super::layout::MOST_AXES;
use super::signature::{MOST_OPERANDS, MOST_SCALARS};

/// One operand of a call that has been checked.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct Placed<B> {
    pub(crate) start: B,
    pub(crate) data_type: DataType,
    pub(crate) role: Role,
    /// The number of elements from its first to just past its last.
    pub(crate) extent: usize,
    /// Where its shape starts among the call's `sizes`. Its strides follow.
    pub(super) first: u16,
    pub(super) rank: u8,
}

/// A call that has been checked.
pub(crate) struct Bound<B> {
    /// An optional operand may be absent.
    pub(crate) operands: ArrayVec<Option<Placed<B>>, MOST_OPERANDS>,
    pub(crate) scalars: ArrayVec<Number, MOST_SCALARS>,
    pub(super) sizes: ArrayVec<i64, { 2 * MOST_AXES * MOST_OPERANDS }>,
    /// Four bits for each operand's type.
    types: u64,
    /// The number of operands that are written and have elements.
    filled_outputs: u32,
}

impl<B> Bound<B> {
    /// It is large, so it is made in place and then filled.
    #[inline(always)]
    pub(crate) fn empty() -> Self {
        let (operands, scalars, sizes) = (ArrayVec::new(), ArrayVec::new(), ArrayVec::new());
        Self { operands, scalars, sizes, types: 0, filled_outputs: 0 }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, operand: Option<Placed<B>>) {
        self.types <<= 4;
        if let Some(Placed { data_type, role, extent, .. }) = &operand {
            self.types |= u64::from(data_type.code());
            self.filled_outputs += u32::from(*role != Role::Input && *extent > 0);
        }
        self.operands.push(operand);
    }

    /// An operand's shape and strides.
    #[inline(always)]
    pub(crate) fn axes(&self, operand: &Placed<B>) -> (&[i64], &[i64]) {
        let rank = operand.rank as usize;
        self.sizes[operand.first as usize..][..2 * rank].split_at(rank)
    }

    /// Whether there is nothing to do. The ABI lets no such call reach a provider.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.filled_outputs == 0
    }

    /// Tells calls with other types, shapes or strides apart. It is never 0.
    #[inline(always)]
    pub(crate) fn fingerprint(&self, seed: u64) -> u64 {
        // No product waits for another, which keeps this off a small call's critical path.
        let spread = |value: u64| value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mix = |hash: u64, &size: &i64| hash.rotate_left(13).wrapping_add(spread(size as u64));
        spread(self.sizes.iter().fold(seed ^ spread(self.types), mix)) | 1
    }
}

/// A [`Bound`] on its way to a worker. A scalar is its integer, and the bits of its real number.
#[cfg(unix)]
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct SentBound<B>(Vec<Option<Placed<B>>>, Vec<(i64, u64)>, Vec<i64>);

#[cfg(unix)]
impl<B: Copy> Bound<B> {
    /// `next` gives a new start for each operand that is present, in turn.
    pub(crate) fn with_starts<C>(&self, mut next: impl FnMut() -> C) -> SentBound<C> {
        let operands = self.operands.iter().map(|operand| {
            let Placed { data_type, role, extent, first, rank, .. } = (*operand)?;
            Some(Placed { start: next(), data_type, role, extent, first, rank })
        });
        let scalars = self.scalars.iter().map(|it| (it.integer, it.real.to_bits()));
        SentBound(operands.collect(), scalars.collect(), self.sizes.to_vec())
    }
}

#[cfg(unix)]
impl<B> From<SentBound<B>> for Bound<B> {
    fn from(SentBound(operands, scalars, sizes): SentBound<B>) -> Self {
        let number = |(integer, bits)| Number { integer, real: f64::from_bits(bits) };
        let mut bound = Self::empty();
        operands.into_iter().for_each(|operand| bound.push(operand));
        bound.scalars.extend(scalars.into_iter().map(number));
        bound.sizes.extend(sizes);
        bound
    }
}
