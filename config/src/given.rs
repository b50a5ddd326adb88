//! Checks the names and values in a node's file or environment, and sorts them by scope.
//!
//! There, a setting may also have one of Kafka's older names, be for one listener only, or be one that Abreast lacks.

use std::collections::{BTreeMap, BTreeSet};

use crate::listeners::{LISTENER_PREFIX, ListenerName};
use crate::{ConfigError, ListenerSettings, Overrides, Scope, jaas, kafka_only};

const MINUTE_MILLIS: i64 = 60_000;
const HOUR_MILLIS: i64 = 60 * MINUTE_MILLIS;
/// Kafka's setting for the controllers' addresses without their ids.
const BOOTSTRAP_SERVERS: &str = "controller.quorum.bootstrap.servers";

/// How the value under one of Kafka's other names becomes the setting's value.
#[derive(Clone, Copy)]
enum Conversion {
    Same,
    /// The value is in a unit of this many milliseconds. A negative value means no limit.
    Millis(i64),
    /// Kafka's own authorizer stands for `true`.
    Authorizer,
}

/// Kafka's other names, each with the setting that it stands for. As in Kafka, the setting's own name wins over them, and
/// an earlier one here wins over a later one.
const OTHER_NAMES: [(&str, &str, Conversion); 8] = [
    ("broker.id", "node.id", Conversion::Same),
    ("log.dir", "log.dirs", Conversion::Same),
    ("log.retention.minutes", "log.retention.ms", Conversion::Millis(MINUTE_MILLIS)),
    ("log.retention.hours", "log.retention.ms", Conversion::Millis(HOUR_MILLIS)),
    ("log.roll.hours", "log.roll.ms", Conversion::Millis(HOUR_MILLIS)),
    ("log.roll.jitter.hours", "log.roll.jitter.ms", Conversion::Millis(HOUR_MILLIS)),
    ("security.inter.broker.protocol", "inter.broker.listener.name", Conversion::Same),
    ("authorizer.class.name", "authentication.enable", Conversion::Authorizer),
];

/// The setting that one of Kafka's other names stands for.
pub(crate) fn setting_for_other_name(name: &str) -> Option<&'static str> {
    OTHER_NAMES.iter().find(|(other, ..)| *other == name).map(|&(_, setting, _)| setting)
}

impl Conversion {
    fn apply(self, name: &'static str, value: &str) -> Result<String, ConfigError> {
        let bad = |allowed: &str| ConfigError::BadValue {
            name,
            value: value.chars().take(100).collect(),
            allowed: allowed.into(),
        };
        match self {
            Conversion::Same => Ok(value.into()),
            Conversion::Millis(unit) => {
                let count: i32 = value.parse().map_err(|_| bad("a whole number"))?;
                Ok((i64::from(count) * unit).max(-1).to_string())
            }
            Conversion::Authorizer if value.ends_with(".StandardAuthorizer") || value.ends_with(".AclAuthorizer") => {
                Ok(true.to_string())
            }
            Conversion::Authorizer => Err(bad("only Kafka's own StandardAuthorizer")),
        }
    }
}

/// The settings of one source, which have each been checked. Conflicts between them have not.
#[derive(Clone, Debug, Default)]
pub(crate) struct GivenSettings {
    pub node: Overrides,
    pub cluster: Overrides,
    /// The names of Kafka's settings that have no effect here.
    pub without_effect: BTreeSet<String>,
    /// The value of [`BOOTSTRAP_SERVERS`]. It is used only if `controller.quorum.voters` is not set.
    pub bootstrap_servers: Option<String>,
    /// For each setting, which of its names gave the value. 0 is its own name, and wins over all others.
    ranks: BTreeMap<String, usize>,
}

impl GivenSettings {
    /// Reports all faults at once.
    pub fn from_pairs(pairs: &[(String, String)]) -> Result<GivenSettings, ConfigError> {
        let mut given = GivenSettings::default();
        let errors = pairs.iter().filter_map(|(name, value)| given.add(name, value).err()).collect();
        ConfigError::from_all(errors).map_or(Ok(given), Err)
    }

    pub fn is_known(name: &str) -> bool {
        !matches!(GivenSettings::default().add(name, ""), Err(ConfigError::Unknown { .. }))
    }

    pub fn add(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        let (name, value) = (name.trim(), value.trim());
        if name == BOOTSTRAP_SERVERS {
            self.bootstrap_servers = Some(value.into());
            return Ok(());
        }
        if name.ends_with("sasl.jaas.config") && jaas::has_no_users(value) {
            return self.add_kafka_only(name, Ok(()));
        }
        if let Some(rest) = name.strip_prefix(LISTENER_PREFIX) {
            return self.add_for_listener(name, &ListenerName::in_settings(rest), value);
        }
        if let Some(index) = OTHER_NAMES.iter().position(|(other, ..)| *other == name) {
            let (other, setting, conversion) = OTHER_NAMES[index];
            return self.add_setting(setting, &conversion.apply(other, value)?, index + 1);
        }
        match kafka_only::check(name, value).filter(|_| Scope::find(&[Scope::Node, Scope::Cluster], name).is_err()) {
            Some(outcome) => self.add_kafka_only(name, outcome),
            None => self.add_setting(name, value, 0),
        }
    }

    fn add_setting(&mut self, name: &str, value: &str, rank: usize) -> Result<(), ConfigError> {
        let (scope, _) = Scope::find(&[Scope::Node, Scope::Cluster], name)?;
        let (name, value) = scope.check(name, value)?;
        self.insert(scope, name.into(), value, rank)
    }

    fn insert(&mut self, scope: Scope, name: String, value: String, rank: usize) -> Result<(), ConfigError> {
        let layer = if scope == Scope::Node { &mut self.node } else { &mut self.cluster };
        match self.ranks.get(&name) {
            // Kafka too refuses a `broker.id` that is not the `node.id`.
            Some(&earlier) if earlier == rank || (name == "node.id" && layer[&name] != value) => {
                return Err(ConfigError::Repeated(name));
            }
            Some(&earlier) if earlier < rank => {}
            _ => {
                self.ranks.insert(name.clone(), rank);
                layer.insert(name, value);
            }
        }
        Ok(())
    }

    /// The error leaves the value out, because it may be a password.
    fn add_kafka_only(&mut self, name: &str, outcome: Result<(), &'static str>) -> Result<(), ConfigError> {
        let name = name.chars().take(100).flat_map(char::escape_debug).collect();
        match outcome {
            Ok(()) => drop(self.without_effect.insert(name)),
            Err(reason) => return Err(ConfigError::Unsupported { name, reason }),
        }
        Ok(())
    }

    /// `rest` is what follows `listener.name.`. A listener's name may have dots, so each dot may be the end of it.
    fn add_for_listener(&mut self, name: &str, rest: &str, value: &str) -> Result<(), ConfigError> {
        let mut endings = rest.match_indices('.').map(|(at, _)| &rest[at + 1..]);
        if let Some(setting) =
            endings.clone().find(|ending| ListenerSettings::ALL.iter().any(|known| known.name == *ending))
        {
            let (_, value) = Scope::Node.check(setting, value)?;
            return self.insert(Scope::Node, format!("{LISTENER_PREFIX}{rest}"), value, 0);
        }
        let outcome = endings.find_map(|ending| kafka_only::check(ending, value));
        self.add_kafka_only(name, outcome.unwrap_or(Err("there is no such setting for a single listener")))
    }

    /// Lets the values of `later` replace these. As in Kafka, a setting's own name still wins over its other names.
    pub fn overlay(&mut self, later: &GivenSettings) {
        for (own, later_values) in [(&mut self.node, &later.node), (&mut self.cluster, &later.cluster)] {
            for (name, value) in later_values {
                if self.ranks.get(name).is_none_or(|&rank| later.ranks[name] <= rank) {
                    self.ranks.insert(name.clone(), later.ranks[name]);
                    own.insert(name.clone(), value.clone());
                }
            }
        }
        self.without_effect.extend(later.without_effect.iter().cloned());
        self.bootstrap_servers = later.bootstrap_servers.clone().or(self.bootstrap_servers.take());
    }
}
