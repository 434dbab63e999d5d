//! Brings everything behind a bay's gates to rest at one moment, holding calls back as little as
//! it can.
//!
//! A *round* closes every door and waits a few milliseconds for the queues to drain. If some are
//! still busy, only their doors stay closed until they have drained, and the other streams run on.
//! Then comes the next round.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::gate::{Gated, Position};
use crate::error::Result;
use crate::sync::{self, Instant, Mutex};
use crate::time_limit::{TimeLimit, Watch};

/// How long the first round may hold every call back. It doubles with each round.
const FIRST_PATIENCE: Duration = Duration::from_millis(3);
/// After this many rounds, each also allows for work as long as that which spoiled the last.
/// Otherwise long work on one new stream after another could starve the swap.
const BRIEF_ROUNDS: u32 = 3;
/// How long a task has, once a door is announced, to reach its next `await`.
const NOTICE: Duration = Duration::from_millis(10);
/// The time between two looks at the queues that are still busy.
const NAP: Duration = Duration::from_micros(250);

/// The doors that one swap or stop has moved. Any thread can [`reopen`](Self::reopen) them.
#[derive(Default)]
pub(super) struct Closing(Mutex<Doors>);

#[derive(Default)]
struct Doors {
    /// The gates of every round. A stream may leave the register while a future still waits at it.
    gates: Vec<Arc<dyn Gated>>,
    /// When the first round that succeeded began.
    at_rest_since: Option<Instant>,
    longest_hold: Duration,
    /// The doors are open for good, so a thread that was abandoned can move them no more.
    is_over: bool,
}

impl Doors {
    fn pause(&self) -> Duration {
        self.longest_hold.max(self.at_rest_since.map(|since| since.elapsed()).unwrap_or_default())
    }

    fn set<'a>(&mut self, gates: impl IntoIterator<Item = &'a Arc<dyn Gated>>, to: Position) {
        if !self.is_over {
            for gate in gates {
                self.longest_hold = self.longest_hold.max(gate.door().set(to));
            }
        }
    }
}

/// A gate that was still busy at the end of a round.
struct Laggard {
    gate: Arc<dyn Gated>,
    /// How long its door may stay closed after it has drained: about as long as it kept the swap
    /// waiting. So a stream of short requests is never held for another's long queue, while a deep
    /// queue is not let fill up again just before the others are ready.
    allowance: Duration,
    drained_at: Option<Instant>,
    is_closed: bool,
}

fn address(gate: &Arc<dyn Gated>) -> usize {
    Arc::as_ptr(gate).addr()
}

impl Closing {
    /// Returns when every door is closed and every queue has drained. The result is the number of
    /// streams that had work queued at first. After an error the caller must reopen the doors.
    ///
    /// `register` guards the making of new gates, and `list` gives all the others.
    pub(super) fn close(
        &self,
        register: &Arc<dyn Gated>,
        list: impl Fn() -> Vec<Arc<dyn Gated>>,
        limit: &TimeLimit,
        watch: &Watch,
    ) -> Result<usize> {
        let since = Instant::now();
        let proceed =
            || watch.proceed().and_then(|()| limit.check(since, "waiting for work in flight"));
        let (mut patience, mut rounds, mut busy_streams) = (FIRST_PATIENCE, 0, None);
        let mut laggards = HashMap::new();
        loop {
            // Close every door. The register's comes first, so that the list stays complete.
            let start = Instant::now();
            let gates = self.close_all(register, &list);

            // Give the queues a moment. With no work in flight, this is where it ends.
            let mut busy = gates.clone();
            busy.retain(|gate| !gate.drain(Duration::ZERO));
            let at_first = || busy.iter().filter(|gate| gate.is_stream()).count();
            let busy_streams = *busy_streams.get_or_insert_with(at_first);
            busy.retain(|gate| !drains_by(&**gate, start + patience, watch));
            if busy.is_empty() {
                self.0.lock().at_rest_since.get_or_insert(start);
                return watch.proceed().map(|()| busy_streams);
            }
            proceed()?;

            // Let all others go on, and wait for the busy ones.
            let waited = self.wait_for(busy, &gates, &mut laggards, patience, proceed)?;
            rounds += 1;
            patience *= 2;
            if rounds >= BRIEF_ROUNDS {
                patience = patience.max(waited * 3 / 2);
            }
            patience = patience.min(limit.length.saturating_sub(since.elapsed()));

            // A round that may last long is announced at the doors that are open.
            if patience > NOTICE {
                let open = gates.iter().filter(|gate| !gate.door().is_closed());
                self.0.lock().set(open, Position::Announced);
                sync::sleep(NOTICE);
            }
        }
    }

    fn close_all(
        &self,
        register: &Arc<dyn Gated>,
        list: impl Fn() -> Vec<Arc<dyn Gated>>,
    ) -> Vec<Arc<dyn Gated>> {
        let mut doors = self.0.lock();
        doors.set([register], Position::Closed);
        let mut gates = list();
        doors.set(&gates, Position::Closed);
        gates.push(register.clone());
        doors.gates.extend_from_slice(&gates);
        gates
    }

    /// Waits until every `busy` gate has drained, with only the laggards' doors closed. Returns how
    /// long that took.
    fn wait_for(
        &self,
        busy: Vec<Arc<dyn Gated>>,
        all: &[Arc<dyn Gated>],
        laggards: &mut HashMap<usize, Laggard>,
        patience: Duration,
        proceed: impl Fn() -> Result<()>,
    ) -> Result<Duration> {
        for gate in &busy {
            // Doubling makes sure that a stream which keeps spoiling rounds stays closed at last.
            let allowance = laggards.get(&address(gate)).map_or(patience, |was| was.allowance * 2);
            let laggard =
                Laggard { gate: gate.clone(), allowance, drained_at: None, is_closed: true };
            laggards.insert(address(gate), laggard);
        }
        let stays_closed = |gate: &&Arc<dyn Gated>| {
            laggards.get(&address(gate)).is_some_and(|laggard| laggard.is_closed)
        };
        self.0.lock().set(all.iter().filter(|gate| !stays_closed(gate)), Position::Open);

        // A task that is in the middle of its calls on a busy stream gets to finish them.
        self.0.lock().set(&busy, Position::Announced);
        sync::sleep(NOTICE);
        self.0.lock().set(&busy, Position::Closed);

        let since = Instant::now();
        loop {
            let mut all_drained = true;
            for laggard in laggards.values_mut().filter(|laggard| laggard.is_closed) {
                match laggard.drained_at {
                    None if laggard.gate.drain(Duration::ZERO) => {
                        laggard.allowance += since.elapsed();
                        laggard.drained_at = Some(Instant::now());
                    }
                    None => all_drained = false,
                    Some(time) if time.elapsed() > laggard.allowance => {
                        self.0.lock().set([&laggard.gate], Position::Open);
                        laggard.is_closed = false;
                    }
                    Some(_) => {}
                }
            }
            if all_drained {
                return Ok(since.elapsed());
            }
            proceed()?;
            sync::sleep(NAP);
        }
    }

    /// Opens every door, for good.
    pub(super) fn reopen(&self) {
        let mut doors = self.0.lock();
        let gates = std::mem::take(&mut doors.gates);
        doors.set(&gates, Position::Open);
        doors.longest_hold = doors.pause();
        (doors.at_rest_since, doors.is_over) = (None, true);
    }

    /// The longest that any call was held, and at least the time for which all was at rest.
    pub(super) fn pause(&self) -> Duration {
        self.0.lock().pause()
    }

    pub(super) fn is_over(&self) -> bool {
        self.0.lock().is_over
    }
}

/// Drains in slices, so that a long wait does not look like a stuck call and can be cancelled.
fn drains_by(gate: &dyn Gated, deadline: Instant, watch: &Watch) -> bool {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if gate.drain(left.min(FIRST_PATIENCE)) {
            return true;
        }
        if left.is_zero() || watch.proceed().is_err() {
            return false;
        }
    }
}
