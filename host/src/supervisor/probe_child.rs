//! The child's side of a probe.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::backend::{Image, Instance, ProbeCommand, ProbeRequest, Trial};
use crate::child;
use crate::compute::check_known_answers;
use crate::error::{Code, Result};
use crate::task::Cancel;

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
                request.report(&match try_out(&request) {
                    Ok(()) => Trial::Passed,
                    Err(error) if *error.code() == Code::WRONG_ANSWER => {
                        Trial::WrongAnswer(error.to_string())
                    }
                    Err(error) if *error.code() == Code::PROBE_CRASHED => {
                        Trial::Crashed(error.to_string())
                    }
                    Err(_) => Trial::Declined,
                })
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
    reached(Trial::Loading);
    let instance =
        Arc::new(Instance::create(Image::open(&request.id, &request.file, &request.siblings)?)?);
    reached(Trial::Starting);
    instance.initialize(&request.config, &Cancel::default())?;
    instance.start(&Cancel::default())?;
    let devices = instance.devices()?;
    reached(Trial::Computing);
    let checked =
        devices.into_iter().map(|device| check_known_answers(&request.id, &instance, device));
    // A device that cannot be used must not hide another's wrong answer.
    let worst =
        checked.filter_map(Result::err).max_by_key(|error| *error.code() == Code::WRONG_ANSWER);
    worst.map_or(Ok(()), Err)?;
    reached(Trial::Unloading);
    Ok(())
}
