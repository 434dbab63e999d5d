//! Sets of names that any backend may add to.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! open_names {
    ($(#[$doc:meta])* $type:ident { $($(#[$item_doc:meta])* $item:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
        pub struct $type(Cow<'static, str>);

        impl $type {
            $($(#[$item_doc])* pub const $item: Self = Self(Cow::Borrowed($text));)*

            /// A name that has no constant here.
            pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
                Self(name.into())
            }

            /// The name as it stands in JSON.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

open_names! {
    /// The technology behind a backend, such as `cpu`, `cuda` or `opencl`.
    BackendKind {
        /// The host's processor, with no driver.
        CPU = "cpu",
        /// NVIDIA's driver.
        CUDA = "cuda",
        /// An OpenCL platform.
        OPENCL = "opencl",
    }
}

open_names! {
    /// A built-in operation, such as `matmul`.
    OpName {
        /// The matrix product.
        MATMUL = "matmul",
        /// The sum of two arrays.
        ADD = "add",
        /// The product of two arrays, element by element.
        MUL = "mul",
        /// A scaled array added to another.
        AXPY = "axpy",
        /// The sum of each row.
        SUM = "sum",
        /// The greatest element of each row.
        MAX = "max",
    }
}

open_names! {
    /// What a kernel is written in, such as `portable` or `ptx`.
    Language {
        /// A C body that every backend can wrap in its own loop.
        PORTABLE = "portable",
        /// CUDA C source.
        CUDA_C = "cuda-c",
        /// NVIDIA's PTX assembly.
        PTX = "ptx",
        /// NVIDIA machine code.
        CUBIN = "cubin",
        /// OpenCL C source.
        OPENCL_C = "opencl-c",
    }
}

open_names! {
    /// Who owns a kernel's loop, and what the loop does.
    Form {
        /// The backend runs the body once for each element.
        MAP = "map",
        /// The backend runs the body once for each element and combines each row's results.
        REDUCE = "reduce",
        /// The code is a whole kernel, launched on a grid of blocks.
        NATIVE = "native",
    }
}
