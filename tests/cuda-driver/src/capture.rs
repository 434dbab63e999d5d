//! Graph capture, as far as other threads can break it. No graph is made.

use std::cell::Cell;

use crate::entries;
use crate::state::{Code, State, require};

const GLOBAL: i32 = 0;
const RELAXED: i32 = 2;
const CAPTURE_UNSUPPORTED: Code = 900;
const CAPTURE_INVALIDATED: Code = 901;

/// The calls that a thread in the global mode may not make while any stream is captured in it.
const PROHIBITED: [&str; 14] = [
    "cuMemAlloc_v2",
    "cuMemAllocManaged",
    "cuMemHostAlloc",
    "cuMemFree_v2",
    "cuMemFreeHost",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuModuleLoadDataEx",
    "cuModuleUnload",
    "cublasCreate_v2",
    "cublasDestroy_v2",
    "cublasGemmStridedBatchedEx",
];

thread_local! {
    static MODE: Cell<i32> = const { Cell::new(GLOBAL) };
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Capture {
    #[default]
    None,
    Active,
    Broken,
}

impl State {
    /// Fails a call that breaks the capture in progress.
    pub(crate) fn guard_capture(&mut self, function: &str) -> Result<(), Code> {
        if self.capture != Capture::None && MODE.get() == GLOBAL && PROHIBITED.contains(&function) {
            self.capture = Capture::Broken;
            return Err(CAPTURE_UNSUPPORTED);
        }
        Ok(())
    }
}

entries! {
    fn cuThreadExchangeStreamCaptureMode(_state, mode: *mut i32) {
        require(matches!(*mode, GLOBAL | RELAXED), "a capture mode that is not simulated")?;
        *mode = MODE.replace(*mode);
    }

    fn cuStreamBeginCapture_v2(state in device, stream: u64, mode: i32) {
        state.streams.get(device, stream)?;
        require(mode == GLOBAL && state.capture == Capture::None, "only one global capture")?;
        state.capture = Capture::Active;
    }

    fn cuStreamEndCapture(state in device, stream: u64, graph: *mut u64) {
        state.streams.get(device, stream)?;
        *graph = 0;
        let is_whole = std::mem::take(&mut state.capture) == Capture::Active;
        is_whole.then_some(()).ok_or(CAPTURE_INVALIDATED)?;
    }
}
