//! A softmax whose scores come a block at a time.

const LANES: usize = 16;

/// The state of one query.
#[derive(Clone, Copy)]
pub(crate) struct Running {
    /// The greatest score so far. Each weight is the exponential of its score less this.
    most: f32,
    total: f32,
}

/// `e` to the power `x`, for `x` up to 0, to within a few units in the last place. It has no branch and
/// no call, so that a loop over it is vectorized.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, which then stands in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    // The logarithm of 2 in two parts, of which the first has so few bits that its multiples are exact.
    const LOG: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let rest = x - whole * LOG[0] - whole * LOG[1];
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .into_iter()
        .fold(0.0, |sum, factorial: f32| sum * rest + 1.0 / factorial);
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power_of_two }
}

/// Combines elements in as many lanes as a vector has, which a plain loop over floats may not do.
#[inline(always)]
fn fold(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, chunks) = ([start; LANES], values.chunks_exact(LANES));
    let rest = chunks.remainder();
    for chunk in chunks {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = combine(*lane, value);
        }
    }
    lanes.iter().chain(rest).fold(start, |all, &value| combine(all, value))
}

impl Running {
    pub(crate) const NEW: Self = Self { most: f32::MIN, total: 0.0 };

    /// Turns more scores into weights, and scales the weighted `sums` of earlier blocks to match.
    #[inline(always)]
    pub(crate) fn weigh(&mut self, scores: &mut [f32], sums: &mut [f32]) {
        let most = fold(scores, self.most, |a, b| if b > a { b } else { a });
        for score in &mut *scores {
            *score = exp(*score - most);
        }
        let shrink = exp(self.most - most);
        for sum in sums {
            *sum *= shrink;
        }
        *self = Self { most, total: self.total * shrink + fold(scores, 0.0, |a, b| a + b) };
    }

    /// What the sums are multiplied by at the end.
    pub(crate) fn factor(self) -> f32 {
        if self.total == 0.0 { 0.0 } else { self.total.recip() }
    }
}
