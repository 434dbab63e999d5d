//! hotbay's CUDA backend, as a plugin file.

#![forbid(unsafe_code)]

hotbay_plugin_api::export!(hotbay_cuda_backend::Cuda);
