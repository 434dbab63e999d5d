//! A simulated device, whose queued work advances at random, and a record of every rule of the ABI
//! that the host breaks on it. All generations of one run share it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use shuttle::rand::{Rng, thread_rng};

/// A fill with this value fails when it runs, after writing the value.
pub(super) const POISON: u32 = 0xdead;

thread_local! {
    static WORLD: RefCell<World> = RefCell::default();
}

/// No other thread runs meanwhile, so `look` must not use a lock or an atomic.
pub(super) fn world<R>(look: impl FnOnce(&mut World) -> R) -> R {
    WORLD.with_borrow_mut(look)
}

pub(super) fn below(bound: usize) -> usize {
    thread_rng().gen_range(0..bound)
}

#[derive(Default)]
pub(super) struct World {
    pub(super) generations: Vec<Generation>,
    /// Each allocation's elements, until it is freed.
    pub(super) memory: Vec<Option<Vec<u32>>>,
    pub(super) queues: Vec<Queue>,
    /// For each event that has happened, whether the work before it failed.
    pub(super) events: Vec<Option<bool>>,
    /// The call of this name stalls once, for long enough to be abandoned.
    pub(super) hang_at: Option<&'static str>,
    pub(super) has_hung: bool,
    pub(super) broken_rules: Vec<String>,
    /// How often each hard path was reached.
    pub(super) cross_stream_waits: usize,
    pub(super) failures: usize,
}

#[derive(Default)]
pub(super) struct Generation {
    /// The names of the calls in progress.
    pub(super) calls: Vec<&'static str>,
    pub(super) handles: usize,
    pub(super) declines_handover: bool,
    pub(super) is_running: bool,
    pub(super) is_destroyed: bool,
}

pub(super) struct Queue {
    pub(super) generation: usize,
    pub(super) steps: VecDeque<Step>,
    pub(super) has_failed: bool,
}

/// Allocations and events are named by their places in the [`World`].
#[derive(Clone)]
pub(super) enum Step {
    Fill { to: (usize, Range<usize>), value: u32 },
    Copy { from: (usize, Range<usize>), to: (usize, Range<usize>) },
    Signal(usize),
    After(usize),
}

impl World {
    pub(super) fn require(&mut self, holds: bool, rule: impl Into<String>) {
        if !holds {
            self.broken_rules.push(rule.into());
        }
    }

    pub(super) fn has_work(&self, generation: usize) -> bool {
        self.queues.iter().any(|queue| queue.generation == generation && !queue.steps.is_empty())
    }

    pub(super) fn elements(&mut self, (allocation, range): (usize, Range<usize>)) -> &mut [u32] {
        let is_live = self.memory[allocation].is_some();
        self.require(is_live, "memory was used after it was freed");
        &mut self.memory[allocation].get_or_insert_with(|| vec![0; range.end])[range]
    }

    /// Runs the next step of one queue, if it has one that can run.
    pub(super) fn run_one(&mut self, queue: usize) {
        let Some(step) = self.queues[queue].steps.front().cloned() else { return };
        match step {
            Step::After(event) if self.events[event].is_none() => return,
            Step::After(_) => {}
            Step::Signal(event) => self.events[event] = Some(self.queues[queue].has_failed),
            Step::Fill { to, value } => {
                self.elements(to).fill(value);
                self.queues[queue].has_failed |= value == POISON;
                self.failures += usize::from(value == POISON);
            }
            Step::Copy { from, to } => {
                let values = self.elements(from).to_vec();
                self.elements(to).copy_from_slice(&values);
            }
        }
        self.queues[queue].steps.pop_front();
    }
}

/// Gives the device `turns` chances to run a step, each on a queue that is chosen at random.
pub(super) fn let_device_run(turns: usize) {
    for _ in 0..turns {
        let busy: Vec<_> = world(|world| {
            (0..world.queues.len()).filter(|&it| !world.queues[it].steps.is_empty()).collect()
        });
        if !busy.is_empty() {
            let queue = busy[below(busy.len())];
            world(|world| world.run_one(queue));
        }
    }
}
