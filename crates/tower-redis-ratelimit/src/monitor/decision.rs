//! One decision, as a callback sees it.

use std::fmt;

use tower_request_key::Key;

use crate::backend::Verdict;
use crate::{Cause, Quota};

/// What a limiter decided.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The request passed.
    Admitted,
    /// The key is over its quota, or blocked: a 429.
    OverQuota,
    /// Refused only because the store gave no answer: a 503.
    StoreUnavailable,
}

impl Outcome {
    pub(super) const COUNT: usize = 3;

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Admitted => "admitted",
            Self::OverQuota => "over_quota",
            Self::StoreUnavailable => "store_unavailable",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.label())
    }
}

/// Where a decision came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Source {
    /// The request has no quota.
    Unlimited,
    /// Tokens that this instance had paid for ahead.
    Lease,
    /// What this instance last heard of the key.
    Cache,
    /// The store: Redis, or the embedded one.
    Store,
    /// The failure policy.
    Policy(Cause),
}

impl Source {
    pub(super) const COUNT: usize = 4 + Cause::ALL.len();

    #[inline]
    pub(super) fn index(self) -> usize {
        match self {
            Self::Unlimited => 0,
            Self::Lease => 1,
            Self::Cache => 2,
            Self::Store => 3,
            Self::Policy(cause) => 4 + cause as usize,
        }
    }

    /// The source and the cause, as metric labels.
    pub(super) fn labels(self) -> (&'static str, &'static str) {
        match self {
            Self::Unlimited => ("unlimited", "none"),
            Self::Lease => ("lease", "none"),
            Self::Cache => ("cache", "none"),
            Self::Store => ("store", "none"),
            Self::Policy(cause) => ("policy", cause.label()),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.labels()) {
            (Self::Policy(_), (source, cause)) => write!(f, "{source} ({cause})"),
            (_, (source, _)) => f.pad(source),
        }
    }
}

/// One decision, for [`on_decision`](crate::RateLimiterBuilder::on_decision).
#[derive(Clone, Copy)]
pub struct Decision<'a> {
    pub(super) limiter: &'a str,
    pub(super) key: &'a Key,
    pub(super) cost: u64,
    pub(super) outcome: Outcome,
    pub(super) shadow: bool,
    pub(super) verdict: &'a Verdict,
}

impl Decision<'_> {
    /// The limiter's name.
    pub fn limiter(&self) -> &str {
        self.limiter
    }

    /// The request's key. Its [`fingerprint`](Key::fingerprint) stands for it in a log.
    pub fn key(&self) -> &Key {
        self.key
    }

    /// The quota that the request did not fit, or else the one with the least remaining.
    pub fn quota(&self) -> Option<Quota> {
        let tightest = || self.verdict.usage.iter().min_by_key(|usage| usage.remaining());
        self.verdict.violated(self.cost).next().or_else(tightest).map(|usage| usage.quota)
    }

    /// The request's cost.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// What was decided; in shadow mode, what would have been.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// Where the decision came from.
    pub fn source(&self) -> Source {
        self.verdict.source
    }

    /// Whether the limiter is in shadow mode, so that the request passed whatever the outcome.
    pub fn is_shadow(&self) -> bool {
        self.shadow
    }
}

impl fmt::Debug for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("limiter", &self.limiter)
            .field("key", &format_args!("{:016x}", self.key.fingerprint()))
            .field("quota", &self.quota())
            .field("cost", &self.cost)
            .field("outcome", &self.outcome)
            .field("source", &self.source())
            .field("shadow", &self.shadow)
            .finish()
    }
}
