//! Times a candidate against the serving build, on the shapes that the program uses.
//!
//! The two take turns, so a busy machine slows both. Noise only ever adds time, and it must not
//! refuse a good build. So the candidate's *best* round is compared with the serving build's
//! *median* round, which understates a slowdown a little.

use std::time::{Duration, Instant};

use hotbay_cases::{Case, Problem};

use super::protocol::Stage;
use crate::compute::{Examinee, Runner};
use crate::error::Result;

/// Only the shapes that make the most work are timed.
const MOST_SHAPES: usize = 12;
/// A shape is shrunk to this [cost](Case::cost), and its time is scaled back up.
const LARGEST_SHAPE: usize = 1 << 23;
/// A small op is repeated until a round takes about this long, or has this many calls.
const ROUND: Duration = Duration::from_micros(300);
const MOST_CALLS: usize = 2000;
const FEWEST_ROUNDS: usize = 3;
/// Of two equal builds, one's best of this many rounds is behind the other's median once in 1,000.
const MOST_ROUNDS: usize = 16;
/// A shape needs no more rounds once the candidate is seen to take at most this many times as long.
const LEVEL: f64 = 1.2;

/// The seconds that the program's calls would take on each build.
#[derive(Default)]
pub(super) struct Times {
    serving: f64,
    candidate: f64,
}

impl Times {
    pub(super) fn add(&mut self, [serving, candidate]: [f64; 2], calls: f64) {
        self.serving += calls * serving;
        self.candidate += calls * candidate;
    }

    pub(super) fn slowdown(&self) -> Option<f64> {
        (self.serving > 0.0).then(|| self.candidate / self.serving)
    }
}

/// Adds one device's times to `total`. `builds` are the serving one and the candidate. `reach` is
/// told whose turn it is, so that a crash or a hang is blamed on the right one.
pub(super) fn add_times(
    [old, new]: [Examinee; 2],
    shapes: &[(Case, u64)],
    (budget, slowdown): (Duration, f64),
    reach: &dyn Fn(Stage),
    total: &mut Times,
) -> Result<()> {
    let start = Instant::now();
    let turns = [Stage::TimingServing, Stage::TimingCandidate];
    let shapes = shapes.iter().map(|&(whole, calls)| {
        let case = whole.shrunk_to(LARGEST_SHAPE);
        (case, calls as f64 * whole.cost().max(1) as f64 / case.cost().max(1) as f64)
    });
    let mut shapes: Vec<_> = shapes.collect();
    for (build, turn) in [old, new].into_iter().zip(turns.clone()) {
        reach(turn);
        shapes.retain(|(case, _)| build.supports(case));
    }
    let time_all = |contexts: [&_; 2]| {
        for (case, calls) in
            shapes.into_iter().take(MOST_SHAPES).take_while(|_| start.elapsed() < budget)
        {
            let (problem, mut runners) = (Problem::new(&case), Vec::new());
            for (context, turn) in contexts.into_iter().zip(turns.clone()) {
                reach(turn);
                let mut runner = Runner::new(context)?;
                runner.place(&problem)?;
                runners.push(runner);
            }
            let time = |side: usize, repeats| {
                reach(turns[side].clone());
                let start = Instant::now();
                runners[side].run(&case, &problem, repeats).map(|()| start.elapsed())
            };
            total.add(race(time, start + budget, slowdown)?, calls);
            // Both builds now free their buffers, and only what is surely the candidate's is blamed.
            reach(Stage::TimingServing);
        }
        Ok(())
    };
    old.with_context(|old| new.with_context(|new| time_all([old, new])))
}

/// The seconds that one call takes on the serving build and on the candidate, which `time` knows as 0
/// and 1. A `slowdown` is one that would matter.
pub(super) fn race(
    mut time: impl FnMut(usize, usize) -> Result<Duration>,
    deadline: Instant,
    slowdown: f64,
) -> Result<[f64; 2]> {
    let mut once = Duration::ZERO;
    for side in 0..2 {
        // The first call may load code, and touches fresh memory.
        time(side, 1)?;
        once = once.max(time(side, 1)?);
    }
    let repeats = (ROUND.div_duration_f64(once) as usize).clamp(1, MOST_CALLS);
    let mut rounds = [Vec::new(), Vec::new()];
    let times = loop {
        for (side, times) in rounds.iter_mut().enumerate() {
            times.push(time(side, repeats)?);
            times.sort();
        }
        let [serving, candidate] = &rounds;
        let (count, best) = (serving.len(), candidate[0]);
        let median = serving[count / 2];
        if count == MOST_ROUNDS
            || count >= FEWEST_ROUNDS && best <= median.mul_f64(slowdown.min(LEVEL))
        {
            break [median, best];
        }
        // With few rounds to go by, the serving build is taken at its worst.
        if count >= FEWEST_ROUNDS && Instant::now() >= deadline {
            break [serving[count - 1], best];
        }
    };
    Ok(times.map(|time| time.as_secs_f64() / repeats as f64))
}
