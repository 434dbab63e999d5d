//! Hardware that OpenCL offers too stays with the backend that was written for it.

use hotbay::{Criteria, DeviceKind, Language};
use hotbay_test_support::{Fixture, Ran, built_library};
use serde_json::json;

use crate::{host, on_a_small_gpu, site_with};

#[test]
#[ignore = "needs PoCL"]
fn an_opencl_cpu_is_chosen_only_for_what_it_alone_can_do() {
    let site = site_with(json!({}));
    site.install("libhotbay_cpu.so", &std::fs::read(built_library("hotbay_cpu")).unwrap());
    let (host, _) = host(&site);
    let all = host.accelerators();
    let cpus = all.by_kind(DeviceKind::Cpu);
    assert_eq!(cpus.iter().map(|one| one.id()).collect::<Vec<_>>(), ["cpu:0", "opencl:0"]);
    assert!(cpus[1].facts().priority < cpus[0].facts().priority, "it is not by the alphabet");
    assert_eq!(all.best().unwrap(), cpus[0]);
    assert_eq!(all.select(&Criteria::new().language(Language::OPENCL_C)).unwrap(), cpus[1]);
}

#[test]
#[ignore = "needs PoCL"]
fn an_opencl_gpu_beats_the_cpu_and_yields_to_its_vendors_backend() {
    let site = site_with(json!({}));
    let doctor = || Ran::of(&mut on_a_small_gpu(&site, &["doctor"])).exits(0).stdout;
    let ranked = || {
        let devices = Ran::of(&mut on_a_small_gpu(&site, &["devices", "--json"])).exits(0).json();
        devices.as_array().unwrap().iter().map(|device| device["id"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(ranked(), ["opencl:0", "cpu:0"]);

    let card = json!([{ "kind": "gpu", "pci_address": "0000:3b:00.0" }]);
    let vendor = Fixture::gpu(1).manifest("id", json!("vendor")).script("devices", card);
    site.install("libvendor.so", &vendor.bytes());
    assert_eq!(ranked(), ["vendor:0", "opencl:0", "cpu:0"]);
    let words = doctor();
    assert!(words.contains("the same hardware as vendor:0"), "{words}");
}
