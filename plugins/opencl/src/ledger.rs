//! Follows queued commands to their end. OpenCL reports a failure only in the failed command's own
//! event, and leaves open what becomes of later ones, so each is looked at.

use std::collections::VecDeque;
use std::sync::Arc;

use hotbay_plugin_api::{Error, Progress, Result};
use opencl3::error_codes::CL_INVALID_VALUE;
use opencl3::event as cl;
use opencl3::types::{cl_command_queue, cl_event};

use crate::discovery;
use crate::driver::{Answer, Doing, Handle, failure};

/// A command that has been queued.
pub(crate) struct Command {
    event: Handle,
    doing: &'static str,
}

impl Command {
    /// `enqueue` returns the event of the command that it queues.
    pub(crate) fn queue(
        doing: &'static str,
        queue: &Handle,
        enqueue: impl FnOnce(cl_command_queue) -> Answer<cl_event>,
    ) -> Result<Self> {
        let event = enqueue(queue.raw()).doing(doing)?;
        // SAFETY: the driver gives the caller a reference to each command's event.
        Ok(unsafe { Self::of(event, doing) })
    }

    /// # Safety
    ///
    /// `event` must be a reference that nothing else releases.
    pub(crate) unsafe fn of(event: cl_event, doing: &'static str) -> Self {
        // SAFETY: the caller's promise.
        Self { event: unsafe { Handle::new(event, cl::release_event) }, doing }
    }

    pub(crate) fn raw(&self) -> cl_event {
        self.event.raw()
    }

    /// The command's state if it is positive, and else its result.
    pub(crate) fn status(&self) -> Answer<i32> {
        let answer = cl::get_event_data(self.raw(), cl::CL_EVENT_COMMAND_EXECUTION_STATUS)?;
        discovery::value(&answer).ok_or(CL_INVALID_VALUE)
    }

    /// Waits for it, however long it takes.
    pub(crate) fn finish(&self) -> Result<()> {
        cl::wait_for_events(&[self.raw()]).map_err(|status| {
            failure(self.doing, self.status().ok().filter(|&own| own < 0).unwrap_or(status))
        })
    }
}

/// Work whose end can be looked for.
pub(crate) trait Work {
    /// How it ended; none while it has not.
    fn outcome(&self) -> Option<Result<()>>;
}

impl Work for Command {
    fn outcome(&self) -> Option<Result<()>> {
        match self.status().ok() {
            Some(1..) => None,
            Some(cl::CL_COMPLETE) => Some(Ok(())),
            Some(status) => Some(Err(failure(self.doing, status))),
            // The work may still run, and the host would take an error for its end.
            None => Some(self.finish()),
        }
    }
}

/// One stream's commands, numbered from 1.
pub(crate) struct Ledger<W = Command> {
    /// How many are known to have ended.
    ended: u64,
    /// The rest, in order.
    pending: VecDeque<Arc<W>>,
    /// The first that failed.
    failure: Option<(u64, Error)>,
}

impl<W> Default for Ledger<W> {
    fn default() -> Self {
        Self { ended: 0, pending: VecDeque::new(), failure: None }
    }
}

impl<W: Work> Ledger<W> {
    /// Returns the command's number.
    pub(crate) fn add(&mut self, command: Arc<W>) -> u64 {
        // So that a stream that is never waited for holds no more than what is in flight.
        self.catch_up();
        self.pending.push_back(command);
        self.ended + self.pending.len() as u64
    }

    /// Whether the commands up to number `last` have ended, and then the first failure among them.
    pub(crate) fn progress(&mut self, last: u64) -> Result<Progress> {
        self.catch_up();
        match &self.failure {
            _ if self.ended < last && !self.pending.is_empty() => Ok(Progress::Pending),
            Some((number, error)) if *number <= last => Err(error.clone()),
            _ => Ok(Progress::Done),
        }
    }

    fn catch_up(&mut self) {
        while let Some(outcome) = self.pending.front().and_then(|command| command.outcome()) {
            self.pending.pop_front();
            self.ended += 1;
            if let Err(error) = outcome {
                self.failure.get_or_insert((self.ended, error));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use super::*;

    impl Work for OnceLock<Result<()>> {
        fn outcome(&self) -> Option<Result<()>> {
            self.get().cloned()
        }
    }

    #[test]
    fn a_failure_reaches_only_later_points_and_only_once_they_have_happened() {
        let mut ledger = Ledger::default();
        let commands = [(); 3].map(|()| Arc::new(OnceLock::new()));
        assert_eq!(commands.clone().map(|command| ledger.add(command)), [1, 2, 3]);
        let (first, pending) = (Err(Error::fault("first")), Ok(Progress::Pending));
        commands[0].set(Ok(())).unwrap();
        commands[1].set(first.clone().map(drop)).unwrap();
        let mut look = || [1, 2, 3, u64::MAX].map(|last| ledger.progress(last));
        assert_eq!(look(), [Ok(Progress::Done), first.clone(), pending.clone(), pending]);
        commands[2].set(Err(Error::fault("second"))).unwrap();
        assert_eq!(look(), [Ok(Progress::Done), first.clone(), first.clone(), first]);
    }
}
