//! The kernels of `ops.cu`. Each type has its own PTX, so the driver compiles only what is used.

use std::sync::{Arc, OnceLock};

use hotbay_plugin_api::{DataType, Error, Result};

use crate::context::Context;
use crate::module::{Function, Module};

macro_rules! ptx {
    ($($type:ident $name:literal),*) => {
        [$((DataType::$type, include_str!(concat!("ptx/", $name, ".ptx")))),*]
    };
}

static PTX: [(DataType, &str); 12] = ptx!(
    F16 "f16", Bf16 "bf16", F32 "f32", F64 "f64", I8 "i8", I16 "i16", I32 "i32", I64 "i64",
    U8 "u8", U16 "u16", U32 "u32", U64 "u64"
);

pub(super) struct Functions {
    pub(super) add: Function,
    pub(super) mul: Function,
    pub(super) axpy: Function,
    pub(super) fill: Function,
    pub(super) sum: Function,
    pub(super) max: Function,
    pub(super) matmul: Function,
}

/// What has been loaded on one device.
#[derive(Default)]
pub(crate) struct BuiltIns([OnceLock<Functions>; PTX.len()]);

pub(super) fn has_type(data_type: DataType) -> bool {
    PTX.iter().any(|(own, _)| *own == data_type)
}

impl BuiltIns {
    pub(super) fn get(&self, context: &Arc<Context>, data_type: DataType) -> Result<&Functions> {
        let ((_, ptx), loaded) = (PTX.iter().zip(&self.0).find(|((own, _), _)| *own == data_type))
            .ok_or_else(|| Error::unsupported(format!("there are no ops for {data_type}")))?;
        if let Some(functions) = loaded.get() {
            return Ok(functions);
        }
        let functions = load(context, data_type, ptx).map_err(|error| match error.code() {
            "compile-error" => {
                Error::fault(format!("the driver refused the built-in ops: {error}"))
                    .with_help("report this to the backend's author")
            }
            _ => error,
        })?;
        Ok(loaded.get_or_init(|| functions))
    }
}

fn load(context: &Arc<Context>, data_type: DataType, ptx: &str) -> Result<Functions> {
    let module = Module::load(context, ptx.as_bytes())?;
    let function = |op: &str| -> Result<_> {
        let mut function = module.function(&format!("hb_{op}"))?;
        function.name = format!("{op}<{data_type}>");
        Ok(function)
    };
    Ok(Functions {
        add: function("add")?,
        mul: function("mul")?,
        axpy: function("axpy")?,
        fill: function("fill")?,
        sum: function("sum")?,
        max: function("max")?,
        matmul: function("matmul")?,
    })
}

/// The generator of the PTX.
#[cfg(test)]
mod needs_nvidia {
    use std::path::Path;

    use super::*;
    use crate::kernel::{Nvrtc, Target};

    fn source(data_type: DataType) -> String {
        let (stored, extra) = match data_type {
            DataType::F16 => ("unsigned short".to_owned(), "#define F16"),
            DataType::Bf16 => ("unsigned short".to_owned(), "#define BF16"),
            DataType::F32 => ("float".to_owned(), ""),
            DataType::F64 => ("double".to_owned(), ""),
            integer => {
                let sign = if integer.widened() == DataType::I64 { "signed" } else { "unsigned" };
                let width = ["char", "short", "int", "long long"][integer.size().ilog2() as usize];
                (format!("{sign} {width}"), "")
            }
        };
        let (wide, math, lowest) = match data_type.widened() {
            DataType::F32 => ("float", "float", "__uint_as_float(0xff800000)"),
            DataType::F64 => ("double", "double", "__uint_as_float(0xff800000)"),
            DataType::I64 => ("long long", "unsigned long long", "(-0x7fffffffffffffff - 1)"),
            _ => ("unsigned long long", "unsigned long long", "0"),
        };
        format!(
            "typedef {stored} Stored; typedef {wide} Wide; typedef {math} Math;\n\
             #define LOWEST {lowest}\n{extra}\n{}\n#line 1 \"ops.cu\"\n{}",
            crate::loops::SOURCE,
            include_str!("ops.cu")
        )
    }

    #[test]
    #[ignore = "needs the pinned NVRTC; .ci/cuda installs it"]
    fn the_shipped_ptx_is_what_the_source_compiles_to() {
        let path = std::env::var_os("HOTBAY_TEST_NVRTC").expect("run this through .ci/cuda");
        let nvrtc = Nvrtc::open(Path::new(&path)).unwrap();
        assert_eq!(nvrtc.version, crate::driver::OLDEST);
        let oldest = crate::discovery::MIN_COMPUTE_CAPABILITY;
        let target = Target::Ptx(10 * oldest.major + oldest.minor);
        for (data_type, shipped) in PTX {
            let built = nvrtc.compile(&source(data_type), "hb_add", target).unwrap();
            let whole = String::from_utf8(built.image).unwrap();
            // NVRTC adds some unused constants of its own, which would take device memory.
            let unused = |line: &str| line.starts_with(".global") && line.contains("2nv6target");
            let fresh: String = whole.split_inclusive('\n').filter(|line| !unused(line)).collect();
            if std::env::var_os("HOTBAY_UPDATE_PTX").is_some() {
                let file = format!("{}/src/ops/ptx/{data_type}.ptx", env!("CARGO_MANIFEST_DIR"));
                std::fs::write(file, fresh).unwrap();
            } else {
                assert!(fresh == shipped, "{data_type}.ptx is stale: run .ci/cuda --update-ptx");
            }
        }
    }
}
