//! Groups of the consumer protocol (KIP-848), in which the coordinator assigns the partitions.
//!
//! The group's epoch rises whenever the assignment has to change. The coordinator then computes a target for each
//! member, and each member moves to its target in its own heartbeats. No partition is ever held by two members.

mod assignors;
mod classic_members;
mod conversion;
mod describe;
mod heartbeat;
mod journal;
mod member;
mod subscriptions;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use abreast_config::GroupSettings;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{PartitionId, TopicId};
use rkyv::with::AsVec;
use rkyv::{Archive, Deserialize, Serialize};

pub(super) use self::assignors::Assignor;
pub(super) use self::journal::{Journal, RecordKey};
pub(super) use self::member::MemberState;
use self::member::{ConsumerMember, Progress};
use self::subscriptions::Subscriptions;
use super::group::{MEMBER_OVERHEAD, unknown_member};
use super::{Context, GroupState, MAX_GROUP_BYTES, MAX_MEMBERS};

/// The estimated memory for one partition or topic in a set, in bytes.
const ITEM_BYTES: usize = 24;

/// What is stored about a group, apart from its members.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct ConsumerGroupState {
    epoch: i32,
    /// The group epoch for which the members' targets were computed.
    target_epoch: i32,
    /// The topics that members subscribe to in this epoch, with their numbers of partitions.
    #[rkyv(with = AsVec)]
    topics: BTreeMap<TopicId, u32>,
    /// The topics that each of the members' patterns matches.
    #[rkyv(with = AsVec)]
    matches: BTreeMap<String, Vec<TopicId>>,
}

/// The members of one group, and the partitions that they hold.
///
/// A member's stored state is changed only through [`insert`](Self::insert) and [`remove`](Self::remove), which keep the
/// other fields right and note the record that has to be written.
pub(super) struct ConsumerGroup {
    state: ConsumerGroupState,
    members: BTreeMap<String, ConsumerMember>,
    /// The member id of each static member, by instance id.
    instances: BTreeMap<String, String>,
    /// The partitions that some member has been assigned, or has not yet released.
    held: BTreeSet<PartitionId>,
    subscriptions: Subscriptions,
    /// When the targets were last computed.
    assigned_at: Option<Instant>,
    member_bytes: usize,
    /// The records that have changed since the [`Journal`] last took them.
    changed: Vec<RecordKey>,
}

impl ConsumerGroup {
    pub fn new(epoch: i32) -> ConsumerGroup {
        ConsumerGroup {
            state: ConsumerGroupState { epoch, target_epoch: epoch, topics: BTreeMap::new(), matches: BTreeMap::new() },
            members: BTreeMap::new(),
            instances: BTreeMap::new(),
            held: BTreeSet::new(),
            subscriptions: Subscriptions::default(),
            assigned_at: None,
            member_bytes: 0,
            changed: vec![RecordKey::Group],
        }
    }

    pub fn restore_state(&mut self, state: ConsumerGroupState) {
        self.state = state;
    }

    /// Applies a member's record from the log. Call [`open`](Self::open) after the last record.
    pub fn restore_member(&mut self, id: String, state: Option<MemberState>, now: Instant) {
        match state {
            Some(state) => drop(self.members.insert(id, ConsumerMember::new(state, now))),
            None => drop(self.members.remove(&id)),
        }
    }

    /// Starts every member's timers afresh.
    pub fn open(&mut self, now: Instant, settings: &GroupSettings) {
        for (id, mut member) in std::mem::take(&mut self.members) {
            member.renew_session(now, settings);
            if member.state.progress == Progress::Revoking {
                member.start_rebalance_timer(now);
            }
            self.insert(id, member);
        }
        self.changed.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        let matches = self.state.matches.values().map(Vec::len).sum::<usize>();
        2 * MEMBER_OVERHEAD + self.member_bytes + ITEM_BYTES * (self.held.len() + self.state.topics.len() + matches)
    }

    pub fn group_state(&self) -> GroupState {
        let is_behind = |member: &ConsumerMember| !member.state.has_reached(self.state.target_epoch);
        if self.members.is_empty() {
            GroupState::Empty
        } else if self.state.target_epoch < self.state.epoch {
            GroupState::Assigning
        } else if self.members.values().any(is_behind) {
            GroupState::Reconciling
        } else {
            GroupState::Stable
        }
    }

    fn member(&self, id: &str) -> Result<&ConsumerMember, Refusal> {
        self.members.get(id).ok_or_else(unknown_member)
    }

    fn member_mut(&mut self, id: &str) -> Result<&mut ConsumerMember, Refusal> {
        self.members.get_mut(id).ok_or_else(unknown_member)
    }

    /// Checks that the member is in the group. For a static member, also checks that no later process has replaced it.
    fn check_member(&self, id: &str, instance: Option<&String>) -> Result<&ConsumerMember, Refusal> {
        match instance.map(|instance| self.instances.get(instance)) {
            Some(Some(current)) if current != id => Err(super::member_requests::fenced()),
            Some(None) => Err(unknown_member()),
            _ => self.member(id),
        }
    }

    fn insert(&mut self, id: String, member: ConsumerMember) {
        self.remove(&id);
        self.instances.extend(member.state.instance.clone().map(|instance| (instance, id.clone())));
        self.held.extend(member.state.held());
        self.subscriptions.add(&member.state);
        self.member_bytes += id.len() + member.state.memory_bytes();
        self.changed.push(RecordKey::Member(id.clone()));
        self.members.insert(id, member);
    }

    fn remove(&mut self, id: &str) -> Option<ConsumerMember> {
        let member = self.members.remove(id)?;
        member.state.instance.iter().for_each(|instance| drop(self.instances.remove(instance)));
        member.state.held().for_each(|partition| _ = self.held.remove(&partition));
        self.subscriptions.remove(&member.state);
        self.member_bytes -= id.len() + member.state.memory_bytes();
        self.changed.push(RecordKey::Member(id.to_owned()));
        Some(member)
    }

    fn change_member(&mut self, id: &str, change: impl FnOnce(&mut ConsumerMember)) {
        if let Some(mut member) = self.remove(id) {
            change(&mut member);
            self.insert(id.to_owned(), member);
        }
    }

    /// Takes a member out for good. Its partitions are free at once.
    fn dismiss(&mut self, id: &str) {
        if self.remove(id).is_some() {
            self.raise_epoch();
        }
        if self.members.is_empty() {
            self.state.target_epoch = self.state.epoch;
        }
    }

    /// Asks for new targets. Within one request the epoch rises only once.
    fn raise_epoch(&mut self) {
        if !self.changed.contains(&RecordKey::Group) || self.state.epoch == self.state.target_epoch {
            self.state.epoch = self.state.epoch.saturating_add(1);
            self.changed.push(RecordKey::Group);
        }
    }

    /// Stores a member under `id`, in the place of the member `replaces`, which may be the same or may not exist.
    fn admit(
        &mut self,
        context: &Context,
        group_name: &str,
        replaces: &str,
        id: &str,
        mut state: MemberState,
    ) -> Result<(), Refusal> {
        let old = self.members.get(replaces);
        if replaces == id && old.is_some_and(|old| old.state == state) {
            return Ok(());
        }
        let growth =
            (id.len() + state.memory_bytes()).saturating_sub(old.map_or(0, |old| id.len() + old.state.memory_bytes()));
        let count = self.members.len() + usize::from(old.is_none());
        let max_members = context.settings.max_consumer_group_size.min(MAX_MEMBERS);
        // The key of each member's record holds the group's name.
        if (old.is_none() && count > max_members)
            || (growth > 0 && self.member_bytes + growth + count * group_name.len() > MAX_GROUP_BYTES)
        {
            let message = format!(
                "a group has at most {max_members} members (group.consumer.max.size), with {MAX_GROUP_BYTES} bytes in all"
            );
            return Err(Refusal::new(ErrorCode::GroupMaxSizeReached, message));
        }
        if replaces != id && self.members.contains_key(id) {
            return Err(Refusal::new(ErrorCode::InvalidRequest, "another member of the group has this member id"));
        }
        self.subscriptions.check_limit(&state)?;
        context.check_memory(growth)?;
        let has_new_subscription = match old {
            Some(old) => !old.state.subscribes_like(&state),
            None => !state.topics.is_empty() || !state.pattern.is_empty(),
        };
        if has_new_subscription {
            // The member gives up what it no longer wants at once, even if the new targets have to wait.
            let wanted = self.topics_of(context.image, &state);
            state.target.retain(|partition| wanted.contains(&partition.topic));
        }
        let assignor = self.assignor();
        let old = self.remove(replaces);
        let rebalance_deadline = old.and_then(|old| old.rebalance_deadline);
        self.insert(id.to_owned(), ConsumerMember { rebalance_deadline, ..ConsumerMember::new(state, context.now) });
        if has_new_subscription || assignor != self.assignor() {
            self.raise_epoch();
        }
        Ok(())
    }

    /// The assignor that most members name.
    fn assignor(&self) -> Assignor {
        let votes = |assignor| self.members.values().filter(|member| member.state.assignor == Some(assignor)).count();
        if votes(Assignor::Range) > votes(Assignor::Uniform) { Assignor::Range } else { Assignor::Uniform }
    }

    /// Looks for changes to the subscribed topics, and computes new targets if they are due.
    fn update_targets(&mut self, context: &Context, settings: &GroupSettings) {
        self.refresh_topics(context.image);
        let is_too_soon = self.assigned_at.is_some_and(|at| context.now < at + settings.assignment_interval);
        if self.state.target_epoch == self.state.epoch || is_too_soon {
            return;
        }
        let targets = self.assignor().assign(&self.assignor_input(context.image));
        let changed = self.members.iter().zip(targets).filter(|((_, member), target)| member.state.target != *target);
        for (id, target) in changed.map(|((id, _), target)| (id.clone(), target)).collect::<Vec<_>>() {
            self.change_member(&id, |member| member.state.target = target);
        }
        self.state.target_epoch = self.state.epoch;
        self.assigned_at = Some(context.now);
        self.changed.push(RecordKey::Group);
    }

    /// Moves a member one step towards its target. `owned` is what the member says it has, if it says so.
    fn reconcile(&mut self, now: Instant, id: &str, owned: Option<&BTreeSet<PartitionId>>) {
        let Some(member) = self.members.get(id) else { return };
        let Some(next) = member.state.next_step(self.state.target_epoch, &self.held, owned) else { return };
        self.change_member(id, |member| {
            member.state = next;
            member.rebalance_deadline = None;
            if member.state.progress == Progress::Revoking {
                member.start_rebalance_timer(now);
            }
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.members.values().map(ConsumerMember::deadline).min()
    }

    pub fn on_timer(&mut self, group_name: &str, now: Instant) {
        let late = self.members.iter().filter(|(_, member)| member.deadline() <= now);
        for (id, has_expired) in late.map(|(id, member)| (id.clone(), member.expires <= now)).collect::<Vec<_>>() {
            let reason = if has_expired { "it sent no heartbeat in time" } else { "it did not rebalance in time" };
            tracing::info!(group = group_name, "member {id:?} was removed from its group: {reason}");
            self.dismiss(&id);
        }
    }
}
