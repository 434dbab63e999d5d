//! How long a buffer may refer to memory that another generation owns.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::driver::lock;

/// Ties the memory in a handover to one buffer handle. A loan is open until the host frees that
/// handle, and the host keeps the memory alive until then.
///
/// A backend can move a value out of its buffer, as into a pool. The value keeps a clone of the
/// loan, and so learns that the loan has ended wherever the value is.
///
/// An *untracked* loan costs nothing and never ends. It is for a backend that turns off
/// `Handover::TRACKS_LOANS`.
#[derive(Clone, Debug)]
pub(crate) struct Loan(Option<Arc<State>>);

#[derive(Debug, Default)]
struct State {
    has_ended: AtomicBool,
    /// Held to end the loan, and to keep it from ending.
    ending: Mutex<()>,
}

impl Loan {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.0.as_ref().is_none_or(|state| !state.has_ended.load(Ordering::Acquire))
    }

    #[inline]
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    /// Runs `read` if the loan is open, and keeps the loan open meanwhile.
    pub(crate) fn if_open(&self, read: impl FnOnce()) {
        let _ending = self.0.as_ref().map(|state| lock(&state.ending));
        if self.is_open() {
            read();
        }
    }
}

/// A buffer handle's side of a loan. Dropping it ends the loan.
#[derive(Debug)]
pub(crate) struct LoanGuard(Loan);

impl LoanGuard {
    #[inline]
    pub(crate) fn untracked() -> Self {
        Self(Loan(None))
    }

    #[cfg(test)]
    pub(crate) fn tracked() -> Self {
        let mut guard = Self::untracked();
        guard.track();
        guard
    }

    /// Makes the loan a tracked one, unless it is already.
    pub(crate) fn track(&mut self) {
        let Self(Loan(state)) = self;
        state.get_or_insert_default();
    }

    #[inline]
    pub(crate) fn loan(&self) -> &Loan {
        &self.0
    }
}

impl Drop for LoanGuard {
    #[inline]
    fn drop(&mut self) {
        if let Self(Loan(Some(state))) = self {
            let _ending = lock(&state.ending);
            state.has_ended.store(true, Ordering::Release);
        }
    }
}
