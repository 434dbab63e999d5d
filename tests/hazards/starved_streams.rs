//! One stream's large products do not starve another's small ones on the CPU.
//!
//! These tests assert which work ends first, and take no times.

use hotbay::{Buffer, Matmul, Stream};
use hotbay_test_support::Site;
use serde_json::json;

use crate::op_rig::OpRig;

/// A square product on a stream of its own.
struct Product(Stream, usize, Buffer<f64>, Buffer<f64>);

impl Product {
    fn new(rig: &OpRig, side: usize) -> Self {
        let stream = rig.stream.context().create_stream().unwrap();
        let [x, out] = [(); 2].map(|()| stream.upload(&vec![1.0; side * side]).unwrap());
        Self(stream, side, x, out)
    }

    fn queue(&mut self) {
        let Self(stream, side, x, out) = self;
        stream.matmul(Matmul::new(*side, *side, *side), &*x, &*x, out).unwrap();
    }
}

fn rig(threads: usize) -> OpRig {
    OpRig::start(
        Site::new(),
        json!({ "plugins": { "cpu": { "config": { "threads": threads } } } }),
        Site::builder,
    )
}

#[test]
fn streams_share_one_worker_by_time_and_not_by_turns() {
    let rig = rig(1);
    // Each small product is just large enough to be queued. All of them are as much work as three large ones.
    let (mut large, mut small) = (Product::new(&rig, 832), Product::new(&rig, 208));
    (0..60).for_each(|_| large.queue());
    (0..200).for_each(|_| small.queue());
    small.0.synchronize().unwrap();
    assert!(!large.0.is_idle().unwrap());
}

#[test]
fn a_worker_leaves_a_large_product_to_serve_another_stream() {
    let rig = rig(2);
    let (mut large, mut small) = (Product::new(&rig, 3072), Product::new(&rig, 208));
    large.queue();
    for _ in 0..5 {
        small.queue();
        small.0.synchronize().unwrap();
    }
    assert!(!large.0.is_idle().unwrap());
}
