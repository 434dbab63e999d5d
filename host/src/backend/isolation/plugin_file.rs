//! The private copy that a generation's workers load.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crate::backend::staging::Staged;
use crate::error::{Error, Result};

pub(super) struct PluginFile {
    pub(super) staged: Arc<Staged>,
    open: File,
}

impl PluginFile {
    pub(super) fn new(staged: Arc<Staged>) -> Result<Self> {
        let open = File::open(staged.path()).map_err(|it| Error::unreadable(staged.path(), &it))?;
        Ok(Self { staged, open })
    }

    /// A cleaner of temporary files may have removed the copy while an earlier worker served.
    pub(super) fn path(&self) -> OsString {
        if self.staged.path().exists() {
            return self.staged.path().into();
        }
        format!("/proc/{}/fd/{}", std::process::id(), self.open.as_raw_fd()).into()
    }
}
