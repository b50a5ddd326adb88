//! Settings from environment variables: `ABREAST_NUM_SHARDS` sets `num.shards`.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::{ConfigError, Overrides, Scope};

const PREFIX: &str = "ABREAST_";

pub fn variable_for(setting: &str) -> String {
    format!("{PREFIX}{}", setting.to_ascii_uppercase().replace('.', "_"))
}

/// The validated settings from environment variables. They override the values in the node's file.
#[derive(Debug, Default)]
pub struct Environment {
    pub(crate) node: Overrides,
    pub(crate) cluster: Overrides,
    /// The variables that start with `ABREAST_` but match no setting. Each maps to the most similar valid variable, if
    /// there is one.
    pub unknown: BTreeMap<String, Option<String>>,
}

impl Environment {
    /// Reads the settings from `variables`. An empty variable is ignored.
    pub fn read(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Environment, ConfigError> {
        let mut environment = Environment::default();
        for (variable, value) in variables.into_iter().filter(|(_, value)| !value.is_empty()) {
            let variable = variable.to_string_lossy().into_owned();
            let Some(name) = variable.strip_prefix(PREFIX).map(|name| name.to_lowercase().replace('_', ".")) else {
                continue;
            };
            let variable_error = |problem: String| ConfigError::Variable { variable: variable.clone(), problem };
            let scope = match Scope::find(&[Scope::Node, Scope::Cluster], &name) {
                Ok((scope, _)) => scope,
                Err(ConfigError::Unknown { nearest, .. }) => {
                    environment.unknown.insert(variable, nearest.map(variable_for));
                    continue;
                }
                Err(error) => return Err(variable_error(error.to_string())),
            };
            let value = value.to_str().ok_or_else(|| variable_error("it is not UTF-8 text".into()))?;
            let (name, value) = scope.check(&name, value).map_err(|error| variable_error(error.to_string()))?;
            let layer = if scope == Scope::Node { &mut environment.node } else { &mut environment.cluster };
            if layer.insert(name.into(), value).is_some() {
                return Err(variable_error(ConfigError::Repeated(name).to_string()));
            }
        }
        Ok(environment)
    }

    /// The names of the settings that the environment sets.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.node.keys().chain(self.cluster.keys()).map(String::as_str)
    }
}
