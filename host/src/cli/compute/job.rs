//! One operation with its arrays read and their shapes checked.

use std::time::{Duration, Instant};

use hotbay::plugin_api::with_element;
use hotbay::{
    Buffer, Code, Criteria, DataType, Element, Error, Language, Matmul, OpName, Result, Stream,
};

use super::array::{Array, align, broadcast, common_type, count, mismatch};
use super::map::{Map, Number};
use super::{Op, Reduce, npy};

pub struct Job {
    work: Work,
    /// All of one type.
    inputs: Vec<Array>,
    result: Array,
}

enum Work {
    Matmul(Matmul),
    Add,
    Mul,
    Axpy(String),
    Sum,
    Max,
    Map(Map),
}

impl Job {
    pub fn read(op: Op) -> Result<Self> {
        let pair = |a: &std::path::Path, b| align(vec![npy::read(a)?, npy::read(b)?]);
        let (work, inputs) = match op {
            Op::Matmul { a, b } => return Self::matmul(npy::read(&a)?, npy::read(&b)?),
            Op::Call { .. } => unreachable!("a named op is no job"),
            Op::Sum(args) => return Self::reduce(Work::Sum, &args),
            Op::Max(args) => return Self::reduce(Work::Max, &args),
            Op::Add { a, b } => (Work::Add, pair(&a, &b)?),
            Op::Mul { a, b } => (Work::Mul, pair(&a, &b)?),
            Op::Axpy { alpha, x, y } => (Work::Axpy(alpha), pair(&x, &y)?),
            Op::Map { body, bindings } => {
                Map::read(body, &bindings).map(|(map, arrays)| (Work::Map(map), arrays))?
            }
        };
        let (data_type, shape) = (inputs[0].data_type, inputs[0].shape.clone());
        Self::new(work, inputs, data_type, shape)
    }

    fn new(work: Work, inputs: Vec<Array>, data_type: DataType, shape: Vec<usize>) -> Result<Self> {
        Ok(Self { work, inputs, result: Array::zeros("the result", data_type, shape)? })
    }

    fn reduce(work: Work, Reduce { x, per_row }: &Reduce) -> Result<Self> {
        let x = npy::read(x)?;
        let shape = x.shape[..if *per_row { x.shape.len().saturating_sub(1) } else { 0 }].to_vec();
        if matches!(work, Work::Max) && x.len() == 0 && count(&shape) != Some(0) {
            return Err(mismatch(
                "an empty array has no greatest element",
                &[&x],
                "give it at least one",
            ));
        }
        // NumPy sums integers in 64 bits.
        let is_widened = matches!(work, Work::Sum) && !x.data_type.is_float();
        let data_type = if is_widened { x.data_type.widened() } else { x.data_type };
        Self::new(work, vec![x], data_type, shape)
    }

    fn matmul(mut a: Array, mut b: Array) -> Result<Self> {
        let data_type = common_type(&[&a, &b])?;
        let refusal = mismatch(
            "these cannot be multiplied",
            &[&a, &b],
            "the last axis of the first must match the rows of the second",
        );
        // A vector is one row on the left and one column on the right, and the result drops that axis.
        let (a_is_vector, b_is_vector) = (a.shape.len() == 1, b.shape.len() == 1);
        a.shape.splice(..0, a_is_vector.then_some(1));
        b.shape.extend(b_is_vector.then_some(1));
        let (Some((a_batch, &[m, k])), Some((b_batch, &[rows, n]))) =
            (a.shape.split_last_chunk(), b.shape.split_last_chunk())
        else {
            return Err(refusal);
        };
        let batch = broadcast(&[a_batch, b_batch]).filter(|_| k == rows).ok_or(refusal)?;
        // One matrix is shared by the whole batch; anything else is stretched to it.
        let spread = |array: Array, rows: usize, cols: usize| match array.shape.len() {
            2 => Ok((array, 0)),
            _ => array
                .stretch(&[&batch[..], &[rows, cols]].concat())
                .map(|array| (array, rows.saturating_mul(cols))),
        };
        let ((a, a_stride), (b, b_stride)) = (spread(a, m, k)?, spread(b, k, n)?);
        let matmul = Matmul::new(m, k, n).batch(count(&batch).unwrap_or(0)).strides(
            a_stride,
            b_stride,
            m.saturating_mul(n),
        );
        let shape =
            batch.into_iter().chain((!a_is_vector).then_some(m)).chain((!b_is_vector).then_some(n));
        Self::new(Work::Matmul(matmul), vec![a, b], data_type, shape.collect())
    }

    pub fn criteria(&self) -> Criteria {
        let criteria = Criteria::new().data_type(self.inputs[0].data_type);
        let op = match self.work {
            Work::Map(_) => return criteria.language(Language::PORTABLE),
            Work::Matmul(_) => OpName::MATMUL,
            Work::Add => OpName::ADD,
            Work::Mul => OpName::MUL,
            Work::Axpy(_) => OpName::AXPY,
            Work::Sum => OpName::SUM,
            Work::Max => OpName::MAX,
        };
        criteria.op(op)
    }

    /// Returns the result, and the time of the operation alone.
    pub fn run(mut self, stream: &Stream) -> Result<(Array, Duration)> {
        let unknown =
            || Err(Error::new(Code::UNSUPPORTED, "this type is unknown", "upgrade hotbay"));
        let time =
            with_element!(self.inputs[0].data_type, T => self.run_as::<T>(stream), else unknown())?;
        Ok((self.result, time))
    }

    fn run_as<T: Number>(&mut self, stream: &Stream) -> Result<Duration> {
        let x = self
            .inputs
            .iter()
            .map(|array| array.upload::<T>(stream))
            .collect::<Result<Vec<_>>>()?;
        let result = &mut self.result;
        match &self.work {
            Work::Matmul(shape) => {
                timed::<T>(stream, result, &|out| stream.matmul(*shape, &x[0], &x[1], out))
            }
            Work::Add => timed(stream, result, &|out| stream.add(&x[0], &x[1], out)),
            Work::Mul => timed(stream, result, &|out| stream.mul(&x[0], &x[1], out)),
            Work::Axpy(alpha) => {
                let alpha = T::parse(alpha)?;
                timed(stream, result, &|out| {
                    stream.copy(&x[1], &mut *out).and_then(|()| stream.axpy(alpha, &x[0], out))
                })
            }
            Work::Sum if result.data_type == DataType::I64 => {
                timed::<i64>(stream, result, &|out| stream.sum(&x[0], out))
            }
            Work::Sum if result.data_type == DataType::U64 => {
                timed::<u64>(stream, result, &|out| stream.sum(&x[0], out))
            }
            Work::Sum => timed::<T>(stream, result, &|out| stream.sum(&x[0], out)),
            Work::Max => timed(stream, result, &|out| stream.max(&x[0], out)),
            Work::Map(map) => {
                let (kernel, cols) =
                    (map.compile::<T>(stream)?, result.shape.last().copied().unwrap_or(1));
                timed(stream, result, &|out| map.run(stream, &kernel, cols, &x, out))
            }
        }
    }
}

fn timed<O: Element>(
    stream: &Stream,
    result: &mut Array,
    op: &dyn Fn(&mut Buffer<O>) -> Result<()>,
) -> Result<Duration> {
    let mut out = stream.alloc(result.len())?;
    let start = Instant::now();
    op(&mut out)?;
    stream.synchronize()?;
    let time = start.elapsed();
    stream.read(&out, result.elements_mut()).map(|()| time)
}
