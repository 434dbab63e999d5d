//! A bounded sample of the op shapes that a program uses: of the built-in ops on one device, or of one
//! named op.
//!
//! A call looks its shape's fingerprint up in a table, which threads only read once they have seen
//! all their shapes. A new shape is recorded, and so is every call that the stream's tally times.
//! That gives each shape an estimate of how often it is used.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay_cases::Case;
use parking_lot::Mutex;

use crate::backend::{Op, Types};

/// The most shapes that are kept. The least used one makes room for a new one.
const MOST_SHAPES: usize = 64;
/// The table has `1 << SLOT_BITS` fingerprints.
const SLOT_BITS: u32 = 10;
/// After this many records every count is halved, so that shapes that have gone out of use fade.
const HALF_LIFE: u64 = 4096;
/// An element-wise op on fewer elements than this is so quick that the look in the table would show.
/// Its shape is recorded only when its call is timed.
const SHORT: usize = 128;

pub(crate) struct Shapes<C> {
    fingerprints: [AtomicU64; 1 << SLOT_BITS],
    sample: Mutex<Sample<C>>,
}

struct Sample<C> {
    /// Each shape and its estimated number of calls, oldest first.
    shapes: Vec<(C, u64)>,
    records: u64,
}

impl<C> Default for Shapes<C> {
    fn default() -> Self {
        // With its room made here, no call allocates.
        let sample = Sample { shapes: Vec::with_capacity(MOST_SHAPES), records: 0 };
        Self { fingerprints: [const { AtomicU64::new(0) }; _], sample: Mutex::new(sample) }
    }
}

/// Never 0, which is an empty slot.
#[inline(always)]
pub(super) fn fingerprint<B>(op: &Op<B>) -> u64 {
    let mix = |hash: u64, value: usize| (hash ^ value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (kind, Types { input, output }) = op.signature();
    let signature = (kind as u64 + 1) << 12 | u64::from(input.code() << 6 | output.code());
    let hash = match op {
        Op::Binary { len, .. } | Op::Axpy { len, .. } => mix(signature << 32, *len),
        Op::Reduce { rows, cols, .. } => mix(mix(signature << 32, *rows), *cols),
        Op::Matmul(product) => {
            let flags = [product.a.is_transposed, product.b.is_transposed, product.alpha == 1.0];
            let flags = flags.into_iter().chain([product.beta == 0.0, product.beta == 1.0]);
            let flags = flags.fold(product.batch, |all, flag| all << 1 | usize::from(flag));
            let steps = [&product.a, &product.b, &product.c].map(|it| it.leading ^ it.stride << 20);
            let sizes = [product.m, product.k, product.n, flags];
            sizes.into_iter().chain(steps).fold(signature << 32, mix)
        }
    };
    hash & !0xffff | signature
}

impl<C: Clone> Shapes<C> {
    #[inline(always)]
    fn slot(&self, fingerprint: u64) -> &AtomicU64 {
        &self.fingerprints[(fingerprint >> (64 - SLOT_BITS)) as usize]
    }

    #[inline(always)]
    pub(super) fn has_seen(&self, fingerprint: u64) -> bool {
        self.slot(fingerprint).load(Relaxed) == fingerprint
    }

    /// Whether this call's shape is yet to be recorded.
    #[inline(always)]
    pub(super) fn is_new<B>(&self, op: &Op<B>) -> bool {
        let is_short = matches!(*op, Op::Binary { len, .. } | Op::Axpy { len, .. } if len < SHORT);
        !is_short && !self.has_seen(fingerprint(op))
    }

    /// Counts `calls` calls of a shape. It waits for no other thread: if one is recording, this
    /// shape is recorded at its next call.
    pub(super) fn record(
        &self,
        fingerprint: u64,
        calls: u64,
        mut is_it: impl FnMut(&mut C) -> bool,
        make: impl FnOnce() -> C,
    ) {
        let Some(mut sample) = self.sample.try_lock() else { return };
        let Sample { shapes, records } = &mut *sample;
        if !self.has_seen(fingerprint) {
            self.slot(fingerprint).store(fingerprint, Relaxed);
        }
        match shapes.iter_mut().find_map(|(known, count)| is_it(known).then_some(count)) {
            Some(count) => *count += calls,
            None => {
                if shapes.len() == MOST_SHAPES {
                    shapes.remove((0..MOST_SHAPES).min_by_key(|&it| shapes[it].1).unwrap_or(0));
                }
                shapes.push((make(), calls));
            }
        }
        *records += 1;
        if records.is_multiple_of(HALF_LIFE) {
            shapes.iter_mut().for_each(|(_, count)| *count = count.div_ceil(2));
        }
    }

    /// The shapes with their estimated numbers of calls, those that make the most work first.
    pub(super) fn by_work(&self, cost: impl Fn(&C) -> usize) -> Vec<(C, u64)> {
        let mut shapes = self.sample.lock().shapes.clone();
        // A call has a cost of its own, about that of this many elements.
        let work = |(case, calls): &(C, u64)| {
            calls.saturating_mul((cost(case) as u64).saturating_add(100))
        };
        shapes.sort_by_key(|shape| std::cmp::Reverse(work(shape)));
        shapes
    }
}

impl Shapes<Case> {
    /// The shapes with their estimated numbers of calls, those that make the most work first.
    pub(crate) fn in_use(&self) -> Vec<(Case, u64)> {
        self.by_work(Case::cost)
    }
}
