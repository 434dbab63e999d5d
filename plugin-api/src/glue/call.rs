//! `hotbay.call/1` from [`NamedOps`], and `hotbay.threads/1` from [`Threads`].

use super::boundary::{backend, destroy, into_handle, null, shared, store, with_backend};
use super::device::entries;
use crate::abi::{self, ErrorSink, Instance, Status};
use crate::{Call, NamedOps, PlanRequest, Threads, catch_panic};

pub(super) const fn table<B: NamedOps>() -> abi::CallTable {
    abi::CallTable {
        prepare: prepare::<B>,
        workspace: workspace::<B>,
        run: run::<B>,
        release: destroy::<B::Plan>,
    }
}

entries! {
    NamedOps;

    fn prepare(provider, request: *const abi::PlanRequest, out: *mut abi::Plan) {
        let &abi::PlanRequest { name, attributes, device, .. } = request.as_ref().ok_or_else(null)?;
        let name = &String::from_utf8_lossy(name.as_slice());
        let request = PlanRequest { name, attributes: attributes.as_slice(), device };
        store(out, || provider.prepare(&request).map(into_handle))
    }

    fn workspace(provider, plan: abi::Plan, call: *const abi::Call, out: *mut u64) {
        let call = Call::new(call.as_ref().ok_or_else(null)?);
        store(out, || Ok(provider.workspace(shared(plan)?, &call)? as u64))
    }

    fn run(provider, plan: abi::Plan, call: *const abi::Call) {
        provider.call(shared(plan)?, &Call::new(call.as_ref().ok_or_else(null)?))
    }
}

pub(super) const fn threads_table<B: Threads>() -> abi::ThreadsTable {
    abi::ThreadsTable { share: share::<B> }
}

struct AnyThread(abi::Pieces);

// SAFETY: the ABI lets any thread run a piece.
unsafe impl Sync for AnyThread {}

impl AnyThread {
    fn run(&self, index: usize) {
        // SAFETY: `Threads` promises to give each index once, and the borrow ends with `share`.
        unsafe { (self.0.run)(self.0.context, index as u64) };
    }
}

unsafe extern "C" fn share<B: Threads>(instance: Instance, pieces: abi::Pieces) {
    let (count, pieces) = (pieces.count as usize, AnyThread(pieces));
    let shared = catch_panic(|| {
        // SAFETY: by the ABI's contract the instance is live.
        unsafe { backend::<B>(instance) }?.share(count, &|index| pieces.run(index));
        Ok(())
    });
    if let Err(error) = shared {
        tracing::error!("threads could not be lent: {error}");
    }
}
