//! The plan, as a table. Builds are written `path@version`, with `#hash` where two would be alike.

use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::catalog::Plugin;
use crate::config::{Document, Settings, Sources};
use crate::quarantine::Record;
use crate::supervisor::failures::Circumstances;

const RETRY: Duration = Duration::from_secs(2);

/// Version 1 takes any `dial`, and later versions take none above 9. `path@!` is a broken file.
fn plugin(build: &str) -> (&str, Result<Arc<Plugin>>) {
    let (path, hash) = build.split_once('@').unwrap();
    let version = hash.split('#').next().unwrap();
    if version == "!" {
        return (path, Err(Error::new(Code::TRUNCATED, "it ends early", "")));
    }
    let dial = if version == "1" { json!({}) } else { json!({ "maximum": 9 }) };
    let manifest = json!({
        "abi": 1,
        "id": "x",
        "version": format!("{version}.0.0"),
        "config_schema": { "properties": { "dial": dial } },
    });
    (path, Ok(Arc::new(Plugin::imagined(&manifest, path, hash))))
}

fn settings(section: &Value) -> Arc<Settings> {
    let document = Some(Document::Value(json!({ "plugins": { "x": section } })));
    Sources { document, ..Sources::default() }.parse(None).unwrap().settings
}

#[derive(Clone)]
struct Case {
    files: &'static [&'static str],
    section: Value,
    /// It was loaded with an empty section.
    running: Option<&'static str>,
    /// Each failed with the present section, this many seconds ago.
    failed: Vec<(&'static str, Code, u64)>,
    /// Each failed only on the trial's cases.
    flawed: Vec<&'static str>,
    quarantined: Vec<&'static str>,
    earlier: Vec<&'static str>,
    is_accused: bool,
    mode: Mode,
}

fn files(files: &'static [&'static str]) -> Case {
    let (running, failed, flawed, quarantined, earlier, is_accused) = Default::default();
    let (section, mode) = (json!({}), Mode::Follow);
    Case { files, section, running, failed, flawed, quarantined, earlier, is_accused, mode }
}

impl Case {
    fn running(self, build: &'static str) -> Self {
        Self { running: Some(build), ..self }
    }

    fn section(self, section: Value) -> Self {
        Self { section, ..self }
    }

    fn failed(mut self, build: &'static str, code: Code, seconds_ago: u64) -> Self {
        self.failed.push((build, code, seconds_ago));
        self
    }

    fn flawed(mut self, build: &'static str) -> Self {
        self.flawed.push(build);
        self
    }

    fn quarantined(mut self, build: &'static str) -> Self {
        self.quarantined.push(build);
        self
    }

    fn after(mut self, build: &'static str) -> Self {
        self.earlier.push(build);
        self
    }

    fn accused(self) -> Self {
        Self { is_accused: true, ..self }
    }

    fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    fn plan(&self) -> Plan {
        let (now, in_force) = (Instant::now() + Duration::from_secs(60), settings(&self.section));
        let candidate =
            |build, settings: &Settings| admit(&plugin(build).1.unwrap(), settings).unwrap();
        let catalog = Catalog::imagined(self.files.iter().map(|build| plugin(build)), &in_force);
        let mut failures = Failures::default();
        for (build, code, seconds_ago) in &self.failed {
            let (error, then) =
                (Error::new(code.clone(), "", ""), Duration::from_secs(*seconds_ago));
            failures.add(
                &candidate(build, &in_force),
                &error,
                Default::default(),
                now - then,
                RETRY,
            );
        }
        let wrong = Error::new(Code::WRONG_ANSWER, "", "");
        for build in self.flawed.iter().filter(|&&build| Some(build) != self.running) {
            let flaw = Circumstances { is_flaw: true, is_needed: false };
            failures.add(&candidate(build, &in_force), &wrong, flaw, now, RETRY);
        }
        let unconfigured = |build| candidate(build, &settings(&json!({})));
        let records = self.quarantined.iter().map(|build| Record::of(&unconfigured(build), ""));
        let quarantine = &Listing { records: records.collect(), warnings: Vec::new() };
        let kept = |build: &&'static str| Earlier {
            candidate: unconfigured(build),
            copy: Some(Arc::new("copy")),
            passed: Vec::new(),
        };
        let earlier = &self.earlier.iter().map(kept).collect::<Vec<_>>();
        let running = self.running.map(unconfigured);
        let private_copy = Some(Path::new("copy"));
        let current = running.as_deref().map(|candidate| Current {
            candidate,
            private_copy,
            is_running: true,
            flaw: self.running.filter(|build| self.flawed.contains(build)).map(|_| &wrong),
        });
        let (catalog, failures, accusation) =
            (&catalog, &failures, self.is_accused.then_some(&wrong));
        Situation {
            id: "x",
            catalog,
            current,
            earlier,
            failures,
            quarantine,
            accusation,
            mode: self.mode,
            now,
        }
        .plan()
    }
}

fn summary(plan: &Plan) -> String {
    let name = |it: &Candidate| format!("{}@{}", it.plugin.subject(), it.plugin.sha256().unwrap());
    let action = match &plan.action {
        Action::Keep => "keep".to_owned(),
        Action::Update(candidate) => format!("update {}", name(candidate)),
        Action::Load(candidate) => format!("load {}", name(candidate)),
    };
    let action = if plan.is_going_back { format!("go back and {action}") } else { action };
    let action = if plan.last_resort.is_some() { format!("{action} at last") } else { action };
    plan.error.iter().fold(action, |action, error| format!("{action}, for {}", error.code()))
}

#[test]
fn each_situation_has_its_action() {
    const WRONG: Code = Code::WRONG_ANSWER;
    const BUSY: Code = Code::UNAVAILABLE;
    let two = || files(&["a@1", "b@2"]);
    let dial = |dial: u32| json!({ "config": { "dial": dial } });
    let table = [
        // The best file runs.
        (files(&[]), "keep"),
        (two(), "load b@2"),
        (files(&["a@2", "b@2#other"]), "load a@2"),
        (two().running("b@2"), "update b@2"),
        (two().running("a@1"), "load b@2"),
        (files(&["a@1#rebuilt"]).running("a@1"), "load a@1#rebuilt"),
        (files(&["a@1"]).running("a@2"), "load a@1"),
        (files(&["moved@1"]).running("a@1"), "update moved@1"),
        // Removing or pinning goes back.
        (files(&["a@1"]).running("b@2"), "load a@1"),
        (
            two().running("b@2").section(json!({ "version": "=1" })),
            "load a@1, for version-not-allowed",
        ),
        (two().running("b@2").section(json!({ "version": "=3" })), "keep, for version-not-allowed"),
        (files(&[]).running("a@1"), "keep"),
        // A broken file does not bring down the build that it overwrote.
        (files(&["a@1", "b@!"]).running("b@2"), "update b@2, for truncated"),
        (files(&["b@!", "c@3"]).running("b@2"), "load c@3, for truncated"),
        (
            files(&["a@1", "b@3"]).running("b@2").failed("b@3", WRONG, 0),
            "update b@2, for wrong-answer",
        ),
        // A failure is passed over until its retry is due, if it has one.
        (two().failed("b@2", BUSY, 1), "load a@1, for unavailable"),
        (two().failed("b@2", BUSY, 2), "load b@2"),
        (two().failed("b@2", BUSY, 9).failed("b@2", BUSY, 3), "load a@1, for unavailable"),
        (two().failed("b@2", BUSY, 9).failed("b@2", BUSY, 4), "load b@2"),
        (two().failed("b@2", WRONG, 59), "load a@1, for wrong-answer"),
        (two().failed("b@2", WRONG, 0).failed("a@1", BUSY, 0), "keep, for wrong-answer"),
        (two().running("a@1").failed("b@2", WRONG, 0), "update a@1, for wrong-answer"),
        // A config that the running build cannot take brings in no older build.
        (two().running("b@2").section(dial(5)), "update b@2"),
        (two().running("b@2").section(dial(50)), "keep, for bad-config"),
        (two().running("b@2").section(dial(5)).failed("b@2", BUSY, 0), "keep, for unavailable"),
        // A reload renews the best build, and no lesser one.
        (two().running("b@2").mode(Mode::Reload), "load b@2"),
        (
            two().running("a@1").failed("b@2", WRONG, 0).mode(Mode::Reload),
            "update a@1, for wrong-answer",
        ),
        (two().mode(Mode::Hold), "keep"),
    ];
    for (row, (case, expected)) in table.iter().enumerate() {
        assert_eq!(summary(&case.plan()), *expected, "row {row}");
    }
}

#[test]
fn a_doubted_build_gives_way_to_any_other_that_the_operator_allows() {
    let two = || files(&["a@1", "b@2"]);
    let overwritten = || files(&["a@2"]).running("a@2").after("a@1");
    let table = [
        (two().quarantined("b@2"), "load a@1, for quarantined"),
        (two().quarantined("a@1"), "load b@2"),
        (two().running("a@1").quarantined("b@2"), "update a@1, for quarantined"),
        (two().running("b@2").quarantined("b@2"), "go back and load a@1, for quarantined"),
        (two().running("b@2").accused(), "go back and load a@1, for wrong-answer"),
        (two().running("a@1").quarantined("a@1"), "load b@2"),
        // A record is for one config.
        (two().quarantined("b@2").section(json!({ "config": { "dial": 5 } })), "load b@2"),
        // An overwritten build is gone back to, and a removed or forbidden one is not.
        (overwritten(), "update a@2"),
        (overwritten().accused(), "go back and load a@1, for wrong-answer"),
        (files(&["a@2"]).running("a@1").quarantined("a@2"), "update a@1, for quarantined"),
        (files(&["b@2"]).running("b@2").after("a@1").accused(), "update b@2 at last"),
        (overwritten().accused().section(json!({ "version": ">=2" })), "update a@2 at last"),
        (
            files(&["a@3"]).running("a@3").after("a@2").after("a@1").accused().quarantined("a@2"),
            "go back and load a@1, for wrong-answer",
        ),
        (
            files(&["a@3"]).running("a@3").after("a@2").after("a@1").accused(),
            "go back and load a@2, for wrong-answer",
        ),
        (
            files(&["a@3", "b@1"]).running("b@1").after("a@2").quarantined("a@3"),
            "load a@2, for quarantined",
        ),
        // An id is never left with nothing to run.
        (files(&["b@2"]).quarantined("b@2"), "load b@2 at last"),
        (files(&["b@2"]).flawed("b@2"), "load b@2 at last"),
        (two().quarantined("a@1").quarantined("b@2"), "load b@2 at last"),
        (two().flawed("b@2").failed("a@1", Code::NO_DRIVER, 0), "load b@2 at last, for no-driver"),
        (
            files(&["b@2"]).quarantined("b@2").failed("b@2", Code::NO_DRIVER, 0),
            "keep, for no-driver",
        ),
        (files(&["b@2"]).running("b@2").flawed("b@2").mode(Mode::Reload), "load b@2"),
        // But a last resort replaces nothing, and gives way to anything.
        (two().flawed("b@2"), "load a@1, for wrong-answer"),
        (files(&["b@2"]).running("a@1").flawed("b@2"), "keep, for wrong-answer"),
        (two().running("a@1").flawed("a@1").flawed("b@2"), "update a@1 at last, for wrong-answer"),
        (two().running("b@2").flawed("b@2"), "go back and load a@1, for wrong-answer"),
    ];
    for (row, (case, expected)) in table.iter().enumerate() {
        assert_eq!(summary(&case.plan()), *expected, "row {row}");
    }
}

#[test]
fn each_situation_has_its_state_while_nothing_is_loaded() {
    let one = || files(&["a@1"]);
    let table = [
        (one().mode(Mode::Hold), [State::Discovered, State::Unloaded], false),
        (one().failed("a@1", Code::NO_DRIVER, 0), [State::Failed; 2], false),
        (one().section(json!({ "version": "=2" })), [State::Rejected; 2], false),
        (one().section(json!({ "enabled": false })), [State::Disabled; 2], true),
        (files(&[]), [State::Discovered, State::Unloaded], true),
    ];
    for (row, (case, states, is_unwanted)) in table.into_iter().enumerate() {
        let plan = case.plan();
        let found = [false, true].map(|was_ever_loaded| plan.idle_state(was_ever_loaded));
        assert_eq!((found, plan.is_unwanted()), (states, is_unwanted), "row {row}");
    }
}

#[test]
fn builds_behind_one_that_works_are_not_considered() {
    let plan = files(&["a@1", "b@2", "c@3"]).failed("c@3", Code::WRONG_ANSWER, 0).plan();
    assert_eq!((plan.candidates.len(), plan.considered), (3, 2));
}
