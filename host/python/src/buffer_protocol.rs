//! Python's buffer protocol, in and out.
//!
//! It joined the limited API only in Python 3.11, so PyO3 has none for a wheel that 3.10 loads. Python 3.10
//! exports the same functions with the same structure, which is declared here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use hotbay::DataType;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::device::Space;
use crate::error::{Raise, exception, no_such_type};
use crate::view::{Layout, MOST_AXES, View, too_many_axes};

pub const GET_SLOT: c_int = 1;
pub const RELEASE_SLOT: c_int = 2;

const WRITABLE: c_int = 0x1;
const FORMAT: c_int = 0x4;
const SHAPE: c_int = 0x8;
const STRIDES: c_int = 0x10;
const C_ORDER: c_int = 0x20;
const FORTRAN_ORDER: c_int = 0x40;
const EITHER_ORDER: c_int = 0x80;

/// `Py_buffer`.
#[repr(C)]
pub struct RawBuffer {
    first: *mut c_void,
    pub owner: *mut ffi::PyObject,
    len: isize,
    item_size: isize,
    is_read_only: c_int,
    rank: c_int,
    format: *const c_char,
    shape: *const usize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut ffi::PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, to: *mut RawBuffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut RawBuffer);
}

const FORMATS: [(DataType, &CStr); 11] = [
    (DataType::F32, c"f"),
    (DataType::F64, c"d"),
    (DataType::F16, c"e"),
    (DataType::I8, c"b"),
    (DataType::I16, c"h"),
    (DataType::I32, c"i"),
    (DataType::I64, c"l"),
    (DataType::U8, c"B"),
    (DataType::U16, c"H"),
    (DataType::U32, c"I"),
    (DataType::U64, c"L"),
];

/// The size decides between the integers, whose letters mean other sizes after a prefix.
#[inline]
fn data_type(format: &[u8], size: usize) -> Option<DataType> {
    const OWN_ORDER: u8 = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let letters: &[u8] = match format {
        [letter] | [b'@' | b'=' | OWN_ORDER, letter] => match letter {
            b'e' | b'f' | b'd' => b"efd",
            b'b' | b'h' | b'i' | b'l' | b'q' | b'n' => b"bhil",
            b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' => b"BHIL",
            _ => return None,
        },
        _ => return None,
    };
    let fits = |(it, format): &&(DataType, &CStr)| {
        it.size() == size && letters.contains(&format.to_bytes()[0])
    };
    FORMATS.iter().find(fits).map(|(it, _)| *it)
}

/// A buffer that has been taken, or one that has no owner. It stays in one box, where its exporter saw it.
struct Taken(RawBuffer);

// SAFETY: only its drop uses it, with the GIL.
unsafe impl Send for Taken {}
// SAFETY: as above.
unsafe impl Sync for Taken {}

impl Drop for Taken {
    fn drop(&mut self) {
        // SAFETY: it is released once. Releasing a buffer that has no owner does nothing.
        Python::try_attach(|_| unsafe { PyBuffer_Release(&raw mut self.0) });
    }
}

/// The object's elements, if it has the protocol. While they live, a `bytearray` or an `mmap` stays as it is.
#[inline(always)]
pub fn take(object: &Bound<PyAny>) -> Option<PyResult<View>> {
    // SAFETY: the object is alive, and the GIL is held.
    (unsafe { PyObject_CheckBuffer(object.as_ptr()) } != 0).then(|| {
        // SAFETY: every field may be zero. One is not, since `calloc` is slower than `malloc`.
        let mut taken =
            Box::new(Taken(RawBuffer { item_size: 1, ..unsafe { std::mem::zeroed() } }));
        // SAFETY: by the protocol, a request for strides and a format fills in a shape for each axis, and the
        // memory is valid until it is released. A missing format means bytes, and missing strides mean dense.
        unsafe {
            if PyObject_GetBuffer(object.as_ptr(), &raw mut taken.0, FORMAT | SHAPE | STRIDES) != 0
            {
                return Err(PyErr::fetch(object.py()));
            }
            let raw = &taken.0;
            let format = if raw.format.is_null() { c"B" } else { CStr::from_ptr(raw.format) };
            let data_type = data_type(format.to_bytes(), raw.item_size as usize)
                .ok_or_else(|| no_such_type(format_args!("the format {format:?}")))?;
            let rank = raw.rank as usize;
            if rank > MOST_AXES {
                return Err(exception(too_many_axes(rank)));
            }
            let shape = if rank == 0 { &[] } else { std::slice::from_raw_parts(raw.shape, rank) };
            let strides =
                (!raw.strides.is_null()).then(|| std::slice::from_raw_parts(raw.strides, rank));
            let layout = Layout::new(data_type, shape, strides).or_raise()?;
            let place = (Space::Host, raw.first.expose_provenance() as u64);
            View::at_address(place, layout, raw.is_read_only != 0, taken).or_raise()
        }
    })
}

/// Describes elements in the host's memory to a consumer, but for their owner.
pub fn give(view: View, flags: c_int) -> PyResult<RawBuffer> {
    let (&Layout { data_type, ref shape, count, is_dense, .. }, has) =
        (&*view.layout, |flag| flags & flag != 0);
    let refuse = |why: &str| Err(PyBufferError::new_err(why.to_owned()));
    let Some((_, format)) = FORMATS.iter().find(|(it, _)| *it == data_type) else {
        return refuse("the buffer protocol has no bf16; use DLPack");
    };
    let is_read_only = view.storage.is_read_only();
    if has(WRITABLE) && is_read_only {
        return refuse("the array is frozen");
    }
    if !is_dense && (!has(STRIDES) || has(C_ORDER | FORTRAN_ORDER | EITHER_ORDER))
        || has(FORTRAN_ORDER) && shape.iter().filter(|&&len| len > 1).count() > 1
    {
        return refuse("the array's elements do not lie side by side in that order");
    }
    let (rank, view) = (shape.len(), Box::into_raw(Box::new(view)));
    // SAFETY: the box lives until `release`.
    let kept = unsafe { &*view };
    Ok(RawBuffer {
        first: kept.host_bytes().cast(),
        owner: null_mut(),
        len: (count * data_type.size()) as isize,
        item_size: data_type.size() as isize,
        is_read_only: is_read_only.into(),
        rank: if has(SHAPE) { rank as c_int } else { 1 },
        format: if has(FORMAT) { format.as_ptr() } else { null() },
        shape: if has(SHAPE) && rank > 0 { kept.layout.shape.as_ptr() } else { null() },
        strides: if has(STRIDES) && rank > 0 { kept.layout.strides.as_ptr() } else { null() },
        suboffsets: null(),
        internal: view.cast(),
    })
}

/// # Safety
///
/// The buffer must come from [`give`], and be released once.
pub unsafe extern "C" fn release(_: *mut ffi::PyObject, buffer: *mut RawBuffer) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw((*buffer).internal.cast::<View>()) });
}
