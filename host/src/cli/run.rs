//! `hotbay run`.

mod exercise;
mod listen;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hotbay::{Builder, Code, Error, Event, EventKind, Host, Result, Subscription};
use serde_json::json;

use crate::Outcome;
use crate::output::{INTERRUPTED, Output};
use exercise::{Exercise, Summary};

#[derive(clap::Args)]
pub struct Args {
    /// Start everything, check known answers on each device, and stop
    #[arg(long, conflicts_with = "listen")]
    once: bool,
    /// Compute on two threads all the while, and check every answer
    #[arg(long)]
    exercise: bool,
    /// How much memory the exercise keeps on the device, such as 2GiB
    #[arg(long, value_name = "SIZE", requires = "exercise", default_value = "16MiB", value_parser = parse_size)]
    resident: u64,
    /// Serve /metrics, /healthz, /readyz and /status here, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
}

fn parse_size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_lowercase();
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|prefix| ["", "b", "ib"].iter().any(|end| unit == format!("{prefix}{end}")));
    let base: f64 = if unit.len() == 2 { 1000.0 } else { 1024.0 };
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => Ok((number * base.powi(power as i32)) as u64),
        _ => Err("write a size such as 512MiB or 2GiB".to_owned()),
    }
}

pub fn run(builder: Builder, args: &Args, out: &Output) -> Outcome {
    let handled = ctrlc::set_handler(|| {
        // A second signal does not wait for the backends to stop.
        if INTERRUPTED.swap(true, Relaxed) {
            std::process::exit(130);
        }
    });
    handled.unwrap_or_else(|error| {
        tracing::warn!("signals will not stop the backends first: {error}")
    });
    let listener = args.listen.as_deref().map(listen::bind).transpose()?;
    let mut events = builder.subscribe();
    let host = Arc::new(builder.watch(!args.once).start()?);
    if let Some((listener, address)) = listener {
        listen::start(listener, &host)?;
        out.event(
            "listening",
            json!({ "address": address.to_string() }),
            &format!("http://{address}"),
        );
    }

    let outcome = follow(&host, &mut events, args, out);
    let swaps = host.status().plugins.iter().map(|plugin| plugin.swaps).sum();
    drop(host);
    events.for_each(|event| print(&event, out));
    let summary = outcome?.unwrap_or_default();
    Ok(!args.exercise || summary.report(swaps, out))
}

/// Prints events until it is time to stop.
fn follow(
    host: &Host,
    events: &mut Subscription,
    args: &Args,
    out: &Output,
) -> Result<Option<Summary>> {
    let mut exercise = None;
    while !INTERRUPTED.load(Relaxed) && !out.is_closed() {
        let Some(event) = events.next_timeout(Duration::from_millis(20)) else { continue };
        print(&event, out);
        if !matches!(event.kind, EventKind::Ready { .. }) {
            continue;
        }
        host.accelerators().initialize()?;
        if args.once {
            check_devices(host, out)?;
        }
        if args.exercise {
            exercise = Some(Exercise::start(&host.accelerators().default()?, args.resident, out)?);
        }
        if args.once {
            break;
        }
    }
    Ok(exercise.map(Exercise::finish))
}

/// Fails unless a device that the policy allows gives the known answers.
fn check_devices(host: &Host, out: &Output) -> Result<()> {
    host.accelerators().best()?;
    let mut works = false;
    for verdict in host.accelerators().explain(&hotbay::Criteria::new()) {
        let (accelerator, id) = (&verdict.accelerator, verdict.accelerator.id());
        match accelerator.check_known_answers() {
            Ok(answers) => {
                works |= verdict.qualified;
                let text = format!("{id} ({}) gave {answers} right answers", accelerator.name());
                out.event("checked", json!({ "device": id, "answers": answers }), &text);
            }
            Err(error) => out.event(
                "error",
                json!({ "device": id, "error": error }),
                &format!("{id}: {error}"),
            ),
        }
    }
    works.then_some(()).ok_or_else(|| {
        Error::new(Code::NO_DEVICE, "no device gave the known answers", "see the errors above")
    })
}

fn print(event: &Event, out: &Output) {
    if out.json {
        return out.json_line(event);
    }
    let source = event.source.as_ref().map(|source| format!("{source}  ")).unwrap_or_default();
    out.event_line(event.time, event.kind.name(), &format!("{source}{}", event.kind));
    if let Some(error) = event.kind.error() {
        out.line(format!("{:28}help: {}", "", error.help()));
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        let sizes =
            ["4096", "1.5KiB", "2 GiB", "3m", "5MB", "7b"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [4096, 1536, 2 << 30, 3 << 20, 5_000_000, 7]);
        assert!(["", "GiB", "-1", "2 parsecs", "nan"].iter().all(|text| parse_size(text).is_err()));
    }
}
