//! hotbay's CUDA backend, which `hotbay-cuda` exports as a plugin file, and [`discovery`].
//!
//! It builds with no CUDA toolkit and opens NVIDIA's libraries at run time. To that end it
//! defines the `cu*` functions that it calls, so a program that links this crate must not link
//! the driver too. Loading the plugin has no such limit.

// Each group of modules uses only itself and the groups above it.
mod config;
mod loader;
mod version;

// NVIDIA's libraries.
mod driver;
mod toolkit;

pub mod discovery;

// The backend's own parts.
mod backend;
mod blas;
mod buffer;
mod built_in;
mod compiler;
mod gpu;
mod loops;
mod pool;
mod portable;
mod selection;
mod shared;
mod stream;

// The SDK's traits, which no module imports.
mod devices;
mod import;
mod kernels;
mod lifecycle;
mod memory;
mod ops;
mod streams;

pub use backend::Cuda;
pub use config::Config;
