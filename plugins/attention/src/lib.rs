//! `hotbay.attention/1`: grouped-query attention over a strided cache of keys and values.
//!
//! The queries that share a head of keys are taken a block at a time, and each block is one piece of work.
//! A piece walks the keys in blocks too, and keeps a running softmax. So it reads each key and value once,
//! and needs no room for a whole row of scores.

mod rows;
mod softmax;
mod tiles;

use hotbay_plugin_api::{Call, Result, Tensor, bf16, export_op, f16};
use pulp::{Simd, WithSimd};

use rows::{Rows, Stored, padded};
use softmax::Running;
use tiles::TILE;

/// The most queries in one piece, and the most keys in one block.
const QUERIES: usize = 48;
const KEYS: usize = 128;
/// Less work than this many multiplications is not worth a second thread.
const SHARED_FROM: usize = 1 << 16;

#[derive(serde::Deserialize)]
struct Attributes {
    causal: bool,
    scale: Option<f32>,
}

export_op!(include_str!("../manifest.json"), Attributes, attention);

fn attention(attributes: &Attributes, call: &Call) -> Result<()> {
    match call.operand(1) {
        Some(keys) if keys.is::<bf16>() => attend::<bf16>(attributes, call),
        Some(keys) if keys.is::<f16>() => attend::<f16>(attributes, call),
        _ => attend::<f32>(attributes, call),
    }
}

/// The output's first element and its strides. Each piece writes other rows of it.
struct Output(*mut f32, [usize; 3]);

// SAFETY: it is only an address, and the one place that writes through it says why that is sound.
unsafe impl Sync for Output {}

struct Problem<'a, T> {
    q: Tensor<'a, f32>,
    k: Tensor<'a, T>,
    v: Tensor<'a, T>,
    out: Output,
    scale: f32,
    is_causal: bool,
}

fn attend<T: Stored>(&Attributes { causal, scale }: &Attributes, call: &Call) -> Result<()> {
    let (q, k, v, mut out) = (call.input(0)?, call.input::<T>(1)?, call.input(2)?, call.output(3)?);
    let ([h, m, d], [g, n, _]) = (q.shape(), k.shape());
    let out = Output(out.as_mut_ptr(), out.as_tensor().strides());
    let problem = &Problem {
        q,
        k,
        v,
        out,
        scale: scale.unwrap_or((d as f32).sqrt().recip()),
        is_causal: causal,
    };
    let blocks = (h / g * m).div_ceil(QUERIES);
    // The last queries see the most keys, so they are begun first.
    let piece = |index: usize| {
        pulp::Arch::new().dispatch(Piece {
            problem,
            head: index % g,
            first: (blocks - 1 - index / g) * QUERIES,
        });
        Ok(())
    };
    match (h * m * d).saturating_mul(n) {
        ..SHARED_FROM => (0..g * blocks).try_for_each(piece),
        _ => call.parallel(g * blocks, piece),
    }
}

/// A block of the queries that share one head of keys. They are numbered by position and then by head,
/// so that those in a block see nearly the same keys.
struct Piece<'a, T> {
    problem: &'a Problem<'a, T>,
    head: usize,
    first: usize,
}

impl<T: Stored> WithSimd for Piece<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Problem { q, k, v, out, scale, is_causal } = self.problem;
        let ([h, m, d], [g, n, _]) = (q.shape(), k.shape());
        let (group, width) = (h / g, padded(d));
        let count = QUERIES.min(group * m - self.first);
        let place = |row: usize| {
            [self.head * group + (self.first + row) % group, (self.first + row) / group]
        };
        let keys_seen =
            |row: usize| if *is_causal { (n + place(row)[1] + 1).saturating_sub(m) } else { n };

        let rows = count.next_multiple_of(TILE);
        let mut room = vec![0.0; 2 * rows * width + TILE * KEYS];
        let (queries, rest) = room.split_at_mut(rows * width);
        let (sums, scores) = rest.split_at_mut(rows * width);
        for (row, query) in queries.chunks_exact_mut(width).take(count).enumerate() {
            let [head, position] = place(row);
            rows::widen(q.at(head).at(position), query);
            for element in query {
                *element *= scale;
            }
        }

        let (mut running, mut key_room, mut value_room) =
            ([Running::NEW; QUERIES], Vec::new(), Vec::new());
        for start in (0..keys_seen(count - 1)).step_by(KEYS) {
            let block = start..keys_seen(count - 1).min(start + KEYS);
            let keys = Rows::of(k.at(self.head), block.clone(), &mut key_room);
            let values = Rows::of(v.at(self.head), block.clone(), &mut value_room);
            for first in (0..count).step_by(TILE) {
                let seen = |row: usize| {
                    keys_seen((first + row).min(count - 1)).clamp(start, block.end) - start
                };
                let tile = first * width..(first + TILE) * width;
                let rows = (&keys, (first == 0).then_some(&values));
                tiles::score(simd, &queries[tile.clone()], rows, seen(TILE - 1), scores);
                for (row, (scores, sums)) in scores
                    .chunks_exact_mut(KEYS)
                    .zip(sums[tile.clone()].chunks_exact_mut(width))
                    .enumerate()
                {
                    running[first + row].weigh(&mut scores[..seen(row)], sums);
                }
                // A query must not touch a value that it does not see, even with a weight of 0: it may be NaN.
                tiles::add_values(simd, scores, &values, 0..seen(0), &mut sums[tile.clone()]);
                for (row, sums) in sums[tile].chunks_exact_mut(width).enumerate() {
                    tiles::add_values_to_one(
                        &scores[row * KEYS..],
                        &values,
                        seen(0)..seen(row),
                        sums,
                    );
                }
            }
        }

        for (row, sums) in sums.chunks_exact(width).take(count).enumerate() {
            let ([head, position], factor, Output(first, strides)) =
                (place(row), running[row].factor(), out);
            for (column, sum) in sums[..d].iter().enumerate() {
                // SAFETY: the place is within the output's shape, and no other piece has this query.
                unsafe {
                    *first.add(head * strides[0] + position * strides[1] + column * strides[2]) =
                        sum * factor
                };
            }
        }
    }
}
