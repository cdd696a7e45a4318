//! Counts a fleet bulkhead's decisions, and tells of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use tower_admission::Reason;

use super::FleetBulkheadSnapshot;
use crate::Cause;
use crate::monitor::Throttle;

/// Admitted, or why not.
pub(super) type Outcome = Result<(), Reason>;

pub(super) const OUTCOMES: [Outcome; 5] = [
    Ok(()),
    Err(Reason::Full),
    Err(Reason::CompartmentFull),
    Err(Reason::MissingKey),
    Err(Reason::StoreUnavailable),
];

pub(super) fn index_of(outcome: Outcome) -> Option<usize> {
    OUTCOMES.iter().position(|&known| known == outcome)
}

pub(super) struct Monitor {
    name: Arc<str>,
    decisions: [AtomicU64; OUTCOMES.len()],
    by_policy: AtomicU64,
    anonymous: AtomicU64,
    in_use: AtomicUsize,
    warnings: Throttle,
    #[cfg(feature = "metrics")]
    metrics: super::metrics::Metrics,
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl Monitor {
    pub(super) fn new(name: Arc<str>, capacity: usize) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            metrics: super::metrics::Metrics::new(Arc::clone(&name), capacity),
            name,
            decisions: Default::default(),
            by_policy: AtomicU64::new(0),
            anonymous: AtomicU64::new(0),
            in_use: AtomicUsize::new(0),
            warnings: Throttle::default(),
        }
    }

    /// `cause` is why the failure policy decided, if it did.
    pub(super) fn record_decision(&self, outcome: Outcome, cause: Option<Cause>) {
        let Some(index) = index_of(outcome) else { return };
        self.decisions[index].fetch_add(1, Relaxed);
        if outcome.is_ok() {
            self.in_use.fetch_add(1, Relaxed);
        }
        #[cfg(feature = "metrics")]
        self.metrics.decision(index, cause);
        if let Some(cause) = cause {
            self.by_policy.fetch_add(1, Relaxed);
            self.warn(outcome, cause);
        }
    }

    pub(super) fn record_release(&self) {
        self.in_use.fetch_sub(1, Relaxed);
        #[cfg(feature = "metrics")]
        self.metrics.release();
    }

    pub(super) fn record_anonymous(&self) {
        self.anonymous.fetch_add(1, Relaxed);
        #[cfg(feature = "metrics")]
        self.metrics.anonymous();
    }

    pub(super) fn record_capacity(&self, capacity: usize) {
        #[cfg(feature = "metrics")]
        self.metrics.capacity(capacity);
    }

    pub(super) fn snapshot(
        &self,
        max_concurrent: usize,
        active_keys: usize,
    ) -> FleetBulkheadSnapshot {
        FleetBulkheadSnapshot {
            max_concurrent,
            active_keys,
            in_use: self.in_use.load(Relaxed),
            decisions: self.decisions.each_ref().map(|count| count.load(Relaxed)),
            by_policy: self.by_policy.load(Relaxed),
            anonymous: self.anonymous.load(Relaxed),
        }
    }

    #[cold]
    fn warn(&self, outcome: Outcome, cause: Cause) {
        if self.warnings.is_due() {
            let doing = if outcome.is_ok() { "failing open: admitting" } else { "refusing" };
            tracing::warn!(
                bulkhead = &*self.name,
                cause = cause.label(),
                "{doing} calls by the failure policy, because the store gives no answer"
            );
        }
    }
}
