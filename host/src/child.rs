//! The life of a child process that tries a plugin. The command compiles this file too.

#[cfg_attr(unix, path = "child/unix.rs")]
#[cfg_attr(windows, path = "child/windows.rs")]
mod system;

use std::io::{self, Read, Write};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) use system::{claim_stdout, exit_at_once, was_killed};

/// How much of the end of a child's output is kept, and how much of that is quoted.
const KEPT_BYTES: usize = 16 << 10;
const QUOTED_BYTES: usize = 400;
/// How long the output of a child that has ended may take to arrive. Its own children may keep the
/// pipe open for ever.
pub(crate) const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// Ends this process when its standard input ends, which it does even if the parent is killed.
pub(crate) fn end_with_the_parent() -> io::Result<()> {
    system::crash_quietly();
    let (started, is_started) = mpsc::channel::<()>();
    std::thread::Builder::new().spawn(move || {
        let input = std::io::stdin().lock();
        drop(started);
        system::wait_for_end(input);
        exit_at_once(1)
    })?;
    // Starting a thread can need the loader's lock, which a constructor that hangs will hold.
    let _ = is_started.recv();
    Ok(())
}

#[cfg_attr(windows, allow(dead_code, reason = "there, only the command uses it"))]
/// Passes what a child prints on to this process's standard error, as it is read.
pub(crate) struct Echoed(pub(crate) io::PipeReader);

impl Read for Echoed {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes).inspect(|&len| drop(io::stderr().write_all(&bytes[..len])))
    }
}

/// The end of what a child prints. The rest is thrown away, so no amount of it fills a disk.
pub(crate) struct Tail {
    bytes: Arc<Mutex<Vec<u8>>>,
    ended: mpsc::Receiver<()>,
}

impl Tail {
    /// Reads `output` to its end, on another thread.
    pub(crate) fn of(mut output: impl Read + Send + 'static) -> io::Result<Self> {
        let (bytes, (reading, ended)) = (Arc::<Mutex<Vec<u8>>>::default(), mpsc::channel());
        let tail = bytes.clone();
        std::thread::Builder::new().name("hotbay-output".to_owned()).spawn(move || {
            let (_reading, mut piece) = (reading, [0; 1 << 14]);
            loop {
                let len = match output.read(&mut piece) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Ok(0) | Err(_) => return,
                    Ok(len) => len,
                };
                let mut tail = tail.lock();
                tail.extend_from_slice(&piece[..len]);
                let excess = tail.len().saturating_sub(KEPT_BYTES);
                tail.drain(..excess);
            }
        })?;
        Ok(Self { bytes, ended })
    }

    /// The child's last words, as a clause for a message. A sanitizer's report ends with a long legend,
    /// so its summary is quoted instead.
    pub(crate) fn last_words(&self) -> String {
        let _ = self.ended.recv_timeout(LAST_OUTPUT);
        let bytes = self.bytes.lock();
        let summary = bytes.rsplit(|&byte| byte == b'\n').find(|it| it.starts_with(b"SUMMARY: "));
        let words = summary.unwrap_or(&bytes);
        match String::from_utf8_lossy(&words[words.len().saturating_sub(QUOTED_BYTES)..]).trim() {
            "" => String::new(),
            words => format!("; it printed {words:?}"),
        }
    }
}
