//! The least that a call to Redis costs, made in the two usual ways.

use std::sync::Arc;

use deadpool_redis::{Config, Pool, PoolConfig, Runtime};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, IntoConnectionInfo, Script};

use super::{Limit, PATIENCE, POOL_SIZE, Setup};
use crate::caller::{Decide, Instance};

/// The cheapest script that limits anything, so that the baseline is a hard one.
const COUNT: &str = "
    local count = redis.call('INCR', KEYS[1])
    if count == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
    return count";

/// A client with TCP_NODELAY, which ours sets and the redis crate does not.
pub(super) fn client(setup: &Setup) -> Client {
    let info = setup.url().into_connection_info().expect("a valid URL");
    Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true))).expect("a client")
}

pub(super) async fn incr(setup: &Setup) -> Instance {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(PATIENCE))
        .set_response_timeout(None);
    let connection = client(setup).get_multiplexed_async_connection_with_config(&config).await;
    let connection = connection.expect("Redis answers");
    Instance::new(Incr { connection, limit: setup.limit, keys: setup.keys(|key| key) })
}

#[derive(Clone)]
struct Incr {
    connection: MultiplexedConnection,
    limit: Limit,
    keys: Arc<[String]>,
}

impl Decide for Incr {
    async fn decide(&mut self, key: usize) -> bool {
        let count = redis::cmd("INCR").arg(&self.keys[key]).query_async(&mut self.connection).await;
        count.map(|count: u32| count <= self.limit.requests).expect("Redis answers")
    }
}

pub(super) fn pool_and_script(setup: &Setup) -> Instance {
    let config = Config { pool: Some(PoolConfig::new(POOL_SIZE)), ..Config::from_url(setup.url()) };
    Instance::new(PoolAndScript {
        pool: config.create_pool(Some(Runtime::Tokio1)).expect("a valid pool"),
        script: Script::new(COUNT),
        limit: setup.limit,
        keys: setup.keys(|key| key),
    })
}

#[derive(Clone)]
struct PoolAndScript {
    pool: Pool,
    script: Script,
    limit: Limit,
    keys: Arc<[String]>,
}

impl Decide for PoolAndScript {
    async fn decide(&mut self, key: usize) -> bool {
        let mut connection = self.pool.get().await.expect("Redis answers");
        let mut call = self.script.key(&self.keys[key]);
        let count = call.arg(self.limit.window.as_secs()).invoke_async(&mut connection).await;
        count.map(|count: u32| count <= self.limit.requests).expect("Redis answers")
    }
}
