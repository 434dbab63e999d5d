//! Repeats what should leave nothing behind, and watches what the process and the device hold.

#[cfg(windows)]
mod windows;

use hotbay::plugin_api::abi;
use hotbay::{KernelSource, Role};

use super::kernels::{Kernel, working_type};
use super::lifecycle::on_each_device;
use super::report::{Checked, Reporter, ensure, skip};
use super::rig::{Rig, each_device};
use super::session::{Plugin, Session};
use super::{devices, handover, ops};
#[cfg(windows)]
use windows::process;

/// Caches and pools fill up and stop. Only growth in every one of this many spells is a leak.
const SPELLS: usize = 5;

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    report.check("instances", None, || {
        let life = || on_each_device(&Session::running(plugin)?, |rig| rig.exercise(1));
        plugin.settle(steady(None, 4, life))
    });
    each_device(plugin, report, |bench| {
        bench.check("buffers", |rig| {
            let cycle = |size| rig.alloc(size, abi::MEMORY_DEVICE, 0).map(drop);
            steady(Some(rig), 32, || [100, 1 << 20].into_iter().try_for_each(cycle))
        });
        bench.check("streams", |rig| steady(Some(rig), 32, || rig.beside().map(drop)));
        bench.check("events", |rig| steady(Some(rig), 256, || rig.record()?.wait()));
        bench.check("ops", |rig| {
            let Some(case) = ops::any_case(rig) else {
                return skip("it supports no operation");
            };
            steady(Some(rig), 32, || ops::try_case(rig, &case))
        });
        bench.check("kernels", |rig| {
            let source =
                KernelSource::map("out = i").param("out", working_type(rig)?, Role::Output);
            steady(Some(rig), 4, || Kernel::build(rig, &source)?.0.ok())
        });
        bench.check("handover", |rig| {
            const SIZE: usize = 1 << 20;
            rig.session.plugin.need_overlap()?;
            let session = Session::running(rig.session.plugin)?;
            let next = Rig::new(&session, session.same_as(&rig.device)?)?;
            // There and back, so that neither side's pool only ever receives.
            steady(Some(rig), 8, || {
                let there =
                    handover::hand_over(rig.alloc(SIZE, abi::MEMORY_DEVICE, 0)?, SIZE, &next)?;
                handover::hand_over(there, SIZE, rig).map(drop)
            })
        });
    })
}

/// What is measured, and the least growth for each repetition that counts.
const GAUGES: [(&str, i64); 5] = [
    ("bytes of heap", 16),
    ("bytes of address space", 4096),
    ("threads", 1),
    ("open files", 1),
    ("bytes of device memory", 4096),
];

pub fn steady(rig: Option<&Rig>, repeats: i64, cycle: impl Fn() -> Checked) -> Checked {
    let spell = || {
        (0..repeats).try_for_each(|_| cycle())?;
        let [heap, space, threads, files] = process()?;
        // Memory that is shared with the host moves with every other program.
        let own = rig.filter(|rig| rig.device.facts.dedicated);
        let free = own.map(devices::free_bytes).transpose()?.flatten().unwrap_or(0);
        Checked::Ok([heap, space, threads, files, -(free as i64)])
    };
    let (mut last, mut least) = (spell()?, [i64::MAX; GAUGES.len()]);
    for spells in 1.. {
        let now = spell()?;
        least = std::array::from_fn(|gauge| least[gauge].min(now[gauge] - last[gauge]));
        last = now;
        // The heap is judged last and given longer, since it also grows while the allocator's caches fill.
        let mut gauges = (1..GAUGES.len()).chain([0]);
        let Some(gauge) = gauges.find(|&it| least[it] >= GAUGES[it].1 * repeats) else { break };
        let most = if gauge == 0 { 4 * SPELLS } else { SPELLS };
        ensure!(spells < most, "each leaves {} {} behind", least[gauge] / repeats, GAUGES[gauge].0);
    }
    Ok(())
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn process() -> Checked<[i64; 4]> {
    let entries = |dir| std::fs::read_dir(dir).map(|entries| entries.count() as i64);
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size =
        status.lines().find_map(|line| line.strip_prefix("VmSize:")?.split_whitespace().next());
    let space = 1024 * size.and_then(|kib| kib.parse().ok()).unwrap_or(0);
    // SAFETY: `mallinfo` has no precondition. Unlike `mallinfo2`, every glibc has it.
    let heap = i64::from(unsafe { libc::mallinfo() }.uordblks as u32);
    // SAFETY: the name is a C string, and the symbol is only looked for.
    let has_sanitizer =
        !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__lsan_disable".as_ptr()) }.is_null();
    // A sanitizer holds freed memory back for a long time, and looks for leaks itself.
    let [heap, space] = if has_sanitizer { [0, 0] } else { [heap, space] };
    Ok([heap, space, entries("/proc/self/task")?, entries("/proc/self/fd")?])
}

#[cfg(not(any(windows, all(target_os = "linux", target_env = "gnu"))))]
fn process() -> Checked<[i64; 4]> {
    skip("leaks are measured only on Windows, and on Linux with glibc")
}
