//! One exact rate limit across a whole fleet, kept in Redis.

mod error;
mod store;

pub use error::ConfigError;
pub use store::redis::{Credentials, RedisPool, RedisStore, RedisStoreBuilder, RedisStoreSnapshot};
pub use store::{Cause, Health, StoreError};
