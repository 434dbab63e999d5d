//! What the backend holds on a device that is in use.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hotbay_plugin_api::driver::{Recent, lock};
use hotbay_plugin_api::{DataType, Result};

use crate::blas::Blas;
use crate::built_in::{BuiltIns, Functions};
use crate::discovery::{self, DeviceInfo};
use crate::driver::{Block, Context, Fences, Function, Queue};
use crate::pool::Pool;
use crate::shared::Shared;
use crate::toolkit::cublas::Handle;

/// What one stream's work needs for itself. Each part is made when it is first needed.
#[derive(Default)]
pub(crate) struct Workspace {
    /// For the partial results of a reduction.
    pub(crate) partials: Option<Block>,
    pub(crate) blas: Option<Handle>,
}

pub(crate) struct Gpu {
    pub(crate) info: DeviceInfo,
    pub(crate) context: Arc<Context>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) pool: Pool,
    pub(crate) fences: Arc<Fences>,
    pub(crate) blas: Arc<Blas>,
    built_ins: BuiltIns,
    pub(crate) recent: Recent<Function>,
    /// For work that belongs to no stream.
    pub(crate) queue: Queue,
    /// Left by streams that have ended. Releasing one would wait for all of the device's work.
    pub(crate) workspaces: Mutex<Vec<Workspace>>,
}

impl Gpu {
    pub(crate) fn open(
        info: &DeviceInfo,
        shared: &Arc<Shared>,
        blas: &Arc<Blas>,
        all_unified: bool,
    ) -> Result<Self> {
        let context = Arc::new(Context::kept(discovery::find(info.ordinal)?)?);
        Ok(Self {
            info: info.clone(),
            pool: Pool::new(&context, shared, all_unified, info.integrated),
            fences: Arc::default(),
            blas: Arc::clone(blas),
            built_ins: BuiltIns::default(),
            recent: Recent::default(),
            queue: Queue::new(&context, 0)?,
            workspaces: Mutex::default(),
            shared: Arc::clone(shared),
            context,
        })
    }

    /// Fails if the context has, even by another library's work.
    pub(crate) fn check(&self) -> Result<()> {
        self.queue.wait(Duration::ZERO).map(drop)
    }

    #[inline]
    pub(crate) fn built_ins(&self, data_type: DataType) -> Result<&Functions> {
        let hardware = self.info.compute_capability;
        self.pool.with_room(|| self.built_ins.get(&self.context, hardware, data_type))
    }

    /// Why cuBLAS is not serving, if it is not. If it failed to start, it gets another try.
    pub(crate) fn blas_trouble(&self) -> Result<Option<String>> {
        if self.blas.has_failed_to_start()
            && let Some(handle) = self.blas.start(&self.context, &self.pool)?
        {
            lock(&self.workspaces).push(Workspace { partials: None, blas: Some(handle) });
        }
        Ok(self.blas.take_trouble())
    }

    /// A handle that no stream has, or a new one. It is `None` if cuBLAS cannot serve now.
    pub(crate) fn take_blas_handle(&self) -> Result<Option<Handle>> {
        let spare = lock(&self.workspaces).iter_mut().find_map(|it| it.blas.take());
        if spare.is_some() || self.blas.is_pausing() {
            return Ok(spare);
        }
        self.blas.start(&self.context, &self.pool)
    }
}
