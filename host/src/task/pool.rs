//! A bounded set of threads for tasks whose work blocks.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Task;
use crate::error::Result;
use crate::process::Process;
use crate::sync;
use crate::time_limit::Cancel;

/// Runs tasks in turn on up to a fixed number of threads, which end when no task is left.
pub(crate) struct Pool {
    process: Process,
    most_threads: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

impl Pool {
    pub(crate) fn new(most_threads: usize) -> Self {
        Self { process: Process::current(), most_threads, state: Arc::default() }
    }

    /// Queues `work`. If the task is cancelled before its turn, `work` never runs.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cancel) -> Result<T> + Send + 'static,
    ) -> Task<T> {
        if let Err(error) = self.process.check() {
            return Task::ready(Err(error));
        }
        let mut state = self.state.lock();
        if state.threads < self.most_threads {
            let shared = self.state.clone();
            match sync::spawn("hotbay-task", move || serve(&shared)) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Task::ready(Err(error)),
                Err(_) => {}
            }
        }
        let (task, reply) = Task::pair();
        state.jobs.push_back(Box::new(move || {
            if reply.begin() {
                reply.send(work(reply.cancel()));
            }
        }));
        task
    }
}

fn serve(shared: &Mutex<State>) {
    loop {
        let mut state = shared.lock();
        let Some(job) = state.jobs.pop_front() else {
            state.threads -= 1;
            return;
        };
        drop(state);
        // A job may run the program's own scorer. A panic there fails that task and no other.
        let _ = catch_unwind(AssertUnwindSafe(job));
    }
}
