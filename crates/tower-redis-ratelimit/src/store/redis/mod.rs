//! Carries calls to the right Redis.
//!
//! A call is put in the inbox of the [`node`] that [`topology`] names for its slot. That node's
//! driver packs what has gathered into pipelines, sends them over its one [`connection`] and hands
//! the replies back. Routing is done here because the `redis` crate's Cluster client sends a command
//! again when its outcome is unknown, and its Sentinel client stays with a deposed primary.

pub(crate) mod call;
mod config;
mod connection;
mod diagnosis;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod monitor;
mod node;
mod shared;
pub(crate) mod slot;
mod snapshot;
mod tasks;
#[cfg(test)]
mod tests;
mod topology;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use futures_util::future::try_join_all;
use tokio::sync::watch;

use self::call::Call;
pub(crate) use self::config::Options;
pub use self::config::{Credentials, RedisPool, RedisStoreBuilder};
use self::node::Parcel;
use self::shared::Shared;
pub use self::snapshot::RedisStoreSnapshot;
use crate::ConfigError;
use crate::store::{Cause, Health, StoreError};

/// Keeps records in Redis, so that every instance shares them.
///
/// This is a cheap handle: clones share one connection to each node, and the background tasks end
/// with the last clone. Making one needs neither a runtime nor a reachable Redis. It connects at
/// once inside a tokio runtime, and otherwise on first use.
///
/// ```
/// use std::time::Duration;
/// use tower_redis_ratelimit::RedisStore;
///
/// let store = RedisStore::builder("redis://127.0.0.1:6379")
///     .prefix("shop")
///     .timeout(Duration::from_millis(50))
///     .build()?;
/// # Ok::<(), tower_redis_ratelimit::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RedisStore(Arc<Owner>);

/// The tasks hold [`Shared`] but not this, so it is dropped with the last handle.
struct Owner {
    shared: Arc<Shared>,
    queued: CachePadded<AtomicUsize>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.tasks.stop();
    }
}

impl RedisStore {
    /// A store with default settings that takes one connection out of `pool`, and another whenever
    /// that one is lost.
    pub fn new(pool: impl RedisPool) -> Self {
        Self::from_shared(Shared::with_defaults(config::AnyPool::new(pool)))
    }

    /// A store with default settings for the server at `url`, such as `redis://127.0.0.1:6379`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed. An unreachable server is not an error.
    pub fn open(url: impl AsRef<str>) -> Result<Self, ConfigError> {
        Self::builder(url).build()
    }

    fn from_shared(shared: Shared) -> Self {
        let shared = Arc::new(shared);
        tasks::start(&shared);
        Self(Arc::new(Owner { shared, queued: CachePadded::default() }))
    }

    /// Every use goes through here, since any of them may be the first inside a runtime.
    #[inline]
    fn started(&self) -> &Shared {
        tasks::start(&self.0.shared);
        &self.0.shared
    }

    /// The health of the least healthy node. It is `Unavailable` until the first connection is up.
    pub fn health(&self) -> Health {
        self.started().monitor.health()
    }

    /// Waits until the health differs from `known`, and returns it.
    pub async fn health_changed(&self, known: Health) -> Health {
        self.started().monitor.health_changed(known).await
    }

    /// Checks that every primary can be reached and allows every command that limiters use, by
    /// writing and removing a key under the prefix. Use it in a deploy check, or to wait for the
    /// first connection.
    ///
    /// # Errors
    ///
    /// With what is wrong, as soon as one attempt on one node has failed.
    pub async fn verify(&self) -> Result<(), StoreError> {
        if self.runtime().is_none() && tokio::runtime::Handle::try_current().is_err() {
            let detail = "the store has no runtime to connect on; use it inside a tokio runtime";
            return Err(StoreError::not_run(Cause::Misconfigured, detail));
        }
        loop {
            let checks: Vec<_> =
                self.started().routes.load().primaries().iter().map(|node| node.verify()).collect();
            // A node that was replaced gives no verdict, and its successor is asked instead.
            let verdicts = checks.into_iter().map(|check| async { check.await.ok().transpose() });
            if try_join_all(verdicts).await?.iter().all(Option::is_some) {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    /// The store's numbers at this moment.
    pub fn snapshot(&self) -> RedisStoreSnapshot {
        self.started().monitor.snapshot(self.0.queued.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn options(&self) -> &Options {
        &self.0.shared.options
    }

    /// How many requests wait for this store. The limiters keep the count.
    #[inline]
    pub(crate) fn queued(&self) -> &AtomicUsize {
        &self.0.queued
    }

    /// Fails while the breaker of the node that serves `slot` is open.
    #[inline]
    pub(crate) fn available(&self, slot: u16) -> Result<(), StoreError> {
        let shared = self.started();
        if !shared.monitor.any_breaker_open() {
            return Ok(());
        }
        shared.routes.load().owner(slot).fault().map_or(Ok(()), Err)
    }

    /// Queues `call`. If the tasks are not running and this thread has no runtime to start them on,
    /// it waits for the next use inside one.
    pub(crate) fn submit(&self, call: Arc<dyn Call>) {
        self.0.shared.route(Parcel::new(call));
        tasks::start(&self.0.shared);
    }

    /// Where the store's tasks run.
    pub(crate) fn runtime(&self) -> Option<tokio::runtime::Handle> {
        self.started().tasks.runtime()
    }

    /// Ticks whenever writes may have been lost: a node is usable again, or a new primary is.
    pub(crate) fn reconnections(&self) -> watch::Receiver<u64> {
        self.0.shared.monitor.reconnections()
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("name", &self.options().name)
            .field("prefix", &self.options().prefix)
            .field("health", &self.0.shared.monitor.health())
            .finish_non_exhaustive()
    }
}
