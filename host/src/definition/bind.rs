//! Checks a call's arguments against a signature, and finds the shape of every operand.
//!
//! Every call of a named op comes through here, so a call that is right allocates nothing.

use hotbay_plugin_api::DataType;
use hotbay_plugin_api::abi::Number;

use super::bound::{Bound, Placed};
use super::document::Role;
use super::expression::{Expression, MOST_VARIABLES, Values};
use super::layout::{Layout, dense_strides};
use super::signature::{
    Attributes, Element, Formula, MOST_TYPE_VARIABLES, Operand, Scalar, Signature,
};
use crate::error::{Error, Result};

/// One argument. A `B` stands for a place in a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Given<'a, B> {
    Absent,
    Integer(i64),
    Real(f64),
    /// Without a `layout`, its elements take the shape that the other arguments imply.
    Array {
        start: B,
        data_type: DataType,
        len: usize,
        is_writable: bool,
        layout: Option<&'a Layout>,
    },
}

/// The state of one check.
pub(super) struct Binder<'s> {
    signature: &'s Signature,
    pub(super) values: Values,
    /// A bit for each slot that has a value.
    pub(super) known: u32,
    /// For each axis, the operand that gave its length.
    origins: [u8; MOST_VARIABLES],
}

impl Signature {
    /// Fills `bound`, which must be empty. An error names the operand, the axis and both values.
    #[inline(always)]
    pub(crate) fn bind<'a, B: Copy>(
        &self,
        attributes: &Attributes,
        (count, argument): (usize, impl Fn(usize) -> Given<'a, B>),
        bound: &mut Bound<B>,
    ) -> Result<()> {
        Binder::new(self, attributes).bind(count, argument, bound)
    }
}

impl<'s> Binder<'s> {
    #[inline(always)]
    pub(super) fn new(signature: &'s Signature, attributes: &Attributes) -> Self {
        let count = signature.attribute_count;
        let mut binder =
            Self { signature, values: [0; _], known: (1 << count) - 1, origins: [0; _] };
        if count > 0 {
            binder.values = attributes.values;
        }
        binder
    }

    #[cold]
    #[inline(never)]
    pub(super) fn refuse(&self, message: std::fmt::Arguments) -> Error {
        let message = format!("{}: {message}", self.signature.name);
        Error::invalid(message, format!("match the call to {}", self.signature))
    }

    #[inline(always)]
    pub(super) fn bind<'a, B: Copy>(
        &mut self,
        count: usize,
        argument: impl Fn(usize) -> Given<'a, B>,
        bound: &mut Bound<B>,
    ) -> Result<()> {
        let Signature { operands, scalars, .. } = self.signature;
        let wanted = operands.len() + scalars.len();
        if count != wanted {
            return Err(self.refuse(format_args!("it takes {wanted} arguments, not {count}")));
        }

        // First come the operands whose shapes are plain to see, since they give the axes their lengths.
        // There is a bit here for each operand that has a computed length, and for each that has no shape.
        let (mut computed, mut shapeless) = (0_u32, 0_u32);
        let mut types = [None; MOST_TYPE_VARIABLES];
        for (index, operand) in operands.iter().enumerate() {
            let given = argument(index);
            let Given::Array { start, data_type, len, is_writable, layout } = given else {
                self.check_absent(operand, matches!(given, Given::Absent))?;
                bound.push(None);
                continue;
            };
            self.check_type(index, data_type, &mut types)?;
            if operand.role != Role::Input && !is_writable {
                return Err(self
                    .refuse(format_args!("`{}` is written, so it must be `&mut`", operand.name)));
            }
            let (first, rank) = (bound.sizes.len(), operand.shape.len());
            let is_settled = match layout {
                Some(layout) => {
                    bound.sizes.extend(layout.shape().iter().copied());
                    bound.sizes.extend(layout.strides().iter().copied());
                    self.take_shape(index, layout.shape())?
                }
                None if rank == 1 => {
                    bound.sizes.push(len as i64);
                    bound.sizes.push(1);
                    self.take_shape(index, &[len as i64])?
                }
                None => {
                    bound.sizes.extend(std::iter::repeat_n(0, 2 * rank));
                    shapeless |= 1 << index;
                    true
                }
            };
            computed |= u32::from(!is_settled) << index;
            let (role, extent) = (operand.role, layout.map_or(len, |layout| layout.extent));
            bound.push(Some(Placed {
                start,
                data_type,
                role,
                extent,
                first: first as u16,
                rank: rank as u8,
            }));
        }
        if computed | shapeless != 0 {
            self.settle(computed, shapeless, bound)?;
        }
        self.check_constraints()?;
        for (index, scalar) in scalars.iter().enumerate() {
            bound.scalars.push(self.number(scalar, argument(operands.len() + index))?);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check_constraints(&self) -> Result<()> {
        for constraint in &self.signature.constraints {
            if self.value(constraint)? == 0 {
                return Err(self.refuse(format_args!("it needs {}", self.with_values(constraint))));
            }
        }
        Ok(())
    }

    pub(super) fn check_absent(
        &self,
        Operand { name, is_optional, .. }: &Operand,
        is_absent: bool,
    ) -> Result<()> {
        match (is_absent, is_optional) {
            (true, true) => Ok(()),
            (true, false) => Err(self.refuse(format_args!("`{name}` is not optional"))),
            (false, _) => Err(self.refuse(format_args!("`{name}` takes a buffer, not a scalar"))),
        }
    }

    /// `types` has the type of each type variable so far, and the operand that gave it.
    #[inline(always)]
    pub(super) fn check_type(
        &self,
        index: usize,
        given: DataType,
        types: &mut [Option<(DataType, u8)>; MOST_TYPE_VARIABLES],
    ) -> Result<()> {
        let Signature { operands, types: variables, .. } = self.signature;
        let Operand { name, element, .. } = &operands[index];
        match *element {
            Element::Fixed(wanted) if wanted == given => return Ok(()),
            Element::Variable(variable) if variables[variable].1.contains(&given) => {
                let (wanted, origin) = *types[variable].get_or_insert((given, index as u8));
                if wanted == given {
                    return Ok(());
                }
                let other = &operands[origin as usize].name;
                return Err(self
                    .refuse(format_args!("`{name}` holds {given}, but `{other}` holds {wanted}")));
            }
            _ => {}
        }
        let choices =
            || self.signature.choices(*element).iter().map(|it| it.name()).collect::<Vec<_>>();
        Err(self.refuse(format_args!("`{name}` holds {given}, not {}", choices().join(" or "))))
    }

    /// Checks an operand's axes, and gives its length to each that has none yet. Returns false if it
    /// has a length whose formula cannot be worked out yet.
    #[inline(always)]
    pub(super) fn take_shape(&mut self, index: usize, shape: &[i64]) -> Result<bool> {
        let operand = &self.signature.operands[index];
        if shape.len() != operand.shape.len() {
            let (name, wanted) = (&operand.name, self.signature.describe(operand));
            return Err(self
                .refuse(format_args!("`{name}` has the shape {shape:?}, which is not {wanted}")));
        }
        let mut is_settled = true;
        for (axis, (formula, &len)) in operand.shape.iter().zip(shape).enumerate() {
            match formula.expression {
                _ if formula.variables & !self.known == 0 => {
                    if self.value(formula)? != len {
                        return Err(self.wrong_length(operand, axis, len));
                    }
                }
                Expression::Variable(slot) => self.learn(slot, len, index),
                _ => is_settled = false,
            }
        }
        Ok(is_settled)
    }

    #[inline(always)]
    fn learn(&mut self, slot: usize, len: i64, operand: usize) {
        (self.values[slot], self.origins[slot]) = (len, operand as u8);
        self.known |= 1 << slot;
    }

    #[cold]
    fn wrong_length(&self, Operand { name, shape, .. }: &Operand, axis: usize, len: i64) -> Error {
        let formula @ Formula { text, expression, .. } = &shape[axis];
        let wanted = expression.value(&self.values).unwrap_or(0);
        let rival = match *expression {
            Expression::Variable(slot) if slot >= self.signature.attribute_count => {
                format!(
                    "`{}` has {wanted}",
                    self.signature.operands[self.origins[slot] as usize].name
                )
            }
            Expression::Binary(..) => {
                format!("it must have {wanted}, which is {}", self.with_values(formula))
            }
            _ => format!("it must have {wanted}"),
        };
        self.refuse(format_args!("`{name}` has {len} on axis {axis} ({text}), but {rival}"))
    }

    /// A formula's text, with the value of each variable in it.
    fn with_values(&self, Formula { text, variables, .. }: &Formula) -> String {
        let used = self.signature.variables.iter().zip(self.values).enumerate();
        let used = used.filter(|(slot, _)| variables >> slot & 1 == 1);
        let values: Vec<_> = used.map(|(_, (name, value))| format!("{name} is {value}")).collect();
        if values.is_empty() {
            text.clone()
        } else {
            format!("{text}, where {}", values.join(" and "))
        }
    }

    #[inline(always)]
    pub(super) fn value(&self, formula: &Formula) -> Result<i64> {
        formula.expression.value(&self.values).ok_or_else(|| {
            self.refuse(format_args!("{} overflows or divides by zero", self.with_values(formula)))
        })
    }

    /// Shapes the `shapeless` operands, and then checks the `computed` lengths of the others.
    #[inline]
    fn settle<B: Copy>(
        &mut self,
        computed: u32,
        mut shapeless: u32,
        bound: &mut Bound<B>,
    ) -> Result<()> {
        let present = |set: u32| {
            let all =
                bound.operands.iter().enumerate().filter(move |(index, _)| set >> index & 1 == 1);
            all.filter_map(|(index, operand)| Some((index, operand.as_ref()?)))
        };
        while shapeless != 0 {
            let before = shapeless;
            for (index, &Placed { extent, first, rank, .. }) in present(before) {
                let sizes = &mut bound.sizes[first as usize..][..2 * rank as usize];
                if self.infer_shape(index, extent as i64, sizes)? {
                    shapeless &= !(1 << index);
                }
            }
            if shapeless == before {
                let name = &self.signature.operands[before.trailing_zeros() as usize].name;
                return Err(self.refuse(format_args!(
                    "the shape of `{name}` does not follow from the others; give it with `shaped`"
                )));
            }
        }
        // An axis that only absent operands have is empty.
        self.known = u32::MAX;
        for (index, operand) in present(computed) {
            self.take_shape(index, bound.axes(operand).0)?;
        }
        Ok(())
    }

    /// Finds the shape and strides of `len` elements, unless more than one axis is still unknown.
    #[inline]
    fn infer_shape(&mut self, index: usize, len: i64, sizes: &mut [i64]) -> Result<bool> {
        let operand = &self.signature.operands[index];
        let ((shape, strides), mut open) = (sizes.split_at_mut(operand.shape.len()), None);
        for (axis, formula) in operand.shape.iter().enumerate() {
            shape[axis] = match formula.expression {
                _ if formula.variables & !self.known == 0 => self.value(formula)?,
                Expression::Variable(slot) if open.replace((axis, slot)).is_none() => 1,
                _ => return Ok(false),
            };
        }
        let count = |shape: &[i64], strides: &mut [i64]| {
            dense_strides(shape, strides).filter(|_| shape.iter().all(|&len| len >= 0))
        };
        if let Some((axis, slot)) = open {
            let Some(others) = count(shape, strides).filter(|&others| others > 0) else {
                return Ok(false);
            };
            shape[axis] = (len as u64).div_ceil(others as u64) as i64;
            self.learn(slot, shape[axis], index);
        }
        if count(shape, strides) != Some(len) {
            let (name, wanted) = (&operand.name, self.signature.describe(operand));
            return Err(self.refuse(format_args!(
                "`{name}` has {len} elements, which do not fill {wanted}, or {shape:?}"
            )));
        }
        Ok(true)
    }

    #[inline]
    fn number<B>(
        &self,
        Scalar { name, is_integer, bounds }: &Scalar,
        given: Given<B>,
    ) -> Result<Number> {
        let integer = match given {
            Given::Real(real) if !is_integer => return Ok(Number { integer: 0, real }),
            Given::Integer(whole) if !is_integer => {
                return Ok(Number { integer: 0, real: whole as f64 });
            }
            Given::Integer(integer) => integer,
            _ => {
                let wanted = if *is_integer { "an integer of 64 bits" } else { "a number" };
                return Err(self.refuse(format_args!("`{name}` takes {wanted}")));
            }
        };
        for (formula, (sign, side)) in bounds.iter().zip([(-1, "least"), (1, "most")]) {
            let Some(formula) = formula else { continue };
            let limit = self.value(formula)?;
            if integer.cmp(&limit) as i8 == sign {
                let why = self.with_values(formula);
                return Err(self.refuse(format_args!(
                    "`{name}` is {integer}, but must be at {side} {limit} ({why})"
                )));
            }
        }
        Ok(Number { integer, real: integer as f64 })
    }
}
