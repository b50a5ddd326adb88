//! The description of a setting, and the validation of names and values against the catalog.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use abreast_record::NodeId;

use crate::{
    Address, Cleanup, ClientAuth, ClusterName, ClusterSettings, CompressionType, ConfigError, Disabled, GroupSettings,
    JaasUsers, KeySource, List, ListenerAddresses, ListenerName, ListenerSettings, LogFormat, MigrationPolicy,
    NodeSettings, Percentage, PrincipalRules, ProtocolMap, QuotaSettings, Ratio, ReplicaList, ReplicationTransport,
    Roles, SaslMechanism, Secret, StoreFormat, TimestampType, TlsVersions, TopicSettings, Users, Voter,
};

/// The longest string in Kafka's protocol.
const MAX_VALUE_LEN: usize = 32_767;

/// Validated setting values, keyed by each setting's canonical name.
pub type Overrides = BTreeMap<String, String>;

/// The level at which a setting is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Node,
    /// Cluster settings, and the defaults of topic and group settings.
    Cluster,
    Topic,
    Group,
    Quota,
}

/// The values that a setting allows.
#[derive(Debug)]
pub(crate) enum ValueKind {
    /// A number in this inclusive range.
    Number(i64, i64),
    /// A number in the range, or -1 for none.
    NumberOrNone(i64, i64),
    Boolean,
    /// Any text that the field's type can parse. The string describes the allowed values to the user.
    Text(&'static str),
    /// Like `Text`, but no message and no description shows the value.
    Hidden(&'static str),
}

/// The type of a setting, as `DescribeConfigs` reports it to Kafka's tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    Switch,
    Int,
    Long,
    Ratio,
    List,
    Text,
}

/// One entry of the catalog: a setting's names, default, allowed values and explanation.
#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    /// For a topic or group setting, the name of its cluster-wide default. Otherwise the same as `name`.
    pub cluster_name: &'static str,
    pub default: Option<&'static str>,
    /// The lowest feature level at which the cluster's metadata may hold a value for this setting.
    pub level: u16,
    pub explanation: &'static str,
    pub(crate) kind: ValueKind,
    pub(crate) value_type: ValueType,
    pub(crate) is_valid: fn(&str) -> bool,
}

impl Setting {
    pub fn value_type(&self) -> ValueType {
        match self.kind {
            ValueKind::Number(_, high) | ValueKind::NumberOrNone(_, high) if high <= i32::MAX.into() => ValueType::Int,
            ValueKind::Number(..) | ValueKind::NumberOrNone(..) => ValueType::Long,
            ValueKind::Boolean | ValueKind::Text(_) | ValueKind::Hidden(_) => self.value_type,
        }
    }

    /// Whether the value must never be shown.
    pub fn is_hidden(&self) -> bool {
        matches!(self.kind, ValueKind::Hidden(_))
    }

    pub fn allowed(&self) -> String {
        let range = |low: i64, high: i64| match high {
            i64::MAX => format!("a whole number from {low}"),
            _ => format!("a whole number from {low} to {high}"),
        };
        match self.kind {
            ValueKind::Number(low, high) => range(low, high),
            ValueKind::NumberOrNone(low, high) => format!("{}, or -1", range(low, high)),
            ValueKind::Boolean => "true or false".into(),
            ValueKind::Text(description) | ValueKind::Hidden(description) => description.into(),
        }
    }

    fn canonical(&self, value: &str) -> Option<String> {
        let value = match self.kind {
            ValueKind::NumberOrNone(..) if value == "-1" => value.to_owned(),
            ValueKind::Number(low, high) | ValueKind::NumberOrNone(low, high) => {
                value.parse().ok().filter(|number| (low..=high).contains(number))?.to_string()
            }
            ValueKind::Boolean => value.to_ascii_lowercase(),
            ValueKind::Text(_) | ValueKind::Hidden(_) => value.to_owned(),
        };
        (value.len() <= MAX_VALUE_LEN && (self.is_valid)(&value)).then_some(value)
    }

    /// The value from the first layer that sets one, or else the default. A layer can use either of the setting's
    /// names.
    pub fn value_in<'a>(&self, layers: &[&'a Overrides]) -> Option<&'a str> {
        let set = layers.iter().find_map(|layer| layer.get(self.name).or_else(|| layer.get(self.cluster_name)));
        set.map(String::as_str).or(self.default)
    }

    pub(crate) fn typed<T: SettingValue>(&self, layers: &[&Overrides]) -> Result<T, ConfigError> {
        let set = self.value_in(layers).and_then(T::parse);
        set.or_else(|| self.default.and_then(T::parse)).or_else(T::unset).ok_or(ConfigError::Missing(self.name))
    }
}

impl Scope {
    pub fn settings(self) -> impl Iterator<Item = &'static Setting> {
        let lists: &[&[Setting]] = match self {
            Scope::Node => &[NodeSettings::ALL, ListenerSettings::ALL],
            Scope::Cluster => &[ClusterSettings::ALL, TopicSettings::ALL, GroupSettings::ALL],
            Scope::Topic => &[TopicSettings::ALL],
            Scope::Group => &[GroupSettings::ALL],
            Scope::Quota => &[QuotaSettings::ALL],
        };
        lists.iter().copied().flatten()
    }

    pub fn name_of(self, setting: &Setting) -> &'static str {
        if self == Scope::Cluster { setting.cluster_name } else { setting.name }
    }

    fn label(self) -> &'static str {
        match self {
            Scope::Node => "node",
            Scope::Cluster => "cluster",
            Scope::Topic => "topic",
            Scope::Group => "group",
            Scope::Quota => "quota",
        }
    }

    fn get(self, name: &str) -> Option<&'static Setting> {
        self.settings().find(|setting| setting.name == name || setting.cluster_name == name)
    }

    /// The lowest feature level at which the metadata may hold this value under this name. See [`Setting::level`].
    pub fn level_of(self, name: &str, value: &str) -> u16 {
        match self.get(name) {
            // The first release has these two settings, but would use its default in place of these values.
            Some(Setting { name: "compression.type", .. }) if value != "producer" => 2,
            Some(Setting { name: "cleanup.policy", .. }) if value.is_empty() || value.ends_with(',') => 2,
            found => found.map_or(1, |setting| setting.level),
        }
    }

    /// Looks a name up in the first of `scopes` that has it.
    pub fn find(scopes: &[Scope], name: &str) -> Result<(Scope, &'static Setting), ConfigError> {
        let within = |scopes: &[Scope]| scopes.iter().find_map(|&scope| Some((scope, scope.get(name)?)));
        if let Some(found) = within(scopes) {
            return Ok(found);
        }
        if let (Some((actual, setting)), Some(wanted)) = (within(&[Scope::Node, Scope::Cluster]), scopes.first()) {
            return Err(ConfigError::WrongScope { name: setting.name, actual: actual.label(), wanted: wanted.label() });
        }
        if let Some(setting) = crate::given::setting_for_other_name(name) {
            return Err(ConfigError::OnlyInFile { name: name.into(), setting });
        }
        let name: String = name.chars().take(100).collect();
        let names = scopes
            .iter()
            .flat_map(|&scope| scope.settings().flat_map(move |setting| [scope.name_of(setting), setting.name]));
        let nearest = crate::spelling::nearest(&name, names);
        Err(ConfigError::Unknown { name, nearest })
    }

    /// Checks one name and value, and returns both in their canonical form.
    pub fn check(self, name: &str, value: &str) -> Result<(&'static str, String), ConfigError> {
        let (_, setting) = Scope::find(&[self], name.trim())?;
        let name = self.name_of(setting);
        let shown = if setting.is_hidden() { "(hidden)" } else { value };
        let bad =
            || ConfigError::BadValue { name, value: shown.chars().take(100).collect(), allowed: setting.allowed() };
        Ok((name, setting.canonical(value.trim()).ok_or_else(bad)?))
    }
}

/// A type that a field of a settings struct can have.
pub(crate) trait SettingValue: Sized {
    const TYPE: ValueType = ValueType::Text;

    fn parse(text: &str) -> Option<Self>;

    /// The field's value if the setting is not set and has no default. `None` means that the setting is required.
    fn unset() -> Option<Self> {
        None
    }
}

macro_rules! values {
    ($($type:ty $(as $value_type:ident)?: $parse:expr;)*) => {$(
        impl SettingValue for $type {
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
    i32: |text| text.parse().ok();
    i64: |text| text.parse().ok();
    u64: |text| text.parse().ok();
    usize: |text| text.parse().ok();
    Address: |text| text.parse().ok();
    Roles as List: |text| text.parse().ok();
    Cleanup as List: |text| text.parse().ok();
    ReplicaList as List: |text| text.parse().ok();
    ListenerAddresses as List: |text| text.parse().ok();
    ListenerName: |text| text.parse().ok();
    List<ListenerName> as List: |text| text.parse().ok();
    List<SaslMechanism> as List: |text| text.parse().ok();
    List<String> as List: |text| text.parse().ok();
    ProtocolMap: |text| text.parse().ok();
    ClientAuth: |text| text.parse().ok();
    TlsVersions as List: |text| text.parse().ok();
    PrincipalRules: |text| text.parse().ok();
    KeySource: |text| text.parse().ok();
    StoreFormat: |text| text.parse().ok();
    Secret: |text| Some(Secret(text.into()));
    JaasUsers: |text| text.parse().ok();
    Users: |text| text.parse().ok();
    LogFormat: |text| match text {
        "text" => Some(LogFormat::Text),
        "json" => Some(LogFormat::Json),
        _ => None,
    };
    ReplicationTransport: |text| match &*text.to_ascii_lowercase() {
        "quic" => Some(ReplicationTransport::Quic),
        "tcp" => Some(ReplicationTransport::Tcp),
        _ => None,
    };
    MigrationPolicy: |text| match &*text.to_ascii_lowercase() {
        "bidirectional" => Some(MigrationPolicy::Bidirectional),
        "upgrade" => Some(MigrationPolicy::Upgrade),
        "downgrade" => Some(MigrationPolicy::Downgrade),
        "disabled" => Some(MigrationPolicy::Disabled),
        _ => None,
    };
    Ratio as Ratio: |text| text.parse().ok();
    Percentage as Ratio: |text| text.parse().ok();
    CompressionType: |text| text.parse().ok();
    Disabled as Switch: |text| text.eq_ignore_ascii_case("false").then_some(Disabled);
    TimestampType: |text| match text {
        "CreateTime" => Some(TimestampType::CreateTime),
        "LogAppendTime" => Some(TimestampType::LogAppendTime),
        _ => None,
    };
    Duration: |text| text.parse().ok().map(Duration::from_millis);
    NodeId: |text| text.parse().ok().map(NodeId);
    ClusterName: |text| text.parse().ok();
    String: |text| ((1..=255).contains(&text.len()) && !text.contains(char::is_control)).then(|| text.into());
    PathBuf: |text| (!text.is_empty() && !text.contains('\0')).then(|| text.into());
    Vec<Voter> as List: |text| text.split(',').map(|voter| voter.parse().ok()).collect();
}

impl<T: SettingValue> SettingValue for Option<T> {
    fn parse(text: &str) -> Option<Self> {
        T::parse(text).map(Some).or((text == "-1").then_some(None))
    }

    fn unset() -> Option<Self> {
        Some(None)
    }
}
