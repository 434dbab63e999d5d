//! The CPU backend's `hotbay.linear/1` against a plain reference, and its products of i8.

use hotbay::{Arg, Code, Element, Matmul, Stream, args, bf16, f16};
use hotbay_cases::noise;
use hotbay_test_support::{Fixture, Site};
use proptest::prelude::*;
use serde_json::json;

use crate::op_rig::OpRig;

fn rig() -> OpRig {
    OpRig::start(Site::new(), json!({}), Site::builder)
}

#[derive(Clone, Copy, Debug)]
struct Case {
    sizes: [usize; 3],
    has_bias: bool,
    /// For `x`, the weights, the scales and `out`: 0 is dense, 1 transposed, and 2 has gaps everywhere.
    layouts: [u8; 4],
}

/// Lays a matrix out, with `gap` between its elements. Returns it with its strides.
fn lay_out<T: Copy>(
    values: &[T],
    [rows, cols]: [usize; 2],
    layout: u8,
    gap: T,
) -> (Vec<T>, [usize; 2]) {
    let strides = [[cols, 1], [1, rows], [2 * cols + 1, 2]][layout as usize];
    let mut all = vec![gap; rows * (2 * cols + 1)];
    for (index, &value) in values.iter().enumerate() {
        all[index / cols * strides[0] + index % cols * strides[1]] = value;
    }
    (all, strides)
}

impl Case {
    /// All numbers are small and have few bits, so that every right answer is exact.
    fn check<T: Element>(self, stream: &Stream, narrow: fn(i8) -> T, has_scales: bool) {
        let Self { sizes: [m, k, n], has_bias, layouts } = self;
        let small = |len, seed| {
            noise(len, seed).into_iter().map(|it| f32::from(it as i8 % 5)).collect::<Vec<_>>()
        };
        let (x, bias, groups) = (small(m * k, 1), small(n, 2), k.div_ceil(32));
        let weights: Vec<_> = noise(n * k, 3).into_iter().map(|it| it as i8).collect();
        let scales: Vec<_> = small(n * groups, 4)
            .into_iter()
            .map(|it| if has_scales { it / 2.0 } else { 1.0 })
            .collect();
        let expected = (0..m * n).map(|index| {
            let (row, line) = (index / n, index % n);
            let term = |at: usize| {
                x[row * k + at]
                    * f32::from(weights[line * k + at])
                    * scales[line * groups + at / 32]
            };
            (0..k).map(term).fold(if has_bias { bias[line] } else { 0.0 }, |sum, term| sum + term)
        });
        let (expected, out_strides) =
            lay_out(&expected.collect::<Vec<_>>(), [m, n], layouts[3], -7.0);

        let weights: Vec<_> = weights.iter().copied().map(narrow).collect();
        let (weights, weight_strides) = lay_out(&weights, [n, k], layouts[1], narrow(99));
        let (x, x_strides) = lay_out(&x, [m, k], layouts[0], f32::NAN);
        let (scales, scale_strides) = lay_out(&scales, [n, groups], layouts[2], f32::NAN);
        let (bias, [_, bias_stride]) = lay_out(&bias, [1, n], layouts[2], f32::NAN);
        let weights = stream.upload(&weights).unwrap().freeze().unwrap();
        let [x, scales, bias, mut out] =
            [x, scales, bias, vec![-7.0; expected.len()]].map(|it| stream.upload(&it).unwrap());
        let arguments = args![
            x.strided([m, k], x_strides).unwrap(),
            weights.strided([n, k], weight_strides).unwrap(),
            if has_scales {
                scales.strided([n, groups], scale_strides).unwrap()
            } else {
                Arg::none()
            },
            if has_bias { bias.strided([n], [bias_stride]).unwrap() } else { Arg::none() },
            out.strided_mut([m, n], out_strides).unwrap(),
        ];
        stream
            .call(&stream.context().op("hotbay.linear/1", json!({})).unwrap(), arguments)
            .unwrap();
        assert!(
            stream.download(&out).unwrap() == expected,
            "{}, scaled: {has_scales}, {self:?}",
            T::TYPE
        );
    }

    fn check_all(self, stream: &Stream) {
        self.check(stream, f32::from, false);
        self.check(stream, |it| bf16::from_f32(it.into()), false);
        self.check(stream, |it| f16::from_f32(it.into()), false);
        self.check(stream, |it| it, false);
        self.check(stream, |it| it, true);
    }
}

#[test]
fn every_type_and_layout_gives_the_references_answer() {
    let (rig, lengths) = (rig(), |edges: &'static [usize]| prop::sample::select(edges));
    let sizes = [
        lengths(&[1, 2, 4, 10, 11, 13, 35]),
        lengths(&[0, 1, 31, 64, 97]),
        lengths(&[1, 7, 33, 70]),
    ];
    let cases =
        (sizes, any::<bool>(), prop::array::uniform4(prop::sample::select(&[0_u8, 0, 1, 2][..])));
    proptest!(crate::seeded(96), |((sizes, has_bias, layouts) in cases)| {
        Case { sizes, has_bias, layouts }.check_all(&rig.stream);
    });
    // These take several blocks along `k`, which must each find their scales, and are shared by the workers.
    for sizes in [[1, 6203, 21], [9, 1301, 67], [17, 1103, 41], [130, 40, 131]] {
        Case { sizes, has_bias: true, layouts: [0; 4] }.check_all(&rig.stream);
    }
}

#[test]
fn scales_for_weights_that_are_floats_are_declined() {
    let stream = &rig().stream;
    let op = stream.context().op("hotbay.linear/1", json!({})).unwrap();
    let (one, mut out) = (stream.upload(&[1.0_f32]).unwrap(), stream.alloc::<f32>(1).unwrap());
    let error = stream
        .call(&op, args![one.shaped([1, 1]).unwrap(), &one, &one, Arg::none(), &mut out])
        .unwrap_err();
    assert!(
        *error.code() == Code::UNSUPPORTED && error.message().contains("only weights of i8"),
        "{error:?}"
    );
}

#[test]
fn a_sum_of_i8_products_wraps_in_i32_and_is_whole_in_i64() {
    let rig = rig();
    for k in [(1 << 17) - 1, 1 << 17] {
        let (lowest, sum) = (rig.stream.upload(&vec![i8::MIN; k]).unwrap(), (k as i64) << 14);
        let (mut narrow, mut wide) =
            (rig.stream.alloc::<i32>(1).unwrap(), rig.stream.alloc::<i64>(1).unwrap());
        rig.stream.matmul(Matmul::new(1, k, 1), &lowest, &lowest, &mut narrow).unwrap();
        rig.stream.matmul(Matmul::new(1, k, 1), &lowest, &lowest, &mut wide).unwrap();
        assert_eq!(rig.stream.download(&narrow).unwrap(), [sum as i32]);
        assert_eq!(rig.stream.download(&wide).unwrap(), [sum]);
    }
}

#[test]
fn a_build_that_lacks_i8_to_i32_is_refused_once_the_program_has_used_it() {
    let site = Site::new();
    site.install("libfix.so", &Fixture::new(1).bytes());
    let rig = OpRig::start(site, json!({ "trial_seconds": 0 }), Site::builder);
    let stream = hotbay_test_support::stream_on(&rig.host, "fix:0");
    let (a, mut c) = (stream.upload(&[3_i8]).unwrap(), stream.alloc::<i32>(1).unwrap());
    stream.matmul(Matmul::new(1, 1, 1), &a, &a, &mut c).unwrap();
    rig.site
        .install("libfix.so", &Fixture::new(2).fault("supports-matmul-i8", "unsupported").bytes());
    let error = rig.host.reload("fix").unwrap_err();
    assert!(error.message().contains("matmul from i8 to i32"), "{error:?}");
}
