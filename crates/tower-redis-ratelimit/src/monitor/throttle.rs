//! Keeps a lasting problem from flooding the log.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::clock::{Clock, SECOND};

const INTERVAL: u64 = 10 * SECOND;

#[derive(Debug)]
pub(crate) struct Throttle {
    clock: Clock,
    next: AtomicU64,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { clock: Clock::start(), next: AtomicU64::new(0) }
    }
}

impl Throttle {
    /// True the first time, and then once in ten seconds.
    pub(crate) fn is_due(&self) -> bool {
        let now = self.clock.now();
        let renew = |next| (now >= next).then_some(now + INTERVAL);
        self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, renew).is_ok()
    }
}
