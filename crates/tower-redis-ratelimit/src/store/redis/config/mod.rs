//! What users say about their Redis, and the checks on it.

mod builder;
mod credentials;
mod options;
mod pool;
mod url;

pub use self::builder::RedisStoreBuilder;
pub use self::credentials::Credentials;
pub(super) use self::credentials::Hook;
pub(crate) use self::options::Options;
pub(super) use self::pool::AnyPool;
pub use self::pool::RedisPool;
