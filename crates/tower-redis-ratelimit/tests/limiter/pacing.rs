//! Waiting for a turn.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;
use tower_redis_ratelimit::Algorithm::TokenBucket;
use tower_redis_ratelimit::RateLimiter;

use crate::world::{ALGORITHMS, World, everywhere, ms, secs};

/// Starts `count` callers in turn on two instances. Each gives the tenth of a second at which it passed.
async fn line_up(
    world: &World,
    quotas: &str,
    max_wait: Duration,
    count: usize,
) -> Vec<JoinHandle<Option<u128>>> {
    let instances: [RateLimiter; 2] =
        [(); 2].map(|()| world.builder(quotas).max_wait(max_wait).build(&world.store).unwrap());
    let (start, mut callers) = (Instant::now(), Vec::new());
    for limiter in instances.into_iter().cycle().take(count) {
        callers.push(tokio::spawn(async move {
            limiter.check("key").await.ok().map(|_| start.elapsed().as_millis() / 100)
        }));
        world.settle().await;
    }
    callers
}

async fn run_out(world: &World, callers: Vec<JoinHandle<Option<u128>>>) -> Vec<Option<u128>> {
    while callers.iter().any(|caller| !caller.is_finished()) {
        world.pass(ms(25)).await;
        world.settle().await;
    }
    futures_util::future::try_join_all(callers).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn callers_go_in_order_of_arrival_up_to_the_longest_wait() {
    everywhere(&ALGORITHMS, async |world| {
        let callers = line_up(world, "2/s", secs(2), 7).await;
        let turns = if world.algorithm == TokenBucket {
            [0, 0, 5, 10, 15, 20]
        } else {
            [0, 0, 10, 10, 20, 20]
        };
        assert_eq!(run_out(world, callers).await, [&turns.map(Some)[..], &[None]].concat());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_block_pauses_callers_that_already_have_a_turn() {
    everywhere(&ALGORITHMS, async |world| {
        let callers = line_up(world, "1/s", secs(10), 3).await;
        world.limiter("1/s").block("key", secs(5)).await.unwrap();
        assert_eq!(run_out(world, callers).await, [0, 50, 60].map(Some));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_a_block_cancels_costs_nothing() {
    everywhere(&ALGORITHMS, async |world| {
        let callers = line_up(world, "1/s, 100/day", secs(10), 3).await;
        let operator = world.limiter("1/s, 100/day");
        operator.block("key", secs(5)).await.unwrap();
        assert_eq!(run_out(world, callers).await, [0, 50, 60].map(Some));
        assert_eq!(operator.peek("key").await.unwrap().usage()[1].used(), 3);
    })
    .await;
}
