//! Element types, at run time and at compile time.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::abi;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that buffers can hold.
pub trait Element:
    bytemuck::Pod + fmt::Debug + PartialOrd + Send + Sync + sealed::Sealed + 'static
{
    /// The same type, as a value.
    const TYPE: DataType;
}

macro_rules! data_types {
    ($($(#[$doc:meta])* $variant:ident = $rust:ident, $code:ident;)*) => {
        /// The type of an element.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
        #[serde(rename_all = "lowercase")]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum DataType {
            $($(#[$doc])* $variant = abi::$code,)*
        }

        impl DataType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in JSON and in portable kernels, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($rust),)*
                }
            }

            /// Bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)*
                }
            }

            /// The type that the ABI calls `code`.
            #[inline]
            pub const fn from_code(code: abi::DataType) -> Option<Self> {
                match code {
                    $(abi::$code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

data_types! {
    /// IEEE 754 binary16.
    F16 = f16, TYPE_F16;
    /// bfloat16.
    Bf16 = bf16, TYPE_BF16;
    /// IEEE 754 binary32.
    F32 = f32, TYPE_F32;
    /// IEEE 754 binary64.
    F64 = f64, TYPE_F64;
    /// Signed, 8 bits.
    I8 = i8, TYPE_I8;
    /// Signed, 16 bits.
    I16 = i16, TYPE_I16;
    /// Signed, 32 bits.
    I32 = i32, TYPE_I32;
    /// Signed, 64 bits.
    I64 = i64, TYPE_I64;
    /// Unsigned, 8 bits.
    U8 = u8, TYPE_U8;
    /// Unsigned, 16 bits.
    U16 = u16, TYPE_U16;
    /// Unsigned, 32 bits.
    U32 = u32, TYPE_U32;
    /// Unsigned, 64 bits.
    U64 = u64, TYPE_U64;
}

/// Evaluates an expression with a type name bound to the Rust type of a [`DataType`].
///
/// The last expression serves types added in a later release.
///
/// ```
/// # use hotbay_plugin_api::{DataType, with_element};
/// assert_eq!(with_element!(DataType::I16, T => size_of::<T>(), else 0), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($type:expr, $T:ident => $body:expr, else $other:expr) => {
        $crate::with_element!(@match $type, $T, $body, $other,
            F16 $crate::f16, Bf16 $crate::bf16, F32 f32, F64 f64,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    (@match $type:expr, $T:ident, $body:expr, $other:expr, $($variant:ident $rust:ty),*) => {
        match $type {
            $($crate::DataType::$variant => {
                type $T = $rust;
                $body
            })*
            #[allow(unreachable_patterns)]
            _ => $other,
        }
    };
}

impl DataType {
    /// The ABI's constant for this type.
    #[inline]
    pub const fn code(self) -> abi::DataType {
        self as abi::DataType
    }

    /// Whether it is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The type that arithmetic on it uses: f32 for the half types, else itself.
    pub const fn computed_as(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 => Self::F32,
            other => other,
        }
    }

    /// The roomier type that a sum of it may be stored in: f32 for the half types, 64 bits for
    /// integers, else itself.
    pub const fn widened(self) -> Self {
        match self {
            Self::I8 | Self::I16 | Self::I32 => Self::I64,
            Self::U8 | Self::U16 | Self::U32 => Self::U64,
            other => other.computed_as(),
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One element of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar {
    data_type: DataType,
    bytes: [u8; 8],
}

impl Scalar {
    /// Wraps a value.
    #[inline]
    pub fn new<T: Element>(value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self { data_type: T::TYPE, bytes }
    }

    #[inline]
    pub(crate) fn from_bits(data_type: DataType, bits: abi::ScalarBits) -> Self {
        Self { data_type, bytes: bits.to_ne_bytes() }
    }

    /// Its type.
    #[inline]
    pub fn data_type(self) -> DataType {
        self.data_type
    }

    /// The value, if its type is `T`.
    #[inline]
    pub fn get<T: Element>(self) -> Option<T> {
        (self.data_type == T::TYPE)
            .then(|| bytemuck::pod_read_unaligned(&self.bytes[..size_of::<T>()]))
    }

    /// Eight bytes that start with the value's own.
    #[inline]
    pub fn bits(self) -> abi::ScalarBits {
        u64::from_ne_bytes(self.bytes)
    }
}
