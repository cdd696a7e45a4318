//! How many calls at once, across a whole fleet.
//!
//! Each instance counts the permits that it holds for a key, and the store adds those counts up.
//!
//! ```text
//! layer.rs ─► acquire.rs ─► redis/ or memory.rs ─► (no answer in time) the failure policy
//! ```

mod acquire;
mod builder;
mod layer;
mod memory;
#[cfg(feature = "metrics")]
mod metrics;
mod monitor;
mod permit;
mod redis;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;

pub use self::builder::FleetBulkheadBuilder;
pub use self::layer::{FleetBulkheadLayer, FleetBulkheadService};
use self::memory::MemorySlots;
pub(crate) use self::memory::SharedCounts;
use self::monitor::Monitor;
pub use self::permit::FleetPermit;
use self::redis::RedisSlots;
#[cfg(fuzzing)]
pub(crate) use self::redis::granted;
pub use self::settings::FleetBulkheadSettings;
pub use self::snapshot::FleetBulkheadSnapshot;
use crate::{FailurePolicy, StoreError};

/// A limit on calls in progress that holds across every instance with the same name and store.
///
/// Each key has its own slots. Use [`Key::global`](crate::Key::global) for something that all
/// callers share, such as a database: when that is full, the refusal is a 503. Any other key stands
/// for one caller, whose refusal is a 429.
///
/// It is a cheap handle: clone it into application state, or give it to a [`FleetBulkheadLayer`].
///
/// ```
/// use tower_redis_ratelimit::{FleetBulkhead, Key, MemoryStore};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let database = FleetBulkhead::builder("database").max_concurrent(1).build(MemoryStore::new())?;
///
/// let permit = database.acquire(Key::global()).await?;
/// assert!(database.acquire(Key::global()).await.is_err());
/// drop(permit);
/// assert!(database.acquire(Key::global()).await.is_ok());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct FleetBulkhead(Arc<Core>);

struct Core {
    name: Arc<str>,
    settings: ArcSwap<FleetBulkheadSettings>,
    policy: FailurePolicy,
    slots: Slots,
    monitor: Monitor,
}

/// Where the fleet's slots are counted.
enum Slots {
    Memory(Arc<MemorySlots>),
    Redis(Arc<RedisSlots>),
}

impl FleetBulkhead {
    /// Starts to build a fleet bulkhead. The name goes into Redis keys, logs and metrics.
    pub fn builder(name: impl Into<String>) -> FleetBulkheadBuilder {
        FleetBulkheadBuilder::new(name.into())
    }

    /// The bulkhead's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// This instance's numbers.
    pub fn snapshot(&self) -> FleetBulkheadSnapshot {
        let active_keys = match &self.0.slots {
            Slots::Memory(slots) => slots.keys(),
            Slots::Redis(slots) => slots.keys(),
        };
        self.0.monitor.snapshot(self.0.settings.load().max_concurrent, active_keys)
    }

    /// Waits until the store has heard of every permit that was dropped, so that other instances
    /// need not wait for those slots to expire. Call it after the last request has ended.
    ///
    /// It waits for two seconds and one deadline at most. Permits that are still held stay held,
    /// and the bulkhead keeps working.
    pub async fn shutdown(&self) -> Result<(), StoreError> {
        match &self.0.slots {
            Slots::Memory(_) => Ok(()),
            Slots::Redis(slots) => slots.flush().await,
        }
    }
}

impl fmt::Debug for FleetBulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FleetBulkhead")
            .field("name", &self.0.name)
            .field("max_concurrent", &self.0.settings.load().max_concurrent)
            .finish_non_exhaustive()
    }
}
