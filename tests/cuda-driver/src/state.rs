//! The simulated machine, and what every call goes through.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};

use serde_json::{Value, json};

use crate::capture::Capture;
use crate::cublas::Handle;
use crate::device::Device;
use crate::memory::{Kind, Memory};
use crate::module::{Function, Module};
use crate::script::{self, Script};
use crate::shareable::Shareable;
use crate::stream::{Event, Stream};

pub(crate) type Code = i32;
pub(crate) const INVALID_VALUE: Code = 1;
pub(crate) const OUT_OF_MEMORY: Code = 2;
pub(crate) const INVALID_CONTEXT: Code = 201;
pub(crate) const INVALID_HANDLE: Code = 400;
pub(crate) const NOT_READY: Code = 600;
pub(crate) const ILLEGAL_ADDRESS: Code = 700;
pub(crate) const MISALIGNED_ADDRESS: Code = 716;
pub(crate) const LAUNCH_FAILED: Code = 719;

/// The functions that wait for queued work.
const WAITING: [&str; 4] =
    ["cuStreamSynchronize", "cuEventSynchronize", "cuMemFree_v2", "cuMemFreeHost"];

static STATE: LazyLock<Mutex<State>> =
    LazyLock::new(|| Mutex::new(State { script: Script::read(), ..State::default() }));
pub(crate) static SCRIPT_CHANGED: Condvar = Condvar::new();

thread_local! {
    /// The thread's stack of contexts: a byte for each, holding its device plus 1.
    pub(crate) static CONTEXTS: Cell<u128> = const { Cell::new(0) };
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) script: Script,
    /// Empty until `cuInit` has succeeded.
    pub(crate) devices: Vec<Device>,
    /// The process in which it succeeded. The driver is of no use in a child that this one forks.
    pub(crate) process: u32,
    pub(crate) exiting: bool,
    pub(crate) capture: Capture,
    pub(crate) memory: Memory,
    pub(crate) shareable: Shareable,
    pub(crate) streams: Objects<Stream>,
    pub(crate) events: Objects<Event>,
    pub(crate) modules: Objects<Module>,
    pub(crate) functions: Objects<Function>,
    pub(crate) blas: Objects<Handle>,
    /// Microseconds: each piece of work takes one.
    pub(crate) clock: u64,
    /// How many timed events have been made.
    pub(crate) timed_events: u64,
    calls: BTreeMap<&'static str, u64>,
}

/// Objects by handle, each with its device. No handle is given twice.
pub(crate) struct Objects<T> {
    pub(crate) all: BTreeMap<u64, (usize, T)>,
}

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self { all: BTreeMap::new() }
    }
}

impl<T> Objects<T> {
    pub(crate) fn add(&mut self, device: usize, object: T) -> u64 {
        use std::sync::atomic::{AtomicU64, Ordering};
        static NEXT: AtomicU64 = AtomicU64::new(0x1000);
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        self.all.insert(handle, (device, object));
        handle
    }

    pub(crate) fn get(&mut self, device: usize, handle: u64) -> Result<&mut T, Code> {
        let sort = std::any::type_name::<T>();
        match self.all.get_mut(&handle) {
            Some((owner, object)) if *owner == device => Ok(object),
            Some(_) => Err(misuse(INVALID_HANDLE, format!("a {sort} of another context"))),
            None => Err(misuse(INVALID_HANDLE, format!("{handle:#x} is no live {sort}"))),
        }
    }

    pub(crate) fn remove(&mut self, device: usize, handle: u64) -> Result<T, Code> {
        self.get(device, handle)?;
        Ok(self.all.remove(&handle).expect("it was just found").1)
    }

    pub(crate) fn count_on(&self, device: usize) -> usize {
        self.all.values().filter(|(owner, _)| *owner == device).count()
    }
}

/// Logs something that correct code never does, and returns `code`.
pub(crate) fn misuse(code: Code, what: impl std::fmt::Display) -> Code {
    let log =
        std::fs::File::options().create(true).append(true).open(script::beside_library(".log"));
    // Without the log, a test has ended and removed its folder.
    if log.and_then(|mut log| log.write_all(format!("{what}\n").as_bytes())).is_err() {
        eprintln!("simulated driver: {what}");
    }
    code
}

pub(crate) fn require(holds: bool, otherwise: &str) -> Result<(), Code> {
    if holds { Ok(()) } else { Err(misuse(INVALID_VALUE, otherwise)) }
}

pub(crate) fn lock() -> MutexGuard<'static, State> {
    STATE.lock().expect("a panic here aborts")
}

pub(crate) fn call(name: &'static str, body: impl FnOnce(&mut State) -> Result<(), Code>) -> Code {
    let mut state = lock();
    *state.calls.entry(name).or_default() += 1;
    let held = |State { script, .. }: &mut State| {
        script.hang.iter().any(|hung| hung == name) || script.hold && WAITING.contains(&name)
    };
    let mut state = SCRIPT_CHANGED.wait_while(state, held).expect("a panic here aborts");
    if state.exiting {
        return misuse(4, format!("{name} was called after the driver's exit handler"));
    }
    if let Some(code) = state.script.failure(name) {
        if let (700 | 710 | 719, Some(device)) = (code, top_context()) {
            state.devices[device].lost = Some(code);
        }
        return code;
    }
    if state.devices.is_empty()
        && !["cuInit", "cuDriverGetVersion", "cuGetErrorString"].contains(&name)
    {
        return misuse(3, format!("{name} was called before cuInit succeeded"));
    }
    if !state.devices.is_empty()
        && state.process != std::process::id()
        && name != "cuGetErrorString"
    {
        return 3;
    }
    state.guard_capture(name).and_then(|()| body(&mut state)).err().unwrap_or(0)
}

/// The device of the thread's current context.
pub(crate) fn top_context() -> Option<usize> {
    (CONTEXTS.get() as u8 as usize).checked_sub(1)
}

impl State {
    /// As [`top_context`], which must exist and be sound.
    pub(crate) fn current(&self) -> Result<usize, Code> {
        let device =
            top_context().ok_or_else(|| misuse(INVALID_CONTEXT, "no context is current"))?;
        match self.devices[device] {
            Device { retained: 0, .. } => Err(misuse(709, "the current context was destroyed")),
            Device { lost: Some(code), .. } => Err(code),
            _ => Ok(device),
        }
    }

    /// The objects in a device's context, by sort.
    pub(crate) fn alive(&self, device: usize) -> [(&'static str, usize); 6] {
        [
            ("memory_handles", self.shareable.handles.count_on(device)),
            ("allocations", self.memory.on(device).count()),
            ("streams", self.streams.count_on(device)),
            ("events", self.events.count_on(device)),
            ("modules", self.modules.count_on(device)),
            ("cublas_handles", self.blas.count_on(device)),
        ]
    }

    pub(crate) fn report(&self) -> Value {
        let mut alive = BTreeMap::<_, usize>::new();
        for (sort, count) in (0..self.devices.len()).flat_map(|device| self.alive(device)) {
            *alive.entry(sort).or_default() += count;
        }
        let all = || (0..self.devices.len()).flat_map(|device| self.memory.on(device));
        let streams = self.streams.all.values();
        json!({
            "calls": self.calls,
            "alive": alive,
            "references": self.devices.iter().map(|device| device.retained).collect::<Vec<_>>(),
            "timed_events": self.timed_events,
            "bytes": all().map(|block| block.size).sum::<usize>(),
            "managed": all().filter(|block| block.kind == Kind::Managed).count(),
            "priorities": streams.map(|(_, stream)| stream.priority).collect::<Vec<_>>(),
        })
    }
}
