//! Keeps the latest portable kernels loaded. Loading or unloading code may wait for all of a
//! device's work, and the host compiles the same few at every health check.

use std::sync::{Arc, Mutex};

use hotbay_plugin_api::{KernelSource, Result};

use crate::lock;
use crate::module::Function;

const KEPT: usize = 32;

/// Oldest first.
#[derive(Default)]
pub(crate) struct Recent(Mutex<Vec<(KernelSource, Arc<Function>)>>);

impl Recent {
    pub(super) fn get(
        &self,
        source: &KernelSource,
        load: impl FnOnce() -> Result<Arc<Function>>,
    ) -> Result<Arc<Function>> {
        let known = lock(&self.0).extract_if(.., |(own, _)| own == source).next();
        let function = known.map_or_else(load, |(_, function)| Ok(function))?;
        let mut all = lock(&self.0);
        all.push((source.clone(), Arc::clone(&function)));
        let _oldest = (all.len() > KEPT).then(|| all.remove(0));
        // The oldest is unloaded after this.
        drop(all);
        Ok(function)
    }
}
