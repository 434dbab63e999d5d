//! Runs one group of checks in a child process, so that a crash or a hang is a finding.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::report::{Check, Line, Reporter, Stop};
use super::{Group, Subject};
use crate::child::{Echoed, Tail, end_with_the_parent, was_killed};

/// glibc then scribbles on new and freed memory, and caches none that would pass for a leak.
const STRICT_HEAP: &str = "glibc.malloc.perturb=85:glibc.malloc.tcache_count=0";

fn report_file(group: Group, subject: &Subject) -> PathBuf {
    subject.scratch.join(format!("{}.report", group.name()))
}

/// What a report says.
#[derive(Default)]
struct Reported {
    checks: Vec<Check>,
    /// The check that began last and did not end, and its device.
    running: Option<(String, Option<String>)>,
    finished: bool,
}

fn read_report(path: &Path) -> io::Result<Reported> {
    let mut report = Reported::default();
    for line in fs::read_to_string(path)?.lines().flat_map(serde_json::from_str) {
        match line {
            Line::Began(name, device) => report.running = Some((name, device)),
            Line::Ended(check) => {
                report.checks.push(check);
                report.running = None;
            }
            Line::Finished => report.finished = true,
        }
    }
    Ok(report)
}

/// Runs those of the group's checks that have `name`, or start with it, with no child and no deadline.
pub fn run_here(group: Group, name: &str, subject: &Subject) -> io::Result<Vec<Check>> {
    let path = report_file(group, subject);
    let only = Some(name.to_owned());
    group.run(subject, &Reporter { group: group.name(), only, file: File::create(&path)? });
    Ok(read_report(&path)?.checks)
}

/// The parent's side.
pub fn run(group: Group, subject: &Subject) -> io::Result<Vec<Check>> {
    let report = report_file(group, subject);
    let (progress, (output, printed)) = (File::create(&report)?, io::pipe()?);
    let output = Tail::of(Echoed(output))?;
    let request = serde_json::to_string(&(group, subject))? + "\n";
    let mut tunables = std::ffi::OsString::from(STRICT_HEAP);
    tunables.extend([":".into(), std::env::var_os("GLIBC_TUNABLES").unwrap_or_default()]);
    let mut child = Command::new(std::env::current_exe()?)
        .args(["check", "--child"])
        .args([&subject.scratch, &subject.file])
        .env("GLIBC_TUNABLES", tunables)
        .stdin(Stdio::piped())
        .stdout(printed.try_clone()?)
        .stderr(printed)
        .spawn()?;
    // A child that does not read leaves no report, which is found below.
    let _ = child.stdin.as_mut().map(|input| input.write_all(request.as_bytes()));

    let soak = if group == Group::Soak { subject.soak } else { Duration::ZERO };
    let (mut written, mut since) = (0, Instant::now());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break Some(status);
        }
        let now = progress.metadata()?.len();
        if now != written {
            (written, since) = (now, Instant::now());
        } else if since.elapsed() > subject.timeout + soak {
            // Not waited for: one that is stuck in a driver may never end.
            let _ = child.kill();
            break None;
        }
        std::thread::sleep(Duration::from_millis(2));
    };

    let Reported { mut checks, running, finished } = read_report(&report)?;
    // This also waits for the rest of its output to be passed on.
    let last_words = output.last_words();
    let fate = match status {
        Some(status) if status.success() && finished => return Ok(checks),
        Some(status) if finished => format!("the process failed as it exited ({status})"),
        Some(status) if was_killed(status) => format!("the process was killed ({status})"),
        Some(status) => format!("it ended the process ({status})"),
        None => format!("it did not finish within {:?}; see --timeout", subject.timeout),
    };
    let (name, device) = running.unwrap_or((group.name(), None));
    let rest = if finished { "" } else { "; the rest of this group did not run" };
    let failure = Stop::Failed(format!("{fate}{last_words}{rest}"));
    checks.push(Check::new(&name, device.as_deref(), Err(failure)));
    Ok(checks)
}

/// The child's side. It exits as a program does, so the plugin's destructors are tried too.
pub fn serve(file: &Path, scratch: &Path) -> ! {
    let mut line = String::new();
    io::stdin().read_line(&mut line).expect("the parent writes a request");
    let (group, subject): (Group, Subject) = serde_json::from_str(&line).expect("and it is JSON");
    let subject = Subject { file: file.to_owned(), scratch: scratch.to_owned(), ..subject };
    if let Err(error) = end_with_the_parent() {
        eprintln!("{}", crate::no_thread(error));
        std::process::exit(1);
    }
    let file = File::options().append(true).open(report_file(group, &subject));
    let file = file.expect("the parent made the report");
    let report = Reporter { group: group.name(), only: None, file };
    group.run(&subject, &report);
    report.write(&Line::Finished);
    std::process::exit(0)
}
