//! Calls that a definition allows, made up around its examples. They are the same on every run.

use hotbay_cases::{Strided, noise};
use hotbay_plugin_api::DataType;

use super::Definition;
use super::case::{OpCase, ScalarValue};
use super::expression::Values;
use super::signature::Element;

/// What a made-up case is meant to reach.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// Every type, optional operands left out, and lengths around the widths of vectors and tiles.
    Shapes,
    /// One axis has the length 0.
    EmptyAxes,
}

/// An axis takes each of these lengths in turn, or the next that the constraints allow. They leave every
/// remainder of a vector of eight.
const LENGTHS: [i64; 9] = [1, 2, 7, 17, 30, 45, 64, 131, 1100];
/// The lengths that the other axes may take meanwhile, if not their example's.
const OTHER_LENGTHS: [i64; 12] = [1, 2, 3, 4, 5, 7, 8, 12, 16, 32, 33, 64];
const ATTEMPTS: u64 = 192;
const MOST_BYTES: usize = 1 << 20;
/// Cases are made around this many of an op's examples.
const MOST_EXAMPLES: usize = 4;

impl Definition {
    pub(crate) fn suite(&self, purpose: Purpose) -> Vec<OpCase> {
        let (signature, mut cases) = (&self.signature, Vec::<OpCase>::new());
        let axes = signature.attribute_count..signature.variables.len();
        let lengths: &[i64] = if purpose == Purpose::EmptyAxes { &[0] } else { &LENGTHS };
        for example in self.examples.iter().take(MOST_EXAMPLES) {
            let start = signature.check_case(&example.case).expect("every example was checked");
            for (slot, &len) in
                axes.clone().flat_map(|slot| lengths.iter().map(move |len| (slot, len)))
            {
                let turn = cases.len();
                let found = (0..ATTEMPTS).find_map(|attempt| {
                    let (mut values, dice) = (start, noise(axes.end, (turn as u64) << 8 | attempt));
                    for other in axes.clone() {
                        values[other] = match dice[other] as usize {
                            roll @ ..128 => OTHER_LENGTHS[roll % OTHER_LENGTHS.len()],
                            roll => values[other].saturating_mul([1, 1, 2, 3][roll % 4]),
                        };
                    }
                    values[slot] = if len == 0 { 0 } else { len + attempt as i64 / 6 };
                    self.case_at(&values, &example.case, turn)
                });
                cases.extend(found.filter(|case| !cases.contains(case)));
            }
        }
        cases
    }

    /// The call with these axes, and with the attributes of `model`, if the definition allows it.
    /// Successive turns take the types, the optional operands and the bounds of scalars in rotation.
    fn case_at(&self, values: &Values, model: &OpCase, turn: usize) -> Option<OpCase> {
        let signature = &self.signature;
        let type_of = |element| -> DataType {
            let skipped = if let Element::Variable(index) = element {
                &signature.types[..index]
            } else {
                &[]
            };
            let (choices, period) = (
                signature.choices(element),
                skipped.iter().map(|it| it.1.len()).product::<usize>(),
            );
            choices[turn / period % choices.len()]
        };
        let mut case = model.clone();
        for (index, (operand, given)) in
            signature.operands.iter().zip(&mut case.operands).enumerate()
        {
            let shape =
                operand.shape.iter().map(|it| usize::try_from(it.expression.value(values)?).ok());
            let is_present = !operand.is_optional || noise(16, turn as u64)[index] < 160;
            let shape: Vec<_> = shape.collect::<Option<_>>()?;
            shape
                .iter()
                .try_fold(1_usize, |count, &len| count.checked_mul(len.max(1)))
                .filter(|&it| it <= MOST_BYTES)?;
            *given = is_present.then(|| Strided::dense(type_of(operand.element), shape));
        }
        for (scalar, value) in signature.scalars.iter().zip(&mut case.scalars) {
            let bounds = scalar.bounds.each_ref().map(|it| it.as_ref()?.expression.value(values));
            if let ScalarValue::Integer(value) = value {
                let (least, most) = (bounds[0].unwrap_or(*value), bounds[1].unwrap_or(*value));
                *value = [most, least, least.midpoint(most)][turn % 3];
            }
        }
        (case.bytes() <= MOST_BYTES && signature.index_bounds(&case).is_some()).then_some(case)
    }
}
