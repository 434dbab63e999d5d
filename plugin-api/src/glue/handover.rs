//! `hotbay.handover/1`, from [`Handover`].

use super::boundary::{
    Boxed, backend, exclusive_box, null, ordinal, shared, slice, store, unknown, with_backend,
};
use super::device::entries;
use crate::abi::{self, ErrorSink, Instance, Status};
use crate::loan::LoanGuard;
use crate::{Handover, MemoryKind, Offer, Ownership, catch_panic};

pub(super) const fn table<B: Handover>() -> abi::HandoverTable {
    abi::HandoverTable { describe: describe::<B>, adopt: adopt::<B>, commit: commit::<B> }
}

entries! {
    Handover;

    fn describe(backend, buffer: abi::Buffer, out: *mut abi::Allocation) {
        store(out, || Ok(backend.describe(shared(buffer)?)?.0))
    }

    fn adopt(backend, device: abi::Device, from: *const abi::Allocation, out: *mut abi::Buffer) {
        let raw = from.as_ref().filter(|_| !out.is_null()).ok_or_else(null)?;
        let mut guard = LoanGuard::untracked();
        if B::TRACKS_LOANS {
            guard.track();
        }
        let offer = Offer {
            deallocator: std::str::from_utf8(raw.deallocator.as_slice())
                .map_err(|_| unknown("deallocator"))?,
            kind: MemoryKind::from_code(raw.kind).ok_or_else(|| unknown("memory kind"))?,
            raw,
            loan: guard.loan(),
        };
        let value = backend.adopt(ordinal(device)?, offer)?;
        store(out, || Ok(Boxed { value, guard }.into_handle()))
    }
}

unsafe extern "C" fn commit<B: Handover>(
    instance: Instance,
    buffers: *const abi::Buffer,
    count: u64,
    owned: u32,
) {
    // SAFETY: by the ABI's contract there are `count` handles.
    for &buffer in unsafe { slice(buffers, count) } {
        let committed = catch_panic(|| {
            // SAFETY: by the ABI's contract both are live, and no other call uses the buffer.
            let (backend, buffer) = unsafe { (backend::<B>(instance)?, exclusive_box(buffer)?) };
            if B::TRACKS_LOANS {
                buffer.guard.track();
            }
            let loan = buffer.guard.loan().clone();
            backend.commit(&mut buffer.value, Ownership { is_ours: owned != 0, loan });
            Ok(())
        });
        if let Err(error) = committed {
            tracing::error!("a buffer's ownership was not recorded: {error}");
        }
    }
}
