//! Calls from any thread, and from several at once.

use std::sync::Barrier;
use std::thread;

use hotbay::DataType;
use hotbay_cases::{large_product, noise};

use super::report::{Checked, Reporter, during, skip};
use super::rig::{Rig, each_device};
use super::session::Plugin;
use super::{devices, ops};

pub const THREADS: usize = 4;
const ROUNDS: usize = 100;
/// How many large products each stream computes, for each type.
const PRODUCTS: usize = 4;

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        bench.check("moved", moved);
        bench.check("at-once", at_once);
        bench.check("products", products);
    })
}

fn joined<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Handles are made on one thread, used on a second and destroyed on a third.
fn moved(rig: &Rig) -> Checked {
    let bytes = noise(300, 1);
    let (array, event, other) = (rig.input(&bytes, 1)?, rig.record()?, rig.beside()?);
    let used = || event.wait().and_then(|()| array.expect(&bytes)).and_then(|()| other.exercise(1));
    during("on another thread", thread::scope(|scope| joined(scope.spawn(used))))?;
    thread::scope(|scope| joined(scope.spawn(|| drop((array, event, other)))));
    Ok(())
}

/// Runs `work` on several threads at once, each with its own stream and its number.
pub fn on_own_streams(rig: &Rig, work: impl Fn(&Rig, usize) -> Checked + Sync) -> Checked {
    let start = Barrier::new(THREADS);
    let run = |own: Rig, index| {
        start.wait();
        work(&own, index)
    };
    let streams = (0..THREADS).map(|_| rig.beside()).collect::<Checked<Vec<_>>>()?;
    thread::scope(|scope| {
        let spawn = |(index, own)| scope.spawn(move || run(own, index));
        let threads: Vec<_> = streams.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().map(joined).fold(Ok(()), Result::and)
    })
}

/// Each thread makes every kind of call, and all of them read one buffer.
fn at_once(rig: &Rig) -> Checked {
    let bytes = noise(4099, 2);
    let (shared, uploaded) = (rig.input(&bytes, 1)?, rig.record()?);
    on_own_streams(rig, |own, index| {
        own.wait_for(&uploaded)?;
        let case = ops::any_case(own);
        (0..ROUNDS).try_for_each(|round| {
            own.beside()?;
            own.exercise((index * ROUNDS + round) as u64)?;
            let copy = own.output(&vec![0; bytes.len()], 1)?;
            own.copy(shared.at(0), copy.at(0), bytes.len())?;
            copy.expect(&bytes)?;
            case.iter().try_for_each(|case| ops::try_case(own, case))?;
            devices::health(own).and_then(|()| devices::metrics(own.session))
        })
    })
}

/// Large products overlap in time, so scratch space that the streams share spoils them.
fn products(rig: &Rig) -> Checked {
    if rig.session.plugin.subject.is_small {
        return skip("--small leaves out large products");
    }
    let mut found = skip("it supports no large product");
    for &input in DataType::ALL {
        let pairs = [(input, input), (input, input.widened())];
        let cases_of = |types| {
            let all = (0..THREADS * PRODUCTS).map(|index| large_product(types, index));
            all.filter(|case| ops::takes(rig, case)).collect::<Vec<_>>()
        };
        let Some(cases) = pairs.into_iter().map(cases_of).find(|it| !it.is_empty()) else {
            continue;
        };
        // Every operand is in place before any product starts, and nothing is judged before the
        // stream's last product has been queued.
        let all_placed = Barrier::new(THREADS);
        found = on_own_streams(rig, |own, index| {
            let own_cases = || cases.iter().skip(index).step_by(THREADS);
            let placed: Checked<Vec<_>> = own_cases().map(|it| ops::Placed::new(own, it)).collect();
            all_placed.wait();
            let placed = placed?;
            placed.iter().try_for_each(|placed| placed.submit()?.ok())?;
            own_cases().zip(&placed).try_for_each(|(case, placed)| during(case, placed.judge()))
        });
        if found.is_err() {
            break;
        }
    }
    found
}
