//! What users set, and the checks on it.

mod builder;
#[cfg(feature = "serde")]
mod duration;
mod limits;
mod settings;

pub(crate) use self::limits::{Limits, Share};
pub use self::{
    builder::BulkheadBuilder,
    settings::{BulkheadSettings, Compartment},
};

/// A configuration that cannot work. The message says what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub(crate) fn new(bulkhead: &str, problem: impl std::fmt::Display) -> Self {
        let shown: String = bulkhead.chars().take(builder::MAX_NAME + 1).collect();
        Self(format!("bulkhead {shown:?}: {problem}"))
    }
}

/// So that `?` works on an extractor in a function that builds a bulkhead.
impl From<crate::key::ConfigError> for ConfigError {
    fn from(error: crate::key::ConfigError) -> Self {
        Self(error.to_string())
    }
}
