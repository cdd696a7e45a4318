//! Where records live.

mod error;
mod health;
mod memory;
pub(crate) mod redis;

pub use error::{Cause, StoreError};
pub use health::Health;
pub use memory::MemoryStore;

use self::redis::RedisStore;

/// Either kind of store, for an application that chooses at run time. Make one with `into`.
#[derive(Debug, Clone)]
pub struct Store(pub(crate) Kind);

#[derive(Debug, Clone)]
pub(crate) enum Kind {
    Memory(MemoryStore),
    Redis(RedisStore),
}

impl From<MemoryStore> for Store {
    fn from(store: MemoryStore) -> Self {
        Self(Kind::Memory(store))
    }
}

impl From<RedisStore> for Store {
    fn from(store: RedisStore) -> Self {
        Self(Kind::Redis(store))
    }
}

impl<T: Into<Store> + Clone> From<&T> for Store {
    fn from(store: &T) -> Self {
        store.clone().into()
    }
}
