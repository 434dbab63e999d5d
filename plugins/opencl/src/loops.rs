//! Builds and launches the backend's own kernels: built-in ops, and portable kernels' loops.

use hotbay_plugin_api::driver::{self, PARTIALS_BYTES};
use hotbay_plugin_api::{DataType, Result};

use crate::buffer::Buffer;
use crate::device::Device;
use crate::program::{Function, Program, Value};
use crate::stream::Stream;

/// The kernel `hb_reduce`.
pub(crate) const REDUCE: &str = include_str!("reduce.cl");

/// More groups would fill no device further, so the loops go round instead. PoCL compiles a kernel
/// a second time for a grid of 65,535 or more.
const MOST_GROUPS: usize = 1 << 15;

/// `HB_CHUNK`: the indices that a group takes at a time.
fn chunk(device: &Device) -> usize {
    if device.threads == 1 { 4096 } else { 4 * device.threads }
}

/// Builds `source`, after the definitions that all of these kernels share.
pub(crate) fn build(device: &Device, source: &str) -> Result<Program> {
    let doubles = match device.info.facts.capabilities.supports_type(DataType::F64) {
        true => "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
        false => "#define HB_NO_F64",
    };
    let (threads, chunk, shared) = (device.threads, chunk(device), include_str!("loops.cl"));
    let whole = format!(
        "{doubles}\n#define HB_THREADS {threads}\n#define HB_CHUNK {chunk}\n{shared}{source}"
    );
    let rounding =
        if device.info.rounds_correctly { " -cl-fp32-correctly-rounded-divide-sqrt" } else { "" };
    device.build(&whole, &format!("-w{rounding}"))
}

/// Queues a kernel that shares its work among however many groups it gets, up to `wanted`.
///
/// # Safety
///
/// As for [`Stream::launch`].
pub(crate) unsafe fn groups(
    stream: &Stream,
    function: &Function,
    wanted: usize,
    values: &[Value],
) -> Result<()> {
    let threads = stream.device.threads;
    // SAFETY: the caller's promise.
    unsafe {
        stream.launch(function, ([wanted.clamp(1, MOST_GROUPS) * threads], [threads]), values)
    }
}

/// Queues a kernel that uses `HB_EACH_CHUNK` over `len` indices.
///
/// # Safety
///
/// As for [`Stream::launch`].
pub(crate) unsafe fn each(
    stream: &Stream,
    function: &Function,
    len: usize,
    values: &[Value],
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { groups(stream, function, len.div_ceil(chunk(&stream.device)), values) }
}

/// Queues `hb_reduce`, whose `HB_KERNEL_PARAMS` are `values`, once for each pass.
///
/// # Safety
///
/// As for [`Stream::launch`], over `rows` by `cols` elements.
pub(crate) unsafe fn reduce(
    stream: &mut Stream,
    function: &Function,
    values: &[Value],
    (rows, cols): (usize, usize),
) -> Result<()> {
    for pass in driver::passes(rows, cols, stream.device.threads) {
        if pass.writes_partials && stream.partials.is_none() {
            stream.partials = Some(Buffer::new(&stream.device, PARTIALS_BYTES)?);
        }
        let partials =
            stream.partials.as_ref().map_or(std::ptr::null_mut(), |own| own.memory.raw());
        let counts =
            [rows, pass.cols, pass.parts, pass.lane_bits as usize, pass.reads_partials.into()];
        let all = [values, &counts.map(Value::count), &[Value::Memory(partials)]].concat();
        // SAFETY: the caller's promise. The partial results are this stream's own, and they fit.
        unsafe { groups(stream, function, pass.blocks, &all) }?;
    }
    Ok(())
}
