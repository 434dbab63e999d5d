//! End-to-end tests, named after what goes wrong. They load real plugin files and run the real
//! command.

mod bad_arrays;
mod bad_config;
mod bad_files;
mod bad_manifests;
mod bad_ops;
mod borrowed_memory;
mod broken_bundles;
mod builds_gone_bad;
mod cancelled_tasks;
mod careless_callers;
mod changing_providers;
mod command_line;
mod crash_loops;
mod crowded_futures;
mod dangling_memory;
mod deep_queues;
mod deployment;
mod dying_workers;
mod failed_swaps;
mod forked_children;
mod frozen_swaps;
mod handles_across_swaps;
mod hidden_pauses;
mod hostile_constructors;
mod idle_exercise;
mod ill_devices;
mod kernels;
mod lifecycle;
mod lost_failures;
mod lost_quarantine;
mod missing_libraries;
mod mixed_libraries;
mod monitoring;
mod needless_allocation;
mod needless_waits;
mod odd_compilers;
mod odd_processes;
mod op_rig;
mod op_workers;
mod outlived_hosts;
mod overlapping_calls;
mod piled_up_memory;
mod process_limits;
mod racing_streams;
mod random_cancellations;
mod random_deaths;
mod random_failures;
mod reused_memory;
mod seeded_defects;
mod selection;
mod slow_rebuilds;
mod spoilt_trials;
mod staging;
mod stalled_runtimes;
mod starved_streams;
mod stranded_waits;
mod stray_workers;
mod swapped_workers;
mod unloading;
mod vanished_ids;
mod wrong_arithmetic;
mod wrong_attention;
mod wrong_builds;
mod wrong_calls;
mod wrong_linear;

use hotbay::{Host, Kernel, KernelSource, PluginStatus, Stream};
use hotbay_test_support::{Events, Fixture, Site, Switch, signal, stream_on};
use serde_json::{Value, json};

/// A watching host with one plugin file, and a stream on its first device.
struct Rig {
    stream: Stream,
    host: Host,
    events: Events,
    site: Site,
}

impl Rig {
    /// The real CPU plugin.
    fn cpu() -> Self {
        let site = Site::with_cpu();
        site.configure(
            json!({ "plugins": { "cpu": { "config": { "cache_dir": Site::kernel_cache() } } } }),
        );
        Self::start(site, "cpu:0")
    }

    /// A build of the fixture as `libfix.so`, made once the site's paths are known.
    fn fixture(config: Value, build: impl FnOnce(&Site) -> Fixture) -> Self {
        let site = Site::new();
        site.configure(config);
        site.install("libfix.so", &build(&site).bytes());
        Self::start(site, "fix:0")
    }

    /// The plain fixture, whose answer is 1.
    fn plain() -> Self {
        Self::fixture(json!({}), |_| Fixture::new(1))
    }

    /// A fixture whose host swaps only in [`reload`](Host::reload) and makes no trial, so that
    /// every fault reaches it. It checks health only in a refresh, and has a worker for each of
    /// several brakes.
    fn manual(site: Site, config: Value, build: Fixture) -> Self {
        site.configure(quiet(config));
        site.install("libfix.so", &build.script("threads", json!(4)).bytes());
        let (host, events) = Events::start(site.builder_without_trial());
        Self { stream: stream_on(&host, "fix:0"), host, events, site }
    }

    /// [`manual`](Self::manual), with no fault and the usual deadlines.
    fn manual_plain() -> Self {
        Self::manual(Site::new(), json!({}), Fixture::new(1))
    }

    /// An isolated fixture with no trial and no health check. Its build may use the switch.
    fn isolated(config: Value, build: impl FnOnce(&Switch) -> Fixture) -> (Self, Switch) {
        let site = Site::isolated();
        let switch = Switch::new(&site, "switch");
        (Self::manual(site, config, build(&switch)), switch)
    }

    /// Kills the worker from outside, and returns the event of its successor.
    fn kill_worker(&mut self) -> Value {
        assert!(signal(self.status().worker_pid.unwrap(), libc::SIGKILL));
        self.events.expect("recovered")
    }

    fn start(site: Site, device: &str) -> Self {
        let (host, events) = site.host();
        Self { stream: stream_on(&host, device), host, events, site }
    }

    /// Puts another build in the place of `libfix.so`.
    fn deploy(&self, build: &Fixture) {
        self.site.install("libfix.so", &build.bytes());
    }

    fn answer(&self) -> u64 {
        hotbay_test_support::answer_of(&self.stream).unwrap()
    }

    /// Another stream on the same device.
    fn new_stream(&self) -> Stream {
        self.stream.context().create_stream().unwrap()
    }

    /// The status of the only plugin.
    fn status(&self) -> PluginStatus {
        self.host.status().plugins.remove(0)
    }
}

/// `config`, with no health check and no retry unless it asks for them.
fn quiet(mut config: Value) -> Value {
    for key in ["health_seconds", "retry_seconds"] {
        config.as_object_mut().unwrap().entry(key).or_insert(json!(1e6));
    }
    config
}

/// Has a property test run the same cases every time, and shrink a failure for a short while only.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), ..Config::default() };
    Config { failure_persistence: None, max_shrink_time: 10_000, ..config }
}

/// A kernel that stores 5, and that the fixture's script knows by `name`.
fn named_kernel(name: &str) -> KernelSource {
    let mut source = KernelSource::map("out = 5").output::<u32>("out");
    source.name = name.to_owned();
    source
}

fn compile(stream: &Stream, source: &KernelSource) -> Kernel {
    // SAFETY: every kernel in these tests stays inside its arguments.
    unsafe { stream.context().compile(source) }.unwrap()
}

/// The code of an event's or a file's error.
fn code(value: &Value) -> &str {
    value["error"]["code"].as_str().unwrap_or("")
}

/// Asserts that an event's or a file's error mentions `words` in its message or its help.
#[track_caller]
fn assert_mentions(value: &Value, words: &str) {
    let text = |key: &str| value["error"][key].as_str().unwrap_or("");
    assert!(
        text("message").contains(words) || text("help").contains(words),
        "no {words:?} in {value}"
    );
}

/// The entry of `hotbay list --json` whose file has this name.
#[track_caller]
fn listed<'a>(list: &'a Value, name: &str) -> &'a Value {
    let is_it = |file: &&Value| {
        file["path"].as_str().is_some_and(|path| path.ends_with(&format!("/{name}")))
    };
    list.as_array().unwrap().iter().find(is_it).unwrap_or_else(|| panic!("no {name} in {list:#}"))
}

fn list(site: &Site) -> Value {
    site.run(&["list", "--json", "--no-builtin"]).exits(0).json()
}
