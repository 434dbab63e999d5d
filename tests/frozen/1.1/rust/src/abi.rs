//! Each file is as the SDK had it.

#[path = "../../../1.0/rust/src/abi/base.rs"]
mod base;
#[path = "../../../1.0/rust/src/abi/device.rs"]
mod device;

mod call;
mod fence;
mod import;
mod pool;
mod threads;

pub use base::*;
pub use call::*;
pub use device::*;
pub use fence::*;
pub use import::*;
pub use pool::*;
pub use threads::*;
