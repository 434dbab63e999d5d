//! `run --exercise`: steady traffic whose every answer is checked against plain Rust.
//!
//! All values are small whole numbers, so every correct backend gives exactly the same results.
//!
//! Each thread has two streams. On one it checks small ops. On the other it queues copies that are
//! too large to end within the call, so that a swap finds queued work to drain, streams that wait
//! for each other, and dropped buffers that are still in use.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hotbay::{
    Accelerator, Buffer, Code, DataType, Kernel, KernelSource, Language, Matmul, OpName, Result,
    Stream, args,
};
use serde_json::json;

use crate::output::{Output, Progress, size};

const THREADS: usize = 2;
/// Elements that one round works on: a square matrix.
const SIDE: usize = 32;
const WINDOW: usize = SIDE * SIDE;
/// The most elements in one long-lived buffer.
const BUFFER: usize = 4 << 20;
/// The contents repeat with this period, a prime, so that a shifted read is noticed.
const PERIOD: usize = 8191;
/// Elements in the buffer that all threads read. Copying it is queued even on the CPU.
const SHARED: usize = 1 << 18;
/// How many copies of it each round queues.
const COPIES: usize = 8;
/// Rounds between two runs of the known answers, on a device that needs them.
const KNOWN_ANSWERS_EVERY: usize = 64;

#[derive(Default)]
pub struct Summary {
    calls: u64,
    failed: u64,
    /// Calls whose work ended with a worker. They are no failure of the program's, which goes on.
    interrupted: u64,
    wrong: u64,
    /// Reads that came while the write that they needed was still queued on another stream.
    queued: u64,
    /// Buffers that were dropped while queued work still used them.
    deferred_frees: u64,
    longest_call: Duration,
}

impl Summary {
    /// Prints it, and returns whether all was well.
    pub fn report(&self, swaps: u64, out: &Output) -> bool {
        let Self { calls, failed, interrupted, wrong, queued, deferred_frees, longest_call } =
            *self;
        let keys = json!({ "calls": calls, "failed": failed, "interrupted": interrupted, "wrong": wrong, "swaps": swaps, "queued": queued, "deferred_frees": deferred_frees, "longest_call_seconds": longest_call.as_secs_f64() });
        let plural = if swaps == 1 { "" } else { "s" };
        let crashes = if interrupted == 0 {
            String::new()
        } else {
            format!("{interrupted} interrupted by a crash, ")
        };
        out.event("summary", keys, &format!("{calls} calls, {failed} failed, {crashes}{wrong} wrong, {swaps} swap{plural}, the longest call {longest_call:.1?}; {queued} reads behind queued work, {deferred_frees} deferred frees"));
        failed == 0 && wrong == 0
    }

    fn call<T>(&mut self, call: impl FnOnce() -> Result<T>) -> Option<T> {
        let start = Instant::now();
        let result = call();
        self.longest_call = self.longest_call.max(start.elapsed());
        self.calls += 1;
        match &result {
            Ok(_) => {}
            Err(error) if *error.code() == Code::BACKEND_CRASHED => self.interrupted += 1,
            Err(error) => {
                self.failed += 1;
                if self.failed == 1 {
                    tracing::error!("a call failed: {error}");
                }
            }
        }
        result.ok()
    }

    fn check<'a>(
        &mut self,
        what: &str,
        stream: &Stream,
        buffer: impl Into<hotbay::Slice<'a, f32>>,
        expected: &[f32],
    ) -> Option<()> {
        if self.call(|| stream.download(buffer))? != expected {
            self.count_wrong(format_args!("{what} gave a wrong answer"));
        }
        Some(())
    }

    fn count_wrong(&mut self, message: impl Display) {
        self.wrong += 1;
        if self.wrong == 1 {
            tracing::error!("{message}");
        }
    }
}

pub struct Exercise {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Summary>>,
}

impl Exercise {
    /// Returns once the memory is filled and the threads are computing.
    pub fn start(accelerator: &Accelerator, resident: u64, out: &Output) -> Result<Self> {
        let each = (resident as usize / size_of::<f32>() / THREADS).max(WINDOW);
        let values: Vec<_> = (0..SHARED).map(shared_value).collect();
        let shared = Arc::new(accelerator.create_context()?.create_stream()?.upload(&values)?);
        let workers = (0..THREADS)
            .map(|index| Worker::new(accelerator, index, each, shared.clone()))
            .collect::<Result<Vec<_>>>()?;
        let exercised = workers[0].exercised();
        let stop = Arc::new(AtomicBool::new(false));
        let spawn = |worker: Worker| {
            let stop = stop.clone();
            thread::Builder::new().spawn(move || worker.run(&stop)).map_err(crate::no_thread)
        };
        let threads = workers.into_iter().map(spawn).collect::<Result<_>>();
        let threads = threads.inspect_err(|_| stop.store(true, Relaxed))?;
        let (device, bytes) = (accelerator.id(), (each * THREADS * size_of::<f32>()) as u64);
        let text = format!(
            "{THREADS} threads on {device}, {} resident: {}",
            size(bytes),
            exercised.join(", ")
        );
        let keys = json!({ "device": device, "resident_bytes": bytes, "exercised": exercised });
        out.event("exercising", keys, &text);
        Ok(Self { stop, threads })
    }

    pub fn finish(self) -> Summary {
        self.stop.store(true, Relaxed);
        let progress = Progress::new();
        progress.show("checking the resident memory");
        let parts =
            self.threads.into_iter().map(|thread| thread.join().expect("a worker does not panic"));
        parts.fold(Summary::default(), |all, part| Summary {
            calls: all.calls + part.calls,
            failed: all.failed + part.failed,
            interrupted: all.interrupted + part.interrupted,
            wrong: all.wrong + part.wrong,
            queued: all.queued + part.queued,
            deferred_frees: all.deferred_frees + part.deferred_frees,
            longest_call: all.longest_call.max(part.longest_call),
        })
    }
}

fn shared_value(index: usize) -> f32 {
    (index % PERIOD) as f32
}

struct Worker {
    stream: Stream,
    /// The stream for large copies.
    side: Stream,
    shared: Arc<Buffer<f32>>,
    /// Buffer `n` holds this from element `n % PERIOD` on.
    pattern: Vec<f32>,
    resident: Vec<Buffer<f32>>,
    /// Changed in every round, and mirrored in `expected`. A swap must carry its contents along.
    state: Buffer<f32>,
    expected: Vec<f32>,
    /// A call has failed, so `state` may have missed a change.
    is_state_unknown: bool,
    kernel: Option<Kernel>,
    /// The ops that the device has for f32.
    ops: Vec<OpName>,
    /// Those that it has only for other types. The known answers stand in for them.
    other_ops: Vec<OpName>,
}

impl Worker {
    fn new(
        accelerator: &Accelerator,
        index: usize,
        len: usize,
        shared: Arc<Buffer<f32>>,
    ) -> Result<Self> {
        let stream = accelerator.create_context()?.create_stream()?;
        let value = |n: usize| ((n % PERIOD).pow(2) / 7 + n % PERIOD + index) % 9;
        let pattern: Vec<_> =
            (0..len.min(BUFFER) + PERIOD).map(|n| value(n) as f32 - 4.0).collect();
        let progress = Progress::new();
        let fill = |(n, start): (usize, usize)| {
            progress.show(&format!(
                "filling the resident memory: {}%",
                100 * (index * len + start) / (THREADS * len)
            ));
            stream.upload(&pattern[n % PERIOD..][..(len - start).clamp(WINDOW, BUFFER)])
        };
        let resident = (0..len).step_by(BUFFER).enumerate().map(fill).collect::<Result<_>>()?;

        let can = accelerator.capabilities();
        let source = KernelSource::map("out = a * x + y")
            .scalar::<f32>("a")
            .input::<f32>("x")
            .input::<f32>("y")
            .output::<f32>("out");
        let has_kernels =
            can.languages.contains(&Language::PORTABLE) && can.supports_type(DataType::F32);
        // SAFETY: the body touches only its own elements.
        let kernel =
            has_kernels.then(|| unsafe { stream.context().compile(&source) }).transpose()?;
        let is_offered = |op: &&OpName| {
            let has = |&input: &DataType| {
                [input, input.widened()].iter().any(|&it| accelerator.supports(op, input, it))
            };
            can.data_types.iter().any(has)
        };
        let (ops, other_ops) = (can.ops.iter().filter(is_offered).cloned())
            .partition(|op| accelerator.supports(op, DataType::F32, DataType::F32));
        Ok(Self {
            state: stream.alloc_zeroed(WINDOW)?,
            expected: vec![0.0; WINDOW],
            is_state_unknown: false,
            side: stream.context().create_stream()?,
            shared,
            stream,
            pattern,
            resident,
            kernel,
            ops,
            other_ops,
        })
    }

    /// Names what each round does.
    fn exercised(&self) -> Vec<String> {
        let ops = self.ops.iter().chain(&self.other_ops).map(OpName::as_str);
        let kernels = self.kernel.iter().map(|_| "kernels");
        ["memory"].into_iter().chain(ops).chain(kernels).map(str::to_owned).collect()
    }

    fn run(mut self, stop: &AtomicBool) -> Summary {
        let mut summary = Summary::default();
        for round in 0.. {
            if self.round(round, &mut summary).is_none() {
                self.is_state_unknown = true;
                // A backend that fails at once must not turn this into a spin.
                thread::sleep(Duration::from_millis(10));
            }
            if stop.load(Relaxed) {
                break;
            }
        }
        // A crash in the last round must not hide the first buffer from the check below.
        summary.call(|| self.stream.synchronize());
        // Whole buffers are not what the longest call is meant to show.
        let longest_call = summary.longest_call;
        for (n, buffer) in self.resident.iter().enumerate() {
            summary.check(
                "resident memory",
                &self.stream,
                buffer,
                &self.pattern[n % PERIOD..][..buffer.len()],
            );
        }
        Summary { longest_call, ..summary }
    }

    /// Ends early if a call fails.
    fn round(&mut self, round: usize, summary: &mut Summary) -> Option<()> {
        self.small_ops(round, summary)?;
        if !self.other_ops.is_empty() && round.is_multiple_of(KNOWN_ANSWERS_EVERY) {
            let wrong = summary.call(|| {
                match self.stream.context().accelerator().check_known_answers() {
                    Err(error) if *error.code() == Code::WRONG_ANSWER => Ok(Some(error)),
                    checked => checked.map(|_| None),
                }
            })?;
            if let Some(error) = wrong {
                summary.count_wrong(error);
            }
        }
        self.large_copies(round, summary)
    }

    /// Needs no op and no kernel, so every device can do it.
    fn large_copies(&self, round: usize, summary: &mut Summary) -> Option<()> {
        let Self { stream, side, shared, .. } = self;
        let mut scratch = summary.call(|| side.alloc::<f32>(SHARED))?;
        let mut out = summary.call(|| stream.alloc::<f32>(WINDOW))?;
        // Each copy is shifted by another amount, so a read that comes too early is noticed.
        let last_shift = round % WINDOW;
        for shift in (last_shift..last_shift + COPIES).rev() {
            let (from, to) =
                (shared.slice(shift..).ok()?, scratch.slice_mut(..SHARED - shift).ok()?);
            summary.call(|| side.copy(from, to))?;
        }
        let start = round.wrapping_mul(104_729) % (SHARED - 2 * WINDOW);
        summary.call(|| stream.copy(scratch.slice(start..start + WINDOW)?, &mut out))?;
        summary.queued += u64::from(!summary.call(|| side.is_idle())?);
        drop(scratch);
        summary.deferred_frees += u64::from(!summary.call(|| stream.is_idle())?);
        let expected: Vec<_> = (start + last_shift..).take(WINDOW).map(shared_value).collect();
        summary.check("a copy from another stream", stream, &out, &expected)
    }

    fn small_ops(&mut self, round: usize, summary: &mut Summary) -> Option<()> {
        let Self { stream, state, expected, is_state_unknown, .. } = self;
        let n = round % self.resident.len();
        let start = round.wrapping_mul(104_729) % (self.resident[n].len() - WINDOW + 1);
        let x = self.resident[n].slice(start..start + WINDOW).ok()?;
        let values = &self.pattern[n % PERIOD + start..][..WINDOW];
        summary.check("a download", stream, x, values)?;

        if std::mem::take(is_state_unknown) || round.is_multiple_of(1000) {
            summary.call(|| stream.fill(&mut *state, 1.0))?;
            expected.fill(1.0);
        }
        if self.ops.contains(&OpName::AXPY) {
            summary.call(|| stream.axpy(2.0, x, &mut *state))?;
            expected.iter_mut().zip(values).for_each(|(y, x)| *y += 2.0 * x);
        }
        let mut out = summary.call(|| stream.alloc::<f32>(WINDOW))?;
        // No answer is a fraction, so an element that is left unwritten cannot be right by chance.
        summary.call(|| stream.fill(&mut out, 0.5))?;
        if let Some(kernel) = &self.kernel {
            summary.call(|| stream.run(kernel, WINDOW, args![3.0_f32, x, &*state, &mut out]))?;
            let blend: Vec<_> = values.iter().zip(&*expected).map(|(x, y)| 3.0 * x + y).collect();
            summary.check("the kernel", stream, &out, &blend)?;
        }
        let pairs = || values.iter().zip(&*expected);
        if self.ops.contains(&OpName::ADD) {
            summary.call(|| stream.add(x, &*state, &mut out))?;
            summary.check("add", stream, &out, &pairs().map(|(x, y)| x + y).collect::<Vec<_>>())?;
        }
        if self.ops.contains(&OpName::MUL) {
            summary.call(|| stream.mul(x, &*state, &mut out))?;
            summary.check("mul", stream, &out, &pairs().map(|(x, y)| x * y).collect::<Vec<_>>())?;
        }
        if self.ops.contains(&OpName::MAX) {
            // In a long row of these few values, nearly every maximum would be the same.
            const ROW: usize = 4;
            summary.call(|| stream.max(x, out.slice_mut(..WINDOW / ROW)?))?;
            let greatest = |row: &[f32]| row.iter().copied().fold(f32::MIN, f32::max);
            let maxima: Vec<_> = values.chunks(ROW).map(greatest).collect();
            summary.check("max", stream, out.slice(..WINDOW / ROW).ok()?, &maxima)?;
        }
        if self.ops.contains(&OpName::MATMUL) {
            summary.call(|| stream.matmul(Matmul::new(SIDE, SIDE, SIDE), x, x, &mut out))?;
            let dot = |at: usize| {
                (0..SIDE).map(|k| values[at / SIDE * SIDE + k] * values[k * SIDE + at % SIDE]).sum()
            };
            summary.check("matmul", stream, &out, &(0..WINDOW).map(dot).collect::<Vec<_>>())?;
        }
        if self.ops.contains(&OpName::SUM) {
            summary.call(|| stream.sum(x, out.slice_mut(..SIDE)?))?;
            let sums: Vec<f32> = values.chunks(SIDE).map(|row| row.iter().sum()).collect();
            summary.check("sum", stream, out.slice(..SIDE).ok()?, &sums)?;
        }
        summary.check("a long-lived buffer", stream, &*state, expected)
    }
}
