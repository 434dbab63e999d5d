//! Which device a program gets, and why not the others. The GPUs here are simulated.

use std::fs::{self, File};
use std::time::Duration;

use hotbay::plugin_api::{self as sdk, AllocRequest, Backend, Interfaces, Progress, Span};
use hotbay::{Code, Criteria, DataType, DeviceFacts, DeviceKind, Language, OpName, Policy, State};
use hotbay_test_support::{Events, Fixture, Site, block_on, stream_on};
use serde_json::json;

use crate::{assert_mentions, code, listed};

fn zoo() -> Site {
    let site = Site::with_cpu();
    let devices = json!([
        { "kind": "other" },
        { "kind": "npu", "dedicated": true, "capabilities": { "data_types": ["f16"], "ops": ["matmul"], "languages": [], "features": ["sparse"] } },
        { "kind": "gpu", "total_memory": 9000, "compute_capability": { "major": 7, "minor": 5 } },
        { "kind": "gpu", "total_memory": 1000, "dedicated": true, "compute_capability": { "major": 8, "minor": 0 } },
        { "kind": "gpu", "total_memory": 1000, "dedicated": true, "priority": -1 },
    ]);
    site.install(
        "libgpu.so",
        &Fixture::gpu(1).script("devices", devices).script("memory_limit", json!(1 << 20)).bytes(),
    );
    site
}

#[test]
fn devices_are_ranked_and_found_by_every_key() {
    let site = zoo();
    let host = site.builder().start().unwrap();
    let all = host.accelerators();
    assert_eq!(block_on(all.best_async()).unwrap().id(), "gpu:3", "it waits for the first scan");
    let ids: Vec<_> = all.list().iter().map(|one| one.id()).collect();
    assert_eq!(ids, ["gpu:3", "gpu:2", "gpu:4", "cpu:0", "gpu:1", "gpu:0"]);
    assert_eq!((all.count(), all.by_kind(DeviceKind::Gpu).len(), all.by_index(6)), (6, 3, None));
    assert_eq!(all.by_index(3), all.by_id("cpu:0").ok());
    assert_eq!(
        [all.default(), all.best_of(DeviceKind::Npu)].map(|one| one.unwrap().id()),
        ["gpu:3", "gpu:1"]
    );
    assert!(all.by_id("gpu:9").unwrap_err().message().contains("the devices are gpu:3, gpu:2"));
    assert!(all.capabilities().has("sparse") && all.capabilities().has("f64"));
}

#[test]
fn the_operators_priority_crosses_kinds_and_changes_live() {
    let site = Site::new();
    let of_kind = |id: &str, kind: &str, priority: i32| {
        let device = json!([{ "kind": kind, "priority": priority, "pci_address": id.ends_with("gpu").then_some("0000:01:00.0") }]);
        let build = Fixture::new(1).manifest("id", json!(id)).script("devices", device);
        site.install(&format!("lib{id}.so"), &build.bytes());
    };
    for (id, kind, priority) in
        [("gpu", "gpu", 0), ("any-gpu", "gpu", -1), ("npu", "npu", 9), ("cpu", "cpu", 0)]
    {
        of_kind(id, kind, priority);
    }
    let (host, mut events) = site.host();
    for (id, priority, order) in [
        ("npu", 0, ["gpu", "any-gpu", "cpu", "npu"]),
        ("npu", 1, ["npu", "gpu", "any-gpu", "cpu"]),
        ("any-gpu", 1, ["any-gpu", "gpu", "cpu", "npu"]),
        ("gpu", -1, ["any-gpu", "cpu", "npu", "gpu"]),
    ] {
        site.configure(json!({ "plugins": { id: { "priority": priority } } }));
        host.accelerators().refresh().unwrap();
        let all = host.accelerators().list();
        assert_eq!(Vec::from_iter(all.iter().map(|it| it.plugin())), order);
        assert_eq!(host.accelerators().best().unwrap().plugin(), order[0]);
    }
    assert_eq!((events.all("fallback"), events.all("swapped")), (vec![], vec![]));

    // A device still stands in for a GPU that is down, if that is ranked above it.
    site.install(
        "libdown.so",
        &Fixture::gpu(1).manifest("id", json!("down")).fault("initialize", "no-driver").bytes(),
    );
    site.configure(json!({ "plugins": { "down": { "priority": 9 }, "cpu": { "priority": 5 } } }));
    let fallback = events.expect_where("fallback", |event| event["device"] == "cpu:0");
    assert!(fallback["reason"].as_str().unwrap().contains("no-driver"), "{fallback}");
}

#[test]
fn among_equals_the_more_capable_device_wins_whatever_its_name() {
    for id in ["acme", "zeta"] {
        let site = Site::with_cpu();
        let device = json!([{ "kind": "cpu", "capabilities": { "ops": ["add"] } }]);
        site.install(
            "libx.so",
            &Fixture::new(1).manifest("id", json!(id)).script("devices", device).bytes(),
        );
        let (host, _) = site.host();
        let ids: Vec<_> = host.accelerators().list().iter().map(|it| it.id()).collect();
        assert_eq!(ids, ["cpu:0".to_owned(), format!("{id}:0")]);
    }
}

#[test]
fn criteria_pick_a_device_and_say_why_the_others_lost() {
    let site = zoo();
    let (host, _) = site.host();
    let any = Criteria::new;
    let cases = [
        (any().min_memory(5000), "gpu:2", "gpu:3", "1000 bytes of memory, not 5000"),
        (any().min_free_memory(2 << 20), "cpu:0", "gpu:3", "bytes free"),
        (any().min_compute_capability(7, 6), "gpu:3", "gpu:2", "7.5, not 7.6"),
        (any().kind(DeviceKind::Other), "gpu:0", "cpu:0", "its kind is cpu"),
        (
            any().feature("sparse").data_type(DataType::F16).op(OpName::MATMUL),
            "gpu:1",
            "gpu:3",
            "lacks sparse",
        ),
        (
            any().data_type(DataType::F64).op(OpName::SUM).language(Language::PORTABLE),
            "gpu:3",
            "gpu:1",
            "lacks f64, sum, portable",
        ),
        (
            any().min_memory(1 << 19).prefer_dedicated(),
            "gpu:1",
            "cpu:0",
            "gpu:1 has dedicated memory",
        ),
        (any().scorer(|one| -f64::from(one.facts().priority)), "gpu:4", "gpu:3", "gpu:4 scored 1"),
        (
            any().scorer(|one| if one.kind() == DeviceKind::Gpu { f64::NAN } else { 0.0 }),
            "cpu:0",
            "gpu:2",
            "ruled it out",
        ),
    ];
    for (criteria, winner, loser, why) in cases {
        assert_eq!(host.accelerators().select(&criteria).unwrap().id(), winner, "{why}");
        let verdicts = host.accelerators().explain(&criteria);
        assert_eq!(verdicts.iter().filter(|verdict| verdict.why_not.is_none()).count(), 1);
        let lost = verdicts
            .into_iter()
            .find(|verdict| verdict.accelerator.id() == loser)
            .unwrap()
            .why_not
            .unwrap();
        assert!(lost.contains(why), "{lost}");
    }
    let error = host.accelerators().select(&any().language(Language::CUDA_C)).unwrap_err();
    assert_eq!(
        (error.code(), error.message().matches("lacks cuda-c").count()),
        (&Code::NO_DEVICE, 6)
    );
}

#[test]
fn a_gpu_that_two_backends_offer_goes_to_its_vendors_whenever_that_will_do() {
    let site = Site::new();
    let gpu = |place: &str, priority: i32, memory: u64, feature: &str| {
        json!({
            "kind": "gpu", "pci_address": place, "priority": priority, "total_memory": memory,
            "capabilities": { "features": [feature] },
        })
    };
    let both = json!([gpu("0000:3B:00.0", -1, 3000, "images"), gpu("0000:5e:00.0", -1, 1000, "")]);
    let generic = Fixture::gpu(1).manifest("id", json!("generic")).script("devices", both);
    let vendor = (Fixture::gpu(2).manifest("id", json!("vendor")))
        .script("devices", json!([gpu("0000:3b:00.0", 0, 2000, "")]))
        .fault_while(&site.path("lost"), "health", "device-lost");
    site.install("libgeneric.so", &generic.bytes());
    site.install("libvendor.so", &vendor.bytes());
    let (host, _) = site.host();
    let all = host.accelerators();
    let gpus = || all.by_kind(DeviceKind::Gpu).iter().map(|one| one.id()).collect::<Vec<_>>();
    assert_eq!(gpus(), ["vendor:0", "generic:1"]);
    assert_eq!(all.count(), 3);

    // Drivers count one card's memory differently, and that must not decide.
    let roomiest = Criteria::new().scorer(|one| one.facts().total_memory as f64);
    assert_eq!(all.select(&roomiest).unwrap().id(), "vendor:0");
    let double = all.explain(&roomiest).pop().unwrap();
    assert_eq!(double.accelerator, all.by_id("generic:0").unwrap());
    assert!(double.why_not.unwrap().contains("the same hardware as vendor:0"));
    assert_eq!(all.select(&Criteria::new().feature("images")).unwrap().id(), "generic:0");

    File::create(site.path("lost")).unwrap();
    all.refresh().unwrap();
    assert_eq!(all.select(&roomiest).unwrap().id(), "generic:0");
    assert!(gpus().contains(&"generic:0".to_owned()));
}

#[test]
fn the_policy_decides_what_happens_without_a_gpu() {
    let site = Site::with_cpu();
    site.install("libgpu.so", &Fixture::gpu(1).fault("validate", "no-driver").bytes());
    let run = |policy| site.run(&["run", "--once", "--json", "--policy", policy]);
    let fallback = run("prefer-gpu")
        .exits(0)
        .events()
        .into_iter()
        .find(|event| event["event"] == "fallback")
        .unwrap();
    assert!(
        fallback["device"] == "cpu:0" && fallback["reason"].as_str().unwrap().contains("no-driver")
    );

    let events = run("require-gpu").exits(1).events();
    assert!(events.iter().all(|event| event["event"] != "fallback"));
    assert_eq!(code(events.last().unwrap()), "no-driver");
    assert_mentions(events.last().unwrap(), "the policy requires a GPU");

    site.install("libgpu.so", &Fixture::gpu(1).fault("validate", "abort").bytes());
    assert!(
        run("cpu-only")
            .exits(0)
            .events()
            .iter()
            .all(|event| event["plugin"] != "gpu" && event["event"] != "fallback")
    );
    assert_eq!(
        listed(&site.run(&["list", "--json", "--policy", "cpu-only"]).json(), "libgpu.so")["state"],
        "disabled"
    );
}

#[test]
fn a_driver_that_hangs_delays_no_other_backend_and_is_retried() {
    let site = Site::with_cpu();
    site.configure(json!({ "timeout_seconds": 1e6, "retry_seconds": 0.05 }));
    let hang = site.path("hang");
    File::create(&hang).unwrap();
    site.install("libgpu.so", &Fixture::gpu(1).fault_while(&hang, "initialize", "hang").bytes());
    let host = site.builder().start().unwrap();
    stream_on(&host, "cpu:0").synchronize().unwrap();
    assert!(host.is_ready());
    assert_eq!(
        *host
            .accelerators()
            .best_async()
            .wait_timeout(Duration::from_millis(10))
            .unwrap_err()
            .code(),
        Code::TIMEOUT
    );
    drop(host);

    fs::remove_file(site.plugin("libhotbay_cpu.so")).unwrap();
    site.configure(json!({ "timeout_seconds": 4, "retry_seconds": 0.05 }));
    let (host, mut events) = site.host();
    assert_eq!(code(&events.all("error")[0]), "timeout");
    fs::remove_file(hang).unwrap();
    events.expect_state("running");
    assert_eq!(host.accelerators().best().unwrap().id(), "gpu:0");
}

#[test]
fn a_gpu_that_appears_later_is_found_with_back_off() {
    let site = Site::with_cpu();
    site.configure(json!({ "retry_seconds": 0.02 }));
    File::create(site.path("absent")).unwrap();
    site.install(
        "libgpu.so",
        &Fixture::gpu(1).fault_while(&site.path("absent"), "validate", "no-device").bytes(),
    );
    let (host, mut events) = Events::start(site.builder());
    let default = host.accelerators().default().unwrap();
    (0..3).for_each(|_| drop(events.expect_state("failed")));
    assert_eq!(events.all("error").len(), 1, "the same failure is reported once");
    fs::remove_file(site.path("absent")).unwrap();
    events.expect_where("health", |event| event["device"] == "gpu:0" && event["to"] == "healthy");
    assert_eq!(host.accelerators().best().unwrap().id(), "gpu:0");
    assert_eq!((default.id(), host.accelerators().default()), ("cpu:0".to_owned(), Ok(default)));
}

#[test]
fn a_refresh_finds_and_loses_devices_and_keeps_handles_valid() {
    let site = Site::new();
    let gone = |ordinal| site.path(format!("gone-{ordinal}"));
    let build = Fixture::new(1).script("devices", json!([{}, {}]));
    site.install(
        "libfix.so",
        &build
            .fault_while(&gone(0), "device-0", "x")
            .fault_while(&gone(1), "device-1", "x")
            .bytes(),
    );
    File::create(gone(1)).unwrap();
    let (host, _) = site.host();
    let stream = stream_on(&host, "fix:0");
    let buffer = stream.upload(&[5_u8]).unwrap();
    fs::rename(gone(1), gone(0)).unwrap();
    block_on(host.accelerators().refresh_async()).unwrap();
    assert_eq!(
        host.accelerators().list().iter().map(|one| one.id()).collect::<Vec<_>>(),
        ["fix:1"]
    );
    assert_eq!(stream.download(&buffer).unwrap(), [5]);
}

/// A backend inside the program, with no `unsafe` and only the required traits.
struct Npu;

type Bytes = std::sync::Mutex<Vec<u8>>;

impl Backend for Npu {
    const MANIFEST: &'static str = r#"{"abi": 1, "id": "npu", "version": "0.1.0"}"#;
    const INTERFACES: Interfaces<Self> = Interfaces::new();
    type Config = serde_json::Value;

    fn initialize(_: Self::Config, _: &sdk::Cancel) -> sdk::Result<Self> {
        Ok(Self)
    }
}

impl sdk::Devices for Npu {
    fn devices(&self) -> sdk::Result<Vec<DeviceFacts>> {
        Ok(vec![DeviceFacts::new(0, "only", "In-process", DeviceKind::Npu)])
    }
}

impl sdk::Streams for Npu {
    type Stream = ();
    type Event = ();

    fn create_stream(&self, _: u32) -> sdk::Result<()> {
        Ok(())
    }
    fn wait_stream(&self, (): &mut (), _: Duration) -> sdk::Result<Progress> {
        Ok(Progress::Done)
    }
    fn record(&self, (): &mut ()) -> sdk::Result<()> {
        Ok(())
    }
    fn order_after(&self, (): &mut (), (): &()) -> sdk::Result<()> {
        Ok(())
    }
    fn wait_event(&self, (): &(), _: Duration) -> sdk::Result<Progress> {
        Ok(Progress::Done)
    }
}

impl sdk::Memory for Npu {
    type Buffer = Bytes;

    fn alloc(&self, request: AllocRequest) -> sdk::Result<Bytes> {
        Ok(vec![0; request.size].into())
    }
    fn upload(&self, (): &mut (), from: &[u8], to: Span<'_, Bytes>) -> sdk::Result<()> {
        to.buffer.lock().unwrap()[to.offset..][..from.len()].copy_from_slice(from);
        Ok(())
    }
    fn download(&self, (): &mut (), from: Span<'_, Bytes>, to: &mut [u8]) -> sdk::Result<()> {
        to.copy_from_slice(&from.buffer.lock().unwrap()[from.offset..][..to.len()]);
        Ok(())
    }
    fn copy(
        &self,
        (): &mut (),
        from: Span<'_, Bytes>,
        to: Span<'_, Bytes>,
        size: usize,
    ) -> sdk::Result<()> {
        self.upload(&mut (), &from.buffer.lock().unwrap()[from.offset..][..size], to)
    }
    fn fill(
        &self,
        (): &mut (),
        to: Span<'_, Bytes>,
        pattern: &[u8],
        count: usize,
    ) -> sdk::Result<()> {
        self.upload(&mut (), &pattern.repeat(count), to)
    }
}

#[test]
fn a_provider_in_the_program_is_a_backend_like_any_other() {
    let site = Site::new();
    let (host, _) = site.host();
    host.accelerators().register::<Npu>().unwrap();
    assert_eq!(*host.accelerators().register::<Npu>().unwrap_err().code(), Code::BAD_MANIFEST);
    let stream = stream_on(&host, "npu:0");
    let buffer = stream.upload(&[1.5_f64]).unwrap();
    host.reload("npu").unwrap();
    assert_eq!(stream.download(&buffer).unwrap(), [1.5]);

    let (host, _) = Events::start(site.builder().provider::<Npu>().policy(Policy::CpuOnly));
    assert_eq!(host.status().files[0].state, State::Disabled);
}
