//! A limiter's background work: ending a hot key's waits at their deadlines, returning leases,
//! sending corrections again, restoring spent keys, and finishing at shutdown.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::lane::{HOT, Lane, State};
use super::shards::Shards;
use super::{Shared, pending};
use crate::backend::table::Table;
use crate::clock::micros;
use crate::record::Op;
use crate::{Cause, StoreError};

/// How often a correction that could not be sent is tried again, in microseconds.
const RETRY: u64 = 250_000;
/// How much longer than one deadline a shutdown waits for Redis.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);
/// Spent keys are restored this many at a time, a millisecond apart, to leave room for requests.
const RESTORE_STEP: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    /// No more leases are taken.
    ShutDown,
    /// The last handle is gone, so nothing is tried twice.
    Dropped,
}

impl Shared {
    pub(super) fn give_up(&self, why: impl Display) {
        self.lost.fetch_add(1, Ordering::Relaxed);
        if self.warnings.is_due() {
            tracing::warn!(
                limiter = &*self.name,
                "a refund, a settlement or the return of a lease may be lost: {why}"
            );
        }
    }
}

fn has_chores(state: &State) -> bool {
    state.leases.as_ref().is_some_and(|leases| !leases.is_empty())
        || (!state.submitted && !state.queue.is_empty())
}

/// The task that does a lane's chores, if there is one. It also ends with its runtime, which a
/// limiter can outlive, as it does from one of a user's tests to the next.
#[derive(Default)]
pub(super) struct Tender(Option<AbortHandle>);

impl Tender {
    #[inline]
    pub(super) fn is_at_work(&self) -> bool {
        self.0.as_ref().is_some_and(|task| !task.is_finished())
    }
}

/// Gives a lane a task for as long as it is hot, or has leases or corrections that could not be sent.
pub(super) fn tend(lane: &Arc<Lane>, state: &mut State) {
    if !state.tender.is_at_work()
        && (has_chores(state) || state.queue.len() >= HOT)
        && let Some(runtime) = lane.shared.store.runtime()
    {
        state.tender.0 = Some(runtime.spawn(do_chores(Arc::clone(lane))).abort_handle());
    }
}

async fn do_chores(lane: Arc<Lane>) {
    let shared = &*lane.shared;
    let limit = micros(shared.store.options().timeout);
    let mut phase = shared.phase.subscribe();
    // What has only just failed waits its time, unless this is its last chance.
    let dropped = *phase.borrow() == Phase::Dropped;
    let mut retry_at = if dropped { 0 } else { shared.clock.now() + RETRY };
    let mut grace_ended = 0;
    loop {
        let (due, missed) = {
            let state = &mut *lane.state.lock();
            let (now, waiting) = (shared.clock.now(), state.queue.len());
            if let Some(leases) = &mut state.leases {
                leases.release_unusable(shared, state.known.as_ref(), &mut state.queue, now);
            }
            if now >= retry_at || state.queue.len() > waiting {
                retry_at = now + RETRY;
                if !state.queue.is_empty() {
                    lane.submit(state);
                }
            }
            let deadline = state.queue.oldest_request().map(|queued_at| queued_at + limit);
            if deadline.is_none() && !has_chores(state) {
                // Under this lock, or a request could count on a task that is ending.
                state.tender = Tender::default();
                return;
            }
            let expiry = state.leases.as_ref().and_then(|leases| leases.next_expiry(now));
            // No request that comes later has an earlier deadline than these.
            let due = deadline.unwrap_or(now + limit).min(retry_at).min(expiry.unwrap_or(u64::MAX));
            (due, deadline.filter(|deadline| *deadline <= now))
        };
        if let Some(deadline) = missed {
            let overdue = shared.clock.now() - limit;
            // Time spent in the last grace is no sign of a stall, and must not lengthen the next.
            sleep(pending::grace(shared.clock.instant(deadline.max(grace_ended)))).await;
            lane.state.lock().queue.expire(overdue);
            grace_ended = shared.clock.now();
            continue;
        }
        tokio::select! {
            () = sleep_until(shared.clock.instant(due)) => {}
            _ = phase.changed() => retry_at = 0,
        }
    }
}

/// Clears a limiter's note that it watches reconnections, when that task ends with its runtime.
struct Watching(Arc<AtomicBool>);

impl Drop for Watching {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

/// After each reconnection, has Redis check the spent keys, so that they stay spent even on the
/// instances that never saw them.
pub(super) fn restore_spent_keys(
    shared: &Shared,
    table: Weak<Table<Shards>>,
    watching: Arc<AtomicBool>,
) -> impl Future<Output = ()> + use<> {
    let (mut reconnections, mut phase) = (shared.store.reconnections(), shared.phase.subscribe());
    let (clock, watching) = (shared.clock, Watching(watching));
    reconnections.mark_unchanged();
    let restore = async move {
        while reconnections.changed().await.is_ok() {
            let (mut lanes, now) = (Vec::new(), clock.now());
            let Some(table) = table.upgrade() else { return };
            table.each(|_, entry| {
                let own = entry.value.lanes();
                if entry.matters(now) || own.iter().any(|lane| lane.is_spent(now)) {
                    lanes.extend_from_slice(own);
                }
            });
            drop(table);
            for step in lanes.chunks(RESTORE_STEP) {
                for lane in step {
                    let quotas = lane.state.lock().known.as_ref().map(|known| known.quotas.clone());
                    quotas.inspect(|quotas| lane.correct(quotas.as_slice(), Op::Peek, clock.now()));
                }
                sleep(Duration::from_millis(1)).await;
            }
        }
    };
    async move {
        let _watching = watching;
        tokio::select! {
            () = restore => {}
            _ = phase.wait_for(|phase| *phase == Phase::Dropped) => {}
        }
    }
}

pub(super) async fn shutdown(shared: &Shared) -> Result<(), StoreError> {
    let lost_before = shared.lost.load(Ordering::Relaxed);
    let deadline = Instant::now() + shared.store.options().timeout + SHUTDOWN_WAIT;
    shared.phase.send_replace(Phase::ShutDown);
    let mut count = shared.unsettled.subscribe();
    let _ = timeout_at(deadline, count.wait_for(|count| *count == 0)).await;
    let unsettled = *shared.unsettled.borrow();
    match unsettled + shared.lost.load(Ordering::Relaxed) - lost_before {
        0 => Ok(()),
        count => Err(StoreError::unknown(
            Cause::Unavailable,
            format!("Redis did not confirm {count} refunds, settlements or returns of leases"),
        )),
    }
}
