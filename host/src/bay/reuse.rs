//! Hands a dropped buffer out again on the stream whose queued work still uses it.
//!
//! A backend may free or reuse memory only once the host has freed it, which the host does after the
//! last work on it. A loop that runs ahead of its device would then need new memory in every turn.

use std::sync::Arc;

use super::Bay;
use super::cells::{BufferCell, Region};
use super::marks::Entry;
use super::queue::Queue;
use super::submit::OtherWork;
use crate::backend::{Access, Touch};
use crate::error::Result;

impl Bay {
    /// Device memory of at least `size` bytes that was dropped with work queued on this stream
    /// alone, if there is such. The backend is not told.
    ///
    /// The reuse counts as a command that writes the whole buffer. So any other stream, and any view,
    /// comes after the earlier work too.
    pub(crate) fn reuse_buffer(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        size: usize,
    ) -> Result<Option<Arc<BufferCell>>> {
        self.process.check()?;
        let Some(index) = queue.history.take_reusable(size) else { return Ok(None) };
        let cell = self.register.bypass().buffers[index].cell.clone();
        let touches = &[Touch::dense(Region { cell: &cell, offset: 0 }, Access::Write, cell.size)];
        let admitted = self.admit(queue, &OtherWork { touches, weight: 0 });
        let mut inside = admitted.inspect_err(|_| self.release_buffer(&cell))?;
        inside.open.log.push(Entry::Reused(cell.index));
        drop(inside);
        queue.device.meter.count_call();
        Ok(Some(cell))
    }
}
