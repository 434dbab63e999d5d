//! The ABI types that hotbay 1.1 added, on those of 1.0. The draft table `hotbay.shared/0` is left out.

pub mod abi;
