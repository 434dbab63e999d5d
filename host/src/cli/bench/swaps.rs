//! The pause of a swap.

use hotbay::Result;

use super::{Figure, Setting, clock, ensure_right};

/// How long the gates stay closed while the backend is swapped for itself, with no work in flight
/// and `bytes` in `count` buffers.
pub fn pause(setting: &Setting, count: usize, bytes: usize) -> Result<Figure> {
    setting.need_room(bytes)?;
    let Setting { host, accelerator, stream, .. } = setting;
    let len = bytes / count / size_of::<u32>();
    let filled = |value: u32| {
        let mut buffer = stream.alloc(len)?;
        stream.fill(&mut buffer, value).map(|()| buffer)
    };
    let buffers = (0..count as u32).map(filled).collect::<Result<Vec<_>>>()?;
    stream.synchronize()?;
    let pause = clock::median_of(|| Ok(host.reload(accelerator.plugin())?.pause))?;
    for (value, buffer) in (0..).zip(&buffers) {
        let is_intact = stream.download(buffer.slice(len - 1..)?)? == [value];
        ensure_right(is_intact, "a buffer lost its contents in a swap")?;
    }
    Ok(pause.into())
}
