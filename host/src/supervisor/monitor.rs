//! One backend's periodic duties: health checks, and the events about its health and its figures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::{Health, HealthReport};

use super::evidence::Evidence;
use super::generation::Generation;
use super::health::{Findings, Record, Round};
use super::shared::Shared;
use crate::bay::Bay;
use crate::config::Settings;
use crate::observe::EventKind;
use crate::sync::spawn;
use crate::task::Reply;
use crate::time_limit::Cancel;

pub(super) struct Monitor {
    bay: Arc<Bay>,
    shared: Arc<Shared>,
    /// One for each device of the bay, in the bay's order.
    records: Vec<Record>,
    /// A check runs on a thread of its own, so that the keeper never waits for one that hangs.
    check: Option<Check>,
    /// Brings a check's findings to the keeper's thread.
    deliver: Arc<dyn Fn(Findings) + Send + Sync>,
    last_checked: Instant,
    last_reported: Instant,
    /// Refreshes that wait for a check to begin.
    asked: Vec<Reply<()>>,
    /// The next check is due at once.
    is_urgent: bool,
    rounds: usize,
    /// What the latest check found against the generation.
    evidence: Vec<Evidence>,
}

/// A health check in progress.
struct Check {
    since: Instant,
    /// Raised once the backend's own check has returned, and only known answers remain.
    answered: Cancel,
    is_overdue: bool,
    /// Refreshes that wait for it to end.
    waiting: Vec<Reply<()>>,
}

pub(super) fn answer(replies: &mut Vec<Reply<()>>) {
    for reply in replies.drain(..) {
        reply.send(Ok(()));
    }
}

/// A generation that serves only because no other build can is never better than degraded.
fn at_best(generation: &Generation, report: HealthReport) -> HealthReport {
    match generation.last_resort_warning() {
        Some(warning) if report.status < Health::Degraded => {
            HealthReport::new(Health::Degraded, warning.message())
        }
        _ => report,
    }
}

impl Monitor {
    pub(super) fn new(
        bay: Arc<Bay>,
        shared: Arc<Shared>,
        deliver: impl Fn(Findings) + Send + Sync + 'static,
    ) -> Self {
        Self {
            bay,
            shared,
            records: Vec::new(),
            check: None,
            deliver: Arc::new(deliver),
            last_checked: Instant::now(),
            last_reported: Instant::now(),
            asked: Vec::new(),
            is_urgent: false,
            rounds: 0,
            evidence: Vec::new(),
        }
    }

    /// When [`tend`](Self::tend) next has something to do for a running generation.
    pub(super) fn next_duty(&self, settings: &Settings) -> Instant {
        let report = self.last_reported + settings.metrics_seconds.get();
        match &self.check {
            Some(check) if check.is_overdue => report,
            Some(check) => report.min(check.since + settings.timeout_seconds.get()),
            None => report.min(self.last_checked + settings.health_seconds.get()),
        }
    }

    /// The records of the devices that the running generation lists.
    fn listed(&mut self) -> impl Iterator<Item = &mut Record> {
        let known = self.records.len();
        self.records.extend(self.bay.all_devices().into_iter().skip(known).map(Record::new));
        let listed = self.bay.listed_devices();
        let is_listed = move |it: &&mut Record| listed.iter().any(|at| Arc::ptr_eq(at, &it.device));
        self.records.iter_mut().filter(is_listed)
    }

    /// Forgets the check in progress, and answers whoever waited for it.
    fn end_check(&mut self) {
        if let Some(mut check) = self.check.take() {
            answer(&mut check.waiting);
        }
    }

    /// A generation has begun to serve, having just given the known answers.
    pub(super) fn began_serving(&mut self, generation: &Generation) {
        self.end_check();
        self.evidence.clear();
        self.last_checked = Instant::now();
        let listed = self.bay.listed_devices();
        for device in self.bay.all_devices() {
            if !listed.iter().any(|listed| Arc::ptr_eq(listed, &device)) {
                device.set_health(HealthReport::default());
            }
        }
        for record in self.listed() {
            record.restart();
            record.device.forget_unprovoked_faults();
            record.device.set_health(at_best(generation, HealthReport::healthy()));
        }
    }

    pub(super) fn stopped(&mut self, generation: &Generation) {
        self.end_check();
        for record in &self.records {
            record.device.set_health(HealthReport::new(Health::Unknown, "it is not running"));
        }
        self.announce(generation);
    }

    /// Emits an event for each device whose health has changed since the last.
    pub(super) fn announce(&mut self, generation: &Generation) {
        for record in &mut self.records {
            let HealthReport { status: to, reason, .. } = record.device.health();
            let from = std::mem::replace(&mut record.announced, to);
            if from != to {
                generation.emit(EventKind::Health { device: record.device.id(), from, to, reason });
            }
        }
    }

    /// Has `reply` answered once a check that begins after now has ended.
    pub(super) fn ask_for_check(&mut self, reply: Reply<()>) {
        self.asked.push(reply);
    }

    /// Has the next [`tend`](Self::tend) begin a check, unless one is in progress.
    pub(super) fn check_now(&mut self) {
        self.is_urgent = self.check.is_none();
    }

    /// [`check_now`](Self::check_now), if some device is not known to be healthy.
    pub(super) fn check_if_ailing(&mut self) {
        if self.listed().any(|record| record.device.health().status > Health::Healthy) {
            self.check_now();
        }
    }

    /// Whether these are the findings of the check in progress.
    pub(super) fn awaits(&self, running: &Generation, findings: &Findings) -> bool {
        running.source.generation == findings.generation && self.check.is_some()
    }

    /// Returns the refreshes that waited for them, which the caller answers when it has acted.
    pub(super) fn take_findings(
        &mut self,
        running: &Generation,
        findings: Findings,
    ) -> Vec<Reply<()>> {
        self.evidence = findings.evidence;
        for record in self.listed() {
            let found = findings.reports.iter().find(|(it, _)| Arc::ptr_eq(it, &record.device));
            if let Some((_, report)) = found {
                record.judge(at_best(running, report.clone()));
            }
        }
        if let Some(metrics) = findings.metrics {
            running.show_metrics(metrics);
        }
        self.announce(running);
        self.last_checked = Instant::now();
        self.check.take().map(|check| check.waiting).unwrap_or_default()
    }

    /// Does whatever is due.
    pub(super) fn tend(&mut self, running: Option<&Generation>, settings: &Settings) {
        let Some(running) = running else { return answer(&mut self.asked) };
        let limit = settings.timeout_seconds.get();
        let is_due = std::mem::take(&mut self.is_urgent)
            || self.last_checked.elapsed() >= settings.health_seconds.get();
        running.forget_survived_crash();
        match &mut self.check {
            Some(check) if check.is_overdue || check.since.elapsed() >= limit => {
                // Known answers queue behind the program's work, so their being late proves less.
                let (status, what) = match check.answered.is_raised() {
                    true => (Health::Degraded, "its known answers"),
                    false => (Health::Unhealthy, "its health check"),
                };
                check.is_overdue = true;
                self.asked.append(&mut check.waiting);
                let reason = format!("{what} did not finish within {limit:?}");
                // Being late never makes a device better than it was.
                for record in self.listed().filter(|it| it.device.health().status <= status) {
                    record.device.set_health(HealthReport::new(status, &reason));
                }
                answer(&mut self.asked);
            }
            None if is_due || !self.asked.is_empty() => self.begin_check(running, limit),
            _ => {}
        }
        self.announce(running);
        if self.last_reported.elapsed() >= settings.metrics_seconds.get() {
            self.last_reported = Instant::now();
            running.emit_metrics();
        }
    }

    fn begin_check(&mut self, running: &Generation, limit: Duration) {
        self.last_checked = Instant::now();
        let Ok(serving) = self.bay.serving() else { return };
        let (bay, deliver, answered) = (self.bay.clone(), self.deliver.clone(), Cancel::default());
        let waiting = std::mem::take(&mut self.asked);
        let check =
            Check { since: Instant::now(), answered: answered.clone(), is_overdue: false, waiting };
        self.rounds += 1;
        let round = Round {
            generation: running.source.generation,
            number: self.rounds,
            takes_cases: running.takes_cases(),
            passed: running.outcome.passed.clone(),
            earlier: self.evidence.clone(),
            answered,
            limit,
            shared: self.shared.clone(),
            ops: running.candidate.plugin.ops.clone(),
        };
        let spawned = spawn("hotbay-health", move || deliver(round.check(&bay, serving)));
        self.check = spawned.is_ok().then_some(check);
    }
}
