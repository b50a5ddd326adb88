//! How far a log is compacted, and when it got how far. That dates its tombstones, whatever their own timestamps say.

use std::time::Duration;

use abreast_record::Offset;
use bytes::{Buf, BufMut};

use crate::log::segment::elapsed;

const COUNT: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::log) struct Marks {
    /// Offsets that passes reached, with the time in milliseconds. The latest is last, and unused ones are zero.
    reached: [(Offset, i64); COUNT],
    /// No tombstone lies below it.
    pub tombstones_from: Offset,
}

impl Marks {
    pub fn end(&self) -> Offset {
        self.reached[COUNT - 1].0
    }

    /// How far the log was compacted `age` ago.
    pub fn older_than(&self, age: Duration, now: i64) -> Offset {
        let old = self.reached.iter().rfind(|&&(_, time)| elapsed(time, now) >= age);
        old.map_or(Offset(0), |&(offset, _)| offset)
    }

    /// Forgetting a mark makes its tombstones wait for the next, so the one goes whose neighbours are closest in time.
    pub fn advance(&mut self, end: Offset, tombstones_from: Offset, now: i64, retention: Duration) {
        self.tombstones_from = tombstones_from;
        if end <= self.end() {
            return;
        }
        let is_spent = self.reached[1].0 <= self.older_than(retention, now) || self.reached[0].0 == Offset(0);
        let time = |at: usize| self.reached.get(at).map_or(now, |&(_, time)| time);
        let closest = (1..COUNT).min_by_key(|&at| time(at + 1).saturating_sub(time(at - 1)));
        self.reached[closest.filter(|_| !is_spent).unwrap_or(0)..].rotate_left(1);
        self.reached[COUNT - 1] = (end, now);
    }

    pub fn truncate(&mut self, end: Offset) {
        self.reached.iter_mut().for_each(|(offset, _)| *offset = end.min(*offset));
        self.tombstones_from = self.tombstones_from.min(end);
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        for (offset, time) in self.reached {
            out.put_u64(offset.0);
            out.put_i64(time);
        }
        out.put_u64(self.tombstones_from.0);
    }

    pub fn take(bytes: &mut &[u8]) -> Marks {
        let reached = [(); COUNT].map(|()| (Offset(bytes.get_u64()), bytes.get_i64()));
        Marks { reached, tombstones_from: Offset(bytes.get_u64()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_frequent_passes_a_tombstone_goes_never_early_and_not_much_late() {
        let (mut marks, retention) = (Marks::default(), Duration::from_millis(1000));
        for now in 1..10_000 {
            marks.advance(Offset(now), Offset(0), now as i64, retention);
            let horizon = marks.older_than(retention, now as i64).0;
            assert!((now.saturating_sub(1250)..=now.saturating_sub(1000)).contains(&horizon), "{horizon} at {now}");
        }
    }
}
