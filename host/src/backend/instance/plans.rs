//! An [`Instance`]'s calls on named ops.

use hotbay_cpu_backend::SpareThreads;

#[cfg(unix)]
use super::if_isolated;
use super::{Home, Instance, forward};
#[cfg(unix)]
use crate::backend::frame::Threads;
use crate::backend::frame::{Frame, PlanTerms};
use crate::backend::handles::{Place, PlanHandle};
use crate::error::Result;

impl Instance {
    pub(crate) fn has_named_ops(&self) -> bool {
        forward!(self.has_named_ops())
    }

    pub(crate) fn prepare(&self, terms: &PlanTerms) -> Result<PlanHandle> {
        forward!(self.prepare(terms))
    }

    /// How many bytes of workspace a call needs. A worker makes its own.
    #[inline(always)]
    pub(crate) fn workspace<B: Copy>(&self, plan: PlanHandle, frame: &Frame<B>) -> Result<usize> {
        match &self.home {
            Home::Here(local) => local.workspace(plan, frame),
            #[cfg(unix)]
            Home::Worker(_) => Ok(0),
        }
    }

    /// Runs a call that has been located on `owner`, the backend whose buffers and stream it uses. The
    /// caller is inside that stream's gate.
    #[inline(always)]
    pub(crate) fn run_plan<B: Copy + Into<Option<Place>>>(
        &self,
        plan: PlanHandle,
        frame: &Frame<B>,
        owner: &Self,
        spares: &SpareThreads,
    ) -> Result<()> {
        match &self.home {
            Home::Here(local) => {
                let threads = match &owner.home {
                    Home::Here(owner) => owner.threads(spares),
                    #[cfg(unix)]
                    Home::Worker(_) => Threads { backend: None, spares },
                };
                local.run_plan(plan, frame, &threads)
            }
            #[cfg(unix)]
            Home::Worker(proxy) => {
                proxy.run_plan(plan, frame, if_isolated!(owner, owner => Some(&**owner), else None))
            }
        }
    }
}
