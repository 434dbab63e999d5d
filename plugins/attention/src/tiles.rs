//! The two products, for a few queries at a time, so that each load of a key or a value serves them all.

use std::ops::Range;

use pulp::Simd;

use crate::KEYS;
use crate::rows::{Rows, Stored};

/// The number of queries that are taken together.
pub(crate) const TILE: usize = 4;

#[inline(always)]
fn vectors<S: Simd>(row: &[f32]) -> &[S::f32s] {
    S::as_simd_f32s(row).0
}

/// Sets `scores[query * KEYS + key]` to the product of each query and each of the first `count` keys.
///
/// It fetches the keys that it will need next, and the `values` of these keys, if those are given. A cache's
/// rows often lie too far apart for the processor to follow.
#[inline(always)]
pub(crate) fn score<S: Simd, T: Stored>(
    simd: S,
    queries: &[f32],
    (keys, values): (&Rows<T>, Option<&Rows<T>>),
    count: usize,
    scores: &mut [f32],
) {
    let (queries, zero) = (vectors::<S>(queries), simd.splat_f32s(0.0));
    let width = queries.len() / TILE;
    let queries: [_; TILE] = std::array::from_fn(|row| &queries[row * width..][..width]);
    // Two keys at once give the processor enough sums that do not wait for each other.
    for first in (0..count).step_by(2) {
        let pair = [first, (first + 1).min(count - 1)];
        if let Some(values) = values {
            for key in pair {
                keys.prefetch(key + 8);
                values.prefetch(key);
            }
        }
        let rows =
            [&vectors::<S>(keys.row(pair[0]))[..width], &vectors::<S>(keys.row(pair[1]))[..width]];
        let mut sums = [[zero; 2]; TILE];
        for column in 0..width {
            for (sums, query) in sums.iter_mut().zip(queries) {
                for (sum, key) in sums.iter_mut().zip(rows) {
                    *sum = simd.mul_add_e_f32s(query[column], key[column], *sum);
                }
            }
        }
        for (query, sums) in sums.into_iter().enumerate() {
            for (key, sum) in pair.into_iter().zip(sums) {
                scores[query * KEYS + key] = simd.reduce_sum_f32s(sum);
            }
        }
    }
}

/// Adds these values to the `sums` of every query, each times its weight.
#[inline(always)]
pub(crate) fn add_values<S: Simd, T: Stored>(
    simd: S,
    weights: &[f32],
    values: &Rows<T>,
    keys: Range<usize>,
    sums: &mut [f32],
) {
    let sums = S::as_mut_simd_f32s(sums).0;
    let width = sums.len() / TILE;
    for column in (0..width).step_by(2) {
        let mut held: [[_; 2]; TILE] =
            std::array::from_fn(|row| [sums[row * width + column], sums[row * width + column + 1]]);
        for key in keys.clone() {
            let value = &vectors::<S>(values.row(key))[column..column + 2];
            for (query, held) in held.iter_mut().enumerate() {
                let weight = simd.splat_f32s(weights[query * KEYS + key]);
                for (sum, &value) in held.iter_mut().zip(value) {
                    *sum = simd.mul_add_e_f32s(weight, value, *sum);
                }
            }
        }
        for (row, held) in held.iter().enumerate() {
            sums[row * width + column..][..2].copy_from_slice(held);
        }
    }
}

/// [`add_values`], for one query.
#[inline(always)]
pub(crate) fn add_values_to_one<T: Stored>(
    weights: &[f32],
    values: &Rows<T>,
    keys: Range<usize>,
    sums: &mut [f32],
) {
    for key in keys {
        for (sum, value) in sums.iter_mut().zip(values.row(key)) {
            *sum += weights[key] * value;
        }
    }
}
