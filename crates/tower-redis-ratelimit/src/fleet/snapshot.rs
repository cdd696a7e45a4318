//! A fleet bulkhead's numbers at one moment.

use tower_admission::Reason;

use super::monitor::{OUTCOMES, index_of};

/// One instance's numbers. Totals count from when its bulkhead was built.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FleetBulkheadSnapshot {
    pub(super) max_concurrent: usize,
    pub(super) in_use: usize,
    pub(super) active_keys: usize,
    pub(super) decisions: [u64; OUTCOMES.len()],
    pub(super) by_policy: u64,
    pub(super) anonymous: u64,
}

impl FleetBulkheadSnapshot {
    /// The slots of each key, on all instances together.
    pub fn max_concurrent(&self) -> usize {
        self.max_concurrent
    }

    /// The permits that this instance holds, over all keys.
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// The keys that have a permit, or unfinished business with the store. Nothing is kept for
    /// any other.
    pub fn active_keys(&self) -> usize {
        self.active_keys
    }

    /// The calls that got a permit.
    pub fn admitted(&self) -> u64 {
        self.decisions[0]
    }

    /// The refusals, for any reason.
    pub fn refused(&self) -> u64 {
        self.decisions[1..].iter().sum()
    }

    /// The refusals for one reason.
    pub fn refused_for(&self, reason: Reason) -> u64 {
        index_of(Err(reason)).map_or(0, |index| self.decisions[index])
    }

    /// The calls that the failure policy admitted or refused, because the store gave no answer.
    pub fn decided_by_policy(&self) -> u64 {
        self.by_policy
    }

    /// The requests that had no key, and so shared the anonymous one.
    pub fn anonymous(&self) -> u64 {
        self.anonymous
    }
}
