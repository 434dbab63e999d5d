//! The life of a child process that tries a plugin. The command compiles this file too.

#[cfg_attr(unix, path = "child/unix.rs")]
#[cfg_attr(windows, path = "child/windows.rs")]
mod system;

pub(crate) use system::exit_at_once;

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
