//! What a consumer may be told: only what is committed, and nothing that rests on a stale high watermark.

use std::ops::Range;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Offset};
use abreast_storage::{EpochEnd, LogMetadata};

use super::leader::Leading;
use super::{Replica, Role};

impl<W> Replica<W> {
    fn check_epoch(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<(), Refusal> {
        let current = self.local.state().leader_epoch;
        let code = match current_leader_epoch.unwrap_or(current).cmp(&current) {
            std::cmp::Ordering::Less => ErrorCode::FencedLeaderEpoch,
            std::cmp::Ordering::Greater => ErrorCode::UnknownLeaderEpoch,
            std::cmp::Ordering::Equal => return Ok(()),
        };
        Err(Refusal::new(code, format!("node {} knows leader epoch {current}", self.local.me)))
    }

    /// Checks that this replica leads, in the epoch that the caller believes in if it names one.
    fn leading(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<&Leading<W>, Refusal> {
        self.check_epoch(current_leader_epoch)?;
        if let Role::Leader(leading) = &self.role { Ok(leading) } else { Err(self.not_leader()) }
    }

    pub(super) fn not_leader(&self) -> Refusal {
        Refusal::new(ErrorCode::NotLeaderOrFollower, format!("node {} does not lead this partition", self.local.me))
    }

    /// The offsets that a consumer at `offset` may be shown now. The range is empty if it has to wait.
    ///
    /// An in-sync follower serves up to its own high watermark. It leaves it to the leader to say that an offset is
    /// wrong, since its own log may be behind at either end. Without the controller it would never learn of its
    /// eviction, and its consumers would wait for ever.
    pub fn readable(
        &self,
        current_leader_epoch: Option<LeaderEpoch>,
        offset: Offset,
        last_epoch: Option<LeaderEpoch>,
    ) -> Result<Range<Offset>, Refusal> {
        self.check_epoch(current_leader_epoch)?;
        let local = &self.local;
        let committed = offset..local.high_watermark.max(offset);
        let is_known_in_sync = local.state().isr.contains(&local.me) && !local.shard_health.is_controller_lost();
        match &self.role {
            Role::Leader(_) => self.check_position(offset, last_epoch).map(|()| committed),
            Role::Follower(following) if following.is_reconciled() && is_known_in_sync => {
                let is_placed = committed.is_empty() || self.check_position(offset, last_epoch).is_ok();
                if is_placed { Ok(committed) } else { Err(self.not_leader()) }
            }
            _ => Err(self.not_leader()),
        }
    }

    fn check_position(&self, offset: Offset, last_epoch: Option<LeaderEpoch>) -> Result<(), Refusal> {
        let LogMetadata { start, end, epochs, .. } = &self.local.log;
        if last_epoch > Some(self.local.state().leader_epoch) {
            return Err(Refusal::new(ErrorCode::UnknownLeaderEpoch, "the consumer has read from a later leader"));
        }
        let known_end = last_epoch.and_then(|epoch| epochs.end_of(epoch, *end)).map(|found| found.end);
        if let Some(cut) = known_end.filter(|&cut| cut < offset) {
            let message = format!("the log was cut back to offset {cut} after records up to {offset} were read");
            return Err(Refusal::new(ErrorCode::LogTruncated, message));
        }
        if !(*start..=*end).contains(&offset) {
            let message = format!("offset {offset} is outside the log, which runs from {start} to {end}");
            return Err(Refusal::new(ErrorCode::OffsetOutOfRange, message));
        }
        Ok(())
    }

    pub fn earliest(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<Offset, Refusal> {
        self.leading(current_leader_epoch).map(|_| self.local.log.start)
    }

    /// Where a consumer that last read in `epoch` must not be beyond. `None` if that epoch has yet to begin.
    pub fn end_of_epoch(
        &self,
        current_leader_epoch: Option<LeaderEpoch>,
        epoch: LeaderEpoch,
    ) -> Result<Option<EpochEnd>, Refusal> {
        let LogMetadata { start, end, epochs, .. } = &self.local.log;
        let before_all = EpochEnd { epoch, end: *start };
        let has_begun = epoch <= self.local.state().leader_epoch;
        self.leading(current_leader_epoch).map(|_| has_begun.then(|| epochs.end_of(epoch, *end).unwrap_or(before_all)))
    }

    /// The high watermark, once it is sure not to be below one that an earlier leader gave out.
    pub fn latest(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<Offset, Refusal> {
        if self.local.high_watermark >= self.leading(current_leader_epoch)?.epoch_start {
            return Ok(self.local.high_watermark);
        }
        let message = "the new leader has not yet heard from enough in-sync replicas to know the end of the log";
        Err(Refusal::new(ErrorCode::OffsetNotAvailable, message))
    }
}
