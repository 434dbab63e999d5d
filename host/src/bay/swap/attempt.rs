//! What the thread that moves the residents shares with the thread that watches it.
//!
//! If a plugin's call hangs, the watching thread abandons the mover and puts things right from
//! here. The mover may wake at any later time, so everything that it does next is checked here too.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::time::Duration;

use crate::backend::{BufferHandle, Instance};
use crate::bay::Bay;
use crate::bay::closing::Closing;
use crate::bay::serving::{Serving, ServingGuard};
use crate::error::Result;
use crate::sync::{AtomicU64, Mutex};
use crate::time_limit::{TimeLimit, Watch, cancelled};

/// Stands for the handle of a call that uses none of the program's.
pub(super) const NO_HANDLE: u64 = u64::MAX;

pub(super) struct Attempt {
    pub(super) closing: Arc<Closing>,
    pub(super) old: Arc<Serving>,
    /// The number of the handle that the mover's call into the old generation is using, or 0
    /// between such calls.
    in_old_call: Arc<AtomicU64>,
    state: Mutex<State>,
}

struct State {
    /// Held for as long as the mover may call the old generation.
    guard: Option<ServingGuard>,
    ownership: Ownership,
}

/// Who owns the memory of the buffers that were lent.
enum Ownership {
    /// The old generation does, or the attempt is over.
    Settled,
    /// The old generation is being told to give it up.
    Releasing,
    /// The old generation has given these buffers up, and the next is being told to take them.
    Claiming(Arc<Vec<BufferHandle>>),
}

impl Attempt {
    pub(super) fn new(old: ServingGuard, closing: Arc<Closing>) -> Arc<Self> {
        Arc::new(Self {
            closing,
            old: old.serving.clone(),
            in_old_call: Arc::new(AtomicU64::new(0)),
            state: Mutex::new(State { guard: Some(old), ownership: Ownership::Settled }),
        })
    }

    /// Calls the old generation about the handle with this number, unless the swap has been given
    /// up.
    ///
    /// The mover notes the handle and then looks at the watch, and the watching thread gives up and
    /// then looks at the note. So either the call is not made, or the handle is known to be in use.
    #[inline]
    pub(super) fn call_old<T>(
        &self,
        handle: u64,
        watch: &Watch,
        call: impl FnOnce(&Instance) -> Result<T>,
    ) -> Result<T> {
        self.in_old_call.store(handle, SeqCst);
        let result = watch.proceed().and_then(|()| call(&self.old.instance));
        self.in_old_call.store(0, Release);
        result
    }

    /// Passes the memory of the `lent` buffers to `next`, whose handles are `adopted`. On success
    /// the attempt can no longer be abandoned. On failure the old generation owns the memory, or
    /// will once [`recover`](Self::recover) has run.
    pub(super) fn commit(
        &self,
        bay: &Bay,
        lent: Arc<Vec<BufferHandle>>,
        (next, adopted): (&Instance, &[BufferHandle]),
        watch: &Watch,
    ) -> Result<()> {
        let mut state = self.state.lock();
        watch.proceed()?;
        state.ownership = Ownership::Releasing;
        drop(state);

        // While the old generation is half way, neither generation can serve. So if it hangs here,
        // the gates stay closed until it returns, and this thread then takes the change back.
        let stall = bay.stalls.watch(Duration::ZERO);
        self.old.instance.commit(&lent, false);
        let mut state = self.state.lock();
        if watch.is_abandoned() {
            drop(state);
            self.old.instance.commit(&lent, true);
            self.state.lock().ownership = Ownership::Settled;
            return Err(cancelled("the swap"));
        }
        state.ownership = Ownership::Claiming(lent);
        drop((state, stall));

        // If the next generation hangs here, the watching thread gives the memory back.
        watch.restart_clock();
        next.commit(adopted, true);
        watch.finish().inspect_err(|_| next.commit(adopted, false))?;
        self.state.lock().ownership = Ownership::Settled;
        Ok(())
    }

    /// The mover will call the old generation no more. It reopens the gates, unless the watching
    /// thread has yet to give the memory back.
    pub(super) fn end(&self) {
        let mut state = self.state.lock();
        if matches!(state.ownership, Ownership::Settled) {
            let guard = state.guard.take();
            drop(state);
            self.closing.reopen();
            drop(guard);
        }
    }

    /// For the watching thread, once the mover has returned or has been abandoned: gets the old
    /// generation serving again if the swap did not happen. Returns the pause.
    pub(super) fn recover(self: &Arc<Self>, bay: &Arc<Bay>, limit: Duration) -> Duration {
        let mut state = self.state.lock();
        match &state.ownership {
            Ownership::Settled if self.in_old_call.load(SeqCst) == 0 => state.guard = None,
            Ownership::Settled => {
                bay.register.bypass().abandoned_calls.push(self.in_old_call.clone())
            }
            Ownership::Releasing => return self.closing.pause(),
            Ownership::Claiming(lent) => {
                let (lent, bay, own) = (lent.clone(), bay.clone(), self.clone());
                drop(state);
                // This thread reopens the gates whenever its call returns, even after the limit.
                let _ = TimeLimit::new(limit).run("taking the buffers back", move |_| {
                    let _stall = bay.stalls.watch(Duration::ZERO);
                    own.old.instance.commit(&lent, true);
                    own.state.lock().ownership = Ownership::Settled;
                    own.end();
                    Ok(())
                });
                return self.closing.pause();
            }
        }
        drop(state);
        self.closing.reopen();
        self.closing.pause()
    }
}
