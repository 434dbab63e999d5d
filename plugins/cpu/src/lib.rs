//! hotbay's CPU backend, as a plugin file.

#![forbid(unsafe_code)]

hotbay_plugin_api::export!(hotbay_cpu_backend::Cpu);
