//! One type for each kind of number, so that an epoch cannot pass for an offset.

use std::fmt;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

number!(
    /// A record's position in its partition, counted from 0.
    Offset(u64), "{}"
);
number!(
    /// A node's number, as set by `node.id`.
    NodeId(u32), "{}"
);
number!(
    /// One lifetime of a node's process. It rises each time the node registers.
    NodeEpoch(u64), "{}"
);
number!(
    /// One term of a partition's leader. It is stamped on every batch written in that term.
    LeaderEpoch(u32), "{}"
);
number!(
    /// Rises on every change to a partition's metadata, and is the token that proposals must match.
    PartitionEpoch(u64), "{}"
);
number!(
    /// Given out in rising order and never reused, so a recreated topic cannot inherit an old log.
    TopicId(u64), "{}"
);
number!(
    /// Names one idempotent producer. Never reused.
    ProducerId(u64), "{}"
);
number!(
    /// Drawn at random when a cluster is founded.
    ClusterId(u64), "{:016x}"
);
number!(
    /// Drawn at random when a data directory is first used, so a replaced disk is told from the old one.
    DirectoryId(u64), "{:016x}"
);

impl Offset {
    /// The offset `count` records further on.
    pub fn plus(self, count: u64) -> Offset {
        Offset(self.0.saturating_add(count))
    }

    /// How many offsets this one lies past `earlier`, or 0 if it does not.
    pub fn past(self, earlier: Offset) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// One partition of one topic.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: u32,
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}

impl PartitionId {
    /// Reads what `Display` writes, and no other spelling of it.
    pub fn parse(text: &str) -> Option<PartitionId> {
        let (topic, index) = text.split_once('-')?;
        let id = PartitionId { topic: TopicId(topic.parse().ok()?), index: index.parse().ok()? };
        (id.to_string() == text).then_some(id)
    }
}
