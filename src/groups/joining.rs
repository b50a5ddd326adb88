//! What members ask of their group. The order of the checks is Kafka's, since clients act on which error they get.

use std::net::IpAddr;
use std::time::Duration;

use super::messages::{
    Generation, HeartbeatRequest, JoinRequest, JoinResponse, MemberIdentity, Outcome, SyncRequest, SyncResponse,
};
use abreast_net::{ErrorCode, Refusal};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::coordinator::OnCommit;
use super::group::{Group, Member, Phase, rebalancing, unknown_member};
use super::records::Profile;
use super::{
    Context, MAX_ASSIGNMENT_BYTES, MAX_GROUP_BYTES, MAX_MEMBERS, MAX_NAME_LEN, MAX_PROTOCOLS, PendingResponse, answer,
    at_once,
};

/// A client that gave up its first join is not kept for longer, however long the rebalance takes.
const FIRST_JOIN_WAIT: Duration = Duration::from_secs(300);
/// The rest of a client's id is dropped.
const CLIENT_ID_CHARS: usize = 255;

fn fenced() -> Refusal {
    Refusal::new(ErrorCode::FencedInstanceId, "another process has joined the group under this instance id")
}

fn inconsistent(message: &str) -> Refusal {
    Refusal::new(ErrorCode::InconsistentGroupProtocol, message)
}

/// All that can be checked without the group.
pub(super) fn check_join(context: &Context, request: &JoinRequest) -> Result<(), Refusal> {
    let allowed = context.settings.min_group_session_timeout..=context.settings.max_group_session_timeout;
    if !u64::try_from(request.session_timeout_ms).is_ok_and(|millis| allowed.contains(&Duration::from_millis(millis))) {
        let (asked, least, most) = (request.session_timeout_ms, allowed.start().as_millis(), allowed.end().as_millis());
        let message = format!("the session timeout is {asked} ms, and must be from {least} to {most}");
        return Err(Refusal::new(ErrorCode::InvalidSessionTimeout, message));
    }
    let protocols = request.protocols.iter().map(|protocol| &protocol.name);
    let mut names = protocols.chain([&request.protocol_type]).chain(&request.member.instance);
    if request.protocols.len() > MAX_PROTOCOLS || names.any(|name| name.len() > MAX_NAME_LEN) {
        let message = format!("a member has at most {MAX_PROTOCOLS} protocols, and names of {MAX_NAME_LEN} bytes");
        return Err(Refusal::new(ErrorCode::InvalidRequest, message));
    }
    Ok(())
}

impl Group {
    fn check_name(&self, name: &MemberIdentity) -> Result<(), Refusal> {
        match name.instance.as_ref().map(|instance| self.instances.get(instance)) {
            Some(Some(current)) if *current != name.id => Err(fenced()),
            Some(None) => Err(unknown_member()),
            _ if self.members.contains_key(&name.id) => Ok(()),
            _ => Err(unknown_member()),
        }
    }

    /// Checks that a request comes from a member of this generation, and counts it as a sign of life.
    pub fn hear(&mut self, context: &Context, name: &MemberIdentity, generation: i32) -> Result<&mut Member, Refusal> {
        self.check_name(name)?;
        if generation != self.generation {
            let message = format!("the group is in generation {}, not {generation}", self.generation);
            return Err(Refusal::new(ErrorCode::IllegalGeneration, message));
        }
        let member = self.members.get_mut(&name.id).ok_or_else(unknown_member)?;
        member.hear(context.now);
        Ok(member)
    }

    fn admit(&self, context: &Context, id: &str, protocol_type: &str, profile: &Profile) -> Result<(), Refusal> {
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
        let growth = profile.weight().saturating_sub(known.map_or(0, |member| member.profile.weight()));
        let is_one_more = known.is_none() && !self.invited.contains_key(id);
        if (is_one_more && self.members.len() + self.invited.len() >= MAX_MEMBERS)
            || (growth > 0 && self.members_weight() + growth > MAX_GROUP_BYTES)
        {
            let message = format!("a group has at most {MAX_MEMBERS} members, with {MAX_GROUP_BYTES} bytes in all");
            return Err(Refusal::new(ErrorCode::GroupMaxSizeReached, message));
        }
        context.check_memory(growth)
    }

    /// `unique` goes into the member's id, if it needs one.
    pub fn join(
        &mut self,
        context: &Context,
        request: JoinRequest,
        client: IpAddr,
        unique: Uuid,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        let JoinRequest { member: name, protocol_type, session_timeout_ms, rebalance_timeout_ms, .. } = request;
        let profile = Profile {
            instance: name.instance.clone(),
            client_id: request.client_id.chars().take(CLIENT_ID_CHARS).collect(),
            // Kafka's tools show the address with a slash in front.
            client_host: format!("/{client}"),
            session_millis: session_timeout_ms.unsigned_abs(),
            rebalance_millis: rebalance_timeout_ms.try_into().unwrap_or(session_timeout_ms.unsigned_abs()),
            protocols: request.protocols.into_iter().map(|protocol| (protocol.name, protocol.metadata)).collect(),
            assignment: Vec::new(),
        };
        self.admit(context, &name.id, &protocol_type, &profile)?;
        if name.instance.is_none() && self.invited.remove(&name.id).is_some() {
            return Ok(self.add(context, name.id, protocol_type, profile));
        }
        if !name.id.is_empty() {
            self.check_name(&name)?;
            return self.rejoin(context, &name.id, profile);
        }
        let id = format!("{}-{unique}", name.instance.as_ref().unwrap_or(&profile.client_id));
        match name.instance.map(|instance| self.instances.get(&instance).cloned()) {
            Some(Some(old)) => self.replace(context, old, id, profile, request.can_skip_assignment),
            None if request.requires_member_id => {
                self.invited.insert(id.clone(), context.now + Duration::from_millis(profile.session_millis.into()));
                Ok(at_once(JoinResponse::IdRequired(id)))
            }
            _ => Ok(self.add(context, id, protocol_type, profile)),
        }
    }

    fn add(
        &mut self,
        context: &Context,
        id: String,
        protocol_type: String,
        profile: Profile,
    ) -> PendingResponse<JoinResponse> {
        if self.members.is_empty() {
            (self.leader, self.protocol_type) = (id.clone(), protocol_type);
        }
        if let Phase::Gathering { grew, .. } = &mut self.phase {
            *grew = true;
        }
        self.instances.extend(profile.instance.clone().map(|instance| (instance, id.clone())));
        let ((waiter, later), expires) = (oneshot::channel(), context.now + FIRST_JOIN_WAIT);
        let member = Member { is_new: true, expires, joining: Some(waiter), ..Member::new(profile, context.now) };
        self.members.insert(id, member);
        self.rebalance(context);
        later
    }

    fn rejoin(
        &mut self,
        context: &Context,
        id: &str,
        profile: Profile,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        let member = self.members.get_mut(id).ok_or_else(unknown_member)?;
        // It has only missed an answer. A leader, though, joins a stable group because it wants to assign afresh.
        let is_repeat = member.profile.protocols == profile.protocols
            && (matches!(self.phase, Phase::Completing { .. }) || (self.phase == Phase::Stable && id != self.leader));
        if is_repeat {
            return Ok(at_once(JoinResponse::Generation(self.generation_for(id))));
        }
        let (waiter, later) = oneshot::channel();
        answer(member.joining.replace(waiter), || Err(rebalancing()));
        member.profile = Profile { instance: member.profile.instance.take(), ..profile };
        self.rebalance(context);
        Ok(later)
    }

    /// A static member's new process takes the place of its old one, and if it wants the same, its assignment too.
    fn replace(
        &mut self,
        context: &Context,
        old_id: String,
        id: String,
        profile: Profile,
        can_skip: bool,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        let mut old = self.members.remove(&old_id).ok_or_else(unknown_member)?;
        old.turn_away(&fenced());
        let same_topics = self.topics_of(&old.profile) == self.topics_of(&profile);
        self.instances.extend(profile.instance.clone().map(|instance| (instance, id.clone())));
        let profile = Profile { assignment: old.profile.assignment, ..profile };
        self.members.insert(id.clone(), Member::new(profile, context.now));
        let old_leader = self.leader.clone();
        if old_leader == old_id {
            self.leader = id.clone();
        }
        let (waiter, later) = oneshot::channel();
        if self.phase == Phase::Stable && same_topics && self.vote() == Some(&self.protocol) {
            let current = self.generation_for(&id);
            // A leader that cannot be told to skip the assignment is not told that it leads.
            let current = match can_skip {
                true => Generation { skip_assignment: self.leader == id, ..current },
                false => Generation { leader: old_leader, members: Vec::new(), ..current },
            };
            self.to_store = Some(OnCommit::Join(waiter, JoinResponse::Generation(current)));
        } else {
            self.members.entry(id).and_modify(|member| member.joining = Some(waiter));
            self.rebalance(context);
        }
        Ok(later)
    }

    pub fn sync(&mut self, context: &Context, request: SyncRequest) -> Result<PendingResponse<SyncResponse>, Refusal> {
        self.hear(context, &request.member, request.generation)?;
        if request.protocol_type.is_some_and(|named| named != self.protocol_type)
            || request.protocol.is_some_and(|named| named != self.protocol)
        {
            return Err(inconsistent("that is not the protocol of this generation"));
        }
        match self.phase {
            Phase::Completing { storing: false } if request.member.id == self.leader => {
                self.assign(context, request.assignments)?
            }
            Phase::Completing { .. } | Phase::Stable => {}
            _ => return Err(rebalancing()),
        }
        let member = self.members.get_mut(&request.member.id).ok_or_else(unknown_member)?;
        let (waiter, later) = oneshot::channel();
        answer(member.syncing.replace(waiter), || Err(rebalancing()));
        member.sync_by = None;
        if self.phase == Phase::Stable {
            self.answer_syncs(context.now, Ok(()));
        }
        Ok(later)
    }

    fn assign(&mut self, context: &Context, assignments: Vec<(String, Vec<u8>)>) -> Result<(), Refusal> {
        let bytes: usize = assignments.iter().map(|(_, assignment)| assignment.len()).sum();
        if bytes > MAX_ASSIGNMENT_BYTES {
            let message = format!("the assignment has {bytes} bytes, and the limit is {MAX_ASSIGNMENT_BYTES}");
            return Err(Refusal::new(ErrorCode::InvalidRequest, message));
        }
        // A full shard still lets its groups rebalance, since each has given up an assignment of about this size.
        context.check_memory(bytes.saturating_sub(self.members_weight()))?;
        for (id, assignment) in assignments {
            self.members.entry(id).and_modify(|member| member.profile.assignment = assignment);
        }
        self.phase = Phase::Completing { storing: true };
        self.to_store = Some(OnCommit::Assigned(self.generation));
        Ok(())
    }

    pub fn heartbeat(&mut self, context: &Context, request: &HeartbeatRequest) -> Result<(), Refusal> {
        self.hear(context, &request.member, request.generation)?;
        if matches!(self.phase, Phase::Completing { .. } | Phase::Stable) { Ok(()) } else { Err(rebalancing()) }
    }

    pub fn leave(&mut self, context: &Context, names: Vec<MemberIdentity>) -> Vec<(MemberIdentity, Outcome)> {
        let before = self.members.len();
        let mut leave = |name: &MemberIdentity| {
            let id = match name.instance.as_ref().filter(|_| name.id.is_empty()) {
                Some(instance) => self.instances.get(instance).cloned().ok_or_else(unknown_member)?,
                None if self.invited.remove(&name.id).is_some() => return Ok(()),
                None => self.check_name(name).map(|()| name.id.clone())?,
            };
            self.remove(&id);
            Ok::<_, Refusal>(())
        };
        let outcomes = names.into_iter().map(|name| {
            let outcome = leave(&name).map_err(|refusal| refusal.code());
            (name, outcome)
        });
        let outcomes = outcomes.collect();
        if self.members.len() < before {
            self.rebalance(context);
        }
        self.advance(context);
        outcomes
    }
}
