//! The path that all work takes: claim the operands, bring each to where the device can use it, do the work,
//! and finish it if the program can see any of that memory.

use std::sync::Arc;

use hotbay::binding::{self, Untyped};
use hotbay::{Arg, Code, Error, ErrorKind, Result, Slice, Stream};
use pyo3::prelude::*;

use crate::claims::{Access, Ticket, Use};
use crate::device::{Device, Space};
use crate::error::{Raise, invalid};
use crate::release::{self, ForPython};
use crate::storage::Storage;
use crate::view::{Layout, View};
use crate::wait::{self, SLICE};

/// What some work needs of its operands.
#[derive(Clone, Copy)]
pub struct Needs {
    /// Whether it takes this layout for the operand at this index. A dense one must do.
    pub fits: fn(usize, &Layout) -> bool,
    /// It takes the host's memory by address, and is done with it on return.
    pub takes_addresses: bool,
    /// It waits for earlier work, even when all its operands are resident.
    pub waits: bool,
}

impl Needs {
    pub const DENSE: Self =
        Self { fits: |_, it| it.is_dense, takes_addresses: false, waits: false };
}

/// Some work on one stream of one device.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub device: &'a Device,
    pub stream: &'a Stream,
    pub uses: &'a [Use<'a>],
    pub needs: Needs,
}

/// The operands of a call that has its turn, where the work can use them.
pub struct Placed<'a> {
    uses: &'a [Use<'a>],
    stand_ins: Vec<StandIn>,
}

/// What the work uses in place of an operand.
struct StandIn {
    index: usize,
    /// A dense copy in the host's memory.
    gathered: Option<View>,
    /// A buffer over the operand or that copy, and whether it is a copy itself.
    resident: Option<(View, bool)>,
}

impl<'a> Placed<'a> {
    #[inline]
    pub fn view(&self, index: usize) -> &View {
        let stand_in = self.stand_ins.iter().find(|it| it.index == index);
        let resident = stand_in.and_then(|it| Some(&it.resident.as_ref()?.0));
        resident.or(stand_in.and_then(|it| it.gathered.as_ref())).unwrap_or(self.uses[index].view)
    }

    /// The bytes of an operand that is resident.
    pub fn bytes(&self, index: usize) -> Result<Slice<'_, u8>> {
        bytes_of(self.view(index))
    }

    /// The elements of an operand that is resident.
    pub fn elements(&self, index: usize) -> Result<Untyped<'_>> {
        // SAFETY: a resident view is aligned. The call has claimed the buffer, or made it for this operand, and
        // has checked that what it writes is not frozen.
        Ok(unsafe { Untyped::new(self.bytes(index)?, self.view(index).layout.data_type) })
    }

    /// Makes `arg` an operand of a named op. The call may take addresses only if its device works on the host's
    /// memory.
    #[inline(always)]
    pub fn set_operand<'s>(&'s self, index: usize, arg: &mut Arg<'s>) -> Result<()> {
        let (view, writes) = (self.view(index), self.uses[index].writes());
        let Layout { data_type, ref shape, count, is_dense, .. } = *view.layout;
        if view.fixed_in().is_none() {
            *arg = self.elements(index)?.strided(shape, &view.layout.steps(), writes)?;
            return Ok(());
        }
        let steps = if is_dense { None } else { Some(&view.layout.steps()[..]) };
        // An empty tensor may have no address, and a null one would mean that it is absent.
        let start = if count == 0 { 64 } else { view.start as usize };
        // SAFETY: the view is regular, in the host's memory, kept alive by the call, and claimed.
        unsafe { binding::set_address(arg, (start, data_type), (shape, steps), writes) }
    }
}

fn bytes_of(view: &View) -> Result<Slice<'_, u8>> {
    let (Storage::Resident(resident, _), bytes) = (&*view.storage, view.bytes()) else {
        unreachable!("the operand has been placed in a buffer")
    };
    resident.buffer.slice(bytes.start as usize..bytes.end as usize)
}

/// Waits up to about a [`SLICE`] for the queued work that conflicts with this use.
pub fn is_free(operand: &Use) -> bool {
    match &*operand.view.storage {
        Storage::Resident(it, _) => binding::is_free_within(&it.buffer, operand.writes(), SLICE),
        Storage::Fixed { .. } => true,
    }
}

impl<'a> Call<'a> {
    /// `work` runs without the GIL.
    #[inline]
    pub fn run(self, py: Python, work: impl Fn(&Placed) -> Result<()> + Sync) -> PyResult<()> {
        let ticket = Ticket::new(self.uses).or_raise()?;
        let waits = self.needs.waits || self.uses.iter().any(|it| it.view.fixed_in().is_some());
        let mut placed = Placed { uses: self.uses, stand_ins: Vec::new() };
        let begun = wait::until(py, || {
            // The host's own waits have no end, so they are done here first, where Ctrl-C ends them.
            let is_ready = ticket.has_turn() && (!waits || self.is_quiet());
            is_ready.then(|| self.place(&mut placed).and_then(|()| work(&placed)))
        });
        let is_lent = |it: &Use| match &*it.view.storage {
            Storage::Resident(resident, _) => resident.lent_at().is_some(),
            Storage::Fixed { .. } => false,
        };
        let mut outcome = begun.and_then(Raise::or_raise);
        if !placed.stand_ins.is_empty() || self.uses.iter().any(is_lent) {
            outcome = outcome.and_then(|()| self.finish(py, &placed, ticket));
            drop(placed);
            release::collect(py);
        }
        outcome
    }

    #[inline]
    fn is_quiet(&self) -> bool {
        binding::is_idle_within(self.stream, SLICE) && self.uses.iter().all(is_free)
    }

    #[inline]
    fn place(&self, placed: &mut Placed) -> Result<()> {
        for (index, operand @ &Use { name, view, .. }) in self.uses.iter().enumerate() {
            // An earlier call may have frozen it while this one waited for its turn.
            if operand.writes() && view.storage.is_read_only() {
                return Err(invalid(
                    format!("`{name}` is written, but is read-only, frozen or only lent as a copy"),
                    "pass a writable array",
                ));
            }
            if operand.writes() && !view.layout.is_dense && view.layout.may_overlap() {
                let message =
                    format!("`{name}` may reach one element twice, so it cannot be written");
                return Err(invalid(message, "pass an array that is not broadcast or expanded"));
            }
            let fits = (self.needs.fits)(index, &view.layout) && view.is_regular();
            match view.fixed_in() {
                None if fits => {}
                Some(Space::Host) if fits && self.needs.takes_addresses => {}
                _ => placed.stand_ins.push(self.stand_in(index, fits)?),
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn stand_in(&self, index: usize, fits: bool) -> Result<StandIn> {
        let Use { name, view, access } = self.uses[index];
        let (space, id) = (view.fixed_in(), || self.device.0.accelerator.id());
        if space != Some(Space::Host) {
            if !fits {
                let message =
                    format!("`{name}` has the strides {:?} in bytes", view.layout.strides);
                return Err(invalid(message, "pass elements that lie side by side"));
            }
            if space != Some(self.device.0.space) {
                let message = format!("`{name}` is on a GPU that is not {}", id());
                return Err(invalid(message, "move it, or make the call on its device"));
            }
            let help = "use a backend that has `hotbay.import/1` and is not isolated";
            let refusal = || {
                Error::new(
                    Code::UNSUPPORTED,
                    format!("{} cannot use `{name}` in place", id()),
                    help,
                )
            };
            let resident = Some((self.import(view)?.ok_or_else(refusal)?, false));
            return Ok(StandIn { index, gathered: None, resident });
        }
        let mut stand_in = StandIn { index, gathered: None, resident: None };
        let may_import = self.device.0.space == Space::Host && !self.needs.takes_addresses;
        if fits && may_import {
            stand_in.resident = self.import(view)?.map(|it| (it, false));
            if stand_in.resident.is_some() {
                return Ok(stand_in);
            }
        }
        // An upload takes every byte within reach, so there must be no gaps to write back.
        if !(view.layout.is_dense && view.is_regular()) {
            let dense = stand_in.gathered.insert(View::in_host(view.layout.dense())?);
            if access != Access::Write {
                dense.copy_from(view);
            }
        }
        let source = stand_in.gathered.as_ref().unwrap_or(view);
        if !fits && may_import {
            stand_in.resident = self.import(source)?.map(|it| (it, false));
        }
        if stand_in.resident.is_none() && !self.needs.takes_addresses {
            let copy = View::on_device((self.device, self.stream), source.layout.clone(), false)?;
            if access != Access::Write {
                // SAFETY: the source is valid and claimed, and nothing else has the new buffer.
                unsafe {
                    self.stream.write(&*source.host_bytes(), binding::for_writing(bytes_of(&copy)?))
                }?;
            }
            stand_in.resident = Some((copy, true));
        }
        Ok(stand_in)
    }

    /// A buffer over a regular view's own memory, if the backend can use that.
    fn import(&self, view: &View) -> Result<Option<View>> {
        let (owner, len) = (ForPython::new(view.storage.clone()), view.layout.reach.len());
        // SAFETY: the owner keeps the bytes valid, and the call holds its claim until their work has ended.
        match unsafe { self.stream.context().import_raw(view.start, len, owner) } {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            buffer => {
                let storage = Arc::new(Storage::resident(buffer?, self.device));
                Ok(Some(View { storage, start: 0, layout: view.layout.clone() }))
            }
        }
    }

    /// Waits for the work, and carries what it wrote from each copy to the operand.
    #[inline(never)]
    fn finish(&self, py: Python, placed: &Placed, ticket: Ticket) -> PyResult<()> {
        let carry_back = || {
            self.stream.synchronize()?;
            // The program sees a result with no further read, so this is its only chance to hear that an input
            // came from work that failed.
            for index in (0..self.uses.len()).filter(|&index| self.uses[index].writes()) {
                if placed.view(index).fixed_in().is_none() {
                    binding::check_marks(placed.bytes(index)?)?;
                }
            }
            for StandIn { index, gathered, resident } in &placed.stand_ins {
                let operand @ Use { view, .. } = self.uses[*index];
                if let Some((copy, true)) = resident.as_ref().filter(|_| operand.writes()) {
                    let target = gathered.as_ref().unwrap_or(view).host_bytes();
                    // SAFETY: the target is valid, writable and claimed.
                    self.stream.read(bytes_of(copy)?, unsafe { &mut *target })?;
                }
                if let Some(dense) = gathered.as_ref().filter(|_| operand.writes()) {
                    view.copy_from(dense);
                }
            }
            Ok(())
        };
        let finished =
            wait::until(py, || binding::is_idle_within(self.stream, SLICE).then(carry_back));
        // After Ctrl-C the work goes on, and later calls on its operands must still come after it.
        if finished.is_err()
            && let Ok(end) = py.detach(|| self.stream.record())
        {
            ticket.keep_until(move || drop(end.wait()));
        }
        finished?.or_raise()
    }
}
