//! What the host, the supervisor and the keepers all hold, and the supervisor's messages.

use std::sync::{Arc, Once, mpsc};

use super::board::Board;
use crate::backend::Staging;
use crate::bay::Registry;
use crate::catalog::{Catalog, Plugin};
use crate::compute::Context;
use crate::observe::{Bus, Swap};
use crate::probe::ProbeCommand;
use crate::quarantine::QuarantineView;
use crate::state::{State, Step};
use crate::task::{Reply, Task};
use crate::time_limit::Cancel;

pub(crate) struct Shared {
    pub(crate) bus: Arc<Bus>,
    pub(crate) board: Board,
    pub(crate) ops: Arc<Registry>,
    pub(super) staging: Staging,
    pub(super) quarantine: QuarantineView,
    pub(super) options: Options,
    pub(super) shutdown: Cancel,
    /// The warning that files are loaded with no trial is given only once.
    pub(super) untried: Once,
    pub(super) inbox: mpsc::Sender<Message>,
}

/// The program's own check of a generation that is about to serve.
pub(crate) type ProgramCheck =
    Arc<dyn Fn(&Context) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync>;

pub(crate) struct Options {
    pub(crate) check: Option<ProgramCheck>,
    pub(crate) probe: Option<ProbeCommand>,
    /// If not, the probe serves only for workers.
    pub(crate) runs_trials: bool,
    pub(crate) watch: bool,
    pub(crate) auto_start: bool,
}

pub(crate) enum Message {
    /// A file may have changed, so rescan soon. Its content will decide.
    Hint { removal: bool },
    /// A file did not have the bytes that the last scan saw, so read every file again.
    Stale,
    /// A keeper has changed the board, so emit whatever event follows from that.
    Changed,
    /// The keeper of this id has nothing left to keep, as of this catalog, so end it.
    Gone(String, Arc<Catalog>),
    /// Have the keeper of this id take one step.
    Step(String, Step, Reply<State>),
    /// Rescan, and have the keeper of this id give its best file a new generation.
    Reload(String, Reply<Swap>),
    /// Rescan, and have the keeper of this id quarantine its build and go back to an earlier one.
    RollBack(String, Reply<Swap>),
    /// Rescan, with a new built-in backend if there is one, and have every keeper refresh.
    Refresh(Option<Arc<Plugin>>, Reply<Vec<Task<()>>>),
    /// End every keeper, and then the supervisor.
    Shutdown,
}

impl Shared {
    /// After shutdown the message is dropped, which fails any request in it.
    pub(crate) fn send(&self, message: Message) {
        let _ = self.inbox.send(message);
    }

    /// Has every step that is in progress give up, and the supervisor end.
    pub(crate) fn shut_down(&self) {
        self.shutdown.raise();
        self.send(Message::Shutdown);
    }
}
