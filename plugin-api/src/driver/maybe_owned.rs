//! Memory whose owner changes in a handover.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use crate::loan::Loan;
use crate::{Offer, Ownership};

/// A driver's address or handle for one allocation. Dropping the value must leave the memory alone.
pub trait Release {
    /// Gives the memory back to the driver.
    fn release(self);
}

/// An allocation that this generation either owns, or borrows from another generation. Dropping it
/// calls [`Release::release`] only while the allocation is owned, as [`Handover`](crate::Handover)
/// requires of a buffer.
///
/// ```
/// use hotbay_plugin_api::driver::{MaybeOwned, Release};
/// use hotbay_plugin_api::{Offer, Ownership};
///
/// struct Address(u64);
///
/// impl Release for Address {
///     fn release(self) {
///         // Call the driver's `free` here.
///     }
/// }
///
/// type Buffer = MaybeOwned<Address>;
///
/// fn alloc(from_the_driver: u64) -> Buffer {
///     MaybeOwned::owned(Address(from_the_driver))
/// }
///
/// fn adopt(offer: Offer<'_>) -> Buffer {
///     MaybeOwned::borrowed(Address(offer.address()), &offer)
/// }
///
/// fn commit(buffer: &mut Buffer, ownership: Ownership) {
///     buffer.commit(ownership);
/// }
/// ```
#[derive(Debug)]
pub struct MaybeOwned<T: Release> {
    allocation: ManuallyDrop<T>,
    /// `None` while the allocation is owned.
    loan: Option<Loan>,
}

impl<T: Release> MaybeOwned<T> {
    /// An allocation that this generation has made.
    pub fn owned(allocation: T) -> Self {
        Self { allocation: ManuallyDrop::new(allocation), loan: None }
    }

    /// The allocation in `offer`, which the previous generation still owns.
    #[inline]
    pub fn borrowed(allocation: T, offer: &Offer<'_>) -> Self {
        Self { allocation: ManuallyDrop::new(allocation), loan: Some(offer.loan.clone()) }
    }

    /// Records who owns the allocation from now on.
    ///
    /// A borrowed allocation becomes owned only by an `Ownership` of its own buffer, and only until
    /// the host frees that buffer.
    #[inline]
    pub fn commit(&mut self, ownership: Ownership) {
        match &self.loan {
            None if !ownership.is_ours => self.loan = Some(ownership.loan),
            Some(loan) if ownership.is_ours && loan.is_same(&ownership.loan) && loan.is_open() => {
                self.loan = None;
            }
            _ => {}
        }
    }

    /// Whether dropping this value releases the allocation. Pool only what is owned.
    #[inline]
    pub fn is_owned(&self) -> bool {
        self.loan.is_none()
    }

    #[inline]
    pub(crate) fn loan(&self) -> Option<&Loan> {
        self.loan.as_ref()
    }
}

impl<T: Release> Deref for MaybeOwned<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.allocation
    }
}

impl<T: Release> Drop for MaybeOwned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let allocation = unsafe { ManuallyDrop::take(&mut self.allocation) };
        if self.is_owned() {
            allocation.release();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::*;
    use crate::loan::LoanGuard;

    struct Counted(Rc<Cell<u32>>);

    impl Release for Counted {
        fn release(self) {
            self.0.set(self.0.get() + 1);
        }
    }

    fn ownership(is_ours: bool, handle: &LoanGuard) -> Ownership {
        Ownership { is_ours, loan: handle.loan().clone() }
    }

    /// How often an owned allocation is released, if it is dropped after `steps`.
    fn releases(steps: impl FnOnce(&mut MaybeOwned<Counted>, LoanGuard)) -> u32 {
        let count = Rc::new(Cell::new(0));
        let mut allocation = MaybeOwned::owned(Counted(count.clone()));
        steps(&mut allocation, LoanGuard::tracked());
        drop(allocation);
        assert_eq!(Rc::strong_count(&count), 1, "the value's own fields were leaked");
        count.get()
    }

    #[test]
    fn only_the_owner_releases() {
        assert_eq!(releases(|_, _| {}), 1);
        assert_eq!(releases(|memory, handle| memory.commit(ownership(false, &handle))), 0);
        let taken_back = releases(|memory, handle| {
            memory.commit(ownership(false, &handle));
            memory.commit(ownership(true, &handle));
        });
        assert_eq!(taken_back, 1);
    }

    #[test]
    fn another_buffers_ownership_does_not_take_memory_back() {
        let count = releases(|memory, handle| {
            memory.commit(ownership(false, &handle));
            memory.commit(ownership(true, &LoanGuard::tracked()));
        });
        assert_eq!(count, 0);
    }

    #[test]
    fn an_ownership_kept_past_the_buffers_end_does_not_take_memory_back() {
        let count = releases(|memory, handle| {
            let kept = ownership(true, &handle);
            memory.commit(ownership(false, &handle));
            drop(handle);
            memory.commit(kept);
        });
        assert_eq!(count, 0);
    }
}
