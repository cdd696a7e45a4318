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
#[error("bulkhead {bulkhead:?}: {problem}")]
pub struct ConfigError {
    bulkhead: String,
    problem: String,
}

impl ConfigError {
    pub(crate) fn new(bulkhead: &str, problem: impl Into<String>) -> Self {
        Self {
            bulkhead: bulkhead.chars().take(builder::MAX_NAME + 1).collect(),
            problem: problem.into(),
        }
    }
}
