//! The CUDA C for a portable kernel.

use hotbay_plugin_api::portable::{self, Dialect};
use hotbay_plugin_api::{Form, KernelSource, Param, Result, Role};

use crate::loops;

/// The kernel in `portable.cu`.
pub(crate) const ENTRY: &str = "hb_portable";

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

/// The buffers that have an element for each index. A reduction's output has one for each row.
fn streamed(source: &KernelSource) -> impl Iterator<Item = &Param> {
    source.params.iter().filter(|param| match param.role {
        Role::Input => true,
        Role::Output | Role::InOut => source.form == Form::MAP,
        _ => false,
    })
}

/// How many elements a thread takes at a time: as many of the widest type as one instruction moves.
/// A body with a loop is bound by arithmetic instead, and is better spread over more threads.
pub(crate) fn pack(source: &KernelSource) -> usize {
    match streamed(source).map(|param| param.data_type.size()).max() {
        Some(widest) if !portable::may_loop(source) => loops::PACK_BYTES / widest,
        _ => 1,
    }
}

/// The definitions that `portable.cu` lists.
fn packs(source: &KernelSource, dialect: Dialect) -> String {
    let slots = portable::slots(source, dialect);
    let role = |slot: &portable::Slot| {
        let own = |param: &&Param| slot.name.strip_prefix("hb_p_") == Some(&param.name);
        streamed(source).find(own).map(|param| param.role)
    };
    let [mut members, mut aligned, mut loads, mut stores] = [const { String::new() }; 4];
    let (mut in_packs, mut in_memory) = (Vec::new(), Vec::new());
    for slot in &slots {
        let name = &slot.name;
        let Some(role) = role(slot) else {
            in_packs.push(name.clone());
            in_memory.push(name.clone());
            continue;
        };
        let stored = slot.c_type.trim_start_matches("const ").split(' ').next().unwrap_or_default();
        members += &format!("hb_pack<{stored}, HB_PACK> {name}; ");
        aligned += &format!(" & hb_pack<{stored}, HB_PACK>::is_aligned({name})");
        if role != Role::Output {
            loads += &format!("p.{name}.load({name} + i); ");
        }
        if role != Role::Input {
            stores += &format!("p.{name}.store({name} + i); ");
        }
        in_packs.push(format!("p.{name}.item + n"));
        in_memory.push(format!("{name} + i"));
    }
    format!(
        "#define HB_PACK {}\n\
         struct hb_packs {{ {members}}};\n\
         #define HB_IS_ALIGNED (true{aligned})\n\
         #define HB_LOAD(p, i) {loads}\n\
         #define HB_STORE(p, i) {stores}\n\
         #define HB_IN_PACKS(p, n) {}\n\
         #define HB_IN_MEMORY(i) {}\n",
        pack(source),
        in_packs.join(", "),
        in_memory.join(", "),
    )
}

pub(crate) fn whole_file(source: &KernelSource) -> Result<String> {
    let mut dialect = Dialect::CUDA;
    dialect.takes_element_addresses = true;
    let body = portable::translate(source, dialect, &math())?;
    let (loops, packs, kernel) =
        (loops::SOURCE, packs(source, dialect), include_str!("portable.cu"));
    Ok(format!("#line 1 \"loops\"\n{loops}{body}#line 1 \"loops\"\n{packs}{kernel}"))
}
