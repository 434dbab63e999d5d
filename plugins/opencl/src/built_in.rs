//! The programs of the built-in ops, each built when it is first used.
//!
//! The host checks every op for every type at each start, and a driver may take a second to compile
//! a kernel. So types that compute alike share one program, and ops that loop alike one kernel.

use hotbay_plugin_api::portable::{self, Dialect};
use hotbay_plugin_api::{DataType, Error, ErrorKind, Result};

use crate::device::{Device, Functions};
use crate::loops;

/// The families of `types.cl`.
const FAMILIES: [&str; 4] = ["SINGLES", "DOUBLES", "HALVES", "INTEGERS"];

pub(crate) fn get(device: &Device, data_type: DataType) -> Result<&Functions> {
    let family = match data_type {
        DataType::F32 => 0,
        DataType::F64 => 1,
        DataType::F16 | DataType::Bf16 => 2,
        _ => 3,
    };
    if let Some(functions) = device.built_ins[family].get() {
        return Ok(functions);
    }
    let functions = build(device, FAMILIES[family]).map_err(|error| match error.kind() {
        ErrorKind::Invalid => Error::fault(format!("the driver refused the built-in ops: {error}"))
            .with_help("report this, with the output of `clinfo`, to the backend's author"),
        _ => error,
    })?;
    Ok(device.built_ins[family].get_or_init(|| functions))
}

fn build(device: &Device, family: &str) -> Result<Functions> {
    let code = |of: &DataType| format!("#define {} {}\n", of.name().to_uppercase(), of.code());
    let source = [
        &portable::prelude(Dialect::OPENCL),
        &format!("#define {family}\n{}", DataType::ALL.iter().map(code).collect::<String>()),
        include_str!("built_in/types.cl"),
        include_str!("built_in/matmul.cl"),
        include_str!("built_in/elementwise.cl"),
        loops::REDUCE,
    ];
    let program = loops::build(device, &source.concat())?;
    Ok(Functions {
        zip: program.function("zip")?,
        reduce: program.function("hb_reduce")?,
        matmul: program.function("matmul")?,
    })
}
