//! The arguments of a kernel or a lease, and their check against a signature.

use std::fmt;

use hotbay_plugin_api::{Element, Param, Role, Scalar};

use super::buffer::{Buffer, Slice, SliceMut};
use crate::backend::Argument;
use crate::bay::Region;
use crate::error::{Error, Result};

/// One argument of a kernel: a scalar, `&Buffer`, `&mut Buffer` or a slice. See
/// [`args!`](crate::args).
// Until it meets a parameter, a range's role only says what its borrow allows: `Input` or `InOut`.
pub struct Arg<'a>(pub(super) Argument<Region<'a>>);

/// Lists a kernel's arguments, as in `args![2.0_f32, &x, &mut out]`.
#[macro_export]
macro_rules! args {
    ($($argument:expr),* $(,)?) => {
        &mut [$($crate::Arg::from($argument)),*]
    };
}

impl<'a> Arg<'a> {
    fn range<T: Element>(slice: Slice<'a, T>, role: Role) -> Self {
        Self(Argument::Range { start: slice.region, data_type: T::TYPE, len: slice.len(), role })
    }

    /// The argument in its parameter's role, if it fits. `wanted` is the length that it must have.
    #[inline(always)]
    pub(super) fn bind(
        &self,
        param: &Param,
        wanted: Option<usize>,
    ) -> Result<Argument<Region<'a>>> {
        let problem = match self.0 {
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

pub(super) fn mismatch(message: String) -> Error {
    Error::invalid(message, "match the arguments to the kernel's signature, in order")
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Argument::Scalar(scalar) => scalar.fmt(f),
            Argument::Range { data_type, len, .. } => write!(f, "[{data_type}; {len}]"),
        }
    }
}

impl<T: Element> From<T> for Arg<'_> {
    fn from(value: T) -> Self {
        Self(Argument::Scalar(Scalar::new(value)))
    }
}

impl<'a, T: Element> From<Slice<'a, T>> for Arg<'a> {
    fn from(slice: Slice<'a, T>) -> Self {
        Self::range(slice, Role::Input)
    }
}

impl<'a, T: Element> From<SliceMut<'a, T>> for Arg<'a> {
    fn from(slice: SliceMut<'a, T>) -> Self {
        Self::range(slice.0, Role::InOut)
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
