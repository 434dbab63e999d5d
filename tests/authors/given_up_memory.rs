//! A backend's safe code cannot reach memory that another generation owns.

mod backend;
mod instance;

use std::fs;
use std::path::PathBuf;

use hotbay::{Buffer, Host, Stream};
use hotbay_plugin_api::abi;
use hotbay_test_support::{Fixture, Site, stream_on};
use serde_json::json;

use crate::builds::{Findings, cargo_build, scaffold};
use instance::Instance;

/// On both sides of the size at which `HostMemory` turns to whole pages.
const SIZES: [usize; 2] = [backend::POOLED_FROM, 1 << 20];

/// Runs `test` on two fresh instances for each size, with the contents for a buffer.
fn for_each_size(new_config: &str, test: fn(Instance, Instance, &[u8])) {
    for size in SIZES {
        test(Instance::start("{}"), Instance::start(new_config), &vec![7; size]);
    }
}

#[test]
fn the_old_generation_cannot_wipe_what_it_handed_over() {
    for_each_size("{}", |old, new, bytes| {
        let buffer = old.hand_over(old.upload(bytes), &new);
        assert!(new.holds(buffer, bytes), "`free` wiped it");
        drop(old);
        assert!(new.holds(buffer, bytes), "dropping the pool wiped it");
        new.free(buffer);
    });
}

#[test]
fn a_generation_that_never_got_the_commit_cannot_wipe_what_it_adopted() {
    for_each_size("{}", |old, new, bytes| {
        let buffer = old.upload(bytes);
        new.free(old.lend(buffer, &new));
        assert!(old.holds(buffer, bytes), "`free` wiped it");
        drop(new);
        assert!(old.holds(buffer, bytes), "dropping the pool wiped it");
        old.free(buffer);
    });
}

#[test]
fn a_block_from_the_pool_is_a_buffer_of_its_own_and_can_be_handed_over() {
    for_each_size("{}", |old, new, bytes| {
        let first = old.hand_over(old.upload(bytes), &new);
        let other_bytes = vec![9; bytes.len()];
        let second = old.hand_over(old.upload(&other_bytes), &new);
        drop(old);
        assert!(new.holds(first, bytes));
        assert!(new.holds(second, &other_bytes));
        new.free(first);
        new.free(second);
    });
}

#[test]
fn a_reference_that_a_borrower_keeps_is_not_to_the_lenders_memory() {
    for_each_size(r#"{ "takes_blocks": true }"#, |old, new, bytes| {
        let buffer = old.upload(bytes);
        let borrowed = old.lend(buffer, &new);
        assert!(new.holds(borrowed, bytes), "a borrower can read");
        new.free(borrowed);
        drop(new);
        assert!(old.holds(buffer, bytes));
        old.free(buffer);
    });
}

#[test]
fn a_borrowed_block_is_not_offered_to_a_third_generation() {
    for_each_size("{}", |old, new, bytes| {
        let buffer = old.upload(bytes);
        let borrowed = old.lend(buffer, &new);
        assert_eq!(new.describe_status(borrowed), abi::STATUS_UNSUPPORTED);
        new.free(borrowed);
        old.free(buffer);
    });
}

#[test]
fn a_commit_can_be_taken_back() {
    for_each_size("{}", |old, new, bytes| {
        let buffer = old.upload(bytes);
        let adopted = old.lend(buffer, &new);
        old.commit(buffer, false);
        new.commit(adopted, true);
        assert!(old.holds(buffer, bytes), "a borrower can read");
        new.commit(adopted, false);
        old.commit(buffer, true);
        new.free(adopted);
        drop(new);
        assert!(old.holds(buffer, bytes));
        old.free(buffer);
    });
}

fn pooling_plugin(site: &Site) -> PathBuf {
    let dir = scaffold(site, "acme", "rust");
    let backend = include_str!("given_up_memory/backend.rs");
    fs::write(dir.join("src/lib.rs"), format!("{backend}\nhotbay_plugin_api::export!(Pooling);\n"))
        .unwrap();
    cargo_build(&dir, None)
}

/// A well-behaved build of the same backend.
fn other_build() -> Fixture {
    let devices = json!([{ "stable_id": "acme-0" }]);
    Fixture::new(0).manifest("id", json!("acme")).script("devices", devices)
}

/// Buffers that a program holds across a swap.
struct Held {
    stream: Stream,
    buffers: Vec<Buffer<f32>>,
}

impl Held {
    const COUNT: usize = 40;

    fn contents(index: usize) -> Vec<f32> {
        vec![1.0 + index as f32; SIZES[index % 2] / 4]
    }

    fn new(host: &Host) -> Self {
        let stream = stream_on(host, "acme:0");
        let upload = |index| stream.upload(&Self::contents(index)).unwrap();
        Self { buffers: (0..Self::COUNT).map(upload).collect(), stream }
    }

    #[track_caller]
    fn assert_intact(&self) {
        for (index, buffer) in self.buffers.iter().enumerate() {
            let is_intact = self.stream.download(buffer).unwrap() == Self::contents(index);
            assert!(is_intact, "buffer {index} has changed");
        }
    }
}

#[test]
#[ignore = "builds the SDK's dependencies again, from the registry"]
fn a_live_swap_away_from_a_pooling_plugin_keeps_the_buffers() {
    let site = Site::new();
    site.install("libacme.so", &fs::read(pooling_plugin(&site)).unwrap());
    let (host, mut events) = site.host();
    let held = Held::new(&host);

    site.install("libacme.so", &other_build().bytes());
    let swapped = events.expect("swapped");
    assert_eq!((&swapped["buffers"], &swapped["bytes_copied"]), (&json!(Held::COUNT), &json!(0)));
    events.expect_state("unloaded");
    held.assert_intact();
}

#[test]
#[ignore = "builds the SDK's dependencies again, from the registry"]
fn a_failed_swap_to_a_pooling_plugin_keeps_the_buffers() {
    let site = Site::new();
    site.configure(json!({ "retry_seconds": 1e6 }));
    let old = other_build().fault_after(Held::COUNT as u64 - 1, "describe", "fault");
    site.install("libacme.so", &old.bytes());
    let (host, mut events) = site.host();
    let held = Held::new(&host);

    site.install("libacme.so", &fs::read(pooling_plugin(&site)).unwrap());
    let failed = events.expect("swap-failed");
    assert!(failed.to_string().contains("scripted at describe"), "{failed}");
    held.assert_intact();
}

#[test]
#[ignore = "builds the SDK's dependencies again, from the registry"]
fn a_pooling_plugin_passes_the_handover_checks() {
    let site = Site::new();
    let findings = Findings::of(&site, &pooling_plugin(&site), &["--only", "handover"]);
    findings.pass(&["handover/commit", "handover/back-out"]);
}
