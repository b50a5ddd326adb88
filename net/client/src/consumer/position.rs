//! Positions in a partition, and the position at which a consumer starts in each of its partitions.

use std::collections::BTreeMap;
use std::time::SystemTime;

use abreast_record::Offset;

/// A position in a partition, to start at or to seek to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest record that is kept.
    Beginning,
    /// After the last committed record.
    End,
    /// This offset. If it is outside the log, reading fails with `OffsetOutOfRange`.
    Offset(Offset),
    /// The first record whose timestamp is at or after this time, or the end if there is no such record.
    Time(SystemTime),
    /// This many offsets before the end, or the beginning if the log is shorter. Fewer records may follow it, because
    /// compaction and transactions leave offsets that have no record.
    BeforeEnd(u64),
}

/// Where a consumer starts to read: a default, and the partitions that have a position of their own.
#[derive(Clone)]
pub(super) struct Starts {
    pub default: Position,
    /// By topic name, and then by partition.
    pub own: BTreeMap<String, BTreeMap<u32, Position>>,
}

impl Starts {
    pub fn own_position(&self, topic: &str, partition: u32) -> Option<Position> {
        self.own.get(topic)?.get(&partition).copied()
    }

    pub fn position(&self, topic: &str, partition: u32) -> Position {
        self.own_position(topic, partition).unwrap_or(self.default)
    }
}
