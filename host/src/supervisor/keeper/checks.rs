//! The keeper's periodic duties: health checks and metrics events.

use std::sync::Arc;
use std::time::Instant;

use hotbay_plugin_api::{Health, HealthReport};

use super::{Keeper, Order};
use crate::budget::{Budget, Cancel, spawn};
use crate::error::Code;
use crate::observe::EventKind;
use crate::supervisor::generation::{Generation, usable_devices};
use crate::supervisor::health::{self, Chart, Checkup};
use crate::task::Reply;

pub(super) struct Checks {
    charts: Vec<Chart>,
    /// A check runs on a thread of its own, so that one that hangs holds up no swap.
    in_flight: Option<InFlight>,
    checked: Instant,
    reported: Instant,
    /// Refreshes that wait for a check to begin.
    asked: Vec<Reply<()>>,
}

struct InFlight {
    since: Instant,
    /// Raised once the backend's own check has returned.
    answered: Cancel,
    is_overdue: bool,
    waiting: Vec<Reply<()>>,
}

impl Checks {
    pub(super) fn new() -> Self {
        Self {
            charts: Vec::new(),
            in_flight: None,
            checked: Instant::now(),
            reported: Instant::now(),
            asked: Vec::new(),
        }
    }

    /// Forgets the check in flight, which is of a generation that no longer serves.
    fn drop_check(&mut self) {
        let waiting = self.in_flight.take().into_iter().flat_map(|check| check.waiting);
        waiting.for_each(|reply| reply.send(Ok(())));
    }
}

impl Keeper {
    pub(super) fn next_check(&self) -> Option<Instant> {
        let (settings, checks) = (self.running().map(|_| self.settings())?, &self.checks);
        let health = match &checks.in_flight {
            Some(check) => {
                (!check.is_overdue).then(|| check.since + settings.timeout_seconds.get())
            }
            None => Some(checks.checked + settings.health_seconds.get()),
        };
        health.into_iter().chain([checks.reported + settings.metrics_seconds.get()]).min()
    }

    /// Gives every device in the bay a chart, and returns those of the serving generation.
    fn serving_charts(&mut self) -> impl Iterator<Item = &mut Chart> {
        let charts = &mut self.checks.charts;
        charts.extend(self.bay.all_devices().into_iter().skip(charts.len()).map(Chart::new));
        let serving = self.bay.serving().map(|serving| serving.devices()).unwrap_or_default();
        charts.iter_mut().filter(move |chart| {
            serving.iter().any(|(device, _)| Arc::ptr_eq(device, &chart.device))
        })
    }

    /// A generation has begun to serve, having just proved itself.
    pub(super) fn begin_checks(&mut self) {
        self.checks.drop_check();
        self.checks.checked = Instant::now();
        self.bay.all_devices().iter().for_each(|device| device.set_health(HealthReport::default()));
        for chart in self.serving_charts() {
            chart.restart();
            chart.device.set_health(HealthReport::healthy());
        }
    }

    pub(super) fn end_checks(&mut self, generation: &Generation) {
        self.checks.drop_check();
        let stopped = HealthReport::new(Health::Unknown, "it is not running");
        self.checks.charts.iter().for_each(|chart| chart.device.set_health(stopped.clone()));
        self.announce_health(generation);
    }

    pub(super) fn announce_health(&mut self, generation: &Generation) {
        announce(&mut self.checks.charts, generation);
    }

    pub(super) fn refresh(&mut self, reply: Reply<()>) {
        let (Some(current), Ok(serving)) = (self.running(), self.bay.serving()) else {
            return reply.send(Ok(()));
        };
        let (held, candidate) = (serving.clone(), current.candidate.clone());
        match self
            .budget()
            .run("listing devices", move |_| usable_devices(&held.instance, &candidate))
        {
            Ok(listed) => self.bay.relist(&serving, listed),
            Err(error) if *error.code() == Code::NO_DEVICE => self.bay.relist(&serving, Vec::new()),
            Err(error) => return reply.send(Err(error.about(&self.id))),
        }
        self.publish();
        self.checks.asked.push(reply);
    }

    pub(super) fn take_checkup(&mut self, Checkup { generation, reports, metrics }: Checkup) {
        if self.running().is_none_or(|current| current.source.generation != generation)
            || self.checks.in_flight.is_none()
        {
            return;
        }
        for chart in self.serving_charts() {
            let report = reports.iter().find(|(device, _)| Arc::ptr_eq(device, &chart.device));
            report.into_iter().for_each(|(_, report)| chart.judge(report.clone()));
        }
        if let Some(metrics) = metrics {
            self.shared.board.post(&self.id, |post| post.backend_metrics = metrics);
        }
        self.current.iter().for_each(|current| announce(&mut self.checks.charts, current));
        self.checks.checked = Instant::now();
        self.checks.drop_check();
    }

    /// Does whatever is due.
    pub(super) fn do_checks(&mut self) {
        let Some(generation) = self.running().map(|current| current.source.generation) else {
            return self.checks.asked.drain(..).for_each(|reply| reply.send(Ok(())));
        };
        let settings = self.settings();
        let limit = settings.timeout_seconds.get();
        match &mut self.checks.in_flight {
            Some(check) if check.is_overdue || check.since.elapsed() >= limit => {
                // Known answers queue behind the program's work, so their being late proves less.
                let (status, what) = match check.answered.is_raised() {
                    true => (Health::Degraded, "its known answers"),
                    false => (Health::Unhealthy, "its health check"),
                };
                check.is_overdue = true;
                self.checks.asked.append(&mut check.waiting);
                let report =
                    HealthReport::new(status, format!("{what} did not finish within {limit:?}"));
                self.serving_charts().for_each(|chart| chart.device.set_health(report.clone()));
                self.checks.asked.drain(..).for_each(|reply| reply.send(Ok(())));
            }
            None if !self.checks.asked.is_empty()
                || self.checks.checked.elapsed() >= settings.health_seconds.get() =>
            {
                self.begin_check(generation);
            }
            _ => {}
        }
        self.current.iter().for_each(|current| announce(&mut self.checks.charts, current));
        if self.checks.reported.elapsed() >= settings.metrics_seconds.get() {
            self.checks.reported = Instant::now();
            self.current.iter().for_each(|current| self.emit_metrics(current));
        }
    }

    fn begin_check(&mut self, generation: u64) {
        self.bay.reap(true);
        self.checks.checked = Instant::now();
        let Ok(serving) = self.bay.serving() else { return };
        let (answered, orders) = (Cancel::default(), self.orders.clone());
        let waiting = std::mem::take(&mut self.checks.asked);
        let check = InFlight {
            since: Instant::now(),
            answered: answered.clone(),
            is_overdue: false,
            waiting,
        };
        let spawned = spawn("hotbay-health", move || {
            let checkup = health::check(&serving, generation, &answered);
            drop(serving);
            let _ = orders.send(Order::Checked(checkup));
        });
        self.checks.in_flight = spawned.is_ok().then_some(check);
    }

    fn emit_metrics(&self, generation: &Generation) {
        let metrics = self.shared.board.post(&self.id, |post| post.status().metrics);
        generation.emit(EventKind::Metrics { metrics });
    }

    /// Emits fresh figures for a generation that is about to stop.
    pub(super) fn last_metrics(&self, generation: &Generation, budget: &Budget) {
        if let Ok(serving) = self.bay.serving()
            && let Ok(metrics) = budget.run("reading metrics", move |_| serving.instance.metrics())
        {
            self.shared.board.post(&self.id, |post| post.backend_metrics = metrics);
        }
        self.emit_metrics(generation);
    }
}

fn announce(charts: &mut [Chart], generation: &Generation) {
    for chart in charts {
        let HealthReport { status: to, reason, .. } = chart.device.health();
        let from = std::mem::replace(&mut chart.announced, to);
        if from != to {
            generation.emit(EventKind::Health { device: chart.device.id(), from, to, reason });
        }
    }
}
