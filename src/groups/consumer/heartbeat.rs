//! The heartbeat, with which a member of the consumer protocol joins, stays, learns its partitions and leaves. Also the
//! checks of such a member's requests about offsets. The checks are in the same order as Kafka's.

use std::net::IpAddr;

use abreast_config::GroupSettings;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;

use super::member::{JOINING, LEAVING, PAUSED, Progress};
use super::{Assignor, ConsumerGroup, MemberState};
use crate::groups::coordinator::{classic_group, no_such_group};
use crate::groups::member_requests::{client_host, client_id};
use crate::groups::{
    ConsumerHeartbeatRequest, ConsumerHeartbeatResponse, Context, GroupCoordinator, MAX_NAME_LEN, MemberIdentity,
    PendingResponse,
};
use crate::metadata::{FeatureLevel, NamePattern};

impl ConsumerHeartbeatRequest {
    /// The checks that need no coordinator.
    pub fn check(&self) -> Result<(), Refusal> {
        let MemberIdentity { id, instance } = &self.member;
        let is_blank = |text: &str| text.trim().is_empty();
        let mut names =
            [id].into_iter().chain(instance).chain(&self.rack).chain(&self.pattern).chain(self.topics.iter().flatten());
        let problem = match self.epoch {
            _ if is_blank(id) && (self.has_own_id || self.epoch > JOINING || self.epoch == LEAVING) => {
                "the member id is empty"
            }
            _ if is_blank(&self.group) => "the group's name is empty",
            _ if instance.iter().chain(&self.rack).any(|name| is_blank(name)) => "the instance id or the rack is empty",
            _ if names.any(|name| name.len() > MAX_NAME_LEN) => {
                &format!("a name or a pattern has at most {MAX_NAME_LEN} bytes")
            }
            JOINING if self.rebalance_timeout_ms.is_none() => "a member that joins must give its rebalance timeout",
            JOINING if self.owned.as_ref().is_none_or(|owned| !owned.is_empty()) => {
                "a member that joins must give an empty list of partitions"
            }
            JOINING if self.topics.is_none() && self.pattern.is_none() => {
                "a member that joins must give topics or a pattern"
            }
            PAUSED if instance.is_none() => "only a static member can pause",
            ..PAUSED => "the member epoch is below -2",
            _ => return self.assignor.as_deref().map(Assignor::named).transpose().map(drop),
        };
        Err(Refusal::new(ErrorCode::InvalidRequest, problem))
    }

    /// Whether the member has left nothing out, as it does after an error. It is then told its assignment again.
    fn is_full(&self) -> bool {
        self.rebalance_timeout_ms.is_some() && (self.topics.is_some() || self.pattern.is_some()) && self.owned.is_some()
    }

    /// Applies what the request says about the member. A field that is left out has not changed.
    fn update(&self, mut state: MemberState, client: IpAddr) -> Result<MemberState, Refusal> {
        if let Some(topics) = &self.topics {
            state.topics = topics.clone();
            state.topics.sort();
            state.topics.dedup();
        }
        Ok(MemberState {
            instance: self.member.instance.clone().or(state.instance),
            rack: self.rack.clone().or(state.rack),
            client_id: client_id(&self.client_id),
            client_host: client_host(client),
            rebalance_timeout_ms: self.rebalance_timeout_ms.unwrap_or(state.rebalance_timeout_ms),
            pattern: self.pattern.clone().unwrap_or(state.pattern),
            assignor: self.assignor.as_deref().map(Assignor::named).transpose()?.or(state.assignor),
            classic: None,
            ..state
        })
    }
}

impl GroupCoordinator {
    /// The request must have passed [`ConsumerHeartbeatRequest::check`]. A pattern matches only the topics that the
    /// client `may_describe`.
    pub fn consumer_heartbeat(
        &mut self,
        context: &Context,
        mut request: ConsumerHeartbeatRequest,
        client: IpAddr,
        may_describe: &dyn Fn(&str) -> bool,
    ) -> Result<PendingResponse<ConsumerHeartbeatResponse>, Refusal> {
        context.image.require_level(FeatureLevel(2), "group.protocol=consumer")?;
        self.check_pending_writes()?;
        let name = request.group.clone();
        if request.epoch == JOINING {
            // A request that is sure to fail must not create or convert the group.
            request.pattern.as_deref().map(NamePattern::new).transpose()?;
            self.create(context, &name)?;
            if request.member.id.is_empty() {
                request.member.id = self.new_uuid().to_string();
            }
        }
        let settings = context.image.group_settings(&name);
        self.with_group(context, &name, |group| {
            if request.epoch == JOINING && group.consumer.is_none() {
                group.convert_to_consumer_protocol(context, &settings)?;
            }
            let consumer = group.consumer.as_mut().ok_or_else(classic_group)?;
            let outcome = match request.epoch {
                LEAVING | PAUSED => consumer.leave(&request),
                _ => consumer.heartbeat(context, &settings, &request, client, may_describe),
            };
            group.after_members_changed(context);
            Ok(group.respond_when_committed(outcome?))
        })
        .ok_or_else(no_such_group)?
    }
}

impl ConsumerGroup {
    /// The id under which the group has the member so far, and the state from which the member goes on.
    fn find_sender<'a>(&'a self, request: &'a ConsumerHeartbeatRequest) -> Result<(&'a str, MemberState), Refusal> {
        let MemberIdentity { id, instance } = &request.member;
        if request.epoch != JOINING {
            let state = &self.check_member(id, instance.as_ref())?.state;
            return state.check_epoch(request.epoch, request.owned.as_ref()).map(|()| (id.as_str(), state.clone()));
        }
        let known_id = instance.as_ref().and_then(|instance| self.instances.get(instance)).unwrap_or(id);
        match self.members.get(known_id).map(|member| &member.state) {
            None => Ok((id, MemberState::default())),
            Some(state) if state.epoch == PAUSED || state.classic.is_some() => Ok((known_id, state.for_successor())),
            Some(state) if known_id == id => Ok((id, state.clone())),
            Some(_) => {
                let message = "another process has this instance id, and has not left the group";
                Err(Refusal::new(ErrorCode::UnreleasedInstanceId, message))
            }
        }
    }

    fn heartbeat(
        &mut self,
        context: &Context,
        settings: &GroupSettings,
        request: &ConsumerHeartbeatRequest,
        client: IpAddr,
        may_describe: &dyn Fn(&str) -> bool,
    ) -> Result<ConsumerHeartbeatResponse, Refusal> {
        let id = &request.member.id;
        let (known_id, state) = self.find_sender(request)?;
        let known_id = known_id.to_owned();
        let state = request.update(state, client)?;
        let assigned_before: Vec<_> = state.assigned.keys().copied().collect();
        let pattern = state.pattern.clone();
        let matches = self.find_matches(context, &pattern, may_describe)?;
        self.admit(context, &request.group, &known_id, id, state)?;
        if let Some(matches) = matches {
            self.set_matches(context, &pattern, matches);
        }
        self.update_targets(context, settings);
        self.reconcile(context.now, id, request.owned.as_ref());
        let member = self.member_mut(id)?;
        member.renew_session(context.now, settings);
        member.rebalance_deadline.take_if(|_| member.state.progress != Progress::Revoking);
        let assigned: Vec<_> = member.state.assigned.keys().copied().collect();
        Ok(ConsumerHeartbeatResponse {
            member_id: id.clone(),
            epoch: member.state.epoch,
            heartbeat_interval: settings.heartbeat_interval,
            assignment: (request.is_full() || assigned != assigned_before).then_some(assigned),
        })
    }

    fn leave(&mut self, request: &ConsumerHeartbeatRequest) -> Result<ConsumerHeartbeatResponse, Refusal> {
        let MemberIdentity { id, instance } = &request.member;
        self.check_member(id, instance.as_ref())?;
        match request.epoch {
            PAUSED => self.change_member(id, |member| {
                member.rebalance_deadline = None;
                member.state.epoch = PAUSED;
                member.state.revoking.clear();
                member.state.assigned.values_mut().for_each(|since| *since = JOINING);
            }),
            _ => self.dismiss(id),
        }
        Ok(ConsumerHeartbeatResponse { member_id: id.clone(), epoch: request.epoch, ..Default::default() })
    }

    /// Checks a commit that is not part of a transaction. `knows_epochs` is false for a request of the classic protocol.
    pub fn check_commit(
        &self,
        id: &str,
        epoch: i32,
        knows_epochs: bool,
        partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), Refusal> {
        if epoch < 0 && self.members.is_empty() {
            return Ok(());
        }
        let state = &self.member(id)?.state;
        if !knows_epochs && state.classic.is_none() {
            let message = "a member of the consumer protocol must commit with version 9 or later";
            return Err(Refusal::new(ErrorCode::UnsupportedVersion, message));
        }
        state.check_commit(epoch, partitions)
    }

    pub fn check_fetch(&self, id: &str, epoch: i32) -> Result<(), Refusal> {
        self.member(id)?.state.check_exact_epoch(epoch)
    }
}
