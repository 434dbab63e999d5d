//! The OpenCL plugin, through the real host and the real command.
//!
//! The ignored tests need PoCL, and `.ci/opencl` runs them.

#![cfg(target_os = "linux")]

mod failing_devices;
mod false_claims;
mod missing_driver;
mod native_kernels;
mod ranking;
mod slow_work;
mod stolen_signals;
mod swap_under_load;
mod wrong_answers;

use std::process::Command;
use std::sync::Mutex;

use hotbay::{Host, Kernel, KernelSource, Result, Stream};
use hotbay_test_support::{Events, Ran, Site, built_library};
use serde_json::{Value, json};

const FILE: &str = "libhotbay_opencl.so";

fn plugin() -> Vec<u8> {
    std::fs::read(built_library("hotbay_opencl")).unwrap()
}

/// With the plugin, and these settings for it. PoCL may need a while on a busy machine.
fn site_with(config: Value) -> Site {
    let site = Site::new();
    site.install(FILE, &plugin());
    site.configure(
        json!({ "timeout_seconds": 110, "plugins": { "opencl": { "config": config } } }),
    );
    site
}

/// A host in this process, whose `opencl:0` runs.
fn host(site: &Site) -> (Host, Events) {
    // PoCL shows no device to one thread while another is starting it.
    static STARTING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = STARTING.lock();
    let (host, events) = site.host();
    host.accelerators().by_id("opencl:0").unwrap();
    (host, events)
}

/// The command, to which PoCL's device looks as `small_gpu.c` says.
fn on_a_small_gpu(site: &Site, args: &[&str]) -> Command {
    std::fs::write(site.path("gpu.c"), include_str!("small_gpu.c")).unwrap();
    let build = "-shared -fPIC -o libgpu.so gpu.c -Wl,--no-as-needed -l:libOpenCL.so.1 -ldl";
    Ran::of(Command::new("cc").args(build.split(' ')).current_dir(site.path(""))).exits(0);
    let mut command = site.command(args);
    command
        .env("OPENCL_DYLIB_PATH", site.path("libgpu.so"))
        .env("SMALL_GPU_SWITCHES", site.path(""));
    command
}

fn compile(stream: &Stream, source: &KernelSource) -> Result<Kernel> {
    // SAFETY: these tests' kernels stay inside their buffers.
    unsafe { stream.context().compile(source) }
}
