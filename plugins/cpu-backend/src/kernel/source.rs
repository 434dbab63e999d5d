//! The C file for a portable kernel. It includes no header: `<math.h>` alone would take longer to
//! compile than all the rest.

use hotbay_plugin_api::portable::{self, Dialect};
use hotbay_plugin_api::{KernelSource, Result};

/// Declares each math function for both float types, and a macro that picks by argument type.
///
/// `is_vectorized` says whether libmvec has a function of this name and number of arguments.
pub(super) fn math(is_vectorized: impl Fn(&str, usize) -> bool) -> String {
    let mut text = String::new();
    for (name, arity) in portable::math_functions() {
        for (c_type, name) in [("double", name.to_owned()), ("float", format!("{name}f"))] {
            let simd = if is_vectorized(&name, arity) { r#", simd("notinbranch")"# } else { "" };
            let params = vec![c_type; arity].join(", ");
            text += &format!("__attribute__((const, nothrow{simd})) {c_type} {name}({params});\n");
        }
        let args = ["x", "y", "z"][..arity].join(", ");
        let sum = ["(x)", "(y)", "(z)"][..arity].join(" + ");
        text += &format!(
            "#define {name}({args}) _Generic({sum}, float: {name}f, default: {name})({args})\n"
        );
    }
    for test in portable::MATH_TESTS {
        text += &format!("#define {test}(x) (__builtin_{test}((x) + 0.0f) != 0)\n");
    }
    text
}

pub(super) fn whole_file(source: &KernelSource, math: &str, debug: bool) -> Result<String> {
    let mut dialect = Dialect::C;
    if debug {
        dialect.function = "static";
        dialect.renumber_body = false;
    }
    let mut text = portable::translate(source, dialect, math)?;
    if !debug {
        text += "#line 1 \"loops\"\n";
    }
    text += "#define HB_UNPACK";
    for (index, slot) in portable::slots(source, dialect).iter().enumerate() {
        let (c_type, name) = (&slot.c_type, &slot.name);
        text += &format!(
            " {c_type} {name}; __builtin_memcpy((void *)&{name}, slots + {index}, sizeof {name});"
        );
    }
    Ok(text + "\n" + include_str!("loops.c"))
}
