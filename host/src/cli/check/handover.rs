//! Buffers that pass from one instance to the next.

use hotbay::MemoryKind;
use hotbay::plugin_api::abi;
use hotbay_cases::noise;

use super::report::{Checked, Reporter, Stop, during, ensure, skip};
use super::rig::{Buffer, Rig, each_device};
use super::session::{Plugin, Session, call};

/// On both sides of where an allocator turns to whole pages.
const SIZES: [usize; 2] = [300, (1 << 20) + 3];

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        bench.check("commit", |rig| each_sort(rig, committed));
        bench.check("back-out", |rig| each_sort(rig, backed_out));
        bench.check("unknown-deallocator", |rig| {
            each_sort(rig, |old, size, kind| {
                let buffer = old.alloc(size, kind, 0)?;
                let deallocator = abi::Bytes::new(b"no-such-deallocator");
                let (allocation, mut out) =
                    (abi::Allocation { deallocator, ..describe(&buffer, size)? }, 0);
                call!(
                    old.session,
                    table(old)?,
                    adopt,
                    old.device.handle,
                    &raw const allocation,
                    &raw mut out
                )
                .is(abi::STATUS_UNSUPPORTED)
            })
        });
    })
}

fn table(rig: &Rig) -> Checked<abi::HandoverTable> {
    rig.session.plugin.need_overlap()?;
    rig.session.tables().handover.map_or_else(|| skip("it has no handover"), Ok)
}

/// Skipped only if no sort of buffer can be handed over.
fn each_sort(rig: &Rig, case: fn(&Rig, usize, abi::MemoryKind) -> Checked) -> Checked {
    let mut found = table(rig).and(skip("it declines to hand its buffers over"));
    let kinds = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Unified];
    for kind in kinds.into_iter().filter(|&kind| rig.device.facts.has_memory(kind)) {
        for size in SIZES {
            match during(
                format_args!("{size} bytes of {kind} memory"),
                case(rig, size, kind.code()),
            ) {
                Err(Stop::Skipped(_)) => {}
                tried => found = Ok(tried?),
            }
        }
    }
    found
}

fn describe(buffer: &Buffer, size: usize) -> Checked<abi::Allocation> {
    let (rig, deallocator) = (buffer.rig, abi::Bytes::new(b""));
    let (table, mut out) = (
        table(rig)?,
        abi::Allocation { deallocator, address: 0, size: 0, context: 0, kind: 0, reserved: 0 },
    );
    rig.sync()?;
    if !call!(rig.session, table, describe, buffer.handle, &raw mut out)
        .ok_or(abi::STATUS_UNSUPPORTED)?
    {
        return skip("it declines to hand its buffers over");
    }
    ensure!(out.size >= size as u64, "`describe` gave the size as {}", out.size);
    Ok(out)
}

fn adopt<'a>(new: &'a Rig, buffer: &Buffer, size: usize) -> Checked<Buffer<'a>> {
    let (table, allocation, mut handle) = (table(new)?, describe(buffer, size)?, 0);
    let answer =
        call!(new.session, table, adopt, new.device.handle, &raw const allocation, &raw mut handle);
    if !answer.ok_or(abi::STATUS_UNSUPPORTED)? {
        return skip("it declines to hand its buffers over");
    }
    Ok(Buffer { rig: new, handle })
}

/// Moves the memory of `buffer`, of `size` bytes, to `new`'s instance.
pub fn hand_over<'a>(buffer: Buffer, size: usize, new: &'a Rig) -> Checked<Buffer<'a>> {
    let (commit, adopted) = (table(new)?.commit, adopt(new, &buffer, size)?);
    for (buffer, owned) in [(&buffer, 0), (&adopted, 1)] {
        // SAFETY: the ABI's contract.
        unsafe { commit(buffer.rig.session.instance(), &raw const buffer.handle, 1, owned) };
    }
    Ok(adopted)
}

/// Memory that was wrongly freed is likely to be handed out again, and is then overwritten.
fn churn(rig: &Rig, size: usize, kind: abi::MemoryKind) -> Checked {
    let scribbled = |_| {
        let buffer = rig.alloc(size, kind, 0)?;
        rig.fill(buffer.at(0), &[0xdd], size).map(|()| buffer)
    };
    (0..4).map(scribbled).collect::<Checked<Vec<_>>>().map(drop)
}

fn committed(new: &Rig, size: usize, kind: abi::MemoryKind) -> Checked {
    table(new)?;
    let bytes = noise(size, 1);
    let adopted = {
        let session = Session::running(new.session.plugin)?;
        let old = Rig::new(&session, session.same_as(&new.device)?)?;
        let buffer = old.alloc(size, kind, 0)?;
        old.upload(&bytes, buffer.at(0))?;
        let adopted = hand_over(buffer, size, new)?;
        churn(&old, size, kind)?;
        adopted
    };
    churn(new, size, kind)?;
    during("after the old instance ended", adopted.expect(&bytes))
}

fn backed_out(old: &Rig, size: usize, kind: abi::MemoryKind) -> Checked {
    table(old)?;
    let (buffer, bytes) = (old.alloc(size, kind, 0)?, noise(size, 2));
    old.upload(&bytes, buffer.at(0))?;
    {
        let session = Session::running(old.session.plugin)?;
        let new = Rig::new(&session, session.same_as(&old.device)?)?;
        during("while borrowed", adopt(&new, &buffer, size)?.expect(&bytes))?;
        churn(&new, size, kind)?;
    }
    churn(old, size, kind)?;
    during("after the borrower freed its handle", buffer.expect(&bytes))
}
