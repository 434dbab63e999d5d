//! `hotbay quarantine`.

use std::path::{Path, PathBuf};

use hotbay::{Builder, Code, Error, Quarantine, Record, Result};

use crate::Outcome;
use crate::output::{Output, or_dash, row};

/// `list` and `hotbay list` show this many digits of a hash, and `remove` takes as few.
const SHORT_HASH: usize = 12;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each quarantined build, and why
    List,
    /// Quarantine a build, with any config. A host that runs it goes back to an earlier one
    Add {
        /// The plugin, or its SHA-256
        #[arg(value_name = "FILE|HASH")]
        build: PathBuf,
        /// Why, for whoever reads the list
        #[arg(long, default_value = "an operator added it")]
        reason: String,
    },
    /// Let a build run again
    Remove {
        /// The plugin, or at least 12 digits of its SHA-256
        #[arg(value_name = "FILE|HASH")]
        build: PathBuf,
    },
}

/// Each command prints the records that it is about.
pub fn run(builder: &Builder, command: &Command, out: &Output) -> Outcome {
    let quarantine = builder.quarantine()?;
    let (records, verb) = match command {
        Command::List => {
            let listing = quarantine.list()?;
            for warning in listing.warnings {
                tracing::warn!("{warning:#}");
            }
            (listing.records, None)
        }
        Command::Add { build, reason } => {
            let record = Record::named(build, reason)?;
            quarantine.add(&record)?;
            (vec![record], Some("quarantined"))
        }
        Command::Remove { build } => (remove(&quarantine, build)?, Some("released")),
    };
    match verb {
        _ if out.json => out.document(&records),
        Some(verb) => out.line(format!("{verb} {}", records[0].sha256)),
        None if records.is_empty() => out.line(format!("{} is empty", quarantine.dir().display())),
        None => print(&records, out),
    }
    Ok(true)
}

/// Removes one build's records, whatever their configs.
fn remove(quarantine: &Quarantine, build: &Path) -> Result<Vec<Record>> {
    let is_digits =
        |text: &&str| text.len() >= SHORT_HASH && text.bytes().all(|it| it.is_ascii_hexdigit());
    let start = match build.to_str().filter(is_digits) {
        Some(digits) => digits.to_ascii_lowercase(),
        None => Record::named(build, "")?.sha256,
    };
    let mut records = quarantine.list()?.records;
    records.retain(|record| record.sha256.starts_with(&start));
    let refuse = |problem, help| {
        Err(Error::new(Code::INVALID_ARGUMENT, format!("{} {problem}", build.display()), help))
    };
    match records.first() {
        None => refuse("is not in the quarantine", "`hotbay quarantine list` shows what is"),
        Some(first) if records.iter().any(|other| other.sha256 != first.sha256) => {
            refuse("starts the hashes of several builds", "give the whole hash")
        }
        Some(_) => records.iter().try_for_each(|it| quarantine.remove(it)).map(|()| records),
    }
}

fn print(records: &[Record], out: &Output) {
    let of = |record: &Record| {
        let Record { id, version, sha256, time, reason, .. } = record;
        let [id, version, time] =
            [or_dash(id.as_ref()), or_dash(version.as_ref()), or_dash(time.as_ref())];
        row([&id, &version, &&sha256[..SHORT_HASH], &time, reason])
    };
    let heading = row([&"ID", &"VERSION", &"SHA256", &"SINCE", &"REASON"]);
    out.table("", [heading].into_iter().chain(records.iter().map(of)));
}
