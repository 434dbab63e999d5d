//! Turns a portable kernel into C, for a backend to wrap in its own loop.
//!
//! [`translate`] gives text that C, CUDA C and OpenCL C all accept. It defines:
//!
//! | name | meaning |
//! |---|---|
//! | `i8` to `u64`, `f32`, `f64` | the element types; half types are stored as `u16` |
//! | `HB_PARAMS`, `HB_ARGS` | the [`slots`], as a parameter list and as an argument list |
//! | `hb_element(HB_ARGS, i, row, col, cols)` | runs the body: a map stores, a reduction returns |
//! | `hb_acc`, `HB_IDENTITY`, `hb_combine(a, b)` | a reduction's type, start and step |
//! | `hb_store(HB_ARGS, row, value)` | stores a reduction's result |

mod body;
mod packer;

pub use packer::Packer;

use crate::{DataType, Error, Form, KernelSource, Language, Param, Reduction, Result, Role};
use body::Body;

/// The math functions that a backend provides, with their number of arguments. Each computes in f32
/// if the sum of its arguments would, and otherwise in f64. [`translate`] adds `min`, `max`, `abs`,
/// `rsqrt`, and the spellings such as `expf`.
pub fn math_functions() -> impl Iterator<Item = (&'static str, usize)> {
    let unary = "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs \
                 floor log log10 log1p log2 rint round sin sinh sqrt tan tanh trunc";
    let by_arity = [unary, "atan2 copysign fmax fmin fmod hypot pow", "fma"].into_iter().zip(1..);
    by_arity.flat_map(|(names, arity)| names.split(' ').map(move |name| (name, arity)))
}

/// The tests that a body may apply to one number of any type.
pub const MATH_TESTS: &[&str] = &["isnan", "isinf", "isfinite"];

/// The few words in which C-like languages differ.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dialect {
    /// What precedes an inline function.
    pub function: &'static str,
    /// The address space of buffers, if the language names one.
    pub global: &'static str,
    /// The keyword for a pointer that nothing else writes through.
    pub restrict: &'static str,
    /// The signed 64-bit type.
    pub long: &'static str,
    /// Have the compiler's messages count lines from the start of the body. Turn it off for a
    /// debugger, which needs the true lines.
    pub renumber_body: bool,
    /// Its keywords that are ordinary names in C. A body may use them as such.
    pub reserved: &'static [&'static str],
    /// For each input and output, `hb_element` takes the address of the one element, and not of the
    /// buffer. The backend's loop can then move several elements at once, through its own variables.
    pub takes_element_addresses: bool,
}

impl Dialect {
    /// C11, as GCC and Clang take it. The backend declares the math functions.
    pub const C: Self = Self {
        function: "static inline __attribute__((always_inline))",
        global: "",
        restrict: "__restrict__",
        long: "long long",
        renumber_body: true,
        reserved: &[],
        takes_element_addresses: false,
    };
    /// CUDA C.
    pub const CUDA: Self = Self { function: "static __device__ __forceinline__", ..Self::C };
    /// OpenCL C. Define `HB_NO_F64` first for a device without doubles.
    pub const OPENCL: Self = Self {
        function: "static inline",
        global: "__global ",
        restrict: "restrict",
        long: "long",
        reserved: &[
            "constant",
            "generic",
            "global",
            "half",
            "kernel",
            "local",
            "pipe",
            "private",
            "read_only",
            "read_write",
            "write_only",
            "vec_step",
        ],
        ..Self::C
    };
}

/// One value that the backend's loop passes on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slot {
    /// Its C type.
    pub c_type: String,
    /// Its name in `HB_PARAMS`.
    pub name: String,
    /// It is a buffer's pointer.
    pub is_pointer: bool,
}

/// What a launch passes, in order: for a scalar, its bytes as stored; for a buffer, a pointer to
/// its first element; and after a table's pointer, its length as an `i64`. A [`Packer`] gives a
/// launch's values in this order.
pub fn slots(source: &KernelSource, dialect: Dialect) -> Vec<Slot> {
    let mut slots = Vec::new();
    for param in &source.params {
        let (stored, name) = (stored(param.data_type), &param.name);
        let Dialect { global, restrict, .. } = dialect;
        let c_type = match param.role {
            Role::Scalar => stored.to_owned(),
            role if role.writes() => format!("{global}{stored} *{restrict}"),
            _ => format!("{global}const {stored} *{restrict}"),
        };
        let is_pointer = param.role != Role::Scalar;
        slots.push(Slot { c_type, name: format!("hb_p_{name}"), is_pointer });
        if param.role == Role::Table {
            slots.push(Slot {
                c_type: "i64".to_owned(),
                name: format!("{name}_len"),
                is_pointer: false,
            });
        }
    }
    slots
}

/// What [`translate`] starts with, for a backend's own kernels: the element types, `HB_FN`, and
/// `hb_from_f16`, `hb_to_f16`, `hb_from_bf16` and `hb_to_bf16`.
pub fn prelude(dialect: Dialect) -> String {
    let Dialect { function, long, .. } = dialect;
    format!("#define HB_FN {function}\n#define HB_LONG {long}\n{}", include_str!("portable.h"))
}

/// The definitions listed [above](self). `math` comes after the types and before the body.
///
/// It fails as "unsupported" for anything but a portable map or reduction.
pub fn translate(source: &KernelSource, dialect: Dialect, math: &str) -> Result<String> {
    let reduction = match source.reduction {
        _ if source.language != Language::PORTABLE => return Err(unsupported(source)),
        None if source.form == Form::MAP => None,
        Some(reduction) if source.form == Form::REDUCE => Some(reduction),
        _ => return Err(unsupported(source)),
    };
    let body = std::str::from_utf8(&source.code)
        .map_err(|_| Error::invalid("the kernel's body is not UTF-8"))?;
    let mut body = Body::new(body);
    let is_half_table = |it: &&Param| it.role == Role::Table && is_half(it.data_type);
    let mut half_tables = source.params.iter().filter(is_half_table);
    if let Some(Param { name, data_type, .. }) = half_tables.find(|it| body.indexes(&it.name)) {
        let message = format!("`{name}` is a table of {data_type}, which only `at` can read");
        return Err(Error::compile(message, format!("write `at({name}, j)` for `{name}[j]`")));
    }
    for param in &source.params {
        body.declare(&param.name);
    }
    let slots = slots(source, dialect);
    let list = |item: fn(&Slot) -> String| slots.iter().map(item).collect::<Vec<_>>().join(", ");

    let mut lines = vec![
        prelude(dialect),
        math.to_owned(),
        shared_functions(),
        format!("#define HB_PARAMS {}", list(|slot| format!("{} {}", slot.c_type, slot.name))),
        format!("#define HB_ARGS {}", list(|slot| slot.name.clone())),
    ];
    let rename = |word| format!("#undef {word}\n#define {word} hb_word_{word}");
    lines.extend(dialect.reserved.iter().map(rename));
    let outputs = || source.params.iter().filter(|param| param.role.writes());
    let (result, ending) = match (reduction, outputs().next()) {
        (_, None) => return Err(Error::invalid("the kernel has no output")),
        (None, _) => {
            let stores = outputs().map(|out| store(out, index(dialect), &body.spelling(&out.name)));
            ("void", stores.collect())
        }
        (Some(reduction), Some(out)) => {
            lines.push(reduction_parts(reduction, out));
            ("hb_acc", format!("    return {};\n", body.spelling(&out.name)))
        }
    };
    // A name that the dialect reserves is a macro on purpose.
    let mut freed = body.names_to_free(is_provided);
    freed.retain(|name| !dialect.reserved.contains(name));
    lines.extend(freed.iter().map(|name| format!("#pragma push_macro(\"{name}\")\n#undef {name}")));
    lines.push(format!(
        "HB_FN {result} hb_element(HB_PARAMS, const i64 i, const i64 row, const i64 col, \
         const i64 cols) {{"
    ));
    // A parameter may have a type's name, but is then renamed, so the types keep their meaning.
    lines.extend(source.params.iter().map(|it| local(it, &body.spelling(&it.name), dialect)));
    lines.push("    {".to_owned());
    if dialect.renumber_body {
        lines.push("#line 1 \"kernel\"".to_owned());
    }
    // The semicolon has its own line, in case the body ends in a comment.
    let text = body.translated(reduction.is_some());
    let label = if text.contains("goto hb_end") { "hb_end:\n" } else { "" };
    lines.push(format!("{text}\n    ;}}\n{label}{ending}}}"));
    lines.extend(freed.iter().map(|name| format!("#pragma pop_macro(\"{name}\")")));
    Ok(lines.join("\n") + "\n")
}

/// The functions that have a spelling for f32 alone, as `expf` is.
fn float_functions() -> impl Iterator<Item = (&'static str, usize)> {
    math_functions().chain([("rsqrt", 1)])
}

/// Whether a body may call a function of this name.
fn is_provided(name: &str) -> bool {
    let is_it = |(known, _)| name == known || name.strip_suffix('f') == Some(known);
    ["min", "max", "abs", "at"].contains(&name)
        || MATH_TESTS.contains(&name)
        || float_functions().any(is_it)
}

fn shared_functions() -> String {
    let mut text = include_str!("portable/functions.h").to_owned();
    for (name, arity) in float_functions() {
        let (params, args) =
            (&["x", "y", "z"][..arity], &["(f32)(x)", "(f32)(y)", "(f32)(z)"][..arity]);
        let (params, args) = (params.join(", "), args.join(", "));
        text += &format!("#undef {name}f\n#define {name}f({params}) {name}({args})\n");
    }
    text
}

/// Whether a portable body may loop, so that even one element may take long.
///
/// It looks for the words `for`, `while` and `goto`, also in comments. So the answer is a hint for
/// scheduling, and nothing may depend on it for correctness.
#[doc(hidden)]
pub fn may_loop(source: &KernelSource) -> bool {
    String::from_utf8_lossy(&source.code)
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .any(|word| matches!(word, "for" | "while" | "goto"))
}

fn unsupported(source: &KernelSource) -> Error {
    let KernelSource { form, language, .. } = source;
    Error::unsupported(format!("this device runs no {form} kernel in the language {language}"))
        .with_help("select a device by that language, or write a portable kernel")
}

fn is_half(data_type: DataType) -> bool {
    data_type != data_type.computed_as()
}

fn stored(data_type: DataType) -> &'static str {
    if is_half(data_type) { "u16" } else { data_type.name() }
}

fn load(param: &Param, place: &str) -> String {
    match param.data_type {
        half if is_half(half) => format!("hb_from_{half}(hb_p_{}{place})", param.name),
        _ => format!("hb_p_{}{place}", param.name),
    }
}

fn store(param: &Param, index: &str, value: &str) -> String {
    match param.data_type {
        half if is_half(half) => {
            format!("    hb_p_{}[{index}] = hb_to_{half}({value});\n", param.name)
        }
        _ => format!("    hb_p_{}[{index}] = {value};\n", param.name),
    }
}

/// Where `hb_element` finds its element of an input or an output.
fn index(dialect: Dialect) -> &'static str {
    if dialect.takes_element_addresses { "0" } else { "i" }
}

/// Declares the `name` by which the body sees a parameter.
fn local(param: &Param, name: &str, dialect: Dialect) -> String {
    let computed = param.data_type.computed_as();
    let element = || load(param, &format!("[{}]", index(dialect)));
    match param.role {
        Role::Scalar => format!("    const {computed} {name} = {};", load(param, "")),
        Role::Input => format!("    const {computed} {name} = {};", element()),
        Role::InOut => format!("    {computed} {name} = {};", element()),
        Role::Output => format!("    {computed} {name} = 0;"),
        Role::Table => {
            let at = format!("#define hb_at_{name}(hb_index) {}", load(param, "[hb_index]"));
            // A half table has no plain name: indexing it would give raw bits.
            if is_half(param.data_type) {
                return at;
            }
            let (global, slot) = (dialect.global, &param.name);
            format!("{at}\n    {global}const {computed} *const {name} = hb_p_{slot};")
        }
    }
}

fn reduction_parts(reduction: Reduction, out: &Param) -> String {
    let acc = out.data_type.computed_as();
    let (lowest, highest) = match acc {
        float if float.is_float() => ("-INFINITY".to_owned(), "INFINITY".to_owned()),
        signed if signed.widened() == DataType::I64 => {
            let highest = format!("(i64)(~(u64)0 >> {})", 65 - 8 * signed.size());
            (format!("-{highest} - 1"), highest)
        }
        _ => ("0".to_owned(), "~(u64)0".to_owned()),
    };
    let (identity, combined) = match reduction {
        Reduction::Sum => ("0", "a + b"),
        Reduction::Product => ("1", "a * b"),
        Reduction::Min => (highest.as_str(), "(a < b) | (a != a) ? a : b"),
        Reduction::Max => (lowest.as_str(), "(a > b) | (a != a) ? a : b"),
    };
    format!(
        "typedef {acc} hb_acc;\n\
         #define HB_IDENTITY ((hb_acc)({identity}))\n\
         HB_FN hb_acc hb_combine(hb_acc a, hb_acc b) {{ return {combined}; }}\n\
         HB_FN void hb_store(HB_PARAMS, const i64 row, const hb_acc hb_value) {{\n{}}}",
        store(out, "row", "hb_value")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_keyword_counts_as_a_loop() {
        let loops = |body: &str| may_loop(&KernelSource::map(body));
        for body in ["for(;;);", "do out++; while (out < x)", "again: if (--x) goto again"] {
            assert!(loops(body), "{body}");
        }
        for body in ["", "out = before + for_each + while2", "out = x > 0 ? x : 0"] {
            assert!(!loops(body), "{body}");
        }
    }
}
