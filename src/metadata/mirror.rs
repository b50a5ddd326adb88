//! The mirror: the cluster that topics are copied from, and the state of each of those topics. Since level 2.

use std::collections::BTreeMap;

use abreast_record::{NodeId, Offset, TopicId};
use serde::{Deserialize, Serialize};

use super::Image;

/// How to reach the source, which speaks Kafka's protocol. `Debug` shows only the addresses.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceAccess {
    /// `HOST:PORT` of some of its brokers.
    pub servers: Vec<String>,
    pub tls: Option<SourceTls>,
    pub login: Option<SourceLogin>,
}

impl std::fmt::Debug for SourceAccess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.servers.fmt(f)
    }
}

/// The certificates for the source, in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceTls {
    /// `None` stands for the CAs of the node's machine.
    pub authorities: Option<String>,
    /// A client certificate with its key.
    pub identity: Option<String>,
}

/// A SASL login at the source.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceLogin {
    /// `PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`.
    pub mechanism: String,
    pub user: String,
    pub password: String,
}

/// What the operator has chosen to copy, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MirrorOptions {
    pub access: SourceAccess,
    /// Patterns for whole names. `None` stands for all.
    pub topics: Option<String>,
    pub groups: Option<String>,
    /// A pattern for topics that are left out, though `topics` selects them.
    pub excluded_topics: Option<String>,
    /// In bytes a second, for the whole cluster.
    pub throttle: Option<u64>,
    /// Whether writes to the mirrored topics are passed on to the source. Otherwise they are refused.
    pub forwards: bool,
}

/// The cluster's one mirror.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirror {
    pub options: MirrorOptions,
    /// The id that the source had at the start. No other cluster is ever copied from.
    pub source_cluster: String,
    pub is_paused: bool,
}

/// A topic that is, or once was, a copy of the source's topic of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MirroredTopic {
    pub source_cluster: String,
    /// The topic's id at the source. It is all zeros for a source before Kafka 2.8.
    pub source_id: [u8; 16],
    pub state: MirrorState,
    /// The partitions whose copying has stopped, each with the reason.
    pub halted: BTreeMap<u32, String>,
}

/// Whether a [`MirroredTopic`] takes writes of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MirrorState {
    /// Only the mirror appends to the topic.
    Copying {
        /// Until this time in Unix milliseconds, no write is forwarded, so that the source's end stands still for a
        /// promotion. Safety does not depend on it.
        draining_until: i64,
    },
    Promoted {
        /// Where each partition ended at the source. Empty if that is not known.
        source_ends: Vec<Offset>,
    },
}

impl MirroredTopic {
    pub fn is_copying(&self) -> bool {
        matches!(self.state, MirrorState::Copying { .. })
    }
}

impl Image {
    /// The node that copies all but the records, and reports the progress: the active broker with the lowest id.
    pub fn mirror_overseer(&self) -> Option<NodeId> {
        self.mirror.as_ref()?;
        self.nodes.values().find(|node| node.is_active()).map(|node| node.id)
    }

    /// After the first promotion, the ACLs are this cluster's own. So clearing up the source takes no rights away here.
    pub fn follows_source_acls(&self) -> bool {
        self.mirror.as_ref().is_some_and(|mirror| {
            self.mirrored.values().all(|topic| topic.is_copying() || topic.source_cluster != mirror.source_cluster)
        })
    }

    /// Whether only the mirror may append to this topic.
    pub fn is_mirrored(&self, topic: TopicId) -> bool {
        self.mirrored.get(&topic).is_some_and(|mirrored| mirrored.is_copying())
    }
}
