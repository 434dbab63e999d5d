//! The test's end of a fault that can be turned on and off.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::watchdog::Watchdog;
use crate::{Site, wait_until};

/// A file whose presence turns on a fault of the [`Fixture`](crate::Fixture). It starts off.
pub struct Switch(PathBuf);

/// Turns its [`Switch`] off when dropped. If a call waits for the hang that the switch causes, it
/// turns off after [`PATIENCE`](crate::PATIENCE) and fails the test.
#[must_use]
pub struct SwitchedOn(#[expect(dead_code)] Watchdog);

impl Switch {
    /// `name` must have no dot in it.
    pub fn new(site: &Site, name: &str) -> Self {
        Self(site.path(name))
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Turns it on for good, as suits a switch that only counts.
    pub fn left_on(self) -> Self {
        File::create(&self.0).unwrap();
        self
    }

    /// Turns it on for a fault that turns it off again.
    pub fn arm(&self) {
        File::create(&self.0).unwrap();
    }

    /// Turns it on until the result is dropped.
    pub fn on(&self) -> SwitchedOn {
        File::create(&self.0).unwrap();
        let (what, path) = (format!("the switch {}", self.0.display()), self.0.clone());
        // The site may have gone first, and the file with it.
        SwitchedOn(Watchdog::new(what, move || drop(fs::remove_file(path))))
    }

    /// How many calls it has made hang, or has counted.
    pub fn arrivals(&self) -> u64 {
        fs::metadata(self.0.with_extension("reached")).map_or(0, |file| file.len())
    }

    /// Waits for the first such call.
    #[track_caller]
    pub fn wait_for_arrival(&self) {
        wait_until(&format!("a call reaches {}", self.0.display()), || self.arrivals() > 0);
    }
}
