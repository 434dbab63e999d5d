//! The thread that looks after one backend id: its generations, its requests and its health.

mod checks;
mod reconcile;
mod steps;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::generation::Generation;
use super::health::Checkup;
use super::{Message, Shared};
use crate::budget::{Budget, Cancel, spawn};
use crate::catalog::{Candidate, Catalog, Sibling};
use crate::compute::Bay;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::observe::{Build, Swap};
use crate::state::{State, Step};
use crate::task::Reply;
use checks::Checks;
use reconcile::Failure;

/// How often a backend that is no longer wanted looks whether the program has let go of it.
const ORPHAN_POLL: Duration = Duration::from_millis(50);

pub(super) enum Order {
    Want(Arc<Catalog>),
    Step(Step, Reply<State>),
    Reload(Arc<Catalog>, Reply<Swap>),
    /// Retry now, list the devices again, and check their health.
    Refresh(Reply<()>),
    Checked(Checkup),
    /// A device was lost.
    Wake,
    Shutdown,
}

pub(super) struct Keeper {
    id: String,
    shared: Arc<Shared>,
    orders: mpsc::Sender<Order>,
    bay: Arc<Bay>,
    catalog: Arc<Catalog>,
    current: Option<Generation>,
    generations: u64,
    /// The program drives the steps itself, until it has the backend running again.
    is_held: bool,
    /// Nothing asks for it any more. It serves only the handles that exist.
    is_orphan: bool,
    /// The state to show while there is no generation.
    idle_state: State,
    wanted: Option<Build>,
    /// Why what is wanted is not what runs.
    error: Option<Error>,
    failures: Vec<Failure>,
    /// Libraries beside the plugin as last seen, by name. Once loaded, they stay.
    siblings: BTreeMap<String, Sibling>,
    checks: Checks,
    /// Cancels the request being served.
    request: Option<Cancel>,
}

impl Keeper {
    pub(super) fn spawn(
        id: &str,
        shared: &Arc<Shared>,
        catalog: &Arc<Catalog>,
    ) -> Result<(mpsc::Sender<Order>, JoinHandle<()>)> {
        let (orders, inbox) = mpsc::channel();
        let alarm = orders.clone();
        let keeper = Self {
            id: id.to_owned(),
            shared: shared.clone(),
            orders: orders.clone(),
            bay: Bay::new(id, move || drop(alarm.send(Order::Wake))),
            catalog: catalog.clone(),
            current: None,
            generations: 0,
            is_held: !shared.options.auto_start,
            is_orphan: false,
            idle_state: State::Discovered,
            wanted: None,
            error: None,
            failures: Vec::new(),
            siblings: BTreeMap::new(),
            checks: Checks::new(),
            request: None,
        };
        shared.board.add_post(id, &keeper.bay);
        let thread = spawn("hotbay-keeper", move || keeper.run(&inbox));
        Ok((orders, thread.inspect_err(|_| shared.board.remove_post(id))?))
    }

    fn run(mut self, inbox: &mpsc::Receiver<Order>) {
        let _ = self.reconcile(false);
        self.shared.board.post(&self.id, |post| post.settled = true);
        loop {
            self.shared.send(Message::Changed);
            let wait = self
                .next_duty()
                .map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match inbox.recv_timeout(wait) {
                Ok(Order::Shutdown) => break,
                Ok(order) => self.obey(order),
                Err(_) => {}
            }
            self.request = None;
            if self.next_retry().is_some_and(|due| due <= Instant::now()) {
                let _ = self.reconcile(false);
            }
            if self.is_orphan && self.current.is_some() && Arc::strong_count(&self.bay) == 1 {
                self.wind_up("nothing asks for it");
            }
            self.do_checks();
        }
        self.wind_up("the host is shutting down");
    }

    fn next_duty(&self) -> Option<Instant> {
        let orphan =
            (self.is_orphan && self.current.is_some()).then(|| Instant::now() + ORPHAN_POLL);
        [orphan, self.next_retry(), self.next_check()].into_iter().flatten().min()
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Want(catalog) => {
                self.catalog = catalog;
                let _ = self.reconcile(false);
            }
            Order::Step(step, reply) => {
                self.request = Some(reply.cancel().clone());
                reply.send(self.take_step(step));
            }
            Order::Reload(catalog, reply) => {
                self.catalog = catalog;
                self.request = Some(reply.cancel().clone());
                reply.send(self.reload());
            }
            Order::Refresh(reply) => {
                self.retry_now();
                self.refresh(reply);
            }
            Order::Checked(checkup) => self.take_checkup(checkup),
            Order::Wake | Order::Shutdown => {}
        }
    }

    fn settings(&self) -> Arc<Settings> {
        self.catalog.settings.clone()
    }

    /// For a step that the request's owner, or the host's end, may call off.
    fn budget(&self) -> Budget {
        let cancels = [Some(self.shared.shutdown.clone()), self.request.clone()];
        Budget {
            limit: self.settings().timeout_seconds.get(),
            cancels: cancels.into_iter().flatten().collect(),
        }
    }

    fn new_generation(&mut self, candidate: &Arc<Candidate>) -> Generation {
        self.generations += 1;
        Generation::new(&self.shared, candidate, self.generations, self.current.is_none())
    }

    fn running(&self) -> Option<&Generation> {
        self.current.as_ref().filter(|current| current.state == State::Running)
    }

    /// Brings the board up to date.
    fn publish(&self) {
        self.publish_with(self.current.as_ref(), self.running().is_some());
    }

    /// `serves` may run ahead of the generation's state, so that the event finds the board true.
    fn publish_with(&self, current: Option<&Generation>, serves: bool) {
        let serving = self.bay.serving().ok().filter(|_| serves && !self.is_orphan);
        let devices = serving.map(|serving| serving.devices()).unwrap_or_default();
        let failed = self
            .failures
            .iter()
            .map(|failure| (failure.candidate.clone(), State::Failed, Some(failure.error.clone())));
        let own = current.map(|current| (current.candidate.clone(), current.state, None));
        self.shared.board.post(&self.id, |post| {
            post.devices = devices.into_iter().map(|(device, _)| device).collect();
            post.running_since = serves.then(|| post.running_since.unwrap_or_else(Instant::now));
            post.fates = own.into_iter().chain(failed).collect();
            let status = &mut post.status;
            status.state = current.map_or(self.idle_state, |current| current.state);
            status.generation = current.map_or(0, |current| current.source.generation);
            status.serving =
                current.filter(|_| serves).map(|current| current.candidate.plugin.build());
            (status.wanted, status.error) = (self.wanted.clone(), self.error.clone());
        });
    }
}
