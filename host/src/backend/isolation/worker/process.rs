//! Makes this process a worker: its descriptors, its signals, and its end with the host.

use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, mpsc};

use libc::c_int;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, kill_current_process_group};

use crate::backend::isolation::wire::lifeline::{self, FAULT_SIGNALS};

/// A plugin may expect as much stack as a program's main thread has.
const STACK: usize = 8 << 20;

static SOCKET: AtomicI32 = AtomicI32::new(-1);
static LIFELINE: OnceLock<OwnedFd> = OnceLock::new();
/// The actions that the [`FAULT_SIGNALS`] had before.
static EARLIER: OnceLock<[libc::sigaction; FAULT_SIGNALS.len()]> = OnceLock::new();

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = std::thread::Builder::new().name(name.to_owned()).stack_size(STACK);
    // A panic has left some call unanswered, so the worker must not live on.
    let work = std::panic::AssertUnwindSafe(work);
    builder.spawn(|| std::panic::catch_unwind(work).map_err(|_| std::process::abort())).map(drop)
}

/// Moves the socket off standard input, which a plugin may read. The host learns of a death from the
/// socket's end, so no child of the plugin's may keep it open.
pub(super) fn take_socket() -> io::Result<UnixStream> {
    extern "C" fn close_in_child() {
        // SAFETY: no thread that uses the socket exists in a forked child.
        unsafe { libc::close(SOCKET.swap(-1, Relaxed)) };
    }
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    SOCKET.store(socket.as_raw_fd(), Relaxed);
    // SAFETY: the handler makes one call, which is safe after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) };
    Ok(socket.into())
}

pub(super) fn set_up(file: OwnedFd) -> io::Result<()> {
    let file = LIFELINE.get_or_init(|| file);
    // SAFETY: these calls only set how this process takes signals and buffers its output. The
    // handlers are safe at any moment.
    unsafe {
        libc::pthread_sigmask(libc::SIG_SETMASK, &zeroed(), null_mut());
        libc::signal(libc::SIGINT, libc::SIG_IGN);
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let mut action: libc::sigaction = zeroed();
        action.sa_sigaction = note_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        EARLIER.get_or_init(|| {
            FAULT_SIGNALS.map(|signal| {
                let mut earlier = zeroed();
                libc::sigaction(signal, &action, &mut earlier);
                earlier
            })
        });
        libc::atexit(note_exit);
        // What a plugin has printed before a crash should reach the host.
        libc::setvbuf(stdout, null_mut(), libc::_IOLBF, 0);
    }

    let (started, is_started) = mpsc::channel::<()>();
    spawn("hotbay-lifeline", move || {
        drop(started);
        if retry_on_intr(|| fcntl_lock(file, FlockOperation::LockExclusive)).is_ok() {
            let _ = kill_current_process_group(Signal::KILL);
        }
    })?;
    // Starting a thread can need the loader's lock, which a constructor that hangs will hold.
    let _ = is_started.recv();
    Ok(())
}

fn note(signal: c_int) {
    // A forked child of the plugin's has closed the socket, and its end is not the worker's.
    if let Some(file) = LIFELINE.get().filter(|_| SOCKET.load(Relaxed) >= 0) {
        lifeline::write_note(file, signal);
    }
}

extern "C" fn note_exit() {
    note(lifeline::EXITED);
}

extern "C" fn note_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut ()) {
    note(signal);
    let index = FAULT_SIGNALS.iter().position(|&known| known == signal);
    let earlier = EARLIER.get().zip(index).map(|(earlier, index)| &earlier[index]);
    // SAFETY: the kernel passes a valid `info`, and these calls are safe in a handler.
    unsafe {
        match earlier {
            // The instruction runs again and faults again, which the earlier handler then sees.
            Some(earlier) if (*info).si_code > 0 => libc::sigaction(signal, earlier, null_mut()),
            _ => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal)
            }
        };
    }
}

/// Writes out what the plugin has printed, since the host ends a worker by killing it.
pub(super) fn flush_output() {
    // SAFETY: null stands for every stream.
    unsafe { libc::fflush(null_mut()) };
}
