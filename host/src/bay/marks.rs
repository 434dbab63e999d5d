//! Failures follow the data: which bytes hold the results of work that failed.
//!
//! A stream logs what each command reads and writes. When it learns how some commands ended, it
//! [replays](Marks::replay) their entries here. Bytes that a failed command wrote get a *mark*, and
//! so do bytes that were computed from marked bytes. Bytes that were replaced lose their mark.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use rangemap::RangeMap;

use crate::backend::{Access, Repeat};
use crate::error::{Error, Result};
use crate::sync::{AtomicBool, Mutex};

/// One line of a stream's log. It is small, because every call writes a few.
#[derive(Clone, Copy, Debug)]
pub(super) enum Entry {
    /// A run of bytes in an operand. `buffer` is the operand's place in the register.
    Run { starts_command: bool, access: Access, buffer: u32, offset: usize, bytes: usize },
    /// The operand before this entry is strided.
    Repeat(Repeat),
    /// The buffer at this place was dropped and has been allocated again. What its earlier work did
    /// is no concern of its new owner.
    Reused(u32),
}

/// A run, with the repeats that follow it in the log.
struct Operand<'a> {
    access: Access,
    buffer: u32,
    first: Range<usize>,
    repeats: &'a [Entry],
}

impl Operand<'_> {
    fn all_of(command: &[Entry]) -> impl Iterator<Item = Operand<'_>> {
        command.chunk_by(|_, next| matches!(next, Entry::Repeat(_))).filter_map(|entries| {
            let [Entry::Run { access, buffer, offset, bytes, .. }, ref repeats @ ..] = *entries
            else {
                return None;
            };
            (bytes > 0).then_some(Operand {
                access,
                buffer,
                first: offset..offset + bytes,
                repeats,
            })
        })
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = |axis: usize| {
            let Repeat { count, step } = match self.repeats.get(axis) {
                Some(Entry::Repeat(repeat)) => *repeat,
                _ => Repeat::ONCE,
            };
            (0..count).map(move |index| index * step)
        };
        let shifts = starts(1).flat_map(move |outer| starts(0).map(move |inner| outer + inner));
        shifts.map(|shift| self.first.start + shift..self.first.end + shift)
    }
}

fn first_mark_read(
    by_buffer: &HashMap<u32, RangeMap<usize, Error>>,
    command: &[Entry],
) -> Option<Error> {
    Operand::all_of(command).filter(|it| it.access != Access::Write).find_map(|operand| {
        let marks = by_buffer.get(&operand.buffer)?;
        operand.runs().find_map(|run| Some(marks.overlapping(run).next()?.1.clone()))
    })
}

const MARKED: &str = "this data comes from work that failed";

/// The marks on all buffers of one bay. They are the host's own, so they survive swaps.
#[derive(Default)]
pub(super) struct Marks {
    by_buffer: Mutex<HashMap<u32, RangeMap<usize, Error>>>,
    /// Lets streams skip the lock for as long as nothing has failed.
    any: AtomicBool,
}

impl Marks {
    #[inline]
    pub(super) fn are_none(&self) -> bool {
        !self.any.load(Acquire)
    }

    fn change(&self, change: impl FnOnce(&mut HashMap<u32, RangeMap<usize, Error>>)) {
        let mut by_buffer = self.by_buffer.lock();
        change(&mut by_buffer);
        self.any.store(!by_buffer.is_empty(), Release);
    }

    /// Applies the log of commands that have ended, all with `failure` or all without.
    ///
    /// Every command that one of them had to wait for must have been replayed already.
    pub(super) fn replay(&self, log: &[Entry], failure: Option<&Error>) {
        let is_same_command = |_: &Entry, next: &Entry| {
            !matches!(next, Entry::Run { starts_command: true, .. } | Entry::Reused(_))
        };
        self.change(|by_buffer| {
            for command in log.chunk_by(is_same_command) {
                if let [Entry::Reused(buffer)] = command {
                    by_buffer.remove(buffer);
                }
                let cause = failure.cloned().or_else(|| first_mark_read(by_buffer, command));
                for written in Operand::all_of(command).filter(|it| it.access.writes()) {
                    if let Some(cause) = &cause {
                        let marks = by_buffer.entry(written.buffer).or_default();
                        written.runs().for_each(|run| marks.insert(run, cause.clone()));
                    } else if let Some(marks) = by_buffer.get_mut(&written.buffer) {
                        written.runs().for_each(|run| marks.remove(run));
                        if marks.is_empty() {
                            by_buffer.remove(&written.buffer);
                        }
                    }
                }
            }
        });
    }

    /// Fails if any of these bytes is marked, with the failure that caused it.
    pub(super) fn check(&self, buffer: u32, bytes: Range<usize>) -> Result<()> {
        if self.are_none() || bytes.is_empty() {
            return Ok(());
        }
        let by_buffer = self.by_buffer.lock();
        match by_buffer.get(&buffer).and_then(|marks| marks.overlapping(bytes).next()) {
            Some((_, cause)) => Err(cause.clone().about(MARKED)),
            None => Ok(()),
        }
    }

    /// [`check`](Self::check), for all the bytes that one command reads.
    pub(super) fn check_reads(&self, command: &[Entry]) -> Result<()> {
        first_mark_read(&self.by_buffer.lock(), command)
            .map_or(Ok(()), |cause| Err(cause.about(MARKED)))
    }

    pub(super) fn add(&self, buffer: u32, bytes: Range<usize>, cause: Error) {
        self.change(|by_buffer| by_buffer.entry(buffer).or_default().insert(bytes, cause));
    }

    /// Takes every mark off a buffer.
    pub(super) fn clear(&self, buffer: u32) {
        if !self.are_none() {
            self.change(|by_buffer| drop(by_buffer.remove(&buffer)));
        }
    }
}
