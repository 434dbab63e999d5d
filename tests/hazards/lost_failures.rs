//! A failure of queued work reaches whoever reads the data, and nobody else.

use std::fmt::Debug;
use std::ops::Range;

use hotbay::{Buffer, KernelSource, Matmul, MemoryKind, Result, Step, Stream, args};
use hotbay_test_support::{Background, Brake, Fixture, PATIENCE, is_isolated_run};

use crate::{Rig, compile};

const LEN: usize = 12;

#[track_caller]
pub(crate) fn assert_rubbish<T: Debug>(outcome: Result<T>) {
    assert_eq!(outcome.unwrap_err().code().as_str(), Fixture::RUBBISH_CODE);
}

/// Pinned zeros that no stream has written.
fn zeros(rig: &Rig) -> Buffer<u32> {
    rig.stream.context().alloc_in(MemoryKind::Pinned, LEN).unwrap()
}

fn spoil(stream: &Stream, buffer: &mut Buffer<u32>, range: Range<usize>) {
    stream.fill(buffer.slice_mut(range).unwrap(), Fixture::RUBBISH).unwrap();
}

/// A buffer whose `range` was written by failed work, of which its stream has told.
fn spoiled(rig: &Rig, range: Range<usize>) -> Buffer<u32> {
    let mut buffer = zeros(rig);
    spoil(&rig.stream, &mut buffer, range);
    assert_rubbish(rig.stream.synchronize());
    buffer
}

/// Reads each element alone, and shows `x` for each that fails and `.` for each that does not.
fn marks(stream: &Stream, buffer: &Buffer<u32>) -> String {
    let mark = |at| match stream.download(buffer.slice(at..=at).unwrap()) {
        Ok(_) => '.',
        failed => {
            assert_rubbish(failed);
            'x'
        }
    };
    (0..buffer.len()).map(mark).collect()
}

#[test]
fn a_streams_wait_reports_a_failure_once_and_so_do_the_events_between() {
    let rig = Rig::manual_plain();
    let (brake, before) = (Brake::on(&rig.stream), rig.stream.record().unwrap());
    spoil(&rig.stream, &mut zeros(&rig), 0..1);
    let between = rig.stream.record().unwrap();
    drop(brake);
    assert_rubbish(between.wait());
    assert_rubbish(rig.stream.synchronize());
    assert_eq!((before.wait(), rig.stream.synchronize()), (Ok(()), Ok(())));
    assert_eq!(rig.stream.record().unwrap().wait(), Ok(()));
}

#[test]
fn a_future_that_is_dropped_does_not_swallow_a_failure() {
    let rig = Rig::manual_plain();
    let mut buffer = zeros(&rig);
    for is_queued in [false, true] {
        let brake = is_queued.then(|| Brake::on(&rig.stream));
        spoil(&rig.stream, &mut buffer, 0..1);
        let (end, unread) = (rig.stream.record().unwrap(), rig.stream.synchronize_async());
        drop(brake);
        assert_rubbish(end.wait());
        drop(unread);
        assert_rubbish(rig.stream.synchronize());
        assert_eq!(rig.stream.synchronize(), Ok(()));
    }
}

#[test]
fn a_future_takes_a_failure_only_if_it_returns_it() {
    let rig = Rig::manual_plain();
    let (brake, mut buffer) = (Brake::on(&rig.stream), zeros(&rig));
    spoil(&rig.stream, &mut buffer, 0..1);
    let cancelled = rig.stream.synchronize_async();
    cancelled.cancel();
    assert_eq!(*cancelled.wait().unwrap_err().code(), hotbay::Code::CANCELLED);
    let awaited = rig.stream.synchronize_async();
    drop(brake);
    assert_rubbish(awaited.wait_timeout(PATIENCE));
    assert_eq!(rig.stream.synchronize(), Ok(()));
}

#[test]
fn every_way_to_read_fails_every_time_and_only_on_the_failed_bytes() {
    let rig = Rig::manual_plain();
    let (buffer, other) = (spoiled(&rig, 4..7), rig.new_stream());
    for stream in [&rig.stream, &other, &rig.stream] {
        assert_eq!(marks(stream, &buffer), "....xxx.....");
        assert_rubbish(stream.read(&buffer, &mut [0; LEN]));
        assert_rubbish(buffer.view());
        // SAFETY: the closure uses no address.
        let lease = |range| unsafe { stream.lease(args![buffer.slice(range).unwrap()], |_| ()) };
        assert_rubbish(lease(6..9));
        assert_eq!((lease(7..9), stream.synchronize()), (Ok(()), Ok(())));
    }
}

#[test]
fn a_reader_fails_though_the_writers_stream_has_told_nobody() {
    let rig = Rig::manual_plain();
    let (mut buffer, reader) = (zeros(&rig), rig.new_stream());
    spoil(&rig.stream, &mut buffer, 4..7);
    assert_eq!(marks(&reader, &buffer), "....xxx.....");
    assert_rubbish(buffer.view());
    assert_rubbish(rig.stream.synchronize());
}

#[test]
fn a_reader_fails_though_the_writers_stream_is_gone() {
    let rig = Rig::manual_plain();
    let (mut buffer, writer) = (zeros(&rig), rig.new_stream());
    let brake = Brake::on(&writer);
    spoil(&writer, &mut buffer, 4..7);
    drop((writer, brake));
    assert_eq!(marks(&rig.stream, &buffer), "....xxx.....");
}

#[test]
fn a_failure_marks_what_its_stream_wrote_since_the_last_good_wait() {
    let rig = Rig::manual_plain();
    let mut buffer = zeros(&rig);
    rig.stream.fill(buffer.slice_mut(..2).unwrap(), 1).unwrap();
    rig.stream.synchronize().unwrap();
    let brake = Brake::on(&rig.stream);
    spoil(&rig.stream, &mut buffer, 4..5);
    rig.stream.fill(buffer.slice_mut(8..10).unwrap(), 2).unwrap();
    drop(brake);
    assert_rubbish(rig.stream.synchronize());
    rig.stream.fill(buffer.slice_mut(11..).unwrap(), 3).unwrap();
    assert_eq!(marks(&rig.stream, &buffer), "....x...xx..");
}

#[test]
fn a_failure_reaches_what_other_streams_computed_before_it_was_noticed() {
    let rig = Rig::manual_plain();
    let (second, third) = (rig.new_stream(), rig.new_stream());
    for is_queued in [true, false] {
        let [mut source, mut sum, mut copy] = [(); 3].map(|()| zeros(&rig));
        let brake = is_queued.then(|| Brake::on(&rig.stream));
        spoil(&rig.stream, &mut source, 0..3);
        for half in [0..3, 3..6] {
            let terms = source.slice(half.clone()).unwrap();
            second.add(terms, terms, sum.slice_mut(half).unwrap()).unwrap();
        }
        third.copy(sum.slice(..3).unwrap(), copy.slice_mut(9..).unwrap()).unwrap();
        third.copy(sum.slice(3..6).unwrap(), copy.slice_mut(..3).unwrap()).unwrap();
        drop((brake, source));
        assert_eq!((second.synchronize(), third.synchronize()), (Ok(()), Ok(())));
        assert_eq!(marks(&third, &copy), ".........xxx");
        assert_eq!(marks(&third, &sum), "xxx.........");
        assert_rubbish(rig.stream.synchronize());
    }
}

#[test]
fn a_failure_that_is_noticed_late_spares_what_another_stream_has_overwritten() {
    let rig = Rig::manual_plain();
    let (mut buffer, other, brake) = (zeros(&rig), rig.new_stream(), Brake::on(&rig.stream));
    spoil(&rig.stream, &mut buffer, 0..LEN);
    other.fill(buffer.slice_mut(2..5).unwrap(), 1).unwrap();
    drop(brake);
    assert_rubbish(rig.stream.synchronize());
    assert_eq!(marks(&other, &buffer), "xx...xxxxxxx");
}

#[test]
fn only_a_write_that_does_not_read_clears_the_bytes_that_it_covers() {
    let rig = Rig::manual_plain();
    let stream = rig.new_stream();
    let clean = stream.upload(&[1_u32; 4]).unwrap();
    let stores = compile(&stream, &KernelSource::map("out = 5").output::<u32>("out"));
    let updates = compile(&stream, &KernelSource::map("x += 1").in_out::<u32>("x"));
    let square = Matmul::new(2, 2, 2);
    type Write<'a> = &'a dyn Fn(hotbay::SliceMut<'_, u32>) -> Result<()>;
    let writes: [(&str, Write<'_>, bool); 9] = [
        ("fill", &|to| stream.fill(to, 1), true),
        ("write", &|to| stream.write(&[1; 4], to), true),
        ("copy", &|to| stream.copy(&clean, to), true),
        ("add", &|to| stream.add(&clean, &clean, to), true),
        ("matmul", &|to| stream.matmul(square, &clean, &clean, to), true),
        ("an output", &|to| stream.run(&stores, 4, args![to]), true),
        ("axpy", &|to| stream.axpy(1, &clean, to), false),
        ("beta", &|to| stream.matmul(square.beta(1.0), &clean, &clean, to), false),
        ("an in-out", &|to| stream.run(&updates, 4, args![to]), false),
    ];
    for (name, write, clears) in writes {
        let mut buffer = spoiled(&rig, 0..LEN);
        write(buffer.slice_mut(3..7).unwrap()).unwrap();
        assert_eq!(stream.synchronize(), Ok(()), "{name}");
        let expected = if clears { "xxx....xxxxx" } else { "xxxxxxxxxxxx" };
        assert_eq!(marks(&stream, &buffer), expected, "{name}");
    }
}

#[test]
fn a_view_to_change_clears_the_whole_buffer() {
    let rig = Rig::manual_plain();
    let mut buffer = spoiled(&rig, 4..7);
    assert_rubbish(buffer.view());
    buffer.view_mut().unwrap().fill(3);
    assert_eq!(rig.stream.download(&buffer).unwrap(), [3; LEN]);
}

#[test]
fn a_strided_product_neither_clears_nor_marks_the_gaps_between_its_rows() {
    let rig = Rig::manual_plain();
    let strided = Matmul::new(3, 2, 2).leading(2, 2, 4);
    let (mut good, mut bad) = (zeros(&rig), spoiled(&rig, 0..LEN));
    rig.stream.matmul(strided, &good, &good, &mut bad).unwrap();
    assert_eq!(marks(&rig.stream, &bad), "..xx..xx..xx");
    rig.stream.matmul(strided, &zeros(&rig), &bad, &mut good).unwrap();
    assert_eq!(marks(&rig.stream, &good), "xx..xx..xx..");
}

#[test]
fn marks_survive_swaps_that_hand_over_or_copy_and_a_restart() {
    let rig = Rig::manual_plain();
    let (told, mut untold, reader) = (spoiled(&rig, 4..7), zeros(&rig), rig.new_stream());
    spoil(&rig.stream, &mut untold, 0..2);
    let check = || {
        assert_eq!(marks(&reader, &told), "....xxx.....");
        assert_eq!(marks(&reader, &untold), "xx..........");
    };
    for copies in [false, true] {
        let build = Fixture::new(2);
        rig.deploy(&if copies { build.fault("adopt", "unsupported") } else { build });
        // Two workers share the memory whatever their handovers do.
        let copies = copies && !is_isolated_run();
        assert_eq!(rig.host.reload("fix").unwrap().bytes_copied > 0, copies);
        check();
    }
    for step in [Step::Stop, Step::Start] {
        rig.host.step("fix", step).unwrap();
    }
    check();
    assert_rubbish(rig.stream.synchronize());
}

#[test]
fn data_that_was_uploaded_before_failed_work_stays_good() {
    let rig = Rig::manual_plain();
    let (input, mut output) = (rig.stream.upload(&[3_u32; LEN]).unwrap(), zeros(&rig));
    spoil(&rig.stream, &mut output, 0..LEN);
    assert_rubbish(rig.stream.synchronize());
    rig.stream.copy(&input, &mut output).unwrap();
    assert_eq!(rig.stream.download(&output), Ok(vec![3; LEN]));
}

#[test]
fn a_stream_that_is_never_idle_recovers_once_its_failure_is_told() {
    let rig = Rig::manual_plain();
    let (first, mut buffer) = (Brake::on(&rig.stream), zeros(&rig));
    spoil(&rig.stream, &mut buffer, 0..LEN);
    let batch = rig.stream.synchronize_async();
    let next_batch = Brake::on(&rig.stream);
    drop(first);
    assert_rubbish(batch.wait());

    // The backend would count this as failed too, so it must wait until the stream has been idle.
    let stream = rig.stream.clone();
    let redo = Background::start(move || stream.fill(&mut buffer, 4).map(|()| buffer));
    assert!(redo.blocks());
    drop(next_batch);
    assert_eq!(*redo.join().unwrap().view().unwrap(), [4; LEN]);
    assert_eq!(rig.stream.synchronize(), Ok(()));
}
