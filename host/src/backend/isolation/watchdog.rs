//! Kills a worker in which some stream's work makes no progress.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::death::Cause;
use super::life::Life;

#[derive(Default)]
pub(super) struct Watchdog {
    /// For each busy stream, its progress, and when that was first seen.
    busy: HashMap<u64, (u64, Instant)>,
}

impl Watchdog {
    /// Where streams `wait_together`, one may be held up by any other, so any progress counts for all.
    pub(super) fn look(&mut self, life: &Life, limit: Duration, wait_together: bool) {
        let (now, before) = (Instant::now(), std::mem::take(&mut self.busy));
        for (&number, track) in life.tracks.lock().iter() {
            if let Some(done) = track.progress() {
                let same = before.get(&number).filter(|(earlier, _)| *earlier == done);
                self.busy.insert(number, same.copied().unwrap_or((done, now)));
            }
        }
        let has_moved = |(number, was): (&u64, &(u64, Instant))| self.busy.get(number) != Some(was);
        if wait_together && before.iter().any(has_moved) {
            for (_, since) in self.busy.values_mut() {
                *since = now;
            }
        }
        if self.busy.values().any(|(_, since)| now - *since >= limit) {
            life.kill(Cause::Hung(format!("made no progress with its work for {limit:?}")));
        }
    }
}
