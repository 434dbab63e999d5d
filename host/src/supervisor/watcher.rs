//! Turns file events into hints. Where there are none, the periodic rescan does the job.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use notify::event::{AccessKind, AccessMode, ModifyKind, RenameMode};
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher as _};
use parking_lot::Mutex;

use super::shared::Message;
use crate::catalog::{is_bundle, is_library};
use crate::file::Stamp;

pub(super) struct Watcher {
    notify: Option<RecommendedWatcher>,
    /// The plugin directories, the folders of bundles, and the config file.
    targets: Arc<Mutex<Vec<PathBuf>>>,
    /// Each watched folder's identity, to tell when it has been replaced.
    watched: BTreeMap<PathBuf, Option<(u64, u64)>>,
}

impl Watcher {
    pub(super) fn new(inbox: mpsc::Sender<Message>) -> Self {
        let targets = Arc::<Mutex<Vec<PathBuf>>>::default();
        let wanted = targets.clone();
        let notify = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            // An error may stand for lost events.
            if let Some(removal) = event.map_or(Some(false), |event| judge(&event, &wanted.lock()))
            {
                let _ = inbox.send(Message::Hint { removal });
            }
        });
        Self { notify: notify.inspect_err(warn).ok(), targets, watched: BTreeMap::new() }
    }

    /// Watches these places from now on. Returns whether any watch is new.
    pub(super) fn follow(&mut self, dirs: Vec<PathBuf>, config: Option<&Path>) -> bool {
        let Some(notify) = &mut self.notify else { return false };
        let targets: Vec<_> =
            dirs.iter().map(PathBuf::as_path).chain(config).map(Path::to_owned).collect();
        // The folder above each shows it being made or replaced.
        let above =
            targets.iter().filter_map(|target| target.ancestors().skip(1).find(|dir| dir.is_dir()));
        let folders = dirs.iter().map(PathBuf::as_path).chain(above);
        let wanted: BTreeMap<_, _> = folders
            .filter_map(|dir| {
                Some((dir.to_owned(), Stamp::of(dir, &dir.metadata().ok()?).identity))
            })
            .collect();
        *self.targets.lock() = targets;

        for (dir, _) in
            self.watched.iter().filter(|&(dir, identity)| wanted.get(dir) != Some(identity))
        {
            // It fails for a folder that is gone, whose watch has gone with it.
            let _ = notify.unwatch(dir);
        }
        let mut any_new = false;
        for (dir, _) in
            wanted.iter().filter(|&(dir, identity)| self.watched.get(dir) != Some(identity))
        {
            any_new |= notify.watch(dir, RecursiveMode::NonRecursive).inspect_err(warn).is_ok();
        }
        self.watched = wanted;
        any_new
    }
}

fn warn(error: &notify::Error) {
    tracing::warn!("no file events ({error}); changes are found by the periodic rescan");
}

/// Whether the event may matter, and if so whether something was removed.
fn judge(event: &notify::Event, targets: &[PathBuf]) -> Option<bool> {
    let matters = |path: &PathBuf| {
        // Kubernetes changes a volume by moving a link called `..data`.
        let is_volume =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".."));
        is_volume
            || targets
                .iter()
                .any(|target| target.starts_with(path) || path.parent() == Some(target))
    };
    let is_reading = matches!(event.kind, EventKind::Access(kind) if kind != AccessKind::Close(AccessMode::Write));
    let left = matches!(
        event.kind,
        EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(RenameMode::From))
    );
    let is_plugin = |path: &PathBuf| is_library(path) || is_bundle(path);
    let is_removal = left && event.paths.iter().any(|it| targets.contains(it) || is_plugin(it));
    (!is_reading && (event.need_rescan() || event.paths.iter().any(matters))).then_some(is_removal)
}
