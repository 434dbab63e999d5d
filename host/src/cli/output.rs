//! All that the command prints: JSON for programs, and tables and short lines for people.

#[cfg_attr(unix, path = "output/unix.rs")]
#[cfg_attr(windows, path = "output/windows.rs")]
mod system;

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use hotbay::{Code, Error, Result};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

/// Raised when a signal asks the command to end.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Output {
    pub json: bool,
    /// Absent if standard output was closed from the start.
    sink: Mutex<Option<File>>,
    /// The first failure to write. Nothing more is written after it.
    broken: OnceLock<io::Error>,
    /// A whole JSON document has been written, so nothing may follow it.
    is_complete: AtomicBool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            sink: Mutex::new(crate::child::claim_stdout()),
            broken: OnceLock::new(),
            is_complete: AtomicBool::new(false),
        }
    }

    /// Whether nobody is reading any more.
    pub fn is_closed(&self) -> bool {
        self.broken.get().is_some()
    }

    /// A reader that left early, as `head` does, is no failure. A full disk is.
    pub fn finish(&self) -> Result<()> {
        match self.broken.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            Some(error) => Err(Error::new(
                Code::UNAVAILABLE,
                format!("the output was not written: {error}"),
                "check where it goes",
            )),
            None => Ok(()),
        }
    }

    pub fn raw(&self, bytes: &[u8]) {
        let Some(sink) = &mut *self.sink.lock() else { return };
        // A pipe that is ready takes a piece of this size without blocking.
        let mut pieces = bytes.chunks(4096).take_while(|_| !self.is_closed());
        let written = pieces.try_for_each(|piece| {
            system::wait_for_reader(sink).and_then(|()| sink.write_all(piece))
        });
        if let Err(error) = written {
            let _ = self.broken.set(error);
        }
    }

    /// One line for people. Control characters, which a plugin may have supplied, are spelt out.
    pub fn line(&self, text: impl AsRef<str>) {
        self.raw((printable(text.as_ref()) + "\n").as_bytes());
    }

    /// Text that may have several lines, each of them indented.
    pub fn lines(&self, indent: &str, text: &str) {
        text.lines().for_each(|line| self.line(format!("{indent}{line}")));
    }

    pub fn document(&self, value: &impl Serialize) {
        self.json_text(serde_json::to_string_pretty(value));
        self.is_complete.store(true, Relaxed);
    }

    pub fn json_line(&self, value: &impl Serialize) {
        self.json_text(serde_json::to_string(value));
    }

    fn json_text(&self, text: serde_json::Result<String>) {
        let text = text.expect("these types have only string keys");
        // JSON may hold these raw, and a terminal would obey them.
        let escape = |c: char| {
            if ('\u{7f}'..='\u{9f}').contains(&c) {
                format!("\\u{:04x}", c as u32)
            } else {
                c.into()
            }
        };
        self.raw((text.chars().map(escape).collect::<String>() + "\n").as_bytes());
    }

    /// An event of the command's own, in the form of the host's.
    pub fn event(&self, name: &str, mut keys: Value, for_people: &str) {
        let time = SystemTime::now();
        if !self.json {
            return self.event_line(time, name, for_people);
        }
        keys["time"] = humantime::format_rfc3339_micros(time.max(UNIX_EPOCH)).to_string().into();
        keys["event"] = name.into();
        self.json_line(&keys);
    }

    pub fn event_line(&self, time: SystemTime, name: &str, text: &str) {
        let time = humantime::format_rfc3339_millis(time.max(UNIX_EPOCH)).to_string();
        let text: Vec<_> = text.lines().map(str::trim).collect();
        self.line(format!("{}  {name:<12} {}", &time[11..], text.join("; ")));
    }

    /// Columns as wide as their cells. The last is not padded.
    pub fn table(&self, indent: &str, rows: impl IntoIterator<Item = Vec<String>>) {
        let rows: Vec<Vec<_>> =
            rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
        let width = |column: usize| {
            rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
        };
        let widths: Vec<_> = (0..).map_while(width).collect();
        for row in &rows {
            let cells: Vec<_> =
                row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
            self.line(format!("{indent}{}", cells.join("  ").trim_end()));
        }
    }

    pub fn failure(&self, error: &Error) {
        if self.json && !self.is_complete.load(Relaxed) {
            self.event("error", json!({ "error": error }), "");
        }
        let text: Vec<_> = format!("error: {error:#}").lines().map(printable).collect();
        let _ = writeln!(io::stderr(), "{}", text.join("\n"));
    }
}

fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

pub fn row<const N: usize>(cells: [&dyn std::fmt::Display; N]) -> Vec<String> {
    cells.iter().map(ToString::to_string).collect()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn size(bytes: u64) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{:.*} {unit}", usize::from(power > 0), bytes as f64 / 1024_f64.powi(power as i32))
}

/// A line on a terminal's standard error that shows long work going on, and then goes away.
pub struct Progress(bool);

impl Progress {
    pub fn new() -> Self {
        Self(io::stderr().is_terminal())
    }

    pub fn show(&self, text: &str) {
        if self.0 {
            let _ = write!(io::stderr(), "\r\x1b[K{text}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.show("");
    }
}
