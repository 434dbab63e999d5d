//! Decides what runs.
//!
//! There is one path: scan, and tell each backend's keeper what should run; the keeper compares
//! that with what runs and acts on the difference. Start-up, a dropped file, a config edit and a
//! retry all take it. Each keeper has a thread, so a slow backend delays no other.

// Each uses only those above it.
mod board;
mod evidence;
mod failures;
mod probation;
mod survey;

mod grounds;

mod plan;
mod shared;

mod health;

mod generation;
mod watcher;

mod monitor;
mod retirement;

mod keeper;

use std::collections::BTreeMap;
use std::sync::{Arc, Once, mpsc};
use std::time::{Duration, Instant};

pub(crate) use shared::{Message, Options, Shared};
pub(crate) use survey::Survey;

use crate::backend::Staging;
use crate::config::nearest;
use crate::error::{Code, Error, Result};
use crate::observe::{Bus, EventKind};
use crate::quarantine::Quarantine;
use crate::sync::{JoinHandle, spawn};
use crate::task::Task;
use crate::time_limit::Cancel;
use board::Board;
use keeper::{Keeper, Order};
use watcher::Watcher;

/// A rescan waits until file events have paused this long; longer after a removal, which is often
/// the first half of a replacement. A folder that is never quiet is scanned anyway.
const QUIET: Duration = Duration::from_millis(20);
const QUIET_AFTER_REMOVAL: Duration = Duration::from_millis(200);
const LONGEST_DELAY: Duration = Duration::from_secs(1);

struct Supervisor {
    shared: Arc<Shared>,
    survey: Survey,
    watcher: Option<Watcher>,
    keepers: BTreeMap<String, (mpsc::Sender<Order>, JoinHandle<()>)>,
    /// When the first and the latest pending hint ask for a rescan.
    hinted: Option<(Instant, Instant)>,
    scanned: Instant,
    /// The device last announced as a fallback.
    fallback: Option<String>,
}

/// Starts the backends of a survey whose config is sound, on other threads.
pub(crate) fn start(
    survey: Survey,
    bus: Arc<Bus>,
    options: Options,
) -> Result<(Arc<Shared>, JoinHandle<()>)> {
    let (inbox, messages) = mpsc::channel();
    let board = Board::new(survey.catalog().clone());
    let shared = Arc::new(Shared {
        bus,
        board,
        ops: Arc::default(),
        staging: Staging::default(),
        quarantine: Default::default(),
        options,
        shutdown: Cancel::default(),
        untried: Once::new(),
        inbox,
    });
    let watcher = shared.options.watch.then(|| Watcher::new(shared.inbox.clone()));
    let mut supervisor = Supervisor {
        shared: shared.clone(),
        survey,
        watcher,
        keepers: BTreeMap::new(),
        hinted: None,
        scanned: Instant::now(),
        fallback: None,
    };
    // Before this returns, so that no change after it can go unseen.
    supervisor.watch();
    Ok((shared, spawn("hotbay", move || supervisor.run(&messages))?))
}

impl Supervisor {
    fn run(mut self, messages: &mpsc::Receiver<Message>) {
        self.hand_out(None);
        self.announce();
        loop {
            let wait = self
                .next_scan()
                .map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match messages.recv_timeout(wait) {
                Ok(Message::Shutdown) | Err(mpsc::RecvTimeoutError::Disconnected) => break,
                Ok(message) => self.handle(message),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if self.next_scan().is_some_and(|due| due <= Instant::now()) {
                self.rescan(None);
            }
        }
        self.watcher = None;
        for (orders, _) in self.keepers.values() {
            let _ = orders.send(Order::Shutdown);
        }
        for (_, thread) in self.keepers.into_values() {
            let _ = thread.join();
        }
        self.shared.board.close();
        self.shared.ops.settle();
        self.shared.bus.close();
    }

    fn next_scan(&self) -> Option<Instant> {
        let periodic = self
            .watcher
            .as_ref()
            .map(|_| self.scanned + self.survey.catalog().settings.rescan_seconds.get());
        self.hinted.map(|(first, latest)| latest.min(first + LONGEST_DELAY)).or(periodic)
    }

    fn hint(&mut self, quiet: Duration) {
        let due = Instant::now() + quiet;
        self.hinted =
            Some(self.hinted.map_or((due, due), |(first, latest)| (first, latest.max(due))));
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Hint { removal } => {
                self.hint(if removal { QUIET_AFTER_REMOVAL } else { QUIET })
            }
            Message::Stale => {
                self.survey.forget_files();
                self.hint(QUIET);
            }
            Message::Changed => self.announce(),
            // If a newer catalog is on its way to the keeper, the id may be back.
            Message::Gone(id, catalog) if Arc::ptr_eq(&catalog, self.survey.catalog()) => {
                if let Some((orders, thread)) = self.keepers.remove(&id) {
                    let _ = orders.send(Order::Shutdown);
                    let _ = thread.join();
                    self.shared.board.remove_row(&id);
                }
            }
            Message::Step(id, step, reply) => match self.keepers.get(&id) {
                Some((orders, _)) => drop(orders.send(Order::Step(step, reply))),
                None => reply.send(Err(self.unknown(&id))),
            },
            Message::RollBack(id, reply) => {
                // The earlier build may have been put in its folder a moment ago.
                self.rescan(None);
                match self.keepers.get(&id) {
                    Some((orders, _)) => drop(orders.send(Order::RollBack(reply))),
                    None => reply.send(Err(self.unknown(&id))),
                }
            }
            Message::Reload(id, reply) => {
                // Its keeper gets the new catalog with the order, and so swaps once.
                self.rescan(Some(&id));
                match (self.survey.config_error(), self.keepers.get(&id)) {
                    (Some(error), _) => reply.send(Err(error.clone())),
                    (_, None) => reply.send(Err(self.unknown(&id))),
                    (_, Some((orders, _))) => {
                        drop(orders.send(Order::Reload(self.survey.catalog().clone(), reply)));
                    }
                }
            }
            Message::Refresh(built_in, reply) => {
                if let Some(Err(error)) = built_in.map(|plugin| self.survey.register(plugin)) {
                    return reply.send(Err(error));
                }
                self.rescan(None);
                let refresh = |(orders, _): &(mpsc::Sender<Order>, _)| {
                    let (task, reply) = Task::pair();
                    let _ = orders.send(Order::Refresh(reply));
                    task
                };
                reply.send(Ok(self.keepers.values().map(refresh).collect()));
            }
            Message::Gone(..) | Message::Shutdown => {}
        }
    }

    fn unknown(&self, id: &str) -> Error {
        let help = match nearest(id, self.keepers.keys().map(String::as_str)) {
            Some(known) => format!("did you mean \"{known}\"?"),
            None => "`hotbay list` shows the plugins that were found".to_owned(),
        };
        Error::new(Code::UNKNOWN_PLUGIN, format!("no plugin has the id \"{id}\""), help)
    }

    fn watch(&mut self) {
        let settings = &self.survey.catalog().settings;
        let mut dirs = settings.plugin_dirs();
        dirs.extend_from_slice(&self.survey.catalog().bundle_folders);
        dirs.extend(Quarantine::of(settings).map(|quarantine| quarantine.dir()));
        if self
            .watcher
            .as_mut()
            .is_some_and(|watcher| watcher.follow(dirs, self.survey.config_file()))
        {
            // What happened between the scan and the new watch has no event.
            self.hint(QUIET);
        }
    }

    fn rescan(&mut self, except: Option<&str>) {
        self.hinted = None;
        self.survey.update();
        self.scanned = Instant::now();
        self.watch();
        self.hand_out(except);
        self.announce();
    }

    /// Gives the latest catalog to the board and to every keeper but that of `except`, and starts
    /// a keeper for each new id.
    fn hand_out(&mut self, except: Option<&str>) {
        let catalog = self.survey.catalog().clone();
        self.shared.board.set_catalog(catalog.clone(), self.survey.config_error().cloned());
        self.shared.quarantine.refresh(&catalog.settings);
        self.survey.report(&self.shared.bus, self.shared.quarantine.listing().warnings);
        for (_, (orders, _)) in self.keepers.iter().filter(|(id, _)| Some(id.as_str()) != except) {
            let _ = orders.send(Order::Want(catalog.clone()));
        }
        for id in catalog.ids() {
            if !self.keepers.contains_key(id) {
                match Keeper::spawn(id, &self.shared, &catalog) {
                    Ok(keeper) => drop(self.keepers.insert(id.to_owned(), keeper)),
                    Err(error) => self.shared.bus.emit(None, EventKind::Error { error }),
                }
            }
        }
    }

    /// Emits `fallback` when that changes, and `ready` once.
    fn announce(&mut self) {
        let board = &self.shared.board;
        let was_ready = board.is_settled();
        if !was_ready && !board.keepers_have_settled() {
            return;
        }
        let offer = board.offer();
        let fallback = offer.fallback();
        let device = fallback.as_ref().map(|(device, _)| device.clone());
        if let Some((device, reason)) = fallback.filter(|_| device != self.fallback) {
            self.shared.bus.emit(None, EventKind::Fallback { device, reason });
        }
        self.fallback = device;
        if !was_ready {
            let devices = offer.selectable().map(|accelerator| accelerator.id()).collect();
            self.shared.bus.emit(None, EventKind::Ready { devices });
            self.shared.ops.settle();
            board.settle();
        }
    }
}
