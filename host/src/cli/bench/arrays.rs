//! Ops and kernels on random arrays. Each run is waited for, and the last result is checked.

use hotbay::{Element, KernelSource, Matmul, Result, args};
use hotbay_cases::number::sample;

use super::{Figure, Setting, Work, clock, ensure_right};

/// Floats between -2 and 2.
pub fn random<T: Element>(len: usize, seed: u64) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&sample(T::TYPE, len, seed))
}

/// Compares about a thousand elements, the first and the last among them, with what they should be.
pub fn compare<T: Element + Into<f64>>(
    got: &[T],
    tolerance: f64,
    expected: impl Fn(usize) -> f64,
) -> Result<()> {
    let mut indices = (0..got.len()).step_by((got.len() / 1000) | 1).chain([got.len() - 1]);
    let is_right = indices.all(|index| (got[index].into() - expected(index)).abs() <= tolerance);
    ensure_right(is_right, "the result is wrong")
}

pub fn matmul<T: Element + Into<f64>>(setting: &Setting, side: usize) -> Result<Figure> {
    let (stream, len) = (&setting.stream, side * side);
    let (left, right) = (random::<T>(len, 1), random::<T>(len, 2));
    let (a, b, mut c) = (stream.upload(&left)?, stream.upload(&right)?, stream.alloc::<T>(len)?);
    let median = clock::median(|| {
        stream.matmul(Matmul::new(side, side, side), &a, &b, &mut c)?;
        stream.synchronize()
    })?;
    let epsilon = if size_of::<T>() == 4 { f32::EPSILON.into() } else { f64::EPSILON };
    compare(&stream.download(&c)?, 16.0 * epsilon * side as f64, |index| {
        let (row, col) = (index / side, index % side);
        (0..side).map(|k| left[row * side + k].into() * right[k * side + col].into()).sum()
    })?;
    Ok(Figure::of(median, Work::Flops(2 * len * side)))
}

pub fn sum(setting: &Setting, len: usize) -> Result<Figure> {
    let (stream, values) = (&setting.stream, random::<f32>(len, 1));
    let (x, mut out) = (stream.upload(&values)?, stream.alloc::<f32>(1)?);
    let median = clock::median(|| stream.sum(&x, &mut out).and_then(|()| stream.synchronize()))?;
    compare(&stream.download(&out)?, 0.5, |_| values.iter().copied().map(f64::from).sum())?;
    Ok(Figure::of(median, Work::Bytes(4 * len)))
}

pub fn map(setting: &Setting, len: usize) -> Result<Figure> {
    let (stream, xs, ys) = (&setting.stream, random::<f32>(len, 1), random::<f32>(len, 2));
    let source = KernelSource::map("out = a * x + tanh(y)").scalar::<f32>("a");
    let source = source.input::<f32>("x").input::<f32>("y").output::<f32>("out");
    // SAFETY: the body touches only its own element.
    let kernel = unsafe { stream.context().compile(&source) }?;
    let (x, y, mut out) = (stream.upload(&xs)?, stream.upload(&ys)?, stream.alloc::<f32>(len)?);
    let median = clock::median(|| {
        stream.run(&kernel, len, args![1.5_f32, &x, &y, &mut out])?;
        stream.synchronize()
    })?;
    compare(&stream.download(&out)?, 1e-5, |i| 1.5 * f64::from(xs[i]) + f64::from(ys[i]).tanh())?;
    Ok(Figure { work: (len > 1).then_some(Work::Bytes(12 * len)), ..median.into() })
}

pub fn axpy(setting: &Setting, len: usize) -> Result<Figure> {
    // A power of two, so that a fused multiply-add rounds as a plain one does.
    const ALPHA: f32 = 1.0 / 64.0;
    let (stream, xs, ys) = (&setting.stream, random::<f32>(len, 1), random::<f32>(len, 2));
    let (x, mut y, mut runs) = (stream.upload(&xs)?, stream.upload(&ys)?, 0);
    let median = clock::median(|| {
        runs += 1;
        stream.axpy(ALPHA, &x, &mut y).and_then(|()| stream.synchronize())
    })?;
    let expected = |i: usize| (0..runs).fold(ys[i], |y, _| ALPHA * xs[i] + y).into();
    compare(&stream.download(&y)?, 1e-5, expected)?;
    Ok(Figure::of(median, Work::Bytes(12 * len)))
}

pub fn copy(setting: &Setting, size: usize) -> Result<Figure> {
    setting.need_room(2 * size)?;
    let (stream, bytes) = (&setting.stream, random::<u8>(size, 1));
    let (from, mut to) = (stream.upload(&bytes)?, stream.alloc(size)?);
    let median = clock::median(|| stream.copy(&from, &mut to).and_then(|()| stream.synchronize()))?;
    ensure_right(stream.download(&to)? == bytes, "the copy differs")?;
    Ok(Figure::of(median, Work::Bytes(2 * size)))
}
