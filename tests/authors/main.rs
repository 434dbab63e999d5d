//! What a third-party author meets: the header, `hotbay new`, `check` and `install`, the manual, old
//! builds and the release archive. `.ci/authors` runs the ignored tests.

mod builds;

mod bad_install;
mod blind_debuggers;
mod broken_backends;
mod broken_ops;
mod circular_imports;
mod cpp_backends;
mod first_backend;
mod first_op;
mod given_up_memory;
mod mixed_builds;
mod old_builds;
mod old_builds_1_1;
mod stale_header;
mod stale_manual;
mod unpacked_release;
