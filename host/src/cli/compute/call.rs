//! `hotbay compute call`: a named op on `.npy` arrays.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hotbay::plugin_api::with_element;
use hotbay::{Accelerator, Arg, Buffer, Code, Element, Error, Host, NamedOp, Result, Stream};
use serde_json::{Map, Value};

use super::array::Array;
use super::{misuse, npy};

/// One call with its files read.
pub struct Call {
    name: String,
    attributes: Map<String, Value>,
    operands: Vec<Operand>,
    scalars: Vec<serde_json::Number>,
}

struct Operand {
    name: String,
    is_written: bool,
    array: Option<Array>,
    destination: Option<(PathBuf, npy::Destination)>,
}

/// A buffer of any type.
trait Held {
    fn argument(&mut self, shape: &[usize], is_written: bool) -> Result<Arg<'_>>;
    fn read(&self, stream: &Stream, to: &mut Array) -> Result<()>;
}

impl<T: Element> Held for Buffer<T> {
    fn argument(&mut self, shape: &[usize], is_written: bool) -> Result<Arg<'_>> {
        if is_written { self.shaped_mut(shape) } else { self.shaped(shape) }
    }

    fn read(&self, stream: &Stream, to: &mut Array) -> Result<()> {
        stream.read(self, to.elements_mut())
    }
}

fn upload(array: &Array, stream: &Stream) -> Result<Box<dyn Held>> {
    let unknown = || Err(Error::new(Code::UNSUPPORTED, "this type is unknown", "upgrade hotbay"));
    with_element!(array.data_type, T => Ok(Box::new(array.upload::<T>(stream)?)), else unknown())
}

fn check_indices(array: &Array, bound: i64) -> Result<()> {
    // An index that is negative, or too large for an i64, is left with a high bit set.
    let (size, is_signed) = (array.data_type.size(), array.data_type.name().starts_with('i'));
    let is_wrong = |bytes: &[u8]| {
        is_signed && bytes[size - 1] >= 128
            || hotbay_cases::number::bits(bytes) >= bound.max(0) as u64
    };
    match array.bytes().chunks_exact(size).position(is_wrong) {
        Some(at) => {
            let message =
                format!("element {at} of {} is no index from 0 to {}", array.name, bound - 1);
            Err(Error::new(Code::INVALID_ARGUMENT, message, "correct the indices"))
        }
        None => Ok(()),
    }
}

impl Call {
    /// `output` is for the first written operand that no binding names a file for.
    pub fn read(
        host: &Host,
        name: &str,
        bindings: &[String],
        mut output: Option<&Path>,
    ) -> Result<Self> {
        let listed = host.ops().into_iter().find(|op| op.name == name).ok_or_else(|| {
            Error::new(
                Code::UNSUPPORTED,
                format!("nobody provides {name}"),
                "`hotbay ops` lists what is provided",
            )
        })?;
        let mut given = Map::new();
        for binding in bindings {
            let (key, value) = binding
                .split_once('=')
                .ok_or_else(|| misuse(format!("{binding:?} is not NAME=VALUE")))?;
            if given.insert(key.to_owned(), value.into()).is_some() {
                return Err(misuse(format!("`{key}` is given twice")));
            }
        }
        let parts = |key: &str| listed.definition[key].as_array().into_iter().flatten();
        let mut take = |part: &Value| {
            let name = part["name"].as_str().unwrap_or_default().to_owned();
            (given.remove(&name).and_then(|value| value.as_str().map(str::to_owned)), name)
        };
        let missing = |name: &str, what: &str| {
            misuse(format!("give `{name}={what}`, for {}", listed.signature))
        };

        let mut operands = Vec::new();
        for part in parts("operands") {
            let ((file, name), is_needed) = (take(part), part["optional"] != true);
            let (source, target) = match (part["role"].as_str(), file.map(PathBuf::from)) {
                (Some("output"), None) if is_needed => (None, output.take().map(Path::to_owned)),
                (Some("output"), file) => (None, file),
                (Some("in-out"), Some(file)) => (Some(file), output.take().map(Path::to_owned)),
                (_, file) => (file, None),
            };
            if is_needed && source.is_none() && target.is_none() {
                return Err(missing(&name, "FILE.npy"));
            }
            let destination = target
                .map(|path| npy::Destination::open(&path).map(|it| (path, it)))
                .transpose()?;
            let array = source.as_deref().map(npy::read).transpose()?;
            operands.push(Operand {
                name,
                is_written: part["role"] != "input",
                array,
                destination,
            });
        }
        if output.is_some() || operands.iter().all(|operand| operand.destination.is_none()) {
            return Err(misuse("name the file for each output once, with -o or with NAME=FILE"));
        }
        let scalars = parts("scalars").map(|part| {
            let (text, name) = take(part);
            text.and_then(|text| text.parse().ok()).ok_or_else(|| missing(&name, "NUMBER"))
        });
        let scalars = scalars.collect::<Result<_>>()?;
        // Text stays text where the schema asks for a string, even if it looks like a number.
        for (key, value) in &mut given {
            if listed.definition["attributes"]["properties"][key]["type"] != "string"
                && let Some(Ok(parsed)) = value.as_str().map(serde_json::from_str)
            {
                *value = parsed;
            }
        }
        Ok(Self { name: listed.name, attributes: given, operands, scalars })
    }

    /// The op on the first of these devices that has it.
    pub fn find(&self, devices: Vec<Accelerator>) -> Result<(NamedOp, Stream)> {
        let mut refusal = None;
        for device in devices {
            let context = device.create_context()?;
            // SAFETY: `run` checks every index before it makes the call.
            match unsafe { context.op_unchecked(&self.name, self.attributes.clone().into()) } {
                Err(error) if *error.code() == Code::UNSUPPORTED => {
                    refusal = refusal.or(Some(error))
                }
                op => return Ok((op?, context.create_stream()?)),
            }
        }
        Err(refusal.unwrap_or_else(|| {
            Error::new(Code::NO_DEVICE, "no device can be used", "run `hotbay doctor`")
        }))
    }

    /// Makes the call and writes the files. Returns a line for each, and the time of the call alone.
    pub fn run(mut self, op: &NamedOp, stream: &Stream) -> Result<(Vec<String>, Duration)> {
        let given = self
            .operands
            .iter()
            .map(|it| it.array.as_ref().map(|it| (it.data_type, &it.shape[..])));
        let shapes = op.shapes(&given.collect::<Vec<_>>())?;
        let mut buffers = Vec::new();
        for (operand, shape) in self.operands.iter_mut().zip(shapes) {
            match (&operand.array, shape) {
                (Some(array), Some(shape)) => {
                    shape.indices_below.map_or(Ok(()), |it| check_indices(array, it))?
                }
                (None, Some(shape)) if operand.destination.is_some() => {
                    operand.array =
                        Some(Array::zeros(&operand.name, shape.data_type, shape.shape)?);
                }
                _ => {}
            }
            buffers.push(operand.array.as_ref().map(|array| upload(array, stream)).transpose()?);
        }
        let operands = self.operands.iter().zip(&mut buffers).map(|(operand, buffer)| {
            match (&operand.array, buffer) {
                (Some(array), Some(buffer)) => buffer.argument(&array.shape, operand.is_written),
                _ => Ok(Arg::none()),
            }
        });
        let scalars = self.scalars.iter().map(|it| {
            Ok(it.as_i64().map_or_else(|| it.as_f64().unwrap_or(f64::NAN).into(), Arg::from))
        });
        let mut arguments: Vec<_> = operands.chain(scalars).collect::<Result<_>>()?;
        let start = Instant::now();
        stream.call(op, &mut arguments).and_then(|()| stream.synchronize())?;
        let (time, mut written) = (start.elapsed(), Vec::new());
        for (operand, buffer) in self.operands.into_iter().zip(buffers) {
            if let (Some(mut array), Some((path, destination)), Some(buffer)) =
                (operand.array, operand.destination, buffer)
            {
                buffer.read(stream, &mut array)?;
                destination.write(&array)?;
                written.push(format!("{}: {array}", path.display()));
            }
        }
        Ok((written, time))
    }
}
