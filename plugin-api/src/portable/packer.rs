//! Turns the arguments of a launch into the values that a kernel takes.

use crate::{Arg, Args, KernelSource, Language, Role, Scalar, Span};

/// Lays out one kernel's arguments. Make it when the kernel is compiled, and use it at each launch.
///
/// For a portable kernel the order is that of [`slots`](super::slots). A native kernel takes the
/// same values without the tables' lengths.
///
/// ```
/// use hotbay_plugin_api::portable::Packer;
/// use hotbay_plugin_api::{Args, Scalar};
///
/// /// A buffer is the driver's address, and the driver takes each value in eight bytes.
/// fn words(packer: &Packer, args: Args<'_, u64>) -> Vec<u64> {
///     packer.pack(args, Scalar::bits, |start| [start.buffer + start.offset as u64])
/// }
/// ```
#[derive(Debug)]
pub struct Packer {
    /// For each parameter, whether its length follows its pointer.
    passes_len: Box<[bool]>,
}

impl Packer {
    /// The layout for `source`'s parameters.
    pub fn new(source: &KernelSource) -> Self {
        let is_portable = source.language == Language::PORTABLE;
        let passes_len = source.params.iter().map(|param| is_portable && param.role == Role::Table);
        Self { passes_len: passes_len.collect() }
    }

    /// Lists the values of a launch, in the driver's type `V`.
    ///
    /// `scalar` converts a scalar argument, and a table's length as an `i64`. `pointer` converts
    /// the start of a buffer argument: to one address, or to a handle and an offset. The list takes
    /// one allocation, with room for three more values such as the launch's extent.
    #[inline]
    pub fn pack<'a, B, V, const N: usize>(
        &self,
        args: Args<'a, B>,
        scalar: impl Fn(Scalar) -> V,
        pointer: impl Fn(Span<'a, B>) -> [V; N],
    ) -> Vec<V> {
        let mut values = Vec::with_capacity((N + 1) * args.len() + 3);
        for (arg, &passes_len) in args.zip(&self.passes_len) {
            match arg {
                Arg::Scalar(value) => values.push(scalar(value)),
                Arg::Buffer { start, len } => {
                    values.extend(pointer(start));
                    if passes_len {
                        values.push(scalar(Scalar::new(len as i64)));
                    }
                }
            }
        }
        values
    }
}
