//! PoCL has LLVM install handlers for most signals.

use hotbay_test_support::in_own_process;
use serde_json::json;

use crate::{host, site_with};

fn handlers() -> Vec<(i32, usize)> {
    // SAFETY: zeros are a valid `sigaction`, and the call only reads the signal's action.
    let of = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        (signal, action.sa_sigaction)
    };
    (1..32).map(of).collect()
}

#[test]
#[ignore = "needs PoCL"]
fn the_program_keeps_its_handlers_through_a_start_a_compile_and_a_swap() {
    in_own_process(|| {
        extern "C" fn own(_: i32) {}
        for signal in [libc::SIGUSR1, libc::SIGUSR2, libc::SIGTERM, libc::SIGFPE] {
            // SAFETY: the handler does nothing.
            unsafe { libc::signal(signal, own as *const () as usize) };
        }
        let (before, site) = (handlers(), site_with(json!({})));
        let (host, _) = host(&site);
        let stream = hotbay_test_support::stream_on(&host, "opencl:0");
        // No cache has this kernel.
        let body = format!("out = {}", std::process::id());
        let kernel = crate::compile(&stream, &hotbay::KernelSource::map(body).output::<u32>("out"));
        let mut out = stream.alloc::<u32>(1).unwrap();
        stream.run(&kernel.unwrap(), 1, hotbay::args![&mut out]).unwrap();
        host.reload("opencl").unwrap();
        assert_eq!(
            (stream.download(&out).unwrap(), handlers()),
            (vec![std::process::id()], before)
        );
    });
}
