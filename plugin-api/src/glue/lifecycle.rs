//! `hotbay.lifecycle/1`, from [`Backend`].

use std::sync::OnceLock;

use super::boundary::{guard, null, ordinal, slot, store, with_backend, write_json};
use crate::abi::{self, Bytes, ErrorSink, Instance, JsonSink, Status};
use crate::{Backend, Cancel, Error, Result, driver, image};

/// `OWN_IMAGE` says that the backend is in a plugin file, not compiled into the program.
pub(super) const fn table<B: Backend, const OWN_IMAGE: bool>() -> abi::LifecycleTable {
    abi::LifecycleTable {
        create: create::<B, OWN_IMAGE>,
        validate: validate::<B>,
        initialize: initialize::<B>,
        start: start::<B>,
        stop: stop::<B>,
        reconfigure: reconfigure::<B>,
        health: health::<B>,
        metrics: metrics::<B>,
        destroy: destroy::<B>,
        can_unload: can_unload::<B>,
    }
}

fn parse<B: Backend>(json: &[u8]) -> Result<B::Config> {
    serde_json::from_slice(json).map_err(|error| {
        Error::invalid(format!("the backend cannot read its config: {error}"))
            .with_code("bad-config")
            .with_help("correct that setting; the backend's schema should have caught it")
    })
}

unsafe extern "C" fn create<B: Backend, const OWN_IMAGE: bool>(
    host: abi::Host,
    out: *mut Instance,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract `host` outlives the image, and `out` can be written.
    unsafe {
        guard(error, || {
            if OWN_IMAGE {
                image::attach(host);
                driver::attach(host);
            }
            store(out, || Ok(Box::into_raw(Box::new(OnceLock::<B>::new())).cast()))
        })
    }
}

unsafe extern "C" fn validate<B: Backend>(
    _: Instance,
    config: Bytes,
    findings: JsonSink,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract the config and the sinks are live for the call.
    unsafe { guard(error, || write_json(findings, &B::validate(&parse::<B>(config.as_slice())?))) }
}

unsafe extern "C" fn initialize<B: Backend>(
    instance: Instance,
    config: Bytes,
    cancel: abi::Cancel,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract the instance and the borrowed arguments are live.
    unsafe {
        guard(error, || {
            let slot = slot::<B>(instance)?;
            let backend = B::initialize(parse::<B>(config.as_slice())?, &Cancel(cancel))?;
            slot.set(backend).map_err(|_| Error::invalid("the backend is already initialized"))
        })
    }
}

unsafe extern "C" fn start<B: Backend>(
    instance: Instance,
    cancel: abi::Cancel,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract the instance and the borrowed arguments are live.
    unsafe { with_backend(instance, error, |backend: &B| backend.start(&Cancel(cancel))) }
}

unsafe extern "C" fn stop<B: Backend>(
    instance: Instance,
    cancel: abi::Cancel,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract the instance and the borrowed arguments are live.
    unsafe { with_backend(instance, error, |backend: &B| backend.stop(&Cancel(cancel))) }
}

unsafe extern "C" fn reconfigure<B: Backend>(
    instance: Instance,
    config: Bytes,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract the instance and the borrowed arguments are live.
    unsafe {
        with_backend(instance, error, |backend: &B| {
            backend.reconfigure(parse::<B>(config.as_slice())?)
        })
    }
}

unsafe extern "C" fn health<B: Backend>(
    instance: Instance,
    device: abi::Device,
    report: JsonSink,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract the instance and the sinks are live.
    unsafe {
        with_backend(instance, error, |backend: &B| {
            write_json(report, &backend.health(ordinal(device)?)?)
        })
    }
}

unsafe extern "C" fn metrics<B: Backend>(
    instance: Instance,
    metrics: JsonSink,
    error: ErrorSink,
) -> Status {
    // SAFETY: by the ABI's contract the instance and the sinks are live.
    unsafe { with_backend(instance, error, |backend: &B| write_json(metrics, &backend.metrics())) }
}

unsafe extern "C" fn destroy<B: Backend>(instance: Instance, error: ErrorSink) -> Status {
    // SAFETY: the instance is the box that `create` made, and by the ABI's contract this is its
    // last use.
    unsafe {
        guard(error, || {
            if instance.is_null() {
                return Err(null());
            }
            drop(Box::from_raw(instance.cast::<OnceLock<B>>()));
            Ok(())
        })
    }
}

unsafe extern "C" fn can_unload<B: Backend>(error: ErrorSink) -> Status {
    let refuse = || Err(Error::unsupported("the backend asks to stay mapped"));
    // SAFETY: by the ABI's contract the sink is live.
    unsafe { guard(error, || if B::CAN_UNLOAD { image::can_unload() } else { refuse() }) }
}
