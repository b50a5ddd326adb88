//! The requests that members send to their group: join, sync, heartbeat and leave. The checks are in the same order as
//! Kafka's, because clients act on which error they get.

use std::net::IpAddr;
use std::time::Duration;

use abreast_net::{ErrorCode, Refusal};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::coordinator::OnCommit;
use super::group::{Group, Member, Phase, rebalancing, unknown_member};
use super::messages::{
    Generation, HeartbeatRequest, JoinRequest, JoinResponse, MemberIdentity, Outcome, SyncRequest, SyncResponse,
};
use super::records::MemberProfile;
use super::{
    Context, MAX_ASSIGNMENT_BYTES, MAX_GROUP_BYTES, MAX_MEMBERS, MAX_NAME_LEN, MAX_PROTOCOLS, PendingResponse,
    ready_response, respond,
};

/// A new member is removed if its first join is not answered within this time, however long the rebalance may take. Its
/// client has probably given up the request by then.
const NEW_MEMBER_JOIN_TIMEOUT: Duration = Duration::from_secs(300);
/// A longer client id is truncated.
const MAX_CLIENT_ID_CHARS: usize = 255;

pub(super) fn fenced() -> Refusal {
    Refusal::new(ErrorCode::FencedInstanceId, "another process has joined the group under this instance id")
}

pub(super) fn inconsistent(message: &str) -> Refusal {
    Refusal::new(ErrorCode::InconsistentGroupProtocol, message)
}

pub(super) fn client_id(given: &str) -> String {
    given.chars().take(MAX_CLIENT_ID_CHARS).collect()
}

/// Kafka's tools show the address with a slash in front.
pub(super) fn client_host(client: IpAddr) -> String {
    format!("/{client}")
}

pub(super) fn profile_of(request: &JoinRequest, client: IpAddr) -> MemberProfile {
    let session_timeout_ms = request.session_timeout_ms.unsigned_abs();
    MemberProfile {
        instance: request.member.instance.clone(),
        client_id: client_id(&request.client_id),
        client_host: client_host(client),
        session_timeout_ms,
        rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().unwrap_or(session_timeout_ms),
        protocols: request
            .protocols
            .iter()
            .map(|protocol| (protocol.name.clone(), protocol.metadata.clone()))
            .collect(),
        assignment: Vec::new(),
    }
}

/// The checks of a join request that do not depend on the group.
pub(super) fn check_join(context: &Context, request: &JoinRequest) -> Result<(), Refusal> {
    let allowed = context.settings.min_group_session_timeout..=context.settings.max_group_session_timeout;
    if !u64::try_from(request.session_timeout_ms).is_ok_and(|millis| allowed.contains(&Duration::from_millis(millis))) {
        let requested = request.session_timeout_ms;
        let min = allowed.start().as_millis();
        let max = allowed.end().as_millis();
        let message = format!("the session timeout is {requested} ms, and must be from {min} to {max}");
        return Err(Refusal::new(ErrorCode::InvalidSessionTimeout, message));
    }
    let protocols = request.protocols.iter().map(|protocol| &protocol.name);
    let mut names = protocols.chain([&request.protocol_type]).chain(&request.member.instance);
    // A member id is made of a name and a UUID.
    let has_long_id = request.member.id.len() > 2 * MAX_NAME_LEN;
    if request.protocols.len() > MAX_PROTOCOLS || has_long_id || names.any(|name| name.len() > MAX_NAME_LEN) {
        let message =
            format!("a member has at most {MAX_PROTOCOLS} protocols, and a name has at most {MAX_NAME_LEN} bytes");
        return Err(Refusal::new(ErrorCode::InvalidRequest, message));
    }
    Ok(())
}

impl Group {
    /// Checks that the member is in the group. For a static member, also checks that no later process has replaced it.
    pub fn check_member(&self, identity: &MemberIdentity) -> Result<(), Refusal> {
        match identity.instance.as_ref().map(|instance| self.instances.get(instance)) {
            Some(Some(current)) if *current != identity.id => Err(fenced()),
            Some(None) => Err(unknown_member()),
            _ if self.members.contains_key(&identity.id) => Ok(()),
            _ => Err(unknown_member()),
        }
    }

    /// Checks that a request comes from a member of the current generation, and restarts that member's session timeout.
    pub fn check_and_renew_session(
        &mut self,
        context: &Context,
        identity: &MemberIdentity,
        generation: i32,
    ) -> Result<&mut Member, Refusal> {
        self.check_member(identity)?;
        if generation != self.generation {
            let message = format!("the group is in generation {}, not {generation}", self.generation);
            return Err(Refusal::new(ErrorCode::IllegalGeneration, message));
        }
        let member = self.members.get_mut(&identity.id).ok_or_else(unknown_member)?;
        member.renew_session(context.now);
        Ok(member)
    }

    /// Checks that the member's protocols suit the group, and that the member fits within the size limits.
    fn check_can_join(
        &self,
        context: &Context,
        id: &str,
        protocol_type: &str,
        profile: &MemberProfile,
    ) -> Result<(), Refusal> {
        let mut offered = profile.protocols.iter();
        if self.phase == Phase::Empty && (protocol_type.is_empty() || offered.len() == 0) {
            return Err(inconsistent("a member needs a protocol type and a protocol"));
        }
        if self.phase != Phase::Empty
            && (protocol_type != self.protocol_type || !offered.any(|(name, _)| self.all_support(name)))
        {
            return Err(inconsistent("the member offers no protocol that all the others support"));
        }
        let id = profile.instance.as_ref().and_then(|instance| self.instances.get(instance)).map_or(id, String::as_str);
        let known = self.members.get(id);
        let growth = profile.memory_bytes().saturating_sub(known.map_or(0, |member| member.profile.memory_bytes()));
        let is_additional = known.is_none() && !self.pending_members.contains_key(id);
        let max_members = context.settings.max_group_size.min(MAX_MEMBERS);
        if (is_additional && self.members.len() + self.pending_members.len() >= max_members)
            || (growth > 0 && self.member_bytes() + growth > MAX_GROUP_BYTES)
        {
            let message = format!(
                "a group has at most {max_members} members (group.max.size), with {MAX_GROUP_BYTES} bytes in all"
            );
            return Err(Refusal::new(ErrorCode::GroupMaxSizeReached, message));
        }
        context.check_memory(growth)
    }

    /// Handles a join request. If the member needs a new id, `uuid` becomes part of that id.
    pub fn join(
        &mut self,
        context: &Context,
        request: JoinRequest,
        client: IpAddr,
        uuid: Uuid,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        if self.consumer.is_some() && !self.is_empty() {
            return self.join_consumer_group(context, request, client, uuid);
        }
        let profile = profile_of(&request, client);
        let JoinRequest { member: identity, protocol_type, .. } = request;
        self.check_can_join(context, &identity.id, &protocol_type, &profile)?;
        if identity.id.is_empty() {
            self.convert_to_classic_protocol(context);
        }
        if identity.instance.is_none() && self.pending_members.remove(&identity.id).is_some() {
            return Ok(self.add_member(context, identity.id, protocol_type, profile));
        }
        if !identity.id.is_empty() {
            self.check_member(&identity)?;
            return self.rejoin(context, &identity.id, profile);
        }
        let id = format!("{}-{uuid}", identity.instance.as_ref().unwrap_or(&profile.client_id));
        match identity.instance.map(|instance| self.instances.get(&instance).cloned()) {
            Some(Some(old)) => self.replace_static_member(context, old, id, profile, request.can_skip_assignment),
            None if request.requires_member_id => {
                self.pending_members
                    .insert(id.clone(), context.now + Duration::from_millis(profile.session_timeout_ms.into()));
                Ok(ready_response(JoinResponse::IdRequired(id)))
            }
            _ => Ok(self.add_member(context, id, protocol_type, profile)),
        }
    }

    fn add_member(
        &mut self,
        context: &Context,
        id: String,
        protocol_type: String,
        profile: MemberProfile,
    ) -> PendingResponse<JoinResponse> {
        if self.members.is_empty() {
            self.leader = id.clone();
            self.protocol_type = protocol_type;
        }
        if let Phase::InitialDelay { has_new_members, .. } = &mut self.phase {
            *has_new_members = true;
        }
        self.instances.extend(profile.instance.clone().map(|instance| (instance, id.clone())));
        let (sender, receiver) = oneshot::channel();
        let expires = context.now + NEW_MEMBER_JOIN_TIMEOUT;
        let member = Member { is_new: true, expires, awaiting_join: Some(sender), ..Member::new(profile, context.now) };
        self.members.insert(id, member);
        self.rebalance(context);
        receiver
    }

    fn rejoin(
        &mut self,
        context: &Context,
        id: &str,
        profile: MemberProfile,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        let member = self.members.get_mut(id).ok_or_else(unknown_member)?;
        // A member that joins again with the same protocols has only missed a response, so no rebalance is needed. The
        // exception is the leader of a stable group, which joins because it wants to make a new assignment.
        let is_repeat = member.profile.protocols == profile.protocols
            && (matches!(self.phase, Phase::Completing { .. }) || (self.phase == Phase::Stable && id != self.leader));
        if is_repeat {
            return Ok(ready_response(JoinResponse::Generation(self.generation_for(id))));
        }
        let (sender, receiver) = oneshot::channel();
        respond(member.awaiting_join.replace(sender), || Err(rebalancing()));
        member.profile = MemberProfile { instance: member.profile.instance.take(), ..profile };
        self.rebalance(context);
        Ok(receiver)
    }

    /// Replaces a static member's old process with its new process, and fences the old one. If the group is stable, and
    /// neither the member's topics nor the group's protocol change, the member keeps its assignment and there is no
    /// rebalance.
    fn replace_static_member(
        &mut self,
        context: &Context,
        old_id: String,
        id: String,
        profile: MemberProfile,
        can_skip: bool,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        let mut old = self.members.remove(&old_id).ok_or_else(unknown_member)?;
        old.fail_requests(&fenced());
        let same_topics = self.topics_of(&old.profile) == self.topics_of(&profile);
        self.instances.extend(profile.instance.clone().map(|instance| (instance, id.clone())));
        let profile = MemberProfile { assignment: old.profile.assignment, ..profile };
        self.members.insert(id.clone(), Member::new(profile, context.now));
        let old_leader = self.leader.clone();
        if old_leader == old_id {
            self.leader = id.clone();
        }
        let (sender, receiver) = oneshot::channel();
        if self.phase == Phase::Stable && same_topics && self.select_protocol() == Some(&self.protocol) {
            let current = self.generation_for(&id);
            // An older client does not understand `skip_assignment`. Its response names the old id as the leader, so
            // that the client does not make an assignment.
            let current = match can_skip {
                true => Generation { skip_assignment: self.leader == id, ..current },
                false => Generation { leader: old_leader, members: Vec::new(), ..current },
            };
            self.pending_store = Some(OnCommit::Join(sender, JoinResponse::Generation(current)));
        } else {
            self.members.entry(id).and_modify(|member| member.awaiting_join = Some(sender));
            self.rebalance(context);
        }
        Ok(receiver)
    }

    pub fn sync(&mut self, context: &Context, request: SyncRequest) -> Result<PendingResponse<SyncResponse>, Refusal> {
        if self.consumer.is_some() {
            return self.sync_consumer_group(context, &request);
        }
        self.check_and_renew_session(context, &request.member, request.generation)?;
        if request.protocol_type.is_some_and(|requested| requested != self.protocol_type)
            || request.protocol.is_some_and(|requested| requested != self.protocol)
        {
            return Err(inconsistent("the request does not name the protocol of this generation"));
        }
        match self.phase {
            Phase::Completing { storing: false } if request.member.id == self.leader => {
                self.store_assignment(context, request.assignments)?
            }
            Phase::Completing { .. } | Phase::Stable => {}
            _ => return Err(rebalancing()),
        }
        let member = self.members.get_mut(&request.member.id).ok_or_else(unknown_member)?;
        let (sender, receiver) = oneshot::channel();
        respond(member.awaiting_sync.replace(sender), || Err(rebalancing()));
        member.sync_deadline = None;
        if self.phase == Phase::Stable {
            self.respond_to_syncs(context.now, Ok(()));
        }
        Ok(receiver)
    }

    /// Takes the leader's assignment, and has it written. The members get their parts once the write is committed.
    fn store_assignment(&mut self, context: &Context, assignments: Vec<(String, Vec<u8>)>) -> Result<(), Refusal> {
        let bytes: usize = assignments.iter().map(|(_, assignment)| assignment.len()).sum();
        if bytes > MAX_ASSIGNMENT_BYTES {
            let message = format!("the assignment has {bytes} bytes, and the limit is {MAX_ASSIGNMENT_BYTES}");
            return Err(Refusal::new(ErrorCode::InvalidRequest, message));
        }
        // A shard that is at its memory limit still lets its groups rebalance. The group has just dropped its previous
        // assignment, whose size is estimated from the members' size, so only the excess counts as growth.
        context.check_memory(bytes.saturating_sub(self.member_bytes()))?;
        for (id, assignment) in assignments {
            self.members.entry(id).and_modify(|member| member.profile.assignment = assignment);
        }
        self.note_assignment();
        self.phase = Phase::Completing { storing: true };
        self.pending_store = Some(OnCommit::Assigned(self.generation));
        Ok(())
    }

    pub fn heartbeat(&mut self, context: &Context, request: &HeartbeatRequest) -> Result<(), Refusal> {
        self.check_and_renew_session(context, &request.member, request.generation)?;
        if matches!(self.phase, Phase::Completing { .. } | Phase::Stable) { Ok(()) } else { Err(rebalancing()) }
    }

    pub fn leave(&mut self, context: &Context, members: Vec<MemberIdentity>) -> Vec<(MemberIdentity, Outcome)> {
        let before = self.members.len();
        let mut leave = |identity: &MemberIdentity| {
            let id = match identity.instance.as_ref().filter(|_| identity.id.is_empty()) {
                Some(instance) => self.instances.get(instance).cloned().ok_or_else(unknown_member)?,
                None if self.pending_members.remove(&identity.id).is_some() => return Ok(()),
                None => self.check_member(identity).map(|()| identity.id.clone())?,
            };
            self.remove(&id);
            Ok::<_, Refusal>(())
        };
        let outcomes = members.into_iter().map(|identity| {
            let outcome = leave(&identity).map_err(|refusal| refusal.code());
            (identity, outcome)
        });
        let outcomes = outcomes.collect();
        if self.members.len() < before {
            self.rebalance(context);
        }
        self.try_complete_join(context);
        outcomes
    }
}
