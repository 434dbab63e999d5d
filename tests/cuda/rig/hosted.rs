//! A host in the test's own process.

use std::collections::BTreeMap;

use hotbay::{Accelerator, Host, PluginStatus, Stream, Subscription};
use hotbay_test_support::{PATIENCE, hotbay_path};
use serde_json::{Value, json};

use super::Rig;

pub struct Hosted<'a> {
    pub host: Host,
    events: Subscription,
    rig: &'a Rig,
}

impl<'a> Hosted<'a> {
    pub(super) fn start(rig: &'a Rig) -> Self {
        let builder = (Host::builder().config_file(rig.path("config.json")))
            .plugin_dir(rig.path("plugins"))
            .probe_command(hotbay_path(), &[])
            .watch(true);
        let (events, host) = (builder.subscribe(), builder.start().unwrap());
        host.accelerators().initialize().unwrap();
        Self { host, events, rig }
    }

    pub fn device(&self, id: &str) -> Accelerator {
        self.host.accelerators().by_id(id).unwrap()
    }

    pub fn gpu(&self) -> Accelerator {
        self.device("cuda:0")
    }

    /// In rank order.
    pub fn gpus(&self) -> Vec<Accelerator> {
        self.host.accelerators().by_kind(hotbay::DeviceKind::Gpu)
    }

    pub fn stream_on(&self, id: &str) -> Stream {
        self.device(id).create_context().unwrap().create_stream().unwrap()
    }

    pub fn stream(&self) -> Stream {
        self.stream_on("cuda:0")
    }

    pub fn plugin(&self) -> PluginStatus {
        self.host.status().plugins.into_iter().find(|plugin| plugin.id == "cuda").unwrap()
    }

    /// The backend's figures now. The health check that reads them goes on to add to them.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        self.host.accelerators().refresh().unwrap();
        self.plugin().metrics.backend
    }

    pub fn wait_until(&mut self, is_it: impl Fn(&Value) -> bool) -> Value {
        loop {
            let event = json!(self.events.next_timeout(PATIENCE).expect("the event never came"));
            if is_it(&event) {
                return event;
            }
            eprintln!("{event}");
        }
    }

    /// The next event that has these keys and values.
    pub fn wait_for(&mut self, wanted: Value) -> Value {
        let keys = wanted.as_object().unwrap();
        self.wait_until(|event| keys.iter().all(|(key, value)| event[key] == *value))
    }

    /// Deploys a new file, and returns the event of the swap or of its failure.
    pub fn try_swap(&mut self) -> Value {
        self.rig.deploy();
        self.wait_until(|event| event["event"] == "swapped" || event["event"] == "swap-failed")
    }

    /// As [`try_swap`](Self::try_swap), and waits for the old generation to be unloaded.
    pub fn swap(&mut self) -> Value {
        let swapped = self.try_swap();
        assert_eq!(swapped["event"], "swapped", "{swapped}");
        self.wait_for(json!({"plugin": "cuda", "to": "unloaded"}));
        swapped
    }
}
