//! Another library's graph capture must survive whatever hotbay does meanwhile.

use hotbay::Matmul;
use serde_json::json;

use crate::rig::Rig;

/// Captures a stream of device 0 in the global mode while another thread does `meanwhile`, and
/// returns the code that ends the capture.
fn capture_during(rig: &Rig, meanwhile: impl FnOnce(usize) + Send) -> i32 {
    type Call<A> = unsafe extern "C" fn(A) -> i32;
    let retain: unsafe extern "C" fn(*mut usize, i32) -> i32 =
        rig.function("cuDevicePrimaryCtxRetain");
    let create: unsafe extern "C" fn(*mut usize, u32, i32) -> i32 =
        rig.function("cuStreamCreateWithPriority");
    let begin: unsafe extern "C" fn(usize, i32) -> i32 = rig.function("cuStreamBeginCapture_v2");
    let end: unsafe extern "C" fn(usize, *mut usize) -> i32 = rig.function("cuStreamEndCapture");
    let [set_current, destroy] =
        ["cuCtxSetCurrent", "cuStreamDestroy_v2"].map(|name| rig.function::<Call<usize>>(name));
    let release: Call<i32> = rig.function("cuDevicePrimaryCtxRelease_v2");
    let (mut context, mut stream, mut graph) = (0, 0, 0);
    // SAFETY: those are the functions' signatures, and the pointers are to locals.
    unsafe {
        assert_eq!([retain(&mut context, 0), set_current(context)], [0; 2]);
        assert_eq!([create(&mut stream, 1, 0), begin(stream, 0)], [0; 2]);
        std::thread::scope(|scope| scope.spawn(|| meanwhile(context)).join().unwrap());
        let ended = end(stream, &mut graph);
        assert_eq!([destroy(stream), set_current(0), release(0)], [0; 3]);
        ended
    }
}

#[test]
fn health_checks_and_the_programs_calls_leave_a_capture_whole() {
    let rig = Rig::any();
    let hosted = rig.start(json!({"pool_bytes": 0, "use_cublas": true}));
    let (host, stream) = (&hosted.host, hosted.stream());
    let alloc: unsafe extern "C" fn(*mut u64, usize) -> i32 = rig.function("cuMemAlloc_v2");
    let set_current: unsafe extern "C" fn(usize) -> i32 = rig.function("cuCtxSetCurrent");
    let compute = || {
        let (x, mut out) = (stream.upload(&[3.0_f32]).unwrap(), stream.alloc::<f32>(1).unwrap());
        stream.matmul(Matmul::new(1, 1, 1), &x, &x, &mut out).unwrap();
        stream.record().unwrap().wait().unwrap();
        assert_eq!(stream.download(&out).unwrap(), [9.0]);
    };
    let hotbays_work = |_| {
        compute();
        host.accelerators().refresh().unwrap();
    };
    assert_eq!(capture_during(&rig, hotbays_work), 0);
    assert_eq!(hosted.gpu().health().status, hotbay::Health::Healthy);

    // The thread gets its own mode back, in which one bare allocation breaks the capture.
    let bare_allocation = |context| {
        compute();
        // SAFETY: those are the functions' signatures, and the pointer is to a temporary.
        let codes = unsafe { [set_current(context), alloc(&mut 0, 8), set_current(0)] };
        assert_eq!(codes, [0, 900, 0]);
    };
    assert_eq!(capture_during(&rig, bare_allocation), 901);
}
