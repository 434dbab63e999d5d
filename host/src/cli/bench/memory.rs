//! What the machine's memory can do with no backend in the way, on every core. The memory is the device's,
//! so that its pages are of the same size.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hotbay::{Buffer, DeviceKind, Element, MemoryKind, Result};

use super::arrays::random;
use super::{Figure, Setting, Work, clock, ensure_right, left_out};

fn filled<T: Element>(setting: &Setting, len: usize, seed: u64) -> Result<Buffer<T>> {
    if setting.accelerator.kind() != DeviceKind::Cpu {
        return Err(left_out("it measures the host's memory"));
    }
    setting.need_room(len * size_of::<T>())?;
    let mut buffer = setting.stream.context().alloc_in(MemoryKind::Pinned, len)?;
    setting.stream.write(&random(len, seed), &mut buffer).map(|()| buffer)
}

/// The length of each core's part.
fn share_of(len: usize) -> usize {
    len.div_ceil(std::thread::available_parallelism().map_or(1, usize::from))
}

/// The median time for which the jobs run together, each on a thread of its own.
fn together(jobs: Vec<impl FnMut() + Send>) -> Result<Duration> {
    let (turn, is_over) = (&Barrier::new(jobs.len() + 1), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        for mut job in jobs {
            scope.spawn(move || {
                loop {
                    turn.wait();
                    if is_over.load(Relaxed) {
                        break;
                    }
                    job();
                    turn.wait();
                }
            });
        }
        let median = clock::median(|| {
            turn.wait();
            turn.wait();
            Ok(())
        });
        is_over.store(true, Relaxed);
        turn.wait();
        median
    })
}

/// The C library's `memcpy`.
pub fn copy(setting: &Setting, size: usize) -> Result<Figure> {
    let (from, mut to) = (filled::<u8>(setting, size, 1)?, filled(setting, size, 2)?);
    let (from, mut to) = (from.view()?, to.view_mut()?);
    let parts = from.chunks(share_of(size)).zip(to.chunks_mut(share_of(size)));
    let median = together(parts.map(|(from, to)| move || to.copy_from_slice(from)).collect())?;
    ensure_right(*from == *to, "the copy differs")?;
    Ok(Figure::of(median, Work::Bytes(2 * size)))
}

/// A checksum. Each core follows four runs of memory at once, since one run leaves some bandwidth unused.
pub fn read(setting: &Setting, size: usize) -> Result<Figure> {
    let buffer = filled::<u64>(setting, size / 8, 1)?;
    let words = buffer.view()?;
    let checksum = |part: &[u64]| {
        let (lines, mut sums) = (std::hint::black_box(part).as_chunks::<8>().0, [0; 8]);
        let run = lines.len() / 4;
        for index in 0..run {
            for line in [0, 1, 2, 3].map(|it| &lines[it * run + index]) {
                sums = std::array::from_fn(|lane| sums[lane] ^ line[lane]);
            }
        }
        std::hint::black_box(sums);
    };
    let median =
        together(words.chunks(share_of(words.len())).map(|part| move || checksum(part)).collect())?;
    Ok(Figure::of(median, Work::Bytes(size)))
}
