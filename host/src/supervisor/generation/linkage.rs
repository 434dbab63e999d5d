//! Whether a generation runs on its own libraries and its own statics.

use std::sync::Arc;

use super::Generation;
use crate::backend::{Conflict, Staged, conflicts, may_conflict};
use crate::catalog::{Sibling, unique_symbols};
use crate::error::{Code, Error, Result};
use crate::observe::Build;
use crate::time_limit::TimeLimit;

impl Generation {
    /// The build, as the status shows it while it serves.
    pub(in crate::supervisor) fn build(&self) -> Build {
        let foreign_libraries = self.conflicts.iter().filter_map(|it| it.foreign.clone()).collect();
        Build { foreign_libraries, ..self.candidate.plugin.build() }
    }

    fn find_conflicts(&self, staged: &Arc<Staged>, limit: &TimeLimit) -> Result<Vec<Conflict>> {
        let plugin = &self.candidate.plugin;
        // A single file's libraries are not copied with it, so they may have changed since.
        let siblings = if plugin.is_bundle() { staged.siblings() } else { plugin.siblings() };
        let mut found = if self.is_isolated() {
            let changed = siblings.iter().filter(|it| !plugin.is_bundle() && !it.is_unchanged());
            changed.map(replaced).collect()
        } else if may_conflict(siblings) {
            let (id, staged, siblings) =
                (plugin.manifest.id.clone(), staged.clone(), siblings.to_vec());
            limit.run("comparing its libraries", move |_| {
                Ok(conflicts(&id, staged.path(), &siblings))
            })?
        } else {
            Vec::new()
        };
        for Conflict { error, .. } in &mut found {
            *error = error.clone().about(plugin.subject());
        }
        Ok(found)
    }

    /// Fails if the build would run on an earlier build's library. A single file is let in all the
    /// same if it takes no other build's place, as it was in release 1.0.
    pub(super) fn check_libraries(&self, staged: &Arc<Staged>, limit: &TimeLimit) -> Result<()> {
        if self.terms.replaces_other_code || self.candidate.plugin.is_bundle() {
            let mut errors = self.find_conflicts(staged, limit)?.into_iter().map(|it| it.error);
            if let Some(error) = errors.find(|error| *error.code() == Code::RESTART_REQUIRED) {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Finds out again which libraries it runs on. Returns the warnings that are new.
    pub(in crate::supervisor) fn review_libraries(
        &mut self,
        limit: &TimeLimit,
    ) -> Result<Vec<Error>> {
        let Some(staged) = &self.staged else { return Ok(Vec::new()) };
        let found = self.find_conflicts(staged, limit)?;
        let earlier = std::mem::replace(&mut self.conflicts, found);
        let new = self.conflicts.iter().filter(|conflict| !earlier.contains(conflict));
        Ok(new.map(|conflict| conflict.error.clone()).collect())
    }

    /// The warning for C++ statics that builds in one process would share, if the build has any.
    pub(super) fn shared_statics(&self) -> Option<Error> {
        let symbols = unique_symbols(self.staged.as_ref().filter(|_| !self.is_isolated())?.path());
        let (first, count) = (symbols.first()?, symbols.len());
        let message = format!(
            "it exports C++ statics as unique symbols ({first}, {count} in all). A later build \
             would use this build's, and this build cannot be unloaded"
        );
        let help = "compile it with -fvisibility=hidden -fno-gnu-unique, and link it with \
                    -Wl,--exclude-libs,ALL or with a version script that exports only \
                    hotbay_plugin_query";
        Some(Error::new(Code::SHARED_STATICS, message, help).about(self.candidate.plugin.subject()))
    }
}

/// A worker loads what is there now, even for an earlier build that the host has gone back to.
fn replaced(sibling: &Sibling) -> Conflict {
    let message = format!("{} has been replaced since this build came", sibling.path.display());
    let help = "ship the plugin as a bundle, whose libraries are rolled back with it";
    let error = Error::new(Code::LIBRARY_CONFLICT, message, help);
    Conflict { error, foreign: Some(sibling.path.clone()) }
}
