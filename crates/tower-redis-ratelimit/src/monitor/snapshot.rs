//! A limiter's numbers at one moment.

use super::{KINDS, Outcome, Source, kind};

/// One instance's counts since its limiter was built. Shadow decisions count as if enforced.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RateLimiterSnapshot {
    pub(super) decisions: [u64; KINDS],
    pub(super) anonymous: u64,
    pub(super) keys: usize,
}

impl RateLimiterSnapshot {
    /// Decisions with this outcome, from every source.
    pub fn total(&self, outcome: Outcome) -> u64 {
        self.decisions[kind(outcome, Source::Unlimited)..][..Source::COUNT].iter().sum()
    }

    /// Decisions with this outcome, from this source.
    pub fn decisions(&self, outcome: Outcome, source: Source) -> u64 {
        self.decisions[kind(outcome, source)]
    }

    /// Requests that had no key, and so shared the anonymous one.
    pub fn anonymous(&self) -> u64 {
        self.anonymous
    }

    /// Keys that are held in memory.
    pub fn keys(&self) -> usize {
        self.keys
    }
}
