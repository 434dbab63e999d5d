//! The memory that the host owns on its workers' behalf: large *blocks*, divided into ranges.
//!
//! A range keeps its block alive. In a swap both generations hold the same range, so memory is free
//! exactly when no generation has it any more.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};

use super::extents::Extents;
use super::pages::{HUGE_PAGE, Mapping, memory_file, page_size};

/// Every range's start and length is a multiple of this, which suits every type and every device.
const GRANULE: usize = 256;
const SMALLEST_BLOCK: usize = 64 << 20;
/// A device's block takes all of its memory at once, so none is made larger than this in advance.
const LARGEST_GROWTH_ON_DEVICE: usize = 1 << 30;

pub(crate) struct Block {
    /// No other block in the process has this number.
    pub(super) number: u64,
    pub(super) file: OwnedFd,
    pub(super) size: usize,
    home: Home,
    free: Mutex<Extents>,
}

enum Home {
    Host(Mapping),
    /// A file of the program's, which is only read. No range is taken from it or given back to it.
    File(Mapping),
    /// The device with this stable id. The host never maps such a block.
    Device(String),
}

impl Block {
    pub(super) fn in_host(size: usize) -> io::Result<Self> {
        let file = memory_file("hotbay-buffers", size)?;
        let mapping = Mapping::of(&file, size)?;
        Ok(Self::new(file, size, Home::Host(mapping)))
    }

    pub(super) fn on_device(stable_id: &str, file: OwnedFd, size: usize) -> Self {
        Self::new(file, size, Home::Device(stable_id.to_owned()))
    }

    pub(super) fn of_file(file: OwnedFd, size: usize) -> io::Result<Self> {
        let mapping = Mapping::read_only(&file, size)?;
        Ok(Self { free: Mutex::default(), ..Self::new(file, size, Home::File(mapping)) })
    }

    pub(super) fn is_file(&self) -> bool {
        matches!(self.home, Home::File(_))
    }

    /// These bytes of a block that [`is_file`](Self::is_file).
    pub(super) fn part_of_file(self: &Arc<Self>, bytes: Range<usize>) -> BlockRange {
        assert!(self.is_file() && bytes.end <= self.size, "the bytes are not in the file");
        BlockRange { block: self.clone(), bytes }
    }

    fn new(file: OwnedFd, size: usize, home: Home) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let mut free = Extents::default();
        free.give(0..size);
        Self { number: NEXT.fetch_add(1, Relaxed), file, size, home, free: Mutex::new(free) }
    }

    /// The stable id of its device, unless it is the host's memory.
    pub(super) fn device(&self) -> Option<&str> {
        if let Home::Device(stable_id) = &self.home { Some(stable_id) } else { None }
    }

    fn take(self: &Arc<Self>, Need { len, align }: Need) -> Option<BlockRange> {
        let bytes = self.free.lock().take(len, align)?;
        Some(BlockRange { block: self.clone(), bytes })
    }

    /// Gives the whole pages among `bytes` back to the system. They then read as zeros.
    fn punch(&self, bytes: Range<usize>) -> Range<usize> {
        let page = page_size();
        let pages = bytes.start.next_multiple_of(page)..bytes.end / page * page;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let is_done = !pages.is_empty()
            && fallocate(&self.file, flags, pages.start as u64, pages.len() as u64).is_ok();
        if is_done { pages } else { bytes.end..bytes.end }
    }

    /// The runs of pages that have been touched, in a block of the host's memory.
    pub(super) fn pages_in_use(&self) -> Vec<Range<usize>> {
        let after = |offset: usize| {
            let start = seek(&self.file, SeekFrom::Data(offset as u64)).ok()?;
            Some(start as usize..seek(&self.file, SeekFrom::Hole(start)).ok()? as usize)
        };
        std::iter::successors(after(0), |last| after(last.end)).collect()
    }
}

/// What a buffer needs of a block.
#[derive(Clone, Copy)]
pub(super) struct Need {
    len: usize,
    align: usize,
}

impl Need {
    pub(super) fn of(size: usize, has_own_pages: bool) -> Self {
        let align = if has_own_pages { page_size() } else { GRANULE };
        let start = if has_own_pages && size >= HUGE_PAGE { HUGE_PAGE } else { align };
        Self { len: size.next_multiple_of(align), align: start }
    }
}

/// The memory of one buffer.
pub(super) struct BlockRange {
    pub(super) block: Arc<Block>,
    bytes: Range<usize>,
}

impl BlockRange {
    pub(super) fn offset(&self) -> usize {
        self.bytes.start
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// The offsets of the huge pages that would lie wholly inside it.
    pub(super) fn huge_pages(&self) -> impl Iterator<Item = usize> + use<> {
        let Range { start, end } = self.bytes;
        (start.div_ceil(HUGE_PAGE)..end / HUGE_PAGE).map(move |page| page * HUGE_PAGE - start)
    }

    pub(super) fn has_own_pages(&self) -> bool {
        (self.bytes.start | self.bytes.end).is_multiple_of(page_size())
    }

    /// The address of `len` of its bytes from `offset` on, if it is in the host's memory.
    pub(super) fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        let (Home::Host(mapping) | Home::File(mapping)) = &self.block.home else { return None };
        assert!(offset + len <= self.bytes.len(), "a transfer leaves its buffer");
        Some(mapping.at(self.bytes.start + offset, len))
    }

    /// Fills it with zeros, and returns whether it could. It can if it is in the host's memory.
    /// Where it `is_fresh`, its pages are left untouched, so that they take no memory yet.
    ///
    /// # Safety
    ///
    /// Nothing else in this process may be using its bytes.
    pub(super) unsafe fn zero(&self, is_fresh: bool) -> bool {
        let (Home::Host(mapping), Range { start, end }) = (&self.block.home, self.bytes.clone())
        else {
            return false;
        };
        let hole = if is_fresh { self.block.punch(start..end) } else { end..end };
        for part in [start..hole.start, hole.end..end] {
            // SAFETY: the part lies in this range, which the caller has to itself.
            unsafe { mapping.at(part.start, part.len()).write_bytes(0, part.len()) };
        }
        true
    }
}

impl Drop for BlockRange {
    fn drop(&mut self) {
        let (block, Range { start, end }) = (&self.block, self.bytes.clone());
        if block.is_file() {
            return;
        }
        if block.device().is_some() {
            block.free.lock().give(start..end);
            return;
        }
        // Most of the time goes here, so it is done before the lock is taken.
        block.punch(start..end);
        let (page, mut free) = (page_size(), block.free.lock());
        let run = free.give(start..end);
        // A page that it shared with its neighbours may have become free too.
        for edge in [start, end].into_iter().filter(|edge| !edge.is_multiple_of(page)) {
            let first = edge / page * page;
            block.punch(first.max(run.start)..(first + page).min(run.end));
        }
    }
}

/// The blocks in which one generation makes its buffers, oldest first.
///
/// In its methods `device` is a stable id, or `None` for the host's memory.
#[derive(Default)]
pub(super) struct Heap(Mutex<Vec<Weak<Block>>>);

impl Heap {
    pub(super) fn blocks(&self, device: Option<&str>) -> Vec<Arc<Block>> {
        let mut all = self.0.lock();
        all.retain(|block| block.strong_count() > 0);
        let mut alive: Vec<_> = all.iter().filter_map(Weak::upgrade).collect();
        drop(all);
        alive.retain(|block| block.device() == device);
        alive
    }

    /// The oldest block that has room is used, so that newer ones can become empty.
    pub(super) fn take(&self, device: Option<&str>, need: Need) -> Option<BlockRange> {
        self.blocks(device).iter().find_map(|block| block.take(need))
    }

    /// Takes the range from a block that `create` makes, whose size is a multiple of `granularity`.
    ///
    /// Each block costs a file descriptor, so each is as large as all earlier ones together. If that
    /// much cannot be had, the block is only as large as it must be.
    pub(super) fn grow<E>(
        &self,
        (device, granularity): (Option<&str>, Option<usize>),
        need: Need,
        create: impl Fn(usize) -> Result<Block, E>,
    ) -> Result<BlockRange, E> {
        let so_far: usize = self.blocks(device).iter().map(|block| block.size).sum();
        let most = if device.is_some() { LARGEST_GROWTH_ON_DEVICE } else { usize::MAX };
        let [ample, least] = [so_far.clamp(SMALLEST_BLOCK, most).max(need.len), need.len]
            .map(|size| size.next_multiple_of(granularity.unwrap_or(HUGE_PAGE)));
        let block =
            create(ample).or_else(|error| if least < ample { create(least) } else { Err(error) });
        let block = Arc::new(block?);
        let range = block.take(need).expect("the block was made large enough");
        self.add(&block);
        Ok(range)
    }

    /// Uses a block from now on, if it does not already. A file has no room for buffers.
    pub(super) fn add(&self, block: &Arc<Block>) {
        let mut all = self.0.lock();
        if !block.is_file() && all.iter().all(|known| known.as_ptr() != Arc::as_ptr(block)) {
            all.push(Arc::downgrade(block));
        }
    }

    /// The bytes in a device's blocks that no buffer has.
    pub(super) fn free_bytes_on(&self, stable_id: &str) -> usize {
        self.blocks(Some(stable_id)).iter().map(|block| block.free.lock().free_bytes()).sum()
    }
}
