//! Slots in Redis.
//!
//! Each key has at most one call out, a [`report`]: what this instance holds, and how many more it
//! wants. Requests and releases that come meanwhile leave together in the next one. [`renewal`]
//! repeats the report of every key, which keeps its slots alive and restores those that were lost.

mod renewal;
mod report;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tower_request_key::Key;

use self::report::Report;
#[cfg(fuzzing)]
pub(crate) use self::report::granted;
use super::acquire::{Answer, Step};
use super::permit::{Release, Slot};
use crate::backend::await_answer;
use crate::monitor::Throttle;
use crate::record::name::Names;
use crate::{Cause, RedisStore, StoreError};

/// Is told of its slot, or that there is none.
type Waiter = oneshot::Sender<Result<Option<Slot>, StoreError>>;

pub(super) struct RedisSlots {
    name: Arc<str>,
    store: RedisStore,
    names: Names,
    /// Tells this instance's line in a record from the others'.
    instance: u64,
    expiry: Duration,
    warnings: Throttle,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Only the keys that are not idle.
    lanes: HashMap<Key, Lane>,
    /// Of the last report that left, for any key.
    sequence: u64,
    /// The limit in force at the latest request.
    limit: usize,
    renewer: Option<JoinHandle<()>>,
}

/// This instance's dealings with one key.
#[derive(Default)]
struct Lane {
    held: usize,
    /// The most slots that Redis may have under this instance's name, and when they expire there.
    booked: usize,
    booked_until: Option<Instant>,
    /// Requests that leave with the next report.
    waiting: Vec<Waiter>,
    /// Whether the store has a report for this key, queued or in flight.
    submitted: bool,
}

impl Lane {
    /// Whether Redis may be keeping slots from others that this instance no longer holds.
    fn owes_slots(&self) -> bool {
        self.booked > self.held
    }

    fn is_idle(&self) -> bool {
        self.held == 0 && self.booked == 0 && !self.submitted
    }
}

/// A request that waits for Redis.
pub(super) struct Pending {
    answer: oneshot::Receiver<Result<Option<Slot>, StoreError>>,
    deadline: Instant,
}

impl Pending {
    pub(super) async fn answer(self) -> Answer {
        match await_answer(self.answer, self.deadline).await {
            Ok(slot) => slot.map_or(Answer::Full, Answer::Granted),
            Err(error) => Answer::Failed(error.cause()),
        }
    }
}

impl RedisSlots {
    pub(super) fn new(store: RedisStore, name: &Arc<str>, expiry: Duration) -> Arc<Self> {
        Arc::new(Self {
            name: Arc::clone(name),
            names: Names::of_fleet_bulkhead(&store.options().prefix, name),
            instance: random_instance(),
            warnings: Throttle::default(),
            state: Mutex::default(),
            store,
            expiry,
        })
    }

    pub(super) fn ask(self: &Arc<Self>, key: &Key, limit: usize) -> Step {
        let report = Report::new(self, key);
        let available = report.available();
        let state = &mut *self.state.lock();
        self.keep_renewing(state);
        if state.lanes.get(key).map_or(0, |lane| lane.held) >= limit {
            return Step::Answered(Answer::Full);
        }
        if let Err(cause) = available.and_then(|()| self.claim_place()) {
            return Step::Answered(Answer::Failed(cause));
        }
        let (waiter, answer) = oneshot::channel();
        state.limit = limit;
        let lane = state.lanes.entry(key.clone()).or_default();
        lane.waiting.push(waiter);
        report.submit(lane);
        Step::Pending(Pending { answer, deadline: Instant::now() + self.store.options().timeout })
    }

    /// Takes a slot whatever the others hold, if this instance has fewer than `ceiling`. It goes
    /// with the key's next report: one of its own would get round a full queue.
    pub(super) fn take_unasked(self: &Arc<Self>, key: &Key, ceiling: usize) -> Option<Slot> {
        let lanes = &mut self.state.lock().lanes;
        (lanes.get(key).map_or(0, |lane| lane.held) < ceiling).then(|| {
            lanes.entry(key.clone()).or_default().held += 1;
            Slot::new(self.clone(), key)
        })
    }

    pub(super) fn keys(&self) -> usize {
        self.state.lock().lanes.len()
    }

    /// Takes one of the store's places for waiting requests.
    fn claim_place(&self) -> Result<(), Cause> {
        if self.store.queued().fetch_add(1, Ordering::Relaxed) >= self.store.options().max_queued {
            self.free_places(1);
            return Err(Cause::QueueFull);
        }
        Ok(())
    }

    fn free_places(&self, count: usize) {
        self.store.queued().fetch_sub(count, Ordering::Relaxed);
    }

    /// Sends a report that no request waits for. While the breaker is open it is left to the
    /// renewal that follows the reconnection.
    fn report(self: &Arc<Self>, key: &Key, lane: &mut Lane) {
        if !lane.submitted {
            let report = Report::new(self, key);
            if report.available().is_ok() {
                report.submit(lane);
            }
        }
    }
}

impl Release for RedisSlots {
    fn release(self: Arc<Self>, key: &Key) {
        let lanes = &mut self.state.lock().lanes;
        let Some(lane) = lanes.get_mut(key) else { return };
        lane.held -= 1;
        if lane.owes_slots() {
            self.report(key, lane);
        } else if lane.is_idle() {
            lanes.remove(key);
        }
    }
}

/// From the system's randomness: two instances with one number would overwrite each other's slots,
/// and `fastrand` seeds itself from the clock.
fn random_instance() -> u64 {
    RandomState::new().hash_one(())
}
