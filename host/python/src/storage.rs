//! The memory under an array or a tensor, and what keeps it valid.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use hotbay::Buffer;
use hotbay::binding::Pinned;

use crate::device::{Device, Space};
use crate::release::Detached;

pub enum Storage {
    /// A backend has it, and the host orders the work on it.
    Resident(Arc<Detached<Resident>>, Device),
    /// It is at a fixed address, where the program may use it between any two calls.
    Fixed { space: Space, is_read_only: bool, _keeper: Box<dyn Any + Send + Sync> },
}

pub struct Resident {
    pub buffer: Buffer<u8>,
    pub is_frozen: AtomicBool,
    /// The number of [`Loan`]s.
    loans: AtomicUsize,
    /// It is valid while there is a loan.
    address: AtomicU64,
}

impl Storage {
    pub fn resident(buffer: Buffer<u8>, device: &Device) -> Self {
        let (is_frozen, loans, address) = Default::default();
        let resident = Resident { buffer, is_frozen, loans, address };
        Self::Resident(Arc::new(Detached::new(resident)), device.clone())
    }

    #[inline]
    pub fn is_read_only(&self) -> bool {
        match self {
            Self::Resident(resident, _) => resident.is_frozen.load(Acquire),
            Self::Fixed { is_read_only, .. } => *is_read_only,
        }
    }
}

impl Resident {
    /// Its addresses, while another library has them.
    pub fn lent_at(&self) -> Option<Range<u64>> {
        (self.loans.load(Acquire) > 0).then(|| {
            let start = self.address.load(Acquire);
            start..start + self.buffer.len() as u64
        })
    }
}

/// Keeps a buffer valid and in one place for another library. It does not keep the host open: a buffer's memory
/// outlasts its host, and passes from each build of its backend to the next.
pub struct Loan {
    _pin: Pinned,
    resident: Arc<Detached<Resident>>,
}

impl Loan {
    pub fn new(resident: &Arc<Detached<Resident>>, pin: Pinned, address: u64) -> Self {
        resident.address.store(address, Release);
        resident.loans.fetch_add(1, Release);
        Self { _pin: pin, resident: resident.clone() }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.resident.loans.fetch_sub(1, Release);
    }
}
