//! Gives an array's elements a fixed address, so that another library can use them.

use std::sync::atomic::Ordering::Release;

use hotbay::binding::{self, Pinned};
use hotbay::{ErrorKind, Result, Stream};
use pyo3::prelude::*;

use crate::call::{Call, Needs, is_free};
use crate::claims::{Access, Ticket, Use};
use crate::device::Space;
use crate::error::{Raise, invalid};
use crate::storage::{Loan, Storage};
use crate::view::View;
use crate::wait::{self, SLICE};

/// Runs `work` once no call and no queued work uses the view's buffer.
fn when_alone<T: Send>(
    py: Python,
    view: &View,
    stream: &Stream,
    work: impl Fn() -> Result<T> + Sync,
) -> PyResult<T> {
    let access = if view.storage.is_read_only() { Access::Read } else { Access::Update };
    let operand = Use { name: "the array", view, access };
    let ticket = Ticket::new(&[operand]).or_raise()?;
    let is_ready =
        || ticket.has_turn() && is_free(&operand) && binding::is_idle_within(stream, SLICE);
    wait::until(py, || is_ready().then(&work))?.or_raise()
}

/// The same elements with no copy, if their backend lends addresses. Their queued work has ended.
pub fn in_place(py: Python, view: &View) -> PyResult<Option<View>> {
    let Storage::Resident(resident, device) = &*view.storage else { return Ok(Some(view.clone())) };
    if device.0.space == Space::Other {
        return Ok(None);
    }
    let lend = |stream: &Stream| {
        let (pin, address) = match Pinned::new(stream, &resident.buffer) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            pinned => pinned?,
        };
        let (place, loan) =
            ((device.0.space, address + view.start), Loan::new(resident, pin, address));
        // SAFETY: the view lies inside the buffer, which the loan keeps at that address.
        unsafe {
            View::at_address(
                place,
                view.layout.clone(),
                view.storage.is_read_only(),
                Box::new(loan),
            )
        }
        .map(Some)
    };
    device.with_stream(py, None, |stream| when_alone(py, view, stream, || lend(stream)))
}

/// A dense copy in the host's memory.
pub fn download(py: Python, view: &View, stream: Option<&Stream>) -> PyResult<View> {
    let Storage::Resident(_, device) = &*view.storage else {
        let uses = [Use { name: "the array", view, access: Access::Read }];
        let (ticket, copy) =
            (Ticket::new(&uses).or_raise()?, View::in_host(view.layout.dense()).or_raise()?);
        wait::until(py, || ticket.has_turn().then(|| copy.copy_from(view)))?;
        return Ok(copy);
    };
    // It takes all that the view reaches, gaps included.
    let reached = View::in_host(view.layout.clone()).or_raise()?;
    let uses = &[Use { name: "the array", view, access: Access::Read }];
    let needs = Needs { fits: |_, _| true, takes_addresses: true, waits: true };
    device.with_stream(py, stream, |stream| {
        // SAFETY: nothing else has the new memory.
        Call { device, stream, uses, needs }
            .run(py, |placed| stream.read(placed.bytes(0)?, unsafe { &mut *reached.host_bytes() }))
    })?;
    if view.layout.is_dense { Ok(reached) } else { download(py, &reached, None) }
}

/// Makes the view's whole buffer read-only for good.
pub fn freeze(py: Python, view: &View) -> PyResult<()> {
    let Storage::Resident(resident, device) = &*view.storage else {
        return Err(invalid("only an array on a device can be frozen", "upload it first"))
            .or_raise();
    };
    let freeze = || {
        if view.storage.is_read_only() {
            return Ok(());
        }
        if resident.lent_at().is_some() {
            let help = "freeze it before exporting it, or delete what was made from it";
            return Err(invalid("another library can write to the array", help));
        }
        // SAFETY: the buffer is claimed for writing and has no loan, and every later call sees the flag.
        unsafe { binding::freeze(&resident.buffer) }?;
        resident.is_frozen.store(true, Release);
        Ok(())
    };
    device.with_stream(py, None, |stream| when_alone(py, view, stream, freeze))
}
