//! A definition as its author writes it. `schemas/op.json` is derived from these types.
//!
//! An unknown key is an error, unlike in the rest of a manifest: a misspelt bound would leave calls
//! unchecked.

use std::collections::BTreeMap;

use hotbay_plugin_api::DataType;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

/// One of a manifest's `named_ops`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "The definition of a named op")]
pub(crate) struct Document {
    /// The maker, the op and its major version, as in `acme.attention/1`.
    #[schemars(pattern(r"^[a-z][a-z0-9_-]*(\.[a-z][a-z0-9_-]*)+/[0-9]+$"), length(max = 128))]
    pub(super) name: String,
    /// What it computes.
    #[serde(default)]
    #[expect(dead_code, reason = "it is for people, who read it in the source")]
    description: String,
    /// Type variables, each with the types that it may stand for in a call.
    #[serde(default)]
    pub(super) types: BTreeMap<String, Vec<DataType>>,
    /// Its arrays, in the order in which a call passes them.
    #[schemars(length(min = 1, max = 16))]
    pub(super) operands: Vec<OperandText>,
    /// Numbers that may change with each call. A call passes them after the operands.
    #[serde(default)]
    #[schemars(length(max = 8))]
    pub(super) scalars: Vec<ScalarText>,
    /// Comparisons that every call must meet, as in `h % g == 0`.
    #[serde(default)]
    #[schemars(length(max = 16))]
    pub(super) constraints: Vec<String>,
    /// The JSON Schema of the settings that fix a plan. Without one the op takes none.
    #[serde(default = "no_attributes")]
    pub(super) attributes: Value,
    /// By type, how far a right answer may be from another, as a share of the element's size plus the
    /// operand's mean size.
    #[serde(default)]
    pub(super) tolerance: BTreeMap<DataType, f64>,
    /// Two runs may give different answers, so no answer is compared with any other.
    #[serde(default)]
    pub(super) nondeterministic: bool,
    /// Small calls with their answers.
    #[schemars(length(min = 1, max = 64))]
    pub(super) examples: Vec<ExampleText>,
}

fn no_attributes() -> Value {
    serde_json::json!({ "type": "object", "additionalProperties": false })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct OperandText {
    pub(super) name: String,
    pub(super) role: Role,
    /// A type such as `f32`, or a type variable.
    #[serde(rename = "type")]
    pub(super) data_type: String,
    /// The length of each axis.
    #[schemars(length(max = 8))]
    pub(super) shape: Vec<ExpressionText>,
    /// A call may leave it out.
    #[serde(default)]
    pub(super) optional: bool,
    /// Its elements are indices, from 0 to one less than this. The host cannot check them.
    pub(super) indices: Option<ExpressionText>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(inline)]
pub(crate) enum Role {
    Input,
    Output,
    InOut,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct ScalarText {
    pub(super) name: String,
    #[serde(rename = "type")]
    pub(super) data_type: ScalarType,
    /// The least that an `i64` may be.
    pub(super) min: Option<ExpressionText>,
    /// The most that an `i64` may be.
    pub(super) max: Option<ExpressionText>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(super) enum ScalarType {
    I64,
    F64,
}

/// A whole number, or text of such numbers, axes, integer attributes, `+ - * / %`, `min`, `max` and
/// parentheses.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a length or a bound must be a whole number or a string")]
#[schemars(rename = "Expression")]
pub(super) enum ExpressionText {
    Number(i64),
    Text(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(super) struct ExampleText {
    #[serde(default)]
    pub(super) attributes: Map<String, Value>,
    /// The type that each type variable stands for. By default it is the first of its list.
    #[serde(default)]
    pub(super) types: BTreeMap<String, DataType>,
    /// Each input and in-out operand as nested arrays, and each scalar, by name.
    pub(super) given: Map<String, Value>,
    /// Each output and in-out operand afterwards.
    pub(super) expected: Map<String, Value>,
}
