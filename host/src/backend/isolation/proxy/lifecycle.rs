//! A proxy's lifecycle steps, each of which it remembers for the next worker, and its end.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{Condvar, Mutex};

use super::{Proxy, Role, Stage, State};
use crate::backend::isolation::death::{Cause, Manner};
use crate::backend::isolation::heap::Heap;
use crate::backend::isolation::launch::{Launcher, launcher};
use crate::backend::isolation::life::{Call, Life, checked};
use crate::backend::isolation::plugin_file::PluginFile;
use crate::backend::isolation::wire::message::Request;
use crate::backend::local::Ending;
use crate::backend::worker_terms::WorkerTerms;
use crate::error::{Error, Result, SentError};
use crate::sync::no_thread;
use crate::time_limit::Cancel;

/// The size of the table of commands that the backend is known to take. It is a power of two.
const KNOWN_SHAPES: usize = 4096;

/// A worker that was killed as it was ending has done nothing wrong.
fn unless_killed(life: &Life, outcome: Result<()>) -> Result<()> {
    if life.death().is_some_and(|death| death.manner != Manner::Failed) { Ok(()) } else { outcome }
}

impl Proxy {
    pub(crate) fn load(terms: WorkerTerms, flag: &Cancel) -> Result<Arc<Self>> {
        Self::load_with(launcher(terms.probe.clone()), terms, flag)
    }

    pub(in crate::backend::isolation) fn load_with(
        launcher: Launcher,
        WorkerTerms { id, staged, limits, notify, .. }: WorkerTerms,
        flag: &Cancel,
    ) -> Result<Arc<Self>> {
        let state = State {
            role: Role::Candidate,
            stage: Stage::Loaded,
            config: String::new(),
            limits,
            file: staged.map(PluginFile::new).transpose()?.map(Arc::new),
            offers: Default::default(),
            devices: Vec::new(),
            ledger: Default::default(),
            life: None,
            starting: None,
            orphans: Default::default(),
            failure: None,
            is_hurried: false,
            users: 0,
            minder: None,
        };
        let proxy = Arc::new(Self {
            id,
            launcher,
            notify,
            state: Mutex::new(state),
            changed: Condvar::new(),
            heap: Heap::default(),
            huge_pages: Arc::default(),
            known_shapes: std::iter::repeat_with(AtomicU64::default).take(KNOWN_SHAPES).collect(),
            has_lost: AtomicBool::new(false),
            copy_rooms: Mutex::default(),
        });
        let minded = proxy.launch(Some(flag)).map(drop).and_then(|()| {
            let (own, mut state) = (proxy.clone(), proxy.state.lock());
            let thread = std::thread::Builder::new().name("hotbay-minder".to_owned());
            state.minder = Some(thread.spawn(move || own.mind()).map_err(no_thread)?);
            state.life = state.starting.take();
            Ok(())
        });
        minded.inspect_err(|_| proxy.abandon_start()).map(|()| proxy)
    }

    pub(crate) fn initialize(&self, config: &str, flag: &Cancel) -> Result<Vec<Error>> {
        self.ask(|worker| {
            let how = Call { flag: Some(flag), ..worker.step };
            let warnings: Vec<SentError> =
                worker.call(Request::Initialize(config.to_owned()), how)?;
            let mut state = worker.record()?;
            (state.stage, state.config) = (Stage::Initialized, config.to_owned());
            Ok(warnings.into_iter().map(checked).collect())
        })
    }

    pub(crate) fn start(&self, flag: &Cancel) -> Result<()> {
        self.ask(|worker| {
            worker.call::<()>(Request::Start, Call { flag: Some(flag), ..worker.step })?;
            worker.furnish()?;
            worker.record()?.stage = Stage::Running;
            Ok(())
        })
    }

    pub(crate) fn stop(&self, flag: &Cancel) -> Result<()> {
        let released = self.release_spares(None);
        let mut state = self.state.lock();
        if state.stage != Stage::Running {
            return released;
        }
        // The next worker is not started, so a worker that is down counts as stopped.
        state.stage = Stage::Initialized;
        let worker = self.present(&mut state);
        drop(state);
        let Some(worker) = worker else { return released };
        let stopped = worker.call(Request::Stop, Call { flag: Some(flag), ..worker.step });
        unless_killed(&worker, stopped).and(released)
    }

    pub(crate) fn reconfigure(&self, config: &str) -> Result<()> {
        // The backend would count the spares against a lower limit.
        self.release_spares(None)?;
        self.ask(|worker| {
            worker.call::<()>(Request::Reconfigure(config.to_owned()), worker.step)?;
            let mut state = worker.record()?;
            config.clone_into(&mut state.config);
            for device in &mut state.devices {
                device.pool_limit = None;
            }
            Ok(())
        })?;
        for shape in &self.known_shapes {
            shape.store(0, Relaxed);
        }
        Ok(())
    }

    /// Has the worker destroy its instance, and ends it.
    pub(crate) fn end(&self) -> Ending {
        let mut state = self.state.lock();
        let (life, how, minder) = (state.living().cloned(), state.step(), state.minder.take());
        state.role = Role::Closed;
        self.changed.notify_all();
        // The minder may be having the worker free something.
        let _ = self.changed.wait_while_for(
            &mut state,
            |it| it.users > 0 && it.starting.is_none(),
            how.limit.unwrap_or_default(),
        );
        drop(state);
        let destroyed =
            life.map_or(Ok(()), |life| unless_killed(&life, life.call(Request::Destroy, how)));
        let ending = Ending { error: destroyed.err(), ..self.abandon() };
        if let Some(minder) = minder.filter(|_| ending.retained.is_none()) {
            let _ = minder.join();
        }
        ending
    }

    /// Kills the worker, whatever it is doing.
    pub(crate) fn abandon(&self) -> Ending {
        self.huge_pages.close();
        let mut state = self.state.lock();
        state.role = Role::Closed;
        let (lives, _file) = ([state.life.take(), state.starting.clone()], state.file.take());
        self.changed.notify_all();
        drop(state);
        let stuck = lives.into_iter().flatten().filter_map(|life| {
            let error = life.end(Cause::Dismissed);
            (!life.is_dead()).then(|| error.to_string())
        });
        Ending { error: None, retained: stuck.last() }
    }
}
