//! Streams and events. A stream has no thread: whichever worker is free runs its queue.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hotbay_plugin_api::{Error, HostMemory, Native, Progress, Result, Streams, catch_panic};

use crate::workers::{Served, Task, Workers};
use crate::{Cpu, lock};

/// Work estimated at up to this many nanoseconds is cheaper to do than to hand to a worker.
const INLINE_NANOSECONDS: usize = 50_000;
/// The same for work that the workers share. Beside them, a caller that waits is slow to be woken.
const SHARED_INLINE_NANOSECONDS: usize = 250_000;

/// A queue of work.
pub struct Stream {
    queue: Arc<Queue>,
    workers: Arc<Workers>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    /// Steps are queued or running. Changed only under the lock.
    busy: AtomicBool,
    idle: Condvar,
}

#[derive(Default)]
struct State {
    steps: VecDeque<Step>,
    /// The first failure since the last wait.
    failure: Option<Error>,
    /// As it was when the queue last became idle.
    served: Served,
}

type Job = Box<dyn FnOnce(&Workers) -> Result<()> + Send>;

enum Step {
    Work(Job),
    Signal(Arc<Event>),
    After(Arc<Event>),
}

/// A point in a stream.
#[derive(Default)]
pub struct Event {
    state: Mutex<EventState>,
    happened: Condvar,
}

#[derive(Default)]
struct EventState {
    outcome: Option<(Instant, Option<Error>)>,
    /// Queues that stand still until it happens.
    held: Vec<(Served, Arc<Queue>)>,
}

impl Event {
    fn signal(&self, failure: Option<Error>, workers: &Workers) {
        let mut state = lock(&self.state);
        state.outcome = Some((Instant::now(), failure));
        state.held.drain(..).for_each(|(served, queue)| workers.resume(served, queue));
        self.happened.notify_all();
    }

    fn time(&self) -> Result<Instant> {
        let time = lock(&self.state).outcome.as_ref().map(|(time, _)| *time);
        time.ok_or_else(|| Error::invalid("the event has not happened yet"))
    }
}

impl Stream {
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        !self.queue.busy.load(Ordering::Acquire)
    }

    /// Queues `work`, or does it at once if it is tiny and nothing is ahead of it.
    #[inline]
    pub(crate) fn submit(
        &mut self,
        nanoseconds: usize,
        work: impl FnOnce(&Workers) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        if nanoseconds <= INLINE_NANOSECONDS && self.is_idle() {
            return work(&self.workers);
        }
        self.push(Step::Work(Box::new(work)));
        Ok(())
    }

    /// [`submit`](Self::submit), for work that the workers share even when it is short.
    pub(crate) fn submit_shared(
        &mut self,
        nanoseconds: usize,
        work: impl FnOnce(&Workers) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        if nanoseconds <= SHARED_INLINE_NANOSECONDS && self.is_idle() {
            return self.workers.as_guest(|| work(&self.workers));
        }
        self.submit(nanoseconds, work)
    }

    fn push(&mut self, step: Step) {
        let mut state = lock(&self.queue.state);
        state.steps.push_back(step);
        let (was_busy, served) = (self.queue.busy.swap(true, Ordering::Relaxed), state.served);
        drop(state);
        if !was_busy {
            self.workers.resume(served, self.queue.clone());
        }
    }

    /// Whether the stream became idle in time.
    fn wait_idle(&self, timeout: Duration) -> bool {
        if !timeout.is_zero() && !self.is_idle() {
            let state = lock(&self.queue.state);
            drop(self.queue.idle.wait_timeout_while(state, timeout, |_| !self.is_idle()));
        }
        self.is_idle()
    }
}

impl Task for Queue {
    fn run(self: Arc<Self>, workers: &Workers, before: Served) {
        let (start, mut served, mut state) = (Instant::now(), before, lock(&self.state));
        while let Some(step) = state.steps.pop_front() {
            match step {
                Step::Work(work) => {
                    drop(state);
                    let failure = catch_panic(|| work(workers)).err();
                    served = before + start.elapsed().as_nanos() as Served;
                    state = lock(&self.state);
                    state.failure = state.failure.take().or(failure);
                }
                Step::Signal(event) => event.signal(state.failure.clone(), workers),
                Step::After(event) => {
                    let mut event = lock(&event.state);
                    if event.outcome.is_none() {
                        return event.held.push((served, self.clone()));
                    }
                }
            }
            if workers.is_ahead(served) && !state.steps.is_empty() {
                return workers.spawn(served, self.clone());
            }
        }
        state.served = served;
        self.busy.store(false, Ordering::Release);
        drop(state);
        self.idle.notify_all();
    }
}

impl Streams for Cpu {
    type Stream = Stream;
    type Event = Arc<Event>;

    fn create_stream(&self, _: u32) -> Result<Stream> {
        Ok(Stream { queue: Arc::default(), workers: self.workers.clone() })
    }

    fn wait_stream(&self, stream: &mut Stream, timeout: Duration) -> Result<Progress> {
        if !stream.wait_idle(timeout) {
            return Ok(Progress::Pending);
        }
        lock(&stream.queue.state).failure.take().map_or(Ok(Progress::Done), Err)
    }

    fn record(&self, stream: &mut Stream) -> Result<Arc<Event>> {
        let event = Arc::<Event>::default();
        if stream.is_idle() {
            event.signal(lock(&stream.queue.state).failure.clone(), &self.workers);
        } else {
            stream.push(Step::Signal(event.clone()));
        }
        Ok(event)
    }

    fn order_after(&self, stream: &mut Stream, event: &Arc<Event>) -> Result<()> {
        if lock(&event.state).outcome.is_none() {
            stream.push(Step::After(event.clone()));
        }
        Ok(())
    }

    fn wait_event(&self, event: &Arc<Event>, timeout: Duration) -> Result<Progress> {
        let waited = event
            .happened
            .wait_timeout_while(lock(&event.state), timeout, |state| state.outcome.is_none());
        match &waited.unwrap_or_else(PoisonError::into_inner).0.outcome {
            None => Ok(Progress::Pending),
            Some((_, None)) => Ok(Progress::Done),
            Some((_, Some(failure))) => Err(failure.clone()),
        }
    }

    fn elapsed(&self, from: &Arc<Event>, to: &Arc<Event>) -> Result<i64> {
        let (from, to) = (from.time()?, to.time()?);
        let span = |a: Instant, b| a.saturating_duration_since(b).as_nanos() as i64;
        Ok(span(to, from) - span(from, to))
    }
}

impl Native for Cpu {
    fn enter(&self, stream: &mut Stream) -> Result<u64> {
        while !stream.wait_idle(Duration::from_secs(1)) {}
        Ok(0)
    }

    fn address(&self, buffer: &HostMemory) -> Result<u64> {
        Ok(buffer.start().as_ptr().expose_provenance() as u64)
    }
}
