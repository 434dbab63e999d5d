//! Small problems whose answers are known, run through all that a device claims.
//!
//! The numbers are small and whole, so every type gives them exactly, in any order of summing.
//!
//! They are all that release 1.0 asked of a plugin, and a plugin that gives them must go on loading.
//! So they never get harder: new problems belong in `hotbay_cases`.

use std::sync::Arc;

use hotbay_plugin_api::{
    DataType, Element, KernelSource, Language, OpName, Reduction, bf16, f16, with_element,
};

use super::accelerator::Accelerator;
use super::buffer::Buffer;
use super::matmul::Matmul;
use super::private::Examinee;
use super::stream::Stream;
use crate::backend::Instance;
use crate::error::{Code, Error, Result};
use crate::observe::Reading;
use crate::time_limit::TimeLimit;

/// Odd, and long enough to reach both the vector part of a loop and its tail.
const LEN: usize = 67;

trait Whole: Element {
    fn of(value: u8) -> Self;
}

macro_rules! whole {
    ($($type:ty),*) => {$(
        impl Whole for $type {
            fn of(value: u8) -> Self {
                value as $type
            }
        }
    )*};
}
whole!(f32, f64, i8, i16, i32, i64, u8, u16, u32, u64);

impl Whole for f16 {
    fn of(value: u8) -> Self {
        value.into()
    }
}

impl Whole for bf16 {
    fn of(value: u8) -> Self {
        value.into()
    }
}

impl Accelerator {
    /// Runs small problems with known answers through everything that the device claims, and
    /// returns how many. A wrong result fails with [`Code::WRONG_ANSWER`](crate::Code).
    pub fn check_known_answers(&self) -> Result<usize> {
        let _mode = crate::float_mode::DefaultMode::enter();
        let (permit, device) = (self.bay().permit_check()?, self.device());
        let handle = permit.serving.handle_of(device)?;
        let listed = device.listed(handle);
        let instance = permit.serving.instance();
        let checked =
            Examinee { id: self.plugin(), instance, device: &listed }.check_known_answers();
        let Checked { answers, calls } = device.counted(checked)?;
        device.meter.include_calls(&calls);
        Ok(answers)
    }
}

/// A check that gave only right answers.
pub(crate) struct Checked {
    answers: usize,
    calls: Reading,
}

impl Examinee<'_> {
    /// Checks memory, every op for every type, and portable kernels, as far as the device claims
    /// them.
    pub(crate) fn check_known_answers(self) -> Result<Checked> {
        let can = &self.device.facts.capabilities;
        Checker::run(self, |checker| {
            for &data_type in &can.data_types {
                with_element!(data_type, T => checker.ops::<T>()?, else ());
            }
            if can.languages.contains(&Language::PORTABLE) && can.supports_type(DataType::F32) {
                checker.kernels()?;
            }
            Ok(())
        })
    }

    /// Checks only memory and one type's ops. It is for a device at work, which loading and
    /// unloading code could stall.
    pub(crate) fn spot_check(self) -> Result<Checked> {
        let types = &self.device.facts.capabilities.data_types;
        Checker::run(self, |checker| match types.get(&DataType::F32).or(types.first()) {
            Some(&data_type) => with_element!(data_type, T => checker.ops::<T>(), else Ok(())),
            None => Ok(()),
        })
    }

    /// Swaps the instance for `next` with a buffer on the device, and checks the buffer.
    pub(crate) fn rehearse_swap(self, next: &Arc<Instance>) -> Result<Checked> {
        Checker::run(self, |checker| {
            let values = pattern(LEN, 8, 13);
            let buffer = checker.upload::<u32>(&values)?;
            let endless = TimeLimit::endless();
            checker.stream.bay().swap(next, next.devices()?, None, &endless, &endless).0?;
            self.instance.destroy_leftovers();
            checker.expect("a handover", &buffer, values)
        })
    }
}

struct Checker {
    stream: Stream,
    /// The number of right answers so far.
    answers: usize,
}

/// `len` values below `bound`, in no simple order.
fn pattern(len: usize, seed: usize, bound: usize) -> Vec<u8> {
    (0..len).map(|index| ((index * index + 3 * index + seed) % 13 % bound) as u8).collect()
}

impl Checker {
    /// Checks the device's memory, and then runs `checks`.
    fn run(examinee: Examinee, checks: impl FnOnce(&mut Self) -> Result<()>) -> Result<Checked> {
        let (answers, device) = examinee.with_context(|context| {
            let mut checker = Self { stream: context.create_stream()?, answers: 0 };
            checker.memory().and_then(|()| checks(&mut checker))?;
            Ok((checker.answers, context.device().clone()))
        })?;
        Ok(Checked { answers, calls: device.meter.read() })
    }

    fn accelerator(&self) -> &Accelerator {
        self.stream.context().accelerator()
    }

    fn upload<T: Whole>(&self, values: &[u8]) -> Result<Buffer<T>> {
        self.stream.upload(&values.iter().map(|&value| T::of(value)).collect::<Vec<_>>())
    }

    fn expect<T: Whole>(
        &mut self,
        what: &str,
        buffer: &Buffer<T>,
        expected: impl IntoIterator<Item = u8>,
    ) -> Result<()> {
        self.answers += 1;
        let answers = self.stream.download(buffer)?.into_iter().zip(expected).enumerate();
        let mut wrong = answers.filter(|(_, (got, expected))| *got != T::of(*expected));
        let Some((index, (got, expected))) = wrong.next() else { return Ok(()) };
        let (device, data_type) = (self.accelerator().id(), T::TYPE);
        let message =
            format!("{what} of {data_type} on {device} gave {got:?} at {index}, not {expected}");
        Err(Error::new(Code::WRONG_ANSWER, message, "use another build, and tell its author"))
    }

    fn memory(&mut self) -> Result<()> {
        let values = pattern(LEN, 1, 13);
        let source = self.upload::<u32>(&values)?;
        self.expect("an upload", &source, values.clone())?;
        let mut target = self.stream.context().alloc_zeroed::<u32>(LEN)?;
        self.stream.copy(source.slice(5..25)?, target.slice_mut(1..21)?)?;
        self.stream.fill(target.slice_mut(30..33)?, 99)?;
        let mut expected = vec![0; LEN];
        expected[1..21].copy_from_slice(&values[5..25]);
        expected[30..33].fill(99);
        self.expect("a copy and a fill", &target, expected)
    }

    fn ops<T: Whole>(&mut self) -> Result<()> {
        let has = |checker: &Self, op, output| checker.accelerator().supports(&op, T::TYPE, output);
        let (a, b) = (pattern(LEN, 2, 7), pattern(LEN, 5, 5));
        let pairs = || a.iter().zip(&b);
        let (x, mut y) = (self.upload::<T>(&a)?, self.upload::<T>(&b)?);
        let mut out = self.stream.alloc_zeroed::<T>(LEN)?;
        if has(self, OpName::ADD, T::TYPE) {
            self.stream.add(&x, &y, &mut out)?;
            self.expect("add", &out, pairs().map(|(a, b)| a + b))?;
        }
        if has(self, OpName::MUL, T::TYPE) {
            self.stream.mul(&x, &y, &mut out)?;
            self.expect("mul", &out, pairs().map(|(a, b)| a * b))?;
        }
        if has(self, OpName::AXPY, T::TYPE) {
            self.stream.axpy(T::of(3), &x, &mut y)?;
            self.expect("axpy", &y, pairs().map(|(a, b)| 3 * a + b))?;
        }
        if has(self, OpName::MAX, T::TYPE) {
            let mut out = self.stream.alloc_zeroed::<T>(13)?;
            self.stream.max(x.slice(..39)?, &mut out)?;
            self.expect(
                "max",
                &out,
                a[..39].chunks(3).map(|row| row.iter().copied().fold(0, u8::max)),
            )?;
        }
        // The widened output stands in where a device offers only that.
        let output = |checker: &Self, op: OpName| {
            [T::TYPE, T::TYPE.widened()]
                .into_iter()
                .find(|&output| has(checker, op.clone(), output))
        };
        if let Some(output) = output(self, OpName::SUM) {
            with_element!(output, O => self.sum::<T, O>()?, else ());
        }
        if let Some(output) = output(self, OpName::MATMUL) {
            // A backend may take one path for a tiny product, and another for a larger one.
            for shape in [(3, 5, 4), (17, 19, 21)] {
                with_element!(output, O => self.matmul::<T, O>(shape)?, else ());
            }
        }
        Ok(())
    }

    fn sum<T: Whole, O: Whole>(&mut self) -> Result<()> {
        let values = pattern(3 * LEN, 4, 2);
        let mut out = self.stream.alloc_zeroed::<O>(3)?;
        self.stream.sum(&self.upload::<T>(&values)?, &mut out)?;
        self.expect("sum", &out, values.chunks(LEN).map(|row| row.iter().sum()))
    }

    fn matmul<T: Whole, O: Whole>(&mut self, (m, k, n): (usize, usize, usize)) -> Result<()> {
        let (a, b) = (pattern(m * k, 3, 3), pattern(k * n, 6, 3));
        let mut c = self.stream.alloc_zeroed::<O>(m * n)?;
        self.stream.matmul(
            Matmul::new(m, k, n),
            &self.upload::<T>(&a)?,
            &self.upload::<T>(&b)?,
            &mut c,
        )?;
        let dot = |index: usize| {
            (0..k).map(|inner| a[index / n * k + inner] * b[inner * n + index % n]).sum()
        };
        self.expect("matmul", &c, (0..m * n).map(dot))
    }

    fn kernels(&mut self) -> Result<()> {
        let signature =
            |source: KernelSource| source.scalar::<f32>("a").input::<f32>("x").output::<f32>("out");
        let map = signature(KernelSource::map("out = a * x + i"));
        let reduce = signature(KernelSource::reduce(Reduction::Sum, "out = a * x"));
        // SAFETY: the bodies touch only their own elements.
        let (map, reduce) = unsafe {
            (self.stream.context().compile(&map)?, self.stream.context().compile(&reduce)?)
        };
        let values = pattern(LEN, 7, 2);
        let x = self.upload::<f32>(&values)?;
        let (mut out, mut total) =
            (self.stream.alloc_zeroed::<f32>(LEN)?, self.stream.alloc_zeroed::<f32>(1)?);
        self.stream.run(&map, LEN, crate::args![3.0_f32, &x, &mut out])?;
        self.expect("a portable map", &out, values.iter().zip(0..).map(|(x, i)| 3 * x + i))?;
        self.stream.run(&reduce, LEN, crate::args![3.0_f32, &x, &mut total])?;
        self.expect("a portable reduction", &total, [3 * values.iter().sum::<u8>()])
    }
}
