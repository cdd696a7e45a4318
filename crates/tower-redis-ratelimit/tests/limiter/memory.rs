//! What is particular to the embedded store.

use tower_redis_ratelimit::{Cause, FailurePolicy, MemoryStore, Quota, RateLimiter, Reason};

use crate::world::{ALGORITHMS, admitted};

#[tokio::test(start_paused = true)]
async fn a_flood_of_keys_stays_at_the_cap_and_frees_no_spent_key() {
    let store = MemoryStore::with_capacity(4096);
    let limiter = RateLimiter::builder("api").quota(Quota::per_hour(1)).build(store).unwrap();
    assert_eq!(admitted(&limiter, 2).await, 1);
    for key in 0..1_000_000_u64 {
        limiter.check(key).await.unwrap();
    }
    assert_eq!(limiter.snapshot().keys(), 4096);
    assert_eq!(admitted(&limiter, 1).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_pretended_outage_applies_the_failure_policy() {
    let cases = [
        (FailurePolicy::Allow, 1, 50, None),
        (FailurePolicy::Local, 1, 12, Some(Reason::OverQuota)),
        (FailurePolicy::Local, 4, 3, Some(Reason::StoreUnavailable)),
        (FailurePolicy::Refuse, 1, 0, Some(Reason::StoreUnavailable)),
    ];
    for (algorithm, (policy, instances, pass, then)) in
        ALGORITHMS.into_iter().flat_map(|a| cases.map(|c| (a, c)))
    {
        let store = MemoryStore::new();
        let builder = RateLimiter::builder("api").quota(Quota::per_day(20)).algorithm(algorithm);
        let limiter = builder.on_store_failure(policy).instances(instances).build(&store).unwrap();
        limiter.check_cost("key", 8).await.unwrap();
        limiter.check_cost("spent", 20).await.unwrap();

        store.set_available(false);
        assert_eq!(admitted(&limiter, 50).await, pass, "{algorithm} {policy}");
        assert_eq!(limiter.check("key").await.err().map(|refusal| refusal.reason()), then);
        assert_eq!(limiter.check("spent").await.unwrap_err().reason(), Reason::OverQuota);
        assert_eq!(limiter.peek("key").await.unwrap_err().cause(), Cause::Unavailable);

        store.set_available(true);
        assert_eq!(admitted(&limiter, 50).await, 12);
    }
}
