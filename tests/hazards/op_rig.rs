//! What the tests of named ops share.

use hotbay::{Builder, Host, NamedOp, PluginStatus, Stream};
use hotbay_test_support::{Events, RowSum, Site, stream_on};
use serde_json::{Value, json};

use crate::quiet;

/// A host with the CPU plugin, which looks at its files and its health only in a refresh.
pub struct OpRig {
    pub stream: Stream,
    pub host: Host,
    pub events: Events,
    pub site: Site,
}

impl OpRig {
    /// With one build, whose file is `liba.so`.
    pub fn new(config: Value, build: impl FnOnce(&Site) -> RowSum) -> Self {
        Self::on(Site::new(), config, build)
    }

    pub fn on(site: Site, config: Value, build: impl FnOnce(&Site) -> RowSum) -> Self {
        site.install("liba.so", &build(&site).bytes());
        Self::start(site, config, |site| site.builder())
    }

    pub fn plain() -> Self {
        Self::new(json!({}), |_| RowSum::new("a", 0))
    }

    pub fn start(site: Site, mut config: Value, builder: impl FnOnce(&Site) -> Builder) -> Self {
        // The CPU's own cases would take most of a test's time.
        config["plugins"]["cpu"]["trial_seconds"] = json!(0);
        config["plugins"]["cpu"]["config"]["compiler"] = json!(null);
        let site = site.and_cpu();
        site.configure(quiet(config));
        let (host, events) = Events::start(builder(&site));
        Self { stream: stream_on(&host, "cpu:0"), host, events, site }
    }

    /// Changes keys of the config, and has the host follow.
    pub fn configure(&self, change: impl FnOnce(&mut Value)) {
        let file = self.site.path("config.json");
        let mut config = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        change(&mut config);
        self.site.configure(config);
        self.refresh();
    }

    pub fn op(&self) -> NamedOp {
        self.stream.context().op(RowSum::OP, json!({})).unwrap()
    }

    /// The sum of `k` ones.
    pub fn sum(&self, op: &NamedOp, shape: [usize; 2]) -> hotbay::Result<f32> {
        RowSum::call(&self.stream, op, shape)
    }

    pub fn refresh(&self) {
        self.host.accelerators().refresh().unwrap();
    }

    pub fn deploy(&self, file: &str, build: &RowSum) {
        self.site.install(file, &build.bytes());
        self.refresh();
    }

    pub fn remove(&self, file: &str) {
        std::fs::remove_file(self.site.plugin(file)).unwrap();
        self.refresh();
    }

    pub fn status(&self, id: &str) -> PluginStatus {
        self.host.status().plugins.into_iter().find(|plugin| plugin.id == id).unwrap()
    }

    pub fn serving(&self, id: &str) -> String {
        self.status(id).serving.map_or_else(|| "none".to_owned(), |build| build.version.to_string())
    }

    /// How many calls a plugin has taken.
    pub fn calls(&self, id: &str) -> u64 {
        self.status(id).ops.iter().map(|op| op.calls).sum()
    }

    /// Why the best file of an id is not what runs.
    #[track_caller]
    pub fn refusal(&self, id: &str) -> Value {
        json!({ "error": self.status(id).error.expect("it was not refused") })
    }
}

/// A config under which the trial runs its cases.
pub fn thorough() -> Value {
    json!({ "trial_seconds": 60 })
}
