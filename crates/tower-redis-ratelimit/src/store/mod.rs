//! Where records live.

mod error;
pub(crate) mod redis;

pub use error::{Cause, StoreError};
