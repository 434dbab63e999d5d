//! The host is dropped while queued work outlasts `drain_seconds`.

use hotbay::{Code, MemoryKind, args};
use hotbay_test_support::{Background, Brake, Fixture, Site, wait_until};
use serde_json::json;

use crate::unloading::mapped;
use crate::{Rig, compile, named_kernel};

fn rig() -> Rig {
    Rig::manual(Site::new(), json!({ "drain_seconds": 0.05 }), Fixture::new(1))
}

#[test]
fn every_call_fails_from_then_on() {
    let Rig { stream, host, site: _site, .. } = rig();
    let (context, kernel) = (stream.context(), compile(&stream, &named_kernel("mine")));
    let (idle, mut buffer) =
        (context.create_stream().unwrap(), context.alloc_in::<u32>(MemoryKind::Pinned, 1).unwrap());
    let (_brake, event) = (Brake::on(&stream), stream.record().unwrap());
    let pending = [stream.synchronize_async(), event.wait_async()];
    drop(host);
    let refused = |name: &str, outcome: hotbay::Result<()>| {
        assert_eq!(outcome.map_err(|error| error.code().clone()), Err(Code::UNAVAILABLE), "{name}");
    };
    for stream in [&idle, &stream] {
        refused("fill", stream.fill(&mut buffer, 1));
        refused("run", stream.run(&kernel, 1, args![&mut buffer]));
        refused("download", stream.download(&buffer).map(drop));
        refused("record", stream.record().map(drop));
        refused("synchronize", stream.synchronize());
    }
    refused("alloc", context.alloc::<u8>(1).map(drop));
    refused("create_stream", context.create_stream().map(drop));
    refused("view", buffer.view().map(drop));
    refused("an event's wait", event.wait());
    refused("free_memory", context.accelerator().free_memory().map(drop));
    pending.into_iter().for_each(|task| refused("a pending wait", task.wait()));
}

#[test]
fn dropping_the_handles_does_not_wait_and_the_plugin_goes_when_the_work_ends() {
    let Rig { stream, host, site, .. } = rig();
    let (mut buffer, brake) = (stream.alloc::<u8>(1 << 20).unwrap(), Brake::on(&stream));
    stream.fill(&mut buffer, 1).unwrap();
    drop(host);
    let last_drops = Background::start(move || drop((buffer, stream)));
    last_drops.join();
    assert_eq!(mapped(&site), 1, "its code is still running");
    drop(brake);
    wait_until("the plugin is unmapped", || mapped(&site) == 0);
}

#[test]
fn the_plugin_stays_until_the_last_handle_goes_though_the_work_has_ended() {
    let Rig { stream, host, site, .. } = rig();
    let mut buffer = stream.context().alloc_in::<u8>(MemoryKind::Pinned, 1 << 20).unwrap();
    let (mut view, brake) = (buffer.view_mut().unwrap(), Brake::on(&stream));
    drop((host, brake, stream));
    view.fill(3);
    assert_eq!((mapped(&site), view[view.len() - 1]), (1, 3));
    drop(view);
    drop(buffer);
    wait_until("the plugin is unmapped", || mapped(&site) == 0);
}
