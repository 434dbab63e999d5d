//! One call of a named op as a value, with no data: what is recorded of a program, and what checks run.

use std::fmt;

use hotbay_cases::Strided;
use hotbay_plugin_api::abi::Number;
use serde::{Deserialize, Serialize};

use super::bind::{Binder, Given};
use super::bound::Bound;
use super::expression::Values;
use super::layout::Layout;
use super::signature::{Attributes, Signature};
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpCase {
    pub(crate) op: String,
    /// JSON text.
    pub(crate) attributes: String,
    pub(crate) operands: Vec<Option<Strided>>,
    pub(crate) scalars: Vec<ScalarValue>,
}

/// A real number is kept as its bits, since JSON has no NaN.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ScalarValue {
    Integer(i64),
    Real(u64),
}

impl ScalarValue {
    pub(crate) fn given<'a, B>(self) -> Given<'a, B> {
        match self {
            Self::Integer(integer) => Given::Integer(integer),
            Self::Real(bits) => Given::Real(f64::from_bits(bits)),
        }
    }
}

impl OpCase {
    pub(crate) fn of<B>(signature: &Signature, attributes: &Attributes, call: &Bound<B>) -> Self {
        let sizes = |sizes: &[i64]| sizes.iter().map(|&size| size as usize).collect();
        let operands = call.operands.iter().map(|operand| {
            let (operand, (shape, strides)) = operand.as_ref().map(|it| (it, call.axes(it)))?;
            Some(Strided {
                data_type: operand.data_type,
                shape: sizes(shape),
                strides: sizes(strides),
            })
        });
        let mut case = Self {
            op: signature.name.clone(),
            attributes: attributes.json.clone(),
            operands: operands.collect(),
            scalars: vec![ScalarValue::Integer(0); call.scalars.len()],
        };
        case.take_scalars(signature, &call.scalars);
        case
    }

    /// Takes the scalars of another call with the same operands. It allocates nothing.
    pub(crate) fn take_scalars(&mut self, signature: &Signature, numbers: &[Number]) {
        for ((value, scalar), number) in
            self.scalars.iter_mut().zip(&signature.scalars).zip(numbers)
        {
            *value = match scalar.is_integer {
                true => ScalarValue::Integer(number.integer),
                false => ScalarValue::Real(number.real.to_bits()),
            };
        }
    }

    /// The bytes that its operands span.
    pub(crate) fn bytes(&self) -> usize {
        self.operands.iter().flatten().map(Strided::bytes).fold(0, usize::saturating_add)
    }

    /// The same call, with each operand laid out anew.
    pub(crate) fn with_layouts(&self, mut layout: impl FnMut(&Strided) -> Strided) -> Self {
        let operands = self.operands.iter().map(|it| it.as_ref().map(&mut layout)).collect();
        Self { operands, ..self.clone() }
    }
}

impl Signature {
    /// Checks a case as a call would be checked. Returns the value of each variable.
    pub(super) fn check_case(&self, case: &OpCase) -> Result<Values> {
        let attributes = serde_json::from_str(&case.attributes);
        let attributes =
            self.attributes(attributes.map_err(|it| Error::invalid(it.to_string(), ""))?)?;
        let layout = |it: &Strided| Layout::strided(&it.shape, &it.strides, usize::MAX, false);
        let layouts = case.operands.iter().map(|it| it.as_ref().map(layout).transpose());
        let layouts: Vec<_> = layouts.collect::<Result<_>>()?;
        let argument = |index: usize| match (case.operands.get(index), layouts.get(index)) {
            (Some(Some(Strided { data_type, .. })), Some(layout)) => Given::Array {
                start: (),
                data_type: *data_type,
                len: 0,
                is_writable: true,
                layout: layout.as_ref(),
            },
            (Some(None), _) => Given::Absent,
            _ => case.scalars[index - layouts.len()].given(),
        };
        let mut binder = Binder::new(self, &attributes);
        binder.bind(layouts.len() + case.scalars.len(), argument, &mut Bound::empty())?;
        Ok(binder.values)
    }

    /// For each operand of indices, one more than the greatest that it may hold. It is `None` if the case
    /// is no call of this op, or if no index would be valid.
    pub(crate) fn index_bounds(&self, case: &OpCase) -> Option<Vec<Option<i64>>> {
        let values = self.check_case(case).ok()?;
        let bounds = self.operands.iter().zip(&case.operands).map(|(operand, given)| match operand
            .indices
            .as_ref()
            .filter(|_| given.as_ref().is_some_and(|it| it.count() > 0))
        {
            Some(bound) => bound.expression.value(&values).filter(|&it| it > 0).map(Some),
            None => Some(None),
        });
        bounds.collect()
    }
}

impl fmt::Display for OpCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operands = (self.operands.iter())
            .map(|operand| operand.as_ref().map_or_else(|| "none".to_owned(), Strided::to_string));
        let scalars = self.scalars.iter().map(|scalar| match *scalar {
            ScalarValue::Integer(integer) => integer.to_string(),
            ScalarValue::Real(bits) => f64::from_bits(bits).to_string(),
        });
        write!(f, "{}({})", self.op, operands.chain(scalars).collect::<Vec<_>>().join(", "))?;
        if self.attributes == "{}" { Ok(()) } else { write!(f, " with {}", self.attributes) }
    }
}
