//! Every kind of task is given up at a random moment, in each of three ways, and nothing is lost.

use std::cell::Cell;
use std::time::{Duration, Instant};

use hotbay::{Code, Criteria, Host, State, Step, Task, args};
use hotbay_test_support::{Brake, Events, Fixture, Site, answer_of, stream_on, wait_until};
use proptest::prelude::*;
use serde_json::json;

use crate::lost_failures::assert_rubbish;
use crate::unloading::mapped;
use crate::{Rig, compile, named_kernel, quiet, seeded};

#[derive(Clone, Copy, Debug)]
enum Way {
    Cancel,
    Drop,
    WaitTimeout,
}

#[derive(Clone, Copy, Debug)]
struct Interruption {
    way: Way,
    after: Duration,
}

/// Moments from at once to about as long as a swap takes, the early ones likelier.
fn interruption() -> impl Strategy<Value = Interruption> {
    let way = prop::sample::select(&[Way::Cancel, Way::Drop, Way::WaitTimeout][..]);
    (way, 0..=16_u32, 0.0..1.0).prop_map(|(way, power, part)| Interruption {
        way,
        after: Duration::from_micros(1 << power).mul_f64(part),
    })
}

/// The cases share one host, so after a failure a smaller case would show nothing.
fn unshrunk(cases: u32) -> ProptestConfig {
    ProptestConfig { max_shrink_iters: 0, ..seeded(cases) }
}

thread_local! {
    /// How many tasks were seen to finish, and how many were seen to be cut short.
    static OUTCOMES: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

impl Interruption {
    /// Gives `task` up, and returns its result if it had one by then.
    #[track_caller]
    fn of<T>(self, task: Task<T>) -> Option<T> {
        let start = Instant::now();
        while !matches!(self.way, Way::WaitTimeout) && start.elapsed() < self.after {
            std::thread::yield_now();
        }
        let (outcome, expected) = match self.way {
            Way::Drop => return None,
            Way::WaitTimeout => (task.wait_timeout(self.after), Code::TIMEOUT),
            Way::Cancel => {
                task.cancel();
                (task.wait(), Code::CANCELLED)
            }
        };
        let (finished, cut_short) = OUTCOMES.get();
        match &outcome {
            Ok(_) => OUTCOMES.set((finished + 1, cut_short)),
            Err(error) => {
                assert_eq!(*error.code(), expected, "{error}");
                OUTCOMES.set((finished, cut_short + 1));
            }
        }
        outcome.ok()
    }
}

#[track_caller]
fn assert_some_finished_and_some_were_cut_short() {
    let (finished, cut_short) = OUTCOMES.get();
    assert!(finished > 0 && cut_short > 0, "{finished} finished, and {cut_short} were cut short");
}

/// The backend's state once its keeper has dealt with every earlier request.
fn settled_state(host: &Host) -> State {
    host.accelerators().refresh().unwrap();
    host.status().plugins[0].state
}

/// Interrupts a step. It must have been taken whole or not at all; in that case it is taken now.
#[track_caller]
fn take_step(host: &Host, step: Step, after: State, interruption: Interruption) {
    let before = settled_state(host);
    let reported = interruption.of(host.step_async("fix", step));
    let now = settled_state(host);
    assert!(reported.is_none_or(|reported| (reported, now) == (after, after)), "{step:?}: {now:?}");
    if now != after {
        // A load that was given up may have used a generation, which is then unloaded.
        let is_undone = now == before || (step, now) == (Step::Load, State::Unloaded);
        assert!(is_undone, "{step:?} led from {before:?} to {now:?}");
        assert_eq!(host.step("fix", step), Ok(after));
    }
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Reload,
    ReloadBehindWork,
    StopAndStart,
    Refresh,
    Compile,
    Synchronize,
    EventWait,
}

const KINDS: [Kind; 7] = [
    Kind::Reload,
    Kind::ReloadBehindWork,
    Kind::StopAndStart,
    Kind::Refresh,
    Kind::Compile,
    Kind::Synchronize,
    Kind::EventWait,
];

fn interrupt(rig: &Rig, kind: Kind, interruption: Interruption) {
    let Rig { host, stream, .. } = rig;
    match kind {
        Kind::Reload => drop(interruption.of(host.reload_async("fix"))),
        Kind::ReloadBehindWork => {
            let _brake = Brake::on(stream);
            assert!(interruption.of(host.reload_async("fix")).is_none());
        }
        Kind::StopAndStart => {
            take_step(host, Step::Stop, State::Stopped, interruption);
            // It cannot end, since the program holds handles.
            assert_eq!(interruption.of(host.step_async("fix", Step::Unload)), None);
            take_step(host, Step::Start, State::Running, interruption);
        }
        Kind::Refresh => drop(interruption.of(host.accelerators().refresh_async())),
        Kind::Compile => {
            // SAFETY: the kernel writes only its own element.
            drop(interruption.of(unsafe { stream.context().compile_async(&named_kernel("new")) }));
        }
        Kind::Synchronize | Kind::EventWait => {
            let brake = Brake::on(stream);
            stream.fill(&mut stream.alloc(1).unwrap(), Fixture::RUBBISH).unwrap();
            let event = stream.record().unwrap();
            let is_stream = matches!(kind, Kind::Synchronize);
            let wait = if is_stream { stream.synchronize_async() } else { event.wait_async() };
            assert_eq!(interruption.of(wait), None);
            drop(brake);
            assert_rubbish(event.wait());
            assert_rubbish(stream.synchronize());
        }
    }
}

#[test]
fn giving_up_any_task_on_a_backend_in_use_loses_nothing() {
    let mut rig = Rig::manual_plain();
    let (stock, kernel) = (rig.stock(), compile(&rig.stream, &named_kernel("mine")));
    let event = rig.stream.record().unwrap();
    proptest!(unshrunk(10), |(interruptions in prop::array::uniform7(interruption()))| {
        for (kind, interruption) in KINDS.into_iter().zip(interruptions) {
            interrupt(&rig, kind, interruption);
            assert_eq!(settled_state(&rig.host), State::Running, "{kind:?}");
            rig.assert_intact(&stock);
            let mut out = rig.stream.alloc_zeroed::<u32>(1).unwrap();
            rig.stream.run(&kernel, 1, args![&mut out]).unwrap();
            assert_eq!((rig.stream.download(&out), event.is_done()), (Ok(vec![5]), Ok(true)));
        }
    });
    assert_some_finished_and_some_were_cut_short();
    rig.host.reload("fix").unwrap();
    wait_until("only the serving build is mapped", || mapped(&rig.site) == 1);
    assert_eq!((rig.events.all("error"), rig.status().failed_swaps), (Vec::new(), 0));
}

#[test]
fn giving_up_any_step_of_a_backends_life_never_fails_it() {
    let site = Site::new();
    site.configure(quiet(json!({})));
    site.install("libfix.so", &Fixture::new(1).bytes());
    let (host, mut events) = Events::start(site.builder().auto_start(false));
    let life = [
        (Step::Load, State::Loaded),
        (Step::Initialize, State::Initialized),
        (Step::Start, State::Running),
        (Step::Stop, State::Stopped),
        (Step::Unload, State::Unloaded),
    ];
    proptest!(unshrunk(12), |(interruptions in prop::array::uniform5(interruption()))| {
        for ((step, after), interruption) in life.into_iter().zip(interruptions) {
            take_step(&host, step, after, interruption);
        }
    });
    assert_some_finished_and_some_were_cut_short();
    wait_until("nothing is mapped", || mapped(&site) == 0);
    assert_eq!(events.all("error"), [] as [serde_json::Value; 0]);
}

#[test]
fn giving_up_a_wait_for_the_first_start_does_not_disturb_the_start() {
    let site = Site::new();
    site.install("libfix.so", &Fixture::new(1).bytes());
    proptest!(unshrunk(6), |(interruptions in prop::array::uniform3(interruption()))| {
        let host = site.builder_without_trial().start().unwrap();
        let all = host.accelerators();
        interruptions[0].of(all.initialize_async());
        interruptions[1].of(all.select_async(&Criteria::new()));
        interruptions[2].of(all.refresh_async());
        assert_eq!(all.best().unwrap().id(), "fix:0");
        assert_eq!(answer_of(&stream_on(&host, "fix:0")), Ok(1));
        assert_eq!(host.status().plugins[0].generation, 1);
    });
    assert!(OUTCOMES.get().1 > 0, "no wait was cut short");
}
