//! The life of a child process that tries a plugin. The command compiles this file too.

#[cfg_attr(unix, path = "child/unix.rs")]
#[cfg_attr(windows, path = "child/windows.rs")]
mod system;

use std::io::{self, Read};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) use system::{claim_stdout, exit_at_once, was_killed};

/// How much of the end of a child's output is quoted.
const QUOTED_BYTES: usize = 400;
/// How long the output of a child that has ended may take to arrive. Its own children may keep the
/// pipe open for ever.
pub(crate) const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// Ends this process when its standard input ends, which it does even if the parent is killed.
pub(crate) fn end_with_the_parent() {
    system::crash_quietly();
    let (started, is_started) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        let input = std::io::stdin().lock();
        drop(started);
        system::wait_for_end(input);
        exit_at_once(1)
    });
    // Starting a thread can need the loader's lock, which a constructor that hangs will hold.
    let _ = is_started.recv();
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
                let excess = tail.len().saturating_sub(QUOTED_BYTES);
                tail.drain(..excess);
            }
        })?;
        Ok(Self { bytes, ended })
    }

    /// The child's last words, as a clause for a message.
    pub(crate) fn last_words(&self) -> String {
        let _ = self.ended.recv_timeout(LAST_OUTPUT);
        match String::from_utf8_lossy(&self.bytes.lock()).trim() {
            "" => String::new(),
            words => format!("; it printed {words:?}"),
        }
    }
}
