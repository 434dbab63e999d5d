//! The candidates of one id that did not work, and when each may be tried again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotbay_plugin_api::ErrorKind;

use crate::catalog::Candidate;
use crate::error::{Code, Error};

/// The wait before a retry doubles at most this often.
const MOST_DOUBLINGS: u32 = 7;

pub(super) struct Failure {
    pub(super) candidate: Arc<Candidate>,
    pub(super) error: Error,
    /// How often it had failed before this time.
    attempts: u32,
    /// `None` means that it would fail again, unless the file or the config changes.
    pub(super) retry: Option<Instant>,
    /// It gave the known answers, and failed only on the trial's cases.
    pub(super) is_flaw: bool,
}

/// How a candidate came to fail.
#[derive(Clone, Copy, Default)]
pub(super) struct Circumstances {
    pub(super) is_flaw: bool,
    /// It was to replace a build that must go.
    pub(super) is_needed: bool,
}

#[derive(Default)]
pub(super) struct Failures(Vec<Failure>);

/// Whether trying the same file and config again could end differently.
fn is_worth_retrying(error: &Error, is_needed: bool) -> bool {
    let lasting = [Code::PROBE_CRASHED, Code::WRONG_ANSWER, Code::REFUSED, Code::RESTART_REQUIRED];
    let may_pass = [ErrorKind::Unavailable, ErrorKind::OutOfMemory, ErrorKind::Fault];
    !lasting.contains(error.code()) && (is_needed || may_pass.contains(&error.kind()))
}

impl Failures {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Failure> {
        self.0.iter()
    }

    pub(super) fn of(&self, candidate: &Candidate) -> Option<&Failure> {
        self.0.iter().find(|failure| failure.candidate.is_same_as(candidate))
    }

    /// Records a failure at `now`. Returns the candidate's previous error, if it had one.
    pub(super) fn add(
        &mut self,
        candidate: &Arc<Candidate>,
        error: &Error,
        Circumstances { is_flaw, is_needed }: Circumstances,
        now: Instant,
        first_wait: Duration,
    ) -> Option<Error> {
        let earlier = self.remove(candidate);
        let attempts = earlier.as_ref().map_or(0, |earlier| earlier.attempts + 1);
        let wait = first_wait * (1 << attempts.min(MOST_DOUBLINGS));
        let retry = is_worth_retrying(error, is_needed).then(|| now + wait);
        self.0.push(Failure {
            candidate: candidate.clone(),
            error: error.clone(),
            attempts,
            retry,
            is_flaw,
        });
        earlier.map(|earlier| earlier.error)
    }

    pub(super) fn remove(&mut self, candidate: &Candidate) -> Option<Failure> {
        let index = self.0.iter().position(|failure| failure.candidate.is_same_as(candidate))?;
        Some(self.0.remove(index))
    }

    /// Forgets every failure but those of `candidates`.
    pub(super) fn keep_only(&mut self, candidates: &[Arc<Candidate>]) {
        self.0.retain(|failure| candidates.iter().any(|it| it.is_same_as(&failure.candidate)));
    }

    /// Forgets the failures whose retry was due at `now`.
    pub(super) fn forget_due(&mut self, now: Instant) {
        self.0.retain(|failure| failure.retry.is_none_or(|due| due > now));
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.0.iter().filter_map(|failure| failure.retry).min()
    }

    /// Brings every retry forward to `now`.
    pub(super) fn make_due(&mut self, now: Instant) {
        for retry in self.0.iter_mut().filter_map(|failure| failure.retry.as_mut()) {
            *retry = now;
        }
    }
}
