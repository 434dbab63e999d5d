//! The plugin's named ops, in a real host.

use hotbay::{Context, Host, OpCheck};

use super::Subject;
use super::hosted::{SWAPS, start};
use super::leaks::steady;
use super::report::{Checked, Reporter, Stop, skip};

const CHECKS: [(&str, OpCheck); 5] = [
    ("examples", OpCheck::Examples),
    ("shapes", OpCheck::Shapes),
    ("strides", OpCheck::Strides),
    ("empty-axes", OpCheck::EmptyAxes),
    ("threads", OpCheck::Threads),
];

fn names(subject: &Subject) -> impl Iterator<Item = &str> {
    subject.manifest.named_ops.iter().filter_map(|definition| definition["name"].as_str())
}

pub fn run(subject: &Subject, report: &Reporter) {
    report.around(|| {
        if names(subject).next().is_none() {
            return skip("it has no named ops");
        }
        let (_host, _, devices) = start(subject, Host::builder().without_probe())?;
        for device in devices {
            let (context, id) = (device.create_context()?, device.id());
            for op in names(subject) {
                let check =
                    |check| Checked::Ok(context.check_op(&subject.manifest.id, op, check)?);
                for (name, which) in CHECKS {
                    report.check(&format!("{name}/{op}"), Some(&id), || {
                        match (check(which)?, which) {
                            (0, OpCheck::Examples) => {
                                Err(Stop::Failed("it declines all of its own examples".to_owned()))
                            }
                            (0, _) => {
                                skip("it declines these cases, or its definition allows none")
                            }
                            _ => Ok(()),
                        }
                    });
                }
                // Each round makes a plan, calls it and releases it.
                report.check(&format!("leaks/{op}"), Some(&id), || {
                    steady(None, 32, || check(OpCheck::Examples).map(drop))
                });
            }
        }
        Ok(())
    });
}

/// Runs every op's examples.
pub fn exercise(subject: &Subject, context: &Context) -> Checked {
    for op in names(subject) {
        context.check_op(&subject.manifest.id, op, OpCheck::Examples)?;
    }
    Ok(())
}

/// Swaps the plugin for itself while another thread runs its examples.
pub fn swap_under_traffic(subject: &Subject, host: &Host, context: &Context) -> Checked {
    std::thread::scope(|scope| {
        let swaps = scope
            .spawn(|| (0..SWAPS).try_for_each(|_| host.reload(&subject.manifest.id).map(drop)));
        while !swaps.is_finished() {
            exercise(subject, context)?;
        }
        Ok(swaps.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    })
}
