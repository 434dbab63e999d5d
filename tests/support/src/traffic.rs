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

const LEN: usize = 400;

/// Two threads that compute on long-lived buffers, and now and then allocate, free, compile, make
/// streams and start threads that exit. A failed call or a wrong answer fails the test.
pub struct Traffic {
    stop: Arc<AtomicBool>,
    threads: Vec<(Arc<AtomicU64>, JoinHandle<()>)>,
}

impl Traffic {
    /// Returns once both threads are computing.
    pub fn on(host: &Host, id: &str) -> Self {
        let (accelerator, stop) =
            (host.accelerators().by_id(id).unwrap(), Arc::<AtomicBool>::default());
        let spawn = |_| {
            let (accelerator, stop, rounds) =
                (accelerator.clone(), stop.clone(), Arc::<AtomicU64>::default());
            let counter = rounds.clone();
            (rounds, thread::spawn(move || work(&accelerator, &stop, &counter).unwrap()))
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

fn work(accelerator: &Accelerator, stop: &AtomicBool, rounds: &AtomicU64) -> Result<()> {
    let context = accelerator.create_context()?;
    let source = KernelSource::map("out = x + i").input::<f32>("x").output::<f32>("out");
    // SAFETY: the body touches only its own elements.
    let compile = || unsafe { context.compile(&source) };
    let (stream, kernel) = (context.create_stream()?, compile()?);
    let (ones, mut count) = (stream.upload(&[1.0_f32; LEN])?, stream.alloc_zeroed::<f32>(LEN)?);
    // Large enough to be whole pages, which are handed over in another way.
    let big = stream.upload(&(0..100_000).collect::<Vec<u32>>())?;
    while !stop.load(Relaxed) {
        let round = rounds.load(Relaxed);
        if round.is_multiple_of(1000) {
            stream.fill(&mut count, 0.0)?;
        }
        stream.axpy(1.0, &ones, &mut count)?;
        let expected = (round % 1000 + 1) as f32;
        check(&stream, &kernel, (&ones, &count), expected)?;
        let at = round as usize * 7919 % 100_000;
        assert_eq!(stream.download(big.slice(at..=at)?)?, [at as u32]);
        if round % 8 == 1 {
            let visitor =
                || check(&context.create_stream()?, &compile()?, (&ones, &count), expected);
            thread::scope(|scope| scope.spawn(visitor).join().unwrap())?;
        }
        rounds.store(round + 1, Relaxed);
        // Tests run side by side on few cores.
        thread::yield_now();
    }
    Ok(())
}

fn check(
    stream: &Stream,
    kernel: &Kernel,
    (ones, count): (&Buffer<f32>, &Buffer<f32>),
    expected: f32,
) -> Result<()> {
    let (mut product, mut out) = (stream.alloc::<f32>(LEN)?, stream.alloc::<f32>(LEN)?);
    stream.matmul(Matmul::new(20, 20, 20), ones, count, &mut product)?;
    stream.run(kernel, LEN, args![&product, &mut out])?;
    // Most likely while the work is still queued.
    drop(product);
    stream.record()?.wait()?;
    let wanted: Vec<_> = (0..LEN).map(|i| 20.0 * expected + i as f32).collect();
    assert_eq!(stream.download(&out)?, wanted);
    Ok(())
}
