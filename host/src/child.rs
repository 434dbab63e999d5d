//! The life of a child process that tries a plugin. The command compiles this file too.

#[cfg_attr(unix, path = "child/unix.rs")]
#[cfg_attr(windows, path = "child/windows.rs")]
mod system;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

pub(crate) use system::exit_at_once;

/// How much of the end of a child's output is quoted.
const QUOTED_BYTES: u64 = 400;

/// Ends this process when its standard input ends, which it does even if the parent is killed.
pub(crate) fn end_with_the_parent() {
    system::crash_quietly();
    let (started, is_started) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        let input = std::io::stdin().lock();
        drop(started);
        system::wait_for_end(input);
        exit_at_once(1)
    });
    // Starting a thread can need the loader's lock, which a constructor that hangs will hold.
    let _ = is_started.recv();
}

/// The end of what a child printed to `output`, as a clause for a message.
pub(crate) fn last_words(output: &Path) -> io::Result<String> {
    let (mut file, mut tail) = (File::open(output)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(QUOTED_BYTES)))?;
    file.take(QUOTED_BYTES).read_to_end(&mut tail)?;
    Ok(match String::from_utf8_lossy(&tail).trim() {
        "" => String::new(),
        words => format!("; it printed {words:?}"),
    })
}
