//! Has a worker lie to the host, on its socket and in its lanes.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| hotbay::fuzz_worker_protocol(input));
