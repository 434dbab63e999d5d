//! What a program has come to rely on in a device, so that a new generation must have it too.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay_cases::NARROW_PRODUCT;
use hotbay_plugin_api::{Capabilities, DataType, abi};

use crate::backend::{OpKind, Types};

/// Something other than an op that a program can rely on.
#[derive(Clone, Copy)]
pub(crate) enum Feature {
    PortableKernels,
    Leases,
    PinnedMemory,
    UnifiedMemory,
    Timing,
}

/// Each bit is written once, at the first use, so that later calls only read.
#[derive(Default)]
pub(crate) struct Needs {
    /// A bit for each [`Feature`].
    features: AtomicU64,
    /// For each kind of op, a [`types_bit`] for each pair of types that it has run with.
    ops: [AtomicU64; OpKind::ALL.len()],
}

/// An op's output has its input's type, or the type that this widens to, or is i32 from i8.
#[inline(always)]
fn types_bit(Types { input, output }: Types) -> u64 {
    let is_narrow = (input, output) == NARROW_PRODUCT;
    1 << (3 * input.code() + u32::from(output != input) + u32::from(is_narrow))
}

#[inline(always)]
fn set(bits: &AtomicU64, bit: u64) {
    if bits.load(Relaxed) & bit == 0 {
        bits.fetch_or(bit, Relaxed);
    }
}

impl Needs {
    pub(crate) fn note(&self, feature: Feature) {
        set(&self.features, 1 << feature as u32);
    }

    #[inline(always)]
    pub(super) fn note_op(&self, (kind, types): (OpKind, Types)) {
        set(&self.ops[kind as usize], types_bit(types));
    }

    /// How many needs there are. They only ever grow, so an equal count means the same needs.
    pub(super) fn count(&self) -> u32 {
        self.ops.iter().chain([&self.features]).map(|bits| bits.load(Relaxed).count_ones()).sum()
    }

    fn has(&self, feature: Feature) -> bool {
        self.features.load(Relaxed) & 1 << feature as u32 != 0
    }

    fn ops(&self) -> impl Iterator<Item = (OpKind, Types)> {
        OpKind::ALL.into_iter().flat_map(|kind| {
            let used = self.ops[kind as usize].load(Relaxed);
            let pairs = DataType::ALL
                .iter()
                .flat_map(|&input| [input, input.widened()].map(|output| Types { input, output }))
                .chain([Types { input: NARROW_PRODUCT.0, output: NARROW_PRODUCT.1 }]);
            pairs.filter(move |&types| used & types_bit(types) != 0).map(move |types| (kind, types))
        })
    }

    /// Names the first need that a change of capabilities from `now` to `next` would leave unmet.
    pub(super) fn first_loss(
        &self,
        (now, next): (&Capabilities, &Capabilities),
        next_has_leases: bool,
        next_supports: impl Fn(OpKind, Types) -> bool,
    ) -> Option<String> {
        let is_lost = |name: &str| now.has(name) && !next.has(name);
        let lost_op = self.ops().find(|&(kind, types)| {
            is_lost(kind.name().as_str())
                || is_lost(types.input.name())
                || !next_supports(kind, types)
        });
        if let Some((kind, Types { input, output })) = lost_op {
            return Some(format!("{} from {input} to {output}", kind.name()));
        }
        let features = [
            (Feature::PortableKernels, "jit", is_lost("jit")),
            (Feature::PinnedMemory, "pinned_memory", is_lost("pinned_memory")),
            (Feature::UnifiedMemory, "unified_memory", is_lost("unified_memory")),
            (Feature::Timing, "profiling", is_lost("profiling")),
            (Feature::Leases, abi::NATIVE_INTERFACE, !next_has_leases),
        ];
        let lost = features.into_iter().find(|&(feature, _, is_lost)| is_lost && self.has(feature));
        lost.map(|(_, name, _)| format!("\"{name}\""))
    }
}
