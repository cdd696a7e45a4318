//! Reports a store's numbers through the `metrics` crate.

use std::time::Duration;

use metrics::{Counter, Histogram, Unit};

use crate::store::{Cause, Health};

const HEALTH: &str = "ratelimit_store_health";
const CALLS: &str = "ratelimit_store_calls_total";
const ERRORS: &str = "ratelimit_store_errors_total";
const LATENCY: &str = "ratelimit_store_latency_seconds";

pub(super) struct Export {
    calls: Counter,
    errors: [(Cause, Counter); Cause::ALL.len()],
    latency: Histogram,
}

impl Export {
    pub(super) fn register(store: &str) -> Self {
        metrics::describe_counter!(CALLS, "Calls to Redis that have ended, one for each record");
        metrics::describe_counter!(ERRORS, "Calls to Redis that have ended with an error");
        metrics::describe_histogram!(LATENCY, Unit::Seconds, "Round trips of pipelines to Redis");
        let errors = |cause: Cause| metrics::counter!(ERRORS, "store" => store.to_owned(), "cause" => cause.label());
        Self {
            calls: metrics::counter!(CALLS, "store" => store.to_owned()),
            errors: Cause::ALL.map(|cause| (cause, errors(cause))),
            latency: metrics::histogram!(LATENCY, "store" => store.to_owned()),
        }
    }

    pub(super) fn replies(&self, calls: u64) {
        self.calls.increment(calls);
    }

    pub(super) fn errors(&self, cause: Cause, calls: u64) {
        self.calls.increment(calls);
        if let Some((_, errors)) = self.errors.iter().find(|(known, _)| *known == cause) {
            errors.increment(calls);
        }
    }

    pub(super) fn round_trip(&self, latency: Duration) {
        self.latency.record(latency);
    }
}

pub(super) fn health(store: &str, health: Health) {
    metrics::describe_gauge!(HEALTH, "1 for the state that the store is in, 0 for the others");
    for state in [Health::Healthy, Health::Unavailable, Health::Misconfigured] {
        metrics::gauge!(HEALTH, "store" => store.to_owned(), "state" => state.label())
            .set(u8::from(state == health));
    }
}
