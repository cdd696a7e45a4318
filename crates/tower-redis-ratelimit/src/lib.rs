//! One exact rate limit across a whole fleet, kept in Redis.

mod error;
mod store;

pub use error::ConfigError;
pub use store::{Cause, StoreError};
