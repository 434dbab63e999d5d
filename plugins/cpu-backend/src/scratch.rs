//! Working memory for whichever thread runs a piece of an operation. A thread-local would stay
//! behind on the program's threads after each swap.

use std::sync::Mutex;

use bytemuck::Pod;

use crate::lock;

/// Enough for a tile of a product. Pages that are never touched cost nothing.
const BYTES: usize = 576 << 10;
const CACHE_LINE: usize = 64;

/// The blocks that are not in use.
#[derive(Default)]
pub(crate) struct Shelf(Mutex<Vec<Vec<u8>>>);

impl Shelf {
    pub(crate) fn take(&self) -> Scratch<'_> {
        let block = lock(&self.0).pop();
        Scratch { shelf: self, block: block.unwrap_or_else(|| vec![0; BYTES + CACHE_LINE]) }
    }
}

pub(crate) struct Scratch<'a> {
    shelf: &'a Shelf,
    block: Vec<u8>,
}

impl Scratch<'_> {
    /// Arbitrary values, from the start of a cache line.
    pub(crate) fn get<T: Pod>(&mut self) -> &mut [T] {
        let start = self.block.as_ptr().align_offset(CACHE_LINE);
        bytemuck::cast_slice_mut(&mut self.block[start..start + BYTES])
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        lock(&self.shelf.0).push(std::mem::take(&mut self.block));
    }
}
