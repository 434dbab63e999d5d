//! The plugin in a real host: loading it, swapping it for itself, and unloading it.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hotbay::plugin_api::abi;
use hotbay::{Accelerator, Builder, Code, EventKind, Host, OpMemory, Step, Subscription};
use hotbay_cases::noise;
use serde_json::json;

use super::Subject;
use super::lifecycle::on_each_device;
use super::named;
use super::report::{Checked, Reporter, Stop, ensure, skip};
use super::rig::same_bytes;
use super::session::{Answer, Plugin, Session, need_overlap};

pub const SWAPS: usize = 3;

/// A host with this plugin alone, and none of the user's pins or policy. An op plugin gets a backend, and
/// the devices are then those that it can work on.
pub fn start(
    subject: &Subject,
    builder: Builder,
) -> Checked<(Host, Subscription, Vec<Accelerator>)> {
    let dir = tempfile::tempdir_in(&subject.scratch)?.keep();
    let ending = if subject.file.is_dir() { ".hotbay" } else { std::env::consts::DLL_SUFFIX };
    let (entry, config_file) = (dir.join(format!("plugin{ending}")), dir.join("config.json"));
    present(&subject.file, &entry)?;
    let mut config = json!({
        "allow_world_writable": true,
        "cache_dir": "..",
        "state_dir": "..",
        // The group `ops` runs the trial's cases, and says more about a failure.
        "trial_seconds": 0,
        "timeout_seconds": subject.timeout.as_secs().min(86_400),
        "plugins": { &subject.manifest.id: { "config": subject.config } },
    });
    if let Some((file, own)) = &subject.ground {
        let (file, id) = (Path::new(file), hotbay::inspect(file)?["id"].take());
        present(file, &dir.join("backend").with_extension(file.extension().unwrap_or_default()))?;
        config["plugins"][id.as_str().unwrap_or_default()] = json!({ "config": own });
    }
    fs::write(&config_file, config.to_string())?;
    let needs_cpu = subject.manifest.op_memory == Some(OpMemory::Host);
    let builder = builder.plugin_dir(dir).builtin(needs_cpu).config_file(config_file);
    let events = builder.subscribe();
    let host = builder.start()?;
    let devices = host.accelerators().list();
    let status = host.status();
    let refusals = (status.files.into_iter())
        .filter(|file| file.path.as_ref().and_then(|path| path.file_name()) == entry.file_name())
        .map(|file| file.error);
    if let Some(error) =
        refusals.chain(status.plugins.into_iter().map(|own| own.error)).flatten().next()
    {
        return Err(failure(&error));
    }
    ensure!(!devices.is_empty(), "it lists no device");
    Ok((host, events, devices))
}

/// The host knows the plugin only by the name `plugin`, which its errors start with.
fn failure(error: &hotbay::Error) -> Stop {
    let after = |ending| error.message().split_once(&format!("plugin{ending}: ")).map(|it| it.1);
    let words = after(std::env::consts::DLL_SUFFIX).or(after(".hotbay")).unwrap_or(error.message());
    Stop::Failed(format!("[{}] {words}\n  help: {}", error.code(), error.help()))
}

/// Through a link, the host finds the libraries beside the real file.
#[cfg(unix)]
fn present(file: &Path, entry: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(file, entry)
}

/// A symbolic link takes a privilege, so the libraries beside the file are brought along.
#[cfg(windows)]
fn present(file: &Path, entry: &Path) -> io::Result<()> {
    if file.is_dir() {
        fs::create_dir(entry)?;
        for member in fs::read_dir(file)? {
            let (from, to) = member.map(|it| (it.path(), entry.join(it.file_name())))?;
            if from.is_dir() { present(&from, &to)? } else { fs::copy(from, to).map(drop)? }
        }
        return Ok(());
    }
    fs::copy(file, entry)?;
    for neighbour in fs::read_dir(std::path::absolute(file)?.with_file_name(""))? {
        let path = neighbour?.path();
        let place = entry.with_file_name(path.file_name().unwrap_or_default());
        if path.extension().is_some_and(|end| end.eq_ignore_ascii_case("dll"))
            && hotbay::inspect(&path).is_err_and(|error| *error.code() == Code::NOT_A_PLUGIN)
            && !place.exists()
        {
            fs::hard_link(&path, &place).or_else(|_| fs::copy(&path, &place).map(drop))?;
        }
    }
    Ok(())
}

/// The host checks its tables, starts it and checks its known answers. The probe comes later: it
/// tries the handover too, about which the groups in between can say more.
pub fn load(subject: &Subject, report: &Reporter) {
    report.check("host", None, || start(subject, Host::builder().without_probe()).map(drop));
}

pub fn swap(subject: &Subject, report: &Reporter) {
    report.check("probe", None, || start(subject, Host::builder()).map(drop));
    report.check("statics", None, || {
        let status = start(subject, Host::builder())?.0.status();
        let mut warnings = status.plugins.iter().flat_map(|plugin| &plugin.warnings);
        let shared = warnings.find(|warning| *warning.code() == Code::SHARED_STATICS);
        shared.map_or(Ok(()), |warning| Err(failure(warning)))
    });
    report.check("under-traffic", None, || {
        need_overlap(subject)?;
        let (host, _, devices) = start(subject, Host::builder())?;
        devices.iter().try_for_each(|device| match subject.manifest.op_memory {
            Some(_) => named::swap_under_traffic(subject, &host, &device.create_context()?),
            None => swap_under_traffic(&host, device),
        })
    });
}

fn swap_under_traffic(host: &Host, device: &Accelerator) -> Checked {
    let (stream, bytes) = (device.create_context()?.create_stream()?, noise(1 << 20, 1));
    let (large, small) = (stream.upload(&bytes)?, stream.upload(&bytes[..300])?);
    let is_over = AtomicBool::new(false);
    let traffic = || {
        let stream = device.create_context()?.create_stream()?;
        loop {
            let (is_last, mut copy) = (is_over.load(Relaxed), stream.alloc::<u8>(small.len())?);
            stream.copy(&small, &mut copy)?;
            same_bytes(&stream.download(&copy)?, &bytes[..300])?;
            if is_last {
                return Checked::Ok(());
            }
        }
    };
    thread::scope(|scope| {
        let traffic = scope.spawn(traffic);
        let swapped = (0..SWAPS).try_for_each(|_| host.reload(device.plugin()).map(drop));
        is_over.store(true, Relaxed);
        swapped?;
        traffic.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    same_bytes(&stream.download(&large)?, &bytes)
}

/// The host comes first. A copy that this process had loaded before could take the blame for what
/// is done only once in a process, such as setting a default in the environment.
pub fn unload(subject: &Subject, report: &Reporter) {
    report.check("unmapped", None, || {
        let in_a_host = if cfg!(windows) {
            skip("on Windows, no plugin is unloaded")
        } else {
            unmapped(subject)
        };
        let plugin = &Plugin::load(subject)?;
        plugin.settle(on_each_device(&Session::running(plugin)?, |rig| rig.exercise(1)))?;
        // SAFETY: the ABI's contract; the one instance is destroyed.
        let answer = Answer::of("can_unload", |error| unsafe {
            (plugin.tables.lifecycle.can_unload)(error)
        });
        if ![abi::STATUS_OK, abi::STATUS_PENDING].contains(&answer.status) {
            return answer.is(answer.status).and(skip("it says that its code must stay mapped"));
        }
        in_a_host
    });
}

/// A thread that used the backend ends only after the unloading, and must find nothing dangling.
fn unmapped(subject: &Subject) -> Checked {
    let (host, mut events, devices) = start(subject, Host::builder())?;
    let ((used, has_used), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let own = subject.clone();
    let user = thread::spawn(move || {
        let round_trip = |device: Accelerator| {
            let stream = device.create_context()?.create_stream()?;
            stream.download(&stream.upload(&[1_u8])?)?;
            named::exercise(&own, stream.context())
        };
        let _ = used.send(devices.into_iter().try_for_each(round_trip));
        let _ = released.recv();
    });
    has_used.recv().expect("the thread answers")?;
    host.step(&subject.manifest.id, Step::Stop)?;
    host.step(&subject.manifest.id, Step::Unload)?;
    drop(release);
    user.join().expect("the thread only waits");
    while let Some(event) = events.next_timeout(Duration::ZERO) {
        if let EventKind::Retained { reason, .. } = event.kind {
            return Err(Stop::Failed(format!("its code stays mapped: {reason}")));
        }
    }
    Ok(())
}
