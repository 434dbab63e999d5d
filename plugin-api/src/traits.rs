//! What a backend's author implements.

mod backend;
mod device;
mod handover;
mod import;
mod kernel;
mod named;
mod ops;

pub use backend::{Backend, Cancel};
pub use device::{AllocRequest, Devices, HostAddress, Memory, Native, Progress, Span, Streams};
pub use handover::{Allocation, Handover, HostHandover, Offer, Ownership};
pub use import::{Foreign, Import, Mapping, SharedMemory};
pub use kernel::{Arg, Args, Kernels, Launch};
pub use named::{NamedOps, OpPlugin, PlanRequest, Threads};
pub use ops::{Axpy, Binary, Matmul, Matrix, Op, Ops, Reduce};
