//! Small problems whose answers are known, run through all that a device claims.
//!
//! The numbers are small and whole, so every type gives them exactly, in any order of summing.
//!
//! They are all that release 1.0 asked of a plugin, and a plugin that gives them must go on loading.
//! So they never get harder: new problems belong in `hotbay_cases`.

use std::sync::Arc;

use hotbay_plugin_api::{
    DataType, KernelSource, Language, OpName, Reduction, Role, Scalar, bf16, f16, with_element,
};

use super::accelerator::Accelerator;
use super::argument::Arg;
use super::buffer::{Buffer, Elements, Slice};
use super::matmul::Matmul;
use super::private::Examinee;
use super::stream::Stream;
use crate::backend::{Instance, OpKind};
use crate::bay::Command;
use crate::error::{Code, Error, Result};
use crate::observe::Reading;
use crate::time_limit::TimeLimit;

/// Odd, and long enough to reach both the vector part of a loop and its tail.
const LEN: usize = 67;

/// A small whole number as an element of this type.
fn element(data_type: DataType, value: u8) -> Scalar {
    match data_type {
        DataType::F16 => Scalar::new(f16::from(value)),
        DataType::Bf16 => Scalar::new(bf16::from(value)),
        DataType::I8 => Scalar::new(value as i8),
        DataType::F32 => Scalar::new(f32::from(value)),
        DataType::F64 => Scalar::new(f64::from(value)),
        DataType::I16 => Scalar::new(i16::from(value)),
        DataType::I32 => Scalar::new(i32::from(value)),
        DataType::I64 => Scalar::new(i64::from(value)),
        DataType::U16 => Scalar::new(u16::from(value)),
        DataType::U32 => Scalar::new(u32::from(value)),
        DataType::U64 => Scalar::new(u64::from(value)),
        _ => Scalar::new(value),
    }
}

/// A buffer with its type as a value. Generic checks would be compiled for every pair of types.
struct Array(Buffer<u8>, DataType);

impl Array {
    fn all(&self) -> Elements<'_> {
        let (region, data_type) = (Slice::from(&self.0).region, self.1);
        Elements { region, data_type, len: self.0.len() / data_type.size() }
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
                checker.ops(data_type)?;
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
            Some(&data_type) => checker.ops(data_type),
            None => Ok(()),
        })
    }

    /// Swaps the instance for `next` with a buffer on the device, and checks the buffer.
    pub(crate) fn rehearse_swap(self, next: &Arc<Instance>) -> Result<Checked> {
        Checker::run(self, |checker| {
            let values = pattern(LEN, 8, 13);
            let buffer = checker.upload(DataType::U32, &values)?;
            let endless = TimeLimit::endless();
            checker.stream.bay().swap(next, next.devices()?, None, &endless, &endless).0?;
            self.instance.destroy_leftovers();
            checker.expect("a handover", &buffer, &values)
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

    fn upload(&self, data_type: DataType, values: &[u8]) -> Result<Array> {
        let bytes = |&value| {
            element(data_type, value).bits().to_ne_bytes().into_iter().take(data_type.size())
        };
        Ok(Array(
            self.stream.upload(&values.iter().flat_map(bytes).collect::<Vec<_>>())?,
            data_type,
        ))
    }

    fn zeros(&self, data_type: DataType, len: usize) -> Result<Array> {
        Ok(Array(self.stream.alloc_zeroed(len * data_type.size())?, data_type))
    }

    fn expect(
        &mut self,
        what: &str,
        &Array(ref buffer, data_type): &Array,
        expected: &[u8],
    ) -> Result<()> {
        self.answers += 1;
        let bytes = self.stream.download(buffer)?;
        for (index, (got, &expected)) in bytes.chunks(data_type.size()).zip(expected).enumerate() {
            // They are compared as numbers, so that -0.0 is as right as 0.0.
            let wrong = with_element!(data_type, T => {
                let got: T = bytemuck::pod_read_unaligned(got);
                (Some(got) != element(data_type, expected).get()).then(|| format!("{got:?}"))
            }, else None);
            if let Some(got) = wrong {
                let device = self.accelerator().id();
                let message = format!(
                    "{what} of {data_type} on {device} gave {got} at {index}, not {expected}"
                );
                return Err(Error::new(
                    Code::WRONG_ANSWER,
                    message,
                    "use another build, and tell its author",
                ));
            }
        }
        Ok(())
    }

    fn memory(&mut self) -> Result<()> {
        let (values, size) = (pattern(LEN, 1, 13), size_of::<u32>());
        let source = self.upload(DataType::U32, &values)?;
        self.expect("an upload", &source, &values)?;
        let mut target = Array(self.stream.context().alloc_zeroed(LEN * size)?, DataType::U32);
        self.stream
            .copy(source.0.slice(5 * size..25 * size)?, target.0.slice_mut(size..21 * size)?)?;
        let (to, value) = (target.all().region.skip(30 * size), Scalar::new(99_u32));
        self.stream.submit(&Command::Fill { to, value, count: 3 })?;
        let mut expected = vec![0; LEN];
        expected[1..21].copy_from_slice(&values[5..25]);
        expected[30..33].fill(99);
        self.expect("a copy and a fill", &target, &expected)
    }

    fn ops(&mut self, input: DataType) -> Result<()> {
        let has = |checker: &Self, op, output| checker.accelerator().supports(&op, input, output);
        let (a, b) = (pattern(LEN, 2, 7), pattern(LEN, 5, 5));
        let of_pairs = |combine: fn(u8, u8) -> u8| -> Vec<_> {
            a.iter().zip(&b).map(|(&a, &b)| combine(a, b)).collect()
        };
        let (x, y) = (self.upload(input, &a)?, self.upload(input, &b)?);
        let out = self.zeros(input, LEN)?;
        if has(self, OpName::ADD, input) {
            self.stream.binary(OpKind::Add, x.all(), y.all(), out.all())?;
            self.expect("add", &out, &of_pairs(|a, b| a + b))?;
        }
        if has(self, OpName::MUL, input) {
            self.stream.binary(OpKind::Mul, x.all(), y.all(), out.all())?;
            self.expect("mul", &out, &of_pairs(|a, b| a * b))?;
        }
        if has(self, OpName::AXPY, input) {
            self.stream.add_scaled(element(input, 3), x.all(), y.all())?;
            self.expect("axpy", &y, &of_pairs(|a, b| 3 * a + b))?;
        }
        if has(self, OpName::MAX, input) {
            let out = self.zeros(input, 13)?;
            self.stream.reduce(OpKind::Max, Elements { len: 39, ..x.all() }, out.all())?;
            let greatest = a[..39].chunks(3).map(|row| row.iter().copied().fold(0, u8::max));
            self.expect("max", &out, &greatest.collect::<Vec<_>>())?;
        }
        // The widened output stands in where a device offers only that.
        let output = |checker: &Self, op: OpName| {
            [input, input.widened()].into_iter().find(|&output| has(checker, op.clone(), output))
        };
        if let Some(output) = output(self, OpName::SUM) {
            self.sum(input, output)?;
        }
        if let Some(output) = output(self, OpName::MATMUL) {
            // A backend may take one path for a tiny product, and another for a larger one.
            for shape in [(3, 5, 4), (17, 19, 21)] {
                self.matmul(input, output, shape)?;
            }
        }
        Ok(())
    }

    fn sum(&mut self, input: DataType, output: DataType) -> Result<()> {
        let (values, out) = (pattern(3 * LEN, 4, 2), self.zeros(output, 3)?);
        self.stream.reduce(OpKind::Sum, self.upload(input, &values)?.all(), out.all())?;
        let sums: Vec<_> = values.chunks(LEN).map(|row| row.iter().sum()).collect();
        self.expect("sum", &out, &sums)
    }

    fn matmul(
        &mut self,
        input: DataType,
        output: DataType,
        (m, k, n): (usize, usize, usize),
    ) -> Result<()> {
        let (a, b) = (pattern(m * k, 3, 3), pattern(k * n, 6, 3));
        let c = self.zeros(output, m * n)?;
        self.stream.multiply(
            Matmul::new(m, k, n),
            self.upload(input, &a)?.all(),
            self.upload(input, &b)?.all(),
            c.all(),
        )?;
        let dot = |index: usize| {
            (0..k).map(|inner| a[index / n * k + inner] * b[inner * n + index % n]).sum()
        };
        self.expect("matmul", &c, &(0..m * n).map(dot).collect::<Vec<_>>())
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
        let x = self.upload(DataType::F32, &values)?;
        let (out, total) = (self.zeros(DataType::F32, LEN)?, self.zeros(DataType::F32, 1)?);
        for (kernel, result) in [(&map, &out), (&reduce, &total)] {
            let arguments = &mut [
                3.0_f32.into(),
                Arg::range(x.all(), Role::Input),
                Arg::range(result.all(), Role::InOut),
            ];
            self.stream.run(kernel, LEN, arguments)?;
        }
        let mapped: Vec<_> = values.iter().zip(0..).map(|(x, i)| 3 * x + i).collect();
        self.expect("a portable map", &out, &mapped)?;
        self.expect("a portable reduction", &total, &[3 * values.iter().sum::<u8>()])
    }
}
