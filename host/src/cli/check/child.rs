//! Runs one group of checks in a child process, so that a crash or a hang is a finding.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::report::{Check, Line, Reporter, Stop};
use super::{Group, Subject};
use crate::child::{Tail, end_with_the_parent, was_killed};

/// glibc then scribbles on new and freed memory, and caches none that would pass for a leak.
const STRICT_HEAP: &str = "glibc.malloc.perturb=85:glibc.malloc.tcache_count=0";

type Request = (Group, Subject, PathBuf);

/// The parent's side.
pub fn run(group: Group, subject: &Subject) -> io::Result<Vec<Check>> {
    let report = subject.scratch.join(format!("{}.report", group.name()));
    let (progress, (output, printed)) = (File::create(&report)?, io::pipe()?);
    let output = Tail::of(output)?;
    let request = serde_json::to_string(&(group, subject, &report))? + "\n";
    let mut tunables = std::ffi::OsString::from(STRICT_HEAP);
    tunables.extend([":".into(), std::env::var_os("GLIBC_TUNABLES").unwrap_or_default()]);
    let mut child = Command::new(std::env::current_exe()?)
        .args(["check", "--child"])
        .arg(&subject.file)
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

    let (mut checks, mut running, mut finished) = (Vec::new(), None, false);
    for line in fs::read_to_string(&report)?.lines().flat_map(serde_json::from_str) {
        match line {
            Line::Began(name, device) => running = Some((name, device)),
            Line::Ended(check) => {
                checks.push(check);
                running = None;
            }
            Line::Finished => finished = true,
        }
    }
    let fate = match status {
        Some(status) if status.success() && finished => return Ok(checks),
        Some(status) if finished => format!("the process failed as it exited ({status})"),
        Some(status) if was_killed(status) => format!("the process was killed ({status})"),
        Some(status) => format!("it ended the process ({status})"),
        None => format!("it did not finish within {:?}; see --timeout", subject.timeout),
    };
    let (name, device) = running.unwrap_or((group.name(), None));
    let rest = if finished { "" } else { "; the rest of this group did not run" };
    let failure = Stop::Failed(format!("{fate}{}{rest}", output.last_words()));
    checks.push(Check::new(&name, device.as_deref(), Err(failure)));
    Ok(checks)
}

/// The child's side. It exits as a program does, so the plugin's destructors are tried too.
pub fn serve() -> ! {
    let mut line = String::new();
    io::stdin().read_line(&mut line).expect("the parent writes a request");
    let (group, subject, report): Request = serde_json::from_str(&line).expect("and it is JSON");
    end_with_the_parent();
    let file = File::options().append(true).open(report).expect("the parent made the report");
    let report = Reporter { group: group.name(), file };
    group.run(&subject, &report);
    report.write(&Line::Finished);
    std::process::exit(0)
}
