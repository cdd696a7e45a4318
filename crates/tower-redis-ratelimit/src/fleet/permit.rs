//! What a call holds while it runs.

use std::fmt;
use std::sync::Arc;

use tower_request_key::Key;

use super::FleetBulkhead;

/// One of a [`FleetBulkhead`]'s slots. It is renewed in the background for as long as it is held.
///
/// Dropping it frees the slot. That returns at once, and needs no runtime.
#[must_use = "the slot is free again as soon as the permit is dropped"]
pub struct FleetPermit {
    bulkhead: FleetBulkhead,
    slot: Slot,
}

impl FleetPermit {
    pub(super) fn new(bulkhead: FleetBulkhead, slot: Slot) -> Self {
        Self { bulkhead, slot }
    }
}

impl Drop for FleetPermit {
    fn drop(&mut self) {
        self.bulkhead.0.monitor.record_release();
    }
}

impl fmt::Debug for FleetPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FleetPermit")
            .field("bulkhead", &self.bulkhead.name())
            .field("key", &self.slot.key)
            .finish()
    }
}

/// Whoever counted a slot as taken.
pub(super) trait Release: Send + Sync {
    fn release(self: Arc<Self>, key: &Key);
}

/// A slot that is counted as taken. It frees itself even if it never reaches its caller, so it must
/// not be dropped under its owner's lock.
pub(super) struct Slot {
    owner: Arc<dyn Release>,
    key: Key,
}

impl Slot {
    pub(super) fn new(owner: Arc<dyn Release>, key: &Key) -> Self {
        Self { owner, key: key.clone() }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        Arc::clone(&self.owner).release(&self.key);
    }
}
