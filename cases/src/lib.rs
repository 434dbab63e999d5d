//! The cases by which hotbay judges built-in ops, and the operands of named ones. The trial, the health checks and
//! `hotbay check` all draw on them.
//!
//! A [`Case`] describes one call. A [`Problem`] is the bytes of its operands, and the judge of what
//! they hold afterwards. Nothing here calls a backend.
//!
//! This is a crate of its own so that a debug build can optimize it. Its API is no promise.

#![forbid(unsafe_code)]

// Each uses only those above it.
mod random;

pub mod number;
mod product;

mod case;

mod exact;
mod real;
mod strided;
mod suite;

mod problem;

pub use case::{Case, Shape, Types, Values};
pub use problem::{Operand, Problem};
pub use product::{Product, Scale};
pub use random::noise;
pub use strided::Strided;
pub use suite::{NARROW_PRODUCT, exact_cases, large_product, random_case, real_cases};

/// A byte that makes a NaN in every floating-point type, so that reading it spoils a result.
pub const POISON: u8 = 0xff;
/// The byte round an output. It differs from [`POISON`], so that copying past an end shows.
pub const FENCE: u8 = 0xa5;
