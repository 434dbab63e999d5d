//! A context is current on one thread, and the program may have its own.

use hotbay_cuda_backend::discovery;
use serde_json::json;

use crate::rig::Rig;

#[test]
fn handles_are_used_and_dropped_on_any_thread() {
    let rig = Rig::any();
    let hosted = rig.start(json!({"pool_bytes": 0, "use_cublas": true}));
    let elsewhere = |work: Box<dyn FnOnce() + Send + '_>| {
        let checked = || {
            work();
            assert_eq!(rig.current_context(), 0);
        };
        std::thread::scope(|scope| scope.spawn(checked).join().unwrap());
    };
    let mut made = None;
    elsewhere(Box::new(|| {
        let stream = hosted.stream();
        made = Some((stream.upload(&[3.0_f32]).unwrap(), stream.record().unwrap(), stream));
    }));
    let (x, event, stream) = made.unwrap();
    let mut out = stream.alloc::<f32>(1).unwrap();
    elsewhere(Box::new(|| stream.matmul(hotbay::Matmul::new(1, 1, 1), &x, &x, &mut out).unwrap()));
    elsewhere(Box::new(|| assert_eq!(stream.download(&out).unwrap(), [9.0])));
    elsewhere(Box::new(move || drop((x, out, event, stream))));
}

#[test]
fn the_programs_own_context_stays_current_and_outlives_the_backend() {
    let rig = Rig::any_with(json!({"devices": [{}, {}]}));
    let hosted = rig.start(json!({}));
    let last = hosted.gpus().len() as i32 - 1;
    let retain: unsafe extern "C" fn(*mut usize, i32) -> i32 =
        rig.function("cuDevicePrimaryCtxRetain");
    let release: unsafe extern "C" fn(i32) -> i32 = rig.function("cuDevicePrimaryCtxRelease_v2");
    let set_current: unsafe extern "C" fn(usize) -> i32 = rig.function("cuCtxSetCurrent");
    let alloc: unsafe extern "C" fn(*mut u64, usize) -> i32 = rig.function("cuMemAlloc_v2");
    let free: unsafe extern "C" fn(u64) -> i32 = rig.function("cuMemFree_v2");
    let (mut own, mut memory) = (0, 0);
    // SAFETY: those are the functions' signatures, and the pointers are to locals.
    let codes = unsafe { [retain(&mut own, last), set_current(own), alloc(&mut memory, 8)] };
    assert_eq!(codes, [0; 3]);

    for id in ["cuda:0".to_owned(), format!("cuda:{last}")] {
        let stream = hosted.stream_on(&id);
        assert_eq!(rig.current_context(), own);
        stream.context().accelerator().check_known_answers().unwrap();
        assert_eq!(rig.current_context(), own);
    }
    drop(hosted);
    assert_eq!(rig.current_context(), own);
    // SAFETY: as above.
    assert_eq!(unsafe { [free(memory), set_current(0), release(last)] }, [0; 3]);
}

#[test]
fn a_process_may_exit_with_live_handles() {
    if let Some(rig) = Rig::inherited() {
        let hosted = rig.start(json!({}));
        let stream = hosted.stream();
        let mut buffer = stream.upload(&[1_u32; 100]).unwrap();
        stream.fill(&mut buffer, 2).unwrap();
        let _event = stream.record().unwrap();
        std::process::exit(42);
    }
    // The simulated driver logs any call that comes after its exit handler.
    let rig = Rig::any();
    let output = rig.this_test_in_a_child().output().unwrap();
    assert_eq!(output.status.code(), Some(42), "{output:?}");
}

#[test]
fn a_child_that_is_forked_after_cuda_has_started_is_told_to_spawn() {
    // A process keeps its first driver, and should have no other thread when it forks.
    let Some(rig) = Rig::inherited() else {
        let output = Rig::any().this_test_in_a_child().output().unwrap();
        return assert_eq!(output.status.code(), Some(42), "{output:?}");
    };
    if !rig.is_real() {
        discovery::use_driver(&rig.driver_path()).unwrap();
    }
    discovery::detect_all().unwrap();
    // SAFETY: no other thread is in the driver or the allocator, and `status` can be written.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            let error = discovery::detect_all().err();
            eprintln!("{error:?}");
            let is_told =
                error.is_some_and(|it| it.code() == "forked" && it.help().contains("spawn"));
            libc::_exit(if is_told { 42 } else { 1 });
        }
        libc::waitpid(child, &mut status, 0);
        libc::_exit(libc::WEXITSTATUS(status));
    }
}
