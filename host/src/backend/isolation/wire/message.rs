//! The messages on the socket.
//!
//! The host numbers every buffer, block, kernel and stream itself, so those numbers outlive a
//! worker. A device goes by the handle that the present worker has listed. No address is ever sent.

use std::ffi::OsString;
use std::ops::Range;

use hotbay_plugin_api::{KernelSource, MemoryKind, abi};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::backend::frame::PlanTerms;
use crate::backend::handles::{DeviceHandle, Place};
use crate::catalog::Sibling;
use crate::definition::SentBound;
use crate::error::SentError;

/// The most JSON, and the most raw bytes, that the host takes in one message.
pub(crate) const LONGEST_REPORT: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum ToWorker {
    /// The worker answers with a `Reply` of this number. Calls run side by side.
    Call(u64, Request),
    /// Asks the lifecycle step of this call to give up.
    Cancel(u64),
    /// The host has written this entry, and no thread is attending to its lane.
    Attend(Point),
    /// The timed events at these points will not be asked about, even if they are yet to be recorded.
    Forget(Vec<Point>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromWorker {
    Reply(u64, Result<Value, SentError>),
    Log(abi::LogLevel, String),
    /// The backend has lost a device, so the worker is of no more use.
    DeviceLost(SentError),
}

/// Each says what it is answered with, unless that is nothing.
#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// The first call, which comes with the lifeline. The answer is [`Offers`].
    Load(Load),
    /// Answered with the warnings.
    Initialize(String),
    Start,
    Stop,
    Reconfigure(String),
    /// Destroys the instance. The host then ends the worker.
    Destroy,

    /// Answered with the listing.
    Devices,
    /// Answered with the report.
    Health(DeviceHandle),
    /// Answered with the figures.
    Metrics,
    /// Answered with a number of bytes, as is the next.
    FreeMemory(DeviceHandle),
    PoolLimit(DeviceHandle),
    TrimPool(DeviceHandle),
    /// Whether the device can run the op that these words of a lane would hold.
    Supports(DeviceHandle, Vec<u64>),

    /// Answered with the [`Way`] for this kind of memory, or with null if the device has none.
    FindWay(DeviceHandle, #[serde(with = "kind")] MemoryKind),
    /// Makes a block of this size on the device. Its descriptor comes with the reply.
    CreateBlock(DeviceHandle, usize),
    /// Maps the block whose descriptor comes with it. A block of host memory has no device.
    Map {
        block: u64,
        size: usize,
        device: Option<DeviceHandle>,
    },
    /// Maps a file, or a block of another backend's, whose descriptor comes with it.
    MapReadOnly {
        block: u64,
        size: usize,
    },
    Unmap(u64),
    /// Gives up the right to write to any block, or takes it back.
    Protect {
        is_writable: bool,
    },
    /// Fills the page tables for these bytes of a block, so that the first pass over them is as quick
    /// as the next.
    Populate(u64, Vec<Range<usize>>),
    /// Makes these ranges of these blocks read-only, ahead of the frozen buffers that lie there.
    Freeze(Vec<(u64, Range<usize>)>),
    /// Makes buffers in blocks that are mapped. Each replaces any buffer that has its number.
    Place(Vec<Placement>),
    /// Makes a buffer in the backend's own memory.
    Alloc {
        buffer: u64,
        shape: BufferShape,
        zeroed: bool,
    },
    /// Fills a buffer with zeros, and waits.
    Zero(u64),
    /// Numbers that the worker does not know are passed over.
    Free(Vec<u64>),
    /// The bytes come with it. No queued work conflicts with it, or with the next.
    Upload(Place),
    /// This many bytes come with the reply.
    Download(Place, usize),

    /// The code comes with it.
    Compile {
        kernel: u64,
        device: DeviceHandle,
        source: KernelSource,
    },
    DestroyKernel(u64),
    /// The lane's descriptor comes with it.
    CreateStream(u64, DeviceHandle),
    DestroyStream(u64),
    /// Answered with the nanoseconds from one timed event to another.
    Elapsed(Point, Point),

    /// Makes the plan of this number.
    Prepare(u64, PlanTerms),
    /// Calls the plan of this number, and is answered when the work has ended.
    Run(u64, SentCall),
    Release(u64),
}

/// A call of a named op, each of whose operands starts in a block at an offset.
pub(crate) type SentCall = SentBound<(u64, usize)>;

impl Request {
    /// What a worker was doing that took too long over it.
    pub(crate) fn activity(&self) -> &'static str {
        match self {
            Self::Load(_) => "loading",
            Self::Initialize(_) => "initializing",
            Self::Start => "starting",
            Self::Stop => "stopping",
            Self::Reconfigure(_) => "reconfiguring",
            Self::Destroy => "unloading",
            Self::Health(_) => "on its health check",
            Self::Compile { .. } => "compiling a kernel",
            Self::Run(..) => "on a named op",
            _ => "on a call",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Load {
    pub(crate) id: String,
    /// The private copy, whose name need not be UTF-8. The built-in CPU backend has none.
    pub(crate) file: Option<OsString>,
    pub(crate) siblings: Vec<Sibling>,
    /// The levels that the host logs.
    pub(crate) log_levels: Vec<abi::LogLevel>,
}

/// What a worker that has loaded its plugin says about itself.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Offers {
    pub(crate) has_import: bool,
    pub(crate) has_shared_memory: bool,
    pub(crate) has_named_ops: bool,
}

/// How a device comes to use one kind of memory that the host owns.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Way {
    /// It imports host memory. `is_native` says that it lends out the host's addresses, so that the
    /// host can lend out its own instead.
    Import { is_native: bool },
    /// It adopts host memory, as if from an earlier generation that got it from `malloc` or `mmap`.
    Adopt { is_native: bool, is_from_malloc: bool },
    /// It imports from blocks of its own memory, whose sizes are multiples of this.
    Share { granularity: usize },
}

impl Way {
    pub(crate) fn is_in_host(self) -> bool {
        !matches!(self, Self::Share { .. })
    }

    pub(crate) fn is_native(self) -> bool {
        matches!(self, Self::Import { is_native: true } | Self::Adopt { is_native: true, .. })
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct BufferShape {
    pub(crate) device: DeviceHandle,
    pub(crate) size: usize,
    #[serde(with = "kind")]
    pub(crate) kind: MemoryKind,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) buffer: u64,
    pub(crate) shape: BufferShape,
    pub(crate) block: u64,
    pub(crate) offset: usize,
    pub(crate) way: Way,
    /// An earlier worker had it, so it is taken even past the backend's memory limit.
    pub(crate) is_existing: bool,
    /// Its pages are its own, and are to be read-only.
    pub(crate) is_frozen: bool,
}

/// The place just after one entry of one stream's lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Point {
    pub(crate) stream: u64,
    pub(crate) number: u64,
}

/// A kind of memory travels as the ABI's constant.
mod kind {
    use hotbay_plugin_api::MemoryKind;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(kind: &MemoryKind, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_u32(kind.code())
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<MemoryKind, D::Error> {
        let code = u32::deserialize(from)?;
        let kinds = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Unified];
        kinds.into_iter().find(|kind| kind.code() == code).ok_or_else(|| D::Error::custom(code))
    }
}
