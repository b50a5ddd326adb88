//! The cluster's metadata: the [`Image`] that every node holds, the [`Change`]s that lead from one image to the next,
//! and the history of [`Event`]s.
//!
//! Most types here are stored and sent as JSON, so the names of their fields and variants are part of a released
//! format. Anything new has to name the feature level that it needs, in `level.rs`.

mod acls;
mod change;
mod events;
mod image;
mod level;
mod mirror;
mod names;
mod partition;
mod quotas;
mod users;

pub use abreast_net::groups::OFFSETS_TOPIC;
pub use abreast_net::level::{FeatureLevel, Release};
pub use abreast_net::transactions::{TRANSACTIONS_TOPIC, is_internal_topic};
pub use acls::{Acls, describe_acl};
pub use change::{Change, ChangeSet};
pub use events::{Event, EventKind, Reason, json_name};
pub(crate) use events::{records_behind, with_commas};
pub use image::{Image, NodeInfo, NodeStatus, Nodes, Recovery, Topic, VoterInfo, Voters, node_removed};
pub use level::{acl_level, check_node_supports, setting_level};
pub use mirror::{Mirror, MirrorOptions, MirrorState, MirroredTopic, SourceAccess, SourceLogin, SourceTls};
pub use names::{
    ANONYMOUS, MAX_GROUP_NAME_LEN, MAX_NAME_LEN, MAX_TRANSACTIONAL_ID_LEN, NamePattern, check_topic_name,
    check_user_name, pluralize, quoted,
};
pub use partition::PartitionState;
pub use quotas::{Allowance, QuotaKind, Quotas};
pub use users::Users;
