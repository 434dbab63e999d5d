//! The SDK as text, so that `hotbay new` needs neither a checkout nor a published crate.

/// The version of this crate.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The contents of `hotbay.h`.
pub const HEADER: &str = include_str!("../include/hotbay.h");

/// The contents of `hotbay_op.h`.
pub const OP_HEADER: &str = include_str!("../include/hotbay_op.h");

/// The path, from the package's root, and the contents of each source file of this crate.
pub const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// The `Cargo.toml` of a copy of [`FILES`], in which `@VERSION@` stands for [`VERSION`].
pub const CARGO_TOML: &str = include_str!("../standalone.toml");
