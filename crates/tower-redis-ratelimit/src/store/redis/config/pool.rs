//! Connection pools that a store can take its connection from.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;

use crate::store::StoreError;

/// A pool that a [`RedisStore`](crate::RedisStore) can take its connection from: a
/// `deadpool_redis::Pool`, under the default feature `deadpool-redis-0_23`.
///
/// The trait is sealed. It exists so that later versions of the pool can be added.
#[diagnostic::on_unimplemented(
    note = "pass a `deadpool_redis::Pool` of version 0.23, or give a URL to `RedisStore::open`",
    note = "for Cluster and Sentinel, use `RedisStore::cluster_builder` or `sentinel_builder`"
)]
pub trait RedisPool: sealed::Sealed {}

#[cfg(feature = "deadpool-redis-0_23")]
mod deadpool_0_23 {
    use deadpool_redis::{Connection, Pool, PoolError};

    use super::*;
    use crate::store::Cause;
    use crate::store::redis::diagnosis;

    impl RedisPool for Pool {}

    impl sealed::Sealed for Pool {
        fn detach<'a>(&'a self, shown_as: &'a AnyPool) -> Detaching<'a> {
            Box::pin(async move {
                match self.get().await {
                    Ok(connection) => Ok(Connection::take(connection)),
                    Err(PoolError::Backend(error)) => {
                        Err(diagnosis::of_connection(shown_as, &error))
                    }
                    Err(error) => Err(StoreError::not_run(
                        Cause::Unavailable,
                        format!("the Redis pool gave no connection ({error})"),
                    )),
                }
            })
        }
    }
}

type Detaching<'a> = BoxFuture<'a, Result<MultiplexedConnection, StoreError>>;

pub(crate) use self::sealed::AnyPool;

mod sealed {
    pub trait Sealed: Send + Sync + 'static {
        fn detach<'a>(&'a self, shown_as: &'a AnyPool) -> super::Detaching<'a>;
    }

    #[derive(Clone)]
    pub struct AnyPool(pub(super) super::Arc<dyn Sealed>);
}

impl AnyPool {
    pub(crate) fn new(pool: impl RedisPool) -> Self {
        Self(Arc::new(pool))
    }

    /// Takes a connection for good. The pool makes another when it needs one.
    pub(crate) fn detach(&self) -> Detaching<'_> {
        self.0.detach(self)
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
