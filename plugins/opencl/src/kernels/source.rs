//! The OpenCL C for a portable kernel.

use hotbay_plugin_api::portable::{self, Dialect, Slot};
use hotbay_plugin_api::{DataType, Error, Form, KernelSource, Result};

use crate::device::Device;
use crate::loops;
use crate::program::Function;

/// It refuses every other form and language.
pub(super) fn compile(device: &Device, source: &KernelSource) -> Result<Function> {
    let can = &device.info.facts.capabilities;
    let body =
        portable::translate(source, Dialect::OPENCL, &math(can.supports_type(DataType::F64)))?;
    if let Some(param) = source.params.iter().find(|param| !can.supports_type(param.data_type)) {
        let message = format!("`{}` is {}, which this device lacks", param.name, param.data_type);
        return Err(
            Error::unsupported(message).with_help("use f32, or select a device by that type")
        );
    }
    let (mut params, mut unpack) = (Vec::new(), String::new());
    for Slot { c_type, name, is_pointer, .. } in portable::slots(source, Dialect::OPENCL) {
        if is_pointer {
            params.push(format!("__global char *hb_m_{name}, const i64 hb_o_{name}"));
            unpack += &format!("{c_type} {name} = (__global void *)(hb_m_{name} + hb_o_{name}); ");
        } else {
            params.push(format!("{c_type} {name}"));
        }
    }
    let (entry, kernel) = match source.form == Form::MAP {
        true => ("hb_map", include_str!("map.cl")),
        false => ("hb_reduce", loops::REDUCE),
    };
    let params = params.join(", ");
    let whole = format!(
        "{body}#line 1 \"loops\"\n#define HB_KERNEL_PARAMS {params}\n\
         #define HB_UNPACK {unpack}\n{kernel}"
    );
    loops::build(device, &whole)?.function(entry)
}

/// OpenCL C finds calls such as `fmax(x, 0)` and `sqrt(i)` ambiguous. These wrappers choose as the
/// SDK says, through extensions of Clang's, on which the vendors' compilers are built.
fn math(has_f64: bool) -> String {
    let reals = if has_f64 { &["f32", "f64"][..] } else { &["f32"] };
    let widest = reals[reals.len() - 1];
    let mut text = format!(
        "#define HB_REAL(x) __typeof__(_Generic((x), f32: (f32)0, default: ({widest})0))\n"
    );
    let tests = portable::MATH_TESTS.iter().map(|&test| (test, 1));
    for (name, arity) in portable::math_functions().chain(tests) {
        let list = |item: &dyn Fn(&str) -> String, between| {
            ["x", "y", "z"][..arity].iter().map(|arg| item(arg)).collect::<Vec<_>>().join(between)
        };
        let args = list(&str::to_owned, ", ");
        for real in reals {
            let result = if portable::MATH_TESTS.contains(&name) { "int" } else { real };
            let params = list(&|arg| format!("{real} {arg}"), ", ");
            text += &format!(
                "HB_FN __attribute__((overloadable)) {result} hb_math_{name}({params}) \
                 {{ return {name}({args}); }}\n"
            );
        }
        let sum = list(&|arg| format!("({arg})"), " + ");
        let converted = list(&|arg| format!("(HB_REAL({sum}))({arg})"), ", ");
        text += &format!("#undef {name}\n#define {name}({args}) hb_math_{name}({converted})\n");
    }
    text
}
