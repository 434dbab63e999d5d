//! Waiting for a stream, on the caller's thread or as a future.
//!
//! A wait brings no work, so it passes a closed door: a swap never makes one miss its deadline.

use std::sync::Arc;
use std::time::Duration;

use super::Bay;
use super::cells::BufferCell;
use super::queue::{Inside, Progress, Queue, SLICE};
use super::submit::CHECKPOINT_SLICE;
use super::usage::Usage;
use crate::error::{Code, Result};
use crate::sync::{Instant, MutexGuard};
use crate::task::{Reply, Task};
use crate::time_limit::TimeLimit;

const WHAT: &str = "the stream's work";

/// A wait for the commands that a stream had when the wait first passed its gate.
#[derive(Default)]
struct Wait {
    last: Option<u64>,
}

impl Wait {
    /// Returns whether those commands are settled, after waiting up to `timeout`.
    #[inline]
    fn is_over(&mut self, queue: &Queue, timeout: Duration) -> Result<bool> {
        if let Err(stopped) = queue.gate.door.check_running() {
            // A stop lets queued work end, so a wait that began before it still gets its outcome.
            let has_ended = self.last.is_some_and(|last| queue.history.settled() >= last);
            return if has_ended { Ok(true) } else { Err(stopped) };
        }
        if let Some(mut inside) = queue.gate.bypass_within(timeout) {
            let last = *self.last.get_or_insert_with(|| queue.tally.count(|| inside.submitted));
            let has_later_work = inside.submitted > last;
            // Only an idle wait takes a failure from the backend, so it is the first choice.
            if queue.poll_idle(&mut inside, if has_later_work { Duration::ZERO } else { timeout }) {
                return Ok(true);
            }
            if !has_later_work {
                return Ok(false);
            }
        }
        let progress = self.last.map(|last| queue.progress(last, Duration::ZERO));
        Ok(matches!(progress, Some(Progress::Settled)))
    }
}

/// Waits, outside the gate, until command `number` is settled.
fn wait_for_command(queue: &Queue, number: u64, limit: &TimeLimit, since: Instant) -> Result<()> {
    let left = || limit.length.saturating_sub(since.elapsed());
    loop {
        let progress = queue.progress(number, left().min(SLICE));
        if let Progress::Settled = progress {
            return Ok(());
        }
        // If the backend has just stopped, the command was settled first.
        let stopped = queue.gate.door.check_running();
        if queue.history.settled() < number {
            stopped.and_then(|()| limit.check(since, WHAT))?;
        }
        if let Progress::Before(checkpoint) = progress {
            checkpoint.wait(left().min(CHECKPOINT_SLICE));
        }
    }
}

fn has_ended_within(queue: &Queue, number: u64, timeout: Duration) -> bool {
    let waited = wait_for_command(queue, number, &TimeLimit::new(timeout), Instant::now());
    !waited.is_err_and(|error| *error.code() == Code::TIMEOUT)
}

/// Returns the failure of the stream's queued work that the program has not been told of, once.
#[inline(always)]
fn tell_failure(queue: &Queue) -> Result<()> {
    if !queue.history.has_failure() {
        return Ok(());
    }
    match queue.history.failure() {
        Some((failure, ticket)) => {
            queue.history.told(ticket);
            Err(failure)
        }
        None => Ok(()),
    }
}

impl Bay {
    /// Waits for the work queued so far, and returns its first failure since the last wait.
    pub(crate) fn synchronize(self: &Arc<Self>, queue: &Queue, timeout: Duration) -> Result<()> {
        self.process.check()?;
        let (mut wait, mut since) = (Wait::default(), None);
        let refuse = |error| self.refuse(&queue.device, error);
        while !wait.is_over(queue, timeout.min(SLICE)).map_err(refuse)? {
            let (limit, since) = (TimeLimit::new(timeout), *since.get_or_insert_with(Instant::now));
            limit.check(since, WHAT)?;
            if let Some(last) = wait.last {
                wait_for_command(queue, last, &limit, since)?;
            }
        }
        self.empty_bin();
        tell_failure(queue)
    }

    /// [`synchronize`](Self::synchronize), as a future that also waits while the door is not open.
    pub(crate) fn synchronize_async(self: &Arc<Self>, queue: &Arc<Queue>) -> Task<()> {
        let (queue, mut wait, mut ready_since) = (queue.clone(), Wait::default(), None);
        self.poll_for_task(move |reply| {
            match wait.is_over(&queue, Duration::ZERO) {
                Ok(false) => return false,
                Ok(true) => {}
                Err(error) => {
                    reply.send(Err(error));
                    return true;
                }
            }
            if queue.gate.door.holds_future(*ready_since.get_or_insert_with(Instant::now)) {
                return false;
            }
            match queue.history.failure() {
                // The failure stays with the stream unless the program takes this result.
                Some((failure, ticket)) => {
                    let history = queue.history.clone();
                    reply.send_then(Err(failure), move || history.told(ticket));
                }
                None => reply.send(Ok(())),
            }
            true
        })
    }

    /// Calls `look` now, and then from the poller's thread until it has answered the task and
    /// returned true.
    pub(super) fn poll_for_task(
        self: &Arc<Self>,
        mut look: impl FnMut(&Reply<()>) -> bool + Send + 'static,
    ) -> Task<()> {
        if let Err(error) = self.process.check() {
            return Task::ready(Err(error));
        }
        let (task, reply) = Task::pair();
        if look(&reply) {
            return task;
        }
        let stalls = self.stalls.clone();
        let added = self.waits.add(move || {
            // If the backend hangs in a look, every other future on it is stuck too.
            let _stall = stalls.watch(Duration::ZERO);
            reply.cancel().is_raised() || look(&reply)
        });
        added.map_or_else(|error| Task::ready(Err(error)), |()| task)
    }

    /// Whether all queued work has ended. A failure is kept for the next wait.
    pub(crate) fn is_idle(&self, queue: &Queue) -> Result<bool> {
        self.process.check()?;
        queue.gate.door.check_running().map_err(|error| self.refuse(&queue.device, error))?;
        let mut inside = queue.gate.bypass();
        Ok(queue.tally.count(|| queue.poll_idle(&mut inside, Duration::ZERO)))
    }

    /// Waits up to `timeout` for the stream to be idle. Returns false only if the time ran out, and leaves any
    /// failure to the next call.
    #[inline]
    pub(crate) fn is_idle_within(&self, queue: &Queue, timeout: Duration) -> bool {
        if !self.process.is_current() || queue.gate.door.check_running().is_err() {
            return true;
        }
        let Some(inside) = queue.gate.bypass_within(timeout) else { return false };
        let (is_settled, last) = (queue.is_settled(&inside), inside.submitted);
        drop(inside);
        is_settled || queue.is_idle_within(SLICE) || has_ended_within(queue, last, timeout)
    }

    /// [`is_idle_within`](Self::is_idle_within), for the commands that conflict with a write, or a read.
    pub(crate) fn is_free_within(
        &self,
        cell: &BufferCell,
        writes: bool,
        timeout: Duration,
    ) -> bool {
        let has_ended =
            |(queue, number): (Arc<Queue>, u64)| has_ended_within(&queue, number, timeout);
        !self.process.is_current() || cell.usage.conflicts(writes).into_iter().all(has_ended)
    }

    /// Waits on the calling thread for the commands that conflict with a write, or a read.
    pub(super) fn wait_for_users(&self, usage: &Usage, writes: bool) -> Result<()> {
        usage.conflicts(writes).into_iter().try_for_each(|(queue, number)| {
            wait_for_command(&queue, number, &TimeLimit::endless(), Instant::now())
        })
    }

    /// Passes the gate at a moment when the stream is idle. A failure of earlier work is returned
    /// instead.
    #[inline(always)]
    pub(super) fn enter_idle<'q>(&self, queue: &'q Queue) -> Result<MutexGuard<'q, Inside>> {
        loop {
            let mut inside =
                queue.gate.enter().map_err(|error| self.refuse(&queue.device, error))?;
            if queue.is_settled(&inside) || queue.poll_idle(&mut inside, SLICE) {
                return tell_failure(queue).map(|()| inside);
            }
            let last = inside.submitted;
            drop(inside);
            wait_for_command(queue, last, &TimeLimit::endless(), Instant::now())?;
        }
    }
}
