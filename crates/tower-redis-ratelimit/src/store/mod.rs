//! Where records live.

mod error;
mod health;
pub(crate) mod redis;

pub use error::{Cause, StoreError};
pub use health::Health;
