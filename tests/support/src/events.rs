//! Waiting for events, as JSON, from a host in this process or from the command.

use std::time::Duration;

use hotbay::{Builder, Host};
use serde_json::{Value, json};

use crate::PATIENCE;

/// A stream of events, and all that it has given so far.
pub struct Events {
    next: Box<dyn FnMut(Duration) -> Option<Value> + Send>,
    seen: Vec<Value>,
}

impl Events {
    pub(crate) fn new(next: impl FnMut(Duration) -> Option<Value> + Send + 'static) -> Self {
        Self { next: Box::new(next), seen: Vec::new() }
    }

    /// Every event of the host that `builder` will start.
    pub fn of(builder: &Builder) -> Self {
        let mut subscription = builder.subscribe();
        Self::new(move |timeout| subscription.next_timeout(timeout).map(|event| json!(event)))
    }

    /// Starts a host and waits for its first scan to settle.
    pub fn start(builder: Builder) -> (Host, Self) {
        let mut events = Self::of(&builder);
        let host = builder.start().unwrap();
        events.expect("ready");
        (host, events)
    }

    /// Waits for the next event with this name.
    #[track_caller]
    pub fn expect(&mut self, name: &str) -> Value {
        self.expect_where(name, |_| true)
    }

    /// Waits for the next event with this name that `is_it`.
    #[track_caller]
    pub fn expect_where(&mut self, name: &str, is_it: impl Fn(&Value) -> bool) -> Value {
        let start = std::time::Instant::now();
        while let Some(event) = (self.next)(PATIENCE.saturating_sub(start.elapsed())) {
            self.seen.push(event.clone());
            if event["event"] == name && is_it(&event) {
                return event;
            }
        }
        let seen: Vec<_> = self.seen.iter().rev().take(60).rev().map(Value::to_string).collect();
        panic!("no such {name} event came; these did:\n{}", seen.join("\n"));
    }

    /// Waits for a generation to enter a state.
    #[track_caller]
    pub fn expect_state(&mut self, to: &str) -> Value {
        self.expect_where("state", |event| event["to"] == to)
    }

    /// Every event with this name that has been emitted so far, waited for or not.
    pub fn all(&mut self, name: &str) -> Vec<Value> {
        self.seen.extend(std::iter::from_fn(|| (self.next)(Duration::ZERO)));
        self.seen.iter().filter(|event| event["event"] == name).cloned().collect()
    }

    /// Waits for the host to end, and returns every event.
    pub fn until_the_end(&mut self) -> Vec<Value> {
        self.seen.extend(std::iter::from_fn(|| (self.next)(PATIENCE)));
        self.seen.clone()
    }
}
