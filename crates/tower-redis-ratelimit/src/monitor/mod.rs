//! Counts decisions, and tells of them.

mod decision;
#[cfg(feature = "metrics")]
mod metrics;
mod snapshot;
mod throttle;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use tower_request_key::Key;

pub use decision::{Decision, Outcome, Source};
pub use snapshot::RateLimiterSnapshot;
pub(crate) use throttle::Throttle;

use crate::Cause;
use crate::backend::{Ruling, Verdict};

/// How many pairs of outcome and source there are.
const KINDS: usize = Outcome::COUNT * Source::COUNT;

#[inline]
fn kind(outcome: Outcome, source: Source) -> usize {
    outcome as usize * Source::COUNT + source.index()
}

#[derive(Clone)]
pub(crate) struct Callback(pub(crate) Arc<dyn Fn(&Decision<'_>) + Send + Sync>);

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Callback")
    }
}

pub(crate) struct Monitor {
    name: Arc<str>,
    decisions: CachePadded<[AtomicU64; KINDS]>,
    anonymous: AtomicU64,
    callback: Option<Callback>,
    warnings: Throttle,
    #[cfg(feature = "metrics")]
    metrics: metrics::Counters,
}

impl Monitor {
    pub(crate) fn new(name: Arc<str>, callback: Option<Callback>) -> Self {
        Self {
            name,
            decisions: CachePadded::new([const { AtomicU64::new(0) }; KINDS]),
            anonymous: AtomicU64::new(0),
            callback,
            warnings: Throttle::default(),
            #[cfg(feature = "metrics")]
            metrics: metrics::Counters::new(),
        }
    }

    #[inline]
    pub(crate) fn record(&self, key: &Key, cost: u64, verdict: &Verdict, shadow: bool) {
        let outcome = match verdict.ruling {
            Ruling::Admit(_) => Outcome::Admitted,
            Ruling::Refuse(_) => Outcome::OverQuota,
            Ruling::Shed(_) => Outcome::StoreUnavailable,
        };
        self.decisions[kind(outcome, verdict.source)].fetch_add(1, Ordering::Relaxed);
        #[cfg(feature = "metrics")]
        self.metrics.decision(&self.name, outcome, verdict.source, shadow);
        if let Source::Policy(cause) = verdict.source {
            self.warn(outcome, cause);
        }
        if let Some(Callback(callback)) = &self.callback {
            callback(&Decision { limiter: &self.name, key, cost, outcome, shadow, verdict });
        }
    }

    #[inline]
    pub(crate) fn has_callback(&self) -> bool {
        self.callback.is_some()
    }

    pub(crate) fn record_anonymous(&self) {
        self.anonymous.fetch_add(1, Ordering::Relaxed);
        #[cfg(feature = "metrics")]
        self.metrics.anonymous(&self.name);
    }

    pub(crate) fn snapshot(&self, keys: usize) -> RateLimiterSnapshot {
        RateLimiterSnapshot {
            decisions: self.decisions.each_ref().map(|count| count.load(Ordering::Relaxed)),
            anonymous: self.anonymous.load(Ordering::Relaxed),
            keys,
        }
    }

    #[cold]
    fn warn(&self, outcome: Outcome, cause: Cause) {
        if self.warnings.is_due() {
            let doing =
                if outcome == Outcome::Admitted { "failing open: admitting" } else { "refusing" };
            tracing::warn!(
                limiter = &*self.name,
                cause = cause.label(),
                "{doing} requests by the failure policy, because the store gives no answer"
            );
        }
    }
}
