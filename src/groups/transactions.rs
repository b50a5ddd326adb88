//! Offsets in a transaction. They are written at once, and take effect when the transaction's marker commits them.
//!
//! The markers for a partition of the offsets topic are written by its coordinator, so a marker is applied before it is
//! answered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{Marker, PartitionId, ProducerId};
use tokio::sync::oneshot;

use super::coordinator::{GroupCoordinator, PendingWrite};
use super::group::Group;
use super::{MemberIdentity, PendingResponse};

/// The groups in which each producer's open transaction has offsets.
pub(super) type GroupsByProducer = BTreeMap<ProducerId, BTreeSet<Arc<str>>>;

impl Group {
    /// Unlike a plain commit, this is allowed in every phase. A producer that names no member is not checked at all.
    pub fn check_transactional_commit(
        &self,
        member: &MemberIdentity,
        generation: i32,
        partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), Refusal> {
        if generation < 0 && *member == MemberIdentity::default() {
            return Ok(());
        }
        if let Some(consumer) = &self.consumer {
            // Producers know only the classic protocol's error.
            return consumer.check_commit(&member.id, generation, true, partitions).map_err(|refusal| {
                match refusal.code() {
                    ErrorCode::StaleMemberEpoch => Refusal::new(ErrorCode::IllegalGeneration, refusal.message),
                    _ => refusal,
                }
            });
        }
        self.check_member(member)?;
        if generation != self.generation {
            let message = format!("the group is in generation {}, not {generation}", self.generation);
            return Err(Refusal::new(ErrorCode::IllegalGeneration, message));
        }
        Ok(())
    }
}

impl GroupCoordinator {
    /// The response comes once the marker is committed and applied.
    pub fn write_marker(&mut self, marker: Marker) -> Result<PendingResponse<()>, Refusal> {
        self.check_pending_writes()?;
        let (sender, receiver) = oneshot::channel();
        self.queue(marker.encode().1, None, PendingWrite::Marker(marker, sender));
        Ok(receiver)
    }

    /// Applies a committed marker. Returns the names of the groups that it has changed.
    pub(super) fn apply_marker(&mut self, marker: Marker) -> BTreeSet<Arc<str>> {
        let names = self.transactions.remove(&marker.producer.id).unwrap_or_default();
        for name in &names {
            if let Some(group) = self.groups.get_mut(name) {
                group.offsets.end_transaction(marker.producer.id, marker.outcome);
            }
        }
        names
    }
}
