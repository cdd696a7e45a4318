//! The failure policies.

use harness::{Direction, Port, Proxy};

use super::*;
use crate::{FleetBulkheadSettings, MemoryStore};

/// An embedded store and a Redis, neither of which answers.
fn dead_stores(port: &Port) -> [Store; 2] {
    let memory = MemoryStore::new();
    memory.set_available(false);
    let redis = RedisStore::open(format!("redis://127.0.0.1:{}", port.number())).unwrap();
    [memory.into(), redis.into()]
}

#[tokio::test]
async fn each_policy_admits_what_it_promises() {
    let port = Port::reserve();
    for store in dead_stores(&port) {
        for (policy, instances, admitted, then) in [
            (FailurePolicy::Allow, 3, 7, Reason::Full),
            (FailurePolicy::Local, 1, 7, Reason::Full),
            (FailurePolicy::Local, 3, 2, Reason::StoreUnavailable),
            (FailurePolicy::Local, 50, 1, Reason::StoreUnavailable),
            (FailurePolicy::Refuse, 1, 0, Reason::StoreUnavailable),
        ] {
            let bulkhead = sized(7).on_store_failure(policy).build(&store).unwrap();
            bulkhead.apply(&FleetBulkheadSettings { instances, ..bulkhead.settings() }).unwrap();
            let held = take(&bulkhead, 20).await;
            assert_eq!((held.len(), refusal(&bulkhead).await), (admitted, then), "{policy}");
            assert!(bulkhead.snapshot().decided_by_policy() >= admitted as u64);
            drop(held);
            comes_to_rest(&bulkhead).await;
        }
    }
}

#[tokio::test]
async fn a_frozen_redis_is_a_503_and_never_a_429() {
    let redis = Redis::start();
    let store = RedisStore::builder(redis.url()).timeout(Duration::from_millis(100));
    let bulkhead = sized(1).build(store.build().unwrap()).unwrap();
    eventually("a call passes", async || bulkhead.acquire("warm-up").await.is_ok()).await;

    redis.freeze();
    let refusal = bulkhead.acquire("acme").await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::StoreUnavailable);

    redis.thaw();
    comes_to_rest(&bulkhead).await;
    eventually("the late grant is gone", async || redis.run::<u64>(&["DBSIZE"]) == 0).await;
}

#[tokio::test]
async fn calls_admitted_in_an_outage_count_once_redis_is_back() {
    let redis = Redis::start();
    redis.kill();
    let store = RedisStore::builder(redis.url()).timeout(PATIENT).build().unwrap();
    let bulkhead = sized(3).on_store_failure(FailurePolicy::Allow).build(store).unwrap();
    let _held = take(&bulkhead, 2).await;

    redis.restart();
    comes_to_book(&redis, 2).await;
    assert_eq!(take(&instance(&redis, 3).await, 3).await.len(), 1);
}

#[tokio::test]
async fn a_grant_whose_reply_was_lost_is_taken_back() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let bulkhead = sized(3).build(store_at(proxy.url()).await).unwrap();
    let _held = take(&bulkhead, 1).await;

    proxy.swallow(Direction::Replies);
    let lose_the_reply = async {
        comes_to_book(&redis, 3).await;
        proxy.heal();
        proxy.cut();
    };
    assert!(tokio::join!(take(&bulkhead, 2), lose_the_reply).0.is_empty());
    comes_to_book(&redis, 1).await;
}

#[tokio::test]
async fn a_full_queue_is_bounded_and_does_not_fail_open() {
    let redis = Redis::start();
    let store = connected(RedisStore::builder(redis.url()).max_queued(4)).await;
    let builder = sized(100).on_store_failure(FailurePolicy::Allow).instances(10);
    let bulkhead = builder.build(store).unwrap();
    let held = take(&bulkhead, 50).await;
    assert_eq!(held.len(), 4 + 10, "four from Redis, and this instance's share");
    comes_to_book(&redis, 14).await;
}

#[tokio::test]
async fn shutdown_reports_releases_that_redis_never_heard_of() {
    let redis = Redis::start();
    let store = RedisStore::builder(redis.url()).timeout(Duration::from_millis(500));
    let bulkhead = sized(1).build(store.build().unwrap()).unwrap();
    let mut held = Vec::new();
    eventually("a call passes", async || {
        held = take(&bulkhead, 1).await;
        !held.is_empty()
    })
    .await;

    redis.kill();
    drop(held);
    let error = bulkhead.shutdown().await.unwrap_err().to_string();
    assert!(error.contains("did not confirm") && error.contains("within 1h"), "{error}");
}

#[tokio::test]
async fn releases_that_cannot_be_sent_are_forgotten_when_they_expire() {
    let redis = Redis::start();
    let store = store_at(redis.url()).await;
    let bulkhead = sized(1).expiry(Duration::from_millis(200)).build(store).unwrap();
    let held = take(&bulkhead, 1).await;
    assert_eq!(held.len(), 1);
    redis.kill();
    drop(held);
    comes_to_rest(&bulkhead).await;
}
