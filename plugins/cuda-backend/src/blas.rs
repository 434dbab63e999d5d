//! Whether one device's products go to cuBLAS. A failure is never for good: it is mostly a lack of
//! memory, and the built-in kernel is many times slower.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use hotbay_plugin_api::driver::lock;
use hotbay_plugin_api::{Error, Result};

use crate::config::Config;
use crate::driver::Context;
use crate::pool::Pool;
use crate::toolkit::cublas::{Cublas, Handle};
use crate::toolkit::search;

/// After a failed start, products leave cuBLAS alone for this long, since each try empties the pool.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Blas {
    /// Unless the config names the library, the first product looks for it: it is very large.
    library: OnceLock<Option<Cublas>>,
    newest_major: u32,
    environment: Option<PathBuf>,
    /// When cuBLAS last failed to start and how, unless it has started since.
    failed_start: Mutex<Option<(Instant, String)>>,
    /// A product has found no room since the last health check.
    lacked_room: AtomicBool,
}

impl Blas {
    /// `newest_major` is the newest release of the toolkit that runs on the device.
    pub(crate) fn new(config: &Config, newest_major: u32) -> Result<Self> {
        let library = match &config.cublas_library {
            _ if !config.use_cublas => OnceLock::from(None),
            None => OnceLock::new(),
            Some(path) => OnceLock::from(Some(Cublas::open(path).map_err(|reason| {
                let message = format!("`cublas_library` cannot be used: {reason}");
                Error::bad_config(message, "correct that setting, or remove it")
            })?)),
        };
        let environment = config.python_environment.clone();
        let (failed_start, lacked_room) = Default::default();
        Ok(Self { library, newest_major, environment, failed_start, lacked_room })
    }

    fn library(&self) -> Option<&Cublas> {
        let search = || {
            let files =
                search::candidates("cublas", self.newest_major, self.environment.as_deref());
            // A file that has a whole path is there, so its failure is worth a word.
            let open = |file: &PathBuf| {
                let opened = Cublas::open(file);
                if let (Err(reason), true) = (&opened, file.is_absolute()) {
                    tracing::warn!("a cuBLAS was passed over: {reason}");
                }
                opened.ok()
            };
            let found = files.iter().find_map(open);
            if found.is_none() {
                tracing::info!("cuBLAS was not found, so matmul is slower; see `cublas_library`");
            }
            found
        };
        self.library.get_or_init(search).as_ref()
    }

    pub(crate) fn has_failed_to_start(&self) -> bool {
        lock(&self.failed_start).is_some()
    }

    /// For a health check: why products are not going to cuBLAS, though it is there.
    pub(crate) fn take_trouble(&self) -> Option<String> {
        let no_room = "cuBLAS found no room for its scratch memory, so matmul was slower";
        let lacked_room = self.lacked_room.swap(false, Relaxed).then(|| no_room.to_owned());
        lock(&self.failed_start).as_ref().map(|(_, what)| what.clone()).or(lacked_room)
    }

    pub(crate) fn is_pausing(&self) -> bool {
        lock(&self.failed_start).as_ref().is_some_and(|(since, _)| since.elapsed() < PAUSE)
    }

    /// Notes that a product found no room for cuBLAS's scratch memory. The next one tries again.
    pub(crate) fn note_no_room(&self) {
        self.lacked_room.store(true, Relaxed);
    }

    fn note_no_start(&self, status: i32) {
        let what = format!(
            "cuBLAS did not start (status {status}), so matmul is slower; the GPU may be short of \
             memory"
        );
        if lock(&self.failed_start).replace((Instant::now(), what.clone())).is_none() {
            tracing::warn!("{what}");
        }
    }

    /// A new handle, unless there is no cuBLAS or it does not start even with the pool empty.
    pub(crate) fn start(&self, context: &Arc<Context>, pool: &Pool) -> Result<Option<Handle>> {
        let Some(library) = self.library() else { return Ok(None) };
        let mut started = library.start(context)?;
        if started.is_err() {
            pool.release_spares();
            started = library.start(context)?;
        }
        match &started {
            Ok(_) => *lock(&self.failed_start) = None,
            Err(status) => self.note_no_start(*status),
        }
        Ok(started.ok())
    }
}
