//! How often a benchmark is repeated, and which time counts.

use std::time::{Duration, Instant};

use hotbay::Result;

/// Runs in this first stretch are not counted: they touch pages and wake threads.
const WARM_UP: Duration = Duration::from_millis(100);
const SHORTEST: Duration = Duration::from_millis(400);
const RUNS: usize = 21;
/// A slow device stops after this long, once it has made [`FEWEST_RUNS`].
const LONGEST: Duration = Duration::from_secs(5);
const FEWEST_RUNS: usize = 3;

/// The median of the times that `run` reports.
pub fn median_of(mut run: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    let start = Instant::now();
    while run().map(|_| start.elapsed() < WARM_UP)? {}
    let (start, mut times) = (Instant::now(), Vec::new());
    let is_enough = |runs: usize, spent: Duration| {
        (runs >= RUNS && spent >= SHORTEST) || (runs >= FEWEST_RUNS && spent >= LONGEST)
    };
    while !is_enough(times.len(), start.elapsed()) {
        times.push(run()?);
    }
    times.sort();
    Ok(times[times.len() / 2])
}

pub fn time(run: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    run().map(|()| start.elapsed())
}

/// The median time that `run` takes.
pub fn median(mut run: impl FnMut() -> Result<()>) -> Result<Duration> {
    median_of(|| time(&mut run))
}
