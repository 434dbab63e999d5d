//! The time from a worker's death to the next right answer.

use hotbay::{Code, Result};

use super::{Figure, Setting, clock, ensure_right, left_out};

const BUFFERS: usize = 16;

fn kill(pid: u32) {
    #[cfg(unix)]
    // SAFETY: the call takes no pointer. The process is this command's own worker.
    unsafe {
        libc::kill(pid as libc::pid_t, libc::SIGKILL);
    }
    #[cfg(windows)]
    unreachable!("Windows has no worker {pid}");
}

/// Kills a worker that has `bytes` mapped, and reads from them until a new worker has answered.
pub fn after_kill(setting: &Setting, bytes: usize) -> Result<Figure> {
    let worker = || setting.status().and_then(|status| status.worker_pid);
    worker().ok_or_else(|| left_out("it needs --isolate"))?;
    setting.need_room(bytes)?;
    let Setting { host, accelerator, stream, .. } = setting;
    let len = bytes / BUFFERS / size_of::<u32>();
    let filled = |value: u32| {
        let mut buffer = stream.alloc(len)?;
        stream.fill(&mut buffer, value).map(|()| buffer)
    };
    let buffers = (0..BUFFERS as u32).map(filled).collect::<Result<Vec<_>>>()?;
    let mut out = stream.alloc::<u32>(1)?;
    stream.synchronize()?;
    let median = clock::median_of(|| {
        // A new generation has every page mapped, and no earlier deaths to back off from.
        host.reload(accelerator.plugin())?;
        let victim = worker().ok_or_else(|| left_out("its worker has ended by itself"))?;
        clock::time(|| {
            kill(victim);
            loop {
                let is_new = worker() != Some(victim);
                let copied = stream.copy(buffers[BUFFERS - 1].slice(len - 1..)?, &mut out);
                match copied.and_then(|()| stream.download(&out)) {
                    Ok(got) if is_new => {
                        break ensure_right(got == [BUFFERS as u32 - 1], "a buffer was lost");
                    }
                    Err(error) if *error.code() == Code::BUFFER_LOST => {
                        break Err(left_out("the backend's buffers do not outlive its worker"));
                    }
                    Err(error) if *error.code() != Code::BACKEND_CRASHED => break Err(error),
                    _ => {}
                }
            }
        })
    });
    median.map(Figure::from)
}
