//! Allocation, transfers, copies and fills, at odd sizes and offsets.

use hotbay::MemoryKind;
use hotbay::plugin_api::abi;
use hotbay_cases::{FENCE, noise};

use super::report::{Checked, Reporter, during, ensure, skip};
use super::rig::{ALIGNED, Buffer, Rig, each_device, same_bytes};
use super::session::{Plugin, call, fetch};

/// Round the sizes at which a backend is likely to change its method.
const SIZES: [usize; 9] = [1, 2, 3, 15, 64, 257, 4096, 65_537, (1 << 20) + 3];

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    each_device(plugin, report, |bench| {
        let check = |name, case: fn(&Rig, usize) -> Checked| {
            let sized = |rig: &Rig, size| during(format_args!("size {size}"), case(rig, size));
            bench.check(name, |rig| SIZES.into_iter().try_for_each(|size| sized(rig, size)));
        };
        check("upload", upload);
        check("download", download);
        check("copy", copy);
        check("fill", fill);
        check("zeroed", zeroed);
        check("distinct", distinct);
        check("pinned", |rig, size| seen_from_host(rig, size, MemoryKind::Pinned));
        check("unified", |rig, size| seen_from_host(rig, size, MemoryKind::Unified));
        check("import", import);
        bench.check("trim", trim);
    })
}

fn upload(rig: &Rig, size: usize) -> Checked {
    let (array, bytes) = (rig.output(&vec![0; size], 1)?, noise(size, 1));
    let mut lent = bytes.clone();
    rig.upload(&lent, array.at(0))?;
    // The backend is done with the caller's memory when the call returns.
    std::hint::black_box(&mut lent).fill(0);
    array.expect(&bytes)
}

fn download(rig: &Rig, size: usize) -> Checked {
    let bytes = noise(size, 2);
    same_bytes(&rig.download(rig.output(&bytes, 1)?.at(0), size)?, &bytes)
}

fn copy(rig: &Rig, size: usize) -> Checked {
    let bytes = noise(size, 3);
    [(1, 2), (ALIGNED, ALIGNED)].into_iter().try_for_each(|aligns| {
        let (from, to) = (rig.input(&bytes, aligns.0)?, rig.output(&vec![0; size], aligns.1)?);
        rig.copy(from.at(0), to.at(0), size)?;
        during(format_args!("offsets aligned to {aligns:?}"), to.expect(&bytes))?;
        during("the source", from.expect(&bytes))
    })
}

fn fill(rig: &Rig, count: usize) -> Checked {
    let mut cases = [1, 2, 4, 8].into_iter().flat_map(|width| [(width, width), (width, ALIGNED)]);
    cases.try_for_each(|(width, align)| {
        let pattern = &[1, 2, 3, 4, 5, 6, 7, 8][..width];
        let array = rig.output(&vec![0; count * width], align)?;
        rig.fill(array.at(0), pattern, count)?;
        let case = format!("a pattern of {width} bytes, aligned to {align}");
        during(case, array.expect(&pattern.repeat(count)))
    })
}

/// Memory that was just used and freed is what a pool hands out next.
fn zeroed(rig: &Rig, size: usize) -> Checked {
    let other = rig.beside()?;
    (0..3).try_for_each(|_| {
        let buffer = rig.alloc(size, abi::MEMORY_DEVICE, abi::ALLOC_ZEROED)?;
        same_bytes(&other.download(buffer.at(0), size)?, &vec![0; size])?;
        rig.fill(buffer.at(0), &[0xee], size)
    })
}

fn distinct(rig: &Rig, size: usize) -> Checked {
    let filled = |mark: u8| {
        let buffer = rig.alloc(size, abi::MEMORY_DEVICE, 0)?;
        rig.fill(buffer.at(0), &[mark], size).map(|()| (buffer, mark))
    };
    let buffers = (1..=8).map(filled).collect::<Checked<Vec<_>>>()?;
    buffers.iter().try_for_each(|(buffer, mark)| buffer.expect(&vec![*mark; size]))
}

/// Trimming the pool leaves live buffers and queued work alone, and allocation goes on afterwards.
fn trim(rig: &Rig) -> Checked {
    const SIZE: usize = 1 << 20;
    let Some(table) = rig.session.tables().pool else { return skip("it keeps no freed memory") };
    drop(rig.alloc(SIZE, abi::MEMORY_DEVICE, 0)?);
    let live = rig.alloc(SIZE, abi::MEMORY_DEVICE, 0)?;
    drop(rig.alloc(SIZE, abi::MEMORY_DEVICE, 0)?);
    rig.fill(live.at(0), &[7], SIZE)?;
    call!(rig.session, table, trim, rig.device.handle).ok_or(abi::STATUS_UNSUPPORTED)?;
    during("after a trim", distinct(rig, SIZE).and_then(|()| live.expect(&vec![7; SIZE])))
}

/// The largest page on any system, in bytes.
const PAGE: usize = 64 << 10;

/// A buffer over the host's memory has its bytes, shows work in them, and leaves them when it is freed.
fn import(rig: &Rig, size: usize) -> Checked {
    let Some(table) = rig.session.tables().import else { return skip("it imports no memory") };
    let mut found = skip("it imports none of the host's memory");
    for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Unified] {
        let (ours, theirs) = (noise(size, 6), noise(size, 7));
        let mut pages = vec![FENCE; size.next_multiple_of(PAGE) + 2 * PAGE];
        let start = pages.as_ptr().align_offset(PAGE);
        pages[start..][..size].copy_from_slice(&ours);
        let (address, space) =
            (pages[start..].as_mut_ptr().expose_provenance() as u64, abi::SPACE_HOST);
        let range =
            abi::ForeignRange { address, size: size as u64, space, kind: kind.code(), flags: 0 };
        let mut handle = 0;
        if !rig.device.facts.has_memory(kind)
            || !call!(
                rig.session,
                table,
                import,
                rig.device.handle,
                &raw const range,
                &raw mut handle
            )
            .ok_or(abi::STATUS_UNSUPPORTED)?
        {
            continue;
        }
        let buffer = Buffer { rig, handle };
        during(format_args!("imported as {kind} memory"), buffer.expect(&ours))?;
        rig.copy(rig.input(&theirs, 1)?.at(0), buffer.at(0), size)?;
        drop(buffer);
        // A pool that had kept the memory would hand it out here.
        distinct(rig, size)?;
        let mut expected = vec![FENCE; pages.len()];
        expected[start..][..size].copy_from_slice(&theirs);
        during(
            format_args!("the host's memory, after {kind} memory was freed"),
            same_bytes(&pages, &expected),
        )?;
        found = Ok(());
    }
    found
}

fn seen_from_host(rig: &Rig, size: usize, kind: MemoryKind) -> Checked {
    if !rig.device.facts.has_memory(kind) {
        return skip(&format!("it claims no {kind} memory"));
    }
    let buffer = rig.alloc(size, kind.code(), abi::ALLOC_ZEROED)?;
    let address = fetch!(rig.session, rig.table(), host_address, buffer.handle)?;
    ensure!(address.is_multiple_of(8), "its address {address:#x} is not aligned to 8 bytes");
    let start = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
    // SAFETY: by the ABI's contract the host may use those bytes, and the stream is idle.
    let view = || unsafe { std::slice::from_raw_parts(start, size) }.to_vec();
    during("the zeroed view", same_bytes(&view(), &vec![0; size]))?;

    let (ours, theirs) = (noise(size, 4), noise(size, 5));
    let on_device = rig.output(&theirs, 1)?;
    rig.copy(on_device.at(0), buffer.at(0), size)?;
    rig.sync()?;
    during("the view after a copy", same_bytes(&view(), &theirs))?;
    // SAFETY: as above.
    unsafe { start.copy_from(ours.as_ptr(), size) };
    rig.copy(buffer.at(0), on_device.at(0), size)?;
    during("a copy of what the host wrote", on_device.expect(&ours))
}
