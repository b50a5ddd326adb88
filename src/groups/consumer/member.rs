//! One member of a group of the consumer protocol, and its steps towards its target.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use abreast_config::GroupSettings;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;
use rkyv::with::AsVec;
use rkyv::{Archive, Deserialize, Serialize};

use super::{Assignor, ITEM_BYTES};
use crate::groups::group::MEMBER_OVERHEAD;

/// The epoch with which a member joins, or joins again.
pub(super) const JOINING: i32 = 0;
pub(super) const LEAVING: i32 = -1;
/// The epoch of a static member that has stopped. It keeps its partitions until its session ends.
pub(super) const PAUSED: i32 = -2;

/// How far a member has got towards the target of its epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) enum Progress {
    #[default]
    Stable,
    /// The member has to release partitions before it can go to the next epoch.
    Revoking,
    /// Other members have not yet released some of this member's target.
    Waiting,
}

/// What only a member of the classic protocol has.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct ClassicDetails {
    pub session_timeout_ms: u32,
    /// The name and the metadata of each protocol that the member supports, in order of preference.
    pub protocols: Vec<(String, Vec<u8>)>,
}

/// What is stored about a member.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(in crate::groups) struct MemberState {
    pub(super) instance: Option<String>,
    pub(super) rack: Option<String>,
    pub(super) client_id: String,
    pub(super) client_host: String,
    pub(super) rebalance_timeout_ms: u32,
    /// The subscribed names, sorted.
    pub(super) topics: Vec<String>,
    /// Empty if the member has no pattern.
    pub(super) pattern: String,
    pub(super) assignor: Option<Assignor>,
    pub(super) classic: Option<ClassicDetails>,
    pub(super) epoch: i32,
    pub(super) previous_epoch: i32,
    pub(super) progress: Progress,
    /// Each partition with the epoch at which the member got it.
    #[rkyv(with = AsVec)]
    pub(super) assigned: BTreeMap<PartitionId, i32>,
    /// The partitions that the member has been told to release, in the same form.
    #[rkyv(with = AsVec)]
    pub(super) revoking: BTreeMap<PartitionId, i32>,
    #[rkyv(with = AsVec)]
    pub(super) target: BTreeSet<PartitionId>,
}

impl MemberState {
    pub(super) fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.assigned.keys().chain(self.revoking.keys()).copied()
    }

    pub(super) fn subscribes_like(&self, other: &MemberState) -> bool {
        (&self.topics, &self.pattern) == (&other.topics, &other.pattern)
    }

    pub(super) fn has_reached(&self, target_epoch: i32) -> bool {
        self.epoch == target_epoch && self.progress == Progress::Stable
    }

    pub(super) fn memory_bytes(&self) -> usize {
        let protocols = self.classic.iter().flat_map(|classic| &classic.protocols);
        let protocol_bytes: usize =
            protocols.map(|(name, metadata)| MEMBER_OVERHEAD + name.len() + metadata.len()).sum();
        let fixed = [&self.client_id, &self.client_host, &self.pattern];
        let strings = fixed.into_iter().chain(&self.instance).chain(&self.rack).chain(&self.topics);
        let partitions = self.assigned.len() + self.revoking.len() + self.target.len();
        MEMBER_OVERHEAD
            + protocol_bytes
            + strings.map(|text| ITEM_BYTES + text.len()).sum::<usize>()
            + ITEM_BYTES * partitions
    }

    /// The state with which another process of this static member begins.
    pub(super) fn for_successor(&self) -> MemberState {
        MemberState { epoch: JOINING, previous_epoch: JOINING, ..self.clone() }
    }

    /// A member may have missed the response with its epoch. It can go on if it has nothing that it should not have.
    pub(super) fn check_epoch(&self, epoch: i32, owned: Option<&BTreeSet<PartitionId>>) -> Result<(), Refusal> {
        let owns_only_assigned = || owned.is_some_and(|owned| owned.iter().all(|id| self.assigned.contains_key(id)));
        if epoch == self.epoch || (epoch == self.previous_epoch && epoch < self.epoch && owns_only_assigned()) {
            return Ok(());
        }
        let message = format!(
            "the member is at epoch {}, not {epoch}; it must give up all its partitions and join again",
            self.epoch
        );
        Err(Refusal::new(ErrorCode::FencedMemberEpoch, message))
    }

    /// Whether a partition that the member waits for has been released.
    pub(super) fn can_take_more(&self, held: &BTreeSet<PartitionId>) -> bool {
        self.progress == Progress::Waiting && self.target.iter().any(|partition| !held.contains(partition))
    }

    /// The member's next state, or `None` if it stays as it is. `held` has the partitions of all members, and `owned` is
    /// what this member says it has. A member that does not say so has released nothing.
    pub(super) fn next_step(
        &self,
        target_epoch: i32,
        held: &BTreeSet<PartitionId>,
        owned: Option<&BTreeSet<PartitionId>>,
    ) -> Option<MemberState> {
        let still_owns = |partitions: &BTreeMap<PartitionId, i32>| {
            partitions.keys().any(|partition| owned.is_none_or(|owned| owned.contains(partition)))
        };
        let is_at_target = self.has_reached(target_epoch) && self.assigned.len() == self.target.len();
        if is_at_target || still_owns(&self.revoking) {
            return None;
        }
        let (mut assigned, mut revoking): (BTreeMap<_, _>, BTreeMap<_, _>) =
            self.assigned.iter().partition(|(partition, _)| self.target.contains(partition));
        let (epoch, progress) = if still_owns(&revoking) {
            (self.epoch, Progress::Revoking)
        } else {
            revoking.clear();
            let is_free = |partition: &&PartitionId| !held.contains(partition) || self.revoking.contains_key(partition);
            assigned.extend(self.target.iter().filter(is_free).map(|&partition| (partition, target_epoch)));
            (target_epoch, if assigned.len() == self.target.len() { Progress::Stable } else { Progress::Waiting })
        };
        let is_same =
            (epoch, progress, &assigned, &revoking) == (self.epoch, self.progress, &self.assigned, &self.revoking);
        (!is_same).then(|| MemberState {
            epoch,
            previous_epoch: self.epoch,
            progress,
            assigned,
            revoking,
            ..self.clone()
        })
    }

    /// A commit may race the heartbeat that raises the member's epoch. So an earlier epoch is accepted for partitions
    /// that the member has held ever since that epoch.
    pub(super) fn check_commit(
        &self,
        epoch: i32,
        mut partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), Refusal> {
        let is_held_since =
            |id: PartitionId| self.assigned.get(&id).or(self.revoking.get(&id)).is_some_and(|&since| since <= epoch);
        if epoch < self.epoch && partitions.all(is_held_since) {
            return Ok(());
        }
        self.check_exact_epoch(epoch)
    }

    pub(super) fn check_exact_epoch(&self, epoch: i32) -> Result<(), Refusal> {
        if epoch == self.epoch {
            return Ok(());
        }
        let code = if self.classic.is_some() { ErrorCode::IllegalGeneration } else { ErrorCode::StaleMemberEpoch };
        Err(Refusal::new(code, format!("the member is at epoch {}, not {epoch}", self.epoch)))
    }
}

/// A member with its timers.
pub(super) struct ConsumerMember {
    pub state: MemberState,
    /// When the member's session times out.
    pub expires: Instant,
    /// When the member must have released its partitions. For a classic member, when it must have joined or synced.
    pub rebalance_deadline: Option<Instant>,
}

impl ConsumerMember {
    /// Call [`renew_session`](Self::renew_session) next.
    pub fn new(state: MemberState, now: Instant) -> ConsumerMember {
        ConsumerMember { state, expires: now, rebalance_deadline: None }
    }

    pub fn renew_session(&mut self, now: Instant, settings: &GroupSettings) {
        let own = self.state.classic.as_ref().map(|classic| Duration::from_millis(classic.session_timeout_ms.into()));
        self.expires = now + own.unwrap_or(settings.session_timeout);
    }

    /// A timer that is running goes on.
    pub fn start_rebalance_timer(&mut self, now: Instant) {
        self.rebalance_deadline.get_or_insert(now + Duration::from_millis(self.state.rebalance_timeout_ms.into()));
    }

    pub fn deadline(&self) -> Instant {
        self.rebalance_deadline.map_or(self.expires, |deadline| deadline.min(self.expires))
    }
}
