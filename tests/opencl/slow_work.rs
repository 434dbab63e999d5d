//! Calls return while work is queued, and waits keep their timeouts.

use std::ffi::c_void;
use std::ptr::null;
use std::time::Duration;

use hotbay::{Code, args};
use hotbay_test_support::stream_on;
use opencl3::command_queue::{
    CL_QUEUE_CONTEXT, enqueue_barrier_with_wait_list, enqueue_fill_buffer, get_command_queue_info,
};
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};
use serde_json::json;

use crate::{host, site_with};

#[test]
#[ignore = "needs PoCL"]
fn work_that_a_borrower_holds_up_stays_pending_and_holds_up_its_followers() {
    let site = site_with(json!({}));
    let (host, _) = host(&site);
    let (first, second) = (stream_on(&host, "opencl:0"), stream_on(&host, "opencl:0"));
    let mut x = first.upload(&[1_u32; 4]).unwrap();
    let mut y = second.upload(&[10_u32; 4]).unwrap();
    // SAFETY: the handles are used inside the lease, to fill the range that was leased.
    let gate = unsafe {
        first.lease(args![x.slice_mut(2..).unwrap()], |lease| {
            let (queue, (memory, offset)) = (lease.stream() as *mut c_void, lease.handle(0));
            let context = isize::from(get_command_queue_info(queue, CL_QUEUE_CONTEXT).unwrap());
            let gate = create_user_event(context as *mut c_void).unwrap();
            drop(Event::new(enqueue_barrier_with_wait_list(queue, 1, &gate).unwrap()));
            let five = std::ptr::from_ref(&5_u32).cast();
            let fill = enqueue_fill_buffer(queue, memory as _, five, 4, offset, 8, 0, null());
            drop(Event::new(fill.unwrap()));
            Event::new(gate)
        })
    };
    let (gate, event) = (gate.unwrap(), first.record().unwrap());
    second.axpy(2, &x, &mut y).unwrap();

    let moment = Duration::from_millis(20);
    let waits = [
        first.synchronize_timeout(moment),
        event.wait_timeout(moment),
        second.synchronize_timeout(moment),
    ];
    set_user_event_status(gate.get(), CL_COMPLETE).unwrap();
    assert_eq!(
        waits.map(|wait| wait.map_err(|error| error.code().clone())),
        [const { Err(Code::TIMEOUT) }; 3]
    );
    assert_eq!(second.download(&y).unwrap(), [12, 12, 20, 20]);
    assert!(event.is_done().unwrap());
}
