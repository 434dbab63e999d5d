//! What a backend or a device can do.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::{BackendKind, DataType, Language, OpName};

/// A hardware generation, as NVIDIA numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub struct ComputeCapability {
    /// The 8 of 8.6.
    pub major: u32,
    /// The 6 of 8.6.
    pub minor: u32,
}

impl ComputeCapability {
    /// The capability `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }
}

impl fmt::Display for ComputeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// What a backend or a device can do. A manifest gives the most that any of its devices does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Capabilities {
    /// The technologies used.
    pub kinds: BTreeSet<BackendKind>,
    /// Where it runs: a system such as `linux`, or `linux-x86_64`. Empty means anywhere.
    pub platforms: BTreeSet<String>,
    /// The most devices in use at once. 0 is unknown.
    pub max_devices: u32,
    /// Several devices can be in use at once.
    pub multi_device: bool,
    /// The most bytes of memory on one device. 0 is unknown.
    pub max_memory: u64,
    /// The oldest hardware that works.
    pub min_compute_capability: Option<ComputeCapability>,
    /// The types that can be computed on. A name that the reader does not know is ignored.
    #[serde(deserialize_with = "known_types")]
    #[cfg_attr(feature = "schemars", schemars(with = "BTreeSet<String>"))]
    pub data_types: BTreeSet<DataType>,
    /// The built-in operations, each for at least one of the types.
    pub ops: BTreeSet<OpName>,
    /// The languages that kernels can be given in.
    pub languages: BTreeSet<Language>,
    /// Kernels are compiled from source at run time.
    pub jit: bool,
    /// Kernels compiled ahead of time can be loaded.
    pub aot: bool,
    /// Calls return while their work is still queued.
    pub asynchronous: bool,
    /// Pinned memory can be allocated.
    pub pinned_memory: bool,
    /// Unified memory can be allocated.
    pub unified_memory: bool,
    /// Native kernels can size their shared memory at launch.
    pub dynamic_shared_memory: bool,
    /// Native kernels have atomic operations.
    pub atomics: bool,
    /// Native kernels have warp shuffles and votes.
    pub warp_intrinsics: bool,
    /// Matrix hardware, such as tensor cores, can be used.
    pub tensor_ops: bool,
    /// Events can be timed.
    pub profiling: bool,
    /// A debugger on the CPU can step through kernels.
    pub cpu_debugging: bool,
    /// Further features by name, such as `avx2`.
    pub features: BTreeSet<String>,
    /// Anything else that the backend wants to say.
    pub extras: BTreeMap<String, Value>,
}

fn known_types<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<DataType>, D::Error> {
    let names = BTreeSet::<String>::deserialize(input)?;
    Ok(DataType::ALL.iter().copied().filter(|t| names.contains(t.name())).collect())
}

/// Applies a macro to the names of all the yes-or-no fields.
macro_rules! flags {
    ($apply:ident) => {
        $apply!(
            multi_device,
            jit,
            aot,
            asynchronous,
            pinned_memory,
            unified_memory,
            dynamic_shared_memory,
            atomics,
            warp_intrinsics,
            tensor_ops,
            profiling,
            cpu_debugging
        )
    };
}

impl Capabilities {
    /// What hotbay's CPU backend does on any machine, with no compiler.
    pub fn cpu_fallback() -> Self {
        Self { kinds: [BackendKind::CPU].into(), max_devices: 1, ..Self::all_built_in_ops() }
    }

    /// The most that a CUDA backend does. A device may lack some, such as JIT without NVRTC.
    pub fn cuda() -> Self {
        Self {
            kinds: [BackendKind::CUDA].into(),
            platforms: ["linux".to_owned(), "windows".to_owned()].into(),
            multi_device: true,
            min_compute_capability: Some(ComputeCapability::new(5, 0)),
            languages: [Language::PORTABLE, Language::CUDA_C, Language::PTX, Language::CUBIN]
                .into(),
            jit: true,
            aot: true,
            dynamic_shared_memory: true,
            atomics: true,
            warp_intrinsics: true,
            tensor_ops: true,
            ..Self::all_built_in_ops()
        }
    }

    /// The most that an OpenCL backend does. A device may lack some, such as f64.
    pub fn opencl() -> Self {
        Self {
            kinds: [BackendKind::OPENCL].into(),
            multi_device: true,
            languages: [Language::PORTABLE, Language::OPENCL_C].into(),
            jit: true,
            pinned_memory: false,
            unified_memory: false,
            dynamic_shared_memory: true,
            atomics: true,
            ..Self::all_built_in_ops()
        }
    }

    /// Listed one by one, so that a backend claims nothing new merely by being rebuilt.
    fn all_built_in_ops() -> Self {
        use DataType::*;
        Self {
            data_types: [F16, Bf16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64].into(),
            ops: [OpName::MATMUL, OpName::ADD, OpName::MUL, OpName::AXPY, OpName::SUM, OpName::MAX]
                .into(),
            asynchronous: true,
            pinned_memory: true,
            unified_memory: true,
            profiling: true,
            ..Self::default()
        }
    }

    /// All that any of `parts` can do. Of two extras with one name, the first stands.
    pub fn union<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut parts = parts.into_iter();
        let mut all = parts.next().cloned().unwrap_or_default();
        parts.for_each(|part| all.widen(part));
        all
    }

    fn widen(&mut self, other: &Self) {
        macro_rules! either {
            ($($flag:ident),*) => {{ $(self.$flag |= other.$flag;)* }};
        }
        flags!(either);
        self.kinds.extend(other.kinds.iter().cloned());
        if self.platforms.is_empty() || other.platforms.is_empty() {
            self.platforms.clear();
        } else {
            self.platforms.extend(other.platforms.iter().cloned());
        }
        self.max_devices = match (self.max_devices, other.max_devices) {
            (0, _) | (_, 0) => 0,
            (ours, theirs) => ours.saturating_add(theirs),
        };
        self.multi_device = true;
        self.max_memory = self.max_memory.max(other.max_memory);
        self.min_compute_capability = self.min_compute_capability.min(other.min_compute_capability);
        self.data_types.extend(&other.data_types);
        self.ops.extend(other.ops.iter().cloned());
        self.languages.extend(other.languages.iter().cloned());
        self.features.extend(other.features.iter().cloned());
        for (name, value) in &other.extras {
            self.extras.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }

    /// Whether elements of `data_type` can be computed on.
    pub fn supports_type(&self, data_type: DataType) -> bool {
        self.data_types.contains(&data_type)
    }

    /// Every name that [`has`](Self::has) answers yes to.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        macro_rules! named {
            ($($flag:ident),*) => { [$(self.$flag.then_some(stringify!($flag))),*] };
        }
        (self.kinds.iter().map(BackendKind::as_str))
            .chain(self.data_types.iter().map(|data_type| data_type.name()))
            .chain(self.ops.iter().map(OpName::as_str))
            .chain(self.languages.iter().map(Language::as_str))
            .chain(flags!(named).into_iter().flatten())
            .chain(self.features.iter().map(String::as_str))
    }

    /// Whether `name` is among the kinds, types, ops, languages or features, or is a field that
    /// is true, such as `jit`.
    pub fn has(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    /// Whether `platforms` admits the machine that this code runs on.
    #[doc(hidden)]
    pub fn runs_here(&self) -> bool {
        use std::env::consts::{ARCH, OS};
        self.platforms.is_empty()
            || self.platforms.contains(OS)
            || self.platforms.contains(&format!("{OS}-{ARCH}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_from_a_later_release_are_ignored() {
        let json = r#"{"data_types": ["f8", "f32"], "ops": ["fft"], "teleport": true}"#;
        let read: Capabilities = serde_json::from_str(json).unwrap();
        assert_eq!(read.names().collect::<Vec<_>>(), ["f32", "fft"]);
    }

    #[test]
    fn a_union_does_all_that_any_part_does() {
        let (cpu, cuda) = (Capabilities::cpu_fallback(), Capabilities::cuda());
        let all = Capabilities::union([&cpu, &cuda]);
        assert!(cpu.names().chain(cuda.names()).all(|name| all.has(name)));
        assert!(!all.has("cpu_debugging"));
        assert_eq!(all.min_compute_capability, None);
        assert!(all.platforms.is_empty());
        assert_eq!(Capabilities::union([&cpu, &cpu]).max_devices, 2);
        assert_eq!(Capabilities::union([&cpu]), cpu);
        assert_eq!(Capabilities::union([]), Capabilities::default());
    }
}
