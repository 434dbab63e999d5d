//! `hotbay compute`, on arrays as people save them.

use std::fs;
use std::path::Path;
use std::process::Command;

use hotbay::Element;
use hotbay_test_support::{Ran, Site, hotbay_path};

use crate::{assert_mentions, code};

fn with_header(version: u8, header: &str, data: &[u8]) -> Vec<u8> {
    let len = (header.len() as u32 + 1).to_le_bytes();
    [
        b"\x93NUMPY",
        &[version, 0][..],
        &len[..if version == 1 { 2 } else { 4 }],
        header.as_bytes(),
        b"\n",
        data,
    ]
    .concat()
}

fn header(descr: &str, fortran: &str, shape: &[u64]) -> String {
    let shape: String = shape.iter().map(|size| format!("{size}, ")).collect();
    format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': ({shape}), }}")
}

pub(crate) fn npy<T: Element>(descr: &str, shape: &[u64], values: &[T]) -> Vec<u8> {
    with_header(1, &header(descr, "False", shape), bytemuck::cast_slice(values))
}

pub(crate) fn read_npy<T: Element>(path: &Path) -> (Vec<u64>, Vec<T>) {
    let bytes = fs::read(path).unwrap();
    let mut data = &bytes[..];
    let shape = npyz::NpyHeader::from_reader(&mut data).unwrap().shape().to_vec();
    (shape, bytemuck::pod_collect_to_vec(data))
}

#[test]
fn every_order_and_version_gives_the_same_product() {
    let site = Site::with_cpu();
    fs::write(site.path("b.npy"), npy("<f4", &[3], &[1.0_f32, 10.0, 100.0])).unwrap();
    let (by_rows, by_columns) =
        ([1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], [1.0_f32, 4.0, 2.0, 5.0, 3.0, 6.0]);
    for (version, descr, fortran) in
        [(1, "<f4", "False"), (2, ">f4", "False"), (3, "<f4", "True"), (1, ">f4", "True")]
    {
        let values = if fortran == "True" { by_columns } else { by_rows };
        let data = values.map(if descr == "<f4" { f32::to_le_bytes } else { f32::to_be_bytes });
        fs::write(
            site.path("a.npy"),
            with_header(version, &header(descr, fortran, &[2, 3]), data.as_flattened()),
        )
        .unwrap();
        let report = site
            .run(&[
                "compute", "matmul", "a.npy", "b.npy", "-o", "c.npy", "--json", "--device", "cpu:0",
            ])
            .exits(0)
            .json();
        assert_eq!(read_npy::<f32>(&site.path("c.npy")), (vec![2], vec![321.0, 654.0]));
        assert_eq!(
            [&report["device"], &report["plugin"], &report["version"]],
            ["cpu:0", "cpu", env!("CARGO_PKG_VERSION")]
        );
        assert!(report["sha256"].is_string() && report["seconds"].is_f64());
    }
}

#[test]
fn a_bad_array_is_a_clear_error_and_the_output_is_untouched() {
    let site = Site::new();
    let good = npy("<f4", &[2, 2], &[1.0_f32; 4]);
    fs::write(site.path("good.npy"), &good).unwrap();
    fs::write(site.path("out.npy"), "precious").unwrap();
    let nested = format!("{{'descr': {}{}}}", "[(".repeat(2000), ")]".repeat(2000));
    let cases = [
        (good[..good.len() - 1].to_vec(), "truncated", "cut off"),
        (good[..30].to_vec(), "truncated", "cut off"),
        (Vec::new(), "truncated", "cut off"),
        (npy::<f32>("<f4", &[1 << 40, 1 << 10], &[]), "truncated", "cut off"),
        (npy::<f32>("<f4", &[1 << 62, 1 << 62, 4], &[]), "invalid-argument", "header"),
        (b"1,2\n3,4\n".to_vec(), "invalid-argument", "not an .npy"),
        (b"PK\x03\x04".to_vec(), "invalid-argument", ".npz"),
        (with_header(1, "{'descr': ", &[]), "invalid-argument", "header"),
        (with_header(1, &nested, &[]), "invalid-argument", "header"),
        (npy("|O", &[2, 2], &[0_u64; 4]), "unsupported", "Python objects"),
        (npy("<c8", &[2, 2], &[0_u64; 4]), "unsupported", "c8"),
        (npy("<f8", &[2, 2], &[1.0_f64; 4]), "invalid-argument", "bad.npy is f64[2, 2]"),
        (npy("<f4", &[3, 3], &[1.0_f32; 9]), "invalid-argument", "bad.npy is f32[3, 3]"),
    ];
    for (bytes, expected, words) in cases {
        fs::write(site.path("bad.npy"), bytes).unwrap();
        for op in [
            &["matmul", "good.npy", "bad.npy"][..],
            &["map", "out = x + y", "x=good.npy", "y=bad.npy"],
        ] {
            let failure = site
                .run(&[&["compute"], op, &["-o", "out.npy", "--json"]].concat())
                .exits(1)
                .json();
            assert_eq!(code(&failure), expected, "{failure}");
            assert_mentions(&failure, words);
            assert_mentions(&failure, "bad.npy");
        }
    }
    let failure = site
        .run(&["compute", "map", "out = x +", "x=good.npy", "-o", "out.npy", "--json"])
        .exits(1)
        .json();
    assert_eq!(code(&failure), "compile-error");
    site.run(&["compute", "sum", "good.npy", "-o", "no/such/out.npy"]).exits(1);
    for misuse in [
        &["sum", "good.npy"][..],
        &["map", "out = x", "x", "-o", "out.npy"],
        &["map", "x + 1", "x=good.npy", "-o", "out.npy"],
    ] {
        site.run(&[&["compute"], misuse].concat()).exits(2);
    }
    assert_eq!(fs::read(site.path("out.npy")).unwrap(), b"precious");
    assert!(
        fs::read_dir(site.path("")).unwrap().all(|entry| !entry
            .unwrap()
            .file_name()
            .to_string_lossy()
            .starts_with('.'))
    );
}

#[test]
#[ignore = "needs Python with NumPy"]
fn results_agree_with_numpy() {
    let site = Site::with_cpu();
    let mut python = Command::new("python3");
    python
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/against_numpy.py"))
        .arg(hotbay_path());
    python.envs(
        site.command(&[])
            .get_envs()
            .filter(|(name, _)| *name != "HOME")
            .filter_map(|(name, value)| Some((name, value?))),
    );
    println!("{}", Ran::of(python.current_dir(site.path(""))).exits(0).stdout);
}

#[test]
fn a_header_is_read_as_numpy_reads_it() {
    let site = Site::new();
    let sum_of = |header: &str| {
        let data = [1.0_f32, 2.0].map(f32::to_le_bytes);
        fs::write(site.path("x.npy"), with_header(2, header, data.as_flattened())).unwrap();
        site.run(&["compute", "sum", "x.npy", "-o", "sum.npy", "--json"])
    };
    // Each of these has one more byte, its newline.
    let [longest, too_long] =
        [9999, 10_000].map(|len| format!("{:len$}", header("<f4", "False", &[2])));
    for header in ["{u'descr': u'<f4', u'fortran_order': False, u'shape': (1L, 2L), }", &longest] {
        sum_of(header).exits(0);
        assert_eq!(read_npy::<f32>(&site.path("sum.npy")).1, [3.0]);
    }
    assert_mentions(&sum_of(&too_long).exits(1).json(), "over 10000 bytes");
    let nested = format!("{{'x': {}{}{}}}", "{".repeat(6), "1,".repeat(4000), "}".repeat(6));
    assert_mentions(&sum_of(&nested).exits(1).json(), "records");
}
