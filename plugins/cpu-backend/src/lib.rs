//! hotbay's CPU backend. The `hotbay` crate links it as its built-in backend, and `hotbay-cpu`
//! exports it as a plugin file. It is for those two alone: its Rust API may change in any release.

mod device;
mod kernel;
mod memory;
mod named;
mod ops;
mod scratch;
mod stream;
mod workers;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Backend, Cancel, Error, Finding, Interfaces, Result, Threads};

use device::Machine;
use kernel::Compiler;
use memory::Pool;
pub use workers::SpareThreads;
use workers::{Crew, Workers};

/// The backend: one device, `cpu:0`.
pub struct Cpu {
    /// As at initialization. The pool holds the present memory limits.
    config: Config,
    machine: Machine,
    pool: Pool,
    /// Or why there is none.
    compiler: Result<Compiler>,
    workers: Arc<Workers>,
    crew: Mutex<Option<Crew>>,
}

/// The backend's settings, as its manifest's schema describes them.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
pub struct Config {
    threads: usize,
    memory_limit_bytes: u64,
    pool_bytes: u64,
    compiler: Option<PathBuf>,
    cache_dir: Option<PathBuf>,
    debug_kernels: bool,
    /// A host of release 1.0 leaves it out.
    compile_seconds: Option<f64>,
}

impl Config {
    fn compile_limit(&self) -> Duration {
        Duration::from_secs_f64(self.compile_seconds.unwrap_or(30.0))
    }
}

impl Backend for Cpu {
    const MANIFEST: &'static str = include_str!("../manifest.json");
    const INTERFACES: Interfaces<Self> =
        Interfaces::new().ops().kernels().handover().native().import().named_ops().threads();
    type Config = Config;

    fn validate(config: &Config) -> Vec<Finding> {
        let mut warnings = Vec::new();
        let usable = device::usable_threads();
        if config.threads > usable {
            let message = format!("{} threads will share {usable} processors", config.threads);
            let error = Error::invalid(message).with_code("too-many-threads");
            warnings.push(error.with_help("lower `threads`, or set it to 0"));
        }
        warnings.extend(config.compiler.as_deref().and_then(|name| kernel::locate(name).err()));
        warnings.iter().map(Finding::warning).collect()
    }

    fn initialize(config: Config, _: &Cancel) -> Result<Self> {
        let machine = Machine::detect();
        let threads = if config.threads == 0 { device::usable_threads() } else { config.threads };
        Ok(Self {
            pool: Pool::new(&config, machine.memory),
            compiler: Compiler::new(&config, machine.simd),
            workers: Arc::new(Workers::new(threads)),
            crew: Mutex::new(None),
            machine,
            config,
        })
    }

    fn start(&self, _: &Cancel) -> Result<()> {
        *lock(&self.crew) = Some(Crew::start(&self.workers)?);
        Ok(())
    }

    fn stop(&self, _: &Cancel) -> Result<()> {
        *lock(&self.crew) = None;
        self.pool.release_spares();
        Ok(())
    }

    fn reconfigure(&self, config: Config) -> Result<()> {
        let Config { memory_limit_bytes, pool_bytes, mut compile_seconds, .. } = config;
        if self.compiler.is_err() && config.compiler.is_some() {
            // A compiler that was too slow gets another chance with a new limit.
            compile_seconds = self.config.compile_seconds;
        }
        let live =
            Config { memory_limit_bytes, pool_bytes, compile_seconds, ..self.config.clone() };
        if config != live {
            return Err(Error::unsupported("only the limits change without a swap"));
        }
        if let Ok(compiler) = &self.compiler {
            compiler.set_limit(config.compile_limit());
        }
        self.pool.set_limits(&config);
        Ok(())
    }

    fn metrics(&self) -> BTreeMap<String, f64> {
        let (used, pooled) = self.pool.usage();
        let (compiled, cached) = self.compiler.as_ref().map_or((0, 0), Compiler::counts);
        [
            ("threads", self.workers.count() as u64),
            ("memory_used_bytes", used),
            ("memory_pooled_bytes", pooled),
            ("kernels_compiled", compiled),
            ("kernels_from_cache", cached),
        ]
        .map(|(name, value)| (name.to_owned(), value as f64))
        .into()
    }
}

// SAFETY: `split` runs each piece once, and returns when all have ended.
unsafe impl Threads for Cpu {
    fn share(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        self.workers.lend(count, work);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manifest_has_the_crates_version() {
        let manifest: hotbay_plugin_api::Manifest = serde_json::from_str(Cpu::MANIFEST).unwrap();
        assert_eq!(manifest.version.to_string(), env!("CARGO_PKG_VERSION"));
    }
}
