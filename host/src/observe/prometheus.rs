//! A [`Status`] in Prometheus's text format, version 0.0.4.
//!
//! It is written by hand because client libraries keep their own counters and speak OpenMetrics,
//! whose counter names `promtool check metrics` rejects.

use std::collections::BTreeMap;

use hotbay_plugin_api::Health;

use super::{Build, PluginStatus, Status};
use crate::state::State;

/// Each family's name, type and help.
const FAMILIES: &[(&str, &str, &str)] = &[
    ("live", "gauge", "0 if the process must restart."),
    ("ready", "gauge", "1 if a device that the policy allows works."),
    ("config_rejected", "gauge", "1 if the latest edit of the config was refused."),
    ("rejected_files", "gauge", "Files in the plugin directories that are refused, by code."),
    ("missed_events_total", "counter", "Events that subscribers were too slow for."),
    ("plugin_wanted_info", "gauge", "The build that the files and the config ask for."),
    ("plugin_serving_info", "gauge", "The build that is running."),
    ("plugin_up_to_date", "gauge", "1 if the wanted build runs with the wanted config."),
    ("plugin_state", "gauge", "1 for the state that the plugin is in."),
    ("plugin_uptime_seconds", "gauge", "How long the backend has been running, across swaps."),
    ("swaps_total", "counter", "Swaps, by outcome."),
    (
        "swap_pause_seconds",
        "summary",
        "The longest that each swap, failed or not, held a call back.",
    ),
    ("rollbacks_total", "counter", "Swaps that went back from a quarantined build."),
    ("crashes_total", "counter", "Workers that have died while they served."),
    ("quarantined_builds", "gauge", "Builds that could run, but are quarantined."),
    ("probation_left_seconds", "gauge", "How much longer the serving build is on probation."),
    ("plugin_warnings", "gauge", "Warnings about the serving build."),
    ("retained_images", "gauge", "Generations whose code stayed mapped."),
    ("backend_metric", "gauge", "The backend's own figures."),
    ("device_health", "gauge", "1 for the health that the device has."),
    ("calls_total", "counter", "Calls made to the device."),
    ("errors_total", "counter", "Calls that failed, by code."),
    (
        "call_duration_seconds",
        "summary",
        "How long a sample of calls on streams kept their callers.",
    ),
    ("device_memory_used_bytes", "gauge", "Bytes in the program's buffers."),
    ("device_memory_size_bytes", "gauge", "Bytes that the device has; 0 is unknown."),
    ("plugin_health", "gauge", "1 for the health of an op plugin, or of a backend's worst device."),
    ("op_calls_total", "counter", "Calls of a named op that the plugin took."),
    ("op_errors_total", "counter", "Calls of a named op that failed, by code."),
    (
        "op_duration_seconds",
        "summary",
        "How long a sample of calls of a named op kept their callers.",
    ),
];

const HEALTHS: [Health; 5] =
    [Health::Unknown, Health::Healthy, Health::Degraded, Health::Unhealthy, Health::Critical];

/// Sample lines, by family.
#[derive(Default)]
struct Samples(BTreeMap<&'static str, String>);

impl Samples {
    fn add(&mut self, family: &'static str, labels: &[(&str, &str)], value: f64) {
        self.add_part(family, "", labels, value);
    }

    fn add_flag(&mut self, family: &'static str, labels: &[(&str, &str)], value: bool) {
        self.add(family, labels, f64::from(value));
    }

    fn add_summary(&mut self, family: &'static str, labels: &[(&str, &str)], sum: f64, count: u64) {
        self.add_part(family, "_sum", labels, sum);
        self.add_part(family, "_count", labels, count as f64);
    }

    fn add_part(&mut self, family: &'static str, part: &str, labels: &[(&str, &str)], value: f64) {
        debug_assert!(FAMILIES.iter().any(|known| known.0 == family));
        let labels: Vec<_> =
            labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        *self.0.entry(family).or_default() += &format!("hotbay_{family}{part}{labels} {value}\n");
    }

    fn add_plugin(&mut self, status: &PluginStatus) {
        let plugin = ("plugin", status.id.as_str());
        let builds =
            [("plugin_wanted_info", &status.wanted), ("plugin_serving_info", &status.serving)];
        for (family, build) in builds {
            if let Some(Build { version, sha256, .. }) = build {
                let sha256 = ("sha256", sha256.as_deref().unwrap_or(""));
                self.add(family, &[plugin, ("version", &version.to_string()), sha256], 1.0);
            }
        }
        let up_to_date = status.serving.is_some() && status.wanted == status.serving;
        self.add_flag("plugin_up_to_date", &[plugin], up_to_date && status.error.is_none());
        self.add("plugin_state", &[plugin, ("state", &status.state.to_string())], 1.0);
        self.add("plugin_uptime_seconds", &[plugin], status.metrics.uptime.as_secs_f64());
        self.add("swaps_total", &[plugin, ("outcome", "swapped")], status.swaps as f64);
        self.add("swaps_total", &[plugin, ("outcome", "failed")], status.failed_swaps as f64);
        self.add_summary(
            "swap_pause_seconds",
            &[plugin],
            status.pause.as_secs_f64(),
            status.pauses,
        );
        self.add("rollbacks_total", &[plugin], status.rollbacks as f64);
        self.add("crashes_total", &[plugin], status.crashes as f64);
        self.add("quarantined_builds", &[plugin], status.quarantined as f64);
        let left = status.probation_left.unwrap_or_default();
        self.add("probation_left_seconds", &[plugin], left.as_secs_f64());
        self.add("plugin_warnings", &[plugin], status.warnings.len() as f64);
        self.add("retained_images", &[plugin], status.retained as f64);
        for (name, &value) in &status.metrics.backend {
            self.add("backend_metric", &[plugin, ("name", name)], value);
        }
        for health in HEALTHS {
            self.add_flag(
                "plugin_health",
                &[plugin, ("health", &health.to_string())],
                health == status.health,
            );
        }
        for op in &status.ops {
            let labels = [plugin, ("op", op.name.as_str())];
            self.add("op_calls_total", &labels, op.calls as f64);
            for (code, &count) in &op.errors {
                self.add(
                    "op_errors_total",
                    &[plugin, labels[1], ("code", code.as_str())],
                    count as f64,
                );
            }
            self.add_summary(
                "op_duration_seconds",
                &labels,
                op.timed_total.as_secs_f64(),
                op.timed_calls,
            );
        }
        for device in &status.devices {
            let labels = [plugin, ("device", device.id.as_str())];
            for health in HEALTHS {
                let labels = [plugin, labels[1], ("health", &health.to_string())];
                self.add_flag("device_health", &labels, health == device.health);
            }
            self.add("calls_total", &labels, device.calls as f64);
            for (code, &count) in &device.errors {
                self.add(
                    "errors_total",
                    &[plugin, labels[1], ("code", code.as_str())],
                    count as f64,
                );
            }
            let timed = device.timed_total.as_secs_f64();
            self.add_summary("call_duration_seconds", &labels, timed, device.timed_calls);
            self.add("device_memory_used_bytes", &labels, device.memory_bytes as f64);
            self.add("device_memory_size_bytes", &labels, device.total_memory as f64);
        }
    }
}

fn escape(value: &str) -> String {
    let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    value.replace(char::is_control, "\u{fffd}")
}

impl Status {
    /// The `Content-Type` of [`to_prometheus`](Self::to_prometheus).
    pub const PROMETHEUS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    /// The text to serve at `/metrics`, or to append to a program's own.
    pub fn to_prometheus(&self) -> String {
        let mut samples = Samples::default();
        samples.add_flag("live", &[], self.live);
        samples.add_flag("ready", &[], self.ready);
        samples.add_flag("config_rejected", &[], self.config_error.is_some());
        samples.add("missed_events_total", &[], self.missed_events as f64);
        let mut rejected = BTreeMap::<_, f64>::new();
        for file in self.files.iter().filter(|file| file.state == State::Rejected) {
            *rejected
                .entry(file.error.as_ref().map_or("", |error| error.code().as_str()))
                .or_default() += 1.0;
        }
        for (code, count) in rejected {
            samples.add("rejected_files", &[("code", code)], count);
        }
        self.plugins.iter().for_each(|plugin| samples.add_plugin(plugin));

        let family = |(name, kind, help): &(&str, &str, &str)| {
            let lines = samples.0.get(name)?;
            Some(format!("# HELP hotbay_{name} {help}\n# TYPE hotbay_{name} {kind}\n{lines}"))
        };
        FAMILIES.iter().filter_map(family).collect()
    }
}
