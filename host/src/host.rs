//! The host that a program starts.

mod accelerators;
mod builder;
mod core;
mod ops;

use std::fmt;
use std::sync::Arc;

pub use accelerators::Accelerators;
pub use builder::{Builder, Installed};
pub use ops::{OpListing, OpProvider};

use self::core::Core;
use crate::error::Result;
use crate::observe::{Status, Subscription, Swap};
use crate::state::{State, Step};
use crate::supervisor::Message;
use crate::sync::JoinHandle;
use crate::task::Task;

/// Finds, runs and replaces backends.
///
/// Dropping it stops and unloads them all. Handles that outlive it fail every call with
/// [`Code::UNAVAILABLE`](crate::Code), and the last of them unloads its backend.
///
/// In a forked child, nothing of the parent's host works: calls fail at once, it is neither live
/// nor ready, its status is empty, and its subscriptions have ended.
pub struct Host {
    core: Arc<Core>,
    supervisor: Option<JoinHandle<()>>,
}

impl Host {
    /// Begins setting one up.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Finds and selects devices.
    pub fn accelerators(&self) -> Accelerators<'_> {
        Accelerators::new(&self.core)
    }

    /// Events from now on. [`Builder::subscribe`] also gets those of the start.
    pub fn subscribe(&self) -> Subscription {
        self.core.shared.bus.subscribe()
    }

    /// Every file, backend and device, with their figures. Serve it as JSON at `/status`, and
    /// [as text](Status::to_prometheus) at `/metrics`.
    pub fn status(&self) -> Status {
        if !self.core.process.is_current() {
            return Status::forked();
        }
        self.core.shared.board.status(self.core.shared.bus.missed())
    }

    /// For `/healthz`: false only when the process must restart, because a device is lost or
    /// because calls are stuck behind a plugin that hangs.
    pub fn is_live(&self) -> bool {
        self.core.process.is_current() && self.core.shared.board.is_live()
    }

    /// For `/readyz`: a device that the policy allows works. A failed swap leaves it true.
    pub fn is_ready(&self) -> bool {
        self.core.process.is_current() && self.core.shared.board.offer().is_ready()
    }

    /// Reads the config and the files again, and gives the best file with this id a new
    /// generation, even if nothing has changed. If no generation was running, it starts one.
    ///
    /// It fails unless that file ends up serving, and the old generation then goes on.
    pub fn reload(&self, id: &str) -> Result<Swap> {
        self.reload_async(id).wait()
    }

    /// [`reload`](Self::reload), as a future that can be cancelled.
    pub fn reload_async(&self, id: &str) -> Task<Swap> {
        self.core.ask(|reply| Message::Reload(id.to_owned(), reply))
    }

    /// Quarantines the build that serves this id, and goes back to an earlier one: the build that it
    /// replaced, while it is on probation, or else the next best file. Buffers stay as they are.
    ///
    /// If no earlier build works, it fails and quarantines nothing. If one works but cannot take over
    /// yet, it fails with the reason, and the host goes on trying.
    pub fn roll_back(&self, id: &str) -> Result<Swap> {
        self.roll_back_async(id).wait()
    }

    /// [`roll_back`](Self::roll_back), as a future that can be cancelled.
    pub fn roll_back_async(&self, id: &str) -> Task<Swap> {
        self.core.ask(|reply| Message::RollBack(id.to_owned(), reply))
    }

    /// Takes one step of a plugin's life, within the config's `timeout_seconds`, and returns the
    /// state after it. The host then leaves the plugin alone until it is running again.
    pub fn step(&self, id: &str, step: Step) -> Result<State> {
        self.step_async(id, step).wait()
    }

    /// [`step`](Self::step), as a future that can be cancelled or given a shorter deadline.
    ///
    /// A cancellation loses nothing. A stop or a start that has reached the plugin goes on to its
    /// end if the program has any handle on that backend.
    pub fn step_async(&self, id: &str, step: Step) -> Task<State> {
        self.core.ask(|reply| Message::Step(id.to_owned(), step, reply))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let supervisor = self.supervisor.take();
        if !self.core.process.is_current() {
            return std::mem::forget((supervisor, self.core.clone()));
        }
        self.core.shared.shut_down();
        // A panic there has been printed, and there is nothing more to do about it.
        let _ = supervisor.map(JoinHandle::join);
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}
