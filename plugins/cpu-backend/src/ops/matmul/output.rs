//! The result of a product: scales finished sums, and stores them in their own type.

use std::mem::MaybeUninit;
use std::ops::Range;

use hotbay_plugin_api::DataType;

use super::isa::{Isa, prefetch, with_isa};
use super::lane::{Lane, Rows};
use super::lines::Strided;
use super::pack::transpose;
use crate::ops::number::{Arithmetic, Number};

/// A part of one result of the batch.
pub(super) struct Tile {
    pub(super) batch: usize,
    pub(super) rows: Range<usize>,
    pub(super) cols: Range<usize>,
}

/// As [`Factor`](super::factor::Factor), it hides the stored type.
pub(super) trait Output<W>: Sync {
    /// The tile with `alpha` and `beta`, if sums can be kept where it lies.
    fn in_place(&self, tile: &Tile) -> Option<(Rows<W>, W, W)>;

    /// # Safety
    ///
    /// The tile must lie inside the result, and no other thread may use it. `sums` must have its shape.
    unsafe fn finish(&self, tile: &Tile, sums: Rows<W>);
}

/// `c = alpha * sums + bias + beta * c`, where `c` has the type `O`.
#[derive(Clone, Copy)]
pub(super) struct Scaled<O: Number> {
    pub(super) c: Strided,
    pub(super) alpha: O::Wide,
    /// When it is 0, `c` is not read.
    pub(super) beta: O::Wide,
    /// One row, of the widened type.
    pub(super) bias: Option<Strided>,
}

impl<W: Lane, O: Number<Wide = W::Wide>> Output<W> for Scaled<O> {
    fn in_place(&self, tile: &Tile) -> Option<(Rows<W>, W, W)> {
        let Self { c, alpha, beta, bias } = self;
        let rows =
            Rows { first: c.at(tile.batch, tile.rows.start, tile.cols.start), step: c.steps[1] };
        let fits = O::TYPE == W::TYPE && c.steps[2] == 1 && bias.is_none();
        fits.then(|| (rows, W::narrow(*alpha), W::narrow(*beta)))
    }

    unsafe fn finish(&self, tile: &Tile, sums: Rows<W>) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.beta == Arithmetic::ZERO && self.bias.is_none() {
                // With these two as constants, the compiler takes their tests out of the loop.
                with_isa!(f32, |isa| {
                    Self { beta: Arithmetic::ZERO, bias: None, ..*self }.store(isa, tile, sums)
                })
            } else {
                with_isa!(f32, |isa| self.store(isa, tile, sums))
            }
        }
    }
}

impl<O: Number> Scaled<O> {
    /// # Safety
    ///
    /// As for [`Output::finish`].
    #[inline(always)]
    unsafe fn store<W: Lane<Wide = O::Wide>>(self, isa: impl Isa, tile: &Tile, sums: Rows<W>) {
        /// How many rows ahead to prefetch: the processor does not follow short rows that lie far apart.
        const AHEAD: usize = 8;
        let (Self { c, bias, .. }, col, len) = (self, tile.cols.start, tile.cols.len());
        let is_dense = c.steps[2] == 1 && bias.is_none_or(|bias| bias.steps[2] == 1);
        let eights = if is_dense { len / 8 } else { 0 };
        for (index, row) in tile.rows.clone().enumerate() {
            let to = c.at::<O>(tile.batch, row, col);
            // SAFETY: the caller's promise.
            unsafe {
                for at in (0..eights).map(|eight| 8 * eight) {
                    prefetch(c.at::<O>(tile.batch, row + AHEAD, col).wrapping_add(at));
                    let values = self.scale::<W, 8>(sums.at(index, at), col + at, to.add(at));
                    to.add(at).cast::<[O; 8]>().write(match O::TYPE {
                        DataType::F16 => bytemuck::cast(isa.narrow_f16(bytemuck::cast(values))),
                        DataType::Bf16 => bytemuck::cast(isa.narrow_bf16(bytemuck::cast(values))),
                        _ => values.map(O::narrow),
                    });
                }
                for at in 8 * eights..len {
                    let to = to.add(at * c.steps[2]);
                    *to = O::narrow(self.scale::<W, 1>(sums.at(index, at), col + at, to)[0]);
                }
            }
        }
    }

    /// The new values of `N` neighbours, of which the first is in the column `col` and lies at `old`.
    ///
    /// # Safety
    ///
    /// That many sums, biases and old values must lie side by side.
    #[inline(always)]
    unsafe fn scale<W: Lane<Wide = O::Wide>, const N: usize>(
        &self,
        sums: *const W,
        col: usize,
        old: *const O,
    ) -> [O::Wide; N] {
        let mut values = [O::Wide::ZERO; N];
        // SAFETY: the caller's promise.
        unsafe {
            for (at, value) in values.iter_mut().enumerate() {
                *value = self.alpha.times((*sums.add(at)).widen());
            }
            if let Some(bias) = self.bias.map(|bias| bias.at::<O::Wide>(0, 0, col)) {
                for (at, value) in values.iter_mut().enumerate() {
                    *value = value.plus(*bias.add(at));
                }
            }
            if self.beta != Arithmetic::ZERO {
                for (at, value) in values.iter_mut().enumerate() {
                    *value = value.plus(self.beta.times((*old.add(at)).widen()));
                }
            }
        }
        values
    }
}

/// Another result with its rows as columns.
pub(super) struct Flipped<'a, W>(pub(super) &'a dyn Output<W>);

impl<W: Lane> Output<W> for Flipped<'_, W> {
    fn in_place(&self, _: &Tile) -> Option<(Rows<W>, W, W)> {
        None
    }

    unsafe fn finish(&self, &Tile { batch, ref rows, ref cols }: &Tile, sums: Rows<W>) {
        const PART: usize = 256;
        let mut room = MaybeUninit::<[[W; PART]; 8]>::uninit();
        let turned = Rows { first: room.as_mut_ptr().cast(), step: PART };
        for col in cols.clone().step_by(8) {
            for row in rows.clone().step_by(PART) {
                let part = Tile {
                    batch,
                    rows: col..cols.end.min(col + 8),
                    cols: row..rows.end.min(row + PART),
                };
                // SAFETY: the caller's promise, and the part fits in the room.
                unsafe {
                    let from = sums.from(row - rows.start, col - cols.start);
                    transpose(from, part.cols.len(), part.rows.len(), turned);
                    self.0.finish(&part, turned);
                }
            }
        }
    }
}
