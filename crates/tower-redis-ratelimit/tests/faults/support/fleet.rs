//! One limit, as several instances enforce it.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use futures_util::future::join_all;
use harness::{Cluster, Redis, eventually};
use tower_redis_ratelimit::Algorithm::{self, FixedWindow, SlidingLog, SlidingWindow, TokenBucket};
use tower_redis_ratelimit::{
    FailurePolicy, Outcome, Quota, Quotas, RateLimiter, RateLimiterBuilder, RedisStore, Source,
};

use super::{LIMIT, POLICIES, WINDOW};

/// A way to count.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Variant {
    pub(crate) algorithm: Algorithm,
    pub(crate) leased: bool,
    pub(crate) shards: usize,
}

impl Variant {
    pub(crate) const PLAIN: [Self; 4] = [
        Self::new(SlidingWindow, false, 1),
        Self::new(SlidingLog, false, 1),
        Self::new(TokenBucket, false, 1),
        Self::new(FixedWindow, false, 1),
    ];

    pub(crate) const TUNED: [Self; 7] = [
        Self::new(SlidingWindow, true, 1),
        Self::new(TokenBucket, true, 1),
        Self::new(FixedWindow, true, 1),
        Self::new(SlidingLog, false, 4),
        Self::new(FixedWindow, false, 4),
        Self::new(SlidingWindow, true, 4),
        Self::new(TokenBucket, true, 4),
    ];

    const fn new(algorithm: Algorithm, leased: bool, shards: usize) -> Self {
        Self { algorithm, leased, shards }
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::PLAIN.into_iter().chain(Self::TUNED)
    }

    /// Every algorithm under every policy, and leases and shards under the policies in turn.
    pub(crate) fn with_policies() -> impl Iterator<Item = (Self, FailurePolicy)> {
        let plain =
            Self::PLAIN.into_iter().flat_map(|plain| POLICIES.map(|policy| (plain, policy)));
        plain.chain(Self::TUNED.into_iter().zip(POLICIES.into_iter().cycle()))
    }

    pub(crate) fn is_plain(self) -> bool {
        !self.leased && self.shards == 1
    }
}

/// A decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Seen {
    pub(crate) outcome: Outcome,
    pub(crate) source: Source,
}

impl Seen {
    pub(crate) fn is_admitted(self) -> bool {
        self.outcome == Outcome::Admitted
    }

    pub(crate) fn is_by_policy(self) -> bool {
        matches!(self.source, Source::Policy(_))
    }

    /// Admitted with Redis's consent.
    pub(crate) fn is_granted(self) -> bool {
        self.is_admitted() && !self.is_by_policy()
    }
}

thread_local! {
    /// The callback runs in the poll that ends a check, so the checking task finds its own here.
    static DECIDED: Cell<Option<Seen>> = const { Cell::new(None) };
}

/// Checks one request on one of a fleet's instances.
pub(crate) async fn ask(instance: &RateLimiter, key: &str) -> Seen {
    let admitted = instance.check(key).await.is_ok();
    let seen = DECIDED.take().expect("every decision is reported");
    assert_eq!(seen.is_admitted(), admitted);
    seen
}

/// Runs `test` on all the fleets side by side.
pub(crate) async fn each<T>(fleets: &[Fleet], test: impl AsyncFn(&Fleet) -> T) -> Vec<T> {
    join_all(fleets.iter().map(|fleet| Box::pin(test(fleet)))).await
}

#[derive(Clone)]
pub(crate) struct Fleet {
    pub(crate) variant: Variant,
    pub(crate) policy: FailurePolicy,
    pub(crate) instances: Vec<RateLimiter>,
}

impl Fleet {
    pub(crate) fn new(stores: &[RedisStore], variant: Variant, policy: FailurePolicy) -> Self {
        Self::with(stores, variant, policy, |builder| builder)
    }

    pub(crate) fn with(
        stores: &[RedisStore],
        variant: Variant,
        policy: FailurePolicy,
        adjust: impl Fn(RateLimiterBuilder) -> RateLimiterBuilder,
    ) -> Self {
        let Variant { algorithm, leased, shards } = variant;
        let lease = if leased { "leased" } else { "exact" };
        let mut builder = RateLimiter::builder(format!("{algorithm}.{lease}.{shards}.{policy}"))
            .quota(Quota::new(LIMIT, WINDOW))
            .algorithm(algorithm)
            .shards(shards)
            .on_store_failure(policy)
            .on_decision(|d| DECIDED.set(Some(Seen { outcome: d.outcome(), source: d.source() })));
        if leased {
            builder = builder.lease(Duration::from_millis(250));
        }
        let build = |store: &RedisStore| adjust(builder.clone()).build(store.clone()).unwrap();
        Self { variant, policy, instances: stores.iter().map(build).collect() }
    }

    /// Every variant.
    pub(crate) fn all(stores: &[RedisStore], policy: FailurePolicy) -> Vec<Self> {
        Variant::all().map(|variant| Self::new(stores, variant, policy)).collect()
    }

    /// The four algorithms, without leases or shards.
    pub(crate) fn plain(stores: &[RedisStore], policy: FailurePolicy) -> Vec<Self> {
        Variant::PLAIN.map(|variant| Self::new(stores, variant, policy)).into()
    }

    pub(crate) fn of_every_policy(stores: &[RedisStore]) -> Vec<Self> {
        Variant::with_policies()
            .map(|(variant, policy)| Self::new(stores, variant, policy))
            .collect()
    }

    /// The same instances under another quota.
    pub(crate) fn limited_to(&self, limit: u64, window: Duration) -> Self {
        let quotas = Quotas::new([Quota::new(limit, window)]).unwrap();
        let instances = self.instances.iter().map(|one| one.with_quotas(quotas.clone())).collect();
        Self { instances, ..*self }
    }

    /// One of the instances, alone.
    pub(crate) fn only(&self, instance: usize) -> Self {
        Self { instances: vec![self.instances[instance].clone()], ..*self }
    }

    /// The name of a key's record, or what the names of its shards start with.
    pub(crate) fn record(&self, key: &str) -> String {
        let kind: String = self.variant.algorithm.to_string().split('-').map(|w| &w[..1]).collect();
        format!("rl:1:{kind}:{self}:text:{key}")
    }

    /// A key that starts with `stem`, and whose record or first shard is on `node`.
    pub(crate) fn key_on(&self, cluster: &Cluster, node: &Redis, stem: &str) -> String {
        let is_there = |key: &String| cluster.primary_of(&self.record(key)).port() == node.port();
        (0..).map(|number| format!("{stem}{number}")).find(is_there).unwrap()
    }

    /// Sends requests one at a time, to each instance in turn.
    pub(crate) async fn round_robin(&self, key: &str, requests: u64) -> Vec<Seen> {
        let mut all = Vec::new();
        for instance in self.instances.iter().cycle().take(requests as usize) {
            all.push(ask(instance, key).await);
        }
        all
    }

    /// As `round_robin`, for requests that Redis must grant.
    pub(crate) async fn spend(&self, key: &str, requests: u64) {
        let all = self.round_robin(key, requests).await;
        assert!(all.iter().all(|seen| seen.is_granted()), "{self} on {key}: {all:?}");
    }

    /// Sends this many requests to every instance, all at once.
    pub(crate) async fn burst(&self, key: &str, requests: u64) -> Vec<Seen> {
        let instances =
            self.instances.iter().cycle().take(self.instances.len() * requests as usize);
        join_all(instances.map(|instance| ask(instance, key))).await
    }

    /// Asserts that bursts on every instance get exactly `remaining`. It waits for tokens that are
    /// out on lease. Gives up, with `false`, if the failure policy had a say.
    pub(crate) async fn try_exhaust(&self, key: &str, remaining: u64) -> bool {
        let (mut granted, mut by_policy) = (0, false);
        eventually(&format!("{self} grants {remaining} to {key}"), async || {
            let (all, was_spent) = (self.burst(key, 10).await, granted == remaining);
            granted += all.iter().filter(|seen| seen.is_granted()).count() as u64;
            assert!(granted <= remaining, "{self} granted {key} {granted} of {remaining}");
            by_policy = all.iter().any(|seen| seen.is_by_policy());
            was_spent || by_policy
        })
        .await;
        !by_policy
    }

    pub(crate) async fn exhaust(&self, key: &str, remaining: u64) {
        assert!(self.try_exhaust(key, remaining).await, "{self} got no answer on {key}");
    }

    /// Keeps `key` busy until leases serve it, and returns how many requests that took.
    pub(crate) async fn take_leases(&self, key: &str) -> u64 {
        let mut granted = 0;
        eventually("requests are served from leases", async || {
            let all = self.burst(key, 40).await;
            granted += all.iter().filter(|seen| seen.is_granted()).count() as u64;
            all.iter().any(|seen| seen.source == Source::Lease)
        })
        .await;
        granted
    }

    /// Has every instance hear from Redis that `key` is spent, however short the deadline.
    pub(crate) async fn learn_that_spent(&self, key: &str) {
        for instance in &self.instances {
            eventually("the key is spent", async || instance.raise(key, LIMIT).await.is_ok()).await;
            assert_eq!(ask(instance, key).await.outcome, Outcome::OverQuota, "{self}");
        }
    }

    /// Returns leases, and waits for refunds and settlements.
    pub(crate) async fn flush(&self) {
        for instance in &self.instances {
            instance.shutdown().await.unwrap();
        }
    }

    /// What Redis has charged to `key`.
    pub(crate) async fn used(&self, key: &str) -> u64 {
        self.instances[0].peek(key).await.unwrap().usage()[0].used()
    }
}

impl fmt::Display for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.instances[0].name())
    }
}
