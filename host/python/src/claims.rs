//! Does at run time what Rust's borrows do: while a call writes some memory, nothing else of hotbay's uses it.
//!
//! A call *claims* all its operands at once, and waits for the earlier calls that conflict with it. So calls
//! go in the order in which they came, and no two can wait for each other.

use std::ops::Range;
use std::sync::Arc;

use hotbay::Result;
use parking_lot::{Condvar, Mutex};

use crate::error::invalid;
use crate::per_process::PerProcess;
use crate::storage::Storage;
use crate::view::View;
use crate::wait::SLICE;

/// One operand of a call.
#[derive(Clone, Copy)]
pub struct Use<'a> {
    pub name: &'a str,
    pub view: &'a View,
    pub access: Access,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    /// Every element is replaced.
    Write,
    Update,
}

impl Use<'_> {
    #[inline]
    pub fn writes(&self) -> bool {
        self.access != Access::Read
    }
}

struct Claim {
    /// The number of its call.
    ticket: u64,
    thread: usize,
    /// Tells one resident buffer from another, or is 0. The host orders whole buffers, so these are claimed whole.
    buffer: usize,
    addresses: Range<u64>,
    writes: bool,
}

impl Claim {
    #[inline]
    fn conflicts(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.addresses, &other.addresses);
        let overlaps = ours.start.max(theirs.start) < ours.end.min(theirs.end);
        (self.writes || other.writes)
            && (overlaps || self.buffer != 0 && self.buffer == other.buffer)
    }
}

#[derive(Default)]
pub struct Table {
    /// The latest ticket, and the claims in the order of theirs.
    claims: Mutex<(u64, Vec<Claim>)>,
    ended: Condvar,
}

pub static TABLE: PerProcess<Table> = PerProcess::new();

/// One call's claims, which last until it is dropped.
pub struct Ticket {
    table: &'static Table,
    number: u64,
    is_first: bool,
}

fn is_behind(claims: &[Claim], ticket: u64) -> bool {
    let (earlier, rest) = claims.split_at(claims.partition_point(|it| it.ticket < ticket));
    let mut own = rest.iter().take_while(|it| it.ticket == ticket);
    own.any(|claim| earlier.iter().any(|other| other.conflicts(claim)))
}

impl Ticket {
    /// Fails if the operands conflict with each other.
    #[inline]
    pub fn new(uses: &[Use]) -> Result<Self> {
        thread_local!(static THREAD: u8 = const { 0 });
        let (table, thread) = (TABLE.get(), THREAD.with(|it| std::ptr::from_ref(it).addr()));
        let mut state = table.claims.lock();
        state.0 += 1;
        let (number, claims) = (state.0, &mut state.1);
        let (first, mut refusal) = (claims.len(), None);
        for operand @ Use { name, view, .. } in uses {
            let (buffer, addresses) = match &*view.storage {
                Storage::Resident(it, _) => (Arc::as_ptr(it).addr(), it.lent_at().unwrap_or(0..0)),
                Storage::Fixed { .. } => (0, view.bytes()),
            };
            let claim =
                Claim { ticket: number, thread, buffer, addresses, writes: operand.writes() };
            if let Some(other) = claims[first..].iter().position(|it| it.conflicts(&claim)) {
                refusal = Some(invalid(
                    format!("`{}` and `{name}` share memory, and one is written", uses[other].name),
                    "write the result to another array",
                ));
            }
            claims.push(claim);
        }
        let is_first = first == 0 || !is_behind(claims, number);
        // A signal's handler or a finalizer would wait for the very call that it has interrupted.
        if !is_first && claims[..first].iter().any(|it| it.thread == thread) {
            let message = "an operand is in use by a call that this thread has not finished";
            refusal = Some(invalid(message, "make this call outside the handler or finalizer"));
        }
        match refusal {
            None => Ok(Self { table, number, is_first }),
            Some(error) => {
                claims.truncate(first);
                Err(error)
            }
        }
    }

    /// Passes the claims to a thread of their own, which ends them when `wait` returns.
    pub fn keep_until(self, wait: impl FnOnce() + Send + 'static) {
        for claim in self.table.claims.lock().1.iter_mut().filter(|it| it.ticket == self.number) {
            claim.thread = 0;
        }
        // With no thread to be had, they end now.
        let _ = std::thread::Builder::new().name("hotbay-wait".to_owned()).spawn(move || {
            wait();
            drop(self);
        });
    }

    /// Waits up to a [`SLICE`] for the conflicting calls, and returns whether they have all ended.
    #[inline]
    pub fn has_turn(&self) -> bool {
        self.is_first || {
            let mut state = self.table.claims.lock();
            let waits = |state: &mut (u64, Vec<Claim>)| is_behind(&state.1, self.number);
            self.table.ended.wait_while_for(&mut state, waits, SLICE);
            !waits(&mut state)
        }
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        self.table.claims.lock().1.retain(|claim| claim.ticket != self.number);
        self.table.ended.notify_all();
    }
}
