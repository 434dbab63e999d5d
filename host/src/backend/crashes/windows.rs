//! On Windows, no crash is remembered.

use std::path::Path;

use crate::catalog::Candidate;
use crate::config::Settings;
use crate::error::Result;

/// There is no value of this type.
pub(crate) enum CrashWatch {}

impl CrashWatch {
    pub(crate) fn new(_: &Candidate, _: &Settings) -> Result<Option<Self>> {
        Ok(None)
    }

    pub(crate) fn while_loading<T>(&self, _: &Path, _: impl FnOnce() -> T) -> T {
        match *self {}
    }

    pub(crate) fn follow(&self, _: &Candidate) {}

    pub(crate) fn end_at_exit(&self) {}

    pub(crate) fn forget_survived(&self) {}
}
