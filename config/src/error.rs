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
    Repeated(&'static str),
    #[error("{0} must be set")]
    Missing(&'static str),
    #[error("{0}")]
    Conflict(String),
    #[error("in {path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("in the environment variable {variable}: {problem}")]
    Variable { variable: String, problem: String },
}
