//! Internal to Abreast: typed, validated settings.
//!
//! Each setting is declared once, in `catalog`. Validation, the typed structs and `docs/settings.md` all come from that
//! declaration.

mod catalog;
mod environment;
mod error;
mod file;
mod given;
mod jaas;
mod kafka_image;
mod kafka_only;
mod listeners;
mod reference;
mod security;
mod setting;
mod shares;
mod spelling;
mod standalone;
mod values;

pub use catalog::{ClusterSettings, GroupSettings, ListenerSettings, NodeSettings, QuotaSettings, TopicSettings};
pub use environment::{Environment, variable_for};
pub use error::ConfigError;
pub use file::{NodeConfig, read_properties};
pub use jaas::{JaasUsers, options_in as jaas_options};
pub use listeners::{Listener, ListenerAddresses, ListenerName, ProtocolMap};
pub use reference::reference_page;
pub use security::{ClientAuth, KeySource, List, PrincipalRules, SaslMechanism, Secret, StoreFormat, TlsVersions};
pub use setting::{Overrides, Scope, Setting, ValueType};
pub use shares::Resources;
pub use standalone::CertificateSource;
pub use values::{
    Address, Cleanup, ClusterName, CompressionType, Disabled, LogFormat, MigrationPolicy, Percentage, Ratio,
    ReplicaList, ReplicationTransport, Roles, TimestampType, Users, Voter,
};
