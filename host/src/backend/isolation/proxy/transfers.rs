//! Moves bytes between the program and a buffer, and keeps track of the bytes that were lost.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Proxy, Role, State, Using};
use crate::backend::command::{Access, Command, Repeat, Touch};
use crate::backend::handles::{BufferHandle, Place, StreamHandle};
use crate::backend::isolation::ledger::Home;
use crate::backend::isolation::life::Life;
use crate::backend::isolation::wire::message::{LONGEST_REPORT, Request, Way};
use crate::error::{Code, Error, Result};

/// The bytes of an operand, run by run.
fn runs<B>(touch: &Touch<B>, offset: usize) -> impl Iterator<Item = Range<usize>> + use<B> {
    let (bytes, [rows, matrices]) = (touch.bytes, touch.repeats);
    let starts = |Repeat { count, step }| (0..count).map(move |index| index * step);
    let starts =
        starts(matrices).flat_map(move |outer| starts(rows).map(move |inner| outer + inner));
    starts.map(move |start| offset + start..offset + start + bytes).filter(|run| !run.is_empty())
}

impl State {
    fn check_not_lost(&self, touch: &Touch<Place>) -> Result<()> {
        let Place { buffer, offset } = touch.start;
        match self.ledger.lost.get(&buffer.0) {
            Some((lost, error)) if runs(touch, offset).any(|run| lost.overlaps(&run)) => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    fn note_written(&mut self, touch: &Touch<Place>) {
        let Place { buffer, offset } = touch.start;
        if let Some((lost, _)) = self.ledger.lost.get_mut(&buffer.0) {
            for run in runs(touch, offset) {
                lost.remove(run);
            }
            if lost.is_empty() {
                self.ledger.lost.remove(&buffer.0);
            }
        }
    }
}

fn placed<B: Into<Place>>(Touch { start, access, bytes, repeats }: Touch<B>) -> Touch<Place> {
    Touch { start: start.into(), access, bytes, repeats }
}

impl Using<'_> {
    pub(super) fn download(&self, from: Place, to: &mut [u8]) -> Result<()> {
        for (index, piece) in to.chunks_mut(LONGEST_REPORT).enumerate() {
            let from = Place { offset: from.offset + index * LONGEST_REPORT, ..from };
            let (_, with) =
                self.call_for_attachment(Request::Download(from, piece.len()), self.work)?;
            if with.bytes.len() != piece.len() {
                return Err(self.garbage("a download of the wrong length"));
            }
            piece.copy_from_slice(&with.bytes);
        }
        Ok(())
    }
}

impl Proxy {
    /// The address of these bytes, if the host may move them itself. A backend that has only adopted
    /// the memory was never told that the host would, so it is asked for as long as it can be.
    fn direct(&self, Place { buffer, offset }: Place, len: usize) -> Option<*mut u8> {
        let state = self.state.lock();
        let Home::Block { range, way, .. } = &state.ledger.get(buffer.0).home else { return None };
        let is_allowed = matches!(way, Way::Import { .. }) || state.role == Role::Paused;
        range.at(offset, len).filter(|_| is_allowed)
    }

    pub(crate) fn upload(&self, _: StreamHandle, from: &[u8], to: Place) -> Result<()> {
        if let Some(address) = self.direct(to, from.len()) {
            // SAFETY: the caller's handle keeps the range alive, and no work or view is using it.
            unsafe { address.copy_from(from.as_ptr(), from.len()) };
            return Ok(());
        }
        self.ask(|worker| {
            worker.upload(from, to)?;
            worker.record()?.note_written(&Touch::dense(to, Access::Write, from.len()));
            Ok(())
        })
    }

    pub(crate) fn download(&self, _: StreamHandle, from: Place, to: &mut [u8]) -> Result<()> {
        let touch = Touch::dense(from, Access::Read, to.len());
        self.fetch(from, to, |state| state.check_not_lost(&touch))
    }

    /// [`download`](Self::download), for a swap: lost bytes are arbitrary, and it works in a pause.
    pub(crate) fn salvage(&self, from: Place, to: &mut [u8]) -> Result<()> {
        let mut state = self.state.lock();
        // What a worker has taken with it is known once the minder has seen its death.
        let is_unseen = |it: &mut State| it.life.as_ref().is_some_and(|life| life.is_dead());
        self.changed.wait_while(&mut state, is_unseen);
        match &state.ledger.get(from.buffer.0).home {
            Home::Worker { saved: Some(saved) } => {
                to.copy_from_slice(&saved[from.offset..][..to.len()])
            }
            Home::Worker { saved: None } if state.life.is_none() => {}
            Home::Block { way: Way::Share { .. }, .. } if state.role == Role::Paused => {
                let message =
                    "the new build cannot use the device memory that the old one has left";
                return Err(Error::new(Code::RESTART_REQUIRED, message, "restart the program"));
            }
            _ => {
                drop(state);
                return self.fetch(from, to, |_| Ok(()));
            }
        }
        Ok(())
    }

    fn fetch(
        &self,
        from: Place,
        to: &mut [u8],
        check: impl Fn(&State) -> Result<()>,
    ) -> Result<()> {
        if let Some(address) = self.direct(from, to.len()) {
            // SAFETY: the caller's handle keeps the range alive, and nothing is writing to it.
            unsafe { address.copy_to(to.as_mut_ptr(), to.len()) };
            return Ok(());
        }
        self.ask(|worker| {
            check(&*worker.record()?)?;
            worker.download(from, to)
        })
    }

    pub(crate) fn lost(&self, buffer: BufferHandle) -> Option<(Vec<Range<usize>>, Error)> {
        let state = self.state.lock();
        let (bytes, error) = state.ledger.lost.get(&buffer.0)?;
        Some((bytes.iter().cloned().collect(), error.clone()))
    }

    #[inline(always)]
    pub(super) fn has_lost(&self) -> bool {
        self.has_lost.load(Acquire)
    }

    /// Fails if the command reads lost bytes.
    #[cold]
    pub(super) fn check_reads<B: Copy + Into<Place>, K>(
        &self,
        command: &Command<'_, B, K>,
    ) -> Result<()> {
        let (state, mut checked) = (self.state.lock(), Ok(()));
        command.for_each_touch(|touch| {
            if touch.access != Access::Write && checked.is_ok() {
                checked = state.check_not_lost(&placed(touch));
            }
        });
        checked
    }

    /// The bytes that a queued command writes are lost no more. If it fails, the bay marks them.
    #[cold]
    pub(super) fn note_writes<B: Copy + Into<Place>, K>(
        &self,
        command: &Command<'_, B, K>,
        life: &Life,
    ) {
        let mut state = self.state.lock();
        // What a dead worker wrote may have been found lost already.
        if life.is_dead() {
            return;
        }
        command.for_each_touch(|touch| {
            if touch.access == Access::Write {
                state.note_written(&placed(touch));
            }
        });
        self.has_lost.store(!state.ledger.lost.is_empty(), Release);
    }
}
