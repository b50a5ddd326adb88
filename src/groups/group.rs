//! One group's members, and the phases of a rebalance. Some protocol is always common to all the members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::{
    DescribedGroup, DescribedMember, Generation, GroupState, JoinResponse, MemberIdentity, SyncResponse,
};
use abreast_net::assignment::Subscription;
use abreast_net::groups::CONSUMER;
use abreast_net::{ErrorCode, Refusal};

use super::coordinator::OnCommit;
use super::offsets::Offsets;
use super::records::{Membership, Profile};
use super::{Context, Waiter, answer};
use crate::metadata::Image;

/// What a member or a protocol takes in memory, beyond its text.
pub(super) const OVERHEAD: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Empty,
    /// The first members wait for more. If any come by `until`, they wait again, though not past `limit`.
    Gathering {
        until: Instant,
        limit: Instant,
        grew: bool,
    },
    /// Until every member has joined again.
    Preparing {
        until: Instant,
    },
    /// Until the leader's assignment has come, and is committed.
    Completing {
        storing: bool,
    },
    Stable,
}

pub(super) struct Member {
    pub profile: Profile,
    pub expires: Instant,
    /// It has been in no generation yet, and so can expire even while it waits for one.
    pub is_new: bool,
    /// By when it must ask for its assignment.
    pub sync_by: Option<Instant>,
    pub joining: Option<Waiter<JoinResponse>>,
    pub syncing: Option<Waiter<SyncResponse>>,
}

impl Profile {
    pub fn metadata(&self, protocol: &str) -> Option<&[u8]> {
        self.protocols.iter().find(|(name, _)| name == protocol).map(|(_, metadata)| &metadata[..])
    }

    /// Without the assignment. Its id is counted as a second copy of its names.
    pub fn weight(&self) -> usize {
        let names = self.instance.as_ref().map_or(0, String::len) + self.client_id.len() + self.client_host.len();
        let protocols = self.protocols.iter().map(|(name, metadata)| OVERHEAD + name.len() + metadata.len());
        OVERHEAD + 2 * names + protocols.sum::<usize>()
    }
}

impl Member {
    pub fn new(profile: Profile, now: Instant) -> Member {
        let mut member = Member { profile, expires: now, is_new: false, sync_by: None, joining: None, syncing: None };
        member.hear(now);
        member
    }

    pub fn hear(&mut self, now: Instant) {
        if !self.is_new {
            self.expires = now + Duration::from_millis(self.profile.session_millis.into());
        }
    }

    /// A member that waits for an answer sends no heartbeats.
    fn deadline(&self) -> Option<Instant> {
        let is_excused = !self.is_new && (self.joining.is_some() || self.syncing.is_some());
        (!is_excused).then_some(self.expires).into_iter().chain(self.sync_by).min()
    }

    pub fn turn_away(&mut self, refusal: &Refusal) {
        answer(self.joining.take(), || Err(refusal.clone()));
        answer(self.syncing.take(), || Err(refusal.clone()));
    }
}

#[derive(Default)]
pub(super) struct Group {
    pub name: Arc<str>,
    pub phase: Phase,
    pub generation: i32,
    /// Empty for a group that has only ever held offsets.
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub formed_at: i64,
    pub members: BTreeMap<String, Member>,
    /// The member id of each static member.
    pub instances: BTreeMap<String, String>,
    /// Ids that have been given out and not yet used, and when each lapses.
    pub invited: BTreeMap<String, Instant>,
    pub offsets: Offsets,
    /// The membership is to be written, and this done once it is committed.
    pub to_store: Option<OnCommit>,
    /// The weight and the deadline that the coordinator last noted.
    pub noted: (usize, Option<Instant>),
}

pub(super) fn rebalancing() -> Refusal {
    Refusal::new(ErrorCode::RebalanceInProgress, "the group is rebalancing")
}

pub(super) fn unknown_member() -> Refusal {
    Refusal::new(ErrorCode::UnknownMemberId, "the group has no such member; it may have been silent for too long")
}

impl Group {
    /// Every member begins a new session.
    pub fn restore(&mut self, stored: Membership, now: Instant) {
        let members = stored.members.into_iter();
        self.members = members.map(|(id, profile)| (id, Member::new(profile, now))).collect();
        let instance = |(id, member): (&String, &Member)| Some((member.profile.instance.clone()?, id.clone()));
        self.instances = self.members.iter().filter_map(instance).collect();
        self.phase = if self.members.is_empty() { Phase::Empty } else { Phase::Stable };
        (self.generation, self.formed_at, self.leader) = (stored.generation, stored.formed_at, stored.leader);
        (self.protocol_type, self.protocol) = (stored.protocol_type, stored.protocol);
    }

    pub fn membership(&self) -> Membership {
        Membership {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            formed_at: self.formed_at,
            members: self.members.iter().map(|(id, member)| (id.clone(), member.profile.clone())).collect(),
        }
    }

    /// It has no members, and expects none.
    pub fn is_vacant(&self) -> bool {
        self.phase == Phase::Empty && self.invited.is_empty()
    }

    pub fn state(&self) -> GroupState {
        match self.phase {
            Phase::Empty => GroupState::Empty,
            Phase::Gathering { .. } | Phase::Preparing { .. } => GroupState::PreparingRebalance,
            Phase::Completing { .. } => GroupState::CompletingRebalance,
            Phase::Stable => GroupState::Stable,
        }
    }

    pub fn describe(&self) -> DescribedGroup {
        let is_stable = self.phase == Phase::Stable;
        let shown = |bytes: &[u8]| if is_stable { bytes.to_vec() } else { Vec::new() };
        let members = self.members.iter().map(|(id, Member { profile, .. })| DescribedMember {
            name: MemberIdentity { id: id.clone(), instance: profile.instance.clone() },
            client_id: profile.client_id.clone(),
            client_host: profile.client_host.clone(),
            metadata: shown(profile.metadata(&self.protocol).unwrap_or_default()),
            assignment: shown(&profile.assignment),
        });
        DescribedGroup {
            state: self.state(),
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: if is_stable { self.protocol.clone() } else { String::new() },
            members: members.collect(),
        }
    }

    /// The existing topics that the members read. `None` if that cannot be told, and so may be any.
    pub fn subscribed(&self, image: &Image) -> Option<BTreeSet<String>> {
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            topics.extend(self.topics_of(&member.profile)?.into_iter().filter(|it| image.topic_named(it).is_some()));
        }
        Some(topics)
    }

    pub fn topics_of(&self, profile: &Profile) -> Option<BTreeSet<String>> {
        let metadata = profile.metadata(&self.protocol).filter(|_| self.protocol_type == CONSUMER)?;
        Some(Subscription::decode(metadata)?.topics.into_iter().collect())
    }

    pub fn members_weight(&self) -> usize {
        let invited = self.invited.keys().map(|id| OVERHEAD + id.len());
        self.members.values().map(|member| member.profile.weight()).chain(invited).sum()
    }

    pub fn assignments_weight(&self) -> usize {
        self.members.values().map(|member| member.profile.assignment.len()).sum()
    }

    pub fn weight(&self) -> usize {
        let names = self.name.len() + self.protocol_type.len() + self.protocol.len() + self.leader.len();
        4 * OVERHEAD + names + self.members_weight() + self.assignments_weight() + self.offsets.weight()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let of_phase = match self.phase {
            Phase::Gathering { until, .. } | Phase::Preparing { until } => Some(until),
            _ => None,
        };
        self.members.values().filter_map(Member::deadline).chain(self.invited.values().copied()).chain(of_phase).min()
    }

    pub fn on_timer(&mut self, context: &Context) {
        self.invited.retain(|_, lapses| context.now < *lapses);
        if self.expel("was silent for too long", |member| member.deadline().is_some_and(|due| due <= context.now)) {
            self.rebalance(context);
        }
        self.advance(context);
    }

    /// Returns whether there were any.
    fn expel(&mut self, why: &str, is_out: impl Fn(&Member) -> bool) -> bool {
        let out: Vec<_> = self.members.iter().filter(|(_, member)| is_out(member)).map(|(id, _)| id.clone()).collect();
        for id in &out {
            tracing::info!("member {id:?} of group {:?} {why}", self.name);
            self.remove(id);
        }
        !out.is_empty()
    }

    pub fn remove(&mut self, id: &str) {
        let Some(mut member) = self.members.remove(id) else { return };
        member.turn_away(&unknown_member());
        if let Some(instance) = &member.profile.instance {
            self.instances.remove(instance);
        }
    }

    fn rebalance_timeout(&self) -> Duration {
        let longest = self.members.values().map(|member| member.profile.rebalance_millis).max();
        Duration::from_millis(longest.unwrap_or(0).into())
    }

    /// Begins a rebalance, unless one is waiting for members already.
    pub fn rebalance(&mut self, context: &Context) {
        let limit = context.now + self.rebalance_timeout();
        match self.phase {
            Phase::Empty => {
                let until = context.now + context.settings.initial_rebalance_delay;
                self.phase = Phase::Gathering { until, limit, grew: false };
            }
            Phase::Completing { .. } | Phase::Stable => {
                self.answer_syncs(context.now, Err(rebalancing()));
                self.members.values_mut().for_each(|member| member.sync_by = None);
                self.phase = Phase::Preparing { until: limit };
            }
            Phase::Gathering { .. } | Phase::Preparing { .. } => {}
        }
        self.advance(context);
    }

    /// Forms the next generation, if there is nobody left to wait for.
    pub fn advance(&mut self, context: &Context) {
        let all_joined = || self.invited.is_empty() && self.members.values().all(|member| member.joining.is_some());
        match self.phase {
            Phase::Gathering { until, limit, grew: true } if until <= context.now && context.now < limit => {
                let until = limit.min(context.now + context.settings.initial_rebalance_delay);
                self.phase = Phase::Gathering { until, limit, grew: false };
            }
            Phase::Gathering { until, .. } if until <= context.now => self.form(context),
            Phase::Preparing { until } if until <= context.now || all_joined() => self.form(context),
            _ => {}
        }
    }

    fn form(&mut self, context: &Context) {
        // A static member keeps its place until its session ends.
        self.expel("did not join in time", |member| member.joining.is_none() && member.profile.instance.is_none());
        let joined = || self.members.iter().filter(|(_, member)| member.joining.is_some()).map(|(id, _)| id);
        let leader = joined().find(|id| **id == self.leader).or_else(|| joined().next()).cloned();
        if leader.is_none() && !self.members.is_empty() {
            let until = context.now + self.rebalance_timeout().max(Duration::from_secs(1));
            self.phase = Phase::Preparing { until };
            return;
        }
        self.leader = leader.unwrap_or_default();
        self.protocol = self.vote().unwrap_or_default().to_owned();
        (self.generation, self.formed_at) = (self.generation.checked_add(1).unwrap_or(1), context.clock);
        tracing::info!("group {:?} is in generation {} (members: {})", self.name, self.generation, self.members.len());
        if self.members.is_empty() {
            (self.phase, self.to_store) = (Phase::Empty, Some(OnCommit::Nothing));
            return;
        }
        self.phase = Phase::Completing { storing: false };
        let (sync_by, mut waiters) = (Some(context.now + self.rebalance_timeout()), Vec::new());
        for (id, member) in &mut self.members {
            (member.is_new, member.sync_by, member.profile.assignment) = (false, sync_by, Vec::new());
            member.hear(context.now);
            waiters.push((id.clone(), member.joining.take()));
        }
        for (id, waiter) in waiters {
            answer(waiter, || Ok(JoinResponse::Generation(self.generation_for(&id))));
        }
    }

    pub fn all_support(&self, protocol: &str) -> bool {
        self.members.values().all(|member| member.profile.metadata(protocol).is_some())
    }

    /// Each member votes for its favourite of the protocols that all support. The leader's order breaks a tie.
    pub fn vote(&self) -> Option<&str> {
        let offered = self.members.get(&self.leader)?.profile.protocols.iter();
        let mut votes: Vec<_> = offered.filter(|(name, _)| self.all_support(name)).map(|(name, _)| (name, 0)).collect();
        for member in self.members.values() {
            let mut wishes = member.profile.protocols.iter();
            let favourite = wishes.find_map(|(wish, _)| votes.iter().position(|(name, _)| *name == wish))?;
            votes[favourite].1 += 1;
        }
        votes.into_iter().rev().max_by_key(|&(_, count)| count).map(|(name, _)| name.as_str())
    }

    pub fn generation_for(&self, id: &str) -> Generation {
        let shown = (id == self.leader).then_some(&self.members).into_iter().flatten();
        let members = shown.map(|(id, Member { profile, .. })| {
            let name = MemberIdentity { id: id.clone(), instance: profile.instance.clone() };
            (name, profile.metadata(&self.protocol).unwrap_or_default().to_vec())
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

    pub fn answer_syncs(&mut self, now: Instant, outcome: Result<(), Refusal>) {
        for member in self.members.values_mut().filter(|member| member.syncing.is_some()) {
            member.hear(now);
            answer(member.syncing.take(), || {
                let (protocol_type, protocol) = (self.protocol_type.clone(), self.protocol.clone());
                let assignment = member.profile.assignment.clone();
                outcome.clone().map(|()| SyncResponse { protocol_type, protocol, assignment })
            });
        }
    }

    /// The write of a generation's assignment has ended.
    pub fn on_assigned(&mut self, context: &Context, generation: i32, outcome: Result<(), Refusal>) {
        if (self.generation, self.phase) == (generation, Phase::Completing { storing: true }) {
            self.phase = Phase::Stable;
            self.answer_syncs(context.now, outcome.clone());
            if outcome.is_err() {
                self.rebalance(context);
            }
        }
    }
}
