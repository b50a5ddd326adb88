//! Records when a rising offset passed each point, so that a follower's lag can be measured in time and not in records.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use abreast_record::Offset;

/// Records that arrive within this time share one mark.
const RESOLUTION: Duration = Duration::from_millis(5);
const MAX_MARKS: usize = 1024;

/// A list of marks. Each mark is an end offset, and a time by which all the records before that offset had arrived.
/// Merging marks can only make records seem younger, so a follower's lag is never overestimated.
#[derive(Default)]
pub(super) struct Timeline {
    marks: VecDeque<(Offset, Instant)>,
    last_mark_opened: Option<Instant>,
}

impl Timeline {
    pub fn extend_to(&mut self, end: Offset, now: Instant) {
        match self.marks.back_mut() {
            Some(last) if self.last_mark_opened.is_some_and(|opened| now < opened + RESOLUTION) => *last = (end, now),
            _ => {
                self.marks.push_back((end, now));
                self.last_mark_opened = Some(now);
            }
        }
        if self.marks.len() > MAX_MARKS {
            // Drop every second mark. The newest mark stays, and so does the oldest, which gives the lag of a stuck
            // follower.
            let mut keep = false;
            self.marks.retain(|_| {
                keep = !keep;
                keep
            });
        }
    }

    /// When the record at `offset` arrived, or `None` if it has not arrived yet.
    pub fn arrival(&self, offset: Offset) -> Option<Instant> {
        self.marks.get(self.marks.partition_point(|&(end, _)| end <= offset)).map(|&(_, time)| time)
    }

    pub fn forget_before(&mut self, offset: Offset) {
        self.marks.drain(..self.marks.partition_point(|&(end, _)| end <= offset));
    }
}
