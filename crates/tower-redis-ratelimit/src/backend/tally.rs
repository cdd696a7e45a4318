//! What a key's recent verdicts were.

use super::verdict::{Ruling, Verdict};
use crate::clock::SECOND;

/// A key's count of refusals starts afresh after this long without one.
const QUIET: u64 = 300 * SECOND;

#[derive(Debug, Default)]
pub(super) struct Tally {
    /// Counted up to two. A hot key's entry is then only read, and every core keeps its copy.
    requests: u8,
    refusals: u64,
    refused_at: u64,
    spent_until: u64,
}

impl Tally {
    #[inline]
    pub(super) fn count_request(&mut self) {
        if self.requests < 2 {
            self.requests += 1;
        }
    }

    /// Whether `note` would make anything of this verdict.
    #[inline]
    pub(super) fn concerns(verdict: &Verdict) -> bool {
        matches!(verdict.ruling, Ruling::Refuse(_))
            || verdict.usage().iter().any(|usage| usage.remaining() == 0)
    }

    #[inline]
    pub(super) fn note(&mut self, verdict: &Verdict, now: u64) {
        if !Self::concerns(verdict) {
            return;
        }
        let mut lasts = verdict.usage.iter().fold(0, |lasts, usage| usage.full_in.max(lasts));
        if let Ruling::Refuse(retry) = verdict.ruling {
            (self.refusals, self.refused_at) = (self.refusals(now) + 1, now);
            lasts = lasts.max(retry.unwrap_or(0));
        }
        self.spent_until = self.spent_until.max(now + lasts);
    }

    /// A key that used up a small quota with its only request is still a one-off.
    pub(super) fn is_spent(&self, now: u64) -> bool {
        self.spent_until > now && (self.requests > 1 || self.refusals > 0)
    }

    #[inline]
    pub(super) fn refusals(&self, now: u64) -> u64 {
        if self.refused_at + QUIET > now { self.refusals } else { 0 }
    }
}
