//! A fleet bulkhead's numbers, through the `metrics` crate.

use std::sync::{Arc, OnceLock};

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};
use tower_admission::Reason;

use super::monitor::OUTCOMES;
use crate::Cause;

const DECISIONS: &str = "ratelimit_fleet_decisions_total";
const ANONYMOUS: &str = "ratelimit_fleet_anonymous_requests_total";
const CAPACITY: &str = "ratelimit_fleet_capacity";
const IN_USE: &str = "ratelimit_fleet_permits_in_use";

/// Each is registered at its first use, so that the recorder may be installed after the bulkhead
/// is built.
pub(super) struct Metrics {
    name: Arc<str>,
    first_capacity: usize,
    /// By outcome, and then by cause, of which the first is none.
    decisions: [[OnceLock<Counter>; 1 + Cause::ALL.len()]; OUTCOMES.len()],
    anonymous: OnceLock<Counter>,
    gauges: OnceLock<Gauges>,
}

struct Gauges {
    capacity: Gauge,
    in_use: Gauge,
}

impl Metrics {
    pub(super) fn new(name: Arc<str>, first_capacity: usize) -> Self {
        Self {
            name,
            first_capacity,
            decisions: Default::default(),
            anonymous: OnceLock::new(),
            gauges: OnceLock::new(),
        }
    }

    /// `outcome` is an index into [`OUTCOMES`].
    pub(super) fn decision(&self, outcome: usize, cause: Option<Cause>) {
        let register = || {
            describe_counter!(DECISIONS, "Calls admitted, and calls refused for each reason");
            counter!(
                DECISIONS,
                "bulkhead" => Arc::clone(&self.name),
                "outcome" => OUTCOMES[outcome].err().map_or("admitted", Reason::as_str),
                "cause" => cause.map_or("none", Cause::label),
            )
        };
        let by_cause = cause.map_or(0, |cause| 1 + cause as usize);
        self.decisions[outcome][by_cause].get_or_init(register).increment(1);
        let gauges = self.gauges();
        if OUTCOMES[outcome].is_ok() {
            gauges.in_use.increment(1);
        }
    }

    pub(super) fn release(&self) {
        self.gauges().in_use.decrement(1);
    }

    pub(super) fn capacity(&self, capacity: usize) {
        self.gauges().capacity.set(capacity as f64);
    }

    pub(super) fn anonymous(&self) {
        let register = || {
            describe_counter!(ANONYMOUS, "Requests without a key, which share the anonymous one");
            counter!(ANONYMOUS, "bulkhead" => Arc::clone(&self.name))
        };
        self.anonymous.get_or_init(register).increment(1);
    }

    fn gauges(&self) -> &Gauges {
        self.gauges.get_or_init(|| {
            describe_gauge!(CAPACITY, "Slots of each key, on all instances together");
            describe_gauge!(IN_USE, "Permits that this instance holds, over all keys");
            let capacity = gauge!(CAPACITY, "bulkhead" => Arc::clone(&self.name));
            capacity.set(self.first_capacity as f64);
            Gauges { capacity, in_use: gauge!(IN_USE, "bulkhead" => Arc::clone(&self.name)) }
        })
    }
}
