//! Tests that hold on any GPU. `scripts/gpu-check` runs them on a real one.

mod broken_captures;
mod faulting_workers;
mod foreign_contexts;
mod misordered_work;
mod missing_headers;
mod risky_swaps;
mod swap_under_load;
mod wrong_answers;
mod wrong_kernels;
mod wrong_packs;
