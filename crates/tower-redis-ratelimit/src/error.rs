//! The error of an impossible configuration.

/// A configuration that cannot work. The message says what to write instead.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn of_limiter(name: &str, problem: impl std::fmt::Display) -> Self {
        Self(format!("limiter `{name}`: {problem}"))
    }
}

/// So that `?` works on an extractor in a function that builds a limiter.
impl From<crate::key::ConfigError> for ConfigError {
    fn from(error: crate::key::ConfigError) -> Self {
        Self(error.to_string())
    }
}
