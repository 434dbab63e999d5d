//! A *keeper* is the thread that looks after one backend id. It carries out the
//! [plan](super::plan), serves the program's requests, and shows the outcome on the board.

mod providing;
mod reconcile;
mod replace;
mod rollback;
mod steps;
mod terms;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use hotbay_plugin_api::Health;

use super::failures::Failures;
use super::generation::{Generation, Tell, usable_devices};
use super::health::Findings;
use super::monitor::{Monitor, answer};
use super::plan::{Current, Mode, Situation};
use super::probation::Probation;
use super::retirement::Retirement;
use super::shared::{Message, Shared};
use crate::backend::Notice;
use crate::bay::Bay;
use crate::catalog::{Candidate, Catalog};
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::observe::{Build, Swap};
use crate::quarantine::Listing;
use crate::state::{State, Step};
use crate::sync::{JoinHandle, spawn};
use crate::task::Reply;
use crate::time_limit::{Cancel, TimeLimit};
use rollback::Suspicion;

/// How often a keeper looks whether the program has let go of a backend that is no longer wanted,
/// or whether the last call into a generation that has been replaced has returned.
const POLL: Duration = Duration::from_millis(50);

pub(super) enum Order {
    /// Run what this catalog asks for.
    Want(Arc<Catalog>),
    /// Take one step of the lifecycle.
    Step(Step, Reply<State>),
    /// Give the best file of this catalog a new generation.
    Reload(Arc<Catalog>, Reply<Swap>),
    /// Quarantine the serving build, and go back to an earlier one.
    RollBack(Reply<Swap>),
    /// Retry failed candidates now, list the devices again, and check their health.
    Refresh(Reply<()>),
    /// Take the findings of a health check.
    Checked(Findings),
    /// Take note of what has become of a worker of the generation with this number.
    Worker(u64, Notice),
    /// Announce that a device was lost, or look into its faults.
    Wake,
    /// Stop the backend, and end.
    Shutdown,
}

pub(super) struct Keeper {
    id: String,
    shared: Arc<Shared>,
    tell: Tell,
    bay: Arc<Bay>,
    catalog: Arc<Catalog>,
    current: Option<Generation>,
    /// The number of generations so far.
    generations: u64,
    /// The program drives the steps itself, until it has the backend running again.
    is_held: bool,
    failures: Failures,
    probation: Probation,
    suspicion: Suspicion,
    standing: Standing,
    monitor: Monitor,
    retirement: Retirement,
}

/// What the latest plan, or step, leaves to be shown.
struct Standing {
    wanted: Option<Build>,
    /// Why what is wanted is not what runs.
    error: Option<Error>,
    /// Nothing asks for the backend any more. It serves only the handles that exist.
    is_unwanted: bool,
    /// The state to show while there is no generation.
    idle_state: State,
    /// The candidates that are quarantined, and why.
    quarantined: Vec<(Arc<Candidate>, Error)>,
}

impl Keeper {
    pub(super) fn spawn(
        id: &str,
        shared: &Arc<Shared>,
        catalog: &Arc<Catalog>,
    ) -> Result<(mpsc::Sender<Order>, JoinHandle<()>)> {
        let (orders, inbox) = mpsc::channel();
        let (alarm, findings, notices) = (orders.clone(), orders.clone(), orders.clone());
        let bay = Bay::new(id, shared.ops.clone(), move || drop(alarm.send(Order::Wake)));
        let monitor = Monitor::new(bay.clone(), shared.clone(), move |it| {
            drop(findings.send(Order::Checked(it)))
        });
        shared.board.add_row(id, &bay);
        let keeper = Self {
            id: id.to_owned(),
            shared: shared.clone(),
            tell: Arc::new(move |number, notice| drop(notices.send(Order::Worker(number, notice)))),
            bay,
            catalog: catalog.clone(),
            current: None,
            generations: 0,
            is_held: !shared.options.auto_start,
            failures: Failures::default(),
            probation: Probation::default(),
            suspicion: Suspicion::default(),
            standing: Standing {
                wanted: None,
                error: None,
                is_unwanted: false,
                idle_state: State::Discovered,
                quarantined: Vec::new(),
            },
            monitor,
            retirement: Retirement::default(),
        };
        let thread = spawn("hotbay-keeper", move || keeper.run(&inbox));
        Ok((orders, thread.inspect_err(|_| shared.board.remove_row(id))?))
    }

    fn run(mut self, inbox: &mpsc::Receiver<Order>) {
        self.follow();
        self.shared.board.row(&self.id, |row| row.settled = true);
        loop {
            self.shared.send(Message::Changed);
            let is_gone = self.is_gone();
            if is_gone {
                self.shared.send(Message::Gone(self.id.clone(), self.catalog.clone()));
            }
            let due = self.next_duty().filter(|_| !is_gone);
            let wait =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match inbox.recv_timeout(wait) {
                Ok(Order::Shutdown) => break,
                Ok(order) => self.obey(order),
                Err(_) => {}
            }
            if self.next_retry().is_some_and(|due| due <= Instant::now()) {
                self.follow();
            }
            if self.standing.is_unwanted && self.current.is_some() && !self.is_in_use() {
                self.wind_up("nothing asks for it");
            }
            self.retirement.tend();
            self.tend_probation();
            let running = self.current.as_ref().filter(|_| self.bay.is_running());
            self.monitor.tend(running, &self.catalog.settings);
            if let Some(running) = running {
                self.update_rank(running);
            }
        }
        self.shut_down();
    }

    /// Whether the id has no file, no generation and no handle left.
    fn is_gone(&self) -> bool {
        self.has_no_file()
            && self.current.is_none()
            && self.retirement.is_empty()
            && !self.bay.is_in_use()
    }

    fn has_no_file(&self) -> bool {
        self.catalog.entries_of(&self.id).is_empty()
    }

    fn next_duty(&self) -> Option<Instant> {
        let waits_for_handles = match self.current {
            Some(_) => self.standing.is_unwanted,
            None => self.has_no_file(),
        };
        let poll =
            (waits_for_handles || !self.retirement.is_empty()).then(|| Instant::now() + POLL);
        let checks = self.running().map(|_| self.monitor.next_duty(self.settings()));
        [poll, self.next_retry(), checks, self.probation_end()].into_iter().flatten().min()
    }

    fn next_retry(&self) -> Option<Instant> {
        self.failures.next_retry().filter(|_| !self.is_held && !self.shared.shutdown.is_raised())
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Want(catalog) => {
                self.catalog = catalog;
                self.follow();
            }
            Order::Step(step, reply) if reply.begin() => {
                reply.send(self.take_step(step, reply.cancel()));
            }
            Order::Reload(catalog, reply) => {
                self.catalog = catalog;
                if reply.begin() {
                    reply.send(self.reload(reply.cancel()));
                }
            }
            Order::RollBack(reply) if reply.begin() => reply.send(self.roll_back(reply.cancel())),
            Order::Refresh(reply) => {
                self.failures.make_due(Instant::now());
                self.follow();
                match self.relist() {
                    Ok(()) => self.monitor.ask_for_check(reply),
                    Err(error) => reply.send(Err(error)),
                }
            }
            Order::Checked(findings) => self.take_findings(findings),
            Order::Worker(number, notice) => self.take_notice(number, notice),
            Order::Step(..) | Order::RollBack(_) | Order::Wake | Order::Shutdown => {}
        }
    }

    fn take_findings(&mut self, findings: Findings) {
        let running = self.current.as_ref().filter(|_| self.bay.is_running());
        let Some(running) = running.filter(|it| self.monitor.awaits(it, &findings)) else { return };
        let evidence = findings.evidence.clone();
        let has_failed = !evidence.is_empty()
            || findings.reports.iter().any(|(_, report)| report.status >= Health::Unhealthy);
        let mut waiting = self.monitor.take_findings(running, findings);
        self.update_rank(running);
        self.weigh(evidence, has_failed);
        answer(&mut waiting);
    }

    fn take_notice(&mut self, generation: u64, notice: Notice) {
        if self.running().is_some_and(|running| running.source.generation == generation) {
            match notice {
                Notice::Crashed(error) => self.weigh_crash(error),
                // The check sets the devices' health to match.
                Notice::RestartFailed(_) => self.monitor.check_now(),
                Notice::Recovered { .. } => self.monitor.check_if_ailing(),
            }
        }
    }

    /// Has the running generation, if there is one, list its devices again.
    fn relist(&self) -> Result<()> {
        let (Some(current), Ok(serving)) = (&self.current, self.bay.serving()) else {
            return Ok(());
        };
        let candidate = current.candidate.clone();
        match self.limit(None).run("listing devices", move |_| usable_devices(&serving, &candidate))
        {
            Ok(listing) => self.bay.relist(listing),
            Err(error) if *error.code() == Code::NO_DEVICE => self.bay.relist(Vec::new()),
            Err(error) => return Err(error.about(&self.id)),
        }
        self.publish();
        Ok(())
    }

    fn settings(&self) -> &Settings {
        &self.catalog.settings
    }

    fn situation<'a>(&'a self, mode: Mode, now: Instant, quarantine: &'a Listing) -> Situation<'a> {
        let current = self.current.as_ref().map(|current| Current {
            candidate: &current.candidate,
            private_copy: current.private_copy(),
            is_running: self.bay.is_running(),
            flaw: current.flaw.as_ref(),
        });
        Situation {
            id: &self.id,
            catalog: &self.catalog,
            current,
            earlier: self.probation.earlier(),
            failures: &self.failures,
            quarantine,
            accusation: self.suspicion.accusation.as_ref().map(|accusation| &accusation.error),
            mode,
            now,
        }
    }

    /// The limit of a step, which is abandoned at the host's end or if `request` is cancelled.
    fn limit(&self, request: Option<&Cancel>) -> TimeLimit {
        let cancels = request.into_iter().chain([&self.shared.shutdown]).cloned().collect();
        TimeLimit { abandon_on: cancels, ..TimeLimit::new(self.settings().timeout_seconds.get()) }
    }

    /// `limit`, with the length that a wait for queued work has.
    fn drain_limit(&self, limit: &TimeLimit) -> TimeLimit {
        TimeLimit { length: self.settings().drain_seconds.get(), ..limit.clone() }
    }

    fn running(&self) -> Option<&Generation> {
        self.current.as_ref().filter(|_| self.bay.is_running())
    }

    /// Brings the board up to date.
    fn publish(&self) {
        self.publish_with(self.current.as_ref());
    }

    /// [`publish`](Self::publish), for a step that has taken the current generation out of `self`.
    /// The step calls it before its last event, so that whoever gets the event finds the board true.
    fn publish_with(&self, current: Option<&Generation>) {
        let Standing { wanted, error, is_unwanted, idle_state, quarantined } = &self.standing;
        let serving = current.filter(|_| self.bay.is_running());
        let is_offered = !*is_unwanted && !current.is_some_and(Generation::is_op_plugin);
        let devices = if is_offered { self.bay.listed_devices() } else { Vec::new() };
        if let Some(serving) = serving {
            self.update_rank(serving);
        }
        let own = current.map(|current| (current.candidate.clone(), current.state, None));
        let failed = (self.failures.iter())
            .map(|failure| (failure.candidate.clone(), State::Failed, Some(failure.error.clone())));
        let barred =
            quarantined.iter().map(|(it, why)| (it.clone(), State::Rejected, Some(why.clone())));
        let warnings = serving
            .iter()
            .flat_map(|it| it.last_resort_warning().into_iter().chain(it.warnings.clone()));
        let conflicts = || serving.iter().flat_map(|serving| &serving.conflicts);
        let warnings = warnings.chain(conflicts().map(|it| it.error.clone())).collect();
        let mixed = conflicts().find(|it| it.foreign.is_some()).map(|it| &it.error);
        self.shared.board.row(&self.id, |row| {
            row.probation_end = self.probation_end().filter(|_| serving.is_some());
            row.status.warnings = warnings;
            row.status.quarantined = quarantined.len();
            row.devices = devices;
            row.build = serving.and_then(Generation::as_reference);
            row.running_since = serving.map(|_| row.running_since.unwrap_or_else(Instant::now));
            row.fates = own.into_iter().chain(barred).chain(failed).collect();
            let status = &mut row.status;
            status.state = current.map_or(*idle_state, |current| current.state);
            status.generation = current.map_or(0, |current| current.source.generation);
            status.serving = serving.map(Generation::build);
            (status.wanted, status.error) = (wanted.clone(), error.as_ref().or(mixed).cloned());
        });
    }
}
