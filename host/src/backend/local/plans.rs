//! A [`Local`]'s calls on named ops.

use hotbay_cpu_backend::SpareThreads;
use hotbay_plugin_api::abi;
use serde_json::{Map, Value};

use super::{Local, fetch, invoke, non_zero, offered};
use crate::backend::frame::{Frame, PlanTerms, Threads};
use crate::backend::handles::PlanHandle;
use crate::backend::sinks::call;
use crate::error::Result;
use crate::float_mode::DefaultMode;

impl Local {
    #[inline(always)]
    pub(super) fn named_ops(&self) -> Result<&abi::CallTable> {
        offered(&self.tables.call, "named ops")
    }

    pub(crate) fn has_named_ops(&self) -> bool {
        self.tables.call.is_some()
    }

    pub(crate) fn prepare(&self, terms: &PlanTerms) -> Result<PlanHandle> {
        let _mode = DefaultMode::enter();
        let members: Map<String, Value> =
            serde_json::from_str(&terms.attributes).unwrap_or_default();
        let numbers = members.iter().filter_map(|(name, value)| {
            let value = value.as_f64().or(value.as_bool().map(f64::from))?;
            Some(abi::NumericAttribute { name: abi::Bytes::new(name.as_bytes()), value })
        });
        let numbers: Vec<_> = numbers.collect();
        let request = abi::PlanRequest {
            name: abi::Bytes::new(terms.op.as_bytes()),
            attributes: abi::Bytes::new(terms.attributes.as_bytes()),
            numbers: numbers.as_ptr(),
            number_count: numbers.len() as u64,
            device: terms.space.device(),
        };
        non_zero(fetch!(self, self.named_ops()?.prepare, &request)).map(PlanHandle)
    }

    #[inline(always)]
    pub(crate) fn workspace<B: Copy>(&self, plan: PlanHandle, frame: &Frame<B>) -> Result<usize> {
        let size: u64 = fetch!(self, self.named_ops()?.workspace, plan.0, &frame.call(None))?;
        Ok(size as usize)
    }

    /// The threads that this backend lends to an op.
    #[inline(always)]
    pub(in crate::backend) fn threads<'a>(&self, spares: &'a SpareThreads) -> Threads<'a> {
        Threads { backend: self.tables.threads.map(|table| (table, self.raw)), spares }
    }

    /// The frame must have been located, and `threads` must be of a backend that is running.
    #[inline(always)]
    pub(in crate::backend) fn run_plan<B: Copy>(
        &self,
        plan: PlanHandle,
        frame: &Frame<B>,
        threads: &Threads,
    ) -> Result<()> {
        let _mode = DefaultMode::enter();
        invoke!(call, self, self.named_ops()?.run, plan.0, &frame.call(Some(threads)))
    }
}
