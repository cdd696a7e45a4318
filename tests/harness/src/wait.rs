//! Waiting for conditions rather than durations.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Only a failing test waits this long, so it can be generous to a loaded machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

const PAUSE: Duration = Duration::from_millis(5);

/// Polls `condition` until it holds, and panics with `what` after a minute of real time.
///
/// ```
/// # tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
/// let redis = harness::Redis::start();
/// redis.run::<()>(&["SET", "k", "v", "PX", "20"]);
/// harness::eventually("the key expires", async || !redis.run::<bool>(&["EXISTS", "k"])).await;
/// # });
/// ```
pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> bool) {
    eventually_within(PATIENCE, what, condition).await;
}

/// As [`eventually`], with a limit of the caller's choosing.
pub async fn eventually_within(
    limit: Duration,
    what: &str,
    mut condition: impl AsyncFnMut() -> bool,
) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        tokio::time::sleep(PAUSE).await;
    }
}

#[track_caller]
pub(crate) fn block_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
        thread::sleep(PAUSE);
    }
}

/// Runs `work` on another thread, so that a test fails instead of hanging with it.
#[track_caller]
pub(crate) fn block_on<T: Send + 'static>(
    what: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    let Ok(result) = receiver.recv_timeout(PATIENCE) else {
        panic!("waited {PATIENCE:?} in vain until {what}");
    };
    result
}
