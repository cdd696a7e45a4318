//! Decides with Redis. A request stops at the first step that can answer:
//!
//! ```text
//! lease.rs ─► known.rs ─► queue.rs ─► flight.rs ─► Redis ─► (no answer in time) failure.rs
//! ```
//!
//! `lane.rs` holds those steps for one record, and `shards.rs` tries several lanes in turn.

mod chores;
mod demand;
mod flight;
mod known;
mod lane;
mod lease;
mod pending;
mod queue;
mod shards;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::time::Instant;
use tower_request_key::Key;

use chores::Phase;
use lane::Lane;
pub(crate) use pending::{Pending, await_answer};
use shards::Shards;

use super::Settlement;
use super::failure::Failure;
use super::table::{Entry, Table};
use super::tally::Tally;
use super::verdict::{Ask, Verdict};
use crate::clock::{Clock, micros};
use crate::monitor::Throttle;
use crate::record::Op;
use crate::record::name::Names;
use crate::usage::Standing;
use crate::{Algorithm, Quota, RedisStore, StoreError};

/// The settings that matter only with Redis.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tuning {
    /// A lease's life, or zero for none.
    pub(crate) lease: u64,
    pub(crate) shards: usize,
}

/// What all of a limiter's lanes share.
struct Shared {
    name: Arc<str>,
    store: RedisStore,
    algorithm: Algorithm,
    failure: Arc<Failure>,
    tuning: Tuning,
    /// How long a refusal stands before Redis is asked again.
    recheck: u64,
    clock: Clock,
    phase: watch::Sender<Phase>,
    /// Leases and corrections that Redis has yet to hear the end of.
    unsettled: watch::Sender<usize>,
    /// Corrections that were given up.
    lost: AtomicUsize,
    warnings: Throttle,
}

pub(crate) struct Remote {
    shared: Arc<Shared>,
    names: Names,
    table: Arc<Table<Shards>>,
    watching: Arc<AtomicBool>,
}

impl Remote {
    pub(crate) fn new(
        store: RedisStore,
        name: Arc<str>,
        algorithm: Algorithm,
        failure: Arc<Failure>,
        tuning: Tuning,
    ) -> Self {
        let options = store.options();
        Self {
            names: Names::of_limiter(&options.prefix, algorithm, &name),
            table: Arc::new(Table::new(options.cache_capacity)),
            watching: Arc::new(AtomicBool::new(!options.repair)),
            shared: Arc::new(Shared {
                recheck: micros(options.recheck),
                name,
                store,
                algorithm,
                failure,
                tuning,
                clock: Clock::start(),
                phase: watch::Sender::new(Phase::Running),
                unsettled: watch::Sender::new(0),
                lost: AtomicUsize::new(0),
                warnings: Throttle::default(),
            }),
        }
    }

    #[inline]
    pub(super) fn take(&self, key: &Key, ask: Ask<'_>, verdict: &mut Verdict) -> Option<Pending> {
        let now = self.shared.clock.now();
        self.with_entry(key, now, |Entry { value: shards, tally }| {
            tally.count_request();
            let pending = shards.take(ask, now, verdict);
            if pending.is_none() {
                tally.note(verdict, now);
            }
            pending
        })
    }

    pub(super) fn settle(&self, key: &Key, settlement: Settlement<'_>) {
        let now = self.shared.clock.now();
        self.with_entry(key, now, |entry| entry.value.clone()).settle(settlement, now);
    }

    pub(super) async fn run(
        &self,
        key: &Key,
        quotas: &[Quota],
        op: Op,
    ) -> Result<Standing, StoreError> {
        self.watch_reconnections();
        let now = self.shared.clock.now();
        let deadline = Instant::now() + self.shared.store.options().timeout;
        let shards = self.with_entry(key, now, |entry| entry.value.clone());
        let answers = shards.run(quotas, op, now)?.into_iter();
        let parts = try_join_all(answers.map(|answer| pending::await_answer(answer, deadline)));
        Ok(shards::sum(self.shared.algorithm, quotas, parts.await?))
    }

    pub(super) async fn shutdown(&self) -> Result<(), StoreError> {
        chores::shutdown(&self.shared).await
    }

    pub(super) fn keys(&self) -> usize {
        self.table.len()
    }

    pub(super) fn each_tally(&self, mut visit: impl FnMut(&Key, &Tally, u64)) {
        let now = self.shared.clock.now();
        self.table.each(|key, entry| visit(key, &entry.tally, now));
    }

    #[inline]
    fn with_entry<T>(&self, key: &Key, now: u64, visit: impl FnOnce(&mut Entry<Shards>) -> T) -> T {
        self.table.with(key, now, || self.open_lanes(key), visit)
    }

    fn open_lanes(&self, key: &Key) -> Shards {
        let count = self.shared.tuning.shards;
        let lane = |index| Lane::new(&self.shared, self.names.shard(key, index, count));
        Shards::new((0..count).map(lane))
    }

    /// Starts the task that restores spent keys after a reconnection, once there is a runtime.
    #[inline]
    fn watch_reconnections(&self) {
        if !self.watching.load(Ordering::Relaxed)
            && let Some(runtime) = self.shared.store.runtime()
            && !self.watching.swap(true, Ordering::Relaxed)
        {
            let (table, watching) = (Arc::downgrade(&self.table), Arc::clone(&self.watching));
            runtime.spawn(chores::restore_spent_keys(&self.shared, table, watching));
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.shared.phase.send_replace(Phase::Dropped);
    }
}
