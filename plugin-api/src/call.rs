//! One call of a named op, as its provider sees it.

mod tensor;

use std::cell::Cell;
use std::sync::OnceLock;

pub use tensor::{Operand, Tensor, TensorMut};

use crate::glue::slice;
use crate::{DataType, Element, Error, Result, abi, catch_panic};

/// The bit of [`Call::lent`] that stands for the workspace. The others stand for operands.
const WORKSPACE: u32 = 63;

/// One call of a named op. The host has checked it against the op's definition. Operands and scalars
/// are numbered in that definition's order.
#[derive(Debug)]
pub struct Call<'a> {
    raw: &'a abi::Call,
    /// What has been lent out for writing. Each is lent only once, so no two borrows overlap.
    lent: Cell<u64>,
}

#[cold]
fn misuse(message: String) -> Error {
    Error::fault(message).with_help("tell the plugin's author that it disagrees with its manifest")
}

#[cold]
fn other_operand(index: usize, is_written: bool, wanted: DataType) -> Error {
    let role = if is_written { "output" } else { "input" };
    misuse(format!("operand {index} is no {role} of {wanted} in the host's memory"))
}

impl<'a> Call<'a> {
    /// # Safety
    ///
    /// `raw` must be as the ABI describes it, and no other `Call` may be made of it.
    #[inline]
    pub(crate) unsafe fn new(raw: &'a abi::Call) -> Self {
        Self { raw, lent: Cell::new(0) }
    }

    /// The type, shape and address of an operand, wherever it is. It is `None` for an optional
    /// operand that was left out.
    #[inline]
    pub fn operand(&self, index: usize) -> Option<Operand<'a>> {
        // SAFETY: by the ABI's contract the array and its tensors are valid during the call.
        unsafe { Operand::new(slice(self.raw.operands, self.raw.operand_count).get(index)?) }
    }

    #[inline(always)]
    fn typed<T: Element>(&self, index: usize, is_written: bool) -> Result<Tensor<'a, T>> {
        let is_writable = index < WORKSPACE as usize && self.raw.writable >> index & 1 == 1;
        // SAFETY: the ABI lets the op read an operand during the call. A writable one is given only
        // to `output`, which wraps it at once.
        let tensor = self.operand(index).and_then(|operand| unsafe { operand.in_host() });
        let tensor = tensor.filter(|_| is_writable == is_written);
        tensor.ok_or_else(|| other_operand(index, is_written, T::TYPE))
    }

    #[inline]
    fn lend(&self, bit: u32) -> Result<()> {
        match self.lent.replace(self.lent.get() | 1 << bit) >> bit & 1 {
            0 => Ok(()),
            _ => Err(misuse("an output or the workspace was asked for twice".to_owned())),
        }
    }

    /// An input in the host's memory.
    #[inline(always)]
    pub fn input<T: Element>(&self, index: usize) -> Result<Tensor<'a, T>> {
        self.typed(index, false)
    }

    /// An output or an in-out operand in the host's memory. Each can be had only once.
    #[inline(always)]
    pub fn output<T: Element>(&self, index: usize) -> Result<TensorMut<'a, T>> {
        let tensor = self.typed(index, true)?;
        self.lend(index as u32)?;
        // SAFETY: the ABI gives the op a writable operand's elements alone, and they are lent once.
        Ok(unsafe { TensorMut::new(tensor) })
    }

    fn scalar(&self, index: usize) -> abi::Number {
        // SAFETY: by the ABI's contract the array is valid during the call.
        let scalars = unsafe { slice(self.raw.scalars, self.raw.scalar_count) };
        scalars[index]
    }

    /// The value of a scalar of the type `i64`.
    ///
    /// # Panics
    ///
    /// If the definition has no scalar at `index`.
    pub fn integer(&self, index: usize) -> i64 {
        self.scalar(index).integer
    }

    /// The value of a scalar of the type `f64`.
    ///
    /// # Panics
    ///
    /// If the definition has no scalar at `index`.
    pub fn real(&self, index: usize) -> f64 {
        self.scalar(index).real
    }

    /// The driver's stream to queue the work on, such as a `CUstream`. It is 0 for the host's memory.
    pub fn stream(&self) -> u64 {
        self.raw.stream
    }

    /// The address of the workspace, wherever it is.
    pub fn workspace_address(&self) -> u64 {
        self.raw.workspace.expose_provenance() as u64
    }

    /// The workspace in the host's memory, with arbitrary values. It can be had only once.
    pub fn workspace<T: Element>(&self) -> Result<&'a mut [T]> {
        let mut operands = (0..self.raw.operand_count as usize).filter_map(|it| self.operand(it));
        if operands.any(|operand| operand.raw().device.device_type != abi::TENSOR_HOST) {
            return Err(misuse("the workspace is not in the host's memory".to_owned()));
        }
        self.lend(WORKSPACE)?;
        if self.raw.workspace.is_null() {
            return Ok(&mut []);
        }
        let len = self.raw.workspace_size as usize / size_of::<T>();
        // SAFETY: by the ABI's contract those bytes are aligned and this call's, and they are lent once.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.raw.workspace.cast(), len) })
    }

    /// Calls `work` with each index below `count`, on the process's compute threads. A piece should
    /// take ten microseconds or more. If some fail, all still run, and one failure is returned.
    pub fn parallel<F: Fn(usize) -> Result<()> + Sync>(&self, count: usize, work: F) -> Result<()> {
        unsafe extern "C" fn run<F: Fn(usize) -> Result<()>>(context: *mut (), index: u64) {
            // SAFETY: the context is the pair below, which outlives every piece and is `Sync`.
            let (work, failure) = unsafe { &*context.cast::<(F, OnceLock<Error>)>() };
            if let Err(error) = catch_panic(|| work(index as usize)) {
                let _ = failure.set(error);
            }
        }
        if count <= 1 {
            return (0..count).try_for_each(work);
        }
        let shared = (work, OnceLock::<Error>::new());
        let context = std::ptr::from_ref(&shared).cast_mut().cast();
        let pieces = abi::Pieces { context, run: run::<F>, count: count as u64 };
        // SAFETY: the service is valid during the call, and returns when every piece has ended.
        unsafe { (self.raw.parallel.run)(self.raw.parallel.context, pieces) };
        shared.1.into_inner().map_or(Ok(()), Err)
    }

    /// [`parallel`](Self::parallel), with a piece for each index of the first axis of `tensor`. Each
    /// piece gets its own part of the tensor to write.
    pub fn parallel_over<T: Element>(
        &self,
        tensor: &mut TensorMut<'_, T>,
        work: impl Fn(usize, TensorMut<'_, T>) -> Result<()> + Sync,
    ) -> Result<()> {
        let whole = tensor.as_tensor();
        // SAFETY: the parts share no element, each index comes once, and `tensor` is borrowed.
        self.parallel(whole.len(), |index| work(index, unsafe { TensorMut::new(whole.at(index)) }))
    }
}
