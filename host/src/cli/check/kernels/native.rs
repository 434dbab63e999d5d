//! One kernel in each native language that the suite knows. It uses a grid of two dimensions, a
//! scalar, dynamic shared memory and a barrier.

use hotbay::plugin_api::abi;
use hotbay::{DataType, KernelSource, Language};
use hotbay_cases::FENCE;

use super::{Kernel, scalar};
use crate::check::report::{Checked, during, skip};
use crate::check::rig::Rig;

const CUDA_C: &str = "__global__ void mirror(unsigned *data, unsigned step) {
    extern __shared__ unsigned row[];
    unsigned block = blockIdx.y * gridDim.x + blockIdx.x, at = block * blockDim.x + threadIdx.x;
    row[threadIdx.x] = data[at];
    __syncthreads();
    data[at] = row[blockDim.x - 1 - threadIdx.x] + step * block;
}";

const OPENCL_C: &str = "__kernel void mirror(__global uint *data, uint step, __local uint *row) {
    uint block = get_group_id(1) * get_num_groups(0) + get_group_id(0);
    uint thread = get_local_id(0), threads = get_local_size(0), at = block * threads + thread;
    row[thread] = data[at];
    barrier(CLK_LOCAL_MEM_FENCE);
    data[at] = row[threads - 1 - thread] + step * block;
}";

static KERNELS: [(Language, &str); 3] = [
    (Language::PTX, include_str!("mirror.ptx")),
    (Language::CUDA_C, CUDA_C),
    (Language::OPENCL_C, OPENCL_C),
];

const GRID: [u32; 3] = [3, 2, 1];
const THREADS: u32 = 64;
const STEP: u32 = 1000;

pub fn check(rig: &Rig) -> Checked {
    let claimed = &rig.can().languages;
    let mut known = KERNELS.iter().filter(|(language, _)| claimed.contains(language)).peekable();
    if known.peek().is_some() {
        return known
            .try_for_each(|(language, code)| during(language, mirror(rig, language, code)));
    }
    let native = claimed.iter().filter(|&name| *name != Language::PORTABLE);
    match native.map(Language::as_str).collect::<Vec<_>>().join(", ").as_str() {
        "" => skip("it claims no native kernels"),
        names => skip(&format!("the suite has no kernels in {names}")),
    }
}

fn mirror(rig: &Rig, language: &Language, code: &str) -> Checked {
    let source = KernelSource::native(language.clone(), "mirror", code);
    let kernel = Kernel::new(rig, &source.in_out::<u32>("data").scalar::<u32>("step"))?;
    let len = GRID.iter().product::<u32>() * THREADS;
    // The array starts its buffer, since a driver may not take an offset. So one guard must do.
    let guarded = |element: fn(u32) -> u32| {
        let elements = (0..len).flat_map(|index| element(index).to_ne_bytes());
        elements.chain([FENCE; 256]).collect::<Vec<_>>()
    };
    let buffer = rig.holding(&guarded(|index| index))?;
    let (data_type, data) = (DataType::U32.code(), buffer.at(0));
    let array = abi::Argument { data_type, data, len: len.into(), ..Default::default() };
    let (block, shared_bytes) = ([THREADS, 1, 1], u64::from(4 * THREADS));
    let launch = abi::Launch { grid: GRID, block, shared_bytes, ..Default::default() };
    kernel.launch_as(&launch, &[array, scalar(DataType::U32, STEP.into())])?;
    buffer.expect(&guarded(|index| (index ^ (THREADS - 1)) + STEP * (index / THREADS)))
}
