//! Measures waits in a way that a busy machine cannot lengthen.

use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::time::sleep;

const TICK: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Waited {
    /// The sleeps that ended meanwhile, one after another. However long this process stalls, that
    /// counts as one of them, so tests assert on this.
    pub(crate) awake: Duration,
    /// By the clock, for the record.
    pub(crate) wall: Duration,
}

impl Waited {
    pub(crate) fn max(self, other: Self) -> Self {
        Self { awake: self.awake.max(other.awake), wall: self.wall.max(other.wall) }
    }

    /// Allows for the grace that a late reply gets, on each of four shards.
    #[track_caller]
    pub(crate) fn assert_within_one(self, deadline: Duration) {
        assert!(self.awake <= deadline + Duration::from_millis(150), "{self:?} for {deadline:?}");
    }
}

pub(crate) async fn timed<T>(work: impl Future<Output = T>) -> (T, Waited) {
    let (mut work, start, mut awake) = (pin!(work), Instant::now(), Duration::ZERO);
    loop {
        tokio::select! {
            biased;
            done = &mut work => return (done, Waited { awake, wall: start.elapsed() }),
            () = sleep(TICK) => awake += TICK,
        }
    }
}
