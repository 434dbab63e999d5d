//! What all the devices of one instance share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::config::Config;

/// The `pool_bytes` of a config that does not set it. The schema allows no such number.
const UNSET: u64 = u64::MAX;

/// The settings that change while work runs, and the counts that work adds to.
#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) memory_limit_bytes: AtomicU64,
    pool_bytes: AtomicU64,
    pub(crate) synchronous: AtomicBool,
    pub(crate) log_launches: AtomicBool,
    pub(crate) allow_tf32: AtomicBool,
    pub(crate) launches: AtomicU64,
    pub(crate) cublas_calls: AtomicU64,
    pub(crate) uploaded: AtomicU64,
    pub(crate) downloaded: AtomicU64,
    pub(crate) copied: AtomicU64,
    pub(crate) kernels_compiled: AtomicU64,
    pub(crate) kernels_from_cache: AtomicU64,
}

impl Shared {
    pub(crate) fn apply(&self, config: &Config) {
        self.memory_limit_bytes.store(config.memory_limit_bytes, Relaxed);
        self.pool_bytes.store(config.pool_bytes.unwrap_or(UNSET), Relaxed);
        self.synchronous.store(config.synchronous, Relaxed);
        self.log_launches.store(config.log_launches, Relaxed);
        self.allow_tf32.store(config.allow_tf32, Relaxed);
    }

    pub(crate) fn pool_bytes(&self) -> Option<u64> {
        Some(self.pool_bytes.load(Relaxed)).filter(|&bytes| bytes != UNSET)
    }
}
