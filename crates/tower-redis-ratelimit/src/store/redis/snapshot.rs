//! A store's numbers.

use std::time::Duration;

use crate::store::Health;

/// The numbers of a [`RedisStore`](super::RedisStore) at one moment.
#[derive(Debug, Clone)]
pub struct RedisStoreSnapshot {
    pub(super) health: Health,
    pub(super) calls: u64,
    pub(super) errors: u64,
    pub(super) queued: usize,
    pub(super) latency: Option<Duration>,
}

impl RedisStoreSnapshot {
    /// The health of the least healthy node.
    pub fn health(&self) -> Health {
        self.health
    }

    /// Calls that have ended, with a reply or an error. A call is the work for one record, however
    /// many requests were merged into it.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Calls that have ended with an error.
    pub fn errors(&self) -> u64 {
        self.errors
    }

    /// Requests that are waiting for Redis.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// A moving average of recent round trips, once a call has made one.
    pub fn latency(&self) -> Option<Duration> {
        self.latency
    }
}
