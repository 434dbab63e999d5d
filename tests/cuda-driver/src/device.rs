//! Start-up, devices and their primary contexts.

use std::ffi::c_char;

use crate::entries;
use crate::script::Model;
use crate::state::{
    self, CONTEXTS, Code, INVALID_CONTEXT, INVALID_VALUE, State, misuse, require, top_context,
};

pub(crate) const MAX_THREADS: u32 = 1024;
pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub(crate) const SHARED_BYTES: usize = 48 << 10;
pub(crate) const SHARED_BYTES_ON_REQUEST: usize = 227 << 10;

pub(crate) struct Device {
    pub(crate) model: Model,
    /// Its place in the script, whatever `CUDA_VISIBLE_DEVICES` says.
    slot: u8,
    pub(crate) retained: usize,
    /// The error that every call in its context now gives.
    pub(crate) lost: Option<Code>,
}

/// Their addresses are the contexts' handles, so that no two machines share one.
static HANDLES: [u8; 64] = [0; 64];

fn handle(device: usize) -> usize {
    HANDLES.as_ptr().addr() + device
}

/// The slots that `CUDA_VISIBLE_DEVICES` shows: those before its first entry that names none.
fn visible(count: u8) -> Vec<u8> {
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return (0..count).collect() };
    let slot = |entry: &str| match entry.split_once('-') {
        Some(("GPU" | "MIG", uuid)) => {
            u8::from_str_radix(uuid.get(..2)?, 16).ok()?.checked_sub(0xa0)
        }
        _ => entry.parse().ok(),
    };
    list.split(',').map_while(|entry| slot(entry).filter(|&slot| slot < count)).collect()
}

extern "C" fn at_exit() {
    state::lock().exiting = true;
}

impl State {
    fn device(&mut self, device: i32) -> Result<&mut Device, Code> {
        self.devices.get_mut(device as usize).ok_or_else(|| misuse(101, "no such device"))
    }

    fn push(&self, context: usize) -> Result<(), Code> {
        let live = |&device: &usize| handle(device) == context && self.devices[device].retained > 0;
        let device = (0..self.devices.len()).find(live);
        let device = device.ok_or_else(|| misuse(INVALID_CONTEXT, "no such context"))?;
        require(CONTEXTS.get() >> 120 == 0, "contexts are pushed and never popped")?;
        CONTEXTS.set(CONTEXTS.get() << 8 | (device as u128 + 1));
        Ok(())
    }
}

fn attribute(device: &Device, attribute: i32) -> Option<i32> {
    let Device { model, slot, .. } = device;
    Some(match attribute {
        1 => MAX_THREADS as i32,
        2..=4 => MAX_BLOCK[attribute as usize - 2] as i32,
        5..=7 => MAX_GRID[attribute as usize - 5] as i32,
        8 => SHARED_BYTES as i32,
        10 => 32, // the warp's size
        13 => model.clock_khz,
        16 => 4, // multiprocessors
        18 => 0, // integrated
        20 => model.compute_mode,
        31 | 83 => 1,                  // concurrent kernels; managed memory
        33 => 0x3b + i32::from(*slot), // the PCI bus
        34 | 50 => 0,                  // the PCI device and domain
        36 => 2_000_000,               // the memory's clock
        38 => 4 << 20,                 // the L2 cache
        75 => model.major,
        76 => model.minor,
        81 => 228 << 10, // a multiprocessor's shared memory
        89 => model.concurrent_managed.into(),
        91 => 1,                                 // registered memory has one address
        102 | 103 => model.shares_memory.into(), // virtual memory; its export as descriptors
        97 => SHARED_BYTES_ON_REQUEST as i32,
        _ => return None,
    })
}

entries! {
    fn cuInit(state, flags: u32) {
        require(flags == 0, "cuInit takes no flag")?;
        if state.devices.is_empty() {
            for slot in visible(state.script.devices.len() as u8) {
                let model = state.script.devices[usize::from(slot)].clone();
                state.devices.push(Device { model, slot, retained: 0, lost: None });
            }
            state.devices.first().ok_or(100)?;
            state.process = std::process::id();
            libc::atexit(at_exit);
        }
    }

    fn cuDriverGetVersion(state, version: *mut i32) {
        *version = state.script.driver_version;
    }

    fn cuGetErrorString(_state, code: Code, text: *mut *const c_char) {
        // As the real one, it has no words for a code that it does not know.
        *text = std::ptr::null();
        (code < 900).then_some(()).ok_or(INVALID_VALUE)?;
        *text = c"a simulated failure".as_ptr();
    }

    fn cuDeviceGetCount(state, count: *mut i32) {
        *count = state.devices.len() as i32;
    }

    fn cuDeviceGet(state, device: *mut i32, ordinal: i32) {
        state.device(ordinal)?;
        *device = ordinal;
    }

    fn cuDeviceGetName(state, name: *mut u8, len: i32, device: i32) {
        let text = format!("Simulated GPU {}\0", state.device(device)?.slot);
        require(text.len() <= len as usize, "no room for the name")?;
        name.copy_from(text.as_ptr(), text.len());
    }

    fn cuDeviceGetUuid_v2(state, uuid: *mut [u8; 16], device: i32) {
        *uuid = std::array::from_fn(|index| index as u8);
        (*uuid)[0] = 0xa0 + state.device(device)?.slot;
    }

    fn cuDeviceTotalMem_v2(state, bytes: *mut usize, device: i32) {
        *bytes = state.device(device)?.model.memory;
    }

    fn cuDeviceGetAttribute(state, value: *mut i32, which: i32, device: i32) {
        *value = attribute(state.device(device)?, which)
            .ok_or_else(|| misuse(INVALID_VALUE, format!("attribute {which} is not simulated")))?;
    }

    fn cuDevicePrimaryCtxRetain(state, context: *mut usize, device: i32) {
        state.device(device)?.retained += 1;
        *context = handle(device as usize);
    }

    fn cuDevicePrimaryCtxRelease_v2(state, device: i32) {
        let own = state.device(device)?;
        require(own.retained > 0, "a context was released too often")?;
        own.retained -= 1;
        // The last release destroys the context, with its error and all that is in it.
        if own.retained == 0 {
            own.lost = None;
            let alive = state.alive(device as usize);
            let empty = alive.iter().all(|(_, count)| *count == 0);
            require(empty, &format!("a context was destroyed with {alive:?}"))?;
        }
    }

    fn cuDevicePrimaryCtxReset_v2(_state, _device: i32) {
        require(false, "a primary context was reset")?;
    }

    fn cuCtxGetCurrent(_state, context: *mut usize) {
        *context = top_context().map_or(0, handle);
    }

    fn cuCtxSetCurrent(state, context: usize) {
        CONTEXTS.set(CONTEXTS.get() >> 8);
        if context != 0 {
            state.push(context)?;
        }
    }

    fn cuCtxPushCurrent_v2(state, context: usize) {
        state.push(context)?;
    }

    fn cuCtxPopCurrent_v2(_state, context: *mut usize) {
        *context = handle(top_context().ok_or_else(|| misuse(INVALID_CONTEXT, "nothing to pop"))?);
        CONTEXTS.set(CONTEXTS.get() >> 8);
    }
}
