//! What a backend says about its devices.

use std::collections::BTreeMap;

use hotbay::plugin_api::abi;
use hotbay::{Health, HealthReport};

use super::ops;
use super::report::{Checked, Reporter, ensure, skip};
use super::rig::{Rig, each_device};
use super::session::{Plugin, Session, call, fetch, json};

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        bench.check("listed", listed);
        bench.check("within-manifest", within_manifest);
        bench.check("claims", claims);
        bench.check("health", health);
        bench.check("metrics", |rig| metrics(rig.session));
        bench.check("free-memory", free_memory);
        bench.check("native", native);
    })
}

fn listed(rig: &Rig) -> Checked {
    let (all, handle) = (rig.session.devices()?, rig.device.handle);
    ensure!(handle != 0, "its handle is 0");
    ensure!(!rig.device.facts.stable_id.is_empty(), "its stable id is empty");
    let sharing = all.iter().filter(|device| device.handle == handle).count();
    ensure!(sharing == 1, "a second `list` has {sharing} devices with its handle");
    ensure!(rig.session.same_as(&rig.device)?.handle == handle, "its handle has changed");
    Ok(())
}

fn within_manifest(rig: &Rig) -> Checked {
    let most = &rig.session.plugin.subject.manifest.capabilities;
    let beyond: Vec<_> = rig.can().names().filter(|name| !most.has(name)).collect();
    ensure!(beyond.is_empty(), "it claims {}, which the manifest does not", beyond.join(", "));
    Ok(())
}

/// Claims that no other check would find empty.
fn claims(rig: &Rig) -> Checked {
    let can = rig.can();
    let has_kernels = rig.session.tables().kernel.is_some();
    let claims_kernels = !can.languages.is_empty() || can.jit || can.aot;
    ensure!(
        has_kernels || !claims_kernels,
        "it claims kernels, but has no {}",
        abi::KERNEL_INTERFACE
    );
    for op in ops::ALL.iter().filter(|op| can.ops.contains(&op.name)) {
        let is_offered = can.data_types.iter().any(|&input| op.is_offered(rig, input));
        ensure!(is_offered, "it claims {}, but supports it for none of its types", op.name);
    }
    // With kernels or operations that the suite does not know, a type may have another use.
    let is_known = |name: &hotbay::OpName| ops::ALL.iter().any(|op| op.name == *name);
    if can.languages.is_empty() && can.ops.iter().all(is_known) {
        for &data_type in &can.data_types {
            let is_used = ops::ALL.iter().any(|op| op.uses(rig, data_type));
            ensure!(is_used, "it claims {data_type}, but supports no operation on it");
        }
    }
    Ok(())
}

pub fn health(rig: &Rig) -> Checked {
    let (session, device) = (rig.session, rig.device.handle);
    let report = json(|sink| call!(session, session.tables().lifecycle, health, device, sink))?;
    let HealthReport { status, reason, .. } = report.unwrap_or_else(HealthReport::healthy);
    ensure!([Health::Healthy, Health::Degraded].contains(&status), "it is {status}: {reason}");
    Ok(())
}

pub fn metrics(session: &Session) -> Checked {
    json::<BTreeMap<String, f64>>(|sink| call!(session, session.tables().lifecycle, metrics, sink))
        .map(drop)
}

/// The bytes that could be allocated now, if the backend says.
pub fn free_bytes(rig: &Rig) -> Checked<Option<u64>> {
    let mut free = 0;
    let answer = call!(rig.session, rig.table(), free_memory, rig.device.handle, &raw mut free);
    Ok(answer.ok_or(abi::STATUS_UNSUPPORTED)?.then_some(free))
}

fn free_memory(rig: &Rig) -> Checked {
    let Some(free) = free_bytes(rig)? else { return skip("it does not report free memory") };
    let total = rig.device.facts.total_memory;
    ensure!(total == 0 || free <= total, "{free} bytes are free, of {total} in all");
    Ok(())
}

fn native(rig: &Rig) -> Checked {
    let Some(table) = rig.session.tables().native else {
        return skip("it lends no native handles");
    };
    let buffers = [rig.alloc(64, abi::MEMORY_DEVICE, 0)?, rig.alloc(64, abi::MEMORY_DEVICE, 0)?];
    let mut stream = 0;
    call!(rig.session, table, enter, rig.stream, &raw mut stream).ok()?;
    let [first, second] =
        buffers.each_ref().map(|buffer| fetch!(rig.session, table, address, buffer.handle));
    call!(rig.session, table, leave, rig.stream).ok()?;
    ensure!(first? != second?, "two buffers have one address");
    rig.exercise(1)
}
