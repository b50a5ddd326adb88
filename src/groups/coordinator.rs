//! The groups of one partition of the offsets topic, their timers, and their writes that are not yet committed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::messages::{
    DescribedGroup, GroupState, HeartbeatRequest, JoinRequest, JoinResponse, LeaveRequest, ListedGroup, MemberIdentity,
    Outcome, SyncRequest, SyncResponse,
};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::Record;
use bytes::BytesMut;

use super::group::{Group, OVERHEAD, Phase, unknown_member};
use super::joining::check_join;
use super::records::{self, Entry, Unreadable};
use super::{Context, MAX_NAME_LEN, MAX_SHARD_BYTES, PendingResponse, Waiter, at_once};
use crate::coordinator::StateMachine;
use crate::metadata::OFFSETS_TOPIC;

const SWEEP_MINUTES: u64 = 10;
/// While this many writes or bytes are uncommitted, requests that would add to them are refused.
const MAX_PENDING: usize = 16_384;
const MAX_PENDING_BYTES: usize = 32 << 20;

/// What waits for a write.
pub(super) enum OnCommit {
    Nothing,
    Answer(Waiter<()>),
    Join(Waiter<JoinResponse>, JoinResponse),
    /// The members of this generation, for their assignments.
    Assigned(i32),
}

struct Pending {
    group: Arc<str>,
    entries: Vec<Entry>,
    bytes: usize,
    then: OnCommit,
}

/// The groups of one partition of the offsets topic. It owns their members, offsets and timers, and the callers that
/// are waiting for its writes.
pub struct GroupCoordinator {
    pub(super) groups: BTreeMap<Arc<str>, Group>,
    /// Never later than a group's deadline. One that comes too soon finds nothing to do.
    timers: BTreeSet<(Instant, Arc<str>)>,
    sweep_at: Instant,
    weight: usize,
    /// For member ids.
    numbers: fastrand::Rng,
    last_write: u64,
    unsent: Vec<(u64, BytesMut)>,
    pending: BTreeMap<u64, Pending>,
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

    type ReplayError = Unreadable;

    fn new(now: Instant, seed: u64) -> GroupCoordinator {
        GroupCoordinator {
            groups: BTreeMap::new(),
            timers: BTreeSet::new(),
            sweep_at: now,
            weight: 0,
            numbers: fastrand::Rng::with_seed(seed),
            last_write: 0,
            unsent: Vec::new(),
            pending: BTreeMap::new(),
            pending_bytes: 0,
        }
    }

    fn replay(&mut self, now: Instant, record: &Record) -> Result<(), Unreadable> {
        let (name, entry) = records::decode(record)?;
        let is_known = self.groups.contains_key(&name);
        let group = self.groups.entry(name.clone()).or_insert_with(|| Group { name: name.clone(), ..Group::default() });
        let is_gone = match entry {
            Entry::Group(membership) => {
                let is_deleted = membership.is_none();
                group.restore(membership.unwrap_or_default(), now);
                is_deleted
            }
            Entry::Offset(partition, committed) => {
                group.offsets.end_write(partition, Some(committed));
                !is_known
            }
        };
        if is_gone && group.offsets.is_empty() {
            self.groups.remove(&name);
        }
        Ok(())
    }

    /// Starts every member's session, so that the time that loading took is not held against it.
    fn open(&mut self, context: &Context) {
        self.groups.values_mut().flat_map(|group| group.members.values_mut()).for_each(|it| it.hear(context.now));
        self.groups.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.settle(context, name));
        self.plan_sweep(context);
    }

    fn memory_bytes(&self) -> usize {
        self.weight + self.pending_bytes
    }

    fn take_writes(&mut self) -> Vec<(u64, BytesMut)> {
        std::mem::take(&mut self.unsent)
    }

    fn deadline(&self) -> Instant {
        self.timers.first().map_or(self.sweep_at, |&(due, _)| due.min(self.sweep_at))
    }

    fn on_timer(&mut self, context: &Context) {
        let due = self.timers.iter().take_while(|(due, _)| *due <= context.now).map(|(_, name)| name.clone());
        for name in due.collect::<Vec<_>>() {
            self.with_group(context, &name, |group| group.on_timer(context));
        }
        if self.sweep_at <= context.now {
            self.sweep(context);
        }
    }

    fn on_written(&mut self, context: &Context, number: u64, outcome: Result<(), Refusal>) {
        let Some(Pending { group: name, entries, bytes, then }) = self.pending.remove(&number) else { return };
        self.pending_bytes -= bytes;
        let is_deleted = outcome.is_ok() && entries.last() == Some(&Entry::Group(None));
        let is_unused = self.with_group(context, &name, |group| {
            for entry in entries {
                if let Entry::Offset(partition, committed) = entry {
                    group.offsets.end_write(partition, outcome.is_ok().then_some(committed));
                }
            }
            if let OnCommit::Assigned(generation) = then {
                group.on_assigned(context, generation, outcome.clone());
            }
            group.is_vacant() && group.offsets.is_empty()
        });
        // Whoever came while the deletion was being written keeps the group.
        if is_deleted && is_unused == Some(true) {
            self.weight -= self.groups.remove(&name).map_or(0, |group| group.noted.0);
        }
        match then {
            OnCommit::Answer(waiter) => drop(waiter.send(outcome)),
            OnCommit::Join(waiter, joined) => drop(waiter.send(outcome.map(|()| joined))),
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
        self.check_queue()?;
        let name = request.group.clone();
        if request.member.id.is_empty() {
            self.create(context, &name)?;
        }
        let unique = uuid::Builder::from_random_bytes(self.numbers.u128(..).to_be_bytes()).into_uuid();
        self.with_group(context, &name, |group| group.join(context, request, client, unique))
            .ok_or_else(unknown_member)?
    }

    pub fn sync(&mut self, context: &Context, request: SyncRequest) -> Result<PendingResponse<SyncResponse>, Refusal> {
        self.check_queue()?;
        let name = request.group.clone();
        self.with_group(context, &name, |group| group.sync(context, request)).ok_or_else(unknown_member)?
    }

    pub fn heartbeat(&mut self, context: &Context, request: &HeartbeatRequest) -> Result<(), Refusal> {
        self.groups.get_mut(request.group.as_str()).ok_or_else(unknown_member)?.heartbeat(context, request)
    }

    /// The last member's leaving is done once it is committed, so that no later coordinator waits for that member.
    pub fn leave(
        &mut self,
        context: &Context,
        LeaveRequest { group: name, members }: LeaveRequest,
    ) -> (Vec<(MemberIdentity, Outcome)>, PendingResponse<()>) {
        let Some(group) = self.groups.get_mut(name.as_str()) else {
            let members = members.into_iter().map(|member| (member, Err(ErrorCode::UnknownMemberId))).collect();
            return (members, at_once(()));
        };
        let members = group.leave(context, members);
        let stored = group.to_store.as_mut().map(|then| {
            let (waiter, later) = tokio::sync::oneshot::channel();
            *then = OnCommit::Answer(waiter);
            later
        });
        self.settle(context, &name);
        (members, stored.unwrap_or_else(|| at_once(())))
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
        self.check_queue()?;
        let group = self.groups.get(name).ok_or_else(no_such_group)?;
        if group.phase != Phase::Empty {
            return Err(Refusal::new(ErrorCode::NonEmptyGroup, "it has members"));
        }
        let entries = group.offsets.tombstones().chain([Entry::Group(None)]).collect();
        Ok(self.write_awaited(context, name, entries))
    }

    fn plan_sweep(&mut self, context: &Context) {
        let minutes = SWEEP_MINUTES.min(context.settings.offsets_retention_minutes);
        self.sweep_at = context.now + Duration::from_secs(60 * minutes);
    }

    /// Drops expired offsets, and the groups that are left with nothing.
    fn sweep(&mut self, context: &Context) {
        self.plan_sweep(context);
        for name in self.groups.keys().cloned().collect::<Vec<_>>() {
            if self.check_queue().is_err() {
                self.sweep_at = context.now + Duration::from_secs(1);
                return;
            }
            let group = &self.groups[&name];
            let mut entries = group.expired(context);
            if group.is_vacant() && entries.len() == group.offsets.tombstones().count() {
                entries.push(Entry::Group(None));
            }
            if !entries.is_empty() {
                self.write(context, &name, entries, OnCommit::Nothing);
            }
        }
    }

    pub(super) fn check_queue(&self) -> Result<(), Refusal> {
        if self.pending.len() < MAX_PENDING && self.pending_bytes < MAX_PENDING_BYTES {
            return Ok(());
        }
        Err(Refusal::new(ErrorCode::CoordinatorNotAvailable, "too many of the coordinator's writes are uncommitted"))
    }

    /// Unless it exists. It is in the log only once it has a generation or an offset.
    pub(super) fn create(&mut self, context: &Context, name: &str) -> Result<(), Refusal> {
        if self.groups.contains_key(name) {
            return Ok(());
        }
        if name.len() > MAX_NAME_LEN {
            let message = format!("a group's name has at most {MAX_NAME_LEN} bytes");
            return Err(Refusal::new(ErrorCode::InvalidGroupId, message));
        }
        context.check_memory(4 * OVERHEAD + name.len())?;
        let group = Group { name: name.into(), ..Group::default() };
        self.groups.insert(group.name.clone(), group);
        self.settle(context, name);
        Ok(())
    }

    fn with_group<T>(&mut self, context: &Context, name: &str, change: impl FnOnce(&mut Group) -> T) -> Option<T> {
        let outcome = change(self.groups.get_mut(name)?);
        self.settle(context, name);
        Some(outcome)
    }

    /// Takes note of whatever has changed in a group.
    pub(super) fn settle(&mut self, context: &Context, name: &str) {
        let Some(group) = self.groups.get_mut(name) else { return };
        let (weight, deadline) = (group.weight(), group.deadline());
        let (old_weight, old_deadline) = std::mem::replace(&mut group.noted, (weight, deadline));
        self.weight = self.weight + weight - old_weight;
        if let Some(old) = old_deadline {
            self.timers.remove(&(old, group.name.clone()));
        }
        self.timers.extend(deadline.map(|due| (due, group.name.clone())));
        if let Some(then) = group.to_store.take() {
            let entry = Entry::Group(Some(group.membership()));
            self.write(context, name, vec![entry], then);
        }
    }

    pub(super) fn write(&mut self, context: &Context, name: &str, mut entries: Vec<Entry>, then: OnCommit) {
        let Some(group) = self.groups.get_mut(name) else { return };
        let batch = records::encode(name, &entries, context.clock);
        // Members have changed already, and offsets change when this is committed.
        entries.retain(|entry| !matches!(entry, Entry::Group(Some(_))));
        for entry in &entries {
            if let Entry::Offset(partition, _) = entry {
                group.offsets.begin_write(*partition);
            }
        }
        self.last_write += 1;
        self.pending_bytes += batch.len();
        self.pending.insert(self.last_write, Pending { group: group.name.clone(), entries, bytes: batch.len(), then });
        self.unsent.push((self.last_write, batch));
    }
}
