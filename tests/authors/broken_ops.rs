//! Op plugins that are each subtly wrong, and right on their example. `hotbay check` finds every one.

use std::fs;

use hotbay_test_support::{RowSum, Site};

use crate::builds::Findings;

/// The macro of `row_sum.c` to set, its statements, the check that must fail, and words of its message.
const DEFECTS: &[(&str, &str, &str, &str)] = &[
    ("AFTER", "if (m > 16 && m % 4) out[m * step] = 0", "shapes", "past the end of `out`"),
    ("AFTER", "if (m % 8 == 7) out[m * step] = 0", "shapes", "past the end of `out`"),
    ("BEFORE", "if (k > 100) { x[0] = 9; FAIL(UNSUPPORTED); }", "shapes", "and then declined"),
    ("AFTER", "if (k > 100) out[-1] = 0", "shapes", "before the start of `out`"),
    ("AFTER", "if (k > 1000) x[0] = 0", "shapes", "the input `x`"),
    ("BEFORE", "if (m > 1024) m = 1024", "shapes", "left `out` unwritten at [1024]"),
    (
        "STORE",
        "out[i * step] = scale * sums[i] + (m > 60 ? 0 * out[i * step] : 0)",
        "shapes",
        "in a second run",
    ),
    ("BEFORE", "if (m > 60 && isnan(sums[0])) scale = 0", "shapes", "in a second run"),
    ("AFTER", "if (m > 2) sums[m] = 0", "shapes", "of its workspace"),
    ("BEFORE", "if (k > 60 && k % 8) k++", "strides", "NaN"),
    ("BEFORE", "row = k", "strides", "as with operands that are dense"),
    ("BEFORE", "column = 1", "strides", "as with operands that are dense"),
    ("BEFORE", "step = 1", "strides", "between the elements of `out`"),
    ("BEFORE", "x = (float *)((uintptr_t)x & ~15)", "strides", "dense and aligned"),
    ("BEFORE", "if (k == 0) return HOTBAY_STATUS_OK", "empty-axes", "unwritten"),
    ("BEFORE", "volatile int64_t share = m / k", "empty-axes", "ended the process"),
    ("BEFORE", "static double shared[1 << 18]; sums = shared", "threads", "on one thread"),
    ("AFTER", "void *volatile lost = malloc(100)", "leaks", "bytes of heap"),
    ("AFTER", "dup(2)", "leaks", "open files"),
    ("BEFORE", "FAIL(UNSUPPORTED)", "examples", "declines all of its own examples"),
];

fn check(build: &RowSum, flags: [&str; 2]) -> Findings {
    let site = Site::new();
    fs::write(site.path("liba.so"), build.bytes()).unwrap();
    Findings::of(&site, &site.path("liba.so"), &flags)
}

#[test]
fn the_sound_build_passes_every_check_that_a_defect_fails() {
    let checks: Vec<_> =
        DEFECTS.iter().map(|(_, _, check, _)| format!("named/{check}/{}", RowSum::OP)).collect();
    check(&RowSum::new("a", 0), ["--only", "named"])
        .pass(&checks.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn each_defect_is_found_and_named() {
    for (name, statements, failing, words) in DEFECTS {
        eprintln!("{statements}");
        // Running one check is quickest, but only a child may crash.
        let one = format!("named/{failing}/{}", RowSum::OP);
        let flags = if words.contains("ended") { ["--only", "named"] } else { ["--here", &one] };
        check(&RowSum::new("a", 0).define(name, statements), flags).fail(&one, words);
    }
}

#[test]
fn a_wrong_example_fails_the_loading() {
    check(&RowSum::new("a", 0).define("BEFORE", "scale = 1"), ["--only", "named"])
        .fail("load/host", "6 at [0], not 12 as its example says");
}
