//! The groups of one partition of the offsets topic, their timers, and their writes that are not yet committed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, BatchKind, Marker, ProducerEpoch, ProducerId, Record};
use bytes::BytesMut;

use super::consumer::ConsumerGroup;
use super::group::{Group, MEMBER_OVERHEAD, Phase, Tracked, unknown_member};
use super::member_requests::check_join;
use super::messages::{
    DescribedConsumerGroup, DescribedGroup, GroupState, HeartbeatRequest, JoinRequest, JoinResponse, LeaveRequest,
    ListedGroup, MemberIdentity, Outcome, SyncRequest, SyncResponse,
};
use super::records::{self, Entry, UnreadableRecord};
use super::transactions::GroupsByProducer;
use super::{Context, MAX_NAME_LEN, MAX_SHARD_BYTES, PendingResponse, ResponseSender, ready_response};
use crate::coordinator::{CoordinatorWrite, StateMachine};
use crate::metadata::{Image, OFFSETS_TOPIC};
use crate::replication::TransactionContext;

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
pub(super) enum PendingWrite {
    Group(GroupWrite),
    Marker(Marker, ResponseSender<()>),
}

/// A write of one group's records.
pub(super) struct GroupWrite {
    group: Arc<str>,
    /// The entries that take effect when the write is committed.
    entries: Vec<Entry>,
    /// Set if the entries belong to this producer's transaction.
    producer: Option<ProducerId>,
    /// Set if the write holds all of the group's uncommitted metadata: the number that its journal gave.
    last_change: Option<u64>,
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
    /// The writes that the runtime has not taken yet.
    unsent: Vec<CoordinatorWrite>,
    /// By the number of the write, with the length of its batch.
    pending: BTreeMap<u64, (PendingWrite, usize)>,
    pub(super) transactions: GroupsByProducer,
    pending_bytes: usize,
}

pub(super) fn no_such_group() -> Refusal {
    Refusal::new(ErrorCode::GroupIdNotFound, "there is no such group")
}

pub(super) fn classic_group() -> Refusal {
    Refusal::new(ErrorCode::GroupIdNotFound, "the group uses the classic protocol")
}

impl StateMachine for GroupCoordinator {
    const TOPIC: &'static str = OFFSETS_TOPIC;
    const SUBJECT: &'static str = "group";
    const MAX_SHARD_BYTES: usize = MAX_SHARD_BYTES;
    const WRITE_TOO_LARGE: ErrorCode = ErrorCode::InvalidCommitOffsetSize;

    type ReplayError = UnreadableRecord;
    type Task = std::convert::Infallible;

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
            transactions: GroupsByProducer::new(),
            pending_bytes: 0,
        }
    }

    fn replay(&mut self, now: Instant, batch: &BatchHeader, record: &Record) -> Result<(), UnreadableRecord> {
        if let Some(marker) = batch.marker() {
            self.apply_marker(marker);
            return Ok(());
        }
        let producer = batch.producer.filter(|_| batch.kind == BatchKind::Transactional).map(|stamp| stamp.id);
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
                group.offsets.apply(partition, committed, producer);
                if let Some(producer) = producer {
                    self.transactions.entry(producer).or_default().insert(name.clone());
                }
                !is_known
            }
            Entry::ConsumerGroup(Some(state)) => {
                group.consumer.get_or_insert_with(|| Box::new(ConsumerGroup::new(0))).restore_state(state);
                false
            }
            Entry::ConsumerGroup(None) => {
                group.consumer = None;
                !is_known
            }
            Entry::ConsumerMember(id, state) => {
                if state.is_some() || group.consumer.is_some() {
                    let consumer = group.consumer.get_or_insert_with(|| Box::new(ConsumerGroup::new(0)));
                    consumer.restore_member(id, state.map(|state| *state), now);
                }
                !is_known
            }
        };
        if may_remove && group.offsets.is_empty() && group.consumer.is_none() {
            self.groups.remove(&name);
        }
        Ok(())
    }

    /// Restarts every member's session, so that the time spent loading does not count towards its session timeout.
    fn open(&mut self, context: &Context) {
        for group in self.groups.values_mut() {
            group.members.values_mut().for_each(|member| member.renew_session(context.now));
            if let Some(consumer) = &mut group.consumer {
                consumer.open(context.now, &context.image.group_settings(&group.name));
            } else if group.phase == Phase::Stable && group.leader.is_empty() {
                group.rebalance(context);
            }
        }
        self.groups.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.after_change(context, name));
        self.schedule_expiration(context);
    }

    fn memory_bytes(&self) -> usize {
        self.group_bytes + self.pending_bytes
    }

    fn take_writes(&mut self) -> Vec<CoordinatorWrite> {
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
        let Some((write, bytes)) = self.pending.remove(&number) else { return };
        self.pending_bytes -= bytes;
        match write {
            PendingWrite::Group(write) => self.on_group_written(context, write, outcome),
            PendingWrite::Marker(marker, sender) => {
                if outcome.is_ok() {
                    self.apply_marker(marker).iter().for_each(|name| self.after_change(context, name));
                }
                let _ = sender.send(outcome);
            }
        }
    }
}

impl GroupCoordinator {
    fn on_group_written(&mut self, context: &Context, write: GroupWrite, outcome: Result<(), Refusal>) {
        let GroupWrite { group: name, entries, producer, last_change, on_commit } = write;
        if let Some(producer) = producer.filter(|_| outcome.is_ok()) {
            self.transactions.entry(producer).or_default().insert(name.clone());
        }
        let is_deleted = outcome.is_ok() && entries.last() == Some(&Entry::Group(None));
        let is_unused = self.with_group(context, &name, |group| {
            for entry in entries {
                if let Entry::Offset(partition, committed) = entry {
                    if outcome.is_ok() {
                        group.offsets.apply(partition, committed, producer);
                    }
                    group.offsets.end_write(partition, producer.is_some());
                }
            }
            if let Some(last_change) = last_change {
                group.journal.on_written(last_change, &outcome);
            }
            if let OnCommit::Assigned(generation) = on_commit {
                group.on_assignment_written(context, generation, outcome.clone());
            }
            group.has_no_members() && group.offsets.is_empty() && group.journal.is_idle()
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
        let uuid = self.new_uuid();
        self.with_group(context, &name, |group| group.join(context, request, client, uuid))
            .ok_or_else(unknown_member)?
    }

    pub(super) fn new_uuid(&mut self) -> uuid::Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_be_bytes()).into_uuid()
    }

    pub fn sync(&mut self, context: &Context, request: SyncRequest) -> Result<PendingResponse<SyncResponse>, Refusal> {
        self.check_pending_writes()?;
        let name = request.group.clone();
        self.with_group(context, &name, |group| group.sync(context, request)).ok_or_else(unknown_member)?
    }

    pub fn heartbeat(&mut self, context: &Context, request: &HeartbeatRequest) -> Result<(), Refusal> {
        let group = self.groups.get_mut(request.group.as_str()).ok_or_else(unknown_member)?;
        let Some(consumer) = &mut group.consumer else { return group.heartbeat(context, request) };
        let outcome = consumer.classic_heartbeat(context, request);
        self.after_change(context, &request.group);
        outcome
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
        if group.consumer.is_some() {
            let outcome = group.leave_consumer_group(context, members);
            self.after_change(context, &name);
            return outcome;
        }
        let members = group.leave(context, members);
        let stored = group.pending_store.as_mut().map(|on_commit| {
            let (sender, receiver) = tokio::sync::oneshot::channel();
            *on_commit = OnCommit::Respond(sender);
            receiver
        });
        self.after_change(context, &name);
        (members, stored.unwrap_or_else(|| ready_response(())))
    }

    pub fn describe(&self, image: &Image, name: &str) -> DescribedGroup {
        let dead = || DescribedGroup { state: GroupState::Dead, ..Group::default().describe(image) };
        self.groups.get(name).map_or_else(dead, |group| group.describe(image))
    }

    /// Fails unless the group uses the consumer protocol.
    pub fn describe_consumer_group(&self, name: &str) -> Result<DescribedConsumerGroup, Refusal> {
        let group = self.groups.get(name).ok_or_else(no_such_group)?;
        Ok(group.consumer.as_ref().ok_or_else(classic_group)?.describe())
    }

    pub fn list(&self) -> impl Iterator<Item = ListedGroup> {
        self.groups.values().map(|group| ListedGroup {
            group: group.name.to_string(),
            protocol_type: group.protocol_type.clone(),
            state: group.state(),
            group_type: group.group_type(),
        })
    }

    pub fn delete(&mut self, context: &Context, name: &str) -> Result<PendingResponse<()>, Refusal> {
        self.check_pending_writes()?;
        let group = self.groups.get(name).ok_or_else(no_such_group)?;
        if !group.is_empty() {
            return Err(Refusal::new(ErrorCode::NonEmptyGroup, "the group has members"));
        }
        let entries = group.offsets.tombstones().chain(group.metadata_tombstones()).collect();
        Ok(self.write_and_respond(context, name, entries, None))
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
                entries.extend(group.metadata_tombstones());
            }
            if !entries.is_empty() {
                self.write(context, &name, entries, None, OnCommit::Nothing);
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
    pub(super) fn with_group<T>(
        &mut self,
        context: &Context,
        name: &str,
        change: impl FnOnce(&mut Group) -> T,
    ) -> Option<T> {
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
        let is_write_due = group.is_write_due();
        if let Some(on_commit) = group.pending_store.take().or(is_write_due.then_some(OnCommit::Nothing)) {
            let mut entries = group.uncommitted_entries();
            // A group of the consumer protocol keeps this record, with no members, for the time at which it became empty.
            entries.push(Entry::Group(Some(group.to_metadata())));
            self.write(context, name, entries, None, on_commit);
        }
    }

    /// Queues the entries as one batch, for the runtime to append.
    pub(super) fn write(
        &mut self,
        context: &Context,
        name: &str,
        mut entries: Vec<Entry>,
        transaction: Option<(ProducerEpoch, TransactionContext)>,
        on_commit: OnCommit,
    ) {
        let Some(group) = self.groups.get_mut(name) else { return };
        let (producer, transaction) = transaction.unzip();
        let batch = records::encode(name, &entries, context.clock, producer);
        // The group's metadata has already changed in memory. Offsets and deletions take effect only when the write is
        // committed, so only those entries are kept.
        let last_change = matches!(entries.last(), Some(Entry::Group(_))).then(|| group.journal.begin_write());
        entries.retain(|entry| matches!(entry, Entry::Offset(..) | Entry::Group(None)));
        for entry in &entries {
            if let Entry::Offset(partition, _) = entry {
                group.offsets.begin_write(*partition, producer.is_some());
            }
        }
        let producer = producer.map(|producer| producer.id);
        let write = GroupWrite { group: group.name.clone(), entries, producer, last_change, on_commit };
        self.queue(batch, transaction, PendingWrite::Group(write));
    }

    pub(super) fn queue(&mut self, batch: BytesMut, transaction: Option<TransactionContext>, write: PendingWrite) {
        self.last_write += 1;
        self.pending_bytes += batch.len();
        self.pending.insert(self.last_write, (write, batch.len()));
        self.unsent.push(CoordinatorWrite { number: self.last_write, batch, transaction });
    }
}
