//! What `abreast cluster export` and `import` need beyond the other requests. Since protocol 2.

use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;
use crate::rpc::Request;
use crate::scram::Verifier;

requests! {
    since 2;
    206: ExportMetadata => ExportedMetadata,
    208: AlterGroupSettings => GroupSettingsAltered,
}

wire! {
    /// Asks any node for the metadata that operators have made. It needs the right to alter the cluster.
    pub struct ExportMetadata;

    /// The reply to [`ExportMetadata`]. All settings are those that were set, and not defaults or those of a node's file.
    pub struct ExportedMetadata {
        pub version: u64,
        pub settings: Vec<(String, String)>,
        /// Without the internal topics.
        pub topics: Vec<ExportedTopic>,
        pub users: Vec<(String, Vec<Verifier>)>,
        pub group_settings: Vec<(String, Vec<(String, String)>)>,
    }

    /// One topic of an [`ExportedMetadata`].
    pub struct ExportedTopic {
        pub name: String,
        pub partitions: u32,
        pub replication_factor: u32,
        pub settings: Vec<(String, String)>,
    }

    /// Changes the settings of one group. It is safe to repeat.
    pub struct AlterGroupSettings {
        pub group: String,
        /// A setting without a value is removed.
        pub settings: Vec<(String, Option<String>)>,
        pub timeout: u32,
    }

    /// The reply to [`AlterGroupSettings`].
    pub struct GroupSettingsAltered {
        /// Metadata of this version shows the change.
        pub version: u64,
    }
}
