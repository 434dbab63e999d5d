//! A call of a named op, in the form that `hotbay.call/1` takes.

use std::ptr::{null, null_mut, with_exposed_provenance_mut};

use arrayvec::ArrayVec;
use hotbay_cpu_backend::SpareThreads;
use hotbay_plugin_api::{BackendKind, DeviceFacts, OpMemory, abi};
use serde::{Deserialize, Serialize};

use super::handles::Place;
use crate::definition::{Bound, MOST_OPERANDS, Placed, Role};
use crate::error::Result;

/// Where a device keeps its buffers, as far as named ops are concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Space {
    Host,
    /// With the device's ordinal, as has the next.
    Cuda(u32),
    /// Only the device's own backend understands it.
    Other(u32),
}

impl Space {
    pub(crate) fn of(facts: &DeviceFacts) -> Self {
        match &facts.capabilities.kinds {
            kinds if kinds.contains(&BackendKind::CUDA) => Self::Cuda(facts.ordinal),
            kinds if kinds.contains(&BackendKind::CPU) => Self::Host,
            _ => Self::Other(facts.ordinal),
        }
    }

    /// What an op plugin must name in order to work on it.
    pub(crate) fn memory(self) -> Option<OpMemory> {
        match self {
            Self::Host => Some(OpMemory::Host),
            Self::Cuda(_) => Some(OpMemory::Cuda),
            Self::Other(_) => None,
        }
    }

    #[inline(always)]
    pub(super) fn device(self) -> abi::TensorDevice {
        let (device_type, ordinal) = match self {
            Self::Host => (abi::TENSOR_HOST, 0),
            Self::Cuda(ordinal) => (abi::TENSOR_CUDA, ordinal),
            Self::Other(ordinal) => (abi::TENSOR_OTHER, ordinal),
        };
        abi::TensorDevice { device_type, device_id: ordinal as i32 }
    }
}

/// All that it takes to make a plan.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PlanTerms {
    pub(crate) op: String,
    /// JSON text.
    pub(crate) attributes: String,
    pub(crate) space: Space,
    /// The op takes indices, so a crash in it may be the program's doing.
    pub(crate) is_unchecked: bool,
}

/// The threads that an op may borrow: those of the backend whose stream it runs on, or else the spares.
pub(super) struct Threads<'a> {
    pub(super) backend: Option<(abi::ThreadsTable, abi::Instance)>,
    pub(super) spares: &'a SpareThreads,
}

struct AnyThread(abi::Pieces);

// SAFETY: the ABI lets any thread run a piece.
unsafe impl Sync for AnyThread {}

impl AnyThread {
    fn run(&self, index: usize) {
        // SAFETY: the op has asked for this piece, and is still waiting for it.
        unsafe { (self.0.run)(self.0.context, index as u64) };
    }
}

unsafe extern "C" fn share(context: *mut (), pieces: abi::Pieces) {
    let (count, work) = (pieces.count as usize, AnyThread(pieces));
    // SAFETY: the context is null or the `Threads` of the call in progress, whose backend is running.
    unsafe {
        match context.cast::<Threads>().as_ref() {
            Some(&Threads { backend: Some((table, instance)), .. }) => {
                (table.share)(instance, pieces)
            }
            Some(Threads { spares, .. }) => spares.share(count, &|index| work.run(index)),
            None => (0..count).for_each(|index| work.run(index)),
        }
    }
}

/// A checked call with its tensors. They have no addresses until it is [located](Self::locate).
pub(crate) struct Frame<'a, B> {
    pub(crate) bound: &'a Bound<B>,
    tensors: ArrayVec<abi::Tensor, MOST_OPERANDS>,
    writable: u64,
    stream: u64,
    /// Its address and size.
    workspace: (u64, usize),
}

impl<'a, B: Copy> Frame<'a, B> {
    /// It is large, so it is made in place and then [filled](Self::fill).
    #[inline(always)]
    pub(crate) fn empty(bound: &'a Bound<B>) -> Self {
        Self { bound, tensors: ArrayVec::new(), writable: 0, stream: 0, workspace: (0, 0) }
    }

    #[inline(always)]
    pub(crate) fn fill(&mut self, space: Space) {
        let (data, device, dtype) = (null_mut(), space.device(), abi::TensorType::default());
        let absent = abi::Tensor {
            data,
            device,
            ndim: 0,
            dtype,
            shape: null(),
            strides: null(),
            byte_offset: 0,
        };
        for (index, operand) in self.bound.operands.iter().enumerate() {
            self.tensors.push(operand.as_ref().map_or(absent, |operand| {
                self.writable |= u64::from(operand.role != Role::Input) << index;
                let ((shape, strides), dtype) =
                    (self.bound.axes(operand), operand.data_type.tensor_type());
                abi::Tensor {
                    ndim: shape.len() as i32,
                    dtype,
                    shape: shape.as_ptr(),
                    strides: strides.as_ptr(),
                    ..absent
                }
            }));
        }
    }

    /// Takes the driver's stream, and the workspace's address and size. `find` gives the driver's
    /// handle for an operand's buffer, and the offset in it.
    #[inline(always)]
    pub(crate) fn locate(
        &mut self,
        stream: u64,
        workspace: (u64, usize),
        mut find: impl FnMut(&Placed<B>) -> Result<(u64, usize)>,
    ) -> Result<()> {
        (self.stream, self.workspace) = (stream, workspace);
        for (tensor, operand) in self.tensors.iter_mut().zip(&self.bound.operands) {
            let Some(operand) = operand else { continue };
            let (buffer, offset) = find(operand)?;
            let (address, rest) = match tensor.device.device_type {
                abi::TENSOR_OTHER => (buffer, offset as u64),
                _ => (buffer + offset as u64, 0),
            };
            (tensor.data, tensor.byte_offset) =
                (with_exposed_provenance_mut(address as usize), rest);
        }
        Ok(())
    }

    /// Takes the addresses away again, for the next provider.
    pub(crate) fn forget_addresses(&mut self) {
        let _ = self.locate(0, (0, 0), |_| Ok((0, 0)));
    }

    /// Each operand that is present, with its place if it is in a buffer, and its address.
    #[cfg_attr(windows, expect(dead_code, reason = "Windows has no workers"))]
    pub(super) fn located(&self) -> impl Iterator<Item = (&Placed<B>, Option<Place>, *mut u8)>
    where
        B: Into<Option<Place>>,
    {
        let operands = self.bound.operands.iter().zip(&self.tensors);
        operands.filter_map(|(it, tensor)| {
            it.as_ref().map(|it| (it, it.start.into(), tensor.data.cast()))
        })
    }

    /// It is valid while the frame and `threads` are.
    #[inline(always)]
    pub(super) fn call(&self, threads: Option<&Threads>) -> abi::Call {
        let context = threads.map_or(null_mut(), |it| std::ptr::from_ref(it).cast_mut().cast());
        abi::Call {
            operands: self.tensors.as_ptr(),
            operand_count: self.tensors.len() as u64,
            writable: self.writable,
            scalars: self.bound.scalars.as_ptr(),
            scalar_count: self.bound.scalars.len() as u64,
            stream: self.stream,
            workspace: with_exposed_provenance_mut(self.workspace.0 as usize),
            workspace_size: self.workspace.1 as u64,
            parallel: abi::Parallel { context, run: share },
        }
    }
}
