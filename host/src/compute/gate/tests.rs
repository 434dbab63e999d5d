//! The gate protocol under seeded, randomized schedules.

use std::sync::atomic::AtomicU64;
use std::sync::mpsc;
use std::thread;

use proptest::prelude::*;

use super::*;
use crate::budget::Cancel;
use crate::error::Code;

/// A stream whose queued work ends at a known time.
struct Model {
    generation: u64,
    busy_until: Instant,
}

impl Drain for Model {
    fn drain(&mut self, timeout: Duration) -> bool {
        let end = self.busy_until.min(Instant::now() + timeout);
        while Instant::now() < end {
            thread::yield_now();
        }
        self.busy_until <= Instant::now()
    }
}

#[derive(Default)]
struct Control {
    generation: u64,
    streams: Vec<Arc<Gate<Model>>>,
}

fn new_stream(control: &Gate<Control>) -> Arc<Gate<Model>> {
    let mut control = control.enter();
    let stream =
        Arc::new(Gate::new(Model { generation: control.generation, busy_until: Instant::now() }));
    control.streams.push(stream.clone());
    stream
}

/// `buffer` stands for the handles that a swap re-points outside any one stream.
fn swap(control: &Gate<Control>, buffer: &AtomicU64, budget: &Budget) -> Result<()> {
    let swapped = close(
        control,
        |control| control.streams.clone(),
        budget,
        |control, streams| {
            assert_eq!(streams.len(), control.streams.len());
            control.generation += 1;
            buffer.store(control.generation, Relaxed);
            for stream in streams {
                assert!(stream.busy_until <= Instant::now(), "swapped with work in flight");
                thread::yield_now();
                stream.generation = control.generation;
            }
        },
    );
    swapped.map(drop)
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Queue(u32),
    /// Takes the control gate from inside a stream's, as recording an event does.
    Record,
    NewStream,
    DropStream,
    Yield,
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let others =
        prop::sample::select(&[Move::Record, Move::NewStream, Move::DropStream, Move::Yield][..]);
    prop::collection::vec(prop_oneof![(0..4_u32).prop_map(Move::Queue), others], 1..24)
}

fn play(
    moves: &[Move],
    control: &Gate<Control>,
    buffer: &AtomicU64,
    streams: &mut Vec<Arc<Gate<Model>>>,
) {
    for &step in moves {
        let stream = streams.last().unwrap();
        match step {
            Move::Queue(work) => {
                let mut stream = stream.enter();
                thread::yield_now();
                assert_eq!(stream.generation, buffer.load(Relaxed), "two generations in one call");
                // Up to more than a first attempt waits for.
                let now = Instant::now();
                let end = stream.busy_until.max(now) + work * SLICE / 2;
                stream.busy_until = end.min(now + 4 * SLICE);
            }
            Move::Record => {
                let stream = stream.enter();
                assert_eq!(stream.generation, control.lock().generation);
            }
            Move::NewStream if streams.len() < 4 => streams.push(new_stream(control)),
            Move::DropStream if streams.len() > 1 => {
                control.lock().streams.retain(|other| !Arc::ptr_eq(other, stream));
                streams.pop();
            }
            _ => thread::yield_now(),
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn endless_traffic_neither_starves_a_swap_nor_sees_half_of_one(
        scripts in prop::collection::vec(moves(), 1..4),
    ) {
        let (control, buffer) = (Gate::new(Control::default()), AtomicU64::new(0));
        let done = Cancel::default();
        thread::scope(|scope| {
            for moves in &scripts {
                scope.spawn(|| {
                    let mut streams = vec![new_stream(&control)];
                    while !done.is_raised() {
                        play(moves, &control, &buffer, &mut streams);
                        thread::yield_now();
                    }
                });
            }
            let swaps = scope.spawn(|| (0..8).try_for_each(|_| {
                thread::yield_now();
                swap(&control, &buffer, &Budget::new(Duration::from_secs(60)))
            }));
            let outcome = swaps.join();
            done.raise();
            outcome.unwrap().unwrap();
        });
        prop_assert_eq!(control.lock().generation, 8);
    }
}

#[test]
fn a_call_that_never_returns_holds_back_only_its_own_stream() {
    let (control, buffer) = (Gate::new(Control::default()), AtomicU64::new(0));
    let (stuck, other) = (new_stream(&control), new_stream(&control));
    let inside = stuck.enter();
    let (give_up, (sender, outcome)) = (Cancel::default(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(|| sender.send(swap(&control, &buffer, &Budget::until(&give_up))));
        while stuck.is_clear_within(Duration::ZERO) {
            thread::yield_now();
        }
        // The swap has no deadline, so these pass only because it reopened their gates.
        (0..1000).for_each(|_| drop((other.enter(), control.enter())));
        give_up.raise();
    });
    assert_eq!(*outcome.recv().unwrap().unwrap_err().code(), Code::CANCELLED);
    drop(inside);
    assert_eq!(stuck.enter().generation, 0);
}

#[test]
fn a_stream_that_has_drained_stays_flagged_for_futures_until_the_swap_ends() {
    let (control, buffer) = (Gate::new(Control::default()), AtomicU64::new(0));
    let streams = [new_stream(&control), new_stream(&control)];
    let [first, second] = streams.each_ref().map(|stream| stream.enter());
    thread::scope(|scope| {
        scope.spawn(|| swap(&control, &buffer, &Budget::new(Duration::from_secs(60))).unwrap());
        while streams[0].is_clear_within(Duration::ZERO) || !control.is_clear_within(SLICE) {
            thread::yield_now();
        }
        drop(first);
        assert!(!streams[0].is_clear_within(20 * NOTICE));
        drop(second);
        assert!(streams[0].is_clear_within(Duration::from_secs(60)));
        assert_eq!(streams[0].enter().generation, 1);
    });
}
