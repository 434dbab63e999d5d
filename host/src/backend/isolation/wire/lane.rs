//! A *lane* is the memory that the host and a worker share for one stream: a ring of entries that
//! the host writes, and the words in which the worker says how far their work has come.
//!
//! Entries are numbered from 1. Each is a header, which has its number and length, and then its
//! words. The word after the last entry is 0, so the worker only watches the next header.
//!
//! Everything in a lane is an atomic, so nothing that the other process writes is unsound to read.
//! The host believes none of it unchecked.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustix::thread::futex;

use crate::backend::isolation::pages::{Mapping, memory_file};
use crate::error::{Error, SentError};

pub(crate) const RING_WORDS: u64 = 8192;
const NOTE_WORDS: usize = 2048;
/// A header has the entry's length in this many bits, and its number above them.
const LENGTH_BITS: u32 = 16;

/// The two values of [`Shared::attendance`]. Stray writes are unlikely to give either.
pub(crate) const ATTENDED: u32 = 0x7E11_A5C3;
pub(crate) const UNATTENDED: u32 = 0x51EE_93D6;

/// [`Progress::failed_from`] while no work has failed. It lies beyond every entry, and stray writes
/// are unlikely to give it.
pub(crate) const NEVER: u64 = 0x7FFF_C0DE_5AFE_0B11;

/// Keeps its contents off the cache lines of their neighbours, which the other side writes.
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub(crate) T);

#[repr(C)]
pub(crate) struct Shared {
    /// Whether a thread of the worker watches the ring. Whoever changes it to [`ATTENDED`] sees to
    /// that: the host by a message, and a worker's thread by staying.
    pub(crate) attendance: Apart<AtomicU32>,
    /// The number of the host's threads that sleep on `signal`.
    sleepers: Apart<AtomicU32>,
    /// The lowest entry whose end any of them waits for, or 0 if one waits for something else. It
    /// only saves needless wake-ups, so a wrong value costs no more than one sleep.
    wanted: Apart<AtomicU64>,
    /// The position up to which the worker has read the ring, in words since the start.
    pub(crate) taken: Apart<AtomicU64>,
    pub(crate) progress: Apart<Progress>,
    ring: [AtomicU64; RING_WORDS as usize],
    /// Why the work from [`Progress::failed_from`] on has failed.
    pub(crate) failure: Note,
    /// Why the backend did not take the entry [`Progress::refused`].
    pub(crate) refusal: Note,
}

/// Entries' numbers, which the worker writes.
#[repr(C)]
pub(crate) struct Progress {
    /// The work of every entry up to this one has ended. If it is the last, the backend has said that
    /// the stream is idle, and the worker has left the stream alone since.
    pub(crate) done: AtomicU64,
    /// All work from this entry on counts as failed, until the host forgives it. It is written
    /// before `done` passes it.
    pub(crate) failed_from: AtomicU64,
    /// The last awaited entry that the backend has been given, and the last that it did not take.
    pub(crate) answered: AtomicU64,
    pub(crate) refused: AtomicU64,
    /// Changes whenever sleepers should look again.
    signal: AtomicU32,
}

/// An error, as JSON.
#[repr(C)]
pub(crate) struct Note {
    len: AtomicU64,
    words: [AtomicU64; NOTE_WORDS],
}

impl Note {
    /// A text that is too long loses its end.
    pub(crate) fn write(&self, error: &Error) {
        // One byte of text takes at most six in JSON.
        let cut = |text: &str, most| text[..text.floor_char_boundary(most)].to_owned();
        let (message, help) = (cut(error.message(), NOTE_WORDS), cut(error.help(), NOTE_WORDS / 4));
        let error = Error::new(error.code().clone(), message, help).of_kind(error.kind());
        let json = serde_json::to_vec(&SentError::from(error)).expect("an error is plain data");
        for (word, bytes) in self.words.iter().zip(json.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
        self.len.store(json.len() as u64, Relaxed);
    }

    /// `None` means that it holds garbage.
    pub(crate) fn read(&self) -> Option<SentError> {
        let len = usize::try_from(self.len.load(Relaxed)).ok()?;
        let words = self.words.get(..len.div_ceil(8))?;
        let json: Vec<u8> =
            words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect();
        serde_json::from_slice(&json[..len]).ok()
    }
}

pub(crate) struct Lane(Mapping);

impl std::ops::Deref for Lane {
    type Target = Shared;

    #[inline]
    fn deref(&self) -> &Shared {
        // SAFETY: the mapping starts a page, has this size, and lives as long as `self`. Any bytes
        // are valid atomics.
        unsafe { &*self.0.at(0, size_of::<Shared>()).cast() }
    }
}

impl Lane {
    /// An empty lane, and the descriptor by which a worker opens it.
    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        let file = memory_file("hotbay-lane", size_of::<Shared>())?;
        let lane = Self::open(&file)?;
        lane.attendance.0.store(UNATTENDED, Relaxed);
        lane.progress.0.failed_from.store(NEVER, Relaxed);
        Ok((lane, file))
    }

    pub(crate) fn open(file: impl AsFd) -> io::Result<Self> {
        Mapping::of(file, size_of::<Shared>()).map(Self)
    }
}

impl Shared {
    #[inline(always)]
    fn slot(&self, position: u64) -> &AtomicU64 {
        &self.ring[(position % RING_WORDS) as usize]
    }

    /// Writes entry `number` at `position`, where the ring must have room for its words and two
    /// more. Returns the position of the next.
    #[inline(always)]
    pub(crate) fn write(&self, position: u64, number: u64, words: &[u64]) -> u64 {
        let next = position + 1 + words.len() as u64;
        self.slot(next).store(0, Relaxed);
        for (position, &word) in (position + 1..).zip(words) {
            self.slot(position).store(word, Relaxed);
        }
        // It is ordered before the host's look at `attendance`.
        self.slot(position).store(number << LENGTH_BITS | words.len() as u64, SeqCst);
        next
    }

    #[inline(always)]
    pub(crate) fn has_entry(&self, position: u64) -> bool {
        self.slot(position).load(SeqCst) != 0
    }

    /// Copies entry `number` out from `position`, and returns the position of the next. `None` means
    /// that the ring holds garbage.
    #[inline(always)]
    pub(crate) fn read(&self, position: u64, number: u64, words: &mut Vec<u64>) -> Option<u64> {
        let len = self.slot(position).load(Acquire) ^ number << LENGTH_BITS;
        let next = (len < RING_WORDS).then(|| position + 1 + len)?;
        words.clear();
        words.extend((position + 1..next).map(|position| self.slot(position).load(Relaxed)));
        self.taken.0.store(next, Release);
        Some(next)
    }

    /// Wakes the host's threads that wait for what the worker has just stored with `SeqCst`.
    #[inline]
    pub(crate) fn wake(&self) {
        if self.sleepers.0.load(SeqCst) != 0 {
            // Each of them says again what it waits for.
            self.wanted.0.store(NEVER, SeqCst);
            self.progress.0.signal.fetch_add(1, SeqCst);
            let _ = futex::wake(&self.progress.0.signal, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// [`wake`](Self::wake)s them, unless all wait for the end of entries beyond `done`.
    pub(crate) fn wake_unless_waiting_for_more(&self, done: u64) {
        if self.wanted.0.load(SeqCst) <= done {
            self.wake();
        }
    }

    /// Sleeps until the worker's next [`wake`](Self::wake) or for `timeout`, unless `is_ready`.
    /// `wanted` is the entry whose end would make it ready, or 0.
    pub(crate) fn sleep(&self, timeout: Duration, wanted: u64, is_ready: impl FnOnce() -> bool) {
        let signal = &self.progress.0.signal;
        self.sleepers.0.fetch_add(1, SeqCst);
        let before = signal.load(SeqCst);
        self.wanted.0.fetch_min(wanted, SeqCst);
        if !is_ready() {
            let _ = futex::wait(
                signal,
                futex::Flags::empty(),
                before,
                timeout.try_into().ok().as_ref(),
            );
        }
        self.sleepers.0.fetch_sub(1, SeqCst);
    }
}

/// Looks at `is_ready` for up to `patience`: at first without a break, and then giving way to other
/// threads between looks. The other side usually answers sooner than a sleeping thread could wake.
#[inline]
pub(crate) fn linger(patience: Duration, is_ready: impl Fn() -> bool) -> bool {
    const SPINS: usize = 128;
    for _ in 0..SPINS {
        if is_ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    let since = Instant::now();
    while since.elapsed() < patience {
        std::thread::yield_now();
        if is_ready() {
            return true;
        }
    }
    false
}
