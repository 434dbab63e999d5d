//! Stands in for the crate of this name, so that cust builds with no CUDA toolkit.

/// Links nothing: the backend defines the driver's functions, and finds the driver at run time.
pub fn include_cuda() {}
