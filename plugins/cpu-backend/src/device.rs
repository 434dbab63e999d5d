//! What the processor is, and how much of the machine this process may use.

#[cfg_attr(unix, path = "device/unix.rs")]
#[cfg_attr(windows, path = "device/windows.rs")]
mod system;

use hotbay_plugin_api::{Capabilities, DeviceFacts, DeviceKind, Devices, Language, Result};

use crate::Cpu;

/// The widest vector instructions that this processor has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Simd {
    /// What every processor of the architecture has.
    Baseline,
    Avx2,
    Avx512,
}

impl Simd {
    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        match pulp::Arch::new() {
            pulp::Arch::V4(_) => return Self::Avx512,
            pulp::Arch::V3(_) => return Self::Avx2,
            _ => {}
        }
        Self::Baseline
    }

    /// Its name, after those of the levels that it includes.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Avx512 => &["sse2", "avx2", "avx512"],
            Self::Avx2 => &["sse2", "avx2"],
            Self::Baseline if cfg!(target_arch = "x86_64") => &["sse2"],
            Self::Baseline if cfg!(target_arch = "aarch64") => &["neon"],
            Self::Baseline => &[],
        }
    }
}

pub(crate) struct Machine {
    model: String,
    pub(crate) simd: Simd,
    /// Bytes that the process may use, or 0 if that is unknown.
    pub(crate) memory: u64,
}

impl Machine {
    pub(crate) fn detect() -> Self {
        Self {
            model: system::model()
                .unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH)),
            simd: Simd::detect(),
            memory: system::total_memory().unwrap_or(0),
        }
    }
}

/// The standard library's count follows the affinity mask and the cgroup's quota.
pub(crate) fn usable_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Devices for Cpu {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        let simd = self.machine.simd.names();
        let mut can = Capabilities::cpu_fallback();
        can.max_memory = self.pool.limit();
        can.features.extend(simd.iter().map(|&name| name.to_owned()));
        if let Ok(compiler) = &self.compiler {
            can.jit = true;
            can.cpu_debugging = self.config.debug_kernels;
            can.languages.insert(Language::PORTABLE);
            can.features.extend(compiler.has_vector_math().then(|| "libmvec".to_owned()));
        }
        let mut facts = DeviceFacts::new(0, "host", &self.machine.model, DeviceKind::Cpu);
        facts.total_memory = self.pool.limit();
        facts.capabilities = can;
        facts.details.insert("threads".to_owned(), self.workers.count().into());
        facts.details.insert("simd".to_owned(), simd.last().copied().into());
        Ok(vec![facts])
    }

    fn free_memory(&self, _: u32) -> Result<u64> {
        let (used, pooled) = self.pool.usage();
        let system = system::available_memory();
        let allowed = self.pool.limit().saturating_sub(used);
        Ok(system.map_or(allowed, |system| allowed.min(system.saturating_add(pooled))))
    }
}
