//! A new build's probation, and the builds to go back to meanwhile.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::catalog::{Candidate, Catalog};

/// A build that served before the present one.
#[derive(Clone)]
pub(super) struct Earlier {
    pub(super) candidate: Arc<Candidate>,
    /// Its private copy, since its file may have been overwritten. A built-in backend has none.
    pub(super) copy: Option<Arc<dyn AsRef<Path> + Send + Sync>>,
    /// The stable ids of the devices on which it passed its trial.
    pub(super) passed: Vec<String>,
}

#[derive(Default)]
pub(super) struct Probation {
    /// When the build that is on probation first served.
    since: Option<Instant>,
    /// The build before it, and if that one was itself still on probation, the last that was trusted.
    earlier: Vec<Earlier>,
}

impl Probation {
    /// A new build has begun to serve. `replaced` is the one before, if it is fit to go back to.
    pub(super) fn begin(&mut self, replaced: Option<Earlier>) {
        self.since = Some(Instant::now());
        if let Some(replaced) = replaced {
            self.earlier = [replaced].into_iter().chain(self.earlier.pop()).collect();
        }
    }

    /// The host has gone back to `candidate`, which is on probation again if it never finished it.
    pub(super) fn go_back_to(&mut self, candidate: &Candidate) {
        let index = self.earlier.iter().position(|it| it.candidate.has_code_of(candidate));
        // If it is none of the kept builds, those could not take over just now, and may yet.
        self.earlier.drain(..index.map_or(0, |index| index + 1));
        self.since = (index.is_some() && !self.earlier.is_empty()).then(Instant::now);
    }

    pub(super) fn earlier(&self) -> &[Earlier] {
        &self.earlier
    }

    pub(super) fn kept(&self, candidate: &Candidate) -> Option<&Earlier> {
        self.earlier.iter().find(|earlier| earlier.candidate.has_code_of(candidate))
    }

    /// Forgets the builds whose files the operator has removed. Overwriting one is not removing it.
    pub(super) fn forget_removed(&mut self, catalog: &Catalog) {
        self.earlier
            .retain(|it| it.candidate.plugin.path().is_none_or(|path| catalog.at(path).is_some()));
    }

    /// When a probation of this `length` ends, if there is one.
    pub(super) fn end(&self, length: Duration) -> Option<Instant> {
        self.since.map(|since| since + length)
    }

    /// Stops watching the build, and keeps the earlier ones, since a way back is still being sought.
    pub(super) fn stop_watching(&mut self) {
        self.since = None;
    }
}
