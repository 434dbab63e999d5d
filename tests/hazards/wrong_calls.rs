//! A call of a named op that does not match its definition says why, and runs nothing.

use std::fs;

use hotbay::{Arg, Buffer, Code, DataType, NamedOp, args};
use hotbay_test_support::{RowSum, Site, built_library};
use serde_json::json;

use crate::op_rig::OpRig;

fn with_top_k() -> (OpRig, NamedOp) {
    let site = Site::new();
    site.install("libtopk.so", &fs::read(built_library("hotbay_top_k")).unwrap());
    let rig = OpRig::start(site, json!({}), Site::builder);
    // SAFETY: every call in these tests names rows that the table has.
    let op = unsafe { rig.stream.context().op_unchecked("test.top_k/1", json!({ "k": 2 })) };
    (rig, op.unwrap())
}

const TABLE: [f32; 12] = [3.0, 1.0, 4.0, 1.5, 5.0, 9.0, 2.0, 6.0, 5.5, 3.5, 8.0, 9.5];

#[test]
fn indices_an_optional_operand_a_scalar_a_workspace_and_two_outputs_all_arrive() {
    let (OpRig { stream, host: _host, site: _site, .. }, op) = with_top_k();
    let (table, rows) = (stream.upload(&TABLE).unwrap(), stream.upload(&[2, 0]).unwrap());
    let bias = stream.upload(&[0.0_f32, 10.0, 0.0, 0.0]).unwrap();
    let (mut values, mut columns) =
        (stream.alloc::<f32>(4).unwrap(), stream.alloc::<i64>(4).unwrap());
    let mut top = |table: Arg, bias: Arg, first: u8| {
        stream.call(&op, args![table, &rows, bias, &mut values, &mut columns, first]).unwrap();
        (stream.download(&values).unwrap(), stream.download(&columns).unwrap())
    };
    assert_eq!(
        top(table.shaped([3, 4]).unwrap(), Arg::none(), 0),
        (vec![9.5, 8.0, 4.0, 3.0], vec![3, 2, 2, 0])
    );
    // The bias gives the length of a row, and so the table needs no shape.
    assert_eq!(
        top((&table).into(), (&bias).into(), 0),
        (vec![13.5, 9.5, 11.0, 4.0], vec![1, 3, 1, 2])
    );
    assert_eq!(
        top((&table).into(), (&bias).into(), 2),
        (vec![9.5, 8.0, 4.0, 1.5], vec![3, 2, 2, 3])
    );
    let transposed = table.strided([4, 3], [1, 4]).unwrap();
    assert_eq!(top(transposed, Arg::none(), 0), (vec![8.0, 4.0, 5.5, 5.0], vec![2, 0, 2, 1]));

    let shapes = op
        .shapes(&[Some((DataType::F64, &[3, 4])), Some((DataType::I32, &[5])), None, None, None])
        .unwrap();
    let shapes: Vec<_> = shapes
        .into_iter()
        .map(|it| it.map(|it| (it.data_type, it.shape, it.indices_below)))
        .collect();
    let outputs =
        [DataType::F64, DataType::I64].map(|data_type| Some((data_type, vec![5, 2], None)));
    assert_eq!(shapes[1..3], [Some((DataType::I32, vec![5], Some(3))), None]);
    assert_eq!(shapes[3..], outputs);
}

#[test]
fn each_mismatch_is_named_with_both_values_and_nothing_runs() {
    let (rig, op) = with_top_k();
    let stream = &rig.stream;
    let (table, rows) = (stream.upload(&TABLE).unwrap(), stream.upload(&[2, 0]).unwrap());
    let (wide, short) =
        (stream.upload(&[0.0_f64; 4]).unwrap(), stream.upload(&[0.0_f32; 3]).unwrap());
    let (mut values, mut columns) =
        (stream.upload(&[7.0_f32; 4]).unwrap(), stream.upload(&[7_i64; 4]).unwrap());
    let (v, c) = (&mut values, &mut columns);
    let t = || table.shaped([3, 4]).unwrap();
    let refused = |arguments: &mut [Arg], words: &str| {
        let error = stream.call(&op, arguments).unwrap_err();
        assert_eq!(*error.code(), Code::INVALID_ARGUMENT);
        assert_eq!(error.message(), format!("test.top_k/1: {words}"));
        assert!(
            error.help().contains("table: T[r, n], rows: i32[m] < r, bias?: T[n]"),
            "{error:?}"
        );
    };
    let none = Arg::none;
    refused(args![t(), &rows], "it takes 6 arguments, not 2");
    refused(
        args![t(), &rows, &short, &mut *v, &mut *c, 0],
        "`bias` has 3 on axis 0 (n), but `table` has 4",
    );
    refused(
        args![t(), &rows, &wide, &mut *v, &mut *c, 0],
        "`bias` holds f64, but `table` holds f32",
    );
    refused(args![&rows, &rows, none(), &mut *v, &mut *c, 0], "`table` holds i32, not f32 or f64");
    refused(args![t(), none(), none(), &mut *v, &mut *c, 0], "`rows` is not optional");
    refused(args![t(), 1, none(), &mut *v, &mut *c, 0], "`rows` takes a buffer, not a scalar");
    refused(
        args![t(), &rows, none(), &*v, &mut *c, 0],
        "`values` is written, so it must be `&mut`",
    );
    refused(
        args![t(), &rows, none(), v.shaped_mut([4, 1]).unwrap(), &mut *c, 0],
        "`values` has 4 on axis 0 (m), but `rows` has 2",
    );
    refused(
        args![t(), rows.slice(..1).unwrap(), none(), v.shaped_mut([1, 4]).unwrap(), &mut *c, 0],
        "`values` has 4 on axis 1 (k), but it must have 2",
    );
    refused(
        args![t(), &rows, none(), v.shaped_mut([4]).unwrap(), &mut *c, 0],
        "`values` has the shape [4], which is not T[m, k]",
    );
    refused(
        args![t(), &rows, none(), &mut *v, c.slice_mut(..3).unwrap(), 0],
        "`columns` has 3 elements, which do not fill i64[m, k], or [2, 2]",
    );
    refused(
        args![&table, &rows, none(), &mut *v, &mut *c, 0],
        "the shape of `table` does not follow from the others; give it with `shaped`",
    );
    refused(
        args![t(), &rows, none(), &mut *v, &mut *c, 3],
        "`first` is 3, but must be at most 2 (n - k, where k is 2 and n is 4)",
    );
    refused(
        args![t(), &rows, none(), &mut *v, &mut *c, -1],
        "`first` is -1, but must be at least 0 (0)",
    );
    refused(
        args![t(), &rows, none(), &mut *v, &mut *c, 0.5],
        "`first` takes an integer of 64 bits",
    );
    refused(
        args![t(), &rows, none(), &mut *v, &mut *c, u64::MAX],
        "`first` takes an integer of 64 bits",
    );
    assert_eq!(
        (stream.download(&values).unwrap(), stream.download(&columns).unwrap()),
        (vec![7.0; 4], vec![7; 4])
    );
    assert_eq!(rig.calls("topk"), 0);
}

#[test]
fn a_view_cannot_leave_its_buffer_or_write_an_element_twice() {
    let rig = OpRig::plain();
    let mut buffer: Buffer<f32> = rig.stream.alloc(12).unwrap();
    let huge = usize::MAX / 2 + 1;
    for (shape, strides) in [
        ([3, 4], [5, 1]),
        ([2, 2], [huge, huge]),
        ([huge, 2], [0, 0]),
        ([1 << 32, 1 << 32], [0, 0]),
    ] {
        assert!(buffer.strided(shape, strides).is_err(), "{shape:?} by {strides:?}");
    }
    assert!(
        buffer.shaped([5, 2]).is_err()
            && buffer.shaped([1; 9]).is_err()
            && buffer.strided([3, 4], [4]).is_err()
    );
    for strides in [[0, 1], [3, 1], [1, 2]] {
        assert!(buffer.strided([3, 4], strides).is_ok());
        assert!(buffer.strided_mut([3, 4], strides).unwrap_err().message().contains("twice"));
    }

    // A row that is repeated, and an output whose gaps are left alone.
    let (row, mut out) =
        (rig.stream.upload(&[1.0_f32, 2.0]).unwrap(), rig.stream.upload(&[-1.0_f32; 6]).unwrap());
    let (x, to) = (
        row.strided([3, 2], [0, 1]).unwrap(),
        out.slice_mut(1..).unwrap().strided([3], [2]).unwrap(),
    );
    rig.stream.call(&rig.op(), args![x, to]).unwrap();
    assert_eq!(rig.stream.download(&out).unwrap(), [-1.0, 3.0, -1.0, 3.0, -1.0, 3.0]);
}

#[test]
fn asking_for_an_op_wrongly_says_what_to_do() {
    let (rig, _) = with_top_k();
    let ask = |name, attributes| rig.stream.context().op(name, attributes).unwrap_err();
    let unknown = ask("test.topk/1", json!({}));
    assert_eq!(
        (unknown.code(), unknown.help()),
        (&Code::UNSUPPORTED, "did you mean \"test.top_k/1\"?")
    );
    assert!(ask("test.top_k/1", json!({ "k": 2 })).help().contains("op_unchecked"));
    assert!(
        ask("test.top_k/1", json!({ "k": 0 })).message().contains("/k: 0 is less than the minimum")
    );
    assert!(
        ask("test.top_k/1", json!({ "k": 1, "kk": 1 })).message().contains("did you mean \"k\"")
    );
    assert!(ask("test.top_k/1", json!([2])).message().contains("not a JSON object"));
    assert!(rig.stream.context().watch_op("test.top_k/1", json!({ "k": 2 })).get().is_err());
}

#[test]
fn an_op_or_a_buffer_of_another_host_is_refused() {
    let (ours, theirs) = (OpRig::plain(), OpRig::plain());
    assert!(ours.sum(&theirs.op(), [1, 1]).unwrap_err().message().contains("of another `Host`"));
    let (x, mut out) =
        (theirs.stream.upload(&[1.0_f32]).unwrap(), ours.stream.alloc::<f32>(1).unwrap());
    assert!(
        ours.stream
            .call(&ours.op(), args![&x, &mut out])
            .unwrap_err()
            .message()
            .contains("of another `Host`")
    );
}

#[test]
fn a_call_waits_for_other_streams_and_a_failure_follows_its_data() {
    let rig =
        OpRig::new(json!({}), |_| RowSum::new("a", 0).define("AFTER", "if (k == 7) FAIL(FAULT)"));
    let (op, stream, other) =
        (rig.op(), &rig.stream, rig.stream.context().create_stream().unwrap());
    let (mut x, mut out) = (stream.alloc::<f32>(1 << 22).unwrap(), stream.alloc::<f32>(2).unwrap());
    for value in [1.0, 2.0, 3.0] {
        other.fill(&mut x, value).unwrap();
        stream.call(&op, args![&x, &mut out]).unwrap();
        assert_eq!(other.download(&out).unwrap(), [value * (1 << 21) as f32; 2]);
    }

    let mut total = stream.alloc_zeroed::<f32>(1).unwrap();
    let error =
        stream.call(&op, args![x.slice(..7).unwrap(), out.slice_mut(..1).unwrap()]).unwrap_err();
    assert_eq!(error.message(), "test.row_sum/1 of \"a\": the test says so");
    assert!(stream.download(&out).unwrap_err().message().contains("work that failed"));
    assert!(
        stream
            .call(&op, args![&out, &mut total])
            .unwrap_err()
            .message()
            .contains("work that failed")
    );
    stream.call(&op, args![out.slice(1..).unwrap(), &mut total]).unwrap();
    stream.call(&op, args![x.slice(..8).unwrap(), &mut out]).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [12.0; 2]);
}
