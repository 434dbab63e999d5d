//! The libraries of NVIDIA's toolkit, which the backend can do without, and where they are.

pub(crate) mod cublas;
mod headers;
pub(crate) mod nvrtc;
pub(crate) mod search;
