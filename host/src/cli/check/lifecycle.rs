//! Every path from `create` to `destroy`, each taken several times.

use hotbay::plugin_api::abi;
use hotbay_cases::noise;

use super::report::{Checked, Reporter, during};
use super::rig::Rig;
use super::session::{Plugin, Session, call, cancel};

const ROUNDS: u64 = 3;

pub fn run(plugin: &Plugin, report: &Reporter) -> Checked {
    let check = |name, path: &dyn Fn() -> Checked| {
        let round = |round| during(format_args!("round {round}"), plugin.settle(path()));
        report.check(name, None, || (1..=ROUNDS).try_for_each(round));
    };
    let validated =
        || Session::created(plugin).and_then(|session| session.validate().map(|()| session));
    check("created", &|| Session::created(plugin).map(drop));
    check("validated", &|| validated().map(drop));
    check("initialized", &|| validated()?.initialize());
    check("cancelled", &|| {
        // It may finish or give up. Either way it can then be destroyed.
        let session = validated()?;
        let answer =
            call!(session, plugin.tables.lifecycle, initialize, plugin.config(), cancel(true));
        answer.is(answer.status)
    });
    check("running", &|| on_each_device(&Session::running(plugin)?, |rig| rig.exercise(1)));
    check("restart", &|| on_each_device(&Session::running(plugin)?, restart));
    check("released-while-stopped", &|| released_while_stopped(&Session::running(plugin)?));
    check("reconfigure", &|| on_each_device(&Session::running(plugin)?, reconfigure));
    check("two-instances", &|| two_instances(plugin));
    Ok(())
}

pub fn on_each_device(session: &Session, check: impl Fn(&Rig) -> Checked) -> Checked {
    session.devices()?.into_iter().try_for_each(|device| check(&Rig::new(session, device)?))
}

/// Handles stay valid across `stop` and `start`.
fn restart(rig: &Rig) -> Checked {
    let bytes = noise(300, 1);
    let (kept, event) = (rig.input(&bytes, 1)?, rig.record()?);
    for round in 0..ROUNDS {
        rig.sync()?;
        rig.session.stop()?;
        during("after a stop", rig.session.start())?;
        during("after a restart", event.wait().and(kept.expect(&bytes)).and(rig.exercise(round)))?;
    }
    Ok(())
}

fn released_while_stopped(session: &Session) -> Checked {
    for device in session.devices()? {
        {
            let rig = Rig::new(session, device)?;
            let _held = (rig.alloc(64, abi::MEMORY_DEVICE, 0)?, rig.record()?);
            rig.sync()?;
            session.stop()?;
        }
        session.start()?;
    }
    Ok(())
}

/// Whether it takes the config or refuses it, it goes on working.
fn reconfigure(rig: &Rig) -> Checked {
    let (session, bytes) = (rig.session, noise(300, 2));
    let kept = rig.input(&bytes, 1)?;
    let answer = call!(session, session.tables().lifecycle, reconfigure, session.plugin.config());
    answer.is(answer.status)?;
    kept.expect(&bytes).and_then(|()| rig.exercise(2))
}

/// State in a static shows here.
fn two_instances(plugin: &Plugin) -> Checked {
    plugin.need_overlap()?;
    on_each_device(&Session::running(plugin)?, |rig| {
        let bytes = noise(300, 3);
        let kept = rig.input(&bytes, 1)?;
        let other = during("beside a running instance", Session::running(plugin))?;
        Rig::new(&other, other.same_as(&rig.device)?)?.exercise(3)?;
        drop(other);
        during("after another instance ended", kept.expect(&bytes).and_then(|()| rig.exercise(4)))
    })
}
