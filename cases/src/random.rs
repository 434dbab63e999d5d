//! Numbers that look random, and are the same on every run.

use std::ops::RangeInclusive;

pub(crate) struct Random(u64);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed << 32)
    }

    #[inline]
    pub(crate) fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(1);
        let mixed = self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ (mixed >> 29)
    }

    pub(crate) fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + (self.word() >> 16) as usize % (range.end() - range.start() + 1)
    }

    /// A size from 2 to `most`. Each doubling is as likely as any other.
    pub(crate) fn size(&mut self, most: usize) -> usize {
        let share = self.within(0..=1000) as f64 / 1000.0;
        (2.0 * (most.max(2) as f64 / 2.0).powf(share)) as usize
    }

    pub(crate) fn fill(&mut self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        for word in words {
            *word = self.word().to_le_bytes();
        }
        rest.copy_from_slice(&self.word().to_le_bytes()[..rest.len()]);
    }
}

/// `size` bytes in no simple order.
pub fn noise(size: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; size];
    Random::new(seed).fill(&mut bytes);
    bytes
}
