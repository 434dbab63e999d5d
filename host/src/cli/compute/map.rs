//! `compute map`: a portable kernel whose signature comes from the command line.

use hotbay::plugin_api::with_element;
use hotbay::{Arg, Buffer, DataType, Element, Kernel, KernelSource, Result, Stream, bf16, f16};

use super::array::{Array, align};
use super::{misuse, npy};

/// An element type whose values can be typed.
pub trait Number: Element {
    fn from_text(text: &str) -> Option<Self>;
    fn to_double(self) -> f64;

    fn parse(text: &str) -> Result<Self> {
        Self::from_text(text).ok_or_else(|| {
            misuse(format!("{text} is not a value of the arrays' type, {}", Self::TYPE))
        })
    }
}

macro_rules! numbers {
    ($to_double:expr => $($type:ty),*) => {$(
        impl Number for $type {
            fn from_text(text: &str) -> Option<Self> {
                text.parse().ok()
            }
            fn to_double(self) -> f64 {
                let convert: fn(Self) -> f64 = $to_double;
                convert(self)
            }
        }
    )*};
}
numbers!(f64::from => f16, bf16, f32, f64, i8, i16, i32, u8, u16, u32);
numbers!(|value| value as f64 => i64, u64);

pub struct Map {
    body: String,
    /// Names and their values as typed.
    scalars: Vec<(String, String)>,
    /// The names of the arrays, in order.
    arrays: Vec<String>,
}

impl Map {
    /// Returns it, and its arrays with one type and shape.
    pub fn read(body: String, bindings: &[String]) -> Result<(Self, Vec<Array>)> {
        let (mut map, mut arrays) =
            (Self { body, scalars: Vec::new(), arrays: Vec::new() }, Vec::new());
        for binding in bindings {
            let (name, value) = binding
                .split_once('=')
                .ok_or_else(|| misuse(format!("{binding} is not NAME=VALUE")))?;
            if value.parse::<f64>().is_ok() {
                map.scalars.push((name.to_owned(), value.to_owned()));
            } else {
                map.arrays.push(name.to_owned());
                arrays.push(npy::read(value.as_ref())?);
            }
        }
        if arrays.is_empty() {
            return Err(misuse("a map needs at least one array, such as x=X.npy"));
        }
        if !map.body.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == "out") {
            return Err(misuse("the body never sets `out`; write it as 'out = ...'"));
        }
        let mut arrays = align(arrays)?;
        if !arrays[0].data_type.is_float() && map.needs_floats() {
            arrays = arrays.iter().map(as_doubles).collect::<Result<_>>()?;
        }
        Ok((map, arrays))
    }

    /// Whether integer arrays become f64, as in NumPy. That also keeps a zero from a C division.
    fn needs_floats(&self) -> bool {
        let text: String = self.body.split_whitespace().collect();
        let is_call = |(at, _): (usize, _)| {
            let name = text[..at].rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
            !["", "if", "for", "while"].contains(&name)
        };
        text.contains(['/', '%', '.'])
            || text.match_indices('(').any(is_call)
            || self.scalars.iter().any(|(_, value)| value.parse::<i128>().is_err())
    }

    pub fn compile<T: Element>(&self, stream: &Stream) -> Result<Kernel> {
        let source = self
            .scalars
            .iter()
            .fold(KernelSource::map(&self.body), |source, (name, _)| source.scalar::<T>(name));
        let source = self
            .arrays
            .iter()
            .fold(source, |source, name| source.input::<T>(name))
            .output::<T>("out");
        // SAFETY: the body is the user's own code, run in the user's own process.
        unsafe { stream.context().compile(&source) }
    }

    pub fn run<T: Number>(
        &self,
        stream: &Stream,
        kernel: &Kernel,
        cols: usize,
        inputs: &[Buffer<T>],
        out: &mut Buffer<T>,
    ) -> Result<()> {
        let rows = out.len().checked_div(cols).unwrap_or(0);
        let mut args = self
            .scalars
            .iter()
            .map(|(_, value)| T::parse(value).map(Arg::from))
            .collect::<Result<Vec<_>>>()?;
        args.extend(inputs.iter().map(Arg::from).chain([Arg::from(out)]));
        stream.run(kernel, (rows, cols), &mut args)
    }
}

fn as_doubles(array: &Array) -> Result<Array> {
    let mut doubles = Array::zeros(&array.name, DataType::F64, array.shape.clone())?;
    let slots = doubles.elements_mut::<f64>().iter_mut();
    with_element!(array.data_type, T => slots.zip(array.elements::<T>()).for_each(|(slot, value)| *slot = value.to_double()), else ());
    Ok(doubles)
}
