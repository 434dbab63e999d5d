//! What an operator sees: events, metrics and the routes of `run --listen`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use hotbay::EventKind;
use hotbay_test_support::{
    CPlugin, Fixture, PATIENCE, Ran, Running, Site, Traffic, block_on, wait_until,
};
use serde_json::{Value, json};

use crate::Rig;

struct Served {
    running: Running,
    address: String,
}

impl Served {
    fn start(site: &Site, args: &[&str]) -> Self {
        let mut running =
            site.serve(&[&["--listen", "127.0.0.1:0", "--no-builtin"], args].concat());
        let address = running.events.expect("listening")["address"].as_str().unwrap().to_owned();
        running.events.expect("ready");
        Self { running, address }
    }

    fn request(&self, line: &str) -> (u16, String) {
        request(&self.address, line)
    }

    fn probes(&self) -> [u16; 2] {
        ["GET /healthz", "GET /readyz"].map(|line| self.request(line).0)
    }
}

fn request(address: &str, line: &str) -> (u16, String) {
    let mut connection = TcpStream::connect(address).unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection.write_all(format!("{line} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
    let mut response = String::new();
    connection.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// The value of the one sample whose line starts with `start`.
#[track_caller]
fn sample(text: &str, start: &str) -> f64 {
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with(start)).collect();
    assert_eq!(lines.len(), 1, "{start} in\n{text}");
    lines[0].rsplit(' ').next().unwrap().parse().unwrap()
}

/// A host that has seen a swap, a failed swap and a rejected file, under traffic.
fn eventful(site: &Site) -> Served {
    site.configure(json!({ "health_seconds": 0.05 }));
    site.install("libfix.so", &Fixture::new(1).bytes());
    site.install("junk.so", b"junk");
    let mut served = Served::start(site, &["--exercise", "--resident", "1MiB"]);
    served.running.events.expect("exercising");
    site.install("libfix.so", &Fixture::new(2).bytes());
    served.running.events.expect("swapped");
    site.install("libfix.so", &Fixture::new(3).fault("arithmetic", "wrong").bytes());
    served.running.events.expect("swap-failed");
    wait_until("the backend's figures are in", || served.request("GET /metrics").1.contains("odd"));
    served
}

#[test]
fn the_routes_show_what_is_wanted_and_what_serves() {
    let site = Site::new();
    let served = eventful(&site);
    assert_eq!(served.probes(), [200, 200], "a failed swap keeps it ready");
    let status: Value = serde_json::from_str(&served.request("GET /status").1).unwrap();
    let plugin = &status["plugins"][0];
    assert_eq!(
        [&plugin["wanted"]["version"], &plugin["serving"]["version"], &plugin["error"]["code"]],
        ["1.3.0", "1.2.0", "wrong-answer"]
    );

    let text = served.request("GET /metrics?x=1").1;
    let hash = plugin["serving"]["sha256"].as_str().unwrap();
    for (start, expected) in [
        (
            &*format!(
                r#"hotbay_plugin_serving_info{{plugin="fix",version="1.2.0",sha256="{hash}"}}"#
            ),
            1.0,
        ),
        (r#"hotbay_plugin_wanted_info{plugin="fix",version="1.3.0","#, 1.0),
        ("hotbay_plugin_up_to_date", 0.0),
        (r#"hotbay_plugin_state{plugin="fix",state="running"}"#, 1.0),
        (r#"hotbay_device_health{plugin="fix",device="fix:0",health="healthy"}"#, 1.0),
        (r#"hotbay_swaps_total{plugin="fix",outcome="swapped"}"#, 1.0),
        (r#"hotbay_swaps_total{plugin="fix",outcome="failed"}"#, 1.0),
        (r#"hotbay_rejected_files{code="not-a-plugin"}"#, 1.0),
        ("hotbay_backend_metric{plugin=\"fix\",name=\"odd \\\"name\\\"\\n\u{fffd}\"}", 1.0),
        ("hotbay_retained_images", 0.0),
    ] {
        assert_eq!(sample(&text, start), expected, "{start}");
    }
    for start in [
        "hotbay_calls_total",
        "hotbay_call_duration_seconds_sum",
        "hotbay_swap_pause_seconds_sum",
        "hotbay_plugin_uptime_seconds",
    ] {
        assert!(sample(&text, start) > 0.0, "{start}");
    }
    assert!(sample(&text, "hotbay_device_memory_used_bytes") >= f64::from(1 << 20));
    assert_eq!(
        ["POST /status", "GET /", "GET / x"].map(|line| served.request(line).0),
        [405, 404, 400]
    );
    assert_eq!(served.request("HEAD /metrics"), (200, String::new()));
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics() {
    let site = Site::new();
    fs::write(site.path("metrics"), eventful(&site).request("GET /metrics").1).unwrap();
    let script = "promtool check metrics < metrics";
    Ran::of(Command::new("sh").args(["-c", script]).current_dir(site.path(""))).exits(0);
}

#[test]
fn readiness_needs_a_device_and_liveness_only_no_lost_one() {
    let site = Site::new();
    site.configure(json!({ "health_seconds": 0.02 }));
    site.install("libx.so", &CPlugin::new(1).bytes());
    let mut served = Served::start(&site, &["--policy", "require-gpu"]);
    assert_eq!(served.probes(), [200, 503]);
    site.install(
        "libgpu.so",
        &Fixture::gpu(1).fault_while(&site.path("on"), "health", "device-lost").bytes(),
    );
    served.running.events.expect_state("running");
    assert_eq!(served.probes(), [200, 200]);
    File::create(site.path("on")).unwrap();
    served.running.events.expect_where("health", |event| event["to"] == "critical");
    assert_eq!(served.probes(), [503, 503]);
}

#[test]
fn slow_clients_block_nothing() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    let mut served = Served::start(&site, &[]);
    let dawdle = |start: &[u8]| {
        let mut connection = TcpStream::connect(&served.address).unwrap();
        connection.write_all(start).unwrap();
        connection
    };
    let starts: [&[u8]; 3] =
        [b"", b"GET /met", b"POST /status HTTP/1.1\r\nContent-Length: 99\r\n\r\n"];
    let _dawdlers: Vec<_> = starts.into_iter().cycle().take(200).map(dawdle).collect();
    assert_eq!(served.probes(), [200, 200]);
    site.install("libx.so", &CPlugin::new(2).bytes());
    served.running.events.expect("swapped");
    assert_eq!(served.running.stop(libc::SIGTERM).0, Some(0));
}

#[test]
fn a_client_that_drips_its_request_is_cut_off() {
    let site = Site::new();
    site.install("libx.so", &CPlugin::new(1).bytes());
    let served = Served::start(&site, &[]);
    let mut connection = TcpStream::connect(&served.address).unwrap();
    connection.set_read_timeout(Some(std::time::Duration::from_millis(200))).unwrap();
    connection.write_all(b"GET /status HTTP/1.1\r\nSlow: ").unwrap();
    wait_until("the connection is closed", || {
        connection.write_all(b"x").is_err() || connection.read(&mut [0]).is_ok_and(|len| len == 0)
    });
}

#[test]
fn counts_are_exact_and_survive_swaps_and_streams() {
    let rig = Rig::plain();
    let mut buffer = rig.stream.alloc::<u32>(100).unwrap();
    let metrics = || rig.host.status().plugins.remove(0).metrics;
    let before = metrics();
    let other = rig.stream.context().create_stream().unwrap();
    for stream in [&rig.stream, &other] {
        (0..50).for_each(|_| stream.fill(&mut buffer, 1).unwrap());
        stream.write(&[1], &mut buffer).unwrap_err();
        rig.host.reload("fix").unwrap();
    }
    drop(other);
    let after = metrics();
    assert_eq!((after.calls - before.calls, after.errors, after.memory_bytes), (103, 2, 400));
    assert!(after.uptime > before.uptime && !after.mean_latency.is_zero());
    let text = rig.host.status().to_prometheus();
    assert_eq!(
        sample(
            &text,
            r#"hotbay_errors_total{plugin="fix",device="fix:0",code="invalid-argument"}"#
        ),
        2.0
    );
}

#[test]
fn a_subscriber_that_never_reads_blocks_nothing_and_learns_what_it_missed() {
    let rig = Rig::fixture(json!({ "metrics_seconds": 0.001 }), |_| Fixture::new(1));
    let (mut asleep, traffic) = (rig.host.subscribe(), Traffic::on(&rig.host, "fix:0"));
    drop(rig.events);
    wait_until("events are missed", || rig.host.status().missed_events > 10);
    rig.host.reload("fix").unwrap();
    traffic.finish();
    let missed = rig.host.status().missed_events;
    drop(rig.host);
    assert!(
        matches!(block_on(asleep.next_async()).unwrap().kind, EventKind::Missed { count, .. } if count >= missed)
    );
    assert_eq!(asleep.count(), 1024);
}

#[test]
fn the_command_serves_and_stops_though_nobody_reads_its_output() {
    let site = Site::new();
    site.configure(json!({ "metrics_seconds": 0.001 }));
    let mut command = site.command(&["run", "--json", "--listen", "127.0.0.1:0"]);
    let mut child = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut output = std::io::BufReader::new(child.stdout.take().unwrap());
    let first: Value =
        serde_json::Deserializer::from_reader(&mut output).into_iter().next().unwrap().unwrap();
    let metrics = || request(first["address"].as_str().unwrap(), "GET /metrics").1;
    wait_until("the pipe is full", || sample(&metrics(), "hotbay_missed_events_total") > 0.0);
    // SAFETY: the process is our child and has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGTERM) }, 0);
    wait_until("it has stopped", || child.try_wait().unwrap().is_some());
    assert_eq!(child.wait().unwrap().code(), Some(0));
}

#[test]
fn events_match_their_schema_and_reach_the_log() {
    let site = Site::new();
    let (_, events) = eventful(&site).running.stop(libc::SIGTERM);
    let schema: Value = serde_json::from_str(include_str!("../../schemas/event.json")).unwrap();
    let validator = jsonschema::options().should_validate_formats(true).build(&schema).unwrap();
    let is_the_commands = |event: &&Value| {
        ["listening", "exercising", "summary"].contains(&event["event"].as_str().unwrap())
    };
    events
        .iter()
        .filter(|event| !is_the_commands(event))
        .for_each(|event| assert!(validator.is_valid(event), "{event}"));

    site.install("libfix.so", &Fixture::new(4).bytes());
    let log = Ran::of(site.command(&["devices"]).env("RUST_LOG", "debug")).exits(0).stderr;
    for words in [
        "starting -> running",
        "event=\"health\"",
        "event=\"metrics\"",
        "event=\"rejected\"",
        "the fixture is here answer=4 plugin=\"fix\"",
    ] {
        assert!(log.contains(words), "no {words} in\n{log}");
    }
}

#[test]
fn a_subscription_has_ended_only_once_the_host_has_and_all_is_read() {
    let rig = crate::Rig::plain();
    let mut events = rig.host.subscribe();
    assert!(!events.has_ended());
    drop(rig.host);
    assert!(!events.has_ended());
    assert!(events.by_ref().count() > 0 && events.has_ended());
}
