//! Slots that must stay although time passes or Redis forgets, and slots that must not.

use std::sync::atomic::AtomicU64;
use std::time::SystemTime;

use super::*;

#[tokio::test]
async fn a_call_that_outlasts_the_expiry_keeps_its_slot() {
    let redis = Redis::start();
    // Both instances read one clock, which moves only once the holder has renewed.
    let millis = Arc::new(AtomicU64::new(1_000_000));
    let instance = async || {
        let millis = Arc::clone(&millis);
        let clock =
            move || SystemTime::UNIX_EPOCH + Duration::from_millis(millis.load(Ordering::SeqCst));
        let store = connected(RedisStore::builder(redis.url()).clock(clock)).await;
        sized(1).expiry(Duration::from_secs(4)).build(store).unwrap()
    };
    let (holder, other) = (instance().await, instance().await);
    let _held = take(&holder, 1).await;

    for _ in 0..3 {
        let expires = millis.fetch_add(3000, Ordering::SeqCst) + 3000 + 4000;
        eventually("the slot is renewed", async || {
            let record = redis.run::<Option<String>>(&["GET", RECORD]);
            record.is_some_and(|record| record.ends_with(&format!(" 1 {expires}\n")))
        })
        .await;
        assert_eq!(refusal(&other).await, Reason::Full);
    }
}

#[tokio::test]
async fn a_vanished_instances_slots_return_while_the_living_keep_theirs() {
    let redis = Redis::start();
    let survivor = instance(&redis, 3).await;
    let _held = take(&survivor, 1).await;

    let url = redis.url();
    let crash = std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let builder = sized(3).expiry(Duration::from_millis(300));
            std::mem::forget(take(&builder.build(store_at(url).await).unwrap(), 2).await);
        });
    });
    crash.join().unwrap();
    assert_eq!(booked(&redis), 3);

    let newcomer = instance(&redis, 3).await;
    eventually("two slots are free", async || !take(&newcomer, 1).await.is_empty()).await;
    assert_eq!(take(&newcomer, 3).await.len(), 2);
}

#[tokio::test]
async fn an_empty_restart_is_repaired_without_waiting_for_a_renewal() {
    let redis = Redis::start();
    let (first, second) = (instance(&redis, 3).await, instance(&redis, 3).await);
    let _held = (take(&first, 2).await, take(&second, 1).await);

    redis.restart();
    comes_to_book(&redis, 3).await;
    assert_eq!(refusal(&instance(&redis, 3).await).await, Reason::Full);
}

#[tokio::test]
async fn an_evicted_record_returns_with_the_next_renewal() {
    let redis = Redis::start();
    let store = store_at(redis.url()).await;
    let bulkhead = sized(2).expiry(Duration::from_secs(1)).build(store).unwrap();
    let _held = take(&bulkhead, 2).await;

    redis.run::<()>(&["FLUSHALL"]);
    comes_to_book(&redis, 2).await;
}

#[cfg(feature = "sentinel")]
#[tokio::test(flavor = "multi_thread")]
async fn a_sentinel_failover_that_loses_the_slots_is_repaired() {
    use harness::Sentinel;

    let sentinel = Sentinel::start();
    let store = || connected(RedisStore::sentinel_builder(sentinel.urls(), Sentinel::PRIMARY_NAME));
    let holder = sized(2).build(store().await).unwrap();
    sentinel.hold_replica_behind();
    let held = take(&holder, 2).await;
    assert_eq!(booked(sentinel.primary()), 2);

    let successor = sentinel.kill_primary();
    comes_to_book(successor, 2).await;
    assert_eq!(refusal(&sized(2).build(store().await).unwrap()).await, Reason::Full);
    drop(held);
    comes_to_book(successor, 0).await;
}

#[cfg(feature = "cluster")]
#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_failover_that_loses_the_slots_is_repaired() {
    let cluster = harness::Cluster::start_with_replicas();
    let store = || connected(RedisStore::cluster_builder(cluster.urls()));
    let holder = sized(2).build(store().await).unwrap();
    let primary = cluster.primary_of(RECORD);
    let replica = cluster.replica_of(primary);
    cluster.hold_replica_behind(primary);
    let _held = take(&holder, 2).await;
    assert_eq!((booked(primary), replica.run::<u64>(&["DBSIZE"])), (2, 0));

    comes_to_book(cluster.kill_primary(primary), 2).await;
    assert_eq!(refusal(&sized(2).build(store().await).unwrap()).await, Reason::Full);
}
