//! Measures the trial as a mutation test does: how many seeded defects does it refuse, and how many
//! right builds?
//!
//! A defect is made from a *witness*: a random call with one axis up to 1,100 and the others up to
//! 40. It applies to calls that share one to three of the witness's facts, and makes a mistake that
//! the witness would show. Nothing here knows which cases the trial runs.

use std::fs;

use hotbay::{Code, DataType};
use hotbay_test_support::{Fixture, Site, Traffic};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::Rig;
use crate::wrong_builds::{multiply, thorough};

const FLAGS: [&str; 7] =
    ["transposed-a", "transposed-b", "alpha", "beta", "gaps-a", "gaps-b", "gaps-c"];

fn pick<T: Clone>(random: &mut TestRng, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())].clone()
}

/// A test that `size` passes, as the choice of a code path would make it.
fn class_of(random: &mut TestRng, name: &str, size: usize) -> Value {
    let tile = pick(random, &[2, 4, 8, 16, 32, 64]);
    match random.random_range(0..4) {
        _ if size == 1 => json!([name, "==", 1]),
        0 if size.is_multiple_of(tile) => json!([name, "multiple of", tile]),
        0 => json!([name, "no multiple of", tile]),
        1 if size <= 40 => json!([name, "<=", random.random_range(size..=2 * size)]),
        _ => json!([name, ">=", random.random_range(size / 2 + 1..=size)]),
    }
}

fn defect(seed: u64) -> Value {
    let mut bytes = [0; 32];
    bytes[..8].copy_from_slice(&seed.to_le_bytes());
    let random = &mut TestRng::from_seed(RngAlgorithm::ChaCha, &bytes);
    // Products have by far the most paths, so they get half of the defects.
    let op = if random.random() {
        "matmul"
    } else {
        pick(random, &["add", "mul", "axpy", "sum", "max"])
    };
    let axes: &[&str] = match op {
        "matmul" => &["m", "k", "n"],
        "sum" | "max" => &["rows", "cols"],
        _ => &["len"],
    };
    let (input, long) = (pick(random, DataType::ALL), pick(random, axes));
    let mut facts = vec![
        json!(["type", "==", input.code()]),
        json!(["misaligned", "==", random.random_range(0..2)]),
    ];
    let mut mistakes = vec![json!("overrun"), json!("scribble"), json!("fault"), json!("abort")];
    mistakes.extend([0, 1000, random.random_range(0..1000)].map(|share| json!({ "spoil": share })));
    for &axis in axes {
        let size = if random.random_ratio(1, 8) {
            1
        } else {
            random.random_range(2..=if axis == long { 1100 } else { 40 })
        };
        facts.push(class_of(random, axis, size));
        mistakes.push(json!({ "short": axis }));
    }
    if ["matmul", "sum"].contains(&op) {
        facts.push(json!(["widened", "==", u8::from(input != input.widened() && random.random())]));
    }
    if op == "matmul" {
        // A matrix of one row or column has no layout to get wrong.
        let is_flat =
            facts.iter().any(|fact| ["m", "k", "n"].iter().any(|it| *fact == json!([it, "==", 1])));
        for flag in FLAGS.into_iter().filter(|flag| !is_flat || !flag.contains('-')) {
            let is_set = random.random_ratio(1, 3);
            facts.push(json!([flag, "==", u8::from(is_set)]));
            mistakes.extend(is_set.then(|| json!({ "ignore": flag })));
        }
        if random.random_ratio(1, 3) {
            facts.extend([
                json!(["batch", ">=", 2]),
                json!([pick(random, &["shared-a", "shared-b"]), "==", 1]),
            ]);
            mistakes.extend([json!({ "ignore": "batch" }), json!({ "short": "batch" })]);
        }
    }
    let count = random.random_range(1..=3);
    let when: Vec<_> =
        (0..count).map(|_| facts.swap_remove(random.random_range(0..facts.len()))).collect();
    json!({ "op": op, "when": when, "error": pick(random, &mistakes) })
}

/// The defects that `install` lets in.
fn survivors(seeds: std::ops::Range<u64>) -> Vec<Value> {
    let site = Site::new();
    site.configure(thorough(json!({})));
    let survives = |defect: &Value| {
        fs::write(site.path("libfix.so"), Fixture::new(1).defect(defect.clone()).bytes()).unwrap();
        let Err(error) = site.builder().install(site.path("libfix.so")) else { return true };
        let is_the_defects = match defect["error"].as_str() {
            Some("abort") => {
                *error.code() == Code::PROBE_CRASHED && error.message().contains("SIGABRT")
            }
            Some("fault") => error.message().contains("a scripted defect"),
            _ => *error.code() == Code::WRONG_ANSWER,
        };
        assert!(is_the_defects, "{defect} was refused for another reason: {error}");
        false
    };
    seeds.map(defect).filter(survives).collect()
}

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().unwrap())
}

#[test]
fn a_few_seeded_defects_are_all_refused() {
    assert_eq!(survivors(0..12), Vec::<Value>::new());
}

#[test]
#[ignore = "takes a minute; .ci/run runs it"]
fn at_least_99_of_100_seeded_defects_are_refused() {
    let (first, count) = (setting("HOTBAY_DEFECTS_FROM", 0), setting("HOTBAY_DEFECTS", 200));
    let survivors = survivors(first..first + count);
    println!("{} of {count} were refused; these were not:", count - survivors.len() as u64);
    survivors.iter().for_each(|defect| println!("{defect}"));
    assert!(survivors.len() as u64 * 100 <= count);
}

#[test]
#[ignore = "takes a minute; .ci/run runs it"]
fn no_right_build_is_refused_on_a_busy_machine() {
    let mut rig = Rig::fixture(thorough(json!({ "max_slowdown": 1.25 })), |_| Fixture::new(0));
    let traffic = Traffic::on(&rig.host, "fix:0");
    for sizes in [[1, 576, 3072], [128; 3]] {
        multiply(&rig.stream, sizes);
    }
    for answer in 1..=setting("HOTBAY_RIGHT_BUILDS", 10) {
        rig.deploy(&Fixture::new(answer));
        rig.host.accelerators().refresh().unwrap();
        assert_eq!(rig.events.all("swap-failed"), Vec::<Value>::new());
        assert_eq!((rig.answer(), rig.status().warnings), (answer, Vec::new()));
    }
    traffic.finish();
}
