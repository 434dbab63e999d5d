//! The program's own memory and its mapped files are used in place, and no swap frees or detaches them.

use std::fs;
use std::sync::Arc;

use hotbay::{Code, Frozen, MappedFile, Stream};
use hotbay_test_support::{Fixture, Site, stay_in_process, stream_on, wait_until};
use serde_json::json;

use crate::{Rig, assert_mentions};

/// Elements whose owner can be counted.
struct Counted(Vec<u32>, #[expect(dead_code)] Arc<()>);

impl AsMut<[u32]> for Counted {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

fn total(stream: &Stream, values: &hotbay::Buffer<u32>) -> u32 {
    let mut total = stream.alloc::<u32>(1).unwrap();
    stream.sum(values, &mut total).unwrap();
    stream.download(&total).unwrap()[0]
}

/// A file of three odd bytes, one more, and then the numbers from 0 to 9999.
fn numbers(site: &Site) -> MappedFile {
    let bytes: Vec<_> =
        [9; 4].into_iter().chain((0..10_000_u32).flat_map(u32::to_le_bytes)).collect();
    fs::write(site.path("numbers"), bytes).unwrap();
    // SAFETY: no test changes the file.
    unsafe { MappedFile::open(site.path("numbers")) }.unwrap()
}

fn is_mapped_in(pid: u32, site: &Site) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps"))
        .unwrap()
        .contains(site.path("numbers").to_str().unwrap())
}

#[test]
fn imported_memory_stays_where_it_is_across_swaps_and_its_owner_outlives_the_work() {
    stay_in_process("a worker cannot reach the program's memory");
    let rig = Rig::manual_plain();
    let (owners, values) = (Arc::new(()), vec![1; 1 << 20]);
    let (address, stream) = (values.as_ptr(), &rig.stream);
    let mut buffer = stream.context().import(Counted(values, owners.clone())).unwrap();
    for value in 2..5 {
        stream.fill(&mut buffer, value).unwrap();
        assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 0);
        let view = buffer.view().unwrap();
        assert_eq!((buffer.is_in_place(), view.as_ptr(), view[77]), (true, address, value));
    }

    let brake = hotbay_test_support::Brake::on(stream);
    stream.fill(&mut buffer, 5).unwrap();
    drop(buffer);
    // Memory that was dropped with work queued is the first that the stream would use again.
    let other = stream.alloc::<u32>(1 << 20).unwrap();
    assert_eq!((Arc::strong_count(&owners), other.is_in_place()), (2, false));
    drop(brake);
    wait_until("the owner is dropped", || Arc::strong_count(&owners) == 1);
}

#[test]
fn a_build_that_cannot_import_is_refused_for_memory_that_may_change_and_copies_the_rest_aloud() {
    stay_in_process("a worker cannot reach the program's memory");
    let mut rig = Rig::manual_plain();
    let (context, mut theirs) = (rig.stream.context().clone(), vec![3_u32; 100]);
    let constant: Arc<[u32]> = [2; 100].into();
    let frozen = context.import_frozen(constant.clone()).unwrap();
    // SAFETY: the vector outlives the buffer, and is used only while no work is queued.
    let raw = unsafe { context.import_raw::<u32>(theirs.as_mut_ptr() as u64, 100, ()) }.unwrap();
    rig.deploy(&Fixture::new(2).without_import());
    assert_eq!(*rig.host.reload("fix").unwrap_err().code(), Code::MISSING_CAPABILITY);
    theirs[0] = 4;
    assert_eq!((total(&rig.stream, &raw), rig.answer()), (301, 1));

    drop(raw);
    assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 400);
    assert_mentions(
        &rig.events.expect_where("warning", |event| event["generation"] == 3),
        "400 bytes of that were copied",
    );
    assert_eq!((frozen.is_in_place(), total(&rig.stream, &frozen)), (false, 200));
    // SAFETY: as above.
    let refused = unsafe { context.import_raw::<u32>(theirs.as_mut_ptr() as u64, 100, ()) };
    assert_eq!(*refused.unwrap_err().code(), Code::UNSUPPORTED);
    let uploaded = context.import(vec![5_u32; 10]).unwrap();
    assert_eq!((uploaded.is_in_place(), total(&rig.stream, &uploaded)), (false, 50));

    rig.deploy(&Fixture::new(3));
    rig.host.reload("fix").unwrap();
    assert_eq!(
        (frozen.is_in_place(), total(&rig.stream, &frozen), &constant[..]),
        (true, 200, &[2; 100][..])
    );
    drop(frozen);
    wait_until("the owner is dropped", || Arc::strong_count(&constant) == 1);
}

#[test]
fn a_mapped_file_is_shared_with_each_worker_and_survives_swaps_and_crashes() {
    let (mut rig, _) = Rig::isolated(json!({}), |_| Fixture::new(1));
    let (file, context) = (numbers(&rig.site), rig.stream.context().clone());
    let before = file.to_vec();
    let parts: [Frozen<u32>; 2] =
        [4..404, 404..40_004].map(|bytes| context.map_file(&file, bytes).unwrap());
    drop(file);
    let check = |rig: &Rig| {
        assert_eq!(
            parts.each_ref().map(|it| (it.is_in_place(), total(&rig.stream, it))),
            [(true, 4950), (true, 49_990_050)]
        );
        assert!(is_mapped_in(rig.status().worker_pid.unwrap_or(std::process::id()), &rig.site));
    };
    check(&rig);
    assert_eq!(rig.kill_worker()["buffers_lost"], 0);
    check(&rig);
    for isolation in ["process", "none", "process"] {
        rig.site.configure(crate::quiet(json!({ "isolation": isolation })));
        assert_eq!(rig.host.reload("fix").unwrap().bytes_copied, 0, "to {isolation}");
        check(&rig);
    }
    drop(parts);
    rig.host.accelerators().refresh().unwrap();
    assert!(
        !is_mapped_in(rig.status().worker_pid.unwrap(), &rig.site)
            && !is_mapped_in(std::process::id(), &rig.site)
    );
    assert_eq!(fs::read(rig.site.path("numbers")).unwrap(), before);
    assert!(!context.import(vec![1_u32]).unwrap().is_in_place());
}

#[test]
fn a_range_that_is_not_aligned_is_uploaded_and_one_that_is_not_there_is_refused() {
    let rig = Rig::manual_plain();
    let (file, context) = (numbers(&rig.site), rig.stream.context());
    let odd = context.map_file::<u16>(&file, 3..7).unwrap();
    assert_eq!((odd.is_in_place(), rig.stream.download(&odd).unwrap()), (false, vec![9, 0]));
    assert!(context.map_file::<u32>(&file, 8..8).unwrap().is_empty());
    for bytes in [0..6, 40_000..40_008] {
        assert_eq!(
            *context.map_file::<u32>(&file, bytes).unwrap_err().code(),
            Code::INVALID_ARGUMENT
        );
    }
    // SAFETY: nothing is mapped.
    let refused = unsafe { MappedFile::open(rig.site.path("absent")) };
    assert_eq!(*refused.unwrap_err().code(), Code::UNREADABLE);
}

#[test]
fn a_copy_goes_between_backends_in_order_and_takes_a_failure_along() {
    let site = Site::new();
    site.install("libgpu.so", &Fixture::gpu(1).bytes());
    let rig = Rig::manual(site, json!({}), Fixture::new(1));
    let (here, there) = (&rig.stream, stream_on(&rig.host, "gpu:0"));
    // It is longer than one piece of a transfer.
    let len = (2 << 20) + 5;
    let (mut near, mut far) = (here.alloc::<u32>(len).unwrap(), there.alloc::<u32>(len).unwrap());
    for (value, stream) in [(1, here), (2, &there)] {
        here.fill(&mut near, value).unwrap();
        there.fill(&mut far, 0).unwrap();
        stream.copy(near.slice(1..).unwrap(), far.slice_mut(..len - 1).unwrap()).unwrap();
        assert_eq!(total(&there, &far), value * (len as u32 - 1));
    }
    there.fill(&mut far, Fixture::RUBBISH).unwrap();
    assert_eq!(here.copy(&far, &mut near).unwrap_err().code().as_str(), Fixture::RUBBISH_CODE);
    assert_eq!(total(here, &near), 2 * len as u32);
}
