//! Portable kernels: maps, gathers and reductions. Native kernels are in a module below.

mod native;

use hotbay::plugin_api::abi;
use hotbay::{DataType, KernelSource, Language, Reduction, Role};
use hotbay_cases::number::{Number, bits, compare, encode};

use super::report::{Checked, Reporter, Stop, during, skip};
use super::rig::{Array, Rig, each_device};
use super::session::{Answer, Plugin, call};

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        bench.check("map", map);
        bench.check("gather", gather);
        bench.check("types", types);
        for reduction in [Reduction::Sum, Reduction::Product, Reduction::Min, Reduction::Max] {
            bench.check(&format!("{reduction:?}").to_lowercase(), |rig| reduce(rig, reduction));
        }
        bench.check("compile-error", |rig| {
            let broken =
                KernelSource::map("out = = 1").param("out", working_type(rig)?, Role::Output);
            Kernel::build(rig, &broken)?.0.is(abi::STATUS_INVALID)
        });
        bench.check("native", native::check);
    })
}

/// A type that holds the small whole numbers of these kernels exactly.
pub fn working_type(rig: &Rig) -> Checked<DataType> {
    need_portable(rig)?;
    let fit = [DataType::F32, DataType::F64, DataType::I32, DataType::I64];
    let found = fit.into_iter().find(|&data_type| rig.can().supports_type(data_type));
    found.map_or_else(|| skip("it has none of f32, f64, i32 and i64"), Ok)
}

fn need_portable(rig: &Rig) -> Checked {
    if rig.can().languages.contains(&Language::PORTABLE) {
        Ok(())
    } else {
        skip("it claims no portable kernels")
    }
}

pub struct Kernel<'a> {
    rig: &'a Rig<'a>,
    table: abi::KernelTable,
    /// 0 if it was not built.
    handle: abi::Kernel,
}

impl<'a> Kernel<'a> {
    pub fn build(rig: &'a Rig, source: &KernelSource) -> Checked<(Answer, Self)> {
        let Some(table) = rig.session.tables().kernel else { return skip("it has no kernels") };
        let signature = serde_json::to_vec(source).expect("a signature is plain data");
        let (signature, code) = (abi::Bytes::new(&signature), abi::Bytes::new(&source.code));
        let mut handle = 0;
        let answer =
            call!(rig.session, table, compile, rig.device.handle, signature, code, &raw mut handle);
        let handle = if answer.status == abi::STATUS_OK { handle } else { 0 };
        Ok((answer, Self { rig, table, handle }))
    }

    fn new(rig: &'a Rig, source: &KernelSource) -> Checked<Self> {
        let (answer, kernel) = Self::build(rig, source)?;
        answer.ok().map(|()| kernel)
    }

    fn launch(&self, (rows, cols): (usize, usize), arguments: &[abi::Argument]) -> Checked {
        let launch = abi::Launch { rows: rows as u64, cols: cols as u64, ..Default::default() };
        self.launch_as(&launch, arguments)
    }

    fn launch_as(&self, launch: &abi::Launch, arguments: &[abi::Argument]) -> Checked {
        let (rig, first, count) = (self.rig, arguments.as_ptr(), arguments.len() as u64);
        call!(rig.session, self.table, launch, rig.stream, self.handle, launch, first, count).ok()
    }
}

impl Drop for Kernel<'_> {
    fn drop(&mut self) {
        if self.handle != 0 {
            let destroy = || call!(self.rig.session, self.table, destroy, self.handle).ok();
            self.rig.session.plugin.note(self.rig.sync().and_then(|()| destroy()));
        }
    }
}

/// An array of numbers that its type holds exactly.
struct Operand<'a> {
    array: Array<'a>,
    data_type: DataType,
    len: usize,
}

impl<'a> Operand<'a> {
    fn new(rig: &'a Rig, data_type: DataType, role: Role, values: &[f64]) -> Checked<Self> {
        let (bytes, align) = (encode(data_type, values.iter().copied()), data_type.size());
        let array =
            if role.writes() { rig.output(&bytes, align) } else { rig.input(&bytes, align) }?;
        Ok(Self { array, data_type, len: values.len() })
    }

    fn argument(&self) -> abi::Argument {
        let (data_type, len) = (self.data_type.code(), self.len as u64);
        abi::Argument { data_type, data: self.array.at(0), len, ..Default::default() }
    }

    fn expect(&self, values: impl IntoIterator<Item = f64>) -> Checked {
        let exact = |value: f64| {
            if self.data_type.is_float() {
                Number::real(value)
            } else {
                Number::Whole(value as i128)
            }
        };
        let expected: Vec<_> = values.into_iter().map(exact).collect();
        compare((self.data_type, self.data_type), &self.array.read()?, &expected, 0)
            .map_err(Stop::Failed)
    }
}

fn scalar(data_type: DataType, value: f64) -> abi::Argument {
    let scalar = bits(&encode(data_type, [value]));
    abi::Argument { data_type: data_type.code(), scalar, ..Default::default() }
}

/// `len` whole numbers below 13, in no simple order.
fn digits(len: usize) -> Vec<f64> {
    (0..len as u64).map(|index| ((index * index + 3 * index + 5) % 13) as f64).collect()
}

fn each_shape(shapes: &[(usize, usize)], case: impl Fn(usize, usize) -> Checked) -> Checked {
    shapes.iter().try_for_each(|&(rows, cols)| {
        during(format_args!("{rows} rows of {cols}"), case(rows, cols))
    })
}

fn map(rig: &Rig) -> Checked {
    let of = working_type(rig)?;
    let source = KernelSource::map("out = a * x + i; y = y + 2 * row + cols - col")
        .param("a", of, Role::Scalar)
        .param("x", of, Role::Input)
        .param("y", of, Role::InOut)
        .param("out", of, Role::Output);
    let kernel = Kernel::new(rig, &source)?;
    each_shape(&[(1, 1), (1, 67), (67, 1), (13, 37), (3, 40_009)], |rows, cols| {
        let values = digits(rows * cols);
        let operand = |role| Operand::new(rig, of, role, &values);
        let (x, y, out) = (operand(Role::Input)?, operand(Role::InOut)?, operand(Role::Output)?);
        kernel
            .launch((rows, cols), &[scalar(of, 3.0), x.argument(), y.argument(), out.argument()])?;
        let indexed = || values.iter().enumerate();
        out.expect(indexed().map(|(i, x)| 3.0 * x + i as f64))?;
        y.expect(indexed().map(|(i, y)| y + (2 * (i / cols) + cols - i % cols) as f64))
    })
}

fn gather(rig: &Rig) -> Checked {
    let of = working_type(rig)?;
    let source = KernelSource::map("out = t[(7 * i) % t_len]").param("t", of, Role::Table).param(
        "out",
        of,
        Role::Output,
    );
    let (kernel, values) = (Kernel::new(rig, &source)?, digits(11));
    let table = Operand::new(rig, of, Role::Table, &values)?;
    let out = Operand::new(rig, of, Role::Output, &[99.0; 67])?;
    kernel.launch((1, out.len), &[table.argument(), out.argument()])?;
    out.expect((0..out.len).map(|i| values[7 * i % values.len()]))
}

/// One kernel with a scalar and an array of each type that the device claims.
fn types(rig: &Rig) -> Checked {
    need_portable(rig)?;
    let (all, values) = (&rig.can().data_types, digits(67));
    let body: String = all.iter().map(|of| format!("x_{of} = a_{of} * x_{of} + 1;\n")).collect();
    let source = all.iter().fold(KernelSource::map(body), |source, &of| {
        source.param(format!("a_{of}"), of, Role::Scalar).param(format!("x_{of}"), of, Role::InOut)
    });
    let kernel = Kernel::new(rig, &source)?;
    let arrays = all.iter().map(|&of| Operand::new(rig, of, Role::InOut, &values));
    let arrays = arrays.collect::<Checked<Vec<_>>>()?;
    let arguments = arrays.iter().flat_map(|x| [scalar(x.data_type, 3.0), x.argument()]);
    kernel.launch((1, values.len()), &arguments.collect::<Vec<_>>())?;
    arrays
        .iter()
        .try_for_each(|x| during(x.data_type, x.expect(values.iter().map(|x| 3.0 * x + 1.0))))
}

fn reduce(rig: &Rig, reduction: Reduction) -> Checked {
    let of = working_type(rig)?;
    let source = KernelSource::reduce(reduction, "out = x").param("x", of, Role::Input).param(
        "out",
        of,
        Role::Output,
    );
    let kernel = Kernel::new(rig, &source)?;
    // Values that a wrong starting point would spoil, and whose result is exact in any order.
    type Rule = (fn(f64) -> f64, fn(f64, f64) -> f64, Option<f64>);
    let (spread, combine, if_empty): Rule = match reduction {
        Reduction::Sum => (|digit| digit - 5.0, |a, b| a + b, Some(0.0)),
        Reduction::Product => {
            (|digit| if digit < 4.0 { -1.0 } else { 1.0 }, |a, b| a * b, Some(1.0))
        }
        Reduction::Min => (|digit| digit + 1.0, f64::min, None),
        _ => (|digit| -digit - 1.0, f64::max, None),
    };
    let mut shapes = vec![(1, 1), (67, 1), (13, 5), (5, 67), (1, 100_003)];
    shapes.extend(if_empty.map(|_| (3, 0)));
    each_shape(&shapes, |rows, cols| {
        let values: Vec<_> = digits(rows * cols).into_iter().map(spread).collect();
        let x = Operand::new(rig, of, Role::Input, &values)?;
        let out = Operand::new(rig, of, Role::Output, &vec![99.0; rows])?;
        kernel.launch((rows, cols), &[x.argument(), out.argument()])?;
        let row =
            |row: usize| values[row * cols..][..cols].iter().copied().reduce(combine).or(if_empty);
        out.expect((0..rows).filter_map(row))
    })
}
