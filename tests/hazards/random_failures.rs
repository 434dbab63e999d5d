//! Random commands on several streams, with failures and swaps among them, against a model: no
//! read gives bad data, and none fails on bytes that no failure can have touched.
//!
//! The host may learn at any moment that a stream's work was good so far, or that it has failed.
//! So between the elements that must fail and those that must not lie some that may.

use std::collections::BTreeSet;
use std::ops::Range;

use hotbay::{Buffer, Matmul, MemoryKind, Result, Stream};
use hotbay_test_support::{Brake, Fixture};
use proptest::prelude::*;

use crate::lost_failures::assert_rubbish;
use crate::{Rig, seeded};

const STREAMS: usize = 3;
const BUFFERS: usize = 3;
const LEN: usize = 12;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Fail,
    Fill,
    Write,
    Copy,
    Add,
    Axpy,
    Sum,
    /// Two rows with a gap between them, added to the old result or not.
    Product {
        beta: bool,
    },
    Download,
    View,
    ViewMut,
    Synchronize,
    Brake,
    Swap,
}

#[derive(Clone, Debug)]
struct Command {
    kind: Kind,
    stream: usize,
    /// The buffer that it reads, and where.
    from: (usize, Range<usize>),
    /// Another buffer, which it writes, and where.
    to: (usize, Range<usize>),
    value: u32,
}

fn command() -> impl Strategy<Value = Command> {
    let kind = prop_oneof![
        3 => Just(Kind::Fail),
        6 => prop::sample::select(&[Kind::Fill, Kind::Fill, Kind::Write][..]),
        12 => prop::sample::select(&[Kind::Copy, Kind::Add, Kind::Axpy, Kind::Sum][..]),
        3 => any::<bool>().prop_map(|beta| Kind::Product { beta }),
        8 => Just(Kind::Download),
        2 => prop::sample::select(&[Kind::View, Kind::ViewMut][..]),
        6 => Just(Kind::Synchronize),
        3 => Just(Kind::Brake),
        1 => Just(Kind::Swap),
    ];
    let places = (0..BUFFERS, 1..BUFFERS, 0..=LEN - 5, 0..=LEN - 5, 1..=5_usize);
    (kind, 0..STREAMS, places, 1..100_u32).prop_map(|(kind, stream, places, value)| {
        let (buffer, further, from, to, len) = places;
        let len = if matches!(kind, Kind::Product { .. }) { 5 } else { len };
        let to = ((buffer + further) % BUFFERS, to..to + len);
        Command { kind, stream, from: (buffer, from..from + len), to, value }
    })
}

/// One element, as the model sees it.
#[derive(Clone, Default)]
struct Element {
    value: u32,
    /// Failed work wrote it, or something that it was computed from.
    is_bad: bool,
    /// The stretches in which it was written, or anything that its command read.
    stretches: BTreeSet<usize>,
}

/// A stretch is all that one stream does between two of the program's waits for it.
struct Model {
    buffers: [[Element; LEN]; BUFFERS],
    stretch_of: [usize; STREAMS],
    has_failed: Vec<bool>,
}

impl Model {
    fn elements(&self, (buffer, range): &(usize, Range<usize>)) -> Vec<Element> {
        self.buffers[*buffer][range.clone()].to_vec()
    }

    /// Ends a stream's stretch, and returns whether it had a failure.
    fn wait(&mut self, stream: usize) -> bool {
        let ended = std::mem::replace(&mut self.stretch_of[stream], self.has_failed.len());
        self.has_failed.push(false);
        self.has_failed[ended]
    }

    /// Applies a command that writes.
    fn write(&mut self, Command { kind, stream, from, to, value }: &Command) {
        let (x, old) = (self.elements(from), self.elements(to));
        let own = |value, is_bad| Element { value, is_bad, stretches: BTreeSet::new() };
        let plus =
            |a: &Element, b: &Element| own(a.value.wrapping_add(b.value), a.is_bad || b.is_bad);
        let times = |a: &Element, b: &Element| Element {
            value: a.value.wrapping_mul(b.value),
            ..plus(a, b)
        };
        let each = |new: &dyn Fn(usize) -> Element| (0..x.len()).map(|at| (at, new(at))).collect();
        let (written, read): (Vec<_>, _) = match *kind {
            Kind::Fail => (each(&|_| own(Fixture::RUBBISH, true)), Vec::new()),
            Kind::Fill | Kind::Write => (each(&|_| own(*value, false)), Vec::new()),
            Kind::Copy => (each(&|at| x[at].clone()), x.clone()),
            Kind::Add => (each(&|at| plus(&x[at], &x[at])), x.clone()),
            Kind::Axpy => (each(&|at| plus(&x[at], &old[at])), [&x[..], &old].concat()),
            Kind::Sum => {
                (vec![(0, x.iter().fold(own(0, false), |sum, x| plus(&sum, x)))], x.clone())
            }
            Kind::Product { beta } => {
                let places = [0, 1, 3, 4];
                let product = |at: usize| {
                    let product = times(&x[at / 3], &x[at % 3]);
                    (at, if beta { plus(&product, &old[at]) } else { product })
                };
                let added = places.iter().filter(|_| beta).map(|&at| old[at].clone());
                (places.map(product).into(), x[..2].iter().cloned().chain(added).collect())
            }
            _ => unreachable!("{kind:?} writes nothing on a stream"),
        };
        let stretch = self.stretch_of[*stream];
        self.has_failed[stretch] |= matches!(kind, Kind::Fail);
        let stretches: BTreeSet<_> =
            read.into_iter().flat_map(|element| element.stretches).chain([stretch]).collect();
        for (at, element) in written {
            let element = Element { stretches: stretches.clone(), ..element };
            self.buffers[to.0][to.1.start + at] = element;
        }
    }

    /// Judges a read, and counts it among those that had to fail or had to succeed.
    #[track_caller]
    fn judge(&self, place: &(usize, Range<usize>), read: Result<Vec<u32>>, tally: &mut Tally) {
        let elements = self.elements(place);
        let mut stretches = elements.iter().flat_map(|element| &element.stretches);
        let may_fail = stretches.any(|&stretch| self.has_failed[stretch]);
        let must_fail = elements.iter().any(|element| element.is_bad);
        tally.bad_reads += usize::from(must_fail);
        tally.clean_reads += usize::from(!may_fail && self.has_failed.contains(&true));
        match read {
            Ok(values) => {
                assert!(!must_fail, "{place:?} gave bad data: {values:?}");
                assert_eq!(values, elements.iter().map(|one| one.value).collect::<Vec<_>>());
            }
            failed => {
                assert!(may_fail, "{place:?} is clean, and gave {failed:?}");
                assert_rubbish(failed);
            }
        }
    }
}

#[derive(Debug, Default)]
struct Tally {
    bad_reads: usize,
    /// Reads that had to succeed though some work had failed.
    clean_reads: usize,
    commands_behind_a_brake: usize,
    swaps: usize,
}

/// Queues a command that writes.
fn queue(stream: &Stream, buffers: &mut [Buffer<u32>; BUFFERS], command: &Command) -> Result<()> {
    let Command { kind, from, to, value, .. } = command.clone();
    let [source, target] = buffers.get_disjoint_mut([from.0, to.0]).unwrap();
    let (x, out) = (source.slice(from.1)?, target.slice_mut(to.1)?);
    match kind {
        Kind::Fail => stream.fill(out, Fixture::RUBBISH),
        Kind::Fill => stream.fill(out, value),
        Kind::Write => stream.write(&vec![value; out.len()], out),
        Kind::Copy => stream.copy(x, out),
        Kind::Add => stream.add(x, x, out),
        Kind::Axpy => stream.axpy(1, x, out),
        Kind::Sum => stream.sum(x, out.slice(..1)?),
        Kind::Product { beta } => {
            let shape = Matmul::new(2, 1, 2).leading(1, 2, 3).beta(u8::from(beta).into());
            stream.matmul(shape, x.slice(..2)?, x.slice(..2)?, out)
        }
        _ => unreachable!("{kind:?} writes nothing on a stream"),
    }
}

fn play(rig: &Rig, commands: &[Command], tally: &mut Tally) {
    let streams = [(); STREAMS].map(|()| rig.new_stream());
    let pinned = |()| rig.stream.context().alloc_in::<u32>(MemoryKind::Pinned, LEN).unwrap();
    let mut buffers = [(); BUFFERS].map(pinned);
    let mut model = Model {
        buffers: Default::default(),
        stretch_of: std::array::from_fn(|stream| stream),
        has_failed: vec![false; STREAMS],
    };
    let synchronize = |model: &mut Model, stream: usize| match model.wait(stream) {
        true => assert_rubbish(streams[stream].synchronize()),
        false => assert_eq!(streams[stream].synchronize(), Ok(())),
    };
    let mut brakes: [Option<Brake>; STREAMS] = Default::default();
    for command @ &Command { kind, stream, ref from, value, .. } in commands {
        let waits_for_the_stream = matches!(kind, Kind::Write | Kind::Download | Kind::Synchronize);
        if waits_for_the_stream || matches!(kind, Kind::View | Kind::ViewMut | Kind::Swap) {
            brakes = Default::default();
        }
        if waits_for_the_stream {
            // Otherwise the call would return the stream's own failure in place of its result.
            synchronize(&mut model, stream);
        }
        match kind {
            Kind::Synchronize => {}
            Kind::Brake => drop(brakes[stream].replace(Brake::on(&streams[stream]))),
            Kind::Swap => tally.swaps += rig.host.reload("fix").map(|_| 1).unwrap(),
            Kind::Download => {
                let range = buffers[from.0].slice(from.1.clone()).unwrap();
                model.judge(from, streams[stream].download(range), tally);
            }
            Kind::View => {
                let read = buffers[from.0].view().map(|view| view.to_vec());
                model.judge(&(from.0, 0..LEN), read, tally);
            }
            Kind::ViewMut => {
                buffers[from.0].view_mut().unwrap().fill(value);
                model.buffers[from.0].fill(Element { value, ..Element::default() });
            }
            _ => {
                queue(&streams[stream], &mut buffers, command).unwrap();
                model.write(command);
                tally.commands_behind_a_brake += usize::from(brakes[stream].is_some());
            }
        }
    }
    drop(brakes);
    for (index, buffer) in buffers.iter().enumerate() {
        for at in 0..LEN {
            let read = rig.stream.download(buffer.slice(at..=at).unwrap());
            model.judge(&(index, at..at + 1), read, tally);
        }
    }
    (0..STREAMS).for_each(|stream| synchronize(&mut model, stream));
}

#[test]
fn reads_fail_on_all_bad_data_and_on_no_clean_data() {
    let (rig, tally) = (Rig::manual_plain(), std::cell::RefCell::<Tally>::default());
    proptest!(seeded(60), |(commands in prop::collection::vec(command(), 1..60))| {
        play(&rig, &commands, &mut tally.borrow_mut());
    });
    let Tally { bad_reads, clean_reads, commands_behind_a_brake, swaps } = *tally.borrow();
    let is_varied = bad_reads.min(clean_reads) > 100 && commands_behind_a_brake.min(swaps) > 10;
    assert!(is_varied, "{tally:?}");
}
