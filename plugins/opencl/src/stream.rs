//! Streams, which are in-order command queues, and events, which are commands in them.

use std::ptr::null;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use hotbay_plugin_api::Result;
use hotbay_plugin_api::driver::lock;
use opencl3::command_queue as cl;
use opencl3::types::{cl_command_queue, cl_event};

use crate::buffer::Buffer;
use crate::device::Device;
use crate::driver::{Answer, Doing, Handle, Scratch};
use crate::ledger::{Command, Ledger};
use crate::program::{Function, Value};

pub(crate) struct Stream {
    pub(crate) queue: Handle,
    /// Events share it, until a wait reports its failure and the stream starts another.
    pub(crate) ledger: Arc<Mutex<Ledger>>,
    /// For the partial results of a reduction; made when first needed.
    pub(crate) partials: Option<Buffer>,
    /// For timed events; made when first needed. A driver may order queues that share a buffer.
    scratch: Option<Scratch>,
    pub(crate) device: Arc<Device>,
}

pub(crate) struct Event {
    pub(crate) marker: Arc<Command>,
    /// The marker's number in the ledger.
    pub(crate) number: u64,
    pub(crate) ledger: Arc<Mutex<Ledger>>,
    pub(crate) device: Arc<Device>,
}

impl Stream {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self> {
        let (queue, device) = (device.new_queue()?, Arc::clone(device));
        Ok(Self { queue, ledger: Arc::default(), partials: None, scratch: None, device })
    }

    /// Has `enqueue` queue one command and return its event, and sends the command on its way.
    pub(crate) fn submit(
        &self,
        doing: &'static str,
        enqueue: impl FnOnce(cl_command_queue) -> Answer<cl_event>,
    ) -> Result<Event> {
        let marker = Arc::new(self.device.watch(Command::queue(doing, &self.queue, enqueue))?);
        let number = lock(&self.ledger).add(Arc::clone(&marker));
        // A driver may hold work back until a flush, and then a poll would never see it end.
        self.device.watch(cl::flush(self.queue.raw()).doing(doing))?;
        let (ledger, device) = (Arc::clone(&self.ledger), Arc::clone(&self.device));
        Ok(Event { marker, number, ledger, device })
    }

    /// Runs one command to its end. The stream is idle.
    pub(crate) fn run(
        &self,
        doing: &'static str,
        enqueue: impl FnOnce(cl_command_queue) -> Answer<cl_event>,
    ) -> Result<()> {
        self.device.watch(Command::queue(doing, &self.queue, enqueue).and_then(|it| it.finish()))
    }

    /// Queues `items` work-items in each dimension, in groups of `group`.
    ///
    /// # Safety
    ///
    /// `values` must fit the parameters, their buffers must live, and the kernel must stay inside
    /// those.
    pub(crate) unsafe fn launch<const N: usize>(
        &self,
        function: &Function,
        (items, group): ([usize; N], [usize; N]),
        values: &[Value],
    ) -> Result<()> {
        let (items, group, sides) = (items.as_ptr(), group.as_ptr(), N as u32);
        // SAFETY: the caller's promise, and both arrays have `N` numbers.
        unsafe {
            function.with_arguments(values, |kernel| {
                let run = |on| {
                    cl::enqueue_nd_range_kernel(on, kernel, sides, null(), items, group, 0, null())
                };
                self.submit("running a kernel", run).map(drop)
            })
        }?;
        self.device.counts.launches.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Some drivers give no time for a marker, so this queues the smallest real command.
    pub(crate) fn mark_timed(&mut self) -> Result<Event> {
        let scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => self.device.watch(Scratch::new(self.device.context()?))?,
        };
        let event = self.submit("marking a stream", |queue| scratch.touch(queue));
        self.scratch = Some(scratch);
        event
    }

    pub(crate) fn mark(&self) -> Result<Event> {
        // SAFETY: the queue lives, and the list of events is empty.
        self.submit("marking a stream", |queue| unsafe {
            cl::enqueue_marker_with_wait_list(queue, 0, null())
        })
    }
}
