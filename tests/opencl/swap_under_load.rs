//! A swap must fail no call and move no byte, and the old code must leave while the driver stays.

use hotbay::{Buffer, Grid, KernelSource, Language, Stream, args};
use hotbay_test_support::{Traffic, stream_on};
use serde_json::json;

use crate::{FILE, compile, host, plugin, site_with};

fn handle(stream: &Stream, buffer: &Buffer<u32>) -> u64 {
    // SAFETY: the handle is only compared.
    unsafe { stream.lease(args![buffer], |lease| lease.handle(0).0) }.unwrap()
}

#[test]
#[ignore = "needs PoCL"]
fn traffic_buffers_and_kernels_survive_swaps() {
    let site = site_with(json!({}));
    let (host, mut events) = host(&site);
    let stream = stream_on(&host, "opencl:0");
    let code = "__kernel void bump(__global uint *x) { x[get_global_id(0)] += 1; }";
    let bump = KernelSource::native(Language::OPENCL_C, "bump", code).in_out::<u32>("x");
    let bump = compile(&stream, &bump).unwrap();
    let mut kept = stream.alloc_zeroed::<u32>(1 << 14).unwrap();
    let before = handle(&stream, &kept);

    let traffic = Traffic::on(&host, "opencl:0");
    for build in 1..=2 {
        site.install(FILE, &[plugin(), vec![0; build]].concat());
        let swap = events.expect("swapped");
        assert!(swap["bytes_copied"] == 0 && swap["buffers"].as_u64() >= Some(7), "{swap}");
        events.expect_state("unloaded");
        stream.launch(&bump, Grid::new([1 << 8, 1, 1], [64, 1, 1]), args![&mut kept]).unwrap();
        traffic.goes_on();
    }
    traffic.finish();

    assert_eq!(handle(&stream, &kept), before);
    assert!(stream.download(&kept).unwrap().iter().all(|&value| value == 2));
    let status = &host.status().plugins[0];
    assert_eq!((status.swaps, status.retained), (2, 0));
}
