//! What a later host, or a greedy program, may ask for. Each must be refused, with no harm done.

use hotbay::plugin_api::abi;
use hotbay::{KernelSource, Language};

use super::kernels::Kernel;
use super::ops::{self, Descriptor, Placed};
use super::report::{Checked, Reporter, during, ensure, skip};
use super::rig::{Rig, each_device};
use super::session::{Plugin, call};

/// No release has given these a meaning.
const UNKNOWN: u32 = 0x7fff_0000;
const UNKNOWN_FLAG: u64 = 1 << 62;

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        let check = |name, refused: &dyn Fn(&Rig) -> Checked| {
            bench.check(name, |rig| {
                refused(rig).and_then(|()| during("afterwards", rig.exercise(1)))
            });
        };
        let (device, unsupported) = (abi::MEMORY_DEVICE, abi::STATUS_UNSUPPORTED);
        check("alloc-flag", &|rig| alloc(rig, 64, device, UNKNOWN_FLAG, unsupported));
        check("memory-kind", &|rig| alloc(rig, 64, UNKNOWN, 0, unsupported));
        check("too-large", &|rig| {
            let refused = |size| alloc(rig, size, device, 0, abi::STATUS_OUT_OF_MEMORY);
            // The first is small if cut to 32 bits. The second is the most that a host asks for.
            [(1 << 60) + 64, i64::MAX as u64].into_iter().try_for_each(refused)
        });
        check("op-code", &|rig| op(rig, |descriptor, _| descriptor.code = UNKNOWN));
        check("op-flag", &|rig| op(rig, |descriptor, _| *descriptor.flags() |= UNKNOWN_FLAG));
        check("op-type", &|rig| op(rig, |descriptor, _| *descriptor.input_type() = UNKNOWN));
        check("op-size", &|rig| op(rig, |_, cut| *cut = 8));
        check("language", &|rig| {
            let source = KernelSource::native(Language::new("no-such-language"), "main", "?");
            Kernel::build(rig, &source)?.0.is(unsupported)
        });
    })
}

fn alloc(rig: &Rig, size: u64, kind: abi::MemoryKind, flags: u64, refusal: abi::Status) -> Checked {
    const UNTOUCHED: u64 = 0x5eed;
    let mut out = UNTOUCHED;
    let answer =
        call!(rig.session, rig.table(), alloc, rig.device.handle, size, kind, flags, &raw mut out);
    during(format_args!("size {size}, kind {kind}, flags {flags:#x}"), answer.is(refusal))?;
    ensure!(out == UNTOUCHED, "`alloc` failed, and wrote to its output");
    Ok(())
}

/// Spoils an operation that the device supports: its code, its descriptor, or the size given.
fn op(rig: &Rig, spoil: fn(&mut Descriptor, &mut u64)) -> Checked {
    let Some(case) = ops::any_case(rig) else { return skip("it supports no operation") };
    let (placed, name) = (Placed::new(rig, &case)?, case.op());
    let spoilt = |mut descriptor| {
        let mut cut = 0;
        spoil(&mut descriptor, &mut cut);
        (descriptor, cut)
    };
    let (descriptor, cut) = spoilt(Descriptor::new(&case, Default::default()));
    let (start, size) = descriptor.raw();
    let is_supported = ops::supports(rig, descriptor.code, (start, size - cut));
    ensure!(!is_supported, "{name}: `supports` answered \"ok\"");
    let (descriptor, cut) = spoilt(placed.descriptor());
    let (start, size) = descriptor.raw();
    let answer = ops::submit(rig, descriptor.code, (start, size - cut))?;
    during(name, answer.is(abi::STATUS_UNSUPPORTED))?;
    placed.expect_untouched()
}
