//! The groups of one partition of the offsets topic, their timers, and their writes that are not yet committed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::Record;
use bytes::BytesMut;

use super::group::{Group, MEMBER_OVERHEAD, Phase, Tracked, unknown_member};
use super::member_requests::check_join;
use super::messages::{
    DescribedGroup, GroupState, HeartbeatRequest, JoinRequest, JoinResponse, LeaveRequest, ListedGroup, MemberIdentity,
    Outcome, SyncRequest, SyncResponse,
};
use super::records::{self, Entry, UnreadableRecord};
use super::{Context, MAX_NAME_LEN, MAX_SHARD_BYTES, PendingResponse, ResponseSender, ready_response};
use crate::coordinator::StateMachine;
use crate::metadata::OFFSETS_TOPIC;

/// How often expired offsets are deleted, unless `offsets.retention.minutes` is shorter.
const EXPIRATION_INTERVAL_MINUTES: u64 = 10;
/// While this many writes or bytes are uncommitted, requests that would add to them are refused.
const MAX_PENDING_WRITES: usize = 16_384;
const MAX_PENDING_BYTES: usize = 32 << 20;

/// What to do when a write has been committed, or has failed.
pub(super) enum OnCommit {
    Nothing,
    /// Sends the outcome to the request that caused the write.
    Respond(ResponseSender<()>),
    /// Sends this response to a static member that has returned.
    Join(ResponseSender<JoinResponse>, JoinResponse),
    /// Sends the members of this generation their assignments.
    Assigned(i32),
}

/// A write whose outcome is not known yet.
struct PendingWrite {
    group: Arc<str>,
    /// The entries that take effect when the write is committed.
    entries: Vec<Entry>,
    bytes: usize,
    on_commit: OnCommit,
}

/// The groups of one partition of the offsets topic. It owns their members, offsets and timers, and the callers that
/// are waiting for its writes.
///
/// The runtime drives it as a [`StateMachine`]: it replays the partition's records, calls `open`, and then passes on
/// requests, timers and the outcomes of writes.
pub struct GroupCoordinator {
    pub(super) groups: BTreeMap<Arc<str>, Group>,
    /// One timer for each group that has a deadline. A timer is never later than the deadline. Heartbeats do not move
    /// the timer, so it may fire early, and then it is only set again.
    timers: BTreeSet<(Instant, Arc<str>)>,
    next_expiration: Instant,
    /// The estimated memory of all the groups.
    group_bytes: usize,
    /// The source of the random part of member ids.
    random: fastrand::Rng,
    /// The number of the latest write.
    last_write: u64,
    /// The writes that the runtime has not taken yet, each with its number.
    unsent: Vec<(u64, BytesMut)>,
    pending: BTreeMap<u64, PendingWrite>,
    pending_bytes: usize,
}

pub(super) fn no_such_group() -> Refusal {
    Refusal::new(ErrorCode::GroupIdNotFound, "there is no such group")
}

impl StateMachine for GroupCoordinator {
    const TOPIC: &'static str = OFFSETS_TOPIC;
    const SUBJECT: &'static str = "group";
    const MAX_SHARD_BYTES: usize = MAX_SHARD_BYTES;
    const WRITE_TOO_LARGE: ErrorCode = ErrorCode::InvalidCommitOffsetSize;

    type ReplayError = UnreadableRecord;

    fn new(now: Instant, seed: u64) -> GroupCoordinator {
        GroupCoordinator {
            groups: BTreeMap::new(),
            timers: BTreeSet::new(),
            next_expiration: now,
            group_bytes: 0,
            random: fastrand::Rng::with_seed(seed),
            last_write: 0,
            unsent: Vec::new(),
            pending: BTreeMap::new(),
            pending_bytes: 0,
        }
    }

    fn replay(&mut self, now: Instant, record: &Record) -> Result<(), UnreadableRecord> {
        let (name, entry) = records::decode(record)?;
        let is_known = self.groups.contains_key(&name);
        let group = self.groups.entry(name.clone()).or_insert_with(|| Group { name: name.clone(), ..Group::default() });
        let may_remove = match entry {
            Entry::Group(metadata) => {
                let is_deleted = metadata.is_none();
                group.restore(metadata.unwrap_or_default(), now);
                is_deleted
            }
            Entry::Offset(partition, committed) => {
                group.offsets.end_write(partition, Some(committed));
                !is_known
            }
        };
        if may_remove && group.offsets.is_empty() {
            self.groups.remove(&name);
        }
        Ok(())
    }

    /// Restarts every member's session, so that the time spent loading does not count towards its session timeout.
    fn open(&mut self, context: &Context) {
        self.groups
            .values_mut()
            .flat_map(|group| group.members.values_mut())
            .for_each(|member| member.renew_session(context.now));
        self.groups.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.after_change(context, name));
        self.schedule_expiration(context);
    }

    fn memory_bytes(&self) -> usize {
        self.group_bytes + self.pending_bytes
    }

    fn take_writes(&mut self) -> Vec<(u64, BytesMut)> {
        std::mem::take(&mut self.unsent)
    }

    fn deadline(&self) -> Instant {
        self.timers.first().map_or(self.next_expiration, |&(due, _)| due.min(self.next_expiration))
    }

    fn on_timer(&mut self, context: &Context) {
        let due = self.timers.iter().take_while(|(due, _)| *due <= context.now).map(|(_, name)| name.clone());
        for name in due.collect::<Vec<_>>() {
            self.with_group(context, &name, |group| group.on_timer(context));
        }
        if self.next_expiration <= context.now {
            self.expire_offsets(context);
        }
    }

    fn on_written(&mut self, context: &Context, number: u64, outcome: Result<(), Refusal>) {
        let Some(PendingWrite { group: name, entries, bytes, on_commit }) = self.pending.remove(&number) else {
            return;
        };
        self.pending_bytes -= bytes;
        let is_deleted = outcome.is_ok() && entries.last() == Some(&Entry::Group(None));
        let is_unused = self.with_group(context, &name, |group| {
            for entry in entries {
                if let Entry::Offset(partition, committed) = entry {
                    group.offsets.end_write(partition, outcome.is_ok().then_some(committed));
                }
            }
            if let OnCommit::Assigned(generation) = on_commit {
                group.on_assignment_written(context, generation, outcome.clone());
            }
            group.has_no_members() && group.offsets.is_empty()
        });
        // If a member or an offset arrived while the deletion was being written, the group stays.
        if is_deleted && is_unused == Some(true) {
            self.group_bytes -= self.groups.remove(&name).map_or(0, |group| group.tracked.bytes);
        }
        match on_commit {
            OnCommit::Respond(sender) => drop(sender.send(outcome)),
            OnCommit::Join(sender, response) => drop(sender.send(outcome.map(|()| response))),
            OnCommit::Nothing | OnCommit::Assigned(_) => {}
        }
    }
}

impl GroupCoordinator {
    pub fn join(
        &mut self,
        context: &Context,
        request: JoinRequest,
        client: IpAddr,
    ) -> Result<PendingResponse<JoinResponse>, Refusal> {
        check_join(context, &request)?;
        self.check_pending_writes()?;
        let name = request.group.clone();
        if request.member.id.is_empty() {
            self.create(context, &name)?;
        }
        let uuid = uuid::Builder::from_random_bytes(self.random.u128(..).to_be_bytes()).into_uuid();
        self.with_group(context, &name, |group| group.join(context, request, client, uuid))
            .ok_or_else(unknown_member)?
    }

    pub fn sync(&mut self, context: &Context, request: SyncRequest) -> Result<PendingResponse<SyncResponse>, Refusal> {
        self.check_pending_writes()?;
        let name = request.group.clone();
        self.with_group(context, &name, |group| group.sync(context, request)).ok_or_else(unknown_member)?
    }

    pub fn heartbeat(&mut self, context: &Context, request: &HeartbeatRequest) -> Result<(), Refusal> {
        self.groups.get_mut(request.group.as_str()).ok_or_else(unknown_member)?.heartbeat(context, request)
    }

    /// Returns the outcome for each member. If the group becomes empty, the response waits until that is committed, so
    /// that no later coordinator waits for a member that has left.
    pub fn leave(
        &mut self,
        context: &Context,
        LeaveRequest { group: name, members }: LeaveRequest,
    ) -> (Vec<(MemberIdentity, Outcome)>, PendingResponse<()>) {
        let Some(group) = self.groups.get_mut(name.as_str()) else {
            let members = members.into_iter().map(|member| (member, Err(ErrorCode::UnknownMemberId))).collect();
            return (members, ready_response(()));
        };
        let members = group.leave(context, members);
        let stored = group.pending_store.as_mut().map(|on_commit| {
            let (sender, receiver) = tokio::sync::oneshot::channel();
            *on_commit = OnCommit::Respond(sender);
            receiver
        });
        self.after_change(context, &name);
        (members, stored.unwrap_or_else(|| ready_response(())))
    }

    pub fn describe(&self, name: &str) -> DescribedGroup {
        let dead = || DescribedGroup { state: GroupState::Dead, ..Group::default().describe() };
        self.groups.get(name).map_or_else(dead, Group::describe)
    }

    pub fn list(&self) -> impl Iterator<Item = ListedGroup> {
        self.groups.values().map(|group| ListedGroup {
            group: group.name.to_string(),
            protocol_type: group.protocol_type.clone(),
            state: group.state(),
        })
    }

    pub fn delete(&mut self, context: &Context, name: &str) -> Result<PendingResponse<()>, Refusal> {
        self.check_pending_writes()?;
        let group = self.groups.get(name).ok_or_else(no_such_group)?;
        if group.phase != Phase::Empty {
            return Err(Refusal::new(ErrorCode::NonEmptyGroup, "the group has members"));
        }
        let entries = group.offsets.tombstones().chain([Entry::Group(None)]).collect();
        Ok(self.write_and_respond(context, name, entries))
    }

    fn schedule_expiration(&mut self, context: &Context) {
        let minutes = EXPIRATION_INTERVAL_MINUTES.min(context.settings.offsets_retention_minutes);
        self.next_expiration = context.now + Duration::from_secs(60 * minutes);
    }

    /// Deletes expired offsets, and the groups that are left with no members and no offsets.
    fn expire_offsets(&mut self, context: &Context) {
        self.schedule_expiration(context);
        for name in self.groups.keys().cloned().collect::<Vec<_>>() {
            if self.check_pending_writes().is_err() {
                self.next_expiration = context.now + Duration::from_secs(1);
                return;
            }
            let group = &self.groups[&name];
            let mut entries = group.expired_offsets(context);
            if group.has_no_members() && entries.len() == group.offsets.tombstones().count() {
                entries.push(Entry::Group(None));
            }
            if !entries.is_empty() {
                self.write(context, &name, entries, OnCommit::Nothing);
            }
        }
    }

    /// Fails while too many writes are uncommitted.
    pub(super) fn check_pending_writes(&self) -> Result<(), Refusal> {
        if self.pending.len() < MAX_PENDING_WRITES && self.pending_bytes < MAX_PENDING_BYTES {
            return Ok(());
        }
        Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, "too many of the coordinator's writes are uncommitted"))
    }

    /// Creates the group, unless it exists. Nothing is written to the log until the group has a generation or an
    /// offset.
    pub(super) fn create(&mut self, context: &Context, name: &str) -> Result<(), Refusal> {
        if self.groups.contains_key(name) {
            return Ok(());
        }
        if name.len() > MAX_NAME_LEN {
            let message = format!("a group's name has at most {MAX_NAME_LEN} bytes");
            return Err(Refusal::new(ErrorCode::InvalidGroupId, message));
        }
        context.check_memory(4 * MEMBER_OVERHEAD + name.len())?;
        let group = Group { name: name.into(), ..Group::default() };
        self.groups.insert(group.name.clone(), group);
        self.after_change(context, name);
        Ok(())
    }

    /// Changes a group, and then calls [`after_change`](Self::after_change). Returns `None` if there is no such group.
    fn with_group<T>(&mut self, context: &Context, name: &str, change: impl FnOnce(&mut Group) -> T) -> Option<T> {
        let outcome = change(self.groups.get_mut(name)?);
        self.after_change(context, name);
        Some(outcome)
    }

    /// Must follow each change to a group. Updates the memory estimate and the group's timer, and writes the group's
    /// metadata if the change asked for that.
    pub(super) fn after_change(&mut self, context: &Context, name: &str) {
        let Some(group) = self.groups.get_mut(name) else { return };
        let new = Tracked { bytes: group.memory_bytes(), deadline: group.deadline() };
        let old = std::mem::replace(&mut group.tracked, new);
        self.group_bytes = self.group_bytes + new.bytes - old.bytes;
        if let Some(due) = old.deadline {
            self.timers.remove(&(due, group.name.clone()));
        }
        self.timers.extend(new.deadline.map(|due| (due, group.name.clone())));
        if let Some(on_commit) = group.pending_store.take() {
            let entry = Entry::Group(Some(group.to_metadata()));
            self.write(context, name, vec![entry], on_commit);
        }
    }

    /// Queues the entries as one batch, for the runtime to append.
    pub(super) fn write(&mut self, context: &Context, name: &str, mut entries: Vec<Entry>, on_commit: OnCommit) {
        let Some(group) = self.groups.get_mut(name) else { return };
        let batch = records::encode(name, &entries, context.clock);
        // The group's metadata has already changed in memory. Offsets and deletions take effect only when the write is
        // committed, so only those entries are kept.
        entries.retain(|entry| !matches!(entry, Entry::Group(Some(_))));
        for entry in &entries {
            if let Entry::Offset(partition, _) = entry {
                group.offsets.begin_write(*partition);
            }
        }
        self.last_write += 1;
        self.pending_bytes += batch.len();
        self.pending.insert(
            self.last_write,
            PendingWrite { group: group.name.clone(), entries, bytes: batch.len(), on_commit },
        );
        self.unsent.push((self.last_write, batch));
    }
}
