//! A caller's mistake is an error for that call, and nothing more.

use hotbay::{ErrorKind, Grid, Health, KernelSource, Matmul, Reduction, args};
use hotbay_test_support::{Fixture, stream_on};
use serde_json::json;

use crate::{Rig, compile};

#[test]
fn each_mistake_is_named_and_leaves_the_device_healthy() {
    let rig = Rig::fixture(json!({}), |_| Fixture::new(1).script("devices", json!([{}, {}])));
    let (stream, other) = (&rig.stream, stream_on(&rig.host, "fix:1"));
    let (three, four) =
        (stream.upload(&[1.0_f32; 3]).unwrap(), stream.upload(&[1.0_f32; 4]).unwrap());
    let (mut out, mut ints) =
        (stream.upload(&[7.0_f32; 4]).unwrap(), stream.alloc::<i32>(4).unwrap());
    let (foreign, one_int) = (other.alloc::<f32>(4).unwrap(), stream.upload(&[1]).unwrap());
    let source =
        KernelSource::map("out = a * x").scalar::<f32>("a").input::<f32>("x").output::<f32>("out");
    let (kernel, square) = (compile(stream, &source), Matmul::new(2, 2, 2));
    // SAFETY: these are refused before they are compiled.
    let refused = |source: KernelSource| unsafe { stream.context().compile(&source) }.map(drop);
    let (sum, other_rig) = (|| KernelSource::reduce(Reduction::Sum, ""), Rig::plain());
    let elsewhere = other_rig.stream.upload(&[0.0_f32; 4]).unwrap();
    let mistakes = [
        (stream.add(&three, &four, &mut out), "a has 3 elements, and b has 4"),
        (stream.axpy(1.0, &three, &mut out), "x has 3"),
        (stream.copy(&three, &mut out), "the source has 3"),
        (stream.write(&[1.0], &mut out), "the data has 1"),
        (stream.read(&four, &mut [0.0; 5]), "the destination has 5"),
        (stream.sum(&three, out.slice_mut(..2).unwrap()), "2 equal rows"),
        (stream.sum(&three, out.slice_mut(..0).unwrap()), "0 equal rows"),
        (stream.max(four.slice(..0).unwrap(), &mut out), "no greatest"),
        (four.slice(2..5).map(drop), "2..5"),
        (four.slice(..=usize::MAX).map(drop), "not inside"),
        (stream.add(&foreign, &four, &mut out), "another device, fix:1"),
        (stream.matmul(square, &three, &four, &mut out), "a has 3 elements"),
        (stream.matmul(square.leading(1, 2, 2), &four, &four, &mut out), "start 1 apart"),
        (stream.matmul(square.batch(2).strides(0, 0, 0), &four, &four, &mut out), "overlap"),
        (stream.matmul(Matmul::new(usize::MAX, 2, usize::MAX), &four, &four, &mut out), "need"),
        (
            stream.matmul(Matmul::new(1, 1, 1).alpha(0.5), &one_int, &one_int, &mut ints),
            "whole numbers",
        ),
        (stream.run(&kernel, 4, args![&four, &mut out]), "takes 3 arguments"),
        (stream.run(&kernel, 4, args![2.0_f64, &four, &mut out]), "`a` takes f32, not f64"),
        (stream.run(&kernel, 4, args![2.0_f32, &three, &mut out]), "4 elements, not 3"),
        (stream.run(&kernel, 4, args![2.0_f32, &four, &four]), "`&mut`"),
        (stream.run(&kernel, 4, args![2.0_f32, &four, &mut ints]), "f32, not i32"),
        (stream.run(&kernel, (1 << 63, 2), args![2.0_f32, &four, &mut out]), "elements"),
        (other.run(&kernel, 4, args![]), "kernel belongs to another device"),
        (stream.launch(&kernel, Grid::new([1; 3], [1; 3]), args![]), "portable"),
        (refused(KernelSource::map("").output::<f32>("a b")), "cannot be called"),
        (refused(KernelSource::map("").output::<f32>("row")), "cannot be called"),
        (refused(KernelSource::reduce(Reduction::Sum, "").input::<f32>("x")), "has no output"),
        (refused(sum().output::<f32>("a").output::<f32>("b")), "one output, and this one has 2"),
        (refused(sum().in_out::<f32>("a")), "nothing that is in-out"),
        (stream.add(&elsewhere, &four, &mut out), "fix:0 of another `Host`"),
        (four.view().map(drop), "cannot be viewed"),
    ];
    for (outcome, words) in mistakes {
        let error = outcome.expect_err(words);
        assert!(error.kind() == ErrorKind::Invalid && error.message().contains(words), "{error:?}");
    }
    for len in [usize::MAX, 1 << 60, 1 << 45] {
        assert_eq!(stream.alloc::<f32>(len).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert_eq!(
        stream.sum(&four, ints.slice_mut(..1).unwrap()).unwrap_err().kind(),
        ErrorKind::Unsupported
    );

    assert_eq!(stream.download(&out).unwrap(), [7.0; 4]);
    rig.host.accelerators().refresh().unwrap();
    let device = rig.host.status().plugins.remove(0).devices.remove(0);
    assert_eq!((device.health, device.errors[&hotbay::Code::OUT_OF_MEMORY]), (Health::Healthy, 3));
}

#[test]
fn handles_are_send_and_sync() {
    fn is_shareable<T: Send + Sync>() {}
    let _: [fn(); 8] = [
        is_shareable::<hotbay::Host>,
        is_shareable::<hotbay::Accelerator>,
        is_shareable::<hotbay::Context>,
        is_shareable::<hotbay::Stream>,
        is_shareable::<hotbay::StreamEvent>,
        is_shareable::<hotbay::Buffer<f32>>,
        is_shareable::<hotbay::Kernel>,
        is_shareable::<hotbay::Task<()>>,
    ];
    let rig = Rig::plain();
    let (stream, buffer) = (rig.stream.clone(), rig.stream.upload(&[3_u8]).unwrap());
    assert_eq!(std::thread::spawn(move || stream.download(&buffer)).join().unwrap(), Ok(vec![3]));
}
