//! Internal to Abreast: typed, validated settings.
//!
//! Each setting is declared once, in `catalog`. Validation, the typed structs and `docs/settings.md` all come from that
//! declaration.

mod catalog;
mod environment;
mod error;
mod file;
mod reference;
mod setting;
mod shares;
mod values;

pub use catalog::{ClusterSettings, GroupSettings, NodeSettings, TopicSettings};
pub use environment::{Environment, variable_for};
pub use error::ConfigError;
pub use file::NodeConfig;
pub use reference::reference_page;
pub use setting::{Overrides, Scope, Setting, ValueType};
pub use values::{
    Address, Cleanup, CompressionType, LogFormat, MigrationPolicy, Ratio, ReplicaList, ReplicationTransport, Roles,
    TimestampType, Users, Voter,
};
