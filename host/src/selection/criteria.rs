//! What a program asks of a device.

use std::fmt;
use std::sync::Arc;

use hotbay_plugin_api::{ComputeCapability, DataType, DeviceKind, Language, OpName};

use crate::compute::Accelerator;

type Scorer = Arc<dyn Fn(&Accelerator) -> f64 + Send + Sync>;

/// Requirements and preferences for [`Accelerators::select`](crate::Accelerators::select).
///
/// ```
/// # use hotbay::{Criteria, DataType, OpName};
/// let criteria = Criteria::new().data_type(DataType::F16).op(OpName::MATMUL).min_memory(4 << 30);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Criteria {
    kind: Option<DeviceKind>,
    min_memory: u64,
    min_free_memory: u64,
    min_compute_capability: Option<ComputeCapability>,
    data_types: Vec<DataType>,
    ops: Vec<OpName>,
    languages: Vec<Language>,
    features: Vec<String>,
    pub(super) prefer_dedicated: bool,
    pub(super) scorer: Option<Scorer>,
}

impl Criteria {
    /// Any device that the policy allows and that is healthy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requires this sort of hardware.
    pub fn kind(self, kind: DeviceKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Requires this many bytes of memory in all.
    pub fn min_memory(self, bytes: u64) -> Self {
        Self { min_memory: bytes, ..self }
    }

    /// Requires this many bytes to be free now. Asking a GPU makes a context on it, so only
    /// devices that meet all else are asked.
    pub fn min_free_memory(self, bytes: u64) -> Self {
        Self { min_free_memory: bytes, ..self }
    }

    /// Requires this compute capability or a later one.
    pub fn min_compute_capability(self, major: u32, minor: u32) -> Self {
        Self { min_compute_capability: Some(ComputeCapability::new(major, minor)), ..self }
    }

    /// Requires a type, and each required op for it.
    pub fn data_type(mut self, data_type: DataType) -> Self {
        self.data_types.push(data_type);
        self
    }

    /// Requires a built-in op.
    pub fn op(mut self, op: OpName) -> Self {
        self.ops.push(op);
        self
    }

    /// Requires a kernel language.
    pub fn language(mut self, language: Language) -> Self {
        self.languages.push(language);
        self
    }

    /// Requires a named feature such as `avx2`, or a capability such as `unified_memory`.
    pub fn feature(mut self, name: impl Into<String>) -> Self {
        self.features.push(name.into());
        self
    }

    /// Puts devices with memory of their own before all others, whatever their kind.
    pub fn prefer_dedicated(self) -> Self {
        Self { prefer_dedicated: true, ..self }
    }

    /// Puts higher scores first, before any other preference. A score of NaN rules a device out.
    pub fn scorer(self, scorer: impl Fn(&Accelerator) -> f64 + Send + Sync + 'static) -> Self {
        Self { scorer: Some(Arc::new(scorer)), ..self }
    }

    /// Every requirement that the device does not meet, in words.
    pub(super) fn shortfalls(&self, device: &Accelerator) -> Vec<String> {
        let facts = device.facts();
        let can = &facts.capabilities;
        let mut lacks: Vec<_> = (self
            .data_types
            .iter()
            .filter(|&&wanted| !can.supports_type(wanted))
            .map(ToString::to_string))
        .chain(self.ops.iter().filter(|wanted| !can.ops.contains(wanted)).map(ToString::to_string))
        .chain(
            self.languages
                .iter()
                .filter(|wanted| !can.languages.contains(wanted))
                .map(ToString::to_string),
        )
        .chain(self.features.iter().filter(|wanted| !can.has(wanted)).cloned())
        .collect();
        if lacks.is_empty() {
            let pairs = self
                .ops
                .iter()
                .flat_map(|op| self.data_types.iter().map(move |&input| (op, input)));
            let missing = pairs.filter(|&(op, input)| {
                !device.supports(op, input, input) && !device.supports(op, input, input.widened())
            });
            lacks.extend(missing.map(|(op, input)| format!("{op} of {input}")));
        }
        let mut reasons = Vec::new();
        if let Some(kind) = self.kind.filter(|&kind| kind != facts.kind) {
            reasons.push(format!("its kind is {}, not {kind}", facts.kind));
        }
        if facts.total_memory < self.min_memory {
            reasons.push(format!(
                "it has {} bytes of memory, not {}",
                facts.total_memory, self.min_memory
            ));
        }
        if let Some(wanted) =
            self.min_compute_capability.filter(|&wanted| facts.compute_capability < Some(wanted))
        {
            let has =
                facts.compute_capability.map_or_else(|| "none".to_owned(), |has| has.to_string());
            reasons.push(format!("its compute capability is {has}, not {wanted}"));
        }
        reasons.extend((!lacks.is_empty()).then(|| format!("it lacks {}", lacks.join(", "))));
        if reasons.is_empty() && self.min_free_memory > 0 {
            match device.free_memory() {
                Ok(free) if free >= self.min_free_memory => {}
                Ok(free) => {
                    reasons.push(format!("it has {free} bytes free, not {}", self.min_free_memory))
                }
                Err(error) => reasons.push(format!("its free memory is unknown: {error}")),
            }
        }
        reasons
    }
}

impl fmt::Debug for Criteria {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Criteria").field("kind", &self.kind).finish_non_exhaustive()
    }
}
