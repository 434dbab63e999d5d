//! Faults in operations and kernels that small whole numbers do not show.

use std::fs;
use std::path::PathBuf;

use hotbay_test_support::{Site, built_library};

use super::{assert_caught, caught};
use crate::builds::{Findings, c_backend, compile, scaffold};

const LOOP: &str = "for (uint64_t i = 0; i < add->len; i++) out[i] = a[i] + b[i];";

#[test]
fn a_loop_that_writes_one_element_too_many() {
    let past = "for (uint64_t i = 0; i < add->len + (add->len == 7); i++) out[i] = a[i] + b[i];";
    caught("ops/add/f32", "4 bytes were written past the end", &[(LOOP, past)]);
}

#[test]
fn a_fast_path_for_aligned_arrays_that_forgets_its_tail() {
    let fast = "i < (add->out.offset == 512 ? add->len & ~3 : add->len)";
    caught("ops/add/f32", "with aligned arrays", &[("i < add->len", fast)]);
}

#[test]
fn an_op_that_cannot_take_one_array_twice() {
    let locked = format!("if (a == b) return unsupported(error, \"it is locked\"); {LOOP}");
    caught("ops/add/f32", "one array as both inputs", &[(LOOP, &locked)]);
}

#[test]
fn a_length_of_16_bits() {
    caught("ops/add/f32", "length 300007", &[("i < add->len", "i < (uint16_t)add->len")]);
}

#[test]
fn a_sum_that_loses_its_last_four_bits() {
    let lossy =
        format!("{LOOP} for (uint64_t i = 0; i < add->len; i++) ((uint32_t *)out)[i] &= ~15u;");
    caught("ops/add/f32", "within", &[(LOOP, &lossy)]);
}

#[test]
fn an_op_that_runs_on_types_that_it_does_not_support() {
    let lax = "if (!can_run(op, descriptor, size) && !(op == HOTBAY_OP_ADD &&
        ((HotbayBinaryDescriptor *)descriptor)->data_type == HOTBAY_TYPE_I32))";
    caught("ops/add/i32", "`supports` says no", &[("if (!can_run(op, descriptor, size))", lax)]);
}

/// A device whose only operation is f16 matmul. The arguments fill the gaps in half_matmul.h.
fn half_matmul(site: &Site, round: &str, accumulate: &str, reads_c: &str) -> PathBuf {
    let can_run = "static int can_run(HotbayOpCode op, const void *descriptor, uint64_t size) {";
    let included = format!(
        "#define ROUND {round}\n#define ACCUMULATE(sum) {accumulate}\n#define READS_C {reads_c}\n\
         #include \"half_matmul.h\"\n{can_run} return is_half_matmul(op, descriptor, size);"
    );
    c_backend(
        site,
        &[
            (r#"["f32"], "ops": ["add"]"#, r#"["f16"], "ops": ["matmul"]"#),
            (can_run, &included),
            ("const float *a =", "return half_matmul(descriptor); const float *a ="),
        ],
    )
}

#[test]
fn a_device_with_only_f16_matmul_passes() {
    let site = Site::new();
    let plugin = half_matmul(&site, "rintf", "sum", "d->beta");
    // Its conversions are so slow that the large cases would take a minute.
    let findings = Findings::of(&site, &plugin, &["--small"]);
    findings.pass(&["devices/claims", "arguments/op-flag", "swap/under-traffic"]);
    let passed = findings.named("passed");
    assert_eq!(
        passed.iter().filter(|name| name.starts_with("ops/")).collect::<Vec<_>>(),
        [&"ops/matmul/f16"]
    );
}

#[test]
fn half_matmul_that_truncates_or_accumulates_in_f16_or_reads_an_unused_output() {
    let site = Site::new();
    for (plugin, words) in [
        (half_matmul(&site, "truncf", "sum", "d->beta"), "within"),
        (half_matmul(&site, "rintf", "widen(narrow(sum))", "d->beta"), "within"),
        (half_matmul(&site, "rintf", "sum", "1"), "is NaN"),
    ] {
        assert_caught(&site, &plugin, "ops/matmul/f16", words);
    }
}

/// The CPU plugin, with the table entry `entry` replaced by a function `spoilt` in `code`.
#[track_caller]
fn cpu_caught(name: &str, words: &str, entry: &str, code: &str) {
    let site = Site::new();
    let (dir, cpu) = (scaffold(&site, "cpu", "c"), built_library("hotbay_cpu"));
    let mut manifest = hotbay::inspect(&cpu).unwrap();
    // The proxy passes on no table for these.
    manifest["named_ops"] = serde_json::json!([]);
    let manifest = manifest.to_string();
    let source = format!(
        "#define CPU_PLUGIN {cpu:?}\n#include \"cpu_proxy.h\"\nHOTBAY_MANIFEST({manifest:?});\n\
         static HotbayStatus spoilt{code}\nstatic void spoil(void) {{ {entry} = spoilt; }}"
    );
    fs::write(dir.join("backend.c"), source).unwrap();
    assert_caught(&site, &compile(&dir, &[]), name, words);
}

/// `change` edits `d`, a copy of the descriptor of `op`, before the real backend sees it.
#[track_caller]
fn op_caught(name: &str, words: &str, (op, descriptor): (&str, &str), change: &str) {
    let code = format!(
        "(void *instance, uint64_t stream, uint32_t op, const void *given, uint64_t size, HotbayErrorSink error) {{
            if (op != HOTBAY_OP_{op}) return real_ops.run(instance, stream, op, given, size, error);
            Hotbay{descriptor}Descriptor d = *(const Hotbay{descriptor}Descriptor *)given;
            {change}
            return real_ops.run(instance, stream, op, &d, size, error);
        }}"
    );
    cpu_caught(name, words, "ops.run", &code);
}

#[test]
fn matmul_that_ignores_a_shared_input() {
    let change = "if (d.batch > 1 && !d.b.stride) d.batch = 1;";
    op_caught("ops/matmul/i8", "one b", ("MATMUL", "Matmul"), change);
}

#[test]
fn matmul_that_drops_the_edge_of_a_large_matrix() {
    op_caught(
        "ops/matmul/f32",
        "is NaN",
        ("MATMUL", "Matmul"),
        "if (d.n > 300 && d.n % 16) d.n--;",
    );
}

#[test]
fn large_products_that_share_scratch_space_between_streams() {
    // Each call leaves its scale in the one place, and takes it back a moment later.
    let change = "static volatile double scratch; extern int usleep(unsigned);
        if (d.m > 200 && d.k > 200 && d.n > 200) { scratch = d.alpha; usleep(20000); d.alpha = scratch; }";
    op_caught("threads/products", "element", ("MATMUL", "Matmul"), change);
}

#[test]
fn a_soak_finds_what_goes_wrong_only_after_many_calls() {
    let site = Site::new();
    let tired = format!("static _Atomic int calls; {LOOP} if (++calls > 2000) out[0] = 0.25;");
    let plugin = c_backend(&site, &[(LOOP, &tired)]);
    let findings = Findings::of(&site, &plugin, &["--only", "ops", "--soak", "100"]);
    findings.fail("soak/random", "is 0.25");
    assert_eq!(findings.named("failed"), ["soak/random"]);
    Findings::of(&site, &c_backend(&site, &[]), &["--only", "load", "--soak", "1"])
        .pass(&["soak/random"]);
}

#[test]
fn a_sum_that_skips_empty_rows() {
    op_caught(
        "ops/sum/f64",
        "3 rows of 0",
        ("SUM", "Reduce"),
        "if (!d.cols) return HOTBAY_STATUS_OK;",
    );
}

#[test]
fn a_max_that_takes_unsigned_for_signed() {
    let change = "if (d.input_type == HOTBAY_TYPE_U32 && d.output_type == HOTBAY_TYPE_U32)
        d.input_type = d.output_type = HOTBAY_TYPE_I32;";
    op_caught("ops/max/u32", "element", ("MAX", "Reduce"), change);
}

#[test]
fn a_map_that_forgets_its_rows() {
    let code = "(void *instance, uint64_t stream, uint64_t which, const HotbayLaunch *given,
                 const HotbayArgument *arguments, uint64_t count, HotbayErrorSink error) {
        HotbayLaunch flat = *given;
        if (count == 4) flat.cols *= flat.rows, flat.rows = 1;
        return real_kernel.launch(instance, stream, which, &flat, arguments, count, error);
    }";
    cpu_caught("kernels/map", "67 rows of 1", "kernel.launch", code);
}

#[test]
fn a_compile_error_that_counts_against_the_device() {
    let code = "(void *instance, uint64_t on, HotbayBytes signature, HotbayBytes code, uint64_t *out,
                 HotbayErrorSink error) {
        return real_kernel.compile(instance, on, signature, code, out, error) ? HOTBAY_STATUS_FAULT : 0;
    }";
    cpu_caught("kernels/compile-error", "answered \"fault\"", "kernel.compile", code);
}

#[test]
fn elapsed_time_with_no_sign() {
    let code = "(void *instance, uint64_t from, uint64_t to, int64_t *out, HotbayErrorSink error) {
        HotbayStatus status = real_device.event_elapsed(instance, from, to, out, error);
        if (*out < 0) *out = -*out;
        return status;
    }";
    cpu_caught("streams/elapsed", "not negative", "device.event_elapsed", code);
}
