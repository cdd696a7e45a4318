//! Ten instances with leases on real Redis, against the same traffic decided exactly.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use harness::Redis;
use tower_redis_ratelimit::Algorithm::{self, FixedWindow, SlidingWindow, TokenBucket};
use tower_redis_ratelimit::{Outcome, Quota, RateLimiter, Source};

use crate::world::{World, admitted, ms, remaining, secs};

const LEASING: [Algorithm; 3] = [SlidingWindow, TokenBucket, FixedWindow];
const INSTANCES: usize = 10;
const LIFE: Duration = Duration::from_millis(250);
const WINDOW: Duration = Duration::from_secs(5);
const TICKS_PER_WINDOW: usize = 80;

#[derive(Debug, Clone, Copy)]
enum Traffic {
    Even,
    /// Each instance gets half as much as the one before.
    Skewed,
    /// All of it goes to one instance, and moves on several times a second.
    Hopping,
    /// A window's worth arrives within this many ticks.
    Burst(usize),
}

impl Traffic {
    fn tick(self, rng: &mut Rng, tick: usize, per_window: usize) -> [usize; INSTANCES] {
        let (step, steps) = (
            tick % TICKS_PER_WINDOW,
            if let Self::Burst(ticks) = self { ticks } else { TICKS_PER_WINDOW },
        );
        let sent_before = |step: usize| per_window * step.min(steps) / steps;
        let mut requests = [0; INSTANCES];
        for _ in sent_before(step)..sent_before(step + 1) {
            requests[match self {
                Self::Even | Self::Burst(_) => rng.usize(..INSTANCES),
                Self::Skewed => (rng.u32(..).trailing_zeros() as usize).min(INSTANCES - 1),
                Self::Hopping => tick / 3 % INSTANCES,
            }] += 1;
        }
        requests
    }
}

struct Run {
    /// By tick.
    leased: Vec<usize>,
    exact: usize,
    offered: usize,
    calls: u64,
}

fn leasing(world: &World, quotas: &str) -> RateLimiter {
    world.builder(quotas).lease(LIFE).build(&world.store).unwrap()
}

/// Spends 100 tokens of 1000 in a way that leaves the instance with a lease.
async fn warm_up(world: &World, limiter: &RateLimiter) {
    for count in [25, 25, 50] {
        world.pass(LIFE / 2).await;
        assert_eq!(admitted(limiter, count).await, count);
    }
    world.settle().await;
}

async fn simulate(
    redis: &Redis,
    algorithm: Algorithm,
    traffic: Traffic,
    limit: usize,
    percent: usize,
    windows: usize,
) -> Run {
    let (world, quota) = (World::in_redis(algorithm, redis).await, format!("{limit}/5s"));
    let fleet: Vec<_> = (0..INSTANCES).map(|_| leasing(&world, &quota)).collect();
    let exact = world.limiter(&quota);
    let (mut rng, ticks, calls_before) =
        (Rng::with_seed(7), windows * TICKS_PER_WINDOW, redis.script_calls());
    let mut run = Run { leased: Vec::new(), exact: 0, offered: 0, calls: 0 };
    for tick in 0..ticks {
        let requests = traffic.tick(&mut rng, tick, limit * percent / 100);
        let passed =
            join_all(fleet.iter().zip(requests).map(|(limiter, count)| admitted(limiter, count)))
                .await;
        run.leased.push(passed.iter().sum());
        // The exact limiter would admit as many as remain, and is charged for them at once.
        let offered: usize = requests.iter().sum();
        let fit = offered.min(exact.peek("exact").await.unwrap().remaining().unwrap() as usize);
        exact.check_cost("exact", fit as u64).await.unwrap();
        (run.exact, run.offered) = (run.exact + fit, run.offered + offered);
        world.pass(WINDOW / TICKS_PER_WINDOW as u32).await;
    }
    // Each tick made two calls for the exact limiter, and two to pass the time.
    run.calls = redis.script_calls() - calls_before - 4 * ticks as u64;
    assert_within_promise(algorithm, limit, &run.leased);
    run
}

fn assert_within_promise(algorithm: Algorithm, limit: usize, by_tick: &[usize]) {
    let most = |spans: &mut dyn Iterator<Item = &[usize]>| {
        spans.map(|span| span.iter().sum()).max().unwrap()
    };
    let peak: usize = match algorithm {
        SlidingWindow => most(&mut by_tick.windows(TICKS_PER_WINDOW)),
        FixedWindow => most(&mut by_tick.chunks(TICKS_PER_WINDOW)),
        _ => {
            let levels = by_tick.iter().scan(0, |level: &mut usize, count| {
                *level = level.saturating_sub(limit) + count * TICKS_PER_WINDOW;
                Some(level.div_ceil(TICKS_PER_WINDOW))
            });
            levels.max().unwrap()
        }
    };
    assert!(peak <= limit, "{algorithm} reached {peak} of {limit}");
}

async fn admits_what_exact_does(algorithm: Algorithm) {
    let redis = Redis::start();
    for traffic in
        [Traffic::Even, Traffic::Skewed, Traffic::Hopping, Traffic::Burst(1), Traffic::Burst(9)]
    {
        for percent in [50, 100, 500] {
            // Half of this limit, spread evenly, still keeps each instance busy enough to lease.
            let run = simulate(&redis, algorithm, traffic, 5000, percent, 5).await;
            let leased: usize = run.leased.iter().sum();
            eprintln!(
                "{algorithm} {traffic:?} {percent}%: {leased} of {} in {} calls",
                run.exact, run.calls
            );
            assert!(leased * 100 >= run.exact * 99);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_leased_sliding_window_admits_what_an_exact_one_does() {
    admits_what_exact_does(SlidingWindow).await;
}

#[tokio::test(start_paused = true)]
async fn a_leased_token_bucket_admits_what_an_exact_one_does() {
    admits_what_exact_does(TokenBucket).await;
}

#[tokio::test(start_paused = true)]
async fn a_leased_fixed_window_admits_what_an_exact_one_does() {
    admits_what_exact_does(FixedWindow).await;
}

#[tokio::test(start_paused = true)]
async fn a_busy_key_under_its_limit_is_never_refused_and_seldom_calls_redis() {
    let redis = Redis::start();
    for (algorithm, percent) in
        LEASING.into_iter().flat_map(|algorithm| [(algorithm, 50), (algorithm, 90)])
    {
        let run = simulate(&redis, algorithm, Traffic::Even, 25_000, percent, 3).await;
        eprintln!("{algorithm} {percent}%: {} calls for {} requests", run.calls, run.offered);
        assert_eq!(run.leased.iter().sum::<usize>(), run.offered);
        assert!(run.calls * 100 <= 5 * run.offered as u64);
    }
}

#[tokio::test(start_paused = true)]
async fn stranded_tokens_are_usable_again_within_two_lives() {
    let redis = Redis::start();
    for algorithm in LEASING {
        let world = World::in_redis(algorithm, &redis).await;
        let (burst, other) = (leasing(&world, "1000/day"), leasing(&world, "1000/day"));
        warm_up(&world, &burst).await;
        let before = admitted(&other, 1000).await;
        assert!(before < 900, "{algorithm} stranded nothing");
        for _ in 0..2 {
            world.pass(LIFE - ms(1)).await;
        }
        assert_eq!(admitted(&other, 1000).await, 900 - before, "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_with_nine_requests_in_a_life_takes_no_lease() {
    let redis = Redis::start();
    let world = World::in_redis(SlidingWindow, &redis).await;
    let limiter = leasing(&world, "100000/day");
    for spent in 1..=30 {
        limiter.check_cost("key", 100).await.unwrap();
        assert_eq!(remaining(&world.limiter("100000/day")).await, 100_000 - 100 * spent);
        world.pass(LIFE / 9 + ms(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn leases_return_at_shutdown_and_with_the_last_handle() {
    let redis = Redis::start();
    for (algorithm, shut_down) in
        LEASING.into_iter().flat_map(|algorithm| [(algorithm, true), (algorithm, false)])
    {
        let world = World::in_redis(algorithm, &redis).await;
        let (limiter, observer) = (leasing(&world, "1000/day"), world.limiter("1000/day"));
        warm_up(&world, &limiter).await;
        limiter.check_cost("key", 5).await.unwrap().settle(2);
        assert_eq!(limiter.snapshot().decisions(Outcome::Admitted, Source::Lease), 1);
        assert!(remaining(&observer).await < 898);
        if shut_down {
            limiter.shutdown().await.unwrap();
        } else {
            drop(limiter);
            world.settle().await;
        }
        assert_eq!(remaining(&observer).await, 898, "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_receipt_outlives_its_lease_and_a_block_ends_one() {
    let redis = Redis::start();
    for algorithm in LEASING {
        let world = World::in_redis(algorithm, &redis).await;
        let (limiter, operator) = (leasing(&world, "1000/day"), world.limiter("1000/day"));
        warm_up(&world, &limiter).await;
        let receipt = limiter.check("key").await.unwrap();
        assert_eq!(receipt.remaining(), Some(899));
        operator.block("key", secs(60)).await.unwrap();
        world.pass(LIFE).await;
        assert_eq!(admitted(&limiter, 10).await, 0);
        receipt.refund();
        assert_eq!(remaining(&limiter).await, 900, "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn shards_admit_exactly_the_quota_with_and_without_leases() {
    let redis = Redis::start();
    for (algorithm, lease) in
        LEASING.into_iter().flat_map(|algorithm| [(algorithm, true), (algorithm, false)])
    {
        let world = World::in_redis(algorithm, &redis).await;
        let builder = world.builder("1003/day").shards(4);
        let limiter =
            if lease { builder.lease(LIFE) } else { builder }.build(&world.store).unwrap();
        warm_up(&world, &limiter).await;
        assert_eq!(admitted(&limiter, 400).await, 400);
        limiter.check_cost("key", 3).await.unwrap().settle(10);
        limiter.check_cost("key", 3).await.unwrap().refund();
        assert_eq!(limiter.check_cost("key", 252).await.unwrap_err().retry_after(), None);
        world.pass(LIFE).await;
        assert_eq!(remaining(&limiter).await, 493);
        assert_eq!(admitted(&limiter, 2000).await, 493, "{algorithm}");
        assert_eq!(limiter.snapshot().decisions(Outcome::Admitted, Source::Lease) > 0, lease);
        assert_eq!(limiter.reset("key").await.unwrap().remaining(), Some(1003));
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_too_small_for_the_shards_keeps_its_rate_and_burst() {
    let redis = Redis::start();
    let world = World::in_redis(Algorithm::TokenBucket, &redis).await;
    let sharded = world.builder("100/s").shards(4).build(&world.store).unwrap();
    for (quotas, burst, rate) in [("2/s burst 100", 100, 2), ("2/2s burst 3", 3, 2)] {
        let limiter = sharded.with_quotas(quotas.parse().unwrap());
        assert_eq!(admitted(&limiter, 200).await, burst, "{quotas}");
        world.pass(quotas.parse::<Quota>().unwrap().window()).await;
        assert_eq!(admitted(&limiter, 200).await, rate, "{quotas}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_too_small_for_the_shards_takes_the_others_and_its_debts_along() {
    let redis = Redis::start();
    let world = World::in_redis(Algorithm::TokenBucket, &redis).await;
    let sharded = world.builder("100/s").shards(8).build(&world.store).unwrap();
    let limiter = sharded.with_quotas("2/h burst 100, 80/day".parse().unwrap());
    limiter.raise("key", 30).await.unwrap();
    limiter.check("key").await.unwrap().settle(20);
    assert_eq!(admitted(&limiter, 200).await, 30);
}
