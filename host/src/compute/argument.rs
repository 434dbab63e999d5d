//! The arguments of a kernel, a named op or a lease, and their check against a kernel's signature.

use std::fmt;

use hotbay_plugin_api::{DataType, Element, Param, Role, Scalar, bf16, f16};

use super::buffer::{Buffer, Elements, Slice, SliceMut};
use crate::backend::Argument;
use crate::bay::{Region, Start};
use crate::definition::{Given, Layout};
use crate::error::{Error, Result};

/// One argument of a kernel or a named op: a scalar, `&Buffer`, `&mut Buffer` or a slice. A named op also
/// takes one that is [shaped](Buffer::shaped), and [`none`](Self::none). See [`args!`](crate::args).
// Until it meets a parameter, a range's role only says what its borrow allows: `Input` or `InOut`.
pub struct Arg<'a>(pub(super) Argument<Region<'a>>, pub(super) Form);

pub(super) enum Form {
    Plain,
    Shaped(Layout),
    Absent,
    /// See [`set_address`](super::binding::set_address).
    AtAddress {
        address: usize,
        data_type: DataType,
        is_written: bool,
        layout: Layout,
    },
}

/// Lists a call's arguments, as in `args![2.0_f32, &x, &mut out]`.
#[macro_export]
macro_rules! args {
    ($($argument:expr),* $(,)?) => {
        &mut [$($crate::Arg::from($argument)),*]
    };
}

impl<'a> Arg<'a> {
    /// An optional operand that is left out.
    #[inline]
    pub fn none() -> Self {
        Self::from(0_u8).in_form(Form::Absent)
    }

    #[inline(always)]
    pub(super) fn range(Elements { region, data_type, len }: Elements<'a>, role: Role) -> Self {
        Self(Argument::Range { start: region, data_type, len, role }, Form::Plain)
    }

    #[inline(always)]
    pub(super) fn in_form(self, form: Form) -> Self {
        Self(self.0, form)
    }

    /// The argument as a named op's signature checks it.
    #[inline(always)]
    pub(super) fn given(&self) -> Given<'_, Start<'a>> {
        match (&self.0, &self.1) {
            (_, Form::Absent) => Given::Absent,
            (_, &Form::AtAddress { address, data_type, is_written, ref layout }) => Given::Array {
                start: Start::at_address(address),
                data_type,
                len: layout.extent,
                is_writable: is_written,
                layout: Some(layout),
            },
            (&Argument::Range { start, data_type, len, role }, form) => {
                let layout = if let Form::Shaped(layout) = form { Some(layout) } else { None };
                Given::Array {
                    start: start.into(),
                    data_type,
                    len,
                    is_writable: role.writes(),
                    layout,
                }
            }
            (&Argument::Scalar(scalar), _) => number(scalar),
        }
    }

    /// The argument in its parameter's role, if it fits. `wanted` is the length that it must have.
    #[inline(always)]
    pub(super) fn bind(
        &self,
        param: &Param,
        wanted: Option<usize>,
    ) -> Result<Argument<Region<'a>>> {
        let problem = match self.0 {
            _ if !matches!(self.1, Form::Plain) => "a plain buffer or scalar".to_owned(),
            Argument::Scalar(_) if param.role != Role::Scalar => {
                "a buffer, not a scalar".to_owned()
            }
            Argument::Range { .. } if param.role == Role::Scalar => {
                "a scalar, not a buffer".to_owned()
            }
            Argument::Scalar(scalar) if scalar.data_type() != param.data_type => {
                format!("{}, not {}", param.data_type, scalar.data_type())
            }
            Argument::Range { data_type, .. } if data_type != param.data_type => {
                format!("{}, not {data_type}", param.data_type)
            }
            Argument::Range { role: Role::Input, .. } if param.role.writes() => {
                "`&mut`, since it is written".to_owned()
            }
            Argument::Range { len, .. } if wanted.is_some_and(|wanted| wanted != len) => {
                format!("{} elements, not {len}", wanted.unwrap_or(0))
            }
            Argument::Range { start, data_type, len, .. } => {
                return Ok(Argument::Range { start, data_type, len, role: param.role });
            }
            scalar => return Ok(scalar),
        };
        Err(mismatch(format!("the parameter `{}` takes {problem}", param.name)))
    }
}

/// An integer that is too large for an `i64` is only a real number.
fn number<'a, B>(scalar: Scalar) -> Given<'a, B> {
    macro_rules! first_that_fits {
        ($convert:expr; $($type:ty),*) => { None$(.or_else(|| scalar.get::<$type>().map($convert)))* };
    }
    let integer = first_that_fits!(i128::from; i64, i32, u64, u32, i16, u16, i8, u8);
    match integer.map(|whole| i64::try_from(whole).map_err(|_| whole)) {
        Some(Ok(integer)) => Given::Integer(integer),
        Some(Err(whole)) => Given::Real(whole as f64),
        None => first_that_fits!(f64::from; f64, f32, f16, bf16).map_or(Given::Absent, Given::Real),
    }
}

pub(super) fn mismatch(message: String) -> Error {
    Error::invalid(message, "match the arguments to the kernel's signature, in order")
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0, &self.1) {
            (_, Form::Absent) => f.write_str("none"),
            (Argument::Scalar(scalar), _) => scalar.fmt(f),
            (Argument::Range { data_type, .. }, Form::Shaped(layout)) => {
                write!(f, "{data_type}{:?}", layout.shape())
            }
            (Argument::Range { data_type, len, .. }, _) => write!(f, "[{data_type}; {len}]"),
        }
    }
}

impl<T: Element> From<T> for Arg<'_> {
    fn from(value: T) -> Self {
        Self(Argument::Scalar(Scalar::new(value)), Form::Plain)
    }
}

impl<'a, T: Element> From<Slice<'a, T>> for Arg<'a> {
    fn from(slice: Slice<'a, T>) -> Self {
        Self::range(slice.untyped(), Role::Input)
    }
}

impl<'a, T: Element> From<SliceMut<'a, T>> for Arg<'a> {
    fn from(slice: SliceMut<'a, T>) -> Self {
        Self::range(slice.0.untyped(), Role::InOut)
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Arg<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Slice::from(buffer).into()
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for Arg<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        SliceMut::from(buffer).into()
    }
}
