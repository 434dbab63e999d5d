//! Forwards a plugin file's `tracing` records and panic messages to the host.
//!
//! The file has its own copy of `tracing` and of the standard library, so what is installed here
//! touches neither the program's subscriber nor its panic hook.

use std::fmt::{self, Write};

use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::SERVICES;
use crate::abi;

pub(super) fn install() {
    // A plugin that set its own subscriber earlier keeps it.
    let _ = tracing::subscriber::set_global_default(Forwarder);
    // The default hook may map debug information, which unloading would leak.
    std::panic::set_hook(Box::new(|panic| log(abi::LOG_ERROR, &panic.to_string())));
}

fn log(level: abi::LogLevel, message: &str) {
    if let Some((context, service)) = service() {
        // SAFETY: the service is valid while this file is mapped, and borrows the text.
        unsafe { (service.log)(context, level, abi::Bytes::new(message.as_bytes())) };
    }
}

fn service() -> Option<(*mut (), abi::LogService)> {
    let services = SERVICES.get()?;
    Some((services.context, services.log?))
}

fn level(metadata: &Metadata<'_>) -> abi::LogLevel {
    match *metadata.level() {
        Level::ERROR => abi::LOG_ERROR,
        Level::WARN => abi::LOG_WARN,
        Level::INFO => abi::LOG_INFO,
        Level::DEBUG => abi::LOG_DEBUG,
        Level::TRACE => abi::LOG_TRACE,
    }
}

/// Forwards events. Spans stay behind.
struct Forwarder;

impl Subscriber for Forwarder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        // The program may change its filter at any time.
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && service().is_some_and(|(context, service)| {
                // SAFETY: the service is valid while this file is mapped.
                unsafe { (service.enabled)(context, level(metadata)) != 0 }
            })
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line(String::new());
        event.record(&mut line);
        log(level(event.metadata()), line.0.trim_start());
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // Writing to a `String` fails only if the value's own `Debug` does.
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}
