//! Keeps the host's and the plugins' log records until a Python thread takes them.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::bell::Bell;
use crate::per_process::PerProcess;

/// Past this many, the oldest record is dropped, so that a stuck handler never holds up the host.
const CAPACITY: usize = 4096;

/// The time in seconds, the level as `logging` numbers it, the target, and the fields with the message.
type Record = (f64, u8, &'static str, Vec<(&'static str, String)>);

#[derive(Default)]
pub struct Queue {
    records: VecDeque<Record>,
    dropped: u64,
    bell: Option<Bell>,
}

pub static QUEUE: PerProcess<Mutex<Queue>> = PerProcess::new();

struct Fields(Vec<(&'static str, String)>);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.push((field.name(), value.to_owned()));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.push((field.name(), format!("{value:?}")));
    }
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut fields = Fields(Vec::new());
        event.record(&mut fields);
        let mut queue = QUEUE.get().lock();
        if queue.records.len() == CAPACITY {
            queue.records.pop_front();
            queue.dropped += 1;
        }
        queue.records.push_back((time.as_secs_f64(), level, event.metadata().target(), fields.0));
        drop(queue);
        ring();
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &tracing::span::Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

pub fn ring() {
    if let Some(bell) = &QUEUE.get().lock().bell {
        bell.ring(0);
    }
}

/// Starts to keep records. The bell rings for each, and when a host has ended.
#[pyfunction]
pub fn log_bell() -> std::io::Result<Bell> {
    // This module has its own copy of `tracing`, so the program's other libraries are not affected.
    let _ = tracing::subscriber::set_global_default(Collector);
    let mut queue = QUEUE.get().lock();
    let bell = queue.bell.take().map_or_else(Bell::new, Ok)?;
    Ok(queue.bell.insert(bell).clone())
}

/// Returns the records so far, and the number of earlier ones that were dropped.
#[pyfunction]
pub fn take_logs() -> (Vec<Record>, u64) {
    let mut queue = QUEUE.get().lock();
    (queue.records.drain(..).collect(), std::mem::take(&mut queue.dropped))
}
