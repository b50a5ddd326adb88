//! What a setting is, and how a name and a value are checked against the catalog.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use abreast_record::{ClusterId, NodeId};

use crate::{
    Address, Cleanup, ClusterSettings, ConfigError, LogFormat, NodeSettings, ProducersCodec, Ratio, ReplicaList, Roles,
    TimestampType, TopicSettings, Users, Voter,
};

/// The longest string in Kafka's protocol.
const MAX_VALUE_LEN: usize = 32_767;

/// Checked values by canonical name.
pub type Overrides = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Node,
    /// Cluster settings, and the defaults of topic settings.
    Cluster,
    Topic,
}

#[derive(Debug)]
pub(crate) enum Kind {
    Number(i64, i64),
    /// A number in the range, or -1 for none.
    Limit(i64, i64),
    Switch,
    /// Whatever the field's type can parse, described in words.
    Text(&'static str),
}

/// As Kafka's tools are told it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    Switch,
    Int,
    Long,
    Ratio,
    List,
    Text,
}

#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    /// For a topic setting, the name of its cluster-wide default. Otherwise the same as `name`.
    pub cluster_name: &'static str,
    pub default: Option<&'static str>,
    /// The lowest feature level at which the cluster's metadata may hold a value for this setting.
    pub level: u16,
    pub explanation: &'static str,
    pub(crate) kind: Kind,
    pub(crate) value_type: ValueType,
    pub(crate) parses: fn(&str) -> bool,
}

impl Setting {
    pub fn value_type(&self) -> ValueType {
        match self.kind {
            Kind::Number(_, high) | Kind::Limit(_, high) if high <= i32::MAX.into() => ValueType::Int,
            Kind::Number(..) | Kind::Limit(..) => ValueType::Long,
            Kind::Switch | Kind::Text(_) => self.value_type,
        }
    }

    pub fn allowed(&self) -> String {
        let range = |low: i64, high: i64| match high {
            i64::MAX => format!("a whole number from {low}"),
            _ => format!("a whole number from {low} to {high}"),
        };
        match self.kind {
            Kind::Number(low, high) => range(low, high),
            Kind::Limit(low, high) => format!("{}, or -1", range(low, high)),
            Kind::Switch => "true or false".into(),
            Kind::Text(words) => words.into(),
        }
    }

    fn canonical(&self, value: &str) -> Option<String> {
        let value = match self.kind {
            Kind::Limit(..) if value == "-1" => value.to_owned(),
            Kind::Number(low, high) | Kind::Limit(low, high) => {
                value.parse().ok().filter(|number| (low..=high).contains(number))?.to_string()
            }
            Kind::Switch => value.to_ascii_lowercase(),
            Kind::Text(_) => value.to_owned(),
        };
        (value.len() <= MAX_VALUE_LEN && (self.parses)(&value)).then_some(value)
    }

    /// The first layer's value, or else the default. A layer can use either of the setting's names.
    pub fn value_in<'a>(&self, layers: &[&'a Overrides]) -> Option<&'a str> {
        let set = layers.iter().find_map(|layer| layer.get(self.name).or_else(|| layer.get(self.cluster_name)));
        set.map(String::as_str).or(self.default)
    }

    pub(crate) fn typed<T: Value>(&self, layers: &[&Overrides]) -> Result<T, ConfigError> {
        let set = self.value_in(layers).and_then(T::parse);
        set.or_else(|| self.default.and_then(T::parse)).or_else(T::unset).ok_or(ConfigError::Missing(self.name))
    }
}

impl Scope {
    pub fn settings(self) -> impl Iterator<Item = &'static Setting> {
        let (own, inherited): (_, &[Setting]) = match self {
            Scope::Node => (NodeSettings::ALL, &[]),
            Scope::Cluster => (ClusterSettings::ALL, TopicSettings::ALL),
            Scope::Topic => (TopicSettings::ALL, &[]),
        };
        own.iter().chain(inherited)
    }

    pub fn name_of(self, setting: &Setting) -> &'static str {
        if self == Scope::Cluster { setting.cluster_name } else { setting.name }
    }

    fn word(self) -> &'static str {
        match self {
            Scope::Node => "node",
            Scope::Cluster => "cluster",
            Scope::Topic => "topic",
        }
    }

    fn get(self, name: &str) -> Option<&'static Setting> {
        self.settings().find(|setting| setting.name == name || setting.cluster_name == name)
    }

    /// The lowest feature level at which the metadata may hold a value under this name. See [`Setting::level`].
    pub fn level_of(self, name: &str) -> u16 {
        self.get(name).map_or(1, |setting| setting.level)
    }

    /// Looks a name up in the first of `scopes` that has it.
    pub fn find(scopes: &[Scope], name: &str) -> Result<(Scope, &'static Setting), ConfigError> {
        let within = |scopes: &[Scope]| scopes.iter().find_map(|&scope| Some((scope, scope.get(name)?)));
        if let Some(found) = within(scopes) {
            return Ok(found);
        }
        if let (Some((actual, setting)), Some(wanted)) = (within(&[Scope::Node, Scope::Cluster]), scopes.first()) {
            return Err(ConfigError::WrongScope { name: setting.name, actual: actual.word(), wanted: wanted.word() });
        }
        let name: String = name.chars().take(100).collect();
        let names =
            scopes.iter().flat_map(|&scope| scope.settings().flat_map(move |each| [scope.name_of(each), each.name]));
        let lower = name.to_lowercase();
        let nearest = names.min_by_key(|known| (!known.contains(&lower), strsim::damerau_levenshtein(known, &lower)));
        let nearest = nearest
            .filter(|known| known.contains(&lower) || 2 * strsim::damerau_levenshtein(known, &lower) <= known.len());
        Err(ConfigError::Unknown { name, nearest })
    }

    /// Checks one name and value, and returns both as they are stored.
    pub fn check(self, name: &str, value: &str) -> Result<(&'static str, String), ConfigError> {
        let (_, setting) = Scope::find(&[self], name.trim())?;
        let name = self.name_of(setting);
        let bad =
            || ConfigError::BadValue { name, value: value.chars().take(100).collect(), allowed: setting.allowed() };
        Ok((name, setting.canonical(value.trim()).ok_or_else(bad)?))
    }
}

pub(crate) trait Value: Sized {
    const TYPE: ValueType = ValueType::Text;

    fn parse(text: &str) -> Option<Self>;

    /// What the field holds if the setting has no value and no default. `None` makes it required.
    fn unset() -> Option<Self> {
        None
    }
}

macro_rules! values {
    ($($type:ty $(as $value_type:ident)?: $parse:expr;)*) => {$(
        impl Value for $type {
            $(const TYPE: ValueType = ValueType::$value_type;)?

            fn parse(text: &str) -> Option<Self> {
                ($parse as fn(&str) -> Option<Self>)(text)
            }
        }
    )*};
}

values! {
    bool as Switch: |text| text.parse().ok();
    u16: |text| text.parse().ok();
    u32: |text| text.parse().ok();
    u64: |text| text.parse().ok();
    usize: |text| text.parse().ok();
    Address: |text| text.parse().ok();
    Roles as List: |text| text.parse().ok();
    Cleanup as List: |text| text.parse().ok();
    ReplicaList as List: |text| text.parse().ok();
    Users: |text| text.parse().ok();
    LogFormat: |text| match text {
        "text" => Some(LogFormat::Text),
        "json" => Some(LogFormat::Json),
        _ => None,
    };
    Ratio as Ratio: |text| text.parse().ok();
    ProducersCodec: |text| (text == "producer").then_some(ProducersCodec);
    TimestampType: |text| match text {
        "CreateTime" => Some(TimestampType::CreateTime),
        "LogAppendTime" => Some(TimestampType::LogAppendTime),
        _ => None,
    };
    Duration: |text| text.parse().ok().map(Duration::from_millis);
    NodeId: |text| text.parse().ok().map(NodeId);
    ClusterId: |text| u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(ClusterId);
    String: |text| ((1..=255).contains(&text.len()) && !text.contains(char::is_control)).then(|| text.into());
    PathBuf: |text| (!text.is_empty() && !text.contains('\0')).then(|| text.into());
    Vec<Voter> as List: |text| text.split(',').map(|voter| voter.parse().ok()).collect();
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Option<Self> {
        T::parse(text).map(Some).or((text == "-1").then_some(None))
    }

    fn unset() -> Option<Self> {
        Some(None)
    }
}
