//! Stops and unloads the generations that do not serve: those that were replaced or refused.
//!
//! A slow call may still be inside one. The keeper does not wait for it, but comes back here.

use std::time::{Duration, Instant};

use super::generation::Generation;
use crate::observe::EventKind;
use crate::state::{State, Step};
use crate::time_limit::TimeLimit;

/// Calls that are in flight at a swap usually return within this time, so it is waited out at once.
const BRIEFLY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Retirement(Vec<Retiring>);

struct Retiring {
    generation: Generation,
    reason: &'static str,
    since: Instant,
    /// The limit for its last call, and for each of its last steps.
    limit: Duration,
}

impl Retirement {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, generation: Generation, reason: &'static str, limit: Duration) {
        generation.wait_until_quiet(BRIEFLY.min(limit));
        let retiring = Retiring { generation, reason, since: Instant::now(), limit };
        if retiring.generation.is_quiet() {
            retiring.end();
        } else {
            // Another generation may have the board by the time that this one ends.
            self.0.push(Retiring { generation: retiring.generation.hidden(), ..retiring });
        }
    }

    /// Ends a generation even if a call is still inside it.
    pub(super) fn end_now(generation: Generation, reason: &'static str, limit: Duration) {
        generation.wait_until_quiet(BRIEFLY.min(limit));
        Retiring { generation, reason, since: Instant::now(), limit }.end();
    }

    /// Ends the generations whose last call has returned, or has had its time.
    pub(super) fn tend(&mut self) {
        let is_due = |it: &mut Retiring| it.generation.is_quiet() || it.since.elapsed() >= it.limit;
        self.0.extract_if(.., is_due).for_each(Retiring::end);
    }

    /// Ends them all, for the host's end.
    pub(super) fn finish(&mut self) {
        for retiring in self.0.drain(..) {
            retiring.generation.wait_until_quiet(BRIEFLY);
            retiring.end();
        }
    }
}

impl Retiring {
    fn end(self) {
        let Self { mut generation, reason, limit, .. } = self;
        if generation.state == State::Running {
            let stopped = generation.step(Step::Stop, reason, |generation| {
                generation.check_quiet()?;
                let instance = generation.guard();
                TimeLimit::new(limit).run("stopping", move |watch| instance.stop(watch.flag()))
            });
            if let Err(error) = stopped {
                generation.emit(EventKind::Error { error });
            }
        }
        if generation.state != State::Discovered {
            generation.unload("", limit);
        }
    }
}
