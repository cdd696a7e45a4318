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

pub(crate) fn index_of(reason: Reason) -> Option<usize> {
    REASONS.iter().position(|&known| known == reason)
}

/// Something that happened to a bulkhead.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Admitted,
    Refused(Reason),
    Anonymous,
    Dequeued {
        #[cfg_attr(any(not(feature = "metrics"), test), expect(dead_code))]
        since: tokio::time::Instant,
    },
}

#[derive(Default)]
pub(crate) struct Stats {
    anonymous: AtomicU64,
    refused: [AtomicU64; REASONS.len()],
}

impl Stats {
    #[inline(always)]
    pub(crate) fn record(&self, event: Event) {
        let count = match event {
            Event::Anonymous => Some(&self.anonymous),
            Event::Refused(reason) => index_of(reason).map(|index| &self.refused[index]),
            // The core counts admissions as it makes them.
            Event::Admitted | Event::Dequeued { .. } => None,
        };
        if let Some(count) = count {
            count.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn complete(&self, snapshot: BulkheadSnapshot) -> BulkheadSnapshot {
        let refused = self.refused.each_ref().map(|count| count.load(Relaxed));
        BulkheadSnapshot { anonymous: self.anonymous.load(Relaxed), refused, ..snapshot }
    }
}
