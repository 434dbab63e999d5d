//! Random cases on several streams at once, for as long as the user asks.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use hotbay_cases::random_case;

use super::ops;
use super::report::{Checked, Reporter, skip};
use super::rig::{Rig, each_device};
use super::session::Plugin;
use super::threads::{THREADS, on_own_streams};

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| bench.check("random", soak))
}

/// Each run draws other cases. A failure describes its case in full.
fn soak(rig: &Rig) -> Checked {
    let subject = rig.session.plugin.subject;
    let each_pair = |op: &'static ops::Op| op.exact_pairs(rig).into_iter().map(move |it| (op, it));
    let offered: Vec<_> = ops::ALL.iter().flat_map(each_pair).collect();
    if offered.is_empty() {
        return skip("it supports no operation");
    }
    let first_seed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos() as usize;
    let (start, has_failed) = (Instant::now(), AtomicBool::new(false));
    on_own_streams(rig, |own, index| {
        let goes_on = |_: &usize| start.elapsed() < subject.soak && !has_failed.load(Relaxed);
        let soaked =
            (first_seed + index..).step_by(THREADS).take_while(goes_on).try_for_each(|seed| {
                let (op, types) = offered[seed / THREADS % offered.len()];
                let case =
                    random_case(&op.name, types, seed as u64).expect("the op is a built-in one");
                let case = if subject.is_small { case.shrunk_to(ops::SMALL) } else { case };
                ops::try_case(own, &case).and_then(|()| own.exercise(seed as u64))
            });
        soaked.inspect_err(|_| has_failed.store(true, Relaxed))
    })
}
