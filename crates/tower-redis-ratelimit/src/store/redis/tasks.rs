//! Starts the background tasks, and cleans up after them however they end.
//!
//! One task follows the topology and stands for all: when it ends, every node is retired, which ends
//! that node's driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::shared::Shared;
use super::topology;
use crate::store::{Cause, StoreError};

const STOPPED: u8 = 0;
const STARTING: u8 = 1;
const RUNNING: u8 = 2;

#[derive(Default)]
pub(super) struct Tasks {
    state: AtomicU8,
    runtime: Mutex<Option<Handle>>,
    task: Mutex<Option<AbortHandle>>,
}

impl Tasks {
    pub(super) fn runtime(&self) -> Option<Handle> {
        self.runtime.lock().clone()
    }

    /// Ends the tasks. The next use starts them again.
    pub(super) fn stop(&self) {
        let task = self.task.lock().take();
        if let Some(task) = task {
            task.abort();
        }
    }

    fn advance(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

/// Starts the tasks on this thread's runtime, unless they are running or it has none.
#[inline]
pub(super) fn start(shared: &Arc<Shared>) {
    if shared.tasks.state.load(Ordering::Acquire) == STOPPED {
        spawn(shared);
    }
}

#[cold]
fn spawn(shared: &Arc<Shared>) {
    let Ok(runtime) = Handle::try_current() else { return };
    let tasks = &shared.tasks;
    if !tasks.advance(STOPPED, STARTING) {
        return;
    }
    *tasks.runtime.lock() = Some(runtime.clone());
    let task = runtime.spawn(Run { shared: Arc::clone(shared), polled: false }.follow_topology());
    let mut current = tasks.task.lock();
    if tasks.advance(STARTING, RUNNING) {
        *current = Some(task.abort_handle());
    }
}

/// Dropped when the task ends: aborted, or with its runtime.
struct Run {
    shared: Arc<Shared>,
    polled: bool,
}

impl Run {
    async fn follow_topology(mut self) {
        self.polled = true;
        topology::follow(&self.shared).await;
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let tasks = &self.shared.tasks;
        *tasks.runtime.lock() = None;
        // A runtime that is shutting down drops a task inside `spawn`, and so perhaps inside
        // `submit`, where no call may be failed.
        if !self.polled && tasks.advance(STARTING, STOPPED) {
            return;
        }
        let routes = self.shared.forget_routes();
        // Before anyone hears of it, so that whoever tries again starts the tasks anew.
        tasks.state.store(STOPPED, Ordering::Release);
        let error = StoreError::not_run(Cause::Unavailable, "the store's tasks were stopped");
        routes.retire().into_iter().for_each(|parcel| parcel.fail(&self.shared, &error));
    }
}
