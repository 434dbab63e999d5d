//! Tests that hold on any GPU. `scripts/gpu-check` runs them on a real one.

mod foreign_contexts;
mod misordered_work;
mod swap_under_load;
mod wrong_answers;
mod wrong_kernels;
