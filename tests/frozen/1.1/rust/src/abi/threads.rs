//! `hotbay.threads/1`: a backend's compute threads, lent to the named ops that run on its streams.

use abi_stable::StableAbi;

use super::{Instance, Pieces};

/// The name of `ThreadsTable`. For a backend without it, the host starts threads of its own.
pub const THREADS_INTERFACE: &str = "hotbay.threads/1";

/// State: running. Threads: beside any call that needs that state, and from within a piece.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct ThreadsTable {
    /// Serves `Parallel`, whose contract it has.
    pub share: unsafe extern "C" fn(instance: Instance, pieces: Pieces),
}
