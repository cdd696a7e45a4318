//! A burst on each side of a window's boundary.

use std::slice;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};
use tower_redis_ratelimit::{Algorithm, Quota, RateLimiter, Store};

use crate::scene::{Scene, admitted};

const QUOTA: Quota = Quota::per_second(100);
const BURST: usize = 100;
const LEAD: Duration = Duration::from_millis(200);
const ATTEMPTS: usize = 20;

pub(crate) async fn run(store: &Store) -> anyhow::Result<Scene<4>> {
    let algorithms = [Algorithm::FixedWindow, Algorithm::SlidingWindow];
    let build =
        |algorithm| RateLimiter::builder("burst").quota(QUOTA).algorithm(algorithm).build(store);
    let limiters = [build(algorithms[0])?, build(algorithms[1])?];

    // A busy machine can miss the moment, and then the figures would show nothing.
    for attempt in 0..ATTEMPTS {
        let key = format!("client-{attempt}");
        let burst =
            || join_all(limiters.iter().map(|one| admitted(slice::from_ref(one), &key, BURST)));
        let (earliest, latest) = next_boundary(&limiters[0]).await?;

        sleep_until(earliest - LEAD).await;
        let start = Instant::now();
        let before = burst().await;
        let in_time = Instant::now() < earliest;
        sleep_until(latest).await;
        let after = burst().await;
        let span = start.elapsed();
        if !in_time || span >= QUOTA.window() {
            continue;
        }

        let mut scene = Scene::new(
            "A sliding window has no boundary to burst across",
            &format!(
                "A client with {QUOTA} sends {BURST} requests just before a second turns, \
                 and {BURST} just after."
            ),
            ["Algorithm", "before", "after", &format!("admitted in {} ms", span.as_millis())],
        );
        for (index, algorithm) in algorithms.iter().enumerate() {
            scene.row([algorithm, &before[index], &after[index], &(before[index] + after[index])]);
        }
        return Ok(scene);
    }
    bail!("this machine or its Redis is too slow to send {BURST} requests in {LEAD:?}")
}

/// The times between which a fixed window ends, at least `LEAD` from now. The store's clock decides.
async fn next_boundary(fixed: &RateLimiter) -> anyhow::Result<(Instant, Instant)> {
    loop {
        fixed.raise("clock", 1).await?;
        let asked = Instant::now();
        let standing = fixed.peek("clock").await?;
        let left = standing.usage().first().context("the limiter has a quota")?.full_in();
        if left > LEAD {
            return Ok((asked + left, Instant::now() + left + Duration::from_millis(5)));
        }
        tokio::time::sleep(left).await;
    }
}
