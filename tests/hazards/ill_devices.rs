//! Health follows what a device really does. The GPU here is simulated.

use std::fs::{self, File};

use hotbay::{Health, Host, Stream};
use hotbay_test_support::{
    Events, Fixture, Site, Switch, answer_of, answered, stay_in_process, stream_on, wait_until,
};
use serde_json::{Value, json};

/// A GPU that does `what` at `place` while the switch is on, and the CPU to fall back to.
struct Ward {
    stream: Stream,
    host: Host,
    events: Events,
    site: Site,
}

impl Ward {
    fn new(config: Value, place: &str, what: &str) -> Self {
        let site = Site::with_cpu();
        site.install(
            "libgpu.so",
            &Fixture::gpu(1).fault_while(&site.path("on"), place, what).bytes(),
        );
        site.configure(json!({ "health_seconds": 1e6 }));
        let (host, events) = Events::start(site.builder());
        site.configure(config);
        host.accelerators().refresh().unwrap();
        File::create(site.path("on")).unwrap();
        Self { stream: stream_on(&host, "gpu:0"), host, events, site }
    }

    /// Waits for the GPU to have this health, and returns the reason.
    #[track_caller]
    fn becomes(&mut self, health: &str) -> String {
        let event = self
            .events
            .expect_where("health", |event| event["device"] == "gpu:0" && event["to"] == health);
        event["reason"].as_str().unwrap().to_owned()
    }

    fn checked(&self) -> (Health, String) {
        self.host.accelerators().refresh().unwrap();
        (
            self.stream.context().accelerator().health().status,
            self.host.accelerators().best().unwrap().id(),
        )
    }
}

#[test]
fn a_failing_check_or_wrong_answers_take_it_out_of_selection_until_it_recovers() {
    let cases = [
        ("health", "fault", "scripted at health"),
        ("health", "panic", "panicked"),
        ("health", "hang", "did not finish"),
        ("arithmetic", "wrong", "add of f"),
    ];
    for (place, what, why) in cases {
        let mut ward =
            Ward::new(json!({ "health_seconds": 0.02, "timeout_seconds": 3 }), place, what);
        assert!(ward.becomes("unhealthy").contains(why), "{why}");
        // Two threads emit these events, so the fallback may be told of first.
        wait_until("it falls back", || !ward.events.all("fallback").is_empty());
        assert_eq!(ward.events.all("fallback")[0]["device"], "cpu:0");
        assert_eq!(ward.host.accelerators().best().unwrap().id(), "cpu:0");
        assert!(ward.host.is_live() && ward.host.is_ready());
        fs::remove_file(ward.site.path("on")).unwrap();
        ward.becomes("healthy");
        assert_eq!(ward.host.accelerators().best().unwrap().id(), "gpu:0");
    }
}

#[test]
fn late_known_answers_do_not_make_an_unhealthy_device_merely_degraded() {
    let site = Site::with_cpu();
    let [ill, late] = ["ill", "late"].map(|name| Switch::new(&site, name));
    let build = Fixture::gpu(1).fault_while(ill.path(), "health", "fault");
    site.install("libgpu.so", &build.fault_while(late.path(), "run", "hold").bytes());
    site.configure(json!({ "health_seconds": 1e6 }));
    let (host, events) = Events::start(site.builder());
    let ward = Ward { stream: stream_on(&host, "gpu:0"), host, events, site };
    let is_ill = ill.on();
    assert_eq!(ward.checked(), (Health::Unhealthy, "cpu:0".to_owned()));

    let _is_late = late.on();
    drop(is_ill);
    ward.site.configure(json!({ "health_seconds": 1e6, "timeout_seconds": 3 }));
    assert_eq!(ward.checked(), (Health::Unhealthy, "cpu:0".to_owned()));
    assert!(late.arrivals() > 0, "the known answers were held up");
}

#[test]
fn the_rate_of_faults_decides() {
    let ward = Ward::new(json!({ "health_seconds": 1e6 }), "answer", "fault");
    let mut buffer = ward.stream.alloc::<u64>(1).unwrap();
    let mut calls = |good: usize, bad: usize| {
        (0..good).for_each(|_| ward.stream.fill(&mut buffer, 1).unwrap());
        (0..bad).for_each(|_| {
            drop(answered(&ward.stream, ward.stream.fill(&mut buffer, 0)).unwrap_err())
        });
        ward.checked()
    };
    assert_eq!(calls(0, 1), (Health::Degraded, "gpu:0".to_owned()));
    assert_eq!(calls(100, 5), (Health::Degraded, "gpu:0".to_owned()));
    assert_eq!(calls(5, 5), (Health::Unhealthy, "cpu:0".to_owned()));
    assert_eq!(calls(5, 0), (Health::Healthy, "gpu:0".to_owned()));
}

#[test]
fn running_out_of_memory_or_a_panic_in_metrics_is_no_illness() {
    for (place, what) in [("alloc", "out-of-memory"), ("metrics", "panic")] {
        let ward = Ward::new(json!({}), place, what);
        assert!((0..5).all(|_| ward.stream.alloc::<u8>(1).is_err() == (place == "alloc")));
        assert_eq!(ward.checked(), (Health::Healthy, "gpu:0".to_owned()));
    }
}

#[test]
fn a_lost_device_is_critical_and_a_reload_does_not_turn_it_green() {
    stay_in_process("a worker that loses its device is replaced");
    let mut ward = Ward::new(json!({ "health_seconds": 1e6 }), "answer", "device-lost");
    assert_eq!(*answer_of(&ward.stream).unwrap_err().code(), hotbay::Code::DEVICE_LOST);
    assert_eq!(ward.host.accelerators().best().unwrap().id(), "cpu:0", "at once");
    assert!(ward.becomes("critical").contains("restart the process"));
    fs::remove_file(ward.site.path("on")).unwrap();
    ward.host.reload("gpu").unwrap();
    assert_eq!(ward.checked(), (Health::Critical, "cpu:0".to_owned()));
    assert!(!ward.host.is_live());
}
