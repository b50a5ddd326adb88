//! When a rising offset passed each point, so that a follower's lag can be told in time and not in records.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast_record::Offset;

const GRAIN: Duration = Duration::from_millis(5);
const MAX_MARKS: usize = 1024;

/// Each mark is an end offset, and a time by which the records before it had all arrived. Merging marks only ever
/// makes records look younger, so no follower is blamed for lag that it does not have.
#[derive(Default)]
pub(super) struct Timeline {
    marks: VecDeque<(Offset, Instant)>,
    last_mark_opened: Option<Instant>,
}

impl Timeline {
    pub fn extend_to(&mut self, end: Offset, now: Instant) {
        match self.marks.back_mut() {
            Some(last) if self.last_mark_opened.is_some_and(|opened| now < opened + GRAIN) => *last = (end, now),
            _ => {
                self.marks.push_back((end, now));
                self.last_mark_opened = Some(now);
            }
        }
        if self.marks.len() > MAX_MARKS {
            // The oldest mark, which a stuck follower is judged by, and the newest both stay.
            let mut keep = false;
            self.marks.retain(|_| {
                keep = !keep;
                keep
            });
        }
    }

    /// When the record at `offset` arrived, if it has.
    pub fn arrival(&self, offset: Offset) -> Option<Instant> {
        self.marks.get(self.marks.partition_point(|&(end, _)| end <= offset)).map(|&(_, time)| time)
    }

    pub fn forget_before(&mut self, offset: Offset) {
        self.marks.drain(..self.marks.partition_point(|&(end, _)| end <= offset));
    }
}
