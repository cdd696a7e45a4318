//! The counts that need no lock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{BulkheadSnapshot, Reason};

/// The reasons for which a bulkhead refuses.
pub(crate) const REASONS: [Reason; 7] = [
    Reason::Full,
    Reason::CompartmentFull,
    Reason::WaitTimedOut,
    Reason::TooHeavy,
    Reason::MissingKey,
    Reason::Draining,
    Reason::HeldTooLong,
];

/// Something that happened to a bulkhead.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "metrics"), expect(dead_code))]
pub(crate) enum Event {
    Admitted { weight: usize },
    Released { weight: usize },
    Refused(Reason),
    Anonymous,
    Queued,
    Dequeued { since: tokio::time::Instant },
    Resized { max_concurrent: usize },
}

pub(crate) struct Stats {
    anonymous: AtomicU64,
    refused: [AtomicU64; REASONS.len()],
    #[cfg(feature = "metrics")]
    metrics: crate::metrics::Metrics,
}

impl Stats {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn new(name: &str, max_concurrent: usize) -> Self {
        Self {
            anonymous: AtomicU64::new(0),
            refused: Default::default(),
            #[cfg(feature = "metrics")]
            metrics: crate::metrics::Metrics::new(name, max_concurrent),
        }
    }

    #[inline(always)]
    pub(crate) fn record(&self, event: Event) {
        let count = match event {
            Event::Anonymous => Some(&self.anonymous),
            Event::Refused(reason) => {
                REASONS.iter().position(|&known| known == reason).map(|index| &self.refused[index])
            }
            _ => None,
        };
        if let Some(count) = count {
            count.fetch_add(1, Relaxed);
        }
        #[cfg(feature = "metrics")]
        self.metrics.record(event);
    }

    pub(crate) fn complete(&self, snapshot: BulkheadSnapshot) -> BulkheadSnapshot {
        let refused = self.refused.each_ref().map(|count| count.load(Relaxed));
        BulkheadSnapshot { anonymous: self.anonymous.load(Relaxed), refused, ..snapshot }
    }
}
