//! One group, with its members and the phases of a rebalance in the classic protocol. There is always at least one protocol that every member
//! supports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_net::assignment::{Subscription, has_user_data};
use abreast_net::groups::CONSUMER;
use abreast_net::{ErrorCode, Refusal};

use super::consumer::{ConsumerGroup, Journal};
use super::coordinator::OnCommit;
use super::messages::{
    DescribedGroup, DescribedMember, Generation, GroupState, GroupType, JoinResponse, MemberIdentity, SyncResponse,
};
use super::offset_store::Offsets;
use super::records::{GroupMetadata, MemberProfile};
use super::{Context, ResponseSender, respond};
use crate::metadata::Image;

/// The estimated memory of a member or a protocol in bytes, not counting its strings and metadata.
pub(super) const MEMBER_OVERHEAD: usize = 256;

/// Where a group is in the rebalance protocol. It has more detail than the [`GroupState`] that clients see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Empty,
    /// The first members of an empty group wait for more, for `group.initial.rebalance.delay.ms`. If another member
    /// joins before `until`, the wait is repeated, but not past `limit`.
    InitialDelay {
        until: Instant,
        limit: Instant,
        has_new_members: bool,
    },
    /// The group waits for every member to join again, but not past `until`.
    Preparing {
        until: Instant,
    },
    /// The group waits for the leader's assignment. Then, with `storing`, it waits for that assignment to be committed.
    Completing {
        storing: bool,
    },
    Stable,
}

/// One member of a group, with its deadlines and its requests that are waiting for a response.
pub(super) struct Member {
    pub profile: MemberProfile,
    /// When the member's session times out.
    pub expires: Instant,
    /// The member has not been in a generation yet. Its session can time out even while its join request waits.
    pub is_new: bool,
    /// The member is removed if it has not sent its sync request by this time.
    pub sync_deadline: Option<Instant>,
    pub awaiting_join: Option<ResponseSender<JoinResponse>>,
    pub awaiting_sync: Option<ResponseSender<SyncResponse>>,
}

impl MemberProfile {
    pub fn metadata(&self, protocol: &str) -> Option<&[u8]> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| &metadata[..])
    }

    /// The estimated memory of the member, without its assignment. The member's id is not in the profile, so the
    /// strings are counted twice to cover the id.
    pub fn memory_bytes(&self) -> usize {
        let string_bytes =
            self.instance.as_ref().map_or(0, String::len) + self.client_id.len() + self.client_host.len();
        let protocols = self.protocols.iter().map(|(name, metadata)| MEMBER_OVERHEAD + name.len() + metadata.len());
        MEMBER_OVERHEAD + 2 * string_bytes + protocols.sum::<usize>()
    }
}

impl Member {
    pub fn new(profile: MemberProfile, now: Instant) -> Member {
        let mut member = Member {
            profile,
            expires: now,
            is_new: false,
            sync_deadline: None,
            awaiting_join: None,
            awaiting_sync: None,
        };
        member.renew_session(now);
        member
    }

    /// Restarts the session timeout. A new member keeps the deadline of its first join.
    pub fn renew_session(&mut self, now: Instant) {
        if !self.is_new {
            self.expires = now + Duration::from_millis(self.profile.session_timeout_ms.into());
        }
    }

    /// When the member is to be removed. A member sends no heartbeats while it waits for a response, so its session
    /// does not time out during that wait, unless the member is new.
    fn deadline(&self) -> Option<Instant> {
        let is_session_paused = !self.is_new && (self.awaiting_join.is_some() || self.awaiting_sync.is_some());
        (!is_session_paused).then_some(self.expires).into_iter().chain(self.sync_deadline).min()
    }

    /// Fails the member's waiting join and sync requests.
    pub fn fail_requests(&mut self, refusal: &Refusal) {
        respond(self.awaiting_join.take(), || Err(refusal.clone()));
        respond(self.awaiting_sync.take(), || Err(refusal.clone()));
    }
}

/// A group's share of the coordinator's memory estimate, and the time of the group's timer.
#[derive(Clone, Copy, Default)]
pub(super) struct Tracked {
    pub bytes: usize,
    pub deadline: Option<Instant>,
}

/// One consumer group. It owns the members and the committed offsets.
///
/// A group writes nothing and sets no timer itself. After each change, the coordinator takes `pending_store`, and
/// arranges to call [`on_timer`](Self::on_timer) at the group's [`deadline`](Self::deadline).
#[derive(Default)]
pub(super) struct Group {
    pub name: Arc<str>,
    pub phase: Phase,
    pub generation: i32,
    /// Empty for a group that has only ever held offsets.
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    /// When the current generation began, in Unix milliseconds.
    pub formed_at: i64,
    pub members: BTreeMap<String, Member>,
    /// The member id of each static member, by instance id.
    pub instances: BTreeMap<String, String>,
    /// The member ids that have been given out but not yet used to join, and when each expires.
    pub pending_members: BTreeMap<String, Instant>,
    /// The last assignment had data of the assignor's own. This outlasts the assignment, which a rebalance drops.
    pub has_user_data: bool,
    pub offsets: Offsets,
    /// Set while the group uses the consumer protocol. All its members are then in there, and `phase` is `Empty`.
    pub consumer: Option<Box<ConsumerGroup>>,
    pub journal: Journal,
    /// Set when the group's metadata has to be written. It says what to do when that write ends.
    pub pending_store: Option<OnCommit>,
    /// The values that the coordinator recorded after the last change.
    pub tracked: Tracked,
}

pub(super) fn rebalancing() -> Refusal {
    Refusal::new(ErrorCode::RebalanceInProgress, "the group is rebalancing")
}

pub(super) fn unknown_member() -> Refusal {
    Refusal::new(ErrorCode::UnknownMemberId, "the group has no such member; the member's session may have timed out")
}

impl Group {
    /// Replaces the group's state with stored metadata. Every member begins a new session.
    pub fn restore(&mut self, stored: GroupMetadata, now: Instant) {
        let members = stored.members.into_iter();
        self.members = members.map(|(id, profile)| (id, Member::new(profile, now))).collect();
        let instance = |(id, member): (&String, &Member)| Some((member.profile.instance.clone()?, id.clone()));
        self.instances = self.members.iter().filter_map(instance).collect();
        self.phase = if self.members.is_empty() { Phase::Empty } else { Phase::Stable };
        self.note_assignment();
        self.generation = stored.generation;
        self.formed_at = stored.formed_at;
        self.leader = stored.leader;
        self.protocol_type = stored.protocol_type;
        self.protocol = stored.protocol;
    }

    /// Call this whenever the members have got a new assignment.
    pub fn note_assignment(&mut self) {
        self.has_user_data = self.members.values().any(|member| has_user_data(&member.profile.assignment));
    }

    pub fn to_metadata(&self) -> GroupMetadata {
        GroupMetadata {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            formed_at: self.formed_at,
            members: self.members.iter().map(|(id, member)| (id.clone(), member.profile.clone())).collect(),
        }
    }

    /// Whether the group has neither members nor pending members.
    pub fn has_no_members(&self) -> bool {
        self.is_empty() && self.pending_members.is_empty()
    }

    /// Whether the group is in the state `Empty`.
    pub fn is_empty(&self) -> bool {
        self.phase == Phase::Empty && self.consumer.as_ref().is_none_or(|consumer| consumer.is_empty())
    }

    pub fn group_type(&self) -> GroupType {
        if self.consumer.is_some() { GroupType::Consumer } else { GroupType::Classic }
    }

    pub fn state(&self) -> GroupState {
        match self.phase {
            Phase::Empty => self.consumer.as_ref().map_or(GroupState::Empty, |consumer| consumer.group_state()),
            Phase::InitialDelay { .. } | Phase::Preparing { .. } => GroupState::PreparingRebalance,
            Phase::Completing { .. } => GroupState::CompletingRebalance,
            Phase::Stable => GroupState::Stable,
        }
    }

    pub fn describe(&self, image: &Image) -> DescribedGroup {
        if let Some(consumer) = &self.consumer {
            return consumer.describe_as_classic(image);
        }
        let is_stable = self.phase == Phase::Stable;
        let if_stable = |bytes: &[u8]| if is_stable { bytes.to_vec() } else { Vec::new() };
        let members = self.members.iter().map(|(id, Member { profile, .. })| DescribedMember {
            name: MemberIdentity { id: id.clone(), instance: profile.instance.clone() },
            client_id: profile.client_id.clone(),
            client_host: profile.client_host.clone(),
            metadata: if_stable(profile.metadata(&self.protocol).unwrap_or_default()),
            assignment: if_stable(&profile.assignment),
        });
        DescribedGroup {
            group_type: GroupType::Classic,
            state: self.state(),
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: if is_stable { self.protocol.clone() } else { String::new() },
            members: members.collect(),
        }
    }

    /// The existing topics that the members subscribe to. `None` if a subscription cannot be decoded, in which case the
    /// members may be reading any topic.
    pub fn subscribed_topics(&self, image: &Image) -> Option<BTreeSet<String>> {
        let ids = self.consumer.iter().flat_map(|consumer| consumer.subscribed_topics(image).into_keys());
        let mut topics: BTreeSet<_> = ids.filter_map(|id| Some(image.topics.get(&id)?.name.to_string())).collect();
        for member in self.members.values() {
            topics.extend(
                self.topics_of(&member.profile)?.into_iter().filter(|topic| image.topic_named(topic).is_some()),
            );
        }
        Some(topics)
    }

    /// The topics in one member's subscription. `None` if the group is not a consumer group, or if the subscription
    /// cannot be decoded.
    pub fn topics_of(&self, profile: &MemberProfile) -> Option<BTreeSet<String>> {
        let metadata = profile.metadata(&self.protocol).filter(|_| self.protocol_type == CONSUMER)?;
        Some(Subscription::decode(metadata)?.topics.into_iter().collect())
    }

    /// The estimated memory of the members and the pending members, without assignments.
    pub fn member_bytes(&self) -> usize {
        let pending_members = self.pending_members.keys().map(|id| MEMBER_OVERHEAD + id.len());
        self.members.values().map(|member| member.profile.memory_bytes()).chain(pending_members).sum()
    }

    pub fn assignment_bytes(&self) -> usize {
        self.members.values().map(|member| member.profile.assignment.len()).sum()
    }

    pub fn memory_bytes(&self) -> usize {
        let string_bytes = self.name.len() + self.protocol_type.len() + self.protocol.len() + self.leader.len();
        let consumer_bytes = self.consumer.as_ref().map_or(0, |consumer| consumer.memory_bytes());
        let member_bytes = self.member_bytes() + self.assignment_bytes() + consumer_bytes;
        4 * MEMBER_OVERHEAD + string_bytes + member_bytes + self.offsets.memory_bytes()
    }

    /// The next time at which [`on_timer`](Self::on_timer) has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let phase_deadline = match self.phase {
            Phase::InitialDelay { until, .. } | Phase::Preparing { until } => Some(until),
            _ => None,
        };
        self.members
            .values()
            .filter_map(Member::deadline)
            .chain(self.pending_members.values().copied())
            .chain(phase_deadline)
            .chain(self.consumer.as_ref().and_then(|consumer| consumer.deadline()))
            .min()
    }

    pub fn on_timer(&mut self, context: &Context) {
        if let Some(consumer) = &mut self.consumer {
            consumer.on_timer(&self.name, context.now);
            return self.after_members_changed(context);
        }
        self.pending_members.retain(|_, expires| context.now < *expires);
        if self.remove_members("it sent no heartbeat or sync request in time", |member| {
            member.deadline().is_some_and(|due| due <= context.now)
        }) {
            self.rebalance(context);
        }
        self.try_complete_join(context);
    }

    /// Removes the members that match `predicate`, and logs `reason` for each. Returns whether any member was removed.
    fn remove_members(&mut self, reason: &str, predicate: impl Fn(&Member) -> bool) -> bool {
        let removed: Vec<_> =
            self.members.iter().filter(|(_, member)| predicate(member)).map(|(id, _)| id.clone()).collect();
        for id in &removed {
            tracing::info!(group = &*self.name, "member {id:?} was removed from its group: {reason}");
            self.remove(id);
        }
        !removed.is_empty()
    }

    pub fn remove(&mut self, id: &str) {
        let Some(mut member) = self.members.remove(id) else { return };
        member.fail_requests(&unknown_member());
        if let Some(instance) = &member.profile.instance {
            self.instances.remove(instance);
        }
    }

    fn rebalance_timeout(&self) -> Duration {
        let longest = self.members.values().map(|member| member.profile.rebalance_timeout_ms).max();
        Duration::from_millis(longest.unwrap_or(0).into())
    }

    /// Begins a rebalance, unless the group is already waiting for its members to join.
    pub fn rebalance(&mut self, context: &Context) {
        let limit = context.now + self.rebalance_timeout();
        match self.phase {
            Phase::Empty => {
                let until = context.now + context.settings.initial_rebalance_delay;
                self.phase = Phase::InitialDelay { until, limit, has_new_members: false };
            }
            Phase::Completing { .. } | Phase::Stable => {
                self.respond_to_syncs(context.now, Err(rebalancing()));
                self.members.values_mut().for_each(|member| member.sync_deadline = None);
                self.phase = Phase::Preparing { until: limit };
            }
            Phase::InitialDelay { .. } | Phase::Preparing { .. } => {}
        }
        self.try_complete_join(context);
    }

    /// Begins the next generation, if every member has joined or the wait is over.
    pub fn try_complete_join(&mut self, context: &Context) {
        let all_joined =
            || self.pending_members.is_empty() && self.members.values().all(|member| member.awaiting_join.is_some());
        match self.phase {
            Phase::InitialDelay { until, limit, has_new_members: true }
                if until <= context.now && context.now < limit =>
            {
                let until = limit.min(context.now + context.settings.initial_rebalance_delay);
                self.phase = Phase::InitialDelay { until, limit, has_new_members: false };
            }
            Phase::InitialDelay { until, .. } if until <= context.now => self.begin_generation(context),
            Phase::Preparing { until } if until <= context.now || all_joined() => self.begin_generation(context),
            _ => {}
        }
    }

    /// Begins the next generation: chooses its leader and protocol, and answers the waiting join requests. If the only
    /// members left are static members that have not joined, the group keeps waiting.
    fn begin_generation(&mut self, context: &Context) {
        // A static member stays in the group until its session times out.
        self.remove_members("it did not join the rebalance in time", |member| {
            member.awaiting_join.is_none() && member.profile.instance.is_none()
        });
        let joined = || self.members.iter().filter(|(_, member)| member.awaiting_join.is_some()).map(|(id, _)| id);
        let leader = joined().find(|id| **id == self.leader).or_else(|| joined().next()).cloned();
        if leader.is_none() && !self.members.is_empty() {
            let until = context.now + self.rebalance_timeout().max(Duration::from_secs(1));
            self.phase = Phase::Preparing { until };
            return;
        }
        self.leader = leader.unwrap_or_default();
        self.protocol = self.select_protocol().unwrap_or_default().to_owned();
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.formed_at = context.clock;
        tracing::info!(
            group = &*self.name,
            "the group is in generation {} (members: {})",
            self.generation,
            self.members.len()
        );
        if self.members.is_empty() {
            self.phase = Phase::Empty;
            self.has_user_data = false;
            self.pending_store = Some(OnCommit::Nothing);
            return;
        }
        self.phase = Phase::Completing { storing: false };
        let sync_deadline = Some(context.now + self.rebalance_timeout());
        let mut senders = Vec::new();
        for (id, member) in &mut self.members {
            member.is_new = false;
            member.sync_deadline = sync_deadline;
            member.profile.assignment = Vec::new();
            member.renew_session(context.now);
            senders.push((id.clone(), member.awaiting_join.take()));
        }
        for (id, sender) in senders {
            respond(sender, || Ok(JoinResponse::Generation(self.generation_for(&id))));
        }
    }

    pub fn all_support(&self, protocol: &str) -> bool {
        self.members.values().all(|member| member.profile.metadata(protocol).is_some())
    }

    /// Chooses among the protocols that every member supports. Each member votes for the one that it prefers, and the
    /// leader's order of preference breaks a tie.
    pub fn select_protocol(&self) -> Option<&str> {
        let offered = self.members.get(&self.leader)?.profile.protocols.iter();
        let mut votes: Vec<_> = offered.filter(|(name, _)| self.all_support(name)).map(|(name, _)| (name, 0)).collect();
        for member in self.members.values() {
            let mut preferences = member.profile.protocols.iter();
            let choice =
                preferences.find_map(|(preferred, _)| votes.iter().position(|(name, _)| *name == preferred))?;
            votes[choice].1 += 1;
        }
        votes.into_iter().rev().max_by_key(|&(_, count)| count).map(|(name, _)| name.as_str())
    }

    /// The current generation, as the member `id` sees it. Only the leader gets the list of members.
    pub fn generation_for(&self, id: &str) -> Generation {
        let visible = (id == self.leader).then_some(&self.members).into_iter().flatten();
        let members = visible.map(|(id, Member { profile, .. })| {
            let identity = MemberIdentity { id: id.clone(), instance: profile.instance.clone() };
            (identity, profile.metadata(&self.protocol).unwrap_or_default().to_vec())
        });
        Generation {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            skip_assignment: false,
            member_id: id.to_owned(),
            members: members.collect(),
        }
    }

    /// Answers every waiting sync request, with the member's assignment or with the error in `outcome`.
    pub fn respond_to_syncs(&mut self, now: Instant, outcome: Result<(), Refusal>) {
        for member in self.members.values_mut().filter(|member| member.awaiting_sync.is_some()) {
            member.renew_session(now);
            respond(member.awaiting_sync.take(), || {
                let protocol_type = self.protocol_type.clone();
                let protocol = self.protocol.clone();
                let assignment = member.profile.assignment.clone();
                outcome.clone().map(|()| SyncResponse { protocol_type, protocol, assignment })
            });
        }
    }

    /// Handles the outcome of writing a generation's assignment. If the write failed, the group rebalances again.
    pub fn on_assignment_written(&mut self, context: &Context, generation: i32, outcome: Result<(), Refusal>) {
        if (self.generation, self.phase) == (generation, Phase::Completing { storing: true }) {
            self.phase = Phase::Stable;
            self.respond_to_syncs(context.now, outcome.clone());
            if outcome.is_err() {
                self.rebalance(context);
            }
        }
    }
}
