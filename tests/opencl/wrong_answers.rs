//! What the conformance suite leaves out, with a CPU's work-groups and with a GPU's.

use hotbay::{KernelSource, Matmul, Reduction, Stream, args};
use hotbay_test_support::stream_on;
use serde_json::json;

use crate::{compile, host, site_with};

fn digits(len: usize) -> Vec<f32> {
    (0..len).map(|index| ((index * index + 3 * index) % 13) as f32 - 6.0).collect()
}

/// Several tiles each way, with ragged edges, in a batch, and both factors transposed.
fn large_product(stream: &Stream) {
    let (batch, m, k, n) = (3, 70, 45, 131);
    let (a, b, old) = (digits(batch * m * k), digits(batch * k * n), digits(batch * m * n));
    let [on_a, on_b, mut c] = [&a, &b, &old].map(|values| stream.upload(values).unwrap());
    let shape = Matmul::new(m, k, n).batch(batch).transpose_a().transpose_b().alpha(2.0).beta(-1.0);
    stream.matmul(shape, &on_a, &on_b, &mut c).unwrap();
    let expected = old.iter().enumerate().map(|(index, old)| {
        let (which, row, col) = (index / (m * n), index / n % m, index % n);
        let term = |inner| a[(which * k + inner) * m + row] * b[(which * n + col) * k + inner];
        2.0 * (0..k).map(term).sum::<f32>() - old
    });
    assert_eq!(stream.download(&c).unwrap(), expected.collect::<Vec<_>>());
}

/// OpenCL C would find these calls ambiguous, and has keywords among these names.
fn plain_c(stream: &Stream) {
    let body = "const i64 half = global_len / 2; const f32 local = global[(i + half) % global_len];
                out = fmax(local, 0) + sqrt(row * row) + pow(2, col % 3) + isnan(i);
                out += 10 * sizeof(exp(local)) + 100 * sizeof(exp(i))";
    let kernel =
        compile(stream, &KernelSource::map(body).table::<f32>("global").output::<f32>("out"));
    let (table, (rows, cols)) = (digits(11), (7, 1301));
    let (on_device, mut out) =
        (stream.upload(&table).unwrap(), stream.alloc::<f32>(rows * cols).unwrap());
    stream.run(&kernel.unwrap(), (rows, cols), args![&on_device, &mut out]).unwrap();
    let one =
        |i: usize| table[(i + 5) % 11].max(0.0) + (i / cols + (1 << (i % cols % 3)) + 840) as f32;
    assert_eq!(stream.download(&out).unwrap(), (0..rows * cols).map(one).collect::<Vec<_>>());
}

/// Rows that share a group, that fill one, and that are cut into parts.
fn rows_of_every_length(stream: &Stream) {
    let source = KernelSource::reduce(Reduction::Sum, "out = x * (col % 2) + row");
    let kernel = compile(stream, &source.input::<f32>("x").output::<f32>("out")).unwrap();
    for (rows, cols) in [(40_000, 3), (5, 1500), (3, 20_001)] {
        let values = digits(rows * cols);
        let (x, mut out) = (stream.upload(&values).unwrap(), stream.alloc::<f32>(rows).unwrap());
        stream.run(&kernel, (rows, cols), args![&x, &mut out]).unwrap();
        let sums = values.chunks(cols).enumerate().map(|(row, values)| {
            values.iter().skip(1).step_by(2).sum::<f32>() + (row * cols) as f32
        });
        assert_eq!(stream.download(&out).unwrap(), sums.collect::<Vec<_>>(), "{cols} columns");
    }
}

#[test]
#[ignore = "needs PoCL"]
fn the_language_is_the_manuals() {
    let site = site_with(json!({}));
    let (host, _) = host(&site);
    hotbay_test_support::assert_portable_language(&stream_on(&host, "opencl:0"));
}

#[test]
#[ignore = "needs PoCL"]
fn products_maps_and_reductions_are_right_across_tiles_and_groups() {
    for size in [1, 256] {
        let site = site_with(json!({ "work_group_size": size }));
        let (host, _) = host(&site);
        let stream = stream_on(&host, "opencl:0");
        assert_eq!(stream.context().accelerator().facts().details["work_group_size"], size);
        large_product(&stream);
        plain_c(&stream);
        rows_of_every_length(&stream);
    }
}
