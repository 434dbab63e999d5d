//! The CUDA plugin, through the real host and the real command, on the simulated driver.
//!
//! Tests in modules called `needs_nvidia` need NVIDIA's files, and `.ci/cuda` runs them.

#![cfg(target_os = "linux")]

mod any_gpu;
mod bad_builds;
mod failing_cublas;
mod failing_devices;
mod false_claims;
mod ignored_settings;
mod memory_pressure;
mod misplaced_libraries;
mod misplaced_ops;
mod missing_libraries;
mod needless_calls;
mod needless_contexts;
mod rig;
mod slow_kernels;
mod slow_work;
mod unusable_drivers;
mod wrong_signatures;
