//! Calls from any thread, and from several at once.

use std::sync::Barrier;
use std::thread;

use super::number::noise;
use super::report::{Checked, Reporter, during};
use super::rig::{Rig, each_device};
use super::session::Plugin;
use super::{devices, ops};

const THREADS: u64 = 4;
const ROUNDS: u64 = 100;

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        bench.check("moved", moved);
        bench.check("at-once", at_once);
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

/// Each thread has its own stream, and all of them read one buffer.
fn at_once(rig: &Rig) -> Checked {
    let bytes = noise(4099, 2);
    let (shared, uploaded) = (rig.input(&bytes, 1)?, rig.record()?);
    let start = Barrier::new(THREADS as usize);
    let work = |index: u64| {
        start.wait();
        let own = rig.beside()?;
        own.wait_for(&uploaded)?;
        let case = ops::any_case(&own);
        (0..ROUNDS).try_for_each(|round| {
            own.exercise(index * ROUNDS + round)?;
            let copy = own.output(&vec![0; bytes.len()], 1)?;
            own.copy(shared.at(0), copy.at(0), bytes.len())?;
            copy.expect(&bytes)?;
            case.iter().try_for_each(|(op, types, case)| op.try_case(&own, *types, &**case))?;
            devices::health(&own).and_then(|()| devices::metrics(own.session))
        })
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(joined).fold(Ok(()), Result::and)
    })
}
