//! No call but a wait may block behind queued work, and a wait must keep its deadline.

use std::time::Duration;

use hotbay::Code;
use serde_json::json;

use crate::rig::Rig;

#[test]
fn work_is_queued_and_waits_time_out_while_the_device_is_busy() {
    let rig = Rig::simulated(json!({}));
    let hosted = rig.start(json!({}));
    let (stream, other) = (hosted.stream(), hosted.stream());
    let (mut x, mut total) = (stream.alloc::<u32>(9000).unwrap(), stream.alloc::<u32>(1).unwrap());
    rig.script(json!({"hold": true}));
    stream.fill(&mut x, 2).unwrap();
    other.sum(&x, &mut total).unwrap();
    drop(stream.alloc::<u8>(64).unwrap());
    let event = other.record().unwrap();
    let brief = Duration::from_millis(3);
    assert_eq!(*stream.synchronize_timeout(brief).unwrap_err().code(), Code::TIMEOUT);
    assert_eq!(*event.wait_timeout(brief).unwrap_err().code(), Code::TIMEOUT);
    assert!(!event.is_done().unwrap());

    rig.script(json!({"delay_polls": 50}));
    event.wait().unwrap();
    assert_eq!(stream.download(&total).unwrap(), [18_000]);
}
