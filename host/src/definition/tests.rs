//! Definitions and expressions that are wrong, hostile or at their limits.

use hotbay_plugin_api::DataType;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::expression::{Expression, Values};
use super::{Definition, Purpose};

fn value(text: &str, a: i64, b: i64) -> Result<Option<i64>, String> {
    let mut values = Values::default();
    values[..2].copy_from_slice(&[a, b]);
    Ok(Expression::parse(text, &["a".to_owned(), "b".to_owned()], false)?.value(&values))
}

#[test]
fn arithmetic_has_the_usual_precedence_and_cannot_go_wrong() {
    assert_eq!(value("(a + 2*b - 3) / 2 + 1", 10, 1), Ok(Some(5)));
    assert_eq!(value("a - b - 1 + a % b * max(a, min(b, 2))", 7, 4), Ok(Some(23)));
    assert_eq!(value("(0 - a) / b", 1, 2), Ok(Some(-1)));
    for (text, a, b) in [
        ("a / b", 1, 0),
        ("a % b", 1, 0),
        ("a * b", i64::MAX, 2),
        ("a / b", i64::MIN, -1),
        ("a % b", i64::MIN, -1),
    ] {
        assert_eq!(value(text, a, b), Ok(None), "{text}");
    }
    let nested = |depth| format!("{}a{}", "(".repeat(depth), ")".repeat(depth));
    assert_eq!(value(&nested(15), 3, 0), Ok(Some(3)));
    for (text, words) in [
        (&*nested(16), "nest more than"),
        (&"a+".repeat(1000), "more than 200 characters"),
        ("99999999999999999999", "no number of 64 bits"),
        ("a +", "missing at the end"),
        ("a b", "the end was expected at \"b\""),
        ("a == b", "the end was expected"),
        ("min(a)", "`,` was expected"),
        ("c", "`c` is no integer attribute"),
    ] {
        assert!(value(text, 0, 0).unwrap_err().contains(words), "{text}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn no_text_makes_the_parser_or_the_arithmetic_panic(
        words in prop::collection::vec(prop::sample::select(&["a", "b", "0", "9223372036854775807", "+", "-", "*", "/", "%", "(", ")", "min(", ",", " ", "é", "<"][..]), 0..9),
        a in prop::sample::select(&[i64::MIN, -1, 0, i64::MAX][..]),
        b in any::<i64>(),
    ) {
        let text = words.concat();
        if let Err(why) = value(&text, a, b) {
            assert!(why.starts_with(&format!("in {text:?}, ")));
        }
    }
}

/// A pooling whose output's length is computed from an axis and two attributes.
fn pool() -> Value {
    json!({
        "name": "test.pool/1",
        "types": { "T": ["i8", "f16"] },
        "operands": [
            { "name": "x", "role": "input", "type": "T", "shape": ["c", "n"] },
            { "name": "out", "role": "output", "type": "T", "shape": ["c", "(n - width) / step + 1"] },
        ],
        "constraints": ["n >= width", "c % 2 == 1"],
        "attributes": { "properties": { "width": { "type": "integer", "default": 2 }, "step": { "type": "integer" } } },
        "examples": [{ "attributes": { "step": 2 }, "given": { "x": [[1, 2, 3, 4, 5]] }, "expected": { "out": [[2, 4]] } }],
    })
}

#[test]
fn each_mistake_in_a_definition_is_named() {
    for (pointer, value, words) in [
        ("/name", json!("pool"), "must look like"),
        ("/constraint", json!([]), "unknown field `constraint`"),
        ("/constraints", json!(["n"]), "a comparison is missing"),
        ("/operands/0/name", json!("step"), "\"step\" is used twice"),
        ("/operands/0/type", json!("U"), "is not among `types`, nor any of f16, "),
        ("/tolerance", json!(0.1), "tolerance: invalid type"),
        ("/attributes/properties/width/default", json!("a"), "a default in `attributes` is wrong"),
        ("/examples/0/attributes/widht", json!(2), "did you mean \"width\""),
        ("/examples/0/expected", json!({}), "`out` is missing from `expected`"),
        ("/operands/0/indices", json!("n"), "must be read, and hold integers"),
        ("/operands/0/shape", json!([1, 1, 1, 1, 1, 1, 1, 1, 1]), "more than 8 axes"),
        ("/operands/0/shape", json!([1.5]), "a whole number or a string"),
        ("/operands/1/role", json!("input"), "it needs an output"),
        ("/types/f32", json!(["f32"]), "a name that is no type's"),
        ("/scalars", json!([{ "name": "a", "type": "f64", "min": 0 }]), "must be an i64"),
        ("/scalars", json!([{ "name": "a", "type": "i64" }]), "in example 0, `a` is missing"),
        ("/attributes/$ref", json!("http://localhost/schema"), "only references that start with #"),
        ("/tolerance", json!({ "f16": -1 }), "at least 0"),
        ("/examples", json!([]), "from 1 to 64"),
        (
            "/examples/0/attributes/step",
            json!(0),
            "(n - width) / step + 1, where step is 0 and width is 2 and n is 5 overflows or divides by zero",
        ),
        ("/examples/0/attributes", json!({}), "`step` must be given"),
        ("/examples/0/given/x", json!([[1, 2], [3]]), "rows of different lengths"),
        ("/examples/0/given/x", json!([[1, 2, 3, 4, 128]]), "has 128, which is no i8"),
        ("/examples/0/given/out", json!([1]), "`out` is unknown, or is under the wrong key"),
        (
            "/examples/0/expected/out",
            json!([[2]]),
            "`out` has 1 on axis 1 ((n - width) / step + 1), but it must have 2",
        ),
    ] {
        let (mut source, (parent, key)) = (pool(), pointer.rsplit_once('/').unwrap());
        source.pointer_mut(parent).unwrap()[key] = value;
        let why = Definition::new(&source).unwrap_err();
        assert!(why.contains(words), "{pointer}: {why}");
    }
}

#[test]
fn an_examples_indices_must_be_in_bounds() {
    let mut source = pool();
    (source["types"]["T"], source["operands"][0]["indices"]) = (json!(["i8"]), json!("n + 1"));
    assert!(Definition::new(&source).is_ok());
    source["operands"][0]["indices"] = json!("n");
    assert!(Definition::new(&source).unwrap_err().contains("out of bounds"));
}

#[test]
fn made_up_cases_meet_the_constraints_and_reach_every_type_and_long_axes() {
    let definition = Definition::new(&pool()).unwrap();
    let inputs: Vec<_> = definition
        .suite(Purpose::Shapes)
        .into_iter()
        .map(|it| it.operands[0].clone().unwrap())
        .collect();
    assert!(inputs.iter().all(|x| x.shape[0] % 2 == 1 && x.shape[1] >= 2));
    assert!((0..2).all(|axis| inputs.iter().any(|x| x.shape[axis] > 1024)));
    assert!(
        [DataType::I8, DataType::F16].iter().all(|it| inputs.iter().any(|x| x.data_type == *it))
    );
    assert_eq!(definition.suite(Purpose::EmptyAxes), []);
}

#[test]
fn the_schema_takes_the_definitions_that_the_reader_takes() {
    let schema =
        jsonschema::validator_for(&schemars::schema_for!(super::Document).to_value()).unwrap();
    let manifest: Value =
        serde_json::from_str(include_str!("../../../plugins/attention/manifest.json")).unwrap();
    assert!(schema.is_valid(&pool()) && schema.is_valid(&manifest["named_ops"][0]));
    assert!(!schema.is_valid(&json!({ "name": "pool" })));
}
