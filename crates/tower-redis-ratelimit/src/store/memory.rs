//! The embedded store.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::backend::Records;
use crate::clock::Clock;
use crate::fleet::SharedCounts;
use crate::{Algorithm, Cause, StoreError};

const DEFAULT_CAPACITY: usize = 1_000_000;

/// A store in this process's memory, for tests, development and single instances.
///
/// Clones share their records, so limiters of the same name on one store behave as the instances of
/// a fleet do. It follows tokio's paused time. Leases and shards gain nothing here, and are ignored.
#[derive(Clone)]
pub struct MemoryStore(Arc<Inner>);

struct Inner {
    clock: Clock,
    capacity: usize,
    available: AtomicBool,
    records: Mutex<HashMap<(String, Algorithm), Arc<Records>>>,
    slots: Mutex<HashMap<String, SharedCounts>>,
}

impl MemoryStore {
    /// A store that holds up to a million keys for each limiter.
    pub fn new() -> Self {
        Self::with_capacity(DEFAULT_CAPACITY)
    }

    /// A store that holds up to `keys` keys for each limiter, and at least one. Past that it forgets
    /// the least recently used, though spent and blocked keys last.
    pub fn with_capacity(keys: usize) -> Self {
        Self(Arc::new(Inner {
            clock: Clock::start(),
            capacity: keys,
            available: AtomicBool::new(true),
            records: Mutex::default(),
            slots: Mutex::default(),
        }))
    }

    /// Starts or ends a pretended outage, in which limiters apply their failure policy.
    pub fn set_available(&self, available: bool) {
        self.0.available.store(available, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_available(&self) -> bool {
        self.0.available.load(Ordering::Relaxed)
    }

    pub(crate) fn check_available(&self) -> Result<(), StoreError> {
        if self.is_available() {
            return Ok(());
        }
        Err(StoreError::not_run(Cause::Unavailable, "the memory store is set to be unavailable"))
    }

    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.0.clock.now()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.0.capacity
    }

    pub(crate) fn records(&self, limiter: &str, algorithm: Algorithm) -> Arc<Records> {
        let mut all = self.0.records.lock();
        let records = all.entry((limiter.to_owned(), algorithm));
        Arc::clone(records.or_insert_with(|| Arc::new(Records::new(self.0.capacity))))
    }

    pub(crate) fn slots(&self, bulkhead: &str) -> SharedCounts {
        Arc::clone(self.0.slots.lock().entry(bulkhead.to_owned()).or_default())
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("capacity", &self.0.capacity)
            .field("available", &self.is_available())
            .finish_non_exhaustive()
    }
}
