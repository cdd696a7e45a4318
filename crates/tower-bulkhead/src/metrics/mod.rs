//! A bulkhead's numbers, reported through the `metrics` crate.
//!
//! Refusals and wait times are recorded as they happen. The gauges and the count of admissions are
//! sampled, because updating them would cost a call more than all the rest of the bulkhead does.

mod sampler;

use std::{
    iter,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};

use crate::{
    Bulkhead, Reason,
    bulkhead::Shared,
    permits::Permits,
    stats::{Event, REASONS, index_of},
};

const DECISIONS: &str = "bulkhead_decisions_total";
const HELD_TOO_LONG: &str = "bulkhead_held_too_long_total";
const ANONYMOUS: &str = "bulkhead_anonymous_requests_total";
const CAPACITY: &str = "bulkhead_capacity";
const IN_USE: &str = "bulkhead_permits_in_use";
const QUEUE_DEPTH: &str = "bulkhead_queue_depth";
const WAIT: &str = "bulkhead_wait_seconds";

/// Registered at first use, so that a bulkhead can be built before the recorder is installed.
#[derive(Default)]
pub(crate) struct Metrics(OnceLock<Handles>);

struct Handles {
    admitted: Counter,
    /// How many admissions the counter has been told of. Bulkheads of one name share the counter.
    reported: AtomicU64,
    refused: [Counter; REASONS.len()],
    anonymous: Counter,
    /// In the order of the scheduler's `levels`.
    levels: [Gauge; 3],
    wait: Histogram,
}

#[inline(always)]
pub(crate) fn record(bulkhead: &Bulkhead, event: Event) {
    let handles = handles(bulkhead);
    match event {
        // It has registered the handles, and the sampler does the counting.
        Event::Admitted => {}
        Event::Refused(reason) => {
            if let Some(index) = index_of(reason) {
                handles.refused[index].increment(1);
            }
        }
        Event::Anonymous => handles.anonymous.increment(1),
        Event::Dequeued { since } => handles.wait.record(since.elapsed()),
    }
}

pub(crate) fn sample(bulkhead: &Bulkhead) {
    handles(bulkhead).sample(bulkhead.permits());
}

impl Handles {
    fn sample(&self, permits: &Permits) {
        // Under the lock, so that an older sample cannot follow a newer one.
        permits.locked(|scheduler| {
            let (admitted, levels) = (scheduler.admitted(), scheduler.levels());
            self.admitted.increment(admitted - self.reported.swap(admitted, Relaxed));
            iter::zip(&self.levels, levels).for_each(|(gauge, level)| gauge.set(level as f64));
        });
    }
}

#[inline(always)]
fn handles(bulkhead: &Bulkhead) -> &Handles {
    bulkhead.0.metrics.0.get_or_init(|| register(bulkhead))
}

#[cold]
fn register(bulkhead: &Bulkhead) -> Handles {
    describe_counter!(DECISIONS, "Calls admitted, and calls refused for each reason.");
    describe_counter!(HELD_TOO_LONG, "Admitted calls that max_hold ended.");
    describe_counter!(ANONYMOUS, "Requests without a key.");
    describe_gauge!(CAPACITY, "Permits that can be in use at once.");
    describe_gauge!(IN_USE, "Permits in use.");
    describe_gauge!(QUEUE_DEPTH, "Calls waiting for a permit.");
    describe_histogram!(WAIT, Unit::Seconds, "Time in the queue, of the calls that entered it.");

    let name = || bulkhead.name().to_owned();
    let decisions =
        |outcome: &'static str| counter!(DECISIONS, "bulkhead" => name(), "outcome" => outcome);
    let handles = Handles {
        admitted: decisions("admitted"),
        reported: AtomicU64::new(0),
        // A call that is ended has had its decision already.
        refused: REASONS.map(|reason| match reason {
            Reason::HeldTooLong => counter!(HELD_TOO_LONG, "bulkhead" => name()),
            reason => decisions(reason.as_str()),
        }),
        anonymous: counter!(ANONYMOUS, "bulkhead" => name()),
        levels: [CAPACITY, IN_USE, QUEUE_DEPTH].map(|level| gauge!(level, "bulkhead" => name())),
        wait: histogram!(WAIT, "bulkhead" => name()),
    };
    sampler::watch(bulkhead);
    handles
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(handles) = self.metrics.0.get() {
            handles.sample(&self.permits);
            handles.levels.iter().for_each(|gauge| gauge.set(0));
        }
    }
}
