//! The offset at which each leader epoch begins in a log. If two logs have the same epoch at the same offset, they are
//! equal up to that offset.

use abreast_record::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

/// Each leader epoch with its first offset, like Kafka's leader epoch cache. Epochs and offsets are both in rising
/// order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EpochTable(Vec<(LeaderEpoch, Offset)>);

/// A leader epoch, and the first offset after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EpochEnd {
    pub epoch: LeaderEpoch,
    pub end: Offset,
}

impl EpochTable {
    pub fn from_entries(entries: Vec<(LeaderEpoch, Offset)>) -> EpochTable {
        EpochTable(entries)
    }

    pub fn entries(&self) -> &[(LeaderEpoch, Offset)] {
        &self.0
    }

    pub fn latest(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    /// Records that `epoch` is the current epoch at `offset`. An earlier epoch that has no records is removed.
    pub fn begin(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if self.latest() != Some(epoch) {
            self.truncate(offset);
            if self.latest() != Some(epoch) {
                self.0.push((epoch, offset));
            }
        }
    }

    pub fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0[..self.0.partition_point(|&(_, start)| start <= offset)].last().map(|&(epoch, _)| epoch)
    }

    /// The greatest known epoch that is not above `epoch`, with its end offset. `None` if all known epochs are above
    /// `epoch`.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> Option<EpochEnd> {
        let next = self.0.partition_point(|&(known, _)| known <= epoch);
        let &(epoch, _) = self.0[..next].last()?;
        Some(EpochEnd { epoch, end: self.0.get(next).map_or(log_end, |&(_, start)| start) })
    }

    pub(super) fn truncate(&mut self, end: Offset) {
        self.0.truncate(self.0.partition_point(|&(_, start)| start < end));
    }

    /// Removes the epochs before `start`, except the epoch of the record just before `start`. A follower whose log ends
    /// at `start` will ask about that epoch.
    pub(super) fn truncate_start(&mut self, start: Offset) {
        let before = self.0.partition_point(|&(_, first)| first < start);
        self.0.drain(..before.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_ends_where_the_next_known_one_starts() {
        let table = EpochTable(vec![(LeaderEpoch(2), Offset(10)), (LeaderEpoch(5), Offset(30))]);
        let end = |epoch| table.end_of(LeaderEpoch(epoch), Offset(44)).map(|found| (found.epoch.0, found.end.0));
        assert_eq!([end(1), end(2), end(4), end(5)], [None, Some((2, 30)), Some((2, 30)), Some((5, 44))]);
    }

    #[test]
    fn an_epoch_with_no_records_gives_way_to_the_next() {
        let mut table = EpochTable::default();
        for (epoch, offset) in [(1, 0), (3, 7), (1, 7), (4, 9), (6, 9)] {
            table.begin(LeaderEpoch(epoch), Offset(offset));
        }
        assert_eq!(table.0, [(LeaderEpoch(1), Offset(0)), (LeaderEpoch(6), Offset(9))]);
    }
}
