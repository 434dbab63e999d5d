//! The kernels of `ops.cu`. Each type has its own PTX, so the driver compiles only what is used.

use std::sync::{Arc, OnceLock};

use hotbay_plugin_api::{ComputeCapability, DataType, Error, Result};

use crate::driver::{Context, Function, Module};

/// The code for one type, on hardware from the architecture `arch` up.
struct Ptx {
    data_type: DataType,
    arch: u32,
    text: &'static str,
}

macro_rules! ptx {
    ($($type:ident $arch:literal $name:literal),*) => {[$(Ptx {
        data_type: DataType::$type,
        arch: $arch,
        text: include_str!(concat!("built_in/ptx/", $name, ".ptx")),
    }),*]};
}

/// The first that suits a device serves it. From 8.0 on, one instruction rounds to bf16.
static PTX: [Ptx; 13] = ptx!(
    F32 50 "f32", Bf16 80 "bf16_sm80", Bf16 50 "bf16", F16 50 "f16", F64 50 "f64",
    I8 50 "i8", I16 50 "i16", I32 50 "i32", I64 50 "i64",
    U8 50 "u8", U16 50 "u16", U32 50 "u32", U64 50 "u64"
);

pub(crate) struct Functions {
    pub(crate) add: Function,
    pub(crate) mul: Function,
    pub(crate) axpy: Function,
    pub(crate) fill: Function,
    pub(crate) sum: Function,
    pub(crate) max: Function,
    pub(crate) matmul: Function,
}

/// What has been loaded on one device.
#[derive(Default)]
pub(crate) struct BuiltIns([OnceLock<Functions>; PTX.len()]);

pub(crate) fn has_type(data_type: DataType) -> bool {
    PTX.iter().any(|ptx| ptx.data_type == data_type)
}

impl BuiltIns {
    pub(crate) fn get(
        &self,
        context: &Arc<Context>,
        hardware: ComputeCapability,
        data_type: DataType,
    ) -> Result<&Functions> {
        let arch = 10 * hardware.major + hardware.minor;
        let suits = |ptx: &Ptx| ptx.data_type == data_type && ptx.arch <= arch;
        let (ptx, loaded) = (PTX.iter().zip(&self.0).find(|(ptx, _)| suits(ptx)))
            .ok_or_else(|| Error::unsupported(format!("there are no ops for {data_type}")))?;
        if let Some(functions) = loaded.get() {
            return Ok(functions);
        }
        let functions = load(context, data_type, ptx.text).map_err(|error| match error.code() {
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
    use crate::toolkit::nvrtc::{Nvrtc, Target};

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
            include_str!("loops.cuh"),
            include_str!("built_in/ops.cu")
        )
    }

    #[test]
    #[ignore = "needs the pinned NVRTC; .ci/cuda installs it"]
    fn the_shipped_ptx_is_what_the_source_compiles_to() {
        let path = std::env::var_os("HOTBAY_TEST_NVRTC_12").expect("run this through .ci/cuda");
        let nvrtc = Nvrtc::open(Path::new(&path)).unwrap();
        assert_eq!(nvrtc.version, crate::version::OLDEST);
        let oldest = crate::discovery::MIN_COMPUTE_CAPABILITY;
        for &Ptx { data_type, arch, text: shipped } in &PTX {
            let options = Target::Ptx(arch).options(&[]);
            let built = nvrtc.compile(&source(data_type), "hb_add", &options).unwrap();
            let name = match arch == 10 * oldest.major + oldest.minor {
                true => format!("{data_type}.ptx"),
                false => format!("{data_type}_sm{arch}.ptx"),
            };
            let whole = String::from_utf8(built.image).unwrap();
            // NVRTC adds some unused constants of its own, which would take device memory.
            let unused = |line: &str| line.starts_with(".global") && line.contains("2nv6target");
            let fresh: String = whole.split_inclusive('\n').filter(|line| !unused(line)).collect();
            if std::env::var_os("HOTBAY_UPDATE_PTX").is_some() {
                let file = format!("{}/src/built_in/ptx/{name}", env!("CARGO_MANIFEST_DIR"));
                std::fs::write(file, fresh).unwrap();
            } else {
                assert!(fresh == shipped, "{name} is stale: run .ci/cuda --update-ptx");
            }
        }
    }
}
