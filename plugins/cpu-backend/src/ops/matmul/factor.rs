//! All that the two ways of multiplying ask of a factor. It hides the stored type, so that each of them is
//! compiled only once for each type of lane.

use std::marker::PhantomData;

use super::isa::with_isa;
use super::lane::{Lane, Rows};
use super::lines::{Block, Grain, Lines, Stored, Strided};
use super::strip::Ahead;
use super::{pack, unpacked};

/// Each `unsafe` method needs the block to lie inside the factor, and each of the `Rows` to have the room
/// that the function which it names asks for.
pub(super) trait Factor<W>: Sync {
    fn grain(&self) -> Grain;
    /// The size of an element.
    fn size(&self) -> usize;
    /// The block's lines as rows, if they can be used where they lie.
    fn in_place(&self, block: &Block) -> Option<Rows<W>>;
    /// The block's memory, to be fetched before it is needed.
    fn ahead(&self, block: &Block) -> Ahead;
    /// See [`pack::rows`].
    unsafe fn pack_rows(&self, block: &Block, to: Rows<W>);
    /// See [`pack::panels`].
    unsafe fn pack_panels(&self, block: &Block, to: Rows<W>);
    /// See [`unpacked`]. The grain must not be [`Grain::Neither`].
    unsafe fn add_products(&self, block: &Block, a: Rows<W>, rows: usize, sums: Rows<W>);
}

/// A factor whose elements have the type `T`.
pub(super) struct Typed<T> {
    values: Strided,
    scales: Strided,
    k: usize,
    stored: PhantomData<T>,
}

impl<T: Stored> Typed<T> {
    /// Only a type that is scaled reads `scales`.
    pub(super) fn scaled(values: Strided, scales: Strided, k: usize) -> Self {
        Self { values, scales, k, stored: PhantomData }
    }

    pub(super) fn new(values: Strided, k: usize) -> Self {
        Self::scaled(values, values, k)
    }

    #[inline(always)]
    fn lines(&self, block: &Block) -> Lines<T> {
        Lines::new(&self.values, &self.scales, self.k, block)
    }
}

impl<T: Stored> Factor<T::Lane> for Typed<T> {
    fn grain(&self) -> Grain {
        match self.values.steps {
            [_, _, 1] => Grain::Along,
            [_, 1, _] if !T::IS_SCALED => Grain::Across,
            _ => Grain::Neither,
        }
    }

    fn size(&self) -> usize {
        size_of::<T>()
    }

    fn in_place(&self, block: &Block) -> Option<Rows<T::Lane>> {
        let lines = self.lines(block);
        let rows = Rows { first: lines.at(0, 0).cast_mut().cast(), step: lines.line_step };
        (T::IS_LANE && self.grain() == Grain::Along).then_some(rows)
    }

    fn ahead(&self, block: &Block) -> Ahead {
        let (lines, [_, line_step, inner_step]) = (self.lines(block), self.values.steps);
        let (runs, len, step) = match self.grain() {
            Grain::Along => (lines.count, lines.elements, line_step),
            Grain::Across => (lines.elements, lines.count, inner_step),
            Grain::Neither => (0, 1, 0),
        };
        Ahead::new(lines.at(0, 0).cast(), runs, len * size_of::<T>(), step * size_of::<T>())
    }

    unsafe fn pack_rows(&self, block: &Block, to: Rows<T::Lane>) {
        let grain = self.grain();
        // SAFETY: the caller's promise.
        unsafe { with_isa!(f32, |isa| pack::rows(isa, self.lines(block), grain, to)) }
    }

    unsafe fn pack_panels(&self, block: &Block, to: Rows<T::Lane>) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { !T::IS_SCALED } && self.grain() == Grain::Across {
                with_isa!(f32, |isa| pack::panels_across(isa, self.lines(block), to));
            } else {
                pack::panels(self, block, to);
            }
        }
    }

    unsafe fn add_products(
        &self,
        block: &Block,
        a: Rows<T::Lane>,
        rows: usize,
        sums: Rows<T::Lane>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { !T::IS_SCALED } && self.grain() == Grain::Across {
                with_isa!(T::Lane, |isa| unpacked::sweep(isa, a, rows, self.lines(block), sums));
            } else {
                with_isa!(T::Lane, |isa| unpacked::dots(isa, a, rows, self.lines(block), sums));
            }
        }
    }
}

/// A block's lines as rows: where they lie if that will do, and otherwise copied to `spare`.
///
/// # Safety
///
/// As for [`Factor::pack_rows`].
pub(super) unsafe fn rows_of<W: Lane>(
    factor: &dyn Factor<W>,
    block: &Block,
    spare: Rows<W>,
) -> Rows<W> {
    factor.in_place(block).unwrap_or_else(|| {
        // SAFETY: the caller's promise.
        unsafe { factor.pack_rows(block, spare) };
        spare
    })
}
