//! hotbay's OpenCL backend, as a plugin file.
//!
//! It builds with no OpenCL installed, opens the system's ICD loader at run time, and calls only
//! what OpenCL 1.2 has.

// Each group of modules uses only itself and the groups above it.
mod config;

// The driver's objects.
mod discovery;
mod driver;
mod ledger;
mod probe;
mod program;
mod signals;

// The backend's own parts.
mod backend;
mod buffer;
mod built_in;
mod device;
mod loops;
mod selection;
mod stream;

// The SDK's traits, which no module imports.
mod kernels;
mod lifecycle;
mod memory;
mod ops;
mod streams;

hotbay_plugin_api::export!(backend::OpenCl);
