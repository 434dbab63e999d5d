//! What the Python package needs beyond the public API. It is no part of the promise, and the package is
//! always built with its own release of this crate.
//!
//! A Python array has its type only at run time, and has no borrows. So the package keeps every array in a
//! `Buffer<u8>`, and checks at run time what `&mut` otherwise proves.

use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::{DataType, OpMemory, Role, Scalar};
use serde_json::Value;

use super::accelerator::Accelerator;
use super::argument::{Arg, Form};
use super::buffer::{Buffer, Elements, Slice, SliceMut};
use super::matmul::Matmul;
use super::named::NamedOp;
use super::stream::Stream;
use crate::backend::{Argument, OpKind, Space};
use crate::bay::{BufferCell, Command};
use crate::definition::Layout;
use crate::error::{Error, Result};

/// Elements of a buffer, which work may read or write.
#[derive(Clone, Copy)]
pub struct Untyped<'a>(Elements<'a>);

impl<'a> Untyped<'a> {
    /// The elements in `bytes`.
    ///
    /// # Safety
    ///
    /// They must be aligned for their type. While a call that writes them is in progress, no other call and no
    /// other operand may use their buffer, which must not be frozen.
    pub unsafe fn new(bytes: Slice<'a, u8>, data_type: DataType) -> Self {
        Self(Elements { region: bytes.region, data_type, len: bytes.len() / data_type.size() })
    }

    /// An argument of a kernel.
    pub fn plain(self, is_written: bool) -> Arg<'a> {
        Arg::range(self.0, if is_written { Role::InOut } else { Role::Input })
    }

    /// An operand of a named op.
    pub fn strided(self, shape: &[usize], strides: &[usize], is_written: bool) -> Result<Arg<'a>> {
        let layout = Layout::strided(shape, strides, self.0.len, is_written)?;
        Ok(self.plain(is_written).in_form(Form::Shaped(layout)))
    }
}

/// Makes `arg` an operand of a named op that is in no buffer. No backend learns of it, so it costs no import, and
/// holds up no swap. Without `strides` it is dense. Returning an `Arg` would copy it, which shows in a small call.
///
/// # Safety
///
/// It may only be given to a stream whose device works on the host's [`memory`]. Its elements must be aligned
/// and valid for that call, and no other operand may overlap one that is written.
#[inline(always)]
pub unsafe fn set_address(
    arg: &mut Arg,
    (address, data_type): (usize, DataType),
    (shape, strides): (&[usize], Option<&[usize]>),
    is_written: bool,
) -> Result<()> {
    arg.1 = Form::AtAddress { address, data_type, is_written, layout: Layout::default() };
    let Form::AtAddress { layout, .. } = &mut arg.1 else { unreachable!("it has just been set") };
    match strides {
        Some(strides) => {
            *layout = Layout::strided(shape, strides, isize::MAX as usize, is_written)?
        }
        None => layout.set_dense(shape)?,
    }
    Ok(())
}

/// A kernel's scalar.
pub fn scalar(value: Scalar) -> Arg<'static> {
    Arg(Argument::Scalar(value), Form::Plain)
}

/// # Safety
///
/// As for [`Untyped::new`].
pub unsafe fn for_writing(bytes: Slice<'_, u8>) -> SliceMut<'_, u8> {
    SliceMut(bytes)
}

/// One of the methods of [`Stream`] by that name.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub enum BuiltIn {
    Add,
    Mul,
    Axpy(Scalar),
    Fill(Scalar),
    Sum,
    Max,
    Matmul(Matmul),
}

/// Queues a built-in op, whose last operand is written.
pub fn run(stream: &Stream, op: BuiltIn, operands: &[Untyped]) -> Result<()> {
    let may_widen = matches!(op, BuiltIn::Sum | BuiltIn::Matmul(_));
    let alike = &operands[..operands.len().saturating_sub(may_widen.into())];
    let scalar = match op {
        BuiltIn::Axpy(value) | BuiltIn::Fill(value) => Some(value.data_type()),
        _ => None,
    };
    let mut types = alike.iter().map(|it| it.0.data_type).chain(scalar);
    if let Some(first) = types.next()
        && let Some(second) = types.find(|&other| other != first)
    {
        let message = format!("one operand holds {first}, and another holds {second}");
        return Err(stream.refuse(Error::invalid(message, "convert them to one type")));
    }
    match (op, operands) {
        (BuiltIn::Add, &[a, b, out]) => stream.binary(OpKind::Add, a.0, b.0, out.0),
        (BuiltIn::Mul, &[a, b, out]) => stream.binary(OpKind::Mul, a.0, b.0, out.0),
        (BuiltIn::Axpy(alpha), &[x, y]) => stream.add_scaled(alpha, x.0, y.0),
        (BuiltIn::Fill(value), &[Untyped(to)]) => {
            stream.submit(&Command::Fill { to: to.region, value, count: to.len })
        }
        (BuiltIn::Sum, &[input, out]) => stream.reduce(OpKind::Sum, input.0, out.0),
        (BuiltIn::Max, &[input, out]) => stream.reduce(OpKind::Max, input.0, out.0),
        (BuiltIn::Matmul(shape), &[a, b, c]) => stream.multiply(shape, a.0, b.0, c.0),
        _ => Err(Error::invalid("the op takes another number of operands", "correct the call")),
    }
}

/// The sort of memory that a device works on, if named ops and DLPack have a name for it.
pub fn memory(device: &Accelerator) -> Option<OpMemory> {
    Space::of(&device.facts()).memory()
}

/// The op's definition, as `schemas/op.json` describes it.
pub fn definition(op: &NamedOp) -> &Value {
    &op.cell().definition.source
}

/// The values of the first variables, which are attributes, and each length of each operand as a tree. They are
/// for shapes that are symbols, as in PyTorch's compiler.
pub fn formulas(op: &NamedOp) -> Value {
    op.cell().definition.signature.formulas(&op.cell().attributes)
}

/// Its operands, scalars and constraints in one line, for people.
pub fn signature(op: &NamedOp) -> String {
    op.cell().definition.signature.to_string()
}

/// Waits up to `timeout` for the stream's work. Returns false if a call that needs it ended would still wait.
#[inline]
pub fn is_idle_within(stream: &Stream, timeout: Duration) -> bool {
    stream.bay().is_idle_within(stream.queue(), timeout)
}

/// [`is_idle_within`], for the work on any stream that conflicts with a read or a write of the buffer.
pub fn is_free_within(buffer: &Buffer<u8>, writes: bool, timeout: Duration) -> bool {
    buffer.allocation.context.bay().is_free_within(&buffer.allocation.cell, writes, timeout)
}

/// Fails, as a read would, if any of these bytes comes from work that failed. Their work must have ended.
pub fn check_marks(bytes: Slice<u8>) -> Result<()> {
    bytes.context.bay().check_marks(bytes.region, bytes.len())
}

/// [`Buffer::freeze`], in place.
///
/// # Safety
///
/// No call may be using the buffer, it must have no [`Pinned`], and nothing may write to it again.
pub unsafe fn freeze(buffer: &Buffer<u8>) -> Result<()> {
    buffer.allocation.context.bay().freeze(&buffer.allocation.cell, buffer.len())
}

/// Keeps a buffer at one address, as a [`View`](crate::View) does, on any device that lends addresses.
pub struct Pinned(Arc<BufferCell>);

impl Pinned {
    /// Returns it with the address, which is valid while it and the buffer both live.
    pub fn new(stream: &Stream, buffer: &Buffer<u8>) -> Result<(Self, u64)> {
        let cell = &buffer.allocation.cell;
        // SAFETY: the borrower touches no element. No swap happens before it has counted the pin.
        unsafe {
            stream.lease(&mut [buffer.into()], |lease| {
                cell.add_pin();
                (Self(cell.clone()), lease.address(0))
            })
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.0.remove_pin();
    }
}
