//! A type for each of the ABI's handles, which are all plain integers there.

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[repr(transparent)]
        pub(crate) struct $name(pub(crate) u64);
    )*};
}

handles! {
    /// A device of one instance.
    DeviceHandle;
    /// An allocation of one instance.
    BufferHandle;
    /// A stream of one instance.
    StreamHandle;
    /// An event of one instance.
    EventHandle;
    /// A compiled kernel of one instance.
    KernelHandle;
    /// A named op that one instance has prepared.
    PlanHandle;
}

/// Any handle that must be destroyed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Handle {
    Buffer(BufferHandle),
    Stream(StreamHandle),
    Event(EventHandle),
    Kernel(KernelHandle),
    Plan(PlanHandle),
}

impl Handle {
    /// The backend's number for it. Handles of different sorts may have the same number.
    pub(crate) fn number(self) -> u64 {
        match self {
            Self::Buffer(BufferHandle(number))
            | Self::Stream(StreamHandle(number))
            | Self::Event(EventHandle(number))
            | Self::Kernel(KernelHandle(number))
            | Self::Plan(PlanHandle(number)) => number,
        }
    }
}

/// A place in a buffer.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Place {
    pub(crate) buffer: BufferHandle,
    /// Bytes from the start of the buffer.
    pub(crate) offset: usize,
}
