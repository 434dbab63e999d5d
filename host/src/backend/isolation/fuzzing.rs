//! Runs a [`Proxy`] against workers that are threads, and that answer as the fuzzer's input says.
//!
//! Each worker plays an honest one, except where the input has it lie. Whatever it does, the host must
//! neither panic, nor hang, nor touch memory that it should not.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hotbay_plugin_api::{DeviceFacts, DeviceKind, HealthReport, KernelSource, MemoryKind, Scalar};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::launch::WorkerProcess;
use super::pages::memory_file;
use super::proxy::Proxy;
use super::wire::frame;
use super::wire::lane::{Lane, Shared, UNATTENDED};
use super::wire::message::{FromWorker, Offers, Request, ToWorker, Way};
use crate::backend::reports::ListedDevice;
use crate::backend::{Command, DeviceHandle, Handle, KernelHandle, Limits, Place, WorkerTerms};
use crate::error::{Code, Error, Result};
use crate::time_limit::Cancel;

/// The input. Once it has run out it gives zeros, which stand for honesty.
#[derive(Clone)]
struct Dice(Arc<Mutex<VecDeque<u8>>>);

impl Dice {
    fn byte(&self) -> u8 {
        self.0.lock().pop_front().unwrap_or(0)
    }

    fn bytes(&self) -> Vec<u8> {
        (0..self.byte()).map(|_| self.byte()).collect()
    }

    /// Mostly a small number, as the plausible ones are.
    fn word(&self) -> u64 {
        match self.byte() {
            255 => u64::from_le_bytes([(); 8].map(|()| self.byte())),
            small => small.into(),
        }
    }

    fn error(&self) -> Error {
        let codes =
            [Code::OUT_OF_MEMORY, Code::DEVICE_LOST, Code::CANCELLED, Code::BACKEND_CRASHED];
        Error::new(
            codes[usize::from(self.byte()) % codes.len()].clone(),
            String::from_utf8_lossy(&self.bytes()),
            "",
        )
    }
}

/// A lane, with the place and the number of the last entry that has been read.
struct Reader(Lane, u64, u64);

impl Reader {
    fn attend(&mut self, dice: &Dice) {
        let (Self(lane, position, number), mut words) = (self, Vec::new());
        lane.attendance.0.store(UNATTENDED, SeqCst);
        while let Some(next) = lane
            .has_entry(*position)
            .then(|| lane.read(*position, *number + 1, &mut words))
            .flatten()
        {
            (*position, *number) = (next, *number + 1);
        }
        let progress = &lane.progress.0;
        progress.answered.store(*number, SeqCst);
        progress.done.store(*number, SeqCst);
        while dice.byte() >= 192 {
            let named = [
                &progress.done,
                &progress.failed_from,
                &progress.answered,
                &progress.refused,
                &lane.taken.0,
            ];
            match usize::from(dice.byte()) {
                index @ 0..5 => named[index].store(dice.word(), SeqCst),
                5 => lane.failure.write(&dice.error()),
                6 => lane.refusal.write(&dice.error()),
                7 => lane.attendance.0.store(dice.word() as u32, SeqCst),
                _ => {
                    let index = dice.word() as usize % (size_of::<Shared>() / 8);
                    // SAFETY: a lane has only atomics and padding, and the index is inside it.
                    unsafe { &*std::ptr::from_ref::<Shared>(lane).cast::<AtomicU64>().add(index) }
                        .store(dice.word(), SeqCst);
                }
            }
        }
        lane.wake();
    }
}

fn honest_answer(request: &Request, way: Option<Way>) -> Value {
    match request {
        Request::Load(_) => json!(Offers { has_import: true, ..Offers::default() }),
        Request::Initialize(_) => json!([]),
        Request::Devices => {
            let facts = DeviceFacts::new(0, "only", "only", DeviceKind::Cpu);
            json!([ListedDevice { handle: DeviceHandle(9), facts }])
        }
        Request::Health(_) => json!(HealthReport::healthy()),
        Request::Metrics => json!({ "memory_used_bytes": 1 }),
        Request::FreeMemory(_) | Request::PoolLimit(_) | Request::Elapsed(..) => json!(4096),
        Request::Supports(..) => json!(true),
        Request::FindWay(_, kind) => {
            json!(way.filter(|way| way.is_in_host() || *kind == MemoryKind::Device))
        }
        _ => Value::Null,
    }
}

fn play_worker(mut socket: &UnixStream, dice: &Dice, way: Option<Way>) -> std::io::Result<()> {
    let mut lanes = HashMap::new();
    loop {
        let (message, with) = frame::receive(socket, u64::MAX)?;
        let (mut call, request) = match message {
            ToWorker::Call(call, request) => (call, request),
            ToWorker::Attend(point) => {
                if let Some(reader) = lanes.get_mut(&point.stream) {
                    Reader::attend(reader, dice);
                }
                continue;
            }
            _ => continue,
        };
        let (mut value, mut bytes, mut file) = (Ok(honest_answer(&request, way)), Vec::new(), None);
        match (request, with.descriptor) {
            (Request::CreateStream(number, _), Some(lane)) => {
                drop(lanes.insert(number, Reader(Lane::open(lane)?, 0, 0)))
            }
            (Request::Download(_, len), _) => bytes = vec![0; len],
            (Request::CreateBlock(..), _) => file = Some(memory_file("fuzz", 1)?),
            _ => {}
        }
        match dice.byte() {
            245 => value = Ok(json!(Way::Share { granularity: dice.word() as usize })),
            246 => value = Ok(json!(dice.word())),
            247 => value = Ok(serde_json::from_slice(&dice.bytes()).unwrap_or_default()),
            248 => value = Err(dice.error().into()),
            249 => (bytes, file) = (dice.bytes(), None),
            250 => call = dice.word(),
            251 => socket.write_all(&dice.bytes())?,
            252 => socket.write_all(
                &[
                    &b"hotbay\r\n"[..],
                    &dice.word().to_ne_bytes(),
                    &dice.word().to_ne_bytes(),
                    &dice.bytes(),
                ]
                .concat(),
            )?,
            253 => frame::send(
                socket,
                &FromWorker::Log(dice.word() as u32, dice.error().to_string()),
                &[],
                None,
            )?,
            254 => frame::send(socket, &FromWorker::DeviceLost(dice.error().into()), &[], None)?,
            255 => return Ok(()),
            _ => {}
        }
        frame::send(
            socket,
            &FromWorker::Reply(call, value),
            &bytes,
            file.as_ref().map(AsFd::as_fd),
        )?;
    }
}

/// Makes each sort of call, and keeps the handles that must be destroyed.
fn play_program(proxy: &Proxy, handles: &mut Vec<Handle>) -> Result<()> {
    let (flag, patience) = (Cancel::default(), Duration::from_millis(1));
    proxy.initialize("{}", &flag)?;
    proxy.start(&flag)?;
    let Some(device) = proxy.devices()?.first().map(|listed| listed.handle) else { return Ok(()) };
    proxy.serve();
    let mut keep = |handle| handles.push(handle);
    let buffer = proxy
        .alloc(device, 100, MemoryKind::Device, true)
        .inspect(|&it| keep(Handle::Buffer(it)))?;
    let mut stream = || proxy.create_stream(device).inspect(|&it| keep(Handle::Stream(it)));
    let ([first, second], to) = ([stream()?, stream()?], Place { buffer, offset: 0 });
    let fill: Command<_, KernelHandle> = Command::Fill { to, value: Scalar::new(1_u8), count: 100 };
    for _ in 0..2 {
        let _ = proxy.upload(first, &[1; 100], to);
        let _ = proxy.submit(first, fill);
        for event in [proxy.record(first), proxy.record_fence(first)].into_iter().flatten() {
            keep(Handle::Event(event));
            let _ = (
                proxy.order_after(second, event),
                proxy.wait_event(event, patience),
                proxy.elapsed(event, event),
            );
        }
        let _ = [first, second].map(|stream| proxy.wait_stream(stream, patience));
        let _ = (
            proxy.download(first, to, &mut [0; 100]),
            proxy.health(device),
            proxy.metrics(),
            proxy.free_memory(device),
        );
        let _ = proxy
            .alloc(device, 50, MemoryKind::Pinned, true)
            .map(|it| proxy.destroy(Handle::Buffer(it)));
        let _ = proxy.compile(device, &KernelSource::map("")).map(|it| keep(Handle::Kernel(it)));
    }
    proxy.freeze(buffer)?;
    proxy.pause()?;
    proxy.serve();
    proxy.reconfigure("{}")?;
    proxy.stop(&flag)
}

/// The fuzz target for the host's side of the protocol.
pub fn fuzz_worker_protocol(input: &[u8]) {
    let dice = Dice(Arc::new(Mutex::new(input.iter().copied().collect())));
    let ways = [
        Some(Way::Import { is_native: true }),
        Some(Way::Adopt { is_native: true, is_from_malloc: true }),
        Some(Way::Share { granularity: 4096 }),
        None,
    ];
    let (way, threads) =
        (ways[usize::from(dice.byte()) % ways.len()], Arc::new(Mutex::new(Vec::new())));
    let started = threads.clone();
    let launcher = move || {
        let ((ours, theirs), dice) =
            (UnixStream::pair().expect("a socket can be made"), dice.clone());
        started.lock().push(std::thread::spawn(move || drop(play_worker(&theirs, &dice, way))));
        Ok((ours, WorkerProcess::without_child().expect("a lifeline can be made")))
    };
    let limit = Duration::from_millis(50);
    let terms = WorkerTerms {
        probe: Default::default(),
        id: "fuzz".to_owned(),
        staged: None,
        limits: Limits { step: limit, work: Some(limit), retry: Duration::from_micros(100) },
        notify: Box::new(drop),
    };
    if let Ok(proxy) = Proxy::load_with(Box::new(launcher), terms, &Cancel::default()) {
        let mut handles = Vec::new();
        let _ = play_program(&proxy, &mut handles);
        for handle in handles {
            let _ = proxy.destroy(handle);
        }
        assert!(proxy.end().retained.is_none(), "a worker was not seen to end");
    }
    for thread in std::mem::take(&mut *threads.lock()) {
        thread.join().expect("the worker does not panic");
    }
}
