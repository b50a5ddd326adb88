//! Settings from environment variables: `ABREAST_NUM_SHARDS` sets `num.shards`.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::given::GivenSettings;
use crate::listeners::LISTENER_PREFIX;
use crate::{ConfigError, Scope, kafka_image};

const PREFIX: &str = "ABREAST_";

/// The variable that sets a setting.
pub fn variable_for(setting: &str) -> String {
    with_prefix(PREFIX, setting)
}

fn with_prefix(prefix: &str, setting: &str) -> String {
    format!("{prefix}{}", setting.to_ascii_uppercase().replace('.', "_"))
}

/// The validated settings from environment variables. They override the values in the node's file.
#[derive(Debug, Default)]
pub struct Environment {
    pub(crate) given: GivenSettings,
    /// The variables that look like a setting but match none. Each maps to the most similar valid variable, if there is one.
    pub unknown: BTreeMap<String, Option<String>>,
    /// The names of the settings that `ABREAST_` variables set, each with its variable.
    pub own_variables: BTreeMap<String, String>,
}

/// The variables that are not empty, and that Kubernetes has not added for a service.
fn candidates(variables: impl IntoIterator<Item = (OsString, OsString)>) -> impl Iterator<Item = (String, OsString)> {
    let variables = variables.into_iter().map(|(variable, value)| (variable.to_string_lossy().into_owned(), value));
    variables.filter(|(variable, value)| !value.is_empty() && !kafka_image::is_service_link(variable))
}

fn text_of(value: &OsString) -> Result<&str, ConfigError> {
    value.to_str().ok_or_else(|| ConfigError::Conflict("it is not UTF-8 text".into()))
}

impl Environment {
    /// Reads the variables that start with `ABREAST_`. An empty variable is ignored.
    pub fn read(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Environment, ConfigError> {
        let mut environment = Environment::default();
        let errors = candidates(variables).filter_map(|(variable, value)| {
            let problem = environment.add_own(&variable, &value).err()?.to_string();
            Some(ConfigError::Variable { variable, problem })
        });
        ConfigError::from_all(errors.collect()).map_or(Ok(environment), Err)
    }

    /// Also reads the variables of Kafka's container image. One that starts with `ABREAST_` wins over those.
    pub fn read_with_kafkas(variables: Vec<(OsString, OsString)>) -> Result<Environment, ConfigError> {
        let mut environment = Environment::default();
        let errors = candidates(variables.clone()).filter_map(|(variable, value)| {
            let problem = environment.add_kafkas(&variable, &value).err()?.to_string();
            Some(ConfigError::Variable { variable, problem })
        });
        if let Some(error) = ConfigError::from_all(errors.collect()) {
            return Err(error);
        }
        let own = Environment::read(variables)?;
        environment.given.overlay(&own.given);
        environment.unknown.extend(own.unknown);
        Ok(Environment { own_variables: own.own_variables, ..environment })
    }

    /// Kafka's other names do not count here. A variable such as `ABREAST_LOG_DIR` may be meant for a script, and the first
    /// release ignored it.
    fn add_own(&mut self, variable: &str, value: &OsString) -> Result<(), ConfigError> {
        let Some(name) = variable.strip_prefix(PREFIX).map(|name| name.to_lowercase().replace('_', ".")) else {
            return Ok(());
        };
        let nearest = match Scope::find(&[Scope::Node, Scope::Cluster], &name) {
            Err(ConfigError::Unknown { nearest, .. }) if !name.starts_with(LISTENER_PREFIX) => nearest,
            Err(ConfigError::OnlyInFile { setting, .. }) => Some(setting),
            _ => {
                self.given.add(&name, text_of(value)?)?;
                self.own_variables.insert(name, variable.into());
                return Ok(());
            }
        };
        self.unknown.insert(variable.into(), nearest.map(variable_for));
        Ok(())
    }

    fn add_kafkas(&mut self, variable: &str, value: &OsString) -> Result<(), ConfigError> {
        if !kafka_image::is_kafkas(variable) {
            return Ok(());
        }
        for (name, value) in kafka_image::settings_for(variable, text_of(value)?).map_err(ConfigError::Conflict)? {
            match self.given.add(&name, &value) {
                Err(ConfigError::Unknown { nearest, .. }) => {
                    let nearest = nearest.map(|setting| with_prefix(kafka_image::PREFIX, setting));
                    self.unknown.insert(variable.into(), nearest);
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
