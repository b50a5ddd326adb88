//! What a replica may return to a consumer: only committed records, and nothing that is based on a stale high
//! watermark.

use std::ops::Range;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Offset};
use abreast_storage::{EpochEnd, LogMetadata};

use super::leader::LeaderState;
use super::{Replica, Role};

/// Which records of transactions a consumer wants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsolationLevel {
    /// All records below the high watermark.
    #[default]
    ReadUncommitted,
    /// Only the records below the last stable offset, with the list of the aborted transactions among them.
    ReadCommitted,
}

impl<W> Replica<W> {
    /// The offset below which a consumer with this isolation level may read.
    pub fn readable_end(&self, isolation: IsolationLevel) -> Offset {
        match isolation {
            IsolationLevel::ReadUncommitted => self.local.high_watermark,
            IsolationLevel::ReadCommitted => self.stable_end(),
        }
    }

    fn check_epoch(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<(), Refusal> {
        let current = self.local.state().leader_epoch;
        let code = match current_leader_epoch.unwrap_or(current).cmp(&current) {
            std::cmp::Ordering::Less => ErrorCode::FencedLeaderEpoch,
            std::cmp::Ordering::Greater => ErrorCode::UnknownLeaderEpoch,
            std::cmp::Ordering::Equal => return Ok(()),
        };
        Err(Refusal::new(code, format!("node {} knows leader epoch {current}", self.local.me)))
    }

    /// Checks that this replica is the leader, and that `current_leader_epoch`, if there is one, is its epoch.
    fn leader_state(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<&LeaderState<W>, Refusal> {
        self.check_epoch(current_leader_epoch)?;
        if let Role::Leader(leader_state) = &self.role { Ok(leader_state) } else { Err(self.not_leader()) }
    }

    pub(super) fn not_leader(&self) -> Refusal {
        Refusal::new(ErrorCode::NotLeaderOrFollower, format!("node {} does not lead this partition", self.local.me))
    }

    /// The offsets that a consumer at `offset` may read now. The range is empty if the consumer has to wait.
    ///
    /// An in-sync follower serves records up to its own high watermark. It never reports an offset as out of range,
    /// because its log may be behind the leader's at either end: it sends the consumer to the leader. A follower that
    /// has lost the controller serves nothing, because it would not learn of its eviction, and its consumers would wait
    /// for ever.
    pub fn readable(
        &self,
        current_leader_epoch: Option<LeaderEpoch>,
        offset: Offset,
        last_epoch: Option<LeaderEpoch>,
        isolation: IsolationLevel,
    ) -> Result<Range<Offset>, Refusal> {
        self.check_epoch(current_leader_epoch)?;
        let local = &self.local;
        let committed = offset..self.readable_end(isolation).max(offset);
        let is_known_in_sync = local.state().isr.contains(&local.me) && !local.shard_health.is_controller_lost();
        match &self.role {
            Role::Leader(_) => self.check_position(offset, last_epoch).map(|()| committed),
            Role::Follower(follower_state) if follower_state.is_reconciled() && is_known_in_sync => {
                let is_valid = committed.is_empty() || self.check_position(offset, last_epoch).is_ok();
                if is_valid { Ok(committed) } else { Err(self.not_leader()) }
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
        if let Some(truncated_at) = known_end.filter(|&truncated_at| truncated_at < offset) {
            let message =
                format!("the log was truncated to offset {truncated_at} after records up to {offset} were read");
            return Err(Refusal::new(ErrorCode::LogTruncated, message));
        }
        if !(*start..=*end).contains(&offset) {
            let message = format!("offset {offset} is outside the log, which runs from {start} to {end}");
            return Err(Refusal::new(ErrorCode::OffsetOutOfRange, message));
        }
        Ok(())
    }

    pub fn earliest(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<Offset, Refusal> {
        self.leader_state(current_leader_epoch).map(|_| self.local.log.start)
    }

    /// The end offset of `epoch`. A consumer whose last record is of that epoch must not be beyond this offset. `None`
    /// if the epoch has not begun.
    pub fn end_of_epoch(
        &self,
        current_leader_epoch: Option<LeaderEpoch>,
        epoch: LeaderEpoch,
    ) -> Result<Option<EpochEnd>, Refusal> {
        let LogMetadata { start, end, epochs, .. } = &self.local.log;
        let before_all = EpochEnd { epoch, end: *start };
        let has_begun = epoch <= self.local.state().leader_epoch;
        self.leader_state(current_leader_epoch)
            .map(|_| has_begun.then(|| epochs.end_of(epoch, *end).unwrap_or(before_all)))
    }

    /// The high watermark. Fails while it may still be below a high watermark that an earlier leader returned.
    pub fn latest(&self, current_leader_epoch: Option<LeaderEpoch>) -> Result<Offset, Refusal> {
        if self.local.high_watermark >= self.leader_state(current_leader_epoch)?.epoch_start {
            return Ok(self.local.high_watermark);
        }
        let message = "the new leader does not know the end of the log until more in-sync replicas have fetched";
        Err(Refusal::new(ErrorCode::OffsetNotAvailable, message))
    }
}
