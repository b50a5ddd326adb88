//! How far a log is compacted, and when compaction reached each offset. A tombstone's retention is counted from that
//! time, not from the tombstone's own timestamp.

use std::time::Duration;

use abreast_record::Offset;
use bytes::{Buf, BufMut};

use crate::log::segment::elapsed;

const MAX_CHECKPOINTS: usize = 16;

/// The offsets that recent compaction passes reached, with their times. They are stored in the log's checkpoint file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::log) struct CleanerCheckpoints {
    /// Each offset that a pass reached, with the time in milliseconds since the Unix epoch. The latest entry is last,
    /// and unused entries are zero.
    reached: [(Offset, i64); MAX_CHECKPOINTS],
    /// A lower bound on the offset of the first tombstone in the log.
    pub first_tombstone: Offset,
}

impl CleanerCheckpoints {
    pub fn end(&self) -> Offset {
        self.reached[MAX_CHECKPOINTS - 1].0
    }

    /// How far the log was compacted `age` ago.
    pub fn older_than(&self, age: Duration, now: i64) -> Offset {
        let old = self.reached.iter().rfind(|&&(_, time)| elapsed(time, now) >= age);
        old.map_or(Offset(0), |&(offset, _)| offset)
    }

    /// Records that a pass reached `end`, and drops one entry to make space.
    ///
    /// The oldest entry is dropped if it is unused, or if the next entry is also older than `retention`. Otherwise the
    /// dropped entry's tombstones must wait for the next entry to expire. To keep that delay short, the entry whose
    /// neighbours are closest in time is dropped.
    pub fn advance(&mut self, end: Offset, first_tombstone: Offset, now: i64, retention: Duration) {
        self.first_tombstone = first_tombstone;
        if end <= self.end() {
            return;
        }
        let oldest_is_unneeded = self.reached[1].0 <= self.older_than(retention, now) || self.reached[0].0 == Offset(0);
        let time = |index: usize| self.reached.get(index).map_or(now, |&(_, time)| time);
        let closest = (1..MAX_CHECKPOINTS).min_by_key(|&index| time(index + 1).saturating_sub(time(index - 1)));
        self.reached[closest.filter(|_| !oldest_is_unneeded).unwrap_or(0)..].rotate_left(1);
        self.reached[MAX_CHECKPOINTS - 1] = (end, now);
    }

    pub fn truncate(&mut self, end: Offset) {
        self.reached.iter_mut().for_each(|(offset, _)| *offset = end.min(*offset));
        self.first_tombstone = self.first_tombstone.min(end);
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        for (offset, time) in self.reached {
            out.put_u64(offset.0);
            out.put_i64(time);
        }
        out.put_u64(self.first_tombstone.0);
    }

    pub fn decode(bytes: &mut &[u8]) -> CleanerCheckpoints {
        let reached = [(); MAX_CHECKPOINTS].map(|()| (Offset(bytes.get_u64()), bytes.get_i64()));
        CleanerCheckpoints { reached, first_tombstone: Offset(bytes.get_u64()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_frequent_passes_a_tombstone_is_removed_never_early_and_not_much_late() {
        let mut checkpoints = CleanerCheckpoints::default();
        let retention = Duration::from_millis(1000);
        for now in 1..10_000 {
            checkpoints.advance(Offset(now), Offset(0), now as i64, retention);
            let delete_horizon = checkpoints.older_than(retention, now as i64).0;
            assert!(
                (now.saturating_sub(1250)..=now.saturating_sub(1000)).contains(&delete_horizon),
                "{delete_horizon} at {now}"
            );
        }
    }
}
