//! Time as whole microseconds.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

pub(crate) const SECOND: u64 = 1_000_000;

pub(crate) const fn micros(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(SECOND).saturating_add(duration.subsec_micros() as u64)
}

pub(crate) fn epoch_micros(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, micros)
}

/// Epoch microseconds that never step back, and that follow tokio's paused time.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock {
    started: Instant,
    epoch: u64,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { started: Instant::now(), epoch: epoch_micros(SystemTime::now()) }
    }

    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.epoch + micros(self.started.elapsed())
    }

    /// The instant at which this clock shows `time`.
    pub(crate) fn instant(&self, time: u64) -> Instant {
        self.started + Duration::from_micros(time.saturating_sub(self.epoch))
    }
}
