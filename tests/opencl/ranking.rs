//! A processor that OpenCL offers too stays with the CPU backend.

use hotbay::{Criteria, DeviceKind, Language};
use hotbay_test_support::built_library;
use serde_json::json;

use crate::{host, site_with};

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
