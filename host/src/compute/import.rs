//! Buffers over the program's own memory, and over files.

use std::any::Any;
use std::fmt;
use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use hotbay_plugin_api::{Element, ErrorKind};
use parking_lot::Mutex;

use super::buffer::Buffer;
use super::context::Context;
use super::frozen::Frozen;
use crate::backend::{FileMapping, ForeignMemory, Owner, Space};
use crate::error::{Error, Result};

/// A file that is mapped for reading, such as a model's weights. It derefs to the file's bytes, and
/// [`Context::map_file`] makes buffers of them. Clones are cheap, and each such buffer keeps it mapped.
#[derive(Clone)]
pub struct MappedFile(Arc<FileMapping>);

impl MappedFile {
    /// Maps a whole file.
    ///
    /// # Safety
    ///
    /// Nothing may write to the file or shorten it while it is mapped. Reading past its new end would
    /// end the process. Renaming another file over it is safe.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller's promise.
        let mapping = File::open(path).and_then(|file| unsafe { FileMapping::new(file) });
        Ok(Self(Arc::new(mapping.map_err(|error| Error::unreadable(path, &error))?)))
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for MappedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a mapped file of {} bytes", self.len())
    }
}

/// Moves an owner to where it stays, and finds its elements there.
fn settle<O: Send + 'static, T>(
    owner: O,
    find: impl FnOnce(&mut O) -> *mut [T],
) -> (*mut [T], Owner) {
    /// Unlike a `Box`, it can be moved while pointers into it are in use.
    struct Settled<O>(NonNull<O>);
    // SAFETY: it owns the value, as a `Box` would.
    unsafe impl<O: Send> Send for Settled<O> {}
    impl<O> Drop for Settled<O> {
        fn drop(&mut self) {
            // SAFETY: the pointer came from a `Box`, and nothing uses the elements any more.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
    let mut settled = Settled(NonNull::from(Box::leak(Box::new(owner))));
    // SAFETY: nothing else refers to the owner, and nothing does again until it is dropped.
    let elements = find(unsafe { settled.0.as_mut() });
    (elements, Owner::Program(Mutex::new(Some(Box::new(settled) as Box<dyn Any + Send>))))
}

impl Context {
    /// A buffer over the elements of `owner`, such as a `Vec`. A device that cannot use them in place
    /// gets an upload; [`Buffer::is_in_place`] tells which. A buffer that is in place can be
    /// [viewed](Buffer::view), and a swap to a build that would have to copy it is refused.
    ///
    /// The owner is dropped, on any thread, once the buffer has been dropped and its work has ended.
    pub fn import<T: Element>(&self, owner: impl AsMut<[T]> + Send + 'static) -> Result<Buffer<T>> {
        let (elements, owner) = settle(owner, |owner| owner.as_mut());
        // SAFETY: the owner has lent its elements exclusively, for as long as it is left alone.
        unsafe { self.in_place_or_uploaded(elements, owner, false) }
    }

    /// [`import`](Self::import), for elements that are only read, such as those of an `Arc<[T]>`. A swap
    /// to a build that cannot use them in place copies them, with a warning.
    pub fn import_frozen<T: Element>(
        &self,
        owner: impl AsRef<[T]> + Send + 'static,
    ) -> Result<Frozen<T>> {
        let (elements, owner) =
            settle(owner, |owner| std::ptr::from_ref(owner.as_ref()).cast_mut());
        // SAFETY: the owner has lent its elements for reading, and the buffer is frozen at once.
        unsafe { self.in_place_or_uploaded(elements, owner, true) }?.freeze()
    }

    /// [`import_frozen`](Self::import_frozen), for these bytes of a file. An isolated backend on the CPU
    /// maps the file too. Bytes that do not start at a multiple of the element's size are uploaded.
    pub fn map_file<T: Element>(
        &self,
        file: &MappedFile,
        bytes: Range<usize>,
    ) -> Result<Frozen<T>> {
        let part = file
            .get(bytes.clone())
            .filter(|part| part.len() % size_of::<T>() == 0)
            .ok_or_else(|| {
                let message =
                    format!("the bytes {bytes:?} are no whole number of {} in {file:?}", T::TYPE);
                Error::invalid(message, "correct the range, or check that the file is whole")
            })?;
        let elements = std::ptr::slice_from_raw_parts_mut(
            part.as_ptr().cast_mut().cast(),
            part.len() / size_of::<T>(),
        );
        // SAFETY: the mapping keeps the bytes, which do not change, and the buffer is frozen at once.
        unsafe { self.in_place_or_uploaded(elements, Owner::File(file.0.clone()), true) }?.freeze()
    }

    /// A buffer over `len` elements that another library has at `address` on this device: a pointer on the
    /// CPU, and a `CUdeviceptr` with CUDA. It never copies, and fails with
    /// [`Code::UNSUPPORTED`](crate::Code) where it would have to. `owner` is dropped as in
    /// [`import`](Self::import).
    ///
    /// # Safety
    ///
    /// The elements must be initialized, and must stay valid until `owner` is dropped. While any call or
    /// queued work uses the buffer, they may be used only as the borrows in that call allow.
    pub unsafe fn import_raw<T: Element>(
        &self,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Buffer<T>> {
        let size = len.checked_mul(size_of::<T>()).filter(|&size| isize::try_from(size).is_ok());
        if size == Some(0) {
            return self.alloc(0);
        }
        let Some(size) =
            size.filter(|_| address != 0 && address.is_multiple_of(size_of::<T>() as u64))
        else {
            let message = format!("{len} elements of {} cannot be at {address:#x}", T::TYPE);
            return Err(Error::invalid(
                message,
                "pass an aligned address, and the length in elements",
            ));
        };
        let is_in_host = Space::of(&self.device().facts()) == Space::Host;
        let owner = settle(owner, |_| std::ptr::from_mut::<[T]>(&mut [])).1;
        let memory =
            Arc::new(ForeignMemory { address, size, is_in_host, is_constant: false, owner });
        Ok(Buffer::of(self.bay().import_buffer(self.device(), &memory)?, self, len))
    }

    /// # Safety
    ///
    /// `owner` must keep the elements valid. Nothing else may write to them, nor use them at all unless
    /// they are `constant`. They need not be aligned.
    unsafe fn in_place_or_uploaded<T: Element>(
        &self,
        elements: *mut [T],
        owner: Owner,
        is_constant: bool,
    ) -> Result<Buffer<T>> {
        let (first, len, size) =
            (elements.cast::<T>(), elements.len(), elements.len() * size_of::<T>());
        let address = first.expose_provenance() as u64;
        let memory =
            Arc::new(ForeignMemory { address, size, is_in_host: true, is_constant, owner });
        if len > 0 && first.is_aligned() {
            match self.bay().import_buffer(self.device(), &memory) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                imported => return Ok(Buffer::of(imported?, self, len)),
            }
        }
        let (stream, buffer) = (self.create_stream()?, self.alloc::<T>(len)?);
        // SAFETY: the caller's promise, and `memory` has the owner until this function returns.
        let bytes = unsafe { std::slice::from_raw_parts(first.cast(), size) };
        self.bay().upload(stream.queue(), bytes, buffer.slice(..)?.region)?;
        Ok(buffer)
    }
}

impl<T: Element> Buffer<T> {
    /// Whether the device works on the program's own memory, or on a mapped file, with no copy.
    pub fn is_in_place(&self) -> bool {
        self.allocation.cell.is_in_place()
    }
}
