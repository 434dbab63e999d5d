//! How long a buffer may refer to memory that another generation owns.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::driver::lock;

/// Ties the memory in a handover to one buffer handle. A loan is open until the host frees that
/// handle, and the host keeps the memory alive until then.
///
/// A backend can move a value out of its buffer, as into a pool. The value keeps a clone of the
/// loan, and so learns that the loan has ended wherever the value is.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loan(Arc<State>);

#[derive(Debug, Default)]
struct State {
    has_ended: AtomicBool,
    /// Held to end the loan, and to keep it from ending.
    ending: Mutex<()>,
}

impl Loan {
    pub(crate) fn is_open(&self) -> bool {
        !self.0.has_ended.load(Ordering::Acquire)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Runs `read` if the loan is open, and keeps the loan open meanwhile.
    pub(crate) fn if_open(&self, read: impl FnOnce()) {
        let _ending = lock(&self.0.ending);
        if self.is_open() {
            read();
        }
    }
}

/// A buffer handle's side of a loan. Dropping it ends the loan.
#[derive(Debug, Default)]
pub(crate) struct LoanGuard(Loan);

impl LoanGuard {
    pub(crate) fn loan(&self) -> &Loan {
        &self.0
    }
}

impl Drop for LoanGuard {
    fn drop(&mut self) {
        let state = &self.0.0;
        let _ending = lock(&state.ending);
        state.has_ended.store(true, Ordering::Release);
    }
}
