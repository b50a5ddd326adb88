//! A newtype for each kind of number, so that an epoch cannot be used as an offset by mistake.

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
    /// The version of a partition's metadata. It rises on every change, and a proposed change must name the current
    /// version.
    PartitionEpoch(u64), "{}"
);
number!(
    /// A topic's id. Ids are assigned in rising order and never reused, so a recreated topic cannot inherit an old log.
    TopicId(u64), "{}"
);
number!(
    /// The id of one idempotent producer. Ids are never reused.
    ProducerId(u64), "{}"
);
number!(
    /// A cluster's id, chosen at random when the cluster is created.
    ClusterId(u64), "{:016x}"
);
number!(
    /// A data directory's id, chosen at random when the directory is first used. It distinguishes a replaced disk from
    /// the old one.
    DirectoryId(u64), "{:016x}"
);

impl Offset {
    /// The offset `count` records further on.
    pub fn plus(self, count: u64) -> Offset {
        Offset(self.0.saturating_add(count))
    }

    /// The distance from `earlier` to this offset, or 0 if `earlier` is greater.
    pub fn past(self, earlier: Offset) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// A producer id, and one epoch of it. A producer with a later epoch fences those with earlier epochs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct ProducerEpoch {
    pub id: ProducerId,
    pub epoch: u16,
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
    /// Parses exactly the text that `Display` writes. Other spellings, such as leading zeros, are rejected.
    pub fn parse(text: &str) -> Option<PartitionId> {
        let (topic, index) = text.split_once('-')?;
        let id = PartitionId { topic: TopicId(topic.parse().ok()?), index: index.parse().ok()? };
        (id.to_string() == text).then_some(id)
    }
}
