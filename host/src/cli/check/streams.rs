//! The order of queued work, and events.

use hotbay::plugin_api::abi;

use super::report::{Checked, Reporter, during, ensure, skip};
use super::rig::{Array, Event, Rig, each_device, same_bytes};
use super::session::{Plugin, call};

/// Large enough that work is still queued when the next call is made.
const SIZE: usize = 2 << 20;
const LINKS: u8 = 12;

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        bench.check("order", order);
        bench.check("poll", poll);
        bench.check("event", |rig| event(rig, |on| on.record()));
        bench.check("wait-for-event", |rig| wait_for_event(rig, |on| on.record()));
        bench.check("event-lifetime", |rig| event_lifetime(rig, |on| on.record()));
        // In the second round, a backend that pools its fences hands out used ones.
        bench.check("fences", |rig| {
            let round = [event, wait_for_event, event_lifetime];
            round.repeat(2).iter().try_for_each(|check| check(rig, |on| on.record_fence()))
        });
        bench.check("elapsed", elapsed);
    })
}

/// Fills and copies, each of which depends on the one before.
struct Chain<'a> {
    scratch: Array<'a>,
    result: Array<'a>,
}

impl<'a> Chain<'a> {
    fn queue(rig: &'a Rig) -> Checked<Self> {
        let zeros = vec![0; SIZE];
        let (scratch, result) = (rig.output(&zeros, 1)?, rig.output(&zeros, 1)?);
        for link in 0..LINKS {
            let start = usize::from(link);
            rig.fill(scratch.at(0), &[link + 1; 1], SIZE)?;
            rig.copy(scratch.at(0), result.at(start), SIZE - start)?;
        }
        Ok(Self { scratch, result })
    }

    /// Fails unless `bytes` are what the result holds once all has run in order.
    fn judge(bytes: &[u8]) -> Checked {
        let mut expected: Vec<_> = (1..=LINKS).collect();
        expected.resize(SIZE, LINKS);
        same_bytes(bytes, &expected)
    }
}

fn order(rig: &Rig) -> Checked {
    let chain = Chain::queue(rig)?;
    rig.fill(chain.scratch.at(0), &[0], SIZE)?;
    Chain::judge(&chain.result.read()?)
}

/// When a look says that the stream is idle, another stream sees all that it did.
fn poll(rig: &Rig) -> Checked {
    let (other, chain) = (rig.beside()?, Chain::queue(rig)?);
    while !call!(rig.session, rig.table(), stream_wait, rig.stream, 0).ok_or(abi::STATUS_PENDING)? {
        std::thread::yield_now();
    }
    during("once the stream looked idle", Chain::judge(&other.download(chain.result.at(0), SIZE)?))
}

/// Makes an event, or a fence.
type Record = for<'a> fn(&Rig<'a>) -> Checked<Event<'a>>;

fn event(rig: &Rig, record: Record) -> Checked {
    let (other, chain) = (rig.beside()?, Chain::queue(rig)?);
    let event = record(rig)?;
    while !event.has_happened(0)? {
        std::thread::yield_now();
    }
    let seen = other.download(chain.result.at(0), SIZE)?;
    during("once the event had happened", Chain::judge(&seen))?;
    ensure!(event.has_happened(0)?, "an event that had happened is pending again");
    Ok(())
}

fn wait_for_event(rig: &Rig, record: Record) -> Checked {
    let other = rig.beside()?;
    let copy = other.output(&vec![0; SIZE], 1)?;
    let chain = Chain::queue(rig)?;
    // The event is destroyed at once, which must not release the waiting stream.
    other.wait_for(&record(rig)?)?;
    other.copy(chain.result.at(0), copy.at(0), SIZE)?;
    during("a copy that waited for another stream", Chain::judge(&copy.read()?))
}

fn event_lifetime(rig: &Rig, record: Record) -> Checked {
    let event = record(&rig.beside()?)?;
    during("after its stream was destroyed", event.wait().and_then(|()| rig.wait_for(&event)))?;
    rig.exercise(1)
}

fn elapsed(rig: &Rig) -> Checked {
    if !rig.can().profiling {
        return skip("it does not claim `profiling`");
    }
    let began = std::time::Instant::now();
    let first = rig.record()?;
    let _chain = Chain::queue(rig)?;
    let last = rig.record()?;
    first.wait().and(last.wait())?;
    let most = began.elapsed().as_nanos() as i64;
    let between = |from: abi::Event, to: abi::Event| {
        let mut span = 0;
        call!(rig.session, rig.table(), event_elapsed, from, to, &raw mut span).ok().map(|()| span)
    };
    let (forward, backward) =
        (between(first.handle, last.handle)?, between(last.handle, first.handle)?);
    // A device's clock is not the host's, so only a wrong unit or sign is caught.
    ensure!(
        (1000..=2 * most).contains(&forward),
        "work that took {most} ns was timed at {forward} ns"
    );
    ensure!(backward < 0, "from a later event to an earlier one is {backward} ns, not negative");
    Ok(())
}
