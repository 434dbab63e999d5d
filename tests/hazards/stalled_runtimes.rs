//! A wait or a swap holds no thread of an async runtime. The runtime here has one thread, and only
//! a task on it can end what the others wait for.

use std::fs::{self, File};

use hotbay::{EventKind, Stream, Subscription};
use hotbay_test_support::{Brake, Fixture, answer_of, stream_on};
use serde_json::json;
use tokio::task::{spawn, yield_now};

use crate::Rig;

fn on_one_thread(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(test);
}

async fn doubled(stream: Stream, value: f32) -> f32 {
    stream.synchronize_async().await.unwrap();
    let (x, mut out) = (stream.upload(&[value]).unwrap(), stream.alloc(1).unwrap());
    stream.add(&x, &x, &mut out).unwrap();
    stream.synchronize_async().await.unwrap();
    stream.download(&out).unwrap()[0]
}

async fn until_running(events: &mut Subscription) {
    let is_it = |kind| matches!(kind, EventKind::State { to: hotbay::State::Running, .. });
    while !is_it(events.next_async().await.unwrap().kind) {}
}

#[test]
fn tasks_go_on_while_a_swap_and_other_tasks_wait_for_queued_work() {
    let Rig { host, stream: busy, site: _site, .. } = Rig::cpu();
    on_one_thread(async {
        host.accelerators().initialize_async().await.unwrap();
        let (idle, mut events) = (stream_on(&host, "cpu:0"), host.subscribe());
        let brake = Brake::on(&busy);
        let event = spawn(busy.record().unwrap().into_future());
        let behind = spawn(doubled(busy.clone(), 2.0));
        let swap = spawn(host.reload_async("cpu"));
        until_running(&mut events).await;
        for round in 0..200 {
            assert_eq!(doubled(idle.clone(), round as f32).await, 2.0 * round as f32);
            yield_now().await;
        }
        assert!(!event.is_finished() && !behind.is_finished() && !swap.is_finished());
        drop(brake);
        event.await.unwrap().unwrap();
        assert_eq!(behind.await.unwrap(), 4.0);
        assert_eq!(swap.await.unwrap().unwrap().bytes_copied, 0);
    });
}

#[test]
fn tasks_go_on_while_a_new_build_is_slow_to_start() {
    let rig = Rig::fixture(json!({ "timeout_seconds": 1e6 }), |_| Fixture::new(1));
    let hang = rig.site.path("hang");
    File::create(&hang).unwrap();
    rig.deploy(&Fixture::new(2).fault_while(&hang, "start", "hang"));
    on_one_thread(async {
        let swap = spawn(rig.host.reload_async("fix"));
        while !hang.with_extension("reached").exists() {
            yield_now().await;
        }
        assert_eq!(doubled(rig.stream.clone(), 3.0).await, 6.0);
        assert!(!swap.is_finished());
        fs::remove_file(&hang).unwrap();
        swap.await.unwrap().unwrap();
        assert_eq!(answer_of(&rig.stream), Ok(2));
    });
}
