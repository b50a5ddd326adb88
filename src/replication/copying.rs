//! The leader of a mirrored partition, which appends the source's batches at their own offsets.
//!
//! Nothing else is ever appended to such a partition. So the end of its log is all the progress that a mirror has to keep.

use std::time::Instant;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, LeaderEpoch, Marker, Offset, ProducerEpoch, ProducerId, TransactionOutcome};
use bytes::BytesMut;

use super::{Effect, Replica, Role};

/// Is set in the id of each producer that comes from the source, so that no such id is ever that of a producer here.
pub const COPIED_PRODUCER: u64 = 1 << 62;

/// Batches from the source, which follow each other with no gap.
pub struct CopiedBatches {
    /// The leader epoch in which the mirror has read the end of this log.
    pub leader_epoch: LeaderEpoch,
    /// Where the log must end, and so where the first batch starts.
    pub from: Offset,
    pub batches: Vec<(BatchHeader, BytesMut)>,
    /// The start of the source's log. This log's start follows it, as far as records are committed.
    pub source_start: Offset,
    pub deadline: Instant,
}

/// The marker that aborts a producer's open transaction.
pub fn abort_marker(id: ProducerId, epoch: u16, timestamp: i64) -> (BatchHeader, BytesMut) {
    let producer = ProducerEpoch { id, epoch };
    Marker { producer, outcome: TransactionOutcome::Abort, coordinator_epoch: LeaderEpoch(0), decided_at: timestamp }
        .encode()
}

impl<W> Replica<W> {
    /// The response comes once the batches, and all before them, are committed.
    pub fn on_copy(&mut self, now: Instant, copied: CopiedBatches, waiter: W) {
        let local = &mut self.local;
        let is_current = local.assignment.policy.is_mirrored && local.state().leader_epoch == copied.leader_epoch;
        let refusal = match &mut self.role {
            Role::Leader(_) if !local.state().has_min_isr() => {
                Refusal::new(ErrorCode::NotEnoughReplicas, "too few replicas are in sync")
            }
            Role::Leader(leader_state) if is_current && local.log.end == copied.from => {
                for (header, bytes) in copied.batches {
                    assert_eq!(header.base_offset, local.log.end, "the mirror leaves no gap between batches");
                    leader_state.append(local, now, header, bytes);
                }
                local.advance_start(copied.source_start);
                return leader_state.respond_when_committed(local, now, copied.from, copied.deadline, waiter);
            }
            _ => {
                Refusal::new(ErrorCode::NotLeaderOrFollower, "the partition has changed since the mirror read its end")
            }
        };
        local.effects.push(Effect::Respond(waiter, Err(refusal)));
    }

    /// On a promoted partition, aborts the transactions whose markers were never copied. No coordinator here knows them, so
    /// they would hold back the last stable offset for ever.
    pub(super) fn abort_copied_transactions(&mut self, now: Instant) {
        let local = &mut self.local;
        let Role::Leader(leader_state) = &mut self.role else { return };
        let open = local.log.producers.transactions.all_open().filter(|(id, _)| id.0 & COPIED_PRODUCER != 0);
        let markers: Vec<_> = open.map(|(id, open)| abort_marker(id, open.epoch, open.timestamp)).collect();
        for (header, bytes) in markers {
            leader_state.append(local, now, header, bytes);
            leader_state.advance(local, now);
        }
    }
}
