//! The CUDA C for a portable kernel.

use hotbay_plugin_api::portable::{self, Dialect};
use hotbay_plugin_api::{KernelSource, Result};

/// The kernel in `portable.cu`.
pub(super) const ENTRY: &str = "hb_portable";

/// C++ finds calls such as `fmax(x, 0)` and `sqrt(i)` ambiguous. These wrappers choose as C's
/// type-generic functions do on the CPU: f32 if the arguments' sum would be, and otherwise f64.
fn math() -> String {
    let mut text = "template <class T> struct hb_real { typedef double type; };\n\
                    template <> struct hb_real<float> { typedef float type; };\n"
        .to_owned();
    for (name, arity) in
        portable::math_functions().chain(portable::MATH_TESTS.iter().map(|&test| (test, 1)))
    {
        let list = |item: fn(&str) -> String, between: &str| {
            ["x", "y", "z"][..arity].iter().map(|arg| item(arg)).collect::<Vec<_>>().join(between)
        };
        let types = list(|arg| format!("class T{arg}"), ", ");
        let params = list(|arg| format!("T{arg} {arg}"), ", ");
        let (sum, args) = (list(str::to_owned, " + "), list(|arg| format!("(Real){arg}"), ", "));
        text += &format!(
            "template <{types}> HB_FN auto hb_math_{name}({params}) {{ \
                 typedef typename hb_real<decltype({sum})>::type Real; return {name}({args}); }}\n\
                 #define {name}(...) hb_math_{name}(__VA_ARGS__)\n"
        );
    }
    text
}

pub(super) fn whole_file(source: &KernelSource) -> Result<String> {
    let body = portable::translate(source, Dialect::CUDA, &math())?;
    let (loops, kernel) = (crate::loops::SOURCE, include_str!("portable.cu"));
    Ok(format!("#line 1 \"loops\"\n{loops}{body}#line 1 \"loops\"\n{kernel}"))
}
