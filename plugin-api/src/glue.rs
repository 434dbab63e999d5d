//! Fills the C tables from a backend's traits. All of the boundary's `unsafe` lives here.
//!
//! Every `extern "C"` function in this module relies on the contract of its table entry in
//! [`abi`]: that is what "the ABI's contract" means in the safety comments. An instance is a boxed
//! `OnceLock` of the backend, and every other handle is the address of a boxed value of the backend's.

mod boundary;
mod call;
mod device;
mod handover;
mod import;
mod kernel;
mod lifecycle;
mod ops;

use std::marker::PhantomData;

use abi_stable::StableAbi;
use abi_stable::type_layout::TypeLayout;

pub(crate) use boundary::{slice, span};

use crate::{
    Backend, Handover, Import, Kernels, NamedOps, Native, Ops, SharedMemory, Threads, abi,
};

/// The optional traits that a backend implements. Each method compiles only if it does.
pub struct Interfaces<B> {
    ops: Option<&'static abi::OpsTable>,
    kernels: Option<&'static abi::KernelTable>,
    handover: Option<&'static abi::HandoverTable>,
    native: Option<&'static abi::NativeTable>,
    import: Option<&'static abi::ImportTable>,
    shared: Option<&'static abi::SharedTable>,
    call: Option<&'static abi::CallTable>,
    threads: Option<&'static abi::ThreadsTable>,
    backend: PhantomData<fn() -> B>,
}

impl<B: Backend> Interfaces<B> {
    /// None of them.
    pub const fn new() -> Self {
        Self {
            ops: None,
            kernels: None,
            handover: None,
            native: None,
            import: None,
            shared: None,
            call: None,
            threads: None,
            backend: PhantomData,
        }
    }

    /// Adds [`Ops`].
    pub const fn ops(self) -> Self
    where
        B: Ops,
    {
        Self { ops: Some(&const { ops::table::<B>() }), ..self }
    }

    /// Adds [`Kernels`].
    pub const fn kernels(self) -> Self
    where
        B: Kernels,
    {
        Self { kernels: Some(&const { kernel::table::<B>() }), ..self }
    }

    /// Adds [`Handover`].
    pub const fn handover(self) -> Self
    where
        B: Handover,
    {
        Self { handover: Some(&const { handover::table::<B>() }), ..self }
    }

    /// Adds [`Native`].
    pub const fn native(self) -> Self
    where
        B: Native,
    {
        Self { native: Some(&const { device::native_table::<B>() }), ..self }
    }

    /// Adds [`Import`].
    pub const fn import(self) -> Self
    where
        B: Import,
    {
        Self { import: Some(&const { import::table::<B>() }), ..self }
    }

    /// Adds [`NamedOps`]. The backend needs [`Native`] too, by which its operands are lent.
    pub const fn named_ops(self) -> Self
    where
        B: NamedOps,
    {
        Self { call: Some(&const { call::table::<B>() }), ..self }
    }

    /// Adds [`Threads`].
    pub const fn threads(self) -> Self
    where
        B: Threads,
    {
        Self { threads: Some(&const { call::threads_table::<B>() }), ..self }
    }

    /// Adds [`Import`] and the draft [`SharedMemory`].
    pub const fn shared_memory(self) -> Self
    where
        B: SharedMemory,
    {
        Self { shared: Some(&const { import::shared_table::<B>() }), ..self.import() }
    }
}

impl<B> std::fmt::Debug for Interfaces<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Interfaces").finish_non_exhaustive()
    }
}

impl<B: Backend> Default for Interfaces<B> {
    fn default() -> Self {
        Self::new()
    }
}

/// The entry point of a backend that is compiled into the program.
///
/// Unlike [`export!`](crate::export), it leaves the program's logging, panic hook and
/// thread-locals alone.
#[doc(hidden)]
pub fn entry_point<B: Backend>() -> abi::Query {
    query::<B, false>
}

/// A table, its size and its layout.
type Found = (*const (), usize, *const TypeLayout);

fn find<B: Backend, const OWN_IMAGE: bool>(name: &[u8]) -> Option<Found> {
    fn found<T: StableAbi>(table: &'static T) -> Found {
        (std::ptr::from_ref(table).cast(), size_of::<T>(), T::LAYOUT)
    }
    match std::str::from_utf8(name).ok()? {
        abi::LIFECYCLE_INTERFACE => Some(found(&const { lifecycle::table::<B, OWN_IMAGE>() })),
        abi::DEVICE_INTERFACE => Some(found(&const { device::table::<B>() })),
        abi::FENCE_INTERFACE => Some(found(&const { device::fence_table::<B>() })),
        abi::POOL_INTERFACE => Some(found(&const { device::pool_table::<B>() })),
        abi::OPS_INTERFACE => B::INTERFACES.ops.map(found),
        abi::KERNEL_INTERFACE => B::INTERFACES.kernels.map(found),
        abi::HANDOVER_INTERFACE => B::INTERFACES.handover.map(found),
        abi::NATIVE_INTERFACE => B::INTERFACES.native.map(found),
        abi::IMPORT_INTERFACE => B::INTERFACES.import.map(found),
        abi::SHARED_INTERFACE => B::INTERFACES.shared.map(found),
        abi::CALL_INTERFACE => B::INTERFACES.call.map(found),
        abi::THREADS_INTERFACE => B::INTERFACES.threads.map(found),
        abi::LAYOUT_INTERFACE => {
            let table: &'static _ = &const { abi::LayoutTable { layout: layout::<B, OWN_IMAGE> } };
            Some((std::ptr::from_ref(table).cast(), size_of_val(table), std::ptr::null()))
        }
        _ => None,
    }
}

pub(crate) unsafe extern "C" fn query<B: Backend, const OWN_IMAGE: bool>(
    name: abi::Bytes,
    size: *mut u64,
) -> *const () {
    // SAFETY: by the ABI's contract `name` is borrowed for the call, and `size` is null or valid.
    match unsafe { (find::<B, OWN_IMAGE>(name.as_slice()), size.as_mut()) } {
        (Some((table, bytes, _)), Some(size)) => {
            *size = bytes as u64;
            table
        }
        _ => std::ptr::null(),
    }
}

unsafe extern "C" fn layout<B: Backend, const OWN_IMAGE: bool>(name: abi::Bytes) -> *const () {
    // SAFETY: by the ABI's contract `name` is borrowed for the call.
    let name = unsafe { name.as_slice() };
    find::<B, OWN_IMAGE>(name).map_or(std::ptr::null(), |(_, _, layout)| layout.cast())
}
