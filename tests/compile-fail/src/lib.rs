//! Misuse that the compiler must refuse, because the soundness of the host or the SDK rests on it.
//!
//! Each case becomes two doctests, which differ only in the case's `allowed` and `refused` lines.
//! The first must compile, so the second cannot be failing for some other reason. Stable rustdoc
//! ignores the expected error code; `.ci/run` runs the cases again with a rustdoc that checks it.

#[cfg(doctest)]
mod must_not_compile;
