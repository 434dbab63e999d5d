//! The cost of one call: an `add` of one element.

use std::sync::Barrier;
use std::time::Duration;

use hotbay::plugin_api::abi;
use hotbay::{Buffer, Code, DataType, Error, OpName, Result, Stream};

use super::{Figure, Setting, clock, ensure_right, left_out};
use crate::check::{self, Checked, Rig, Stop};

/// Calls between two looks at the clock. The work is waited for after each such batch.
pub const BATCH: u32 = 10_000;
/// Calls that one stream makes before the next takes its turn.
const BURST: u32 = 100;
const TERMS: [f32; 2] = [1.25, 2.5];
const SUM: f32 = TERMS[0] + TERMS[1];

pub fn per_call(batch: Duration) -> Figure {
    Figure { seconds: batch.as_secs_f64() / f64::from(BATCH), work: None }
}

fn upload_terms(stream: &Stream) -> Result<(Buffer<f32>, Buffer<f32>)> {
    Ok((stream.upload(&TERMS[..1])?, stream.upload(&TERMS[1..])?))
}

/// Through the public API, on `threads` threads that each have a stream and their own terms.
pub fn hosted(setting: &Setting, threads: usize) -> Result<Figure> {
    on_threads(setting, threads, None)
}

/// As [`hosted`], but all threads read one buffer of weights, which another stream uploaded.
pub fn shared_by_threads(setting: &Setting, threads: usize) -> Result<Figure> {
    on_threads(setting, threads, Some(&setting.stream.upload(&TERMS[..1])?))
}

/// The slowest thread counts.
fn on_threads(setting: &Setting, threads: usize, weights: Option<&Buffer<f32>>) -> Result<Figure> {
    let together = Barrier::new(threads);
    let caller = || {
        together.wait();
        let stream = setting.stream.context().create_stream()?;
        let (own, b) = &upload_terms(&stream)?;
        let a = weights.unwrap_or(own);
        let mut out = stream.alloc_zeroed(1)?;
        let median = clock::median(|| {
            (0..BATCH).try_for_each(|_| stream.add(a, b, &mut out))?;
            stream.synchronize()
        })?;
        ensure_right(stream.download(&out)? == [SUM], "the sum is wrong").map(|()| median)
    };
    let medians = std::thread::scope(|scope| {
        let callers: Vec<_> = (0..threads).map(|_| scope.spawn(caller)).collect();
        let ended = callers.into_iter().map(|caller| caller.join().expect("it does not panic"));
        ended.collect::<Result<Vec<_>>>()
    });
    Ok(per_call(medians?.into_iter().max().unwrap_or_default()))
}

/// On one thread, whose `count` streams take turns. All of them read the same terms, which another
/// stream uploaded, and have read them once before the clock starts.
pub fn shared_by_streams(setting: &Setting, count: usize) -> Result<Figure> {
    let (a, b) = upload_terms(&setting.stream)?;
    let reader = |_| {
        let stream = setting.stream.context().create_stream()?;
        let mut out = stream.alloc_zeroed(1)?;
        stream.add(&a, &b, &mut out)?;
        stream.synchronize().map(|()| (stream, out))
    };
    let mut readers = (0..count).map(reader).collect::<Result<Vec<_>>>()?;
    let mut turns = 0..0;
    let median = clock::median(|| {
        turns = turns.end..turns.end + (BATCH / BURST) as usize;
        for turn in turns.clone() {
            let (stream, out) = &mut readers[turn % count];
            (0..BURST).try_for_each(|_| stream.add(&a, &b, &mut *out))?;
        }
        // One wait for each turn, so that a batch has as many whatever the number of streams.
        turns.clone().try_for_each(|turn| readers[turn % count].0.synchronize())
    })?;
    for (stream, out) in &readers {
        ensure_right(stream.download(out)? == [SUM], "the sum is wrong")?;
    }
    Ok(per_call(median))
}

/// Straight through the plugin's table, on an instance of its own.
pub fn bare(setting: &Setting) -> Result<Figure> {
    if setting.common.isolate {
        return Err(left_out("a bare call cannot be isolated"));
    }
    let file = setting.file().ok_or_else(|| left_out("it needs a plugin file"))?;
    if !setting.accelerator.supports(&OpName::ADD, DataType::F32, DataType::F32) {
        return Err(left_out("the device has no add for f32"));
    }
    let stable_id = &setting.accelerator.facts().stable_id;
    let batch = check::on_bare_device(&setting.common.builder(), &file, stable_id, bare_batch);
    batch.map(per_call).map_err(into_error)
}

fn into_error(stop: Stop) -> Error {
    match stop {
        Stop::Skipped(reason) => left_out(&reason),
        Stop::Failed(cause) => Error::new(Code::BACKEND_FAULT, cause, "run `hotbay check` on it"),
    }
}

fn bare_batch(rig: &Rig) -> Checked<Duration> {
    unsafe extern "C" fn ignore(_: *mut (), _: abi::Bytes, _: abi::Bytes, _: abi::Bytes) {}
    let [a, b] = TERMS.map(|term| rig.input(&term.to_ne_bytes(), size_of::<f32>()));
    let (a, b, out) = (a?, b?, rig.output(&[0; 4], size_of::<f32>())?);
    let data_type = DataType::F32.code();
    let add = abi::BinaryDescriptor {
        flags: 0,
        data_type,
        reserved: 0,
        len: 1,
        a: a.at(0),
        b: b.at(0),
        out: out.at(0),
    };
    let run = rig.session.tables().ops.expect("the device has an op").run;
    let (instance, size) = (rig.session.instance(), size_of_val(&add) as u64);
    let sink = abi::ErrorSink { context: std::ptr::null_mut(), report: ignore };
    let median = clock::median(|| {
        let all_taken = (0..BATCH).all(|_| {
            let add = (&raw const add).cast();
            // SAFETY: the ABI's contract. The arrays are live, and only this thread has the stream.
            unsafe { run(instance, rig.stream, abi::OP_ADD, add, size, sink) == abi::STATUS_OK }
        });
        ensure_right(all_taken, "a call failed")?;
        rig.sync().map_err(into_error)
    })?;
    out.expect(&SUM.to_ne_bytes()).map(|()| median)
}
