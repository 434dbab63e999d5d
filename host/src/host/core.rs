//! What a host's futures need, and may keep after the host is gone.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::bay::Device;
use crate::catalog::Plugin;
use crate::compute::Accelerator;
use crate::error::Result;
use crate::process::Process;
use crate::selection::Offer;
use crate::supervisor::{Message, Shared};
use crate::task::{Pool, Reply, Task};
use crate::time_limit::{Cancel, TimeLimit};

/// The most threads for each kind of future that blocks.
const POOL_THREADS: usize = 2;

pub(super) struct Core {
    pub(super) shared: Arc<Shared>,
    pub(super) process: Process,
    /// The default device, once one was asked for.
    pub(super) default: Mutex<Option<Arc<Device>>>,
    /// A refresh can take as long as a swap, so selections do not queue behind refreshes.
    pub(super) selecting: Pool,
    pub(super) refreshing: Pool,
}

impl Core {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            process: Process::current(),
            default: Mutex::new(None),
            selecting: Pool::new(POOL_THREADS),
            refreshing: Pool::new(POOL_THREADS),
        }
    }

    /// Sends the supervisor a request, and returns the task that its reply ends.
    pub(super) fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Task<T> {
        if let Err(error) = self.process.check() {
            return Task::ready(Err(error));
        }
        let (task, reply) = Task::pair();
        self.shared.send(message(reply));
        task
    }

    /// Waits until the first scan has settled, or sooner until some device is `enough`.
    pub(super) fn offer(
        &self,
        cancel: &Cancel,
        enough: impl Fn(&Accelerator) -> bool,
    ) -> Result<Offer> {
        self.process.check()?;
        self.shared.board.settled_offer(&TimeLimit::until(cancel), enough)
    }

    pub(super) fn refresh(&self, built_in: Option<Arc<Plugin>>) -> Result<()> {
        let keepers = self.ask(|reply| Message::Refresh(built_in, reply)).wait()?;
        keepers.into_iter().map(Task::wait).fold(Ok(()), Result::and)
    }
}
