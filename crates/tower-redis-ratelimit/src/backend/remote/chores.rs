//! A limiter's background work: ending a hot key's waits at their deadlines, returning leases,
//! sending corrections again, restoring spent keys, and finishing at shutdown.

use std::fmt::Display;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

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

/// Gives a lane a task for as long as it is hot, or has leases or corrections that could not be sent.
pub(super) fn tend(lane: &Arc<Lane>, state: &mut State) {
    if !state.tended
        && (has_chores(state) || state.queue.len() >= HOT)
        && let Some(runtime) = lane.shared.store.runtime()
    {
        state.tended = true;
        runtime.spawn(do_chores(Arc::clone(lane)));
    }
}

async fn do_chores(lane: Arc<Lane>) {
    let shared = &*lane.shared;
    let limit = micros(shared.store.options().timeout);
    let mut phase = shared.phase.subscribe();
    let mut first = true;
    loop {
        let (due, missed) = {
            let state = &mut *lane.state.lock();
            let now = shared.clock.now();
            // What has only just failed waits for the next round.
            let resend = !first || state.queue.is_empty() || *phase.borrow() == Phase::Dropped;
            if let Some(leases) = &mut state.leases {
                leases.release_unusable(shared, state.known.as_ref(), &mut state.queue, now);
            }
            if resend && !state.queue.is_empty() {
                lane.submit(state);
            }
            let deadline = state.queue.oldest_request().map(|queued_at| queued_at + limit);
            if deadline.is_none() && !has_chores(state) {
                state.tended = false;
                return;
            }
            let expiry = state.leases.as_ref().and_then(|leases| leases.next_expiry(now));
            // No request that comes later has an earlier deadline than these.
            let due =
                deadline.unwrap_or(now + limit).min(now + RETRY).min(expiry.unwrap_or(u64::MAX));
            (due, deadline.filter(|deadline| *deadline <= now))
        };
        first = false;
        if let Some(deadline) = missed {
            let overdue = shared.clock.now() - limit;
            sleep(pending::grace(shared.clock.instant(deadline))).await;
            lane.state.lock().queue.expire(overdue);
            continue;
        }
        tokio::select! {
            () = sleep_until(shared.clock.instant(due)) => {}
            _ = phase.changed() => {}
        }
    }
}

/// After each reconnection, has Redis check the spent keys, so that they stay spent even on the
/// instances that never saw them.
pub(super) fn restore_spent_keys(
    shared: &Shared,
    table: Weak<Table<Shards>>,
) -> impl Future<Output = ()> + use<> {
    let (mut reconnections, mut phase) = (shared.store.reconnections(), shared.phase.subscribe());
    let clock = shared.clock;
    reconnections.mark_unchanged();
    let restore = async move {
        while reconnections.changed().await.is_ok() {
            let (mut lanes, now) = (Vec::new(), clock.now());
            let Some(table) = table.upgrade() else { return };
            table.each(|_, entry| {
                if entry.matters(now) {
                    lanes.extend_from_slice(entry.value.lanes());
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
