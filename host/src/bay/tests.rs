//! The bay's gates, ordering and release under a model checker.
//!
//! The real code runs, from the typed handles down to the ABI's tables, on a simulated device. The
//! checker picks the next thread at every lock, atomic and call into the backend, from a seed.

mod backend;
mod world;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;

use hotbay_plugin_api::{MemoryKind, entry_point};
use shuttle::scheduler::RandomScheduler;
use shuttle::{Config, FailurePersistence, MaxSteps, Runner, thread};

use super::Bay;
use crate::backend::{Image, Instance};
use crate::compute::{Accelerator, Buffer, Context, Stream};
use crate::error::{Code, Result};
use crate::observe::Swap;
use crate::time_limit::{Cancel, TimeLimit};
use backend::Simulated;
use world::{POISON, World, below, world};

const LEN: usize = 4;

/// How often the runs of one test reached each hard path.
#[derive(Debug, Default)]
struct Reached {
    cross_stream_waits: AtomicUsize,
    deferred_frees: AtomicUsize,
    reuses: AtomicUsize,
    failures: AtomicUsize,
    busy_swaps: AtomicUsize,
    failed_swaps: AtomicUsize,
    refused_calls: AtomicUsize,
}

struct Rig {
    bay: Arc<Bay>,
    context: Context,
    reached: Arc<Reached>,
}

fn started(declines_handover: bool) -> Arc<Instance> {
    let image = Image::built_in("simulated", entry_point::<Simulated>()).unwrap();
    let instance = Arc::new(Instance::create(image).unwrap());
    instance.initialize(&declines_handover.to_string(), &Cancel::default()).unwrap();
    instance.start(&Cancel::default()).unwrap();
    instance
}

/// Runs `scenario` under many schedules. After each, every rule of the ABI must have been kept, and
/// every generation and allocation must be gone. `HOTBAY_MODEL_RUNS` asks for a longer search.
fn explore(scenario: impl Fn(&Rig) + Send + Sync + 'static) -> Arc<Reached> {
    let runs = std::env::var("HOTBAY_MODEL_RUNS").map_or(150, |runs| runs.parse().unwrap());
    let mut config = Config::new();
    (config.stack_size, config.max_steps) = (1 << 20, MaxSteps::FailAfter(2_000_000));
    (config.failure_persistence, config.silence_warnings) = (FailurePersistence::None, true);
    let all = Arc::<Reached>::default();
    let reached = all.clone();
    Runner::new(RandomScheduler::new_from_seed(1, runs), config).run(move || {
        world(|world| *world = World::default());
        let (bay, first) = (Bay::new("simulated", Default::default(), || {}), started(false));
        bay.dock(first.clone(), first.devices().unwrap());
        let device = bay.all_devices().remove(0);
        let context = Accelerator::new(bay.clone(), device.clone()).create_context().unwrap();
        scenario(&Rig { bay: bay.clone(), context, reached: reached.clone() });

        // Nobody makes another call, so the poller must finish the job.
        bay.disown(Duration::MAX);
        while world(|world| world.generations.iter().any(|it| !it.is_destroyed)) {
            thread::yield_now();
        }
        reached.deferred_frees.fetch_add(device.status().deferred_frees as usize, Relaxed);
        let ended = world(std::mem::take);
        assert_eq!(ended.broken_rules, [""; 0]);
        assert!(ended.memory.iter().all(Option::is_none), "memory leaked");
        reached.cross_stream_waits.fetch_add(ended.cross_stream_waits, Relaxed);
        reached.failures.fetch_add(ended.failures, Relaxed);
    });
    all
}

#[track_caller]
fn assert_reached(paths: &[&AtomicUsize]) {
    assert!(paths.iter().all(|count| count.load(Relaxed) >= 10), "{paths:?}");
}

impl Rig {
    /// Swaps as a keeper does, and has the generation that does not serve unloaded.
    fn swap(&self, drain: &TimeLimit) -> Result<Swap> {
        let (old, next) = (self.bay.serving()?.instance().clone(), started(below(4) == 0));
        let listing = next.devices().unwrap();
        let (swapped, _) = self.bay.swap(&next, listing, None, &TimeLimit::endless(), drain);
        match &swapped {
            Ok(swap) => self.reached.busy_swaps.fetch_add(swap.busy_streams.min(1), Relaxed),
            Err(_) => self.reached.failed_swaps.fetch_add(1, Relaxed),
        };
        if swapped.is_ok() { old } else { next }.unload();
        swapped
    }

    /// Makes random calls on three streams and three buffers, and checks every read against what
    /// the same calls would give one after another. `None` stands for the result of failed work.
    fn play(&self, weights: &Buffer<u32>, may_fail: bool) {
        let stream = || self.context.create_stream().unwrap();
        let buffer = || (self.context.alloc_zeroed::<u32>(LEN).unwrap(), [Some(0); LEN]);
        let (mut streams, mut buffers) = ([(); 3].map(|()| stream()), [(); 3].map(|()| buffer()));
        let mut has_failed = false;
        let check = |read: Result<Vec<u32>>, expected: &[Option<u32>], has_failed: bool| match read
        {
            Ok(values) => assert_eq!(values.into_iter().map(Some).collect::<Vec<_>>(), expected),
            Err(error) => assert!(has_failed && *error.code() == Code::BACKEND_FAULT, "{error}"),
        };
        for value in 1..=14 {
            let (on, start) = (&mut streams[below(3)], below(LEN));
            let range = start..start + 1 + below(LEN - start);
            buffers.rotate_left(below(3));
            let [(to, expected), (from, source), _] = &mut buffers;
            let (slice, expected) =
                (to.slice_mut(range.clone()).unwrap(), &mut expected[range.clone()]);
            match below(12) {
                0 if may_fail => {
                    on.fill(slice, POISON).unwrap();
                    (has_failed, _) = (true, expected.fill(None));
                }
                0..=2 => on.fill(slice, value).map(|()| expected.fill(Some(value))).unwrap(),
                3..=5 => {
                    on.copy(from.slice(range.clone()).unwrap(), slice).unwrap();
                    expected.copy_from_slice(&source[range]);
                }
                6 => on
                    .copy(weights.slice(range).unwrap(), slice)
                    .map(|()| expected.fill(Some(77)))
                    .unwrap(),
                7 => check(on.download(&slice), expected, has_failed),
                8 if value % 2 == 0 => buffers[0] = buffer(),
                8 => {
                    // The dropped buffer's memory comes back at once if only this stream uses it.
                    let mut scratch = self.context.alloc::<u32>(LEN).unwrap();
                    on.fill(&mut scratch, if may_fail { POISON } else { value }).unwrap();
                    has_failed |= may_fail;
                    let dropped = scratch.cell().clone();
                    drop(scratch);
                    let again = on.alloc::<u32>(LEN).unwrap();
                    let is_reused = Arc::ptr_eq(again.cell(), &dropped);
                    self.reached.reuses.fetch_add(is_reused.into(), Relaxed);
                    buffers[0].0 = again;
                    streams[below(3)].fill(&mut buffers[0].0, 0).unwrap();
                    buffers[0].1 = [Some(0); LEN];
                }
                9 => *on = stream(),
                10 => drop(on.record().unwrap()),
                _ => drop(on.synchronize_async()),
            }
        }
        for (buffer, expected) in &buffers[1..] {
            check(streams[0].download(buffer), expected, has_failed);
        }
        // Once every failure has been reported, data that is written anew is good.
        let (last, _) = &mut buffers[1];
        assert!(streams.iter().all(|stream| stream.synchronize().is_ok() || has_failed));
        streams[1].fill(&mut *last, 5).unwrap();
        assert_eq!(streams[2].download(&*last), Ok(vec![5; LEN]));
    }

    /// Runs two programs that share weights, and `meanwhile` beside them.
    fn play_two(&self, may_fail: bool, meanwhile: impl FnOnce()) {
        let loader = self.context.create_stream().unwrap();
        let mut weights = loader.alloc::<u32>(LEN).unwrap();
        loader.fill(&mut weights, 77).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| self.play(&weights, may_fail));
            scope.spawn(|| self.play(&weights, may_fail));
            meanwhile();
        });
    }
}

fn after_a_while() {
    (0..below(400)).for_each(|_| thread::yield_now());
}

#[test]
fn conflicting_work_runs_in_order_and_is_freed_after_it_across_swaps() {
    let reached = explore(|rig| {
        rig.play_two(false, || {
            for _ in 0..2 {
                after_a_while();
                rig.swap(&TimeLimit::endless()).unwrap();
            }
        });
    });
    assert_reached(&[&reached.cross_stream_waits, &reached.deferred_frees, &reached.busy_swaps]);
    assert_reached(&[&reached.reuses]);
}

#[test]
fn no_read_returns_the_result_of_failed_work() {
    let reached = explore(|rig| {
        rig.play_two(true, || {
            after_a_while();
            rig.swap(&TimeLimit::endless()).unwrap();
        });
    });
    assert_reached(&[&reached.failures, &reached.cross_stream_waits, &reached.busy_swaps]);
}

/// A stream can be idle before its work is settled, while another thread settles what it waited for.
#[test]
fn a_failure_is_told_once_and_the_stream_goes_on_whoever_settles_first() {
    let reached = explore(|rig| {
        let [first, second] = [(); 2].map(|()| rig.context.create_stream().unwrap());
        let [mut from, mut to] = [(); 2].map(|()| rig.context.alloc::<u32>(LEN).unwrap());
        for value in 0..8 {
            first.fill(&mut from, value).unwrap();
            second.copy(&from, &mut to).unwrap();
            second.fill(&mut to, POISON).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    (0..below(60)).for_each(|_| thread::yield_now());
                    first.synchronize().unwrap();
                });
                assert_eq!(*second.synchronize().unwrap_err().code(), Code::BACKEND_FAULT);
            });
            second.fill(&mut to, value).unwrap();
            assert_eq!(second.download(&to), Ok(vec![value; LEN]));
        }
    });
    assert_reached(&[&reached.failures, &reached.cross_stream_waits]);
}

#[test]
fn a_swap_that_is_cancelled_at_any_moment_loses_nothing() {
    let reached = explore(|rig| {
        let cancel = Cancel::default();
        rig.play_two(false, || {
            thread::scope(|scope| {
                scope.spawn(|| {
                    (0..below(12)).for_each(|_| after_a_while());
                    cancel.raise();
                });
                let swapped = rig.swap(&TimeLimit::until(&cancel));
                assert!(swapped.err().is_none_or(|error| *error.code() == Code::CANCELLED));
            });
        });
    });
    assert_reached(&[&reached.failed_swaps, &reached.busy_swaps]);
}

#[test]
fn a_call_that_is_abandoned_and_wakes_later_loses_nothing() {
    let reached = explore(|rig| {
        let stream = rig.context.create_stream().unwrap();
        let (doomed, _event) = (stream.upload(&[1_u32; LEN]).unwrap(), stream.record().unwrap());
        rig.play_two(false, || {
            let calls = ["describe", "adopt", "commit", "claim", "wait_stream", "wait_event"];
            let call = calls[below(calls.len())];
            world(|world| world.hang_at = Some(call));
            let _ = rig.swap(&TimeLimit::new(Duration::from_secs(2)));
            drop(doomed);
            // This one may find the first one's call still in progress.
            let _ = rig.swap(&TimeLimit::new(Duration::from_secs(2)));
        });
    });
    assert_reached(&[&reached.failed_swaps, &reached.busy_swaps]);
}

#[test]
fn views_checks_and_futures_keep_clear_of_a_handover() {
    let reached = explore(|rig| {
        let stream = rig.context.create_stream().unwrap();
        let mut pinned = rig.context.alloc_in::<u32>(MemoryKind::Pinned, LEN).unwrap();
        let is_over = Cancel::default();
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.is_raised() {
                    rig.context.accelerator().check_known_answers().unwrap();
                }
            });
            scope.spawn(|| {
                for value in 0..4 {
                    stream.fill(&mut pinned, value).unwrap();
                    if value % 2 == 0 {
                        awaited(&stream).unwrap();
                    }
                    assert_eq!(*pinned.view().unwrap(), [value; LEN]);
                }
            });
            for _ in 0..2 {
                let swapped = rig.swap(&TimeLimit::endless());
                // Only a view can fail it, if the next generation would copy.
                assert!(swapped.err().is_none_or(|error| *error.code() == Code::UNAVAILABLE));
            }
            is_over.raise();
        });
    });
    assert_reached(&[&reached.busy_swaps]);
}

fn awaited(stream: &Stream) -> Result<()> {
    let mut task = std::pin::pin!(stream.synchronize_async());
    loop {
        match task.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::yield_now(),
        }
    }
}

#[test]
fn no_call_overlaps_a_stop_or_a_start() {
    let reached = explore(|rig| {
        let stream = rig.context.create_stream().unwrap();
        let kept = stream.upload(&[9_u32; LEN]).unwrap();
        let round = || {
            let (other, mut copy) = (rig.context.create_stream()?, stream.alloc::<u32>(LEN)?);
            other.copy(&kept, &mut copy)?;
            other.record()?.wait()?;
            stream.download(&copy).map(|values| assert_eq!(values, [9; LEN]))
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                for error in (0..4).filter_map(|_| round().err()) {
                    assert_eq!(*error.code(), Code::UNAVAILABLE);
                    rig.reached.refused_calls.fetch_add(1, Relaxed);
                }
            });
            after_a_while();
            let (instance, endless) =
                (rig.bay.serving().unwrap().instance().clone(), TimeLimit::endless());
            rig.bay.suspend(&endless).unwrap();
            instance.wait_until_quiet(&endless).unwrap();
            instance.stop(&Cancel::default()).unwrap();
            rig.bay.rest();
            rig.bay.prepare_restart();
            instance.wait_until_quiet(&endless).unwrap();
            instance.start(&Cancel::default()).unwrap();
            rig.bay.resume();
        });
        round().unwrap();
    });
    assert_reached(&[&reached.refused_calls]);
}
