//! The error for an invalid setting.

use std::path::PathBuf;

/// Why a setting, a config file or an environment variable was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("there is no setting {name:?}{}", nearest.map_or(String::new(), |nearest| format!("; the nearest is {nearest}")))]
    Unknown { name: String, nearest: Option<&'static str> },
    #[error("{name} is a {actual} setting, and cannot be set for a {wanted}")]
    WrongScope { name: &'static str, actual: &'static str, wanted: &'static str },
    #[error("{name} cannot be {value:?}: it takes {allowed}")]
    BadValue { name: &'static str, value: String, allowed: String },
    #[error("{0} is set twice")]
    Repeated(String),
    #[error("{name} cannot be used: {reason}")]
    Unsupported { name: String, reason: &'static str },
    #[error("{name} can be set only in a node's file; here, use {setting}")]
    OnlyInFile { name: String, setting: &'static str },
    #[error("{} settings are wrong:{}", .0.len(), .0.iter().map(|error| format!("\n  {error}")).collect::<String>())]
    Several(Vec<ConfigError>),
    #[error("{0} must be set")]
    Missing(&'static str),
    #[error("{0}")]
    Conflict(String),
    #[error("in {path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("in the environment variable {variable}: {problem}")]
    Variable { variable: String, problem: String },
}

impl ConfigError {
    /// One error that stands for all of these. `None` if there are none.
    pub(crate) fn from_all(mut errors: Vec<ConfigError>) -> Option<ConfigError> {
        if errors.len() > 1 { Some(ConfigError::Several(errors)) } else { errors.pop() }
    }
}
