//! Works out the shapes of a call's outputs from those of its inputs.

use hotbay_plugin_api::DataType;

use super::bind::Binder;
use super::document::Role;
use super::signature::{Attributes, Element, MOST_TYPE_VARIABLES, Signature};
use crate::error::Result;

/// One operand of a call, from [`NamedOp::shapes`](crate::NamedOp::shapes).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OperandShape {
    /// The type of its elements.
    pub data_type: DataType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// If it holds indices, each must be at least 0 and less than this.
    pub indices_below: Option<i64>,
}

impl Signature {
    /// See [`formulas`](crate::binding::formulas).
    pub(crate) fn formulas(&self, attributes: &Attributes) -> serde_json::Value {
        let shapes =
            self.operands.iter().map(|it| it.shape.iter().map(|length| &length.expression));
        let shapes: Vec<Vec<_>> = shapes.map(Iterator::collect).collect();
        serde_json::json!([attributes.values[..self.attribute_count], shapes])
    }

    pub(crate) fn infer(
        &self,
        attributes: &Attributes,
        given: &[Option<(DataType, &[usize])>],
    ) -> Result<Vec<Option<OperandShape>>> {
        let (mut binder, mut types) = (Binder::new(self, attributes), [None; MOST_TYPE_VARIABLES]);
        if given.len() != self.operands.len() {
            return Err(binder.refuse(format_args!(
                "it has {} operands, not {}",
                self.operands.len(),
                given.len()
            )));
        }
        // The second pass checks the lengths whose formulas the first could not work out yet.
        for _ in 0..2 {
            for (index, (operand, given)) in self.operands.iter().zip(given).enumerate() {
                match given {
                    Some((data_type, shape)) => {
                        binder.check_type(index, *data_type, &mut types)?;
                        let shape: Vec<_> =
                            shape.iter().map(|&len| len.min(i64::MAX as usize) as i64).collect();
                        binder.take_shape(index, &shape)?;
                    }
                    None if operand.role == Role::Output => {}
                    None => binder.check_absent(operand, true)?,
                }
            }
        }
        let shapes = self.operands.iter().zip(given).map(|(operand, given)| {
            let indices_below =
                operand.indices.as_ref().map(|bound| binder.value(bound)).transpose()?;
            if let Some((data_type, shape)) = given {
                return Ok(Some(OperandShape {
                    data_type: *data_type,
                    shape: shape.to_vec(),
                    indices_below,
                }));
            }
            let is_known = operand.shape.iter().all(|length| length.variables & !binder.known == 0);
            if operand.role != Role::Output || !is_known && operand.is_optional {
                return Ok(None);
            }
            let lengths = operand
                .shape
                .iter()
                .map(|length| binder.value(length))
                .collect::<Result<Vec<_>>>()?;
            let shape: Option<_> =
                lengths.into_iter().map(|len| usize::try_from(len).ok()).collect();
            let shape = shape.filter(|_| is_known).ok_or_else(|| {
                binder
                    .refuse(format_args!("no shape of `{}` follows from the inputs", operand.name))
            })?;
            let data_type = match operand.element {
                Element::Fixed(data_type) => data_type,
                Element::Variable(index) => {
                    types[index].map_or(self.types[index].1[0], |(it, _)| it)
                }
            };
            Ok(Some(OperandShape { data_type, shape, indices_below }))
        });
        binder.check_constraints()?;
        shapes.collect()
    }
}
