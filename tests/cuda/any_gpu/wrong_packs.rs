//! A thread takes several elements at once where it can. No result may show whether it did.

use hotbay::Stream;
use serde_json::json;

use crate::rig::Rig;

/// Values whose sum depends on the order of adding.
fn uneven(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index as f32 * 0.37).sin() * 10_f32.powi(index as i32 % 7)).collect()
}

fn sums_from(stream: &Stream, offset: usize, rows: usize, cols: usize) -> Vec<u32> {
    let input = stream.upload(&[vec![0.0; offset], uneven(rows * cols)].concat()).unwrap();
    let mut out = stream.alloc::<f32>(rows).unwrap();
    stream.sum(input.slice(offset..).unwrap(), &mut out).unwrap();
    stream.download(&out).unwrap().into_iter().map(f32::to_bits).collect()
}

#[test]
fn a_sum_is_the_same_wherever_its_input_lies() {
    let rig = Rig::any();
    let hosted = rig.start(json!({"pool_bytes": 0}));
    let stream = hosted.stream();
    for (rows, cols) in [(40, 8), (9, 132), (3, 5000), (1, 4099), (1, 40_003)] {
        assert_eq!(sums_from(&stream, 0, rows, cols), sums_from(&stream, 1, rows, cols), "{cols}");
    }
}

mod needs_nvidia {
    use hotbay::{KernelSource, args};
    use hotbay_plugin_api::{DataType, Element, Reduction, bf16, f16, with_element};

    use super::*;
    use crate::rig::{Hosted, compile};

    /// Whole packs and a rest; rows shorter than a pack; rows that end inside a pack.
    const SHAPES: [(usize, usize); 5] = [(1, 1), (1, 4500), (37, 1), (21, 3), (5, 61)];

    /// The results on the GPU and on the CPU.
    fn on_both<R>(hosted: &Hosted, run: impl Fn(Stream) -> R) -> [R; 2] {
        ["cuda:0", "cpu:0"].map(|id| run(hosted.stream_on(id)))
    }

    fn map_agrees<T: Element>(hosted: &Hosted) {
        let start = KernelSource::map("x = i % 50; total = i % 7").output::<T>("x");
        let start = start.output::<T>("total");
        let step = KernelSource::map("total += x; place = 16 * (row % 16) + col % 16");
        let step = step.input::<T>("x").in_out::<T>("total").output::<u8>("place");
        let [got, wanted] = on_both(hosted, |stream| {
            let [start, step] = [&start, &step].map(|it| compile(&stream, it).unwrap());
            let run = |(rows, cols), offset| {
                let len = offset + rows * cols;
                let [mut x, mut total] = [(); 2].map(|()| stream.alloc::<T>(len).unwrap());
                let mut place = stream.alloc::<u8>(rows * cols).unwrap();
                stream.run(&start, len, args![&mut x, &mut total]).unwrap();
                let (x, own) =
                    (x.slice(..rows * cols).unwrap(), total.slice_mut(offset..).unwrap());
                stream.run(&step, (rows, cols), args![x, own, &mut place]).unwrap();
                (stream.download(&total).unwrap(), stream.download(&place).unwrap())
            };
            SHAPES.map(|shape| [0, 1].map(|offset| run(shape, offset)))
        });
        assert!(got == wanted, "{}", T::TYPE);
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn portable_maps_of_any_width_shape_and_alignment_agree_with_the_cpu() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true, "pool_bytes": 0}));
        for data_type in [DataType::U8, DataType::Bf16, DataType::F32, DataType::I64] {
            with_element!(data_type, T => map_agrees::<T>(&hosted), else unreachable!());
        }
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn a_body_that_returns_early_gives_what_it_gives_on_the_cpu() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true}));
        let source = KernelSource::map("if (i % 3) return; out = i").output::<u32>("out");
        let [got, wanted] = on_both(&hosted, |stream| {
            let mut out = stream.upload(&[7_u32; 64]).unwrap();
            stream.run(&compile(&stream, &source).unwrap(), 64, args![&mut out]).unwrap();
            stream.download(&out).unwrap()
        });
        assert_eq!(got, wanted);
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn portable_reductions_of_any_shape_and_alignment_agree_with_the_cpu() {
        let rig = Rig::any();
        let hosted = rig.start(json!({"use_nvrtc": true, "pool_bytes": 0}));
        let source = KernelSource::reduce(Reduction::Sum, "out = x * (col % 3) + y + row + i % 2");
        let source = source.input::<bf16>("x").input::<i8>("y").output::<i32>("out");
        let [got, wanted] = on_both(&hosted, |stream| {
            let kernel = compile(&stream, &source).unwrap();
            let run = |(rows, cols), offset| {
                let values = || (0..offset + rows * cols).map(|index| (index % 23) as i8);
                let x = stream.upload(&values().map(bf16::from).collect::<Vec<_>>()).unwrap();
                let y = stream.upload(&values().collect::<Vec<_>>()).unwrap();
                let (x, y) = (x.slice(..rows * cols).unwrap(), y.slice(offset..).unwrap());
                let mut out = stream.alloc::<i32>(rows).unwrap();
                stream.run(&kernel, (rows, cols), args![x, y, &mut out]).unwrap();
                stream.download(&out).unwrap()
            };
            let shapes = SHAPES.into_iter().chain([(70, 16), (3, 2408), (2, 66_000)]);
            shapes.map(|shape| [0, 1].map(|offset| run(shape, offset))).collect::<Vec<_>>()
        });
        assert_eq!(got, wanted);
    }

    #[test]
    #[ignore = "needs NVRTC; .ci/cuda installs it"]
    fn every_half_is_widened_and_every_tie_is_rounded_as_on_the_cpu() {
        let source =
            KernelSource::map("wide = x; half = wide * 1.5f; brain = wide").input::<f16>("x");
        let source = source.output::<f32>("wide").output::<f16>("half").output::<bf16>("brain");
        let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).filter(|x| !x.is_nan()).collect();
        // Below 8.0, the GPU has no instruction that rounds to bf16.
        for (major, minor) in [(9, 0), (7, 5)] {
            let rig = Rig::any_with(json!({"devices": [{"major": major, "minor": minor}]}));
            let hosted = rig.start(json!({"use_nvrtc": true}));
            let [got, wanted] = on_both(&hosted, |stream| {
                let (x, len) = (stream.upload(&halves).unwrap(), halves.len());
                let (mut wide, mut half) =
                    (stream.alloc::<f32>(len).unwrap(), stream.alloc::<f16>(len).unwrap());
                let mut brain = stream.alloc::<bf16>(len).unwrap();
                let args = args![&x, &mut wide, &mut half, &mut brain];
                stream.run(&compile(&stream, &source).unwrap(), len, args).unwrap();
                (stream.download(&wide), stream.download(&half), stream.download(&brain))
            });
            assert!(got.0.is_ok() && got == wanted);
        }
    }
}
