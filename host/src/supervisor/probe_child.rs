//! The child's side of a probe.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::backend::{Image, Instance, ProbeCommand, ProbeRequest, Trial};
use crate::child;
use crate::compute::{check_known_answers, rehearse_swap};
use crate::error::{Code, Result};
use crate::time_limit::Cancel;

static IS_HOOKED: AtomicBool = AtomicBool::new(false);

/// Lets hosts in this program try each new plugin in a child process before loading it, so that
/// a build that crashes, hangs or computes wrongly never gets in. Call it first in `main`.
///
/// The child is this same program. There, this function runs the trial and never returns.
pub fn probe_hook() {
    match ProbeRequest::receive() {
        None => IS_HOOKED.store(true, Relaxed),
        Some(request) => {
            child::end_with_the_parent();
            let reported = request.and_then(|request| {
                request.report(&try_out(&request).map_or_else(Trial::failed, |()| Trial::Passed))
            });
            child::exit_at_once(reported.inspect_err(|error| eprintln!("{error}")).is_err().into())
        }
    }
}

/// This program, if it calls [`probe_hook`].
pub(crate) fn own_probe_command() -> Option<ProbeCommand> {
    IS_HOOKED.load(Relaxed).then(ProbeCommand::default)
}

fn try_out(request: &ProbeRequest) -> Result<()> {
    // A report that is lost makes the host name an earlier step, and no more.
    let reached = |trial| drop(request.report(&trial));
    let start = |reached: &dyn Fn(Trial)| {
        reached(Trial::Loading);
        let image = Image::open(&request.id, &request.file, &request.siblings)?;
        let instance = Arc::new(Instance::create(image)?);
        reached(Trial::Starting);
        instance.initialize(&request.config, &Cancel::default())?;
        instance.start(&Cancel::default()).map(|()| instance)
    };
    let instance = start(&reached)?;
    let devices = instance.devices()?;
    reached(Trial::Computing);
    let checked =
        devices.into_iter().map(|device| check_known_answers(&request.id, &instance, device));
    // A device that cannot be used must not hide another's wrong answer.
    let worst =
        checked.filter_map(Result::err).max_by_key(|error| *error.code() == Code::WRONG_ANSWER);
    worst.map_or(Ok(()), Err)?;
    let hands_over = request.overlaps && instance.has_handover();
    reached(Trial::Unloading);
    drop(instance);

    if hands_over {
        reached(Trial::Swapping);
        // They share one mapping, which neither may close under the other.
        let old = ManuallyDrop::new(start(&drop)?);
        let next = ManuallyDrop::new(start(&drop)?);
        if let Some(device) = old.devices()?.into_iter().next() {
            rehearse_swap(&request.id, (&old, device), &next)?;
        }
    }
    Ok(())
}
