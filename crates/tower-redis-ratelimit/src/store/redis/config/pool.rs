//! Connection pools that a store can take its connection from.

use std::fmt;

use deadpool_redis::{Connection, Pool, PoolError};
use redis::aio::MultiplexedConnection;

use crate::store::redis::diagnosis;
use crate::store::{Cause, StoreError};

/// A pool that a [`RedisStore`](crate::RedisStore) can take its connection from: a
/// [`deadpool_redis::Pool`].
///
/// The trait is sealed. It exists so that later versions of the pool can be added.
#[diagnostic::on_unimplemented(
    note = "pass a `deadpool_redis::Pool` of version 0.23, or give a URL to `RedisStore::open`",
    note = "for Cluster and Sentinel, use `RedisStore::cluster_builder` or `sentinel_builder`"
)]
pub trait RedisPool: sealed::Sealed {}

impl RedisPool for Pool {}

impl sealed::Sealed for Pool {
    fn erase(self) -> AnyPool {
        AnyPool(self)
    }
}

pub(crate) use self::sealed::AnyPool;

mod sealed {
    pub trait Sealed {
        fn erase(self) -> AnyPool;
    }

    #[derive(Clone)]
    pub struct AnyPool(pub(super) deadpool_redis::Pool);
}

impl AnyPool {
    /// Takes a connection for good. The pool makes another when it needs one.
    pub(crate) async fn detach(&self) -> Result<MultiplexedConnection, StoreError> {
        match self.0.get().await {
            Ok(connection) => Ok(Connection::take(connection)),
            Err(PoolError::Backend(error)) => Err(diagnosis::of_connection(self, &error)),
            Err(error) => Err(StoreError::not_run(
                Cause::Unavailable,
                format!("the Redis pool gave no connection ({error})"),
            )),
        }
    }
}

/// A store has one pool at most.
impl PartialEq for AnyPool {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Display for AnyPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the pool's address")
    }
}

impl fmt::Debug for AnyPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pool")
    }
}
