//! A definition's examples, as calls with their data.

use hotbay_cases::Strided;
use hotbay_cases::number::encode;
use hotbay_plugin_api::DataType;
use serde_json::Value;

use super::case::{OpCase, ScalarValue};
use super::document::{ExampleText, Role};
use super::signature::{Element, Operand, Signature};

#[derive(Debug)]
pub(crate) struct Example {
    pub(crate) case: OpCase,
    /// The elements of each operand before the call and after it. They are empty where there are none
    /// to give or to expect.
    pub(crate) given: Vec<Vec<u8>>,
    pub(crate) expected: Vec<Vec<u8>>,
}

/// The shape of nested arrays, and their elements as this type.
fn flatten(nested: &Value, data_type: DataType) -> Result<(Vec<usize>, Vec<u8>), String> {
    let (mut shape, mut level) = (Vec::new(), vec![nested]);
    while let Some(first) = level.first().and_then(|first| first.as_array()) {
        shape.push(first.len());
        let rows = level.iter().map(|row| row.as_array().filter(|row| row.len() == first.len()));
        let rows: Option<Vec<_>> = rows.collect();
        level = rows.ok_or("has rows of different lengths")?.into_iter().flatten().collect();
    }
    let element = |value: &Value| match value.as_f64().filter(|_| data_type.is_float()) {
        Some(real) => Some(encode(data_type, [real])),
        None => {
            let (whole, size) = (value.as_number()?.as_i128()?, data_type.size());
            let least = if data_type.name().starts_with('i') { -1 << (8 * size - 1) } else { 0 };
            (least..least + (1 << (8 * size)))
                .contains(&whole)
                .then(|| whole.to_le_bytes()[..size].to_vec())
        }
    };
    let elements = level
        .iter()
        .map(|value| element(value).ok_or_else(|| format!("has {value}, which is no {data_type}")));
    Ok((shape, elements.collect::<Result<Vec<_>, _>>()?.concat()))
}

impl Example {
    pub(super) fn new(signature: &Signature, text: &ExampleText) -> Result<Self, String> {
        let attributes = signature.attributes(text.attributes.clone().into());
        let attributes = attributes.map_err(|error| error.message().to_owned())?.json;
        let role_of =
            |name: &str| signature.operands.iter().find(|it| it.name == name).map(|it| it.role);
        let is_scalar = |name: &str| signature.scalars.iter().any(|it| it.name == name);
        let stray = (text.given.keys())
            .find(|name| role_of(name).is_none_or(|it| it == Role::Output) && !is_scalar(name))
            .or(text.expected.keys().find(|name| role_of(name).is_none_or(|it| it == Role::Input)))
            .or(text.types.keys().find(|name| signature.types.iter().all(|(it, _)| it != *name)));
        if let Some(name) = stray {
            return Err(format!("`{name}` is unknown, or is under the wrong key"));
        }

        let scalars = signature.scalars.iter().map(|scalar| {
            let value = text.given.get(&scalar.name).unwrap_or(&Value::Null);
            match scalar.is_integer {
                true => value.as_i64().map(ScalarValue::Integer),
                false => value.as_f64().map(|real| ScalarValue::Real(real.to_bits())),
            }
            .ok_or_else(|| format!("`{}` is missing, or is not of its type", scalar.name))
        });
        let (op, scalars) = (signature.name.clone(), scalars.collect::<Result<_, _>>()?);
        let case = OpCase { op, attributes, operands: Vec::new(), scalars };
        let mut example = Self { case, given: Vec::new(), expected: Vec::new() };
        for operand in &signature.operands {
            example
                .add(signature, operand, text)
                .map_err(|why| format!("`{}` {why}", operand.name))?;
        }
        signature.check_case(&example.case).map_err(|error| error.message().to_owned())?;
        example.check_indices(signature).map(|()| example)
    }

    fn add(
        &mut self,
        signature: &Signature,
        operand: &Operand,
        text: &ExampleText,
    ) -> Result<(), String> {
        let data_type = match operand.element {
            Element::Fixed(data_type) => data_type,
            Element::Variable(index) => {
                let (name, choices) = &signature.types[index];
                text.types.get(name).copied().unwrap_or(choices[0])
            }
        };
        let [given, expected] = [&text.given, &text.expected]
            .map(|values| values.get(&operand.name).map(|it| flatten(it, data_type)).transpose());
        let (given, expected) = (given?, expected?);
        let shapes = [&given, &expected].map(|it| it.as_ref().map(|(shape, _)| shape));
        if shapes == [None; 2] && !operand.is_optional {
            let key = if operand.role == Role::Output { "expected" } else { "given" };
            return Err(format!("is missing from `{key}`"));
        }
        if operand.role == Role::InOut && shapes[0] != shapes[1] {
            return Err("must be both given and expected, in one shape".to_owned());
        }
        self.case
            .operands
            .push(shapes[0].or(shapes[1]).map(|it| Strided::dense(data_type, it.clone())));
        self.given.push(given.unwrap_or_default().1);
        self.expected.push(expected.unwrap_or_default().1);
        Ok(())
    }

    /// The host runs examples in the program's process, so a wrong index in one must not get that far.
    fn check_indices(&self, signature: &Signature) -> Result<(), String> {
        let out_of_bounds = || "an index is out of bounds".to_owned();
        let bounds = signature.index_bounds(&self.case).ok_or_else(out_of_bounds)?;
        for ((bound, operand), bytes) in bounds.iter().zip(&self.case.operands).zip(&self.given) {
            if let (Some(bound), Some(operand)) = (bound, operand)
                && !operand.holds_only(bytes, 0..i128::from(*bound))
            {
                return Err(out_of_bounds());
            }
        }
        Ok(())
    }
}
