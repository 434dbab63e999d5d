//! The part of a definition that calls are checked against, on which all providers of a name agree.

use std::collections::HashSet;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use hotbay_plugin_api::DataType;
use serde_json::Value;

use super::document::{Document, ExpressionText, OperandText, Role, ScalarText, ScalarType};
use super::expression::{Expression, MOST_VARIABLES, Values, is_name};
use super::layout::MOST_AXES;
use crate::config::{Problem, Schema};
use crate::error::{Error, Result};

pub(crate) const MOST_OPERANDS: usize = 16;
pub(super) const MOST_SCALARS: usize = 8;
const MOST_CONSTRAINTS: usize = 16;
pub(super) const MOST_TYPE_VARIABLES: usize = 8;

#[derive(Debug)]
pub(crate) struct Signature {
    pub(crate) name: String,
    pub(crate) operands: Vec<Operand>,
    pub(crate) scalars: Vec<Scalar>,
    pub(super) constraints: Vec<Formula>,
    pub(super) types: Vec<(String, Vec<DataType>)>,
    /// The names of the variables, by slot. The integer attributes come first, and then the axes.
    pub(super) variables: Vec<String>,
    pub(super) attribute_count: usize,
    attributes: Schema,
    /// That schema, less the words that are only for people.
    bare_attributes: Value,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Operand {
    pub(crate) name: String,
    pub(crate) role: Role,
    pub(super) element: Element,
    pub(super) shape: Vec<Formula>,
    pub(super) is_optional: bool,
    pub(super) indices: Option<Formula>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Element {
    Fixed(DataType),
    /// Its place among the signature's types.
    Variable(usize),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Scalar {
    pub(crate) name: String,
    pub(super) is_integer: bool,
    /// The least and the most that it may be.
    pub(super) bounds: [Option<Formula>; 2],
}

/// An expression, with its text for messages.
#[derive(Debug)]
pub(super) struct Formula {
    pub(super) expression: Expression,
    pub(super) variables: u32,
    pub(super) text: String,
}

impl PartialEq for Formula {
    fn eq(&self, other: &Self) -> bool {
        self.expression == other.expression
    }
}

/// Attributes that match an op's schema.
#[derive(Clone, Debug)]
pub(crate) struct Attributes {
    /// With defaults filled in.
    pub(crate) json: String,
    pub(crate) hash: u64,
    /// The slots of the integer attributes are filled in.
    pub(super) values: Values,
}

fn is_op_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_lowercase())
            && word
                .chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c))
    };
    name.split_once('/').is_some_and(|(words, major)| {
        let is_number = !major.is_empty() && major.bytes().all(|c| c.is_ascii_digit());
        name.len() <= 128 && is_number && words.contains('.') && words.split('.').all(is_word)
    })
}

fn type_named(name: &str) -> Option<DataType> {
    DataType::ALL.iter().copied().find(|it| it.name() == name)
}

fn at_most(count: usize, most: usize, what: &str) -> Result<(), String> {
    if count <= most { Ok(()) } else { Err(format!("it has more than {most} {what}")) }
}

/// A schema without its titles and descriptions. An attribute may have one of those names, but then
/// its value is a schema and no string.
fn bare(schema: &Value) -> Value {
    let is_prose = |key: &str, value: &Value| {
        value.is_string() && ["title", "description", "$comment", "$schema"].contains(&key)
    };
    match schema {
        Value::Object(map) => (map.iter().filter(|(key, value)| !is_prose(key, value)))
            .map(|(key, value)| (key.clone(), bare(value)))
            .collect(),
        Value::Array(items) => items.iter().map(bare).collect(),
        other => other.clone(),
    }
}

impl Signature {
    pub(super) fn new(document: &Document) -> Result<Self, String> {
        let Document { name, operands, scalars, constraints, types, attributes, .. } = document;
        if !is_op_name(name) {
            return Err("its `name` must look like \"acme.attention/1\", in lower case".to_owned());
        }
        at_most(operands.len(), MOST_OPERANDS, "operands")?;
        at_most(scalars.len(), MOST_SCALARS, "scalars")?;
        at_most(constraints.len(), MOST_CONSTRAINTS, "constraints")?;
        at_most(types.len(), MOST_TYPE_VARIABLES, "type variables")?;
        if let Some((name, _)) =
            types.iter().find(|(name, list)| list.is_empty() || type_named(name).is_some())
        {
            return Err(format!(
                "the type variable `{name}` needs some types, and a name that is no type's"
            ));
        }
        if operands.iter().all(|operand| operand.role == Role::Input || operand.optional) {
            return Err("it needs an output that is not optional".to_owned());
        }

        // The command and Python pass all three sorts by name.
        let properties = || attributes["properties"].as_object().into_iter().flatten();
        let mut seen: HashSet<_> = properties().map(|(name, _)| name).collect();
        let mut names = operands.iter().map(|it| &it.name).chain(scalars.iter().map(|it| &it.name));
        if let Some(name) = names.find(|name| !(is_name(name) && seen.insert(name))) {
            return Err(format!(
                "{name:?} is used twice, or is not a name of letters, digits and `_`"
            ));
        }

        let integers =
            properties().filter(|(name, schema)| schema["type"] == "integer" && is_name(name));
        let mut variables: Vec<_> = integers.map(|(name, _)| name.clone()).collect();
        variables.sort();
        let attribute_count = variables.len();
        for length in operands.iter().flat_map(|operand| operand.shape.iter().take(MOST_AXES)) {
            if let ExpressionText::Text(text) = length
                && is_name(text.trim())
                && !variables.iter().any(|known| known == text.trim())
            {
                variables.push(text.trim().to_owned());
            }
        }
        at_most(variables.len(), MOST_VARIABLES, "axes and integer attributes")?;

        // A misspelt attribute must not silently get its default.
        let mut attributes = attributes.clone();
        if let Some(schema) =
            attributes.as_object_mut().filter(|it| !it.contains_key("unevaluatedProperties"))
        {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        let schema = Schema::new(&attributes).map_err(|why| format!("in `attributes`, {why}"))?;
        let mut problems = schema.apply(&mut Value::Object(Default::default()), Path::new(""), "");
        // Those at the top are about attributes that have no default.
        problems.retain(|problem| !problem.at.is_empty());
        if !problems.is_empty() {
            return Err(format!(
                "a default in `attributes` is wrong: {}",
                Problem::refusal(&problems).message()
            ));
        }

        let mut signature = Self {
            name: name.clone(),
            operands: Vec::new(),
            scalars: Vec::new(),
            constraints: Vec::new(),
            types: types.clone().into_iter().collect(),
            variables,
            attribute_count,
            attributes: schema,
            bare_attributes: bare(&attributes),
        };
        signature.operands =
            operands.iter().map(|it| signature.operand(it)).collect::<Result<_, _>>()?;
        signature.scalars =
            scalars.iter().map(|it| signature.scalar(it)).collect::<Result<_, _>>()?;
        signature.constraints = constraints
            .iter()
            .map(|text| signature.formula(text, true))
            .collect::<Result<_, _>>()?;
        Ok(signature)
    }

    fn formula(&self, text: &str, is_comparison: bool) -> Result<Formula, String> {
        let expression = Expression::parse(text, &self.variables, is_comparison)?;
        Ok(Formula { variables: expression.variables(), expression, text: text.trim().to_owned() })
    }

    fn number(&self, text: &ExpressionText) -> Result<Formula, String> {
        match *text {
            ExpressionText::Text(ref text) => self.formula(text, false),
            ExpressionText::Number(number) => Ok(Formula {
                expression: Expression::Number(number),
                variables: 0,
                text: number.to_string(),
            }),
        }
    }

    fn operand(&self, text: &OperandText) -> Result<Operand, String> {
        let OperandText { name, role, data_type, shape, optional, indices } = text;
        at_most(shape.len(), MOST_AXES, &format!("axes in `{name}`"))?;
        let variable = self.types.iter().position(|(variable, _)| variable == data_type);
        let element = (type_named(data_type)
            .map(Element::Fixed)
            .or(variable.map(Element::Variable)))
        .ok_or_else(|| {
            let all = DataType::ALL.iter().map(|it| it.name()).collect::<Vec<_>>().join(", ");
            format!("the type {data_type:?} of `{name}` is not among `types`, nor any of {all}")
        })?;
        if indices.is_some()
            && (*role == Role::Output || self.choices(element).iter().any(|it| it.is_float()))
        {
            return Err(format!("`{name}` has `indices`, so it must be read, and hold integers"));
        }
        Ok(Operand {
            name: name.clone(),
            role: *role,
            element,
            shape: shape.iter().map(|length| self.number(length)).collect::<Result<_, _>>()?,
            is_optional: *optional,
            indices: indices.as_ref().map(|bound| self.number(bound)).transpose()?,
        })
    }

    fn scalar(
        &self,
        ScalarText { name, data_type, min, max }: &ScalarText,
    ) -> Result<Scalar, String> {
        let is_integer = *data_type == ScalarType::I64;
        if !is_integer && (min.is_some() || max.is_some()) {
            return Err(format!("`{name}` has a bound, so it must be an i64"));
        }
        let [min, max] =
            [min, max].map(|bound| bound.as_ref().map(|it| self.number(it)).transpose());
        Ok(Scalar { name: name.clone(), is_integer, bounds: [min?, max?] })
    }

    /// The types that an operand may have.
    pub(super) fn choices(&self, element: Element) -> Vec<DataType> {
        match element {
            Element::Fixed(data_type) => vec![data_type],
            Element::Variable(index) => self.types[index].1.clone(),
        }
    }

    /// The operand that holds indices, if there is one. The host then cannot vouch for a call.
    pub(crate) fn unchecked_operand(&self) -> Option<&str> {
        self.operands.iter().find(|operand| operand.indices.is_some()).map(|it| it.name.as_str())
    }

    /// Names the first part in which two signatures of one name differ.
    pub(crate) fn difference(&self, other: &Self) -> Option<&'static str> {
        let parts = [
            (self.bare_attributes == other.bare_attributes, "attributes"),
            (self.types == other.types, "types"),
            (self.variables == other.variables && self.operands == other.operands, "operands"),
            (self.scalars == other.scalars, "scalars"),
            (self.constraints == other.constraints, "constraints"),
        ];
        parts.into_iter().find(|(is_same, _)| !is_same).map(|(_, part)| part)
    }

    /// Checks attributes, and fills in their defaults. Null stands for none.
    pub(crate) fn attributes(&self, mut given: Value) -> Result<Attributes> {
        let refuse = |why: &str| {
            let help = format!("`hotbay ops {}` shows the attributes that it takes", self.name);
            Error::invalid(format!("{}: wrong attributes: {why}", self.name), help)
        };
        match given {
            Value::Null => given = Value::Object(Default::default()),
            Value::Object(_) => {}
            _ => return Err(refuse("they are not a JSON object")),
        }
        let problems = self.attributes.apply(&mut given, Path::new(""), "");
        if !problems.is_empty() {
            return Err(refuse(Problem::refusal(&problems).message()));
        }
        let mut values = Values::default();
        for (name, value) in self.variables[..self.attribute_count].iter().zip(&mut values) {
            // The schema takes 3.0 for an integer, and the plugin must get it as one.
            let whole = given[name].as_f64().filter(|it| it.abs() < 1e15).map(|it| it as i64);
            match given[name].as_i64().or(whole) {
                Some(number) => (*value, given[name]) = (number, number.into()),
                None if self.is_in_a_formula(name) => {
                    return Err(refuse(&format!(
                        "`{name}` must be given, as an integer of 64 bits"
                    )));
                }
                None => {}
            }
        }
        let (json, mut hasher) = (given.to_string(), DefaultHasher::new());
        json.hash(&mut hasher);
        Ok(Attributes { json, hash: hasher.finish(), values })
    }

    fn is_in_a_formula(&self, name: &str) -> bool {
        let slot = self.variables.iter().position(|known| known == name).expect("it has a slot");
        let of_operands = self.operands.iter().flat_map(|it| it.shape.iter().chain(&it.indices));
        let of_scalars = self.scalars.iter().flat_map(|it| it.bounds.iter().flatten());
        of_operands
            .chain(of_scalars)
            .chain(&self.constraints)
            .any(|it| it.variables >> slot & 1 == 1)
    }

    pub(super) fn describe(&self, operand: &Operand) -> String {
        let element = match operand.element {
            Element::Fixed(data_type) => data_type.name(),
            Element::Variable(index) => &self.types[index].0,
        };
        let shape: Vec<_> = operand.shape.iter().map(|length| length.text.as_str()).collect();
        format!("{element}[{}]", shape.join(", "))
    }
}

/// One line, such as `acme.scale/1(x: f32[n], out: &mut f32[n])`.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operands = self.operands.iter().map(|operand| {
            let role = match operand.role {
                Role::Input => "",
                Role::Output => "&mut ",
                Role::InOut => "in-out &mut ",
            };
            let optional = if operand.is_optional { "?" } else { "" };
            let bound =
                operand.indices.as_ref().map(|it| format!(" < {}", it.text)).unwrap_or_default();
            format!("{}{optional}: {role}{}{bound}", operand.name, self.describe(operand))
        });
        let scalars = self.scalars.iter().map(|Scalar { name, is_integer, bounds }| {
            let [min, max] = bounds.each_ref().map(|it| it.as_ref().map_or("", |it| &it.text));
            let range = if min.is_empty() && max.is_empty() {
                String::new()
            } else {
                format!(" in {min}..={max}")
            };
            format!("{name}: {}{range}", if *is_integer { "i64" } else { "f64" })
        });
        write!(f, "{}({})", self.name, operands.chain(scalars).collect::<Vec<_>>().join(", "))?;
        let types = self.types.iter().map(|(name, list)| {
            format!("{name} is {}", list.iter().map(|it| it.name()).collect::<Vec<_>>().join("|"))
        });
        let terms: Vec<_> =
            types.chain(self.constraints.iter().map(|it| it.text.clone())).collect();
        if terms.is_empty() { Ok(()) } else { write!(f, " where {}", terms.join(", ")) }
    }
}
