//! The requests of classic members in a group of the consumer protocol.
//!
//! The coordinator assigns for these members too, so none of them is a leader. A member's generation is its epoch, and a
//! join takes the place of the heartbeat in which it would report its partitions.

use std::net::IpAddr;

use abreast_net::Refusal;
use abreast_net::assignment::{Subscription, encode_assignment};
use abreast_net::groups::CONSUMER;
use uuid::Uuid;

use super::describe::with_names;
use super::member::{ClassicDetails, ConsumerMember, Progress};
use super::{ConsumerGroup, MemberState};
use crate::groups::group::{Group, rebalancing, unknown_member};
use crate::groups::member_requests::{inconsistent, profile_of};
use crate::groups::offsets::partition_ids;
use crate::groups::records::MemberProfile;
use crate::groups::{
    Context, Generation, HeartbeatRequest, JoinRequest, JoinResponse, MemberIdentity, Outcome, PendingResponse,
    SyncRequest, SyncResponse, ready_response,
};

impl MemberProfile {
    pub(super) fn subscription(&self) -> Option<Subscription> {
        Subscription::decode(&self.protocols.first()?.1)
    }

    /// Applies what a classic member's join has said to its `state`.
    pub(super) fn update(self, mut topics: Vec<String>, state: MemberState) -> MemberState {
        topics.sort();
        topics.dedup();
        MemberState {
            instance: self.instance,
            client_id: self.client_id,
            client_host: self.client_host,
            rebalance_timeout_ms: self.rebalance_timeout_ms,
            topics,
            pattern: String::new(),
            assignor: None,
            classic: Some(ClassicDetails { session_timeout_ms: self.session_timeout_ms, protocols: self.protocols }),
            ..state
        }
    }
}

impl Group {
    fn consumer_mut(&mut self) -> Result<&mut ConsumerGroup, Refusal> {
        self.consumer.as_deref_mut().ok_or_else(unknown_member)
    }

    pub fn join_consumer_group(
        &mut self,
        context: &Context,
        request: JoinRequest,
        client: IpAddr,
        uuid: Uuid,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        let consumer = self.consumer_mut()?;
        let profile = profile_of(&request, client);
        let JoinRequest { group: name, member: identity, .. } = &request;
        let subscription = consumer.check_classic_join(context, &request, &profile)?;
        let mut id = identity.id.clone();
        if id.is_empty() {
            id = format!("{}-{uuid}", identity.instance.as_ref().unwrap_or(&profile.client_id));
            if identity.instance.is_none() && request.requires_member_id {
                return Ok(ready_response(JoinResponse::IdRequired(id)));
            }
        } else if identity.instance.is_some() {
            consumer.check_member(&id, identity.instance.as_ref())?;
        }
        let known_id =
            identity.instance.as_ref().and_then(|instance| consumer.instances.get(instance)).unwrap_or(&id).clone();
        let state = match consumer.members.get(&known_id) {
            Some(member) if known_id == id => member.state.clone(),
            Some(member) => member.state.for_successor(),
            None => MemberState::default(),
        };
        let protocol = profile.protocols.first().map(|(name, _)| name.clone()).unwrap_or_default();
        consumer.admit(context, name, &known_id, &id, profile.update(subscription.topics, state))?;
        let settings = context.image.group_settings(name);
        consumer.update_targets(context, &settings);
        consumer.reconcile(context.now, &id, Some(&partition_ids(context.image, &subscription.owned)));
        let member = consumer.member_mut(&id)?;
        member.renew_session(context.now, &settings);
        member.rebalance_deadline = None;
        member.start_rebalance_timer(context.now);
        let generation = Generation {
            generation: member.state.epoch,
            protocol_type: CONSUMER.into(),
            protocol,
            leader: String::new(),
            skip_assignment: false,
            member_id: id,
            members: Vec::new(),
        };
        // This member may have taken the place of the last member of the consumer protocol.
        self.after_members_changed(context);
        Ok(self.respond_when_committed(JoinResponse::Generation(generation)))
    }

    pub fn sync_consumer_group(
        &mut self,
        context: &Context,
        request: &SyncRequest,
    ) -> Result<PendingResponse<SyncResponse>, Refusal> {
        let consumer = self.consumer_mut()?;
        let target_epoch = consumer.state.target_epoch;
        let member = consumer.renew_classic_session(context, &request.group, &request.member, request.generation)?;
        let protocols = member.state.classic.iter().flat_map(|classic| classic.protocols.first());
        let protocol: String = protocols.map(|(name, _)| name.as_str()).collect();
        if request.protocol_type.as_ref().is_some_and(|requested| requested != CONSUMER)
            || request.protocol.as_ref().is_some_and(|requested| *requested != protocol)
        {
            return Err(inconsistent("the request does not name the protocol of this generation"));
        }
        // A member that has to release partitions learns which from this response, so it must get one.
        if member.state.epoch < target_epoch && member.state.progress != Progress::Revoking {
            return Err(rebalancing());
        }
        member.rebalance_deadline = None;
        let assignment = encode_assignment(&with_names(context.image, member.state.assigned.keys()));
        Ok(self.respond_when_committed(SyncResponse { protocol_type: CONSUMER.into(), protocol, assignment }))
    }

    /// The group's members, who may be of either protocol, leave or are removed by an operator.
    pub fn leave_consumer_group(
        &mut self,
        context: &Context,
        members: Vec<MemberIdentity>,
    ) -> (Vec<(MemberIdentity, Outcome)>, PendingResponse<()>) {
        let mut leave = |identity: &MemberIdentity| {
            let consumer = self.consumer_mut()?;
            let id = match identity.instance.as_ref().filter(|_| identity.id.is_empty()) {
                Some(instance) => consumer.instances.get(instance).ok_or_else(unknown_member)?,
                None => consumer.check_member(&identity.id, identity.instance.as_ref()).map(|_| &identity.id)?,
            };
            consumer.dismiss(&id.clone());
            Ok::<_, Refusal>(())
        };
        let outcomes: Vec<_> =
            members.iter().map(|identity| leave(identity).map_err(|refusal| refusal.code())).collect();
        self.after_members_changed(context);
        (members.into_iter().zip(outcomes).collect(), self.respond_when_committed(()))
    }
}

impl ConsumerGroup {
    /// The classic members keep a protocol in common, because the group may become classic again.
    fn check_classic_join(
        &self,
        context: &Context,
        request: &JoinRequest,
        profile: &MemberProfile,
    ) -> Result<Subscription, Refusal> {
        let is_common = |(name, _): &(String, Vec<u8>)| {
            let mut others = self.members.values().filter_map(|member| member.state.classic.as_ref());
            others.all(|classic| classic.protocols.iter().any(|(offered, _)| offered == name))
        };
        if !context.settings.group_migration.allows_mixing() && !self.members.contains_key(&request.member.id) {
            return Err(inconsistent(
                "the group uses the consumer protocol, and group.consumer.migration.policy is disabled",
            ));
        }
        if request.protocol_type != CONSUMER || !profile.protocols.iter().any(is_common) {
            return Err(inconsistent("the member offers no protocol that all the others support"));
        }
        profile.subscription().ok_or_else(|| inconsistent("the member's subscription cannot be read"))
    }

    fn renew_classic_session(
        &mut self,
        context: &Context,
        group_name: &str,
        identity: &MemberIdentity,
        generation: i32,
    ) -> Result<&mut ConsumerMember, Refusal> {
        let state = &self.check_member(&identity.id, identity.instance.as_ref())?.state;
        state.classic.as_ref().ok_or_else(unknown_member)?;
        state.check_exact_epoch(generation)?;
        let member = self.member_mut(&identity.id)?;
        member.renew_session(context.now, &context.image.group_settings(group_name));
        Ok(member)
    }

    /// Tells the member to join again whenever its assignment can change.
    pub fn classic_heartbeat(&mut self, context: &Context, request: &HeartbeatRequest) -> Result<(), Refusal> {
        self.renew_classic_session(context, &request.group, &request.member, request.generation)?;
        self.update_targets(context, &context.image.group_settings(&request.group));
        let state = &self.member(&request.member.id)?.state;
        if state.epoch < self.state.target_epoch
            || state.progress == Progress::Revoking
            || state.can_take_more(&self.held)
        {
            self.member_mut(&request.member.id)?.start_rebalance_timer(context.now);
            return Err(rebalancing());
        }
        Ok(())
    }
}
