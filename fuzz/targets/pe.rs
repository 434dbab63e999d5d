//! Feeds a file to the reader of Windows' libraries.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| hotbay::fuzz_windows_library(input));
