//! The worker's named ops.

use std::collections::HashMap;
use std::ops::Range;

use hotbay_cpu_backend::SpareThreads;
use parking_lot::{Mutex, RwLock};
use rangemap::RangeSet;

use super::Worker;
use super::memory::{pages_of, protect};
use crate::backend::frame::{Frame, PlanTerms, Space};
use crate::backend::handles::{Handle, PlanHandle};
use crate::backend::isolation::wire::message::SentCall;
use crate::definition::{Bound, Role};
use crate::error::{Code, Error, Result};

#[derive(Default)]
pub(super) struct Plans {
    handles: RwLock<HashMap<u64, PlanHandle>>,
    /// The workspaces that no call is using.
    workspaces: Mutex<Vec<Vec<u64>>>,
    /// The pages that calls in progress may write, in blocks that are otherwise read-only. Small
    /// buffers share pages, so these may overlap.
    windows: Mutex<Vec<Range<u64>>>,
    threads: SpareThreads,
}

/// An op plugin may write to another backend's memory only through such a window, while a call lasts.
struct Window<'a>(&'a Plans, Range<u64>);

impl<'a> Window<'a> {
    fn open(plans: &'a Plans, pages: Range<u64>) -> Result<Self> {
        let mut windows = plans.windows.lock();
        protect(pages.start, (pages.end - pages.start) as usize, true)?;
        windows.push(pages.clone());
        Ok(Self(plans, pages))
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        let mut windows = self.0.windows.lock();
        let own = windows.iter().position(|pages| *pages == self.1);
        windows.swap_remove(own.expect("it was entered when it was opened"));
        for pages in RangeSet::from_iter(windows.iter().cloned()).gaps(&self.1) {
            // Pages that stay writable are only less well guarded.
            let _ = protect(pages.start, (pages.end - pages.start) as usize, false);
        }
    }
}

impl Worker {
    pub(super) fn prepare(&self, number: u64, terms: &PlanTerms) -> Result<()> {
        let plan = self.local.prepare(terms)?;
        self.plans.handles.write().insert(number, plan);
        Ok(())
    }

    pub(super) fn release(&self, number: u64) -> Result<()> {
        let plan = self.plans.handles.write().remove(&number);
        plan.map_or(Ok(()), |plan| self.local.destroy(Handle::Plan(plan)))
    }

    pub(super) fn release_all(&self) -> Result<()> {
        let numbers: Vec<_> = self.plans.handles.read().keys().copied().collect();
        numbers.into_iter().try_for_each(|number| self.release(number))
    }

    pub(super) fn run_plan(&self, number: u64, call: SentCall) -> Result<()> {
        let (plan, bound) = (self.plans.handles.read()[&number], Bound::from(call));
        let mut frame = Frame::empty(&bound);
        frame.fill(Space::Host);
        let size = self.local.workspace(plan, &frame)?;
        let mut workspace = self.plans.workspaces.lock().pop().unwrap_or_default();
        if 8 * workspace.len() < size {
            workspace = bytemuck::try_zeroed_vec(size.div_ceil(8)).map_err(|()| {
                let message = format!("there is no room for a workspace of {size} bytes");
                Error::new(Code::OUT_OF_MEMORY, message, "use smaller operands")
            })?;
        }
        let address = if size == 0 { 0 } else { workspace.as_mut_ptr().expose_provenance() as u64 };
        let mut windows = Vec::new();
        frame.locate(0, (address, size), |operand| {
            let ((block, offset), bytes) =
                (operand.start, operand.extent * operand.data_type.size());
            let start = self.memory.address_of(block);
            if operand.role != Role::Input && bytes > 0 && self.memory.is_read_only(block) {
                windows.push(Window::open(&self.plans, pages_of(start + offset as u64, bytes))?);
            }
            Ok((start, offset))
        })?;
        let ran = self.local.run_plan(plan, &frame, &self.local.threads(&self.plans.threads));
        self.plans.workspaces.lock().push(workspace);
        ran
    }
}
