//! A kernel before it is compiled.

use serde::{Deserialize, Serialize};

use super::{DataType, Element, Form, Language};

/// How a kernel uses a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// One value for the whole launch.
    Scalar,
    /// A buffer that is read, one element for each index.
    Input,
    /// A buffer that is written, one element for each index, or for each row of a reduction.
    Output,
    /// A buffer that is read and written, one element for each index.
    InOut,
    /// A buffer of any length that is read at places the body chooses.
    Table,
}

impl Role {
    /// Whether the kernel may change the argument.
    #[inline]
    pub fn writes(self) -> bool {
        matches!(self, Self::Output | Self::InOut)
    }
}

/// One parameter of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Param {
    /// Its name in the body.
    pub name: String,
    /// The type of the scalar, or of the buffer's elements.
    #[serde(rename = "type")]
    pub data_type: DataType,
    /// How it is used.
    pub role: Role,
}

/// How a reduction combines the values of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum; 0 for an empty row.
    Sum,
    /// Their product; 1 for an empty row.
    Product,
    /// The least; the type's highest for an empty row. NaN wins.
    Min,
    /// The greatest; the type's lowest for an empty row. NaN wins.
    Max,
}

/// A kernel's code and its typed signature. Arguments follow the order of the parameters.
///
/// A portable body is C. It sees each parameter by name, half types as `f32`, and its position
/// as `i`, `row` and `col`. A row has `cols` elements, so `i` is `row * cols + col`. A table `t` is
/// read as `t[j]`, or as `at(t, j)`, which also serves half types; its length is `t_len`. `return`
/// ends the body for one element, and what it has assigned is stored.
///
/// ```
/// # use hotbay_plugin_api::{KernelSource, Reduction};
/// let blend = KernelSource::map("out = a * x + tanh(y)")
///     .scalar::<f32>("a")
///     .input::<f32>("x")
///     .input::<f32>("y")
///     .output::<f32>("out");
/// let squares = KernelSource::reduce(Reduction::Sum, "out = x * x")
///     .input::<f32>("x")
///     .output::<f32>("out");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct KernelSource {
    /// Who owns the loop.
    pub form: Form,
    /// What the code is written in.
    pub language: Language,
    /// A native kernel's entry point. Otherwise only a label.
    pub name: String,
    /// The parameters.
    pub params: Vec<Param>,
    /// How a reduction combines values.
    pub reduction: Option<Reduction>,
    /// The source text or binary. It crosses the ABI beside the JSON of the other fields.
    #[serde(skip)]
    pub code: Vec<u8>,
}

impl KernelSource {
    /// A portable kernel that runs `body` once for each element.
    pub fn map(body: impl Into<String>) -> Self {
        Self { form: Form::MAP, ..Self::native(Language::PORTABLE, "map", body.into()) }
    }

    /// A portable kernel whose `body` sets its one output to each element's contribution. The
    /// output buffer receives one combined value for each row.
    pub fn reduce(reduction: Reduction, body: impl Into<String>) -> Self {
        Self {
            form: Form::REDUCE,
            reduction: Some(reduction),
            ..Self::native(Language::PORTABLE, "reduce", body.into())
        }
    }

    /// The kernel called `entry` in a device's own language. Each buffer parameter is a pointer,
    /// and its role says only whether the kernel writes through it.
    pub fn native(language: Language, entry: impl Into<String>, code: impl Into<Vec<u8>>) -> Self {
        Self {
            form: Form::NATIVE,
            language,
            name: entry.into(),
            params: Vec::new(),
            reduction: None,
            code: code.into(),
        }
    }

    /// Adds a parameter whose type is known only at run time.
    pub fn param(mut self, name: impl Into<String>, data_type: DataType, role: Role) -> Self {
        self.params.push(Param { name: name.into(), data_type, role });
        self
    }

    /// Adds a [`Role::Scalar`].
    pub fn scalar<T: Element>(self, name: impl Into<String>) -> Self {
        self.param(name, T::TYPE, Role::Scalar)
    }

    /// Adds a [`Role::Input`].
    pub fn input<T: Element>(self, name: impl Into<String>) -> Self {
        self.param(name, T::TYPE, Role::Input)
    }

    /// Adds a [`Role::Output`].
    pub fn output<T: Element>(self, name: impl Into<String>) -> Self {
        self.param(name, T::TYPE, Role::Output)
    }

    /// Adds a [`Role::InOut`].
    pub fn in_out<T: Element>(self, name: impl Into<String>) -> Self {
        self.param(name, T::TYPE, Role::InOut)
    }

    /// Adds a [`Role::Table`].
    pub fn table<T: Element>(self, name: impl Into<String>) -> Self {
        self.param(name, T::TYPE, Role::Table)
    }
}
