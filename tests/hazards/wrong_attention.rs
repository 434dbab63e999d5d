//! The attention plugin against a plain reference in f64, and swapped under traffic.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use hotbay::{Element, NamedOp, Stream, args, bf16, f16};
use hotbay_cases::noise;
use hotbay_test_support::{Site, built_library, is_isolated_run, wait_until};
use proptest::prelude::*;
use serde_json::json;

use crate::op_rig::{OpRig, thorough};

fn rig(config: serde_json::Value) -> OpRig {
    let site = Site::new();
    site.install("libattention.so", &fs::read(built_library("hotbay_attention")).unwrap());
    OpRig::start(site, config, Site::builder)
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    g: usize,
    group: usize,
    m: usize,
    n: usize,
    d: usize,
    is_causal: bool,
    /// The cache has all heads of a position together, and not all positions of a head.
    is_by_position: bool,
    /// The queries are multiplied by this.
    sharpness: f32,
}

impl Shape {
    fn op(&self, stream: &Stream) -> NamedOp {
        stream.context().op("hotbay.attention/1", json!({ "causal": self.is_causal })).unwrap()
    }

    /// The cache has room for more positions, which hold NaN.
    fn cache_strides(&self) -> [usize; 3] {
        if self.is_by_position {
            [self.d, self.g * self.d, 1]
        } else {
            [(self.n + 3) * self.d, self.d, 1]
        }
    }

    fn cache(&self, seed: u64) -> Vec<f32> {
        let (mut cache, [head, position, _]) =
            (vec![f32::NAN; self.g * (self.n + 3) * self.d], self.cache_strides());
        for (index, value) in values(self.g * self.n * self.d, seed).into_iter().enumerate() {
            cache[index / self.d / self.n * head
                + index / self.d % self.n * position
                + index % self.d] = value;
        }
        cache
    }

    fn reference(&self, q: &[f32], k: &[f32], v: &[f32]) -> Vec<f64> {
        let (&Self { group, m, n, d, .. }, strides) = (self, self.cache_strides());
        let rows = q.chunks(d).enumerate().flat_map(|(row, query)| {
            let start = move |key: usize| row / m / group * strides[0] + key * strides[1];
            let seen = if self.is_causal { (n + row % m + 1).saturating_sub(m) } else { n };
            let dot = |key| {
                query
                    .iter()
                    .zip(&k[start(key)..])
                    .map(|(&a, &b)| f64::from(a) * f64::from(b))
                    .sum::<f64>()
            };
            let scores: Vec<_> = (0..seen).map(|key| dot(key) / (d as f64).sqrt()).collect();
            let most = scores.iter().copied().fold(f64::MIN, f64::max);
            let weights: Vec<_> = scores.iter().map(|score| (score - most).exp()).collect();
            let total: f64 = weights.iter().sum();
            (0..d).map(move |column| {
                (0..seen).map(|key| weights[key] / total * f64::from(v[start(key) + column])).sum()
            })
        });
        rows.collect()
    }

    /// Returns a function that calls the op, and asserts that its answer is right.
    fn checker<T: Element>(
        self,
        stream: Stream,
        op: NamedOp,
        narrow: fn(f32) -> T,
    ) -> impl FnMut() {
        let Self { g, group, m, n, d, sharpness, .. } = self;
        let q: Vec<_> = values(g * group * m * d, 1).into_iter().map(|it| it * sharpness).collect();
        let (k, v) = (self.cache(2), self.cache(3));
        let expected = self.reference(&q, &k, &v);
        let [k, v] = [k, v]
            .map(|it| stream.upload(&it.into_iter().map(narrow).collect::<Vec<_>>()).unwrap());
        let (mut out, q) = (stream.alloc::<f32>(q.len()).unwrap(), stream.upload(&q).unwrap());
        move || {
            let [k, v] = [&k, &v].map(|it| it.strided([g, n, d], self.cache_strides()).unwrap());
            stream.fill(&mut out, f32::NAN).unwrap();
            stream.call(&op, args![q.shaped([g * group, m, d]).unwrap(), k, v, &mut out]).unwrap();
            for (index, (got, wanted)) in
                stream.download(&out).unwrap().into_iter().zip(&expected).enumerate()
            {
                assert!(
                    (f64::from(got) - wanted).abs() < 2e-6 * f64::from(sharpness),
                    "{got} at {index}, not {wanted}: {self:?}"
                );
            }
        }
    }
}

/// Multiples of 1/64 between -2 and 2, which every type of cache holds exactly.
fn values(len: usize, seed: u64) -> Vec<f32> {
    noise(len, seed).into_iter().map(|byte| f32::from(byte as i8) / 64.0).collect()
}

#[test]
fn every_type_layout_and_edge_of_a_block_gives_the_references_answer() {
    let rig = rig(thorough());
    assert_eq!(rig.status("attention").warnings, []);
    let lengths = |edges: &'static [usize]| prop::sample::select(edges);
    let shapes = (
        1..3_usize,
        1..4_usize,
        lengths(&[1, 2, 5, 17, 49]),
        lengths(&[0, 1, 3, 50, 128, 129, 300]),
        lengths(&[1, 8, 32, 33, 64]),
    );
    let cases = (shapes, any::<[bool; 3]>(), 0..3);
    let mut runner = proptest::test_runner::TestRunner::new(crate::seeded(100));
    let ran = runner.run(
        &cases,
        |((g, group, m, n, d), [is_causal, is_by_position, is_sharp], data_type)| {
            let shape = Shape {
                g,
                group,
                m,
                n,
                d,
                is_causal,
                is_by_position,
                sharpness: if is_sharp { 64.0 } else { 1.0 },
            };
            let (stream, op) = (rig.stream.clone(), shape.op(&rig.stream));
            match data_type {
                0 => shape.checker(stream, op, |it| it)(),
                1 => shape.checker(stream, op, bf16::from_f32)(),
                _ => shape.checker(stream, op, f16::from_f32)(),
            }
            Ok(())
        },
    );
    ran.unwrap();
}

#[test]
fn a_later_position_that_holds_nan_does_not_reach_an_earlier_query() {
    let rig = rig(json!({}));
    let (stream, op) = (
        &rig.stream,
        rig.stream.context().op("hotbay.attention/1", json!({ "causal": true })).unwrap(),
    );
    let (q, mut out) = (stream.upload(&[1.0_f32; 3]).unwrap(), stream.alloc::<f32>(3).unwrap());
    let cache = stream.upload(&[2.0, 2.0, f32::NAN]).unwrap();
    stream
        .call(
            &op,
            args![q.shaped([1, 3, 1]).unwrap(), cache.shaped([1, 3, 1]).unwrap(), &cache, &mut out],
        )
        .unwrap();
    let out = stream.download(&out).unwrap();
    assert!(out[..2] == [2.0; 2] && out[2].is_nan(), "{out:?}");
}

#[test]
fn two_builds_swap_a_thousand_times_under_traffic_with_no_failed_call_and_no_pause() {
    // A worker for each generation takes several times as long, and proves no more.
    let swaps = if is_isolated_run() { 50 } else { 1000 };
    let mut rig = rig(json!({}));
    let first = fs::read(built_library("hotbay_attention")).unwrap();
    let builds = [[&first[..], b"another build"].concat(), first];
    let (answers, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let (host, site, context) = (&rig.host, &rig.site, rig.stream.context());
    std::thread::scope(|scope| {
        // The longer one is shared out among the backend's threads.
        let callers = [(1, 40), (8, 90)].map(|(m, n)| {
            let shape = Shape {
                g: 2,
                group: 2,
                m,
                n,
                d: 32,
                is_causal: true,
                is_by_position: false,
                sharpness: 1.0,
            };
            let stream = context.create_stream().unwrap();
            let (mut check, answers, is_over) =
                (shape.checker(stream.clone(), shape.op(&stream), |it| it), &answers, &is_over);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    check();
                    answers.fetch_add(1, Relaxed);
                    std::thread::yield_now();
                }
            })
        });
        let swapped = builds.iter().cycle().take(swaps).try_for_each(|build| {
            site.install("libattention.so", build);
            host.reload("attention")?;
            // Of three more answers from two callers, one call began after the swap.
            let before = answers.load(Relaxed);
            wait_until("the new build answers", || {
                answers.load(Relaxed) > before + 2 || callers.iter().any(|it| it.is_finished())
            });
            Ok::<_, hotbay::Error>(())
        });
        is_over.store(true, Relaxed);
        swapped.unwrap();
    });
    let (attention, cpu) = (rig.status("attention"), rig.status("cpu"));
    assert_eq!(
        (attention.swaps, attention.retained, attention.metrics.errors),
        (swaps as u64, 0, 0)
    );
    assert_eq!(
        (attention.ops[0].calls, attention.pause + cpu.pause),
        (answers.into_inner(), Default::default())
    );
    let hashes: Vec<_> =
        rig.events.all("swapped").into_iter().map(|event| event["sha256"].clone()).collect();
    assert!(hashes.len() > 10 && hashes.windows(2).any(|pair| pair[0] != pair[1]));
}
