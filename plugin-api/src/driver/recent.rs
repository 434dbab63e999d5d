//! The kernels that were compiled last.

use std::sync::{Arc, Mutex};

use crate::{KernelSource, Result};

const KEPT: usize = 32;

/// Keeps one device's latest 32 portable kernels loaded. A driver compiles slowly, and loading or
/// unloading code may wait for all of the device's work.
///
/// Leave native kernels out: they may have variables, which must start afresh.
#[derive(Debug)]
pub struct Recent<K>(Mutex<Vec<(KernelSource, Arc<K>)>>);

impl<K> Default for Recent<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K> Recent<K> {
    /// The kernel for `source`, from `load` unless it is among the latest. No lock is held while
    /// a kernel is loaded or dropped.
    pub fn get(&self, source: &KernelSource, load: impl FnOnce() -> Result<K>) -> Result<Arc<K>> {
        let lock = || super::lock(&self.0);
        let mut oldest_first = lock();
        if let Some(place) = oldest_first.iter().position(|(own, _)| own == source) {
            let kernel = Arc::clone(&oldest_first[place].1);
            oldest_first[place..].rotate_left(1);
            return Ok(kernel);
        }
        drop(oldest_first);
        let kernel = Arc::new(load()?);
        let mut oldest_first = lock();
        oldest_first.push((source.clone(), Arc::clone(&kernel)));
        let _oldest = (oldest_first.len() > KEPT).then(|| oldest_first.remove(0));
        drop(oldest_first);
        Ok(kernel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_that_was_used_longest_ago_goes() {
        let recent = Recent::default();
        let get = |body: usize, fresh| {
            *recent.get(&KernelSource::map(body.to_string()), || Ok(fresh)).unwrap()
        };
        (0..KEPT).for_each(|body| assert_eq!(get(body, "first"), "first"));
        assert_eq!([get(0, "second"), get(KEPT, "first")], ["first"; 2]);
        assert_eq!([get(0, "second"), get(1, "second")], ["first", "second"]);
    }
}
