//! Threads that keep a device busy, and check every answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use hotbay::{Accelerator, Buffer, Host, Kernel, KernelSource, Matmul, Result, Stream, args};

use crate::wait_until;

/// A new stream on the device with this id.
pub fn stream_on(host: &Host, id: &str) -> Stream {
    host.accelerators().by_id(id).unwrap().create_context().unwrap().create_stream().unwrap()
}

/// The backend's answer to a call on `stream`. An isolated backend's comes at the next wait, if it
/// has taken such a call before.
pub fn answered(stream: &Stream, queued: Result<()>) -> Result<()> {
    if crate::is_isolated_run() { queued.and_then(|()| stream.synchronize()) } else { queued }
}

const LEN: usize = 400;
/// Additions for each element in the slow kernel, which so takes a fraction of a millisecond.
const TURNS: u32 = 2000;

/// Two threads that compute on long-lived buffers, one of which they share. Each queues work that
/// takes a while, reads its result on a second stream, and drops buffers that the work still uses.
/// Now and then they compile, make streams and start threads that exit. A failed call or a wrong
/// answer fails the test.
pub struct Traffic {
    stop: Arc<AtomicBool>,
    threads: Vec<(Arc<AtomicU64>, JoinHandle<()>)>,
}

impl Traffic {
    /// Returns once both threads are computing.
    pub fn on(host: &Host, id: &str) -> Self {
        Self::start(host, id, work)
    }

    /// Traffic for a backend that has only memory.
    pub fn of_copies(host: &Host, id: &str) -> Self {
        Self::start(host, id, copy)
    }

    fn start(host: &Host, id: &str, work: Work) -> Self {
        let (accelerator, stop) =
            (host.accelerators().by_id(id).unwrap(), Arc::<AtomicBool>::default());
        let ones = Arc::new(stream_on(host, id).upload(&[1.0_f32; LEN]).unwrap());
        let spawn = |_| {
            let (accelerator, stop, rounds) =
                (accelerator.clone(), stop.clone(), Arc::<AtomicU64>::default());
            let (counter, ones) = (rounds.clone(), ones.clone());
            (rounds, thread::spawn(move || work(&accelerator, &ones, &stop, &counter).unwrap()))
        };
        let traffic = Self { threads: (0..2).map(spawn).collect(), stop };
        traffic.goes_on();
        traffic
    }

    /// Waits until each thread has done a whole round more.
    pub fn goes_on(&self) {
        for (rounds, thread) in &self.threads {
            let before = rounds.load(Relaxed);
            wait_until("traffic goes on", || {
                thread.is_finished() || rounds.load(Relaxed) > before + 1
            });
            assert!(!thread.is_finished(), "a call failed or gave a wrong answer");
        }
    }

    /// Stops the threads, and returns how many rounds they did.
    pub fn finish(mut self) -> u64 {
        self.goes_on();
        self.stop.store(true, Relaxed);
        self.threads
            .drain(..)
            .map(|(rounds, thread)| thread.join().map(|()| rounds.load(Relaxed)).unwrap())
            .sum()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

type Work = fn(&Accelerator, &Buffer<f32>, &AtomicBool, &AtomicU64) -> Result<()>;

fn copy(
    accelerator: &Accelerator,
    ones: &Buffer<f32>,
    stop: &AtomicBool,
    rounds: &AtomicU64,
) -> Result<()> {
    let stream = accelerator.create_context()?.create_stream()?;
    while !stop.load(Relaxed) {
        let mut copy = stream.alloc_zeroed::<f32>(LEN)?;
        stream.copy(ones, &mut copy)?;
        assert_eq!(stream.download(&copy)?, [1.0; LEN]);
        rounds.fetch_add(1, Relaxed);
        thread::yield_now();
    }
    Ok(())
}

fn work(
    accelerator: &Accelerator,
    ones: &Buffer<f32>,
    stop: &AtomicBool,
    rounds: &AtomicU64,
) -> Result<()> {
    let context = accelerator.create_context()?;
    // The CPU backend never runs a body with a loop inside the call, however few its elements.
    let source = KernelSource::map("out = x + i; for (u32 n = 0; n < turns; n++) out += 1");
    let source = source.scalar::<u32>("turns").input::<f32>("x").output::<f32>("out");
    // SAFETY: the body touches only its own elements.
    let compile = || unsafe { context.compile(&source) };
    let (stream, side, kernel) = (context.create_stream()?, context.create_stream()?, compile()?);
    let (mut count, mut out) = (stream.alloc_zeroed::<f32>(LEN)?, stream.alloc::<f32>(LEN)?);
    // Large enough to be whole pages, which are handed over in another way.
    let big = stream.upload(&(0..100_000).collect::<Vec<u32>>())?;
    while !stop.load(Relaxed) {
        let round = rounds.load(Relaxed);
        if round.is_multiple_of(1000) {
            stream.fill(&mut count, 0.0)?;
        }
        stream.axpy(1.0, ones, &mut count)?;
        let expected = (round % 1000 + 1) as f32;
        check([&stream, &side], &kernel, (ones, &count, &mut out), expected)?;
        let at = round as usize * 7919 % 100_000;
        assert_eq!(stream.download(big.slice(at..=at)?)?, [at as u32]);
        if round % 8 == 1 {
            let visitor = || {
                let streams = [&context.create_stream()?, &stream];
                check(streams, &compile()?, (ones, &count, &mut out), expected)
            };
            thread::scope(|scope| scope.spawn(visitor).join().unwrap())?;
        }
        rounds.store(round + 1, Relaxed);
        // Tests run side by side on few cores.
        thread::yield_now();
    }
    Ok(())
}

/// Passes a result from the first stream to the second and back, and checks it.
fn check(
    [first, second]: [&Stream; 2],
    kernel: &Kernel,
    (ones, count, out): (&Buffer<f32>, &Buffer<f32>, &mut Buffer<f32>),
    expected: f32,
) -> Result<()> {
    let (mut product, mut slow) = (first.alloc::<f32>(LEN)?, first.alloc::<f32>(LEN)?);
    first.matmul(Matmul::new(20, 20, 20), ones, count, &mut product)?;
    first.run(kernel, LEN, args![TURNS, &product, &mut slow])?;
    second.copy(&slow, &mut *out)?;
    // Most likely while the work is still queued.
    drop((product, slow));
    first.record()?.wait()?;
    let wanted: Vec<_> = (0..LEN).map(|i| 20.0 * expected + (i as u32 + TURNS) as f32).collect();
    assert_eq!(first.download(&*out)?, wanted);
    Ok(())
}
