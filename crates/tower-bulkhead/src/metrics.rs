//! A bulkhead's events, reported through the `metrics` crate.

use std::sync::OnceLock;

use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};

use crate::{
    Reason,
    stats::{Event, REASONS},
};

const DECISIONS: &str = "bulkhead_decisions_total";
const HELD_TOO_LONG: &str = "bulkhead_held_too_long_total";
const ANONYMOUS: &str = "bulkhead_anonymous_requests_total";
const CAPACITY: &str = "bulkhead_capacity";
const IN_USE: &str = "bulkhead_permits_in_use";
const QUEUE_DEPTH: &str = "bulkhead_queue_depth";
const WAIT: &str = "bulkhead_wait_seconds";

pub(crate) struct Metrics {
    name: String,
    first_capacity: usize,
    /// Registered at the first event, so that a bulkhead can be built before the recorder is installed.
    handles: OnceLock<Handles>,
}

struct Handles {
    admitted: Counter,
    refused: [Counter; REASONS.len()],
    anonymous: Counter,
    capacity: Gauge,
    in_use: Gauge,
    queue_depth: Gauge,
    wait: Histogram,
}

impl Metrics {
    pub(crate) fn new(name: &str, capacity: usize) -> Self {
        Self { name: name.to_owned(), first_capacity: capacity, handles: OnceLock::new() }
    }

    #[inline(always)]
    pub(crate) fn record(&self, event: Event) {
        let handles = self.handles.get_or_init(|| self.register());
        match event {
            Event::Admitted { weight } => {
                handles.admitted.increment(1);
                handles.in_use.increment(weight as f64);
            }
            Event::Released { weight } => handles.in_use.decrement(weight as f64),
            Event::Refused(reason) => {
                if let Some(index) = REASONS.iter().position(|&known| known == reason) {
                    handles.refused[index].increment(1);
                }
            }
            Event::Anonymous => handles.anonymous.increment(1),
            Event::Queued => handles.queue_depth.increment(1),
            Event::Dequeued { since } => {
                handles.queue_depth.decrement(1);
                handles.wait.record(since.elapsed());
            }
            Event::Resized { max_concurrent } => handles.capacity.set(max_concurrent as f64),
        }
    }

    #[cold]
    fn register(&self) -> Handles {
        describe_counter!(DECISIONS, "Calls admitted, and calls refused for each reason.");
        describe_counter!(HELD_TOO_LONG, "Admitted calls that max_hold ended.");
        describe_counter!(ANONYMOUS, "Requests without a key.");
        describe_gauge!(CAPACITY, "Permits that can be in use at once.");
        describe_gauge!(IN_USE, "Permits in use.");
        describe_gauge!(QUEUE_DEPTH, "Calls waiting for a permit.");
        describe_histogram!(
            WAIT,
            Unit::Seconds,
            "Time in the queue, of the calls that entered it."
        );

        let label = [("bulkhead", self.name.clone())];
        let decisions = |outcome: &'static str| counter!(DECISIONS, "bulkhead" => self.name.clone(), "outcome" => outcome);
        let capacity = gauge!(CAPACITY, &label);
        capacity.set(self.first_capacity as f64);
        Handles {
            admitted: decisions("admitted"),
            // A call that is ended has had its decision already.
            refused: REASONS.map(|reason| match reason {
                Reason::HeldTooLong => counter!(HELD_TOO_LONG, &label),
                reason => decisions(reason.as_str()),
            }),
            anonymous: counter!(ANONYMOUS, &label),
            capacity,
            in_use: gauge!(IN_USE, &label),
            queue_depth: gauge!(QUEUE_DEPTH, &label),
            wait: histogram!(WAIT, &label),
        }
    }
}
