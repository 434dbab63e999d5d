//! Builds of the Rust fixture plugin.

use std::path::Path;
use std::sync::LazyLock;

use hotbay::{Capabilities, Language, Stream};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};
use serde_json::{Value, json};

use crate::{Site, Switch, built_library};

static COMPILED: LazyLock<Vec<u8>> =
    LazyLock::new(|| std::fs::read(built_library("hotbay_fixture")).unwrap());

/// One build of the fixture, with the id `fix` and one device. Its script has the places and
/// sorts of fault.
#[derive(Clone)]
#[must_use]
pub struct Fixture {
    manifest: Value,
    script: Value,
}

impl Fixture {
    /// A fill with this value is queued as any other, writes the value, and then fails with the
    /// code [`RUBBISH_CODE`](Self::RUBBISH_CODE).
    pub const RUBBISH: u32 = 0xBAD_DA7A;
    /// The code of the failure that a fill with [`RUBBISH`](Self::RUBBISH) queues.
    pub const RUBBISH_CODE: &str = "rubbish";

    /// Version `1.<answer>.0`, whose [`answer_of`] is `answer`.
    pub fn new(answer: u64) -> Self {
        let mut capabilities = Capabilities::cpu_fallback();
        (capabilities.jit, capabilities.languages) = (true, [Language::PORTABLE].into());
        let dial = json!({ "type": "integer", "minimum": 0, "default": 7 });
        let manifest = json!({
            "abi": 1,
            "id": "fix",
            "version": format!("1.{answer}.0"),
            "capabilities": capabilities,
            "config_schema": { "type": "object", "additionalProperties": false, "properties": { "dial": dial } },
        });
        let script = json!({
            "answer": answer,
            "devices": [{}],
            "threads": 2,
            "kernels": true,
            "kernel_cache": Site::kernel_cache(),
            "memory_limit": 0,
            "leaks_thread": false,
            "faults": [],
        });
        Self { manifest, script }
    }

    /// The id `gpu`, with one device that says it is a GPU.
    pub fn gpu(answer: u64) -> Self {
        let mut gpu = Self::new(answer).manifest("id", json!("gpu"));
        gpu.manifest["capabilities"]["kinds"] = json!(["simulated"]);
        gpu.script("devices", json!([{ "kind": "gpu", "dedicated": true }]))
    }

    /// Sets a key of the manifest.
    pub fn manifest(mut self, key: &str, value: Value) -> Self {
        self.manifest[key] = value;
        self
    }

    /// Sets a key of the script.
    pub fn script(mut self, key: &str, value: Value) -> Self {
        self.script[key] = value;
        self
    }

    fn with(mut self, fault: Value) -> Self {
        self.script["faults"].as_array_mut().unwrap().push(fault);
        self
    }

    /// Does `what` at every call of `at`.
    pub fn fault(self, at: &str, what: &str) -> Self {
        self.fault_after(0, at, what)
    }

    /// Does `what` at every call of `at` but the first few.
    pub fn fault_after(self, calls: u64, at: &str, what: &str) -> Self {
        self.with(json!({ "at": at, "what": what, "after": calls }))
    }

    /// Does `what` at each call of `at` while the file `switch` exists.
    pub fn fault_while(self, switch: &Path, at: &str, what: &str) -> Self {
        self.with(json!({ "at": at, "what": what, "switch": switch }))
    }

    /// Does `what` at every call of `at` in a trial's process, and not in the host's.
    pub fn fault_in_trials(self, at: &str, what: &str) -> Self {
        self.with(json!({ "at": at, "what": what, "in_trials": true }))
    }

    /// Does `what` at the next call of `at` in a worker, each time that `switch` is
    /// [armed](Switch::arm).
    pub fn fault_when_armed(self, switch: &Switch, at: &str, what: &str) -> Self {
        let switch = switch.path();
        self.with(json!({ "at": at, "what": what, "switch": switch, "is_spent_by_use": true, "in_workers": true }))
    }

    /// Takes away import, so that isolated it can only adopt the host's memory.
    pub fn without_import(self) -> Self {
        self.fault("import", "unsupported")
    }

    /// Takes away import and handover, so that isolated it keeps its buffers in its worker.
    pub fn with_own_memory(self) -> Self {
        self.without_import().fault("describe", "unsupported").fault("adopt", "unsupported")
    }

    /// Claims one type for its ops, which makes a whole trial quick.
    pub fn only_f32(self) -> Self {
        self.script("devices", json!([{ "capabilities": { "data_types": ["f32"] } }]))
    }

    /// Has the first call of `at` that finds `switch` on hang until it is off.
    pub fn hang_once(self, switch: &Switch, at: &str) -> Self {
        self.with(json!({ "at": at, "what": "hang", "switch": switch.path(), "once": true }))
    }

    /// [`hang_once`](Self::hang_once), among the calls that follow the first call of `since`.
    pub fn hang_once_since(self, since: &str, switch: &Switch, at: &str) -> Self {
        let mut build = self.hang_once(switch, at);
        let fault = build.script["faults"].as_array_mut().unwrap().last_mut().unwrap();
        fault["since"] = json!(since);
        build
    }

    /// Has `switch` count the calls of `at` while it is on.
    pub fn count(self, switch: &Switch, at: &str) -> Self {
        self.fault_while(switch.path(), at, "count")
    }

    /// Gives it a defect, as `tests/fixture/src/defect.rs` describes one.
    pub fn defect(self, defect: Value) -> Self {
        self.script("defect", defect).fault("defect", "fault")
    }

    /// [`defect`](Self::defect), only while `switch` is on.
    pub fn defect_while(self, switch: &Switch, defect: Value) -> Self {
        self.script("defect", defect).fault_while(switch.path(), "defect", "fault")
    }

    /// The plugin file.
    pub fn bytes(&self) -> Vec<u8> {
        let file =
            with_section(COMPILED.clone(), ".hotbay", self.manifest.to_string().as_bytes(), 0);
        with_section(file, ".script", self.script.to_string().as_bytes(), b' ')
    }
}

/// Overwrites a section of a library with `contents` and then `padding`.
pub fn with_section(mut file: Vec<u8>, name: &str, contents: &[u8], padding: u8) -> Vec<u8> {
    let parsed = ElfFile64::<LittleEndian>::parse(&*file).unwrap();
    let (start, len) = parsed.section_by_name(name).unwrap().file_range().unwrap();
    let section = &mut file[start as usize..][..len as usize];
    section.fill(padding);
    section[..contents.len()].copy_from_slice(contents);
    file
}

/// Which build of the fixture serves this stream, as its own code computes it.
pub fn answer_of(stream: &Stream) -> hotbay::Result<u64> {
    let mut answer = stream.alloc::<u64>(1)?;
    stream.fill(&mut answer, 0)?;
    Ok(stream.download(&answer)?[0])
}
