//! A limiter's counts, through the `metrics` crate.

use std::sync::{Arc, OnceLock};

use metrics::{Counter, counter, describe_counter};

use super::{KINDS, Outcome, Source, kind};

const DECISIONS: &str = "ratelimit_decisions_total";
const ANONYMOUS: &str = "ratelimit_anonymous_requests_total";

/// Each is registered at its first use, so that the recorder may be installed after the limiter is
/// built, and no series exists for what never happens.
pub(super) struct Counters {
    /// Enforced, and in shadow mode.
    decisions: [[OnceLock<Counter>; KINDS]; 2],
    anonymous: OnceLock<Counter>,
}

impl Counters {
    pub(super) fn new() -> Self {
        Self {
            decisions: [const { [const { OnceLock::new() }; KINDS] }; 2],
            anonymous: OnceLock::new(),
        }
    }

    #[inline]
    pub(super) fn decision(
        &self,
        limiter: &Arc<str>,
        outcome: Outcome,
        source: Source,
        shadow: bool,
    ) {
        let register = || {
            describe_counter!(DECISIONS, "Rate limit decisions, by outcome and source");
            let (source, cause) = source.labels();
            counter!(
                DECISIONS,
                "limiter" => Arc::clone(limiter),
                "outcome" => outcome.label(),
                "source" => source,
                "cause" => cause,
                "shadow" => if shadow { "true" } else { "false" },
            )
        };
        self.decisions[usize::from(shadow)][kind(outcome, source)]
            .get_or_init(register)
            .increment(1);
    }

    pub(super) fn anonymous(&self, limiter: &Arc<str>) {
        let register = || {
            describe_counter!(ANONYMOUS, "Requests without a key, which share the anonymous one");
            counter!(ANONYMOUS, "limiter" => Arc::clone(limiter))
        };
        self.anonymous.get_or_init(register).increment(1);
    }
}
