//! The calls that every [`Instance`] takes. [`Local`](crate::backend::local::Local) describes them.

use std::collections::BTreeMap;
use std::time::Duration;

use hotbay_plugin_api::{HealthReport, KernelSource, MemoryKind};

use super::{Home, Instance, forward, if_isolated};
use crate::backend::command::{Command, Op, OpKind, Types, smallest};
use crate::backend::handles::{
    BufferHandle, DeviceHandle, EventHandle, KernelHandle, Place, StreamHandle,
};
#[cfg(unix)]
use crate::backend::isolation::Loan;
use crate::backend::local::Allocation;
use crate::backend::reports::ListedDevice;
use crate::error::{Error, Result};
use crate::time_limit::Cancel;

/// One buffer as its instance described it. It can be filled again without allocating.
#[derive(Default)]
pub(crate) struct Description {
    allocation: Allocation,
    /// It stands in place of `allocation` if the instance was isolated.
    #[cfg(unix)]
    loan: Option<Loan>,
}

macro_rules! forwarded {
    ($(fn $method:ident($($name:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline]
        pub(crate) fn $method(&self, $($name: $type),*) $(-> $result)? {
            forward!(self.$method($($name),*))
        }
    )*};
}

impl Instance {
    forwarded! {
        fn initialize(config: &str, flag: &Cancel) -> Result<Vec<Error>>;
        fn start(flag: &Cancel) -> Result<()>;
        fn reconfigure(config: &str) -> Result<()>;
        fn health(device: DeviceHandle) -> Result<HealthReport>;
        fn metrics() -> Result<BTreeMap<String, f64>>;
        fn devices() -> Result<Vec<ListedDevice>>;
        fn supports_op(device: DeviceHandle, op: Op<Place>) -> bool;

        fn free_memory(device: DeviceHandle) -> Result<u64>;
        fn trim_pool(device: DeviceHandle) -> Result<()>;
        fn alloc(device: DeviceHandle, size: usize, kind: MemoryKind, zeroed: bool) -> Result<BufferHandle>;
        fn host_address(buffer: BufferHandle) -> Result<u64>;
        fn upload(stream: StreamHandle, from: &[u8], to: Place) -> Result<()>;
        fn download(stream: StreamHandle, from: Place, to: &mut [u8]) -> Result<()>;
        fn commit(buffers: &[BufferHandle], owned: bool);

        fn create_stream(device: DeviceHandle) -> Result<StreamHandle>;
        fn wait_stream(stream: StreamHandle, timeout: Duration) -> Result<bool>;
        fn order_after(stream: StreamHandle, event: EventHandle) -> Result<()>;
        fn record(stream: StreamHandle) -> Result<EventHandle>;
        fn record_fence(stream: StreamHandle) -> Result<EventHandle>;
        fn wait_event(event: EventHandle, timeout: Duration) -> Result<bool>;
        fn elapsed(from: EventHandle, to: EventHandle) -> Result<Duration>;
        fn compile(device: DeviceHandle, source: &KernelSource) -> Result<KernelHandle>;

        fn has_native() -> bool;
        fn enter(stream: StreamHandle) -> Result<u64>;
        fn native_address(buffer: BufferHandle) -> Result<u64>;
        fn leave(stream: StreamHandle) -> Result<()>;
    }

    /// Queues a command that is not empty.
    #[inline(always)]
    pub(crate) fn submit<B, K>(
        &self,
        stream: StreamHandle,
        command: &Command<'_, B, K>,
    ) -> Result<()>
    where
        B: Copy + Into<Place>,
        K: Copy + Into<KernelHandle>,
    {
        match &self.home {
            Home::Here(local) => local.submit(stream, command),
            // The proxy gets a copy, so that a call in this process keeps the command in registers.
            #[cfg(unix)]
            Home::Worker(proxy) => proxy.submit(stream, *command),
        }
    }

    /// Asks about an op's smallest case, which stands for the op and its types.
    pub(crate) fn supports(&self, device: DeviceHandle, kind: OpKind, types: Types) -> bool {
        smallest(kind, types).is_some_and(|op| self.supports_op(device, op))
    }

    pub(crate) fn has_handover(&self) -> bool {
        match &self.home {
            Home::Here(local) => local.has_handover(),
            #[cfg(unix)]
            Home::Worker(_) => true,
        }
    }

    /// Describes a buffer of at least `size` bytes. "Unsupported" means that it must be copied.
    #[inline]
    pub(crate) fn describe(
        &self,
        buffer: BufferHandle,
        size: usize,
        out: &mut Description,
    ) -> Result<()> {
        match &self.home {
            Home::Here(local) => local.describe(buffer, size, &mut out.allocation),
            #[cfg(unix)]
            Home::Worker(proxy) => proxy.lend(buffer).map(|loan| out.loan = Some(loan)),
        }
    }

    /// Whether this instance may be offered the buffers of `old`. No address passes from one
    /// process to another, so both must be isolated, or neither.
    pub(crate) fn can_borrow_from(&self, old: &Self) -> bool {
        self.is_isolated() == old.is_isolated()
    }

    pub(crate) fn is_isolated(&self) -> bool {
        if_isolated!(self, _ => true, else false)
    }

    /// Borrows what another instance has just described. "Unsupported" means that it must be
    /// copied.
    #[inline]
    pub(crate) fn adopt(&self, device: DeviceHandle, from: &Description) -> Result<BufferHandle> {
        match &self.home {
            Home::Here(local) => local.adopt(device, &from.allocation),
            #[cfg(unix)]
            Home::Worker(proxy) => {
                proxy.borrow(device, from.loan.as_ref().expect("an isolated instance described it"))
            }
        }
    }
}
