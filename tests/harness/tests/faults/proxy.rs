use std::time::{Duration, Instant};

use harness::{Direction, Proxy, Redis, eventually};
use redis::{Connection, RedisResult};

use crate::increment_unanswered;

fn connect(proxy: &Proxy) -> RedisResult<Connection> {
    redis::Client::open(proxy.url())?.get_connection()
}

fn start() -> (Redis, Proxy, Connection) {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let connection = connect(&proxy).unwrap();
    (redis, proxy, connection)
}

fn increment(connection: &mut Connection) -> RedisResult<u64> {
    redis::cmd("INCR").arg("n").query(connection)
}

#[tokio::test]
async fn a_swallowed_reply_is_lost_after_its_command_ran() {
    let (redis, proxy, mut connection) = start();
    proxy.swallow(Direction::Replies);
    increment_unanswered(&mut connection);
    eventually("the reply is swallowed", async || proxy.swallowed() > 0).await;
    assert_eq!(redis.run::<u64>(&["GET", "n"]), 1);

    proxy.heal();
    assert_eq!(increment(&mut connect(&proxy).unwrap()), Ok(2));
    // A later reply must not be taken for the lost one.
    let lost = proxy.swallowed();
    increment_unanswered(&mut connection);
    eventually("the next reply is swallowed too", async || proxy.swallowed() > lost).await;
}

#[tokio::test]
async fn a_swallowed_request_never_runs() {
    let (redis, proxy, mut connection) = start();
    proxy.swallow(Direction::Requests);
    increment_unanswered(&mut connection);
    eventually("the request is swallowed", async || proxy.swallowed() > 0).await;
    assert_eq!(redis.calls("incr"), 0);
}

#[tokio::test]
async fn delayed_traffic_arrives_late_or_when_healed() {
    let (redis, proxy, mut connection) = start();
    proxy.delay(Direction::Replies, Duration::from_millis(80));
    let start = Instant::now();
    assert_eq!(increment(&mut connection), Ok(1));
    assert!(start.elapsed() >= Duration::from_millis(80));

    proxy.delay(Direction::Requests, Duration::from_secs(3600));
    increment_unanswered(&mut connection);
    assert_eq!(redis.calls("incr"), 1);
    proxy.heal();
    eventually("the request arrives", async || redis.calls("incr") == 2).await;
}

#[test]
fn a_cut_closes_old_connections_and_a_refusal_new_ones_too() {
    let (_redis, proxy, mut connection) = start();
    proxy.cut();
    assert!(increment(&mut connection).is_err());
    assert_eq!(increment(&mut connect(&proxy).unwrap()), Ok(1));

    proxy.refuse();
    assert!(connect(&proxy).and_then(|mut connection| increment(&mut connection)).is_err());
    proxy.heal();
    assert_eq!(increment(&mut connect(&proxy).unwrap()), Ok(2));
    assert_eq!(proxy.accepted(), 4);
}
