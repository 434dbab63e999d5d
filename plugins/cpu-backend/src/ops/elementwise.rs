//! Add, mul and axpy.

use std::ops::Range;

use hotbay_plugin_api::{Axpy, Binary, Error, Result};

use super::number::{Arithmetic, Number};
use super::vectorized;
use crate::memory::Place;
use crate::stream::Stream;

/// Elements that one worker takes at a time.
const PIECE: usize = 1 << 16;
/// Below this many elements, choosing the vector instructions costs more than they save.
const VECTORS_FROM: usize = 32;

#[inline(always)]
fn submit(
    stream: &mut Stream,
    len: usize,
    work: impl Fn(Range<usize>) + Send + Sync + 'static,
) -> Result<()> {
    if len < VECTORS_FROM && stream.is_idle() {
        work(0..len);
        return Ok(());
    }
    submit_vectorized(stream, len, work)
}

/// Kept out of line, so that a tiny op does not pay for this function's frame.
#[inline(never)]
fn submit_vectorized(
    stream: &mut Stream,
    len: usize,
    work: impl Fn(Range<usize>) + Send + Sync + 'static,
) -> Result<()> {
    stream.submit(len / 4, move |workers| {
        workers.split(len, PIECE, |range| {
            vectorized(
                #[inline(always)]
                || work(range),
            )
        })
    })
}

#[inline]
pub(super) fn binary<T: Number>(
    stream: &mut Stream,
    op: Binary<Place>,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Send + Sync + 'static,
) -> Result<()> {
    submit(
        stream,
        op.len,
        #[inline(always)]
        move |range| {
            // SAFETY: see `Place`. The output overlaps no input, and each range has one worker.
            let (a, b, out) = unsafe {
                (
                    op.a.slice::<T>(range.clone()),
                    op.b.slice::<T>(range.clone()),
                    op.out.slice_mut::<T>(range),
                )
            };
            for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
                *out = T::narrow(combine(a.widen(), b.widen()));
            }
        },
    )
}

#[inline]
pub(super) fn axpy<T: Number>(stream: &mut Stream, op: Axpy<Place>) -> Result<()> {
    let alpha =
        op.alpha.get::<T>().ok_or_else(|| Error::invalid("alpha has another type"))?.widen();
    submit(
        stream,
        op.len,
        #[inline(always)]
        move |range| {
            // SAFETY: see `Place`. `y` does not overlap `x`, and each range has one worker.
            let (x, y) = unsafe { (op.x.slice::<T>(range.clone()), op.y.slice_mut::<T>(range)) };
            for (y, x) in y.iter_mut().zip(x) {
                *y = T::narrow(alpha.times(x.widen()).plus(y.widen()));
            }
        },
    )
}
