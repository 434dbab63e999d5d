//! A plugin's code in the process: mapping it, and unmapping it when that is safe.

#[cfg_attr(unix, path = "image/unix.rs")]
#[cfg_attr(windows, path = "image/windows.rs")]
mod system;

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hotbay_plugin_api::abi;
use libloading::Library;

use super::libraries;
use super::services::Services;
use super::sinks::call_waiting;
use super::staging::Staged;
use super::tables::Tables;
use crate::catalog::{Sibling, library_defect};
use crate::error::{Code, Error, Result};
use crate::modules::loaded_modules;
use crate::time_limit::TimeLimit;

/// How long a plugin's threads get to end by themselves.
const THREADS_GRACE: Duration = Duration::from_millis(200);

/// Dropping it without [`close`](Self::close) leaves the code mapped, which is always safe.
pub(crate) struct Image {
    pub(super) tables: Tables,
    pub(super) services: ManuallyDrop<Arc<Services>>,
    file: Option<(ManuallyDrop<Library>, PathBuf)>,
    /// Kept on disk while it is loaded, for debuggers and profilers.
    _staged: Option<Arc<Staged>>,
}

impl Image {
    pub(crate) fn built_in(id: &str, query: abi::Query) -> Result<Self> {
        // SAFETY: the SDK made this entry point, and it is part of the program.
        let tables = unsafe { Tables::read(query, false) }?;
        Ok(Self {
            tables,
            services: ManuallyDrop::new(Services::new(id)),
            file: None,
            _staged: None,
        })
    }

    pub(crate) fn staged(id: &str, staged: Arc<Staged>) -> Result<Self> {
        let image = Self::open(id, staged.path(), staged.siblings())?;
        Ok(Self { _staged: Some(staged), ..image })
    }

    /// `path` must be a private copy that was admitted: opening it runs its code.
    pub(crate) fn open(id: &str, path: &Path, siblings: &[Sibling]) -> Result<Self> {
        // Mapping a library that is cut off would end the process.
        if let Some(error) = defect_among(siblings, &Code::TRUNCATED) {
            return Err(error);
        }
        let before = loaded_modules();
        // SAFETY: the operator trusts the files in the plugin directories, and these are whole.
        let library = unsafe { system::open(path, &libraries::note(id, siblings)) };
        // The loader passes over a library for another processor, and calls it missing.
        let foreign = || defect_among(siblings, &Code::WRONG_ARCHITECTURE);
        let library = ManuallyDrop::new(library.map_err(|error| foreign().unwrap_or(error))?);
        libraries::note_the_systems(id, path, siblings, &before);
        // SAFETY: a plugin's entry point has this signature and keeps the ABI's contract. The
        // library is closed only by `close`, which takes the tables with it.
        let tables = unsafe {
            let query = library.get::<abi::Query>(abi::ENTRY_POINT.as_bytes()).map_err(|_| {
                let message = format!("it has a manifest but does not export {}", abi::ENTRY_POINT);
                Error::new(Code::NOT_A_PLUGIN, message, "rebuild it with that function public")
            })?;
            Tables::read(*query, true)?
        };
        let services = ManuallyDrop::new(Services::new(id));
        Ok(Self { tables, services, file: Some((library, path.to_owned())), _staged: None })
    }

    /// Unmaps the code, or says why it stays. No instance of it may be left.
    pub(super) fn close(&mut self) -> Result<(), String> {
        if let Some((library, path)) = self.file.take() {
            if let Some(reason) = system::ALWAYS_RETAINED {
                return Err(reason.to_owned());
            }
            let mut answer = Ok(false);
            let _ = TimeLimit::new(THREADS_GRACE).poll("", || {
                // SAFETY: the code is mapped, and its instances are destroyed.
                answer = call_waiting(|error| unsafe { (self.tables.lifecycle.can_unload)(error) });
                answer != Ok(false)
            });
            if let Some(holder) = system::pointer_into(&path).filter(|_| answer.is_ok()) {
                return Err(format!("{holder} still points into it"));
            }
            match answer {
                Ok(true) if self.services.forget_threads() => {
                    drop(ManuallyDrop::into_inner(library))
                }
                Ok(true) => {
                    return Err("one of its thread-local destructors is still running".to_owned());
                }
                Ok(false) => return Err("a thread that it started is still alive".to_owned()),
                Err(error) => return Err(error.message().to_owned()),
            }
            if system::is_loaded(&path) {
                return Err(
                    "the system's loader keeps it, as for `-z nodelete` or C++ unique symbols"
                        .to_owned(),
                );
            }
        }
        // SAFETY: the code that could use the context is gone, and an image is closed once.
        unsafe { ManuallyDrop::drop(&mut self.services) };
        Ok(())
    }
}

/// The error for a library whose defect has this `code`, unless a sound one of its name is linked.
fn defect_among(siblings: &[Sibling], code: &Code) -> Option<Error> {
    siblings.iter().filter(|it| it.is_needed()).find_map(|sibling| {
        let defect = library_defect(&sibling.bytes).filter(|defect| defect.code() == code)?;
        let is_spare = |it: &Sibling| it.is_linked && it.name == sibling.name && it != sibling;
        if *code != Code::TRUNCATED && siblings.iter().any(is_spare) {
            return None;
        }
        let message = format!("it needs {}, and {defect}", sibling.path.display());
        Some(Error::new(Code::MISSING_DEPENDENCY, message, defect.help()))
    })
}
