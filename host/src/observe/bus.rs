//! Carries events to `tracing` and to subscribers, none of which can block the host.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, SystemTime};

use hotbay_plugin_api::{ErrorKind, Health};
use parking_lot::{Condvar, Mutex};

use super::{Event, EventKind, Source};
use crate::process::Process;

/// Events that a subscriber may leave unread.
const CAPACITY: usize = 1024;

#[derive(Default)]
pub(crate) struct Bus {
    process: Process,
    subscribers: Mutex<Subscribers>,
    missed: AtomicU64,
}

#[derive(Default)]
struct Subscribers {
    queues: Vec<Weak<Queue>>,
    closed: bool,
}

#[derive(Default)]
struct Queue {
    state: Mutex<Unread>,
    changed: Condvar,
}

#[derive(Default)]
struct Unread {
    events: VecDeque<Event>,
    missed: u64,
    closed: bool,
    waker: Option<Waker>,
}

impl Queue {
    fn change(&self, change: impl FnOnce(&mut Unread)) {
        let mut unread = self.state.lock();
        change(&mut unread);
        let waker = unread.waker.take();
        drop(unread);
        self.changed.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Unread {
    fn next(&mut self) -> Poll<Option<Event>> {
        if self.missed > 0 {
            let kind = EventKind::Missed { count: std::mem::take(&mut self.missed) };
            return Poll::Ready(Some(Event { time: SystemTime::now(), kind, source: None }));
        }
        match self.events.pop_front() {
            None if !self.closed => Poll::Pending,
            event => Poll::Ready(event),
        }
    }
}

impl Bus {
    pub(crate) fn subscribe(&self) -> Subscription {
        let queue = Arc::<Queue>::default();
        if !self.process.is_current() {
            return Subscription { queue, process: self.process };
        }
        let mut subscribers = self.subscribers.lock();
        queue.state.lock().closed = subscribers.closed;
        subscribers.queues.retain(|queue| queue.strong_count() > 0);
        subscribers.queues.push(Arc::downgrade(&queue));
        Subscription { queue, process: self.process }
    }

    pub(crate) fn emit(&self, source: Option<&Source>, kind: EventKind) {
        trace(source, &kind);
        // The time is taken under the lock, so that every subscriber sees one order.
        let subscribers = self.subscribers.lock();
        let event = Event { time: SystemTime::now(), kind, source: source.cloned() };
        for queue in subscribers.queues.iter().filter_map(Weak::upgrade) {
            queue.change(|unread| {
                if unread.events.len() == CAPACITY {
                    unread.events.pop_front();
                    unread.missed += 1;
                    self.missed.fetch_add(1, Relaxed);
                }
                unread.events.push_back(event.clone());
            });
        }
    }

    /// Events dropped so far, over all subscribers.
    pub(crate) fn missed(&self) -> u64 {
        self.missed.load(Relaxed)
    }

    pub(crate) fn close(&self) {
        let mut subscribers = self.subscribers.lock();
        subscribers.closed = true;
        for queue in subscribers.queues.drain(..).filter_map(|queue| queue.upgrade()) {
            queue.change(|unread| unread.closed = true);
        }
    }
}

impl Drop for Bus {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.close();
        }
    }
}

fn trace(source: Option<&Source>, kind: &EventKind) {
    macro_rules! record {
        ($level:ident) => {
            record!($level, "hotbay::event")
        };
        ($level:ident, $target:literal) => {
            tracing::$level!(
                target: $target,
                event = kind.name(),
                plugin = source.map(|source| source.plugin.as_str()),
                generation = source.map(|source| source.generation),
                help = kind.error().map(|error| error.help()),
                "{kind}"
            )
        };
    }
    match kind {
        // A machine without some backend's hardware is nothing to warn about.
        EventKind::Error { error } if error.kind() == ErrorKind::Unavailable => record!(info),
        EventKind::Error { .. } | EventKind::SwapFailed { .. } | EventKind::RolledBack { .. } => {
            record!(error)
        }
        EventKind::Health { to, .. } if *to > Health::Healthy => record!(warn),
        EventKind::Rejected { .. } => record!(warn),
        EventKind::Warning { .. } => record!(warn, "hotbay::event::warning"),
        EventKind::Metrics { .. } => record!(debug),
        _ => record!(info),
    }
}

/// A host's events, in order. As an iterator it blocks, and ends when the host has.
///
/// It holds 1,024 unread events. Past that the oldest are dropped, and an
/// [`EventKind::Missed`] says how many.
pub struct Subscription {
    queue: Arc<Queue>,
    /// In a forked child, the subscription has ended.
    process: Process,
}

impl Subscription {
    /// The next event, or `None` if none comes within `timeout` or it [has ended](Self::has_ended).
    pub fn next_timeout(&mut self, timeout: Duration) -> Option<Event> {
        self.process.check().ok()?;
        let mut event = Poll::Pending;
        let pending = |unread: &mut Unread| {
            event = unread.next();
            event.is_pending()
        };
        self.queue.changed.wait_while_for(&mut self.queue.state.lock(), pending, timeout);
        if let Poll::Ready(event) = event { event } else { None }
    }

    /// Whether the host has ended, and every event has been read.
    pub fn has_ended(&self) -> bool {
        if !self.process.is_current() {
            return true;
        }
        let unread = self.queue.state.lock();
        unread.closed && unread.missed == 0 && unread.events.is_empty()
    }

    /// The next event, or `None` once the host has ended. It needs no particular runtime.
    pub async fn next_async(&mut self) -> Option<Event> {
        std::future::poll_fn(|context| {
            if !self.process.is_current() {
                return Poll::Ready(None);
            }
            let mut unread = self.queue.state.lock();
            unread.waker = Some(context.waker().clone());
            unread.next()
        })
        .await
    }
}

impl Iterator for Subscription {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        self.next_timeout(Duration::MAX)
    }
}

impl std::fmt::Debug for Subscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
