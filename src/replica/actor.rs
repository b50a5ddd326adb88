//! The actor of one partition replica. It passes each command to the replication protocol and carries out the effects
//! that come back. It makes no decision of the protocol itself.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::TopicSettings;
use abreast_net::peer::{Cursor, FollowerEntry, FollowerMessage, LeaderMessage};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{CheckedBatch, LeaderEpoch, Offset, PartitionId, ProducerEpoch};
use abreast_storage::{Batch, Log, LogConfig, ReadError, RecoveredLog, Report, Retention, StorageError, Store};
use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, SpawnHandle};
use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::spawn_local;

use super::cleaner::CleanerTurn;
use super::consumers::{self, Consumers, PendingFetch};
use super::follower_link::FollowerLink;
use super::latency::ProduceLatency;
use super::producer_expiry::PastLogEnds;
use super::{
    ActiveProducer, Append, AppendError, AppendReply, Appended, BlockingTransaction, Checksum, ChecksumRequest,
    FetchPosition, FoundOffset, MirroredWrite, OffsetQuery, PendingVerification, Probe, ReplicaHandle, ReplicaManager,
    ReplicaStatus, Reply, intake,
};
use crate::replication::{
    Acks, Assignment, CopiedBatches, Effect, IsolationLevel, LinkId, Peer, ReadRequest, Replica, Route, Verification,
    Verified, Write,
};

/// Beside live writes, a follower that catches up is sent its backlog in pieces of this size.
const CATCH_UP_SLICE_BYTES: usize = 256 << 10;

const MAX_SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// All that the metadata says about one replica.
#[derive(Clone)]
pub(super) struct Setup {
    /// The topic's name, for logs.
    pub topic: Arc<str>,
    pub assignment: Assignment,
    pub settings: Arc<TopicSettings>,
}

/// A message in the actor's mailbox. [`ReplicaHandle`] has a method for each that comes from outside the actor.
pub(super) enum Command {
    Append(Append, AppendReply),
    Copy(CopiedBatches, AppendReply),
    Fetch(PendingFetch),
    Probe(FetchPosition, Reply<Probe>),
    FindOffset {
        current_leader_epoch: Option<LeaderEpoch>,
        query: OffsetQuery,
        isolation: IsolationLevel,
        reply: Reply<FoundOffset>,
    },
    DeleteRecords {
        before: Option<Offset>,
        deadline: Instant,
        reply: Reply<Offset>,
    },
    Checksum(ChecksumRequest, Reply<Checksum>),
    Status(Reply<ReplicaStatus>),
    DescribeProducers(Reply<Vec<ActiveProducer>>),
    SettleAppends(Reply<Offset>),
    Verified(Verification, Result<Verified, Refusal>),
    Configure(Setup),
    Link(LinkEvent),
    ApplyRetention,
    /// Forgets the producers that have not written for this long.
    ExpireProducers(Duration),
    Compact(CleanerTurn),
    Close(oneshot::Sender<Offset>),
    Remove(oneshot::Sender<()>),
    /// From the replica's own log.
    Disk(Report),
    /// A read for a follower has its share of the link's send budget, and now waits only for the disk.
    ReadBegun(ReadRequest),
    /// A read for a follower has ended. `permit` is the batches' share of the link's send budget.
    ReadDone {
        request: ReadRequest,
        batches: Vec<Batch>,
        permit: OwnedSemaphorePermit,
    },
}

/// What a replication link tells one of its replicas.
pub(super) enum LinkEvent {
    FromFollower {
        peer: Peer,
        cursor: Cursor,
        message: FollowerMessage,
    },
    FromLeader {
        cursor: Cursor,
        message: LeaderMessage,
        batches: Vec<Batch>,
        /// The batches share their memory with a much larger frame.
        are_small_part: bool,
    },
    /// The link to the leader has connected, or connected again.
    Opened(Route),
    /// No frame has arrived from a follower since `since`. If the link is `closed`, no more will arrive.
    Silent {
        link: LinkId,
        since: Instant,
        closed: bool,
    },
    /// A frame has arrived on a link that was silent.
    Active(LinkId),
}

impl actix::Message for Command {
    type Result = ();
}

/// A log that has been opened and recovered, and the mailbox of the actor that will own it. The actor starts once the
/// metadata has said what the replica's part is.
pub(super) struct RecoveredReplica {
    pub log: Log,
    pub recovered: RecoveredLog,
    context: Context<ReplicaActor>,
}

impl RecoveredReplica {
    /// The handle takes requests at once. They wait in the mailbox until the actor starts.
    pub fn open(
        store: &Rc<Store>,
        id: PartitionId,
    ) -> (ReplicaHandle, impl Future<Output = Result<RecoveredReplica, StorageError>> + use<>) {
        let context = Context::new();
        let store = store.clone();
        let address: Addr<ReplicaActor> = context.address();
        let handle = ReplicaHandle::new(address.clone());
        let opening = async move {
            let (log, recovered) = Log::open(&store, id, move |report| address.do_send(Command::Disk(report))).await?;
            Ok(RecoveredReplica { log, recovered, context })
        };
        (handle, opening)
    }

    pub fn start(self, manager: Rc<ReplicaManager>, id: PartitionId, setup: Setup) {
        let RecoveredReplica { log, recovered, context } = self;
        let Setup { topic, assignment, settings } = setup;
        log.configure(log_config(&settings));
        context.run(ReplicaActor {
            id,
            topic,
            announced_start: Offset(0),
            stored_high_watermark: recovered.high_watermark,
            protocol: Replica::new(Instant::now(), manager.node, manager.shard_health.clone(), recovered, assignment),
            manager,
            log,
            settings,
            consumers: Consumers::default(),
            effects: Vec::new(),
            follower_link: None,
            read_permits: VecDeque::new(),
            timer: None,
            latency: ProduceLatency::default(),
            past_log_ends: PastLogEnds::default(),
            blocked_since: None,
        });
    }
}

/// One replica of one partition. It alone owns the partition's [`Log`] on this node, the state of the replication
/// protocol, and the producers and consumers that are waiting on the partition.
pub(super) struct ReplicaActor {
    id: PartitionId,
    topic: Arc<str>,
    manager: Rc<ReplicaManager>,
    log: Log,
    protocol: Replica<AppendReply>,
    settings: Arc<TopicSettings>,
    consumers: Consumers,
    /// Always empty between commands. It is kept only so that its memory is used again.
    effects: Vec<Effect<AppendReply>>,
    /// The high watermark that was last passed to the log.
    stored_high_watermark: Offset,
    /// The start of the log when the waiting consumers were last looked at.
    announced_start: Offset,
    /// Set while this replica follows a leader.
    follower_link: Option<FollowerLink>,
    /// The permits of the reads that have been given to the protocol, in order. Each goes to the link with its batches.
    read_permits: VecDeque<OwnedSemaphorePermit>,
    timer: Option<(Instant, SpawnHandle)>,
    latency: ProduceLatency,
    past_log_ends: PastLogEnds,
    /// The first offset of the oldest open transaction, and when a status first showed it.
    blocked_since: Option<(Offset, Instant)>,
}

fn log_config(settings: &TopicSettings) -> LogConfig {
    let max_lag = if settings.cleanup.compact { settings.max_compaction_lag } else { Duration::MAX };
    LogConfig {
        segment_bytes: settings.segment_bytes,
        segment_age: settings.segment_age.min(max_lag),
        segment_jitter: settings.segment_jitter,
        index_interval_bytes: settings.index_interval_bytes,
        sync_interval: settings.flush_interval.clamp(Duration::from_millis(1), MAX_SYNC_INTERVAL),
        sync_records: settings.flush_records,
    }
}

impl Actor for ReplicaActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.log.cache_tail(self.protocol.is_leader());
        self.carry_out(context);
    }
}

impl Handler<Command> for ReplicaActor {
    type Result = ();

    fn handle(&mut self, command: Command, context: &mut Context<Self>) {
        if !context.state().alive() {
            return;
        }
        let now = Instant::now();
        let was_leader = self.protocol.is_leader();
        match command {
            Command::Append(request, reply) => self.append(now, request, reply),
            Command::Copy(_, reply) if self.manager.store.is_full() => return reply(Err(self.disk_full().into())),
            Command::Copy(copied, reply) => self.protocol.on_copy(now, copied, reply),
            Command::Fetch(fetch) => self.consumers.fetch(fetch, &self.protocol, &self.log, context.address(), now),
            Command::Probe(position, reply) => return reply(self.consumers.probe(&self.protocol, position, now)),
            Command::FindOffset { current_leader_epoch, query, isolation, reply } => {
                consumers::find_offset(&self.protocol, &self.log, current_leader_epoch, query, isolation, reply)
            }
            Command::DeleteRecords { reply, .. } if !self.settings.cleanup.delete => {
                return reply(Err(Refusal::new(ErrorCode::PolicyViolation, "the topic's cleanup.policy lacks delete")));
            }
            Command::DeleteRecords { before, deadline, reply } => {
                let reply: AppendReply =
                    Box::new(move |outcome| reply(outcome.map(|done| done.base_offset).map_err(|error| error.refusal)));
                self.protocol.on_delete(now, before, deadline, reply);
            }
            Command::Checksum(request, reply) => {
                drop(spawn_local(consumers::checksum(self.log.clone(), request, reply)))
            }
            Command::Status(reply) => reply(Ok(self.status(now))),
            Command::DescribeProducers(reply) => {
                let describing = consumers::describe_producers(self.log.clone(), self.protocol.log_metadata());
                drop(spawn_local(describing.map(|producers| reply(Ok(producers)))))
            }
            Command::SettleAppends(reply) => {
                self.protocol.refuse_unverified();
                reply(Ok(self.protocol.log_metadata().end));
            }
            Command::Verified(request, outcome) => {
                self.counting_appends(now, now, true, |protocol| protocol.on_verified(now, &request, outcome))
            }
            Command::Configure(setup) => {
                self.log.configure(log_config(&setup.settings));
                self.settings = setup.settings;
                self.protocol.on_assignment(now, setup.assignment);
                self.consumers.recheck(&self.protocol, &self.log, context.address(), now);
            }
            Command::Link(event) => self.on_link(now, event),
            Command::ApplyRetention if !self.settings.cleanup.delete => return,
            Command::ApplyRetention => {
                let retention = Retention { age: self.settings.retention_age, bytes: self.settings.retention_bytes };
                let now_millis = abreast_record::unix_millis(SystemTime::now());
                self.protocol.on_retention(
                    now,
                    self.log.retention_start_offset(retention, now_millis, self.protocol.high_watermark()),
                );
            }
            Command::ExpireProducers(_) if self.protocol.log_metadata().producers.is_empty() => return,
            Command::ExpireProducers(period) => {
                let expired = self.past_log_ends.advance(now, self.protocol.log_metadata().end, period);
                expired.into_iter().for_each(|offset| self.protocol.expire_producers(offset));
            }
            Command::Compact(_) if !self.settings.cleanup.compact => return,
            Command::Compact(turn) => {
                self.protocol.forget_aborted(self.log.cleaned());
                let all_cleaned = self.protocol.share_cleaned(self.log.cleaned());
                turn.compact(
                    self.topic.clone(),
                    self.id,
                    &self.log,
                    &self.settings,
                    self.protocol.stable_end(),
                    all_cleaned,
                );
            }
            Command::Close(done) => {
                return self.stop(context, async |log| log.close().await.map(|end| _ = done.send(end)));
            }
            Command::Remove(done) => {
                return self.stop(context, async |log| log.remove().await.map(|()| _ = done.send(())));
            }
            Command::Disk(Report::Progress(progress)) => self.protocol.on_disk(now, progress),
            Command::Disk(Report::Damaged(damage)) => {
                let leader_epoch = self.protocol.assignment().state.leader_epoch.0;
                tracing::error!(topic = &*self.topic, partition = self.id.index, leader_epoch, "{damage}");
                self.protocol.on_damage(now, damage);
            }
            Command::Disk(Report::Failed(error)) => crate::fatal(error),
            Command::ReadBegun(request) => self.protocol.on_read_begun(&request),
            Command::ReadDone { request, batches, permit } => {
                self.read_permits.push_back(permit);
                self.protocol.on_read(now, &request, batches);
            }
        }
        if self.protocol.is_leader() != was_leader {
            tracing::debug!(
                topic = &*self.topic,
                partition = self.id.index,
                leader_epoch = self.protocol.assignment().state.leader_epoch.0,
                "this replica {}",
                if was_leader { "no longer leads its partition" } else { "now leads its partition" }
            );
            self.log.cache_tail(!was_leader);
            self.latency = ProduceLatency::default();
        }
        self.latency.advance(&self.manager.metrics, now, self.protocol.stored_end(), self.protocol.high_watermark());
        self.carry_out(context);
    }
}

impl ReplicaActor {
    fn disk_full(&self) -> Refusal {
        let message = format!("node {}'s disk is full; writes resume when space is free", self.manager.node);
        Refusal::new(ErrorCode::StorageError, message)
    }

    fn append(&mut self, now: Instant, request: Append, reply: AppendReply) {
        if self.manager.store.is_full() && self.protocol.is_leader() {
            return reply(Err(self.disk_full().into()));
        }
        if self.protocol.assignment().policy.is_mirrored
            && self.protocol.is_leader()
            && request.checked.header.marker().is_none()
        {
            return self.manager.mirrored_writes.push(MirroredWrite { partition: self.id, request, reply });
        }
        let Append { checked, bytes, acks, follows_refused_batch, transaction, arrived, deadline } = request;
        let CheckedBatch { header, keyless, .. } = checked;
        self.manager.store.background.on_live_write(bytes.len());
        self.manager.mirror_scheduler.on_live_write(0);
        self.manager.watch_for_pauses();
        let write = Write { header, keyless, follows_refused_batch, transaction, bytes, acks, deadline, waiter: reply };
        if let Some(write) =
            intake::apply_record_settings(&self.settings, self.protocol.log_metadata(), &checked, write)
        {
            self.counting_appends(arrived, now, acks == Acks::All, |protocol| protocol.on_write(now, write));
        }
    }

    /// Gives the protocol an input that may append batches which `arrived` at that time, and counts their records.
    fn counting_appends(
        &mut self,
        arrived: Instant,
        now: Instant,
        waits_for_commit: bool,
        input: impl FnOnce(&mut Replica<AppendReply>),
    ) {
        let old_end = self.protocol.log_metadata().end;
        input(&mut self.protocol);
        let new_end = self.protocol.log_metadata().end;
        if new_end > old_end {
            let metrics = &self.manager.metrics;
            metrics.records_produced.inc_by(new_end.past(old_end));
            self.latency.start(metrics, new_end, arrived, now, waits_for_commit);
        }
    }

    fn on_link(&mut self, now: Instant, event: LinkEvent) {
        match event {
            LinkEvent::FromFollower { peer, cursor, message } => self.protocol.on_follower(now, peer, cursor, message),
            LinkEvent::FromLeader { cursor, message: message @ LeaderMessage::Records { .. }, batches, .. }
                if self.manager.store.is_full() && !batches.is_empty() =>
            {
                self.protocol.on_leader_with_full_disk(now, cursor, message);
            }
            LinkEvent::FromLeader { cursor, message, mut batches, are_small_part } => {
                // A follower keeps new batches in memory, and gives up direct writes, only while it serves consumers.
                let is_read = self.consumers.are_active(now);
                self.log.cache_tail(is_read || self.protocol.is_leader());
                if is_read && are_small_part {
                    batches.iter_mut().for_each(|batch| batch.bytes = Bytes::copy_from_slice(&batch.bytes));
                }
                self.protocol.on_leader(now, cursor, message, batches)
            }
            LinkEvent::Opened(route) => self.protocol.on_link_opened(route),
            LinkEvent::Silent { link, since, closed } => self.protocol.on_link_silent(link, since, closed),
            LinkEvent::Active(link) => self.protocol.on_link_active(now, link),
        }
    }

    fn status(&mut self, now: Instant) -> ReplicaStatus {
        let oldest = self.protocol.log_metadata().producers.transactions.oldest_open();
        let blocker = oldest.map(|(producer, open)| {
            self.blocked_since.take_if(|(offset, _)| *offset != open.first);
            let (_, since) = *self.blocked_since.get_or_insert((open.first, now));
            BlockingTransaction { producer, first_offset: open.first, seen_for_ms: (now - since).as_millis() as u64 }
        });
        let is_mirrored = self.protocol.assignment().policy.is_mirrored;
        let open = self.protocol.log_metadata().producers.transactions.all_open().take_while(|_| is_mirrored);
        ReplicaStatus {
            partition: self.id,
            start: self.protocol.log_metadata().start,
            high_watermark: self.protocol.high_watermark(),
            end: self.protocol.log_metadata().end,
            size_bytes: self.log.size_bytes(),
            follower_lags: self.protocol.lags(),
            blocker,
            open_transactions: open.map(|(id, open)| ProducerEpoch { id, epoch: open.epoch }).collect(),
        }
    }

    /// Responds to all waiting producers and consumers, stops the actor, and passes the log to `finish`.
    fn stop(
        &mut self,
        context: &mut Context<Self>,
        finish: impl AsyncFnOnce(Log) -> Result<(), StorageError> + 'static,
    ) {
        self.protocol.stop();
        self.carry_out(context);
        self.consumers.recheck(&self.protocol, &self.log, context.address(), Instant::now());
        context.stop();
        let log = self.log.clone();
        spawn_local(async move { finish(log).await.unwrap_or_else(|error| crate::fatal(error)) });
    }

    /// Call this after each input to the protocol. It updates the link to the leader, carries out the effects, wakes
    /// the consumers if the high watermark or the log's start has changed, and sets the timer.
    fn carry_out(&mut self, context: &mut Context<Self>) {
        if self.follower_link.as_ref().map(FollowerLink::route) != self.protocol.route() {
            let join = |route| {
                self.manager.follower_links.join(&self.manager, route, self.id, &self.protocol.assignment().nodes)
            };
            self.follower_link = self.protocol.route().and_then(join);
        }
        // This comes before any ack, so that a fetch which follows an ack does not trust an older probe.
        if self.stored_high_watermark != self.protocol.high_watermark() {
            self.consumers.signal_watchers(Instant::now());
        }
        let mut effects = std::mem::take(&mut self.effects);
        self.protocol.take_effects(&mut effects);
        while !effects.is_empty() {
            effects.drain(..).for_each(|effect| self.perform(effect, context));
            self.protocol.take_effects(&mut effects);
        }
        self.effects = effects;
        self.read_permits.clear();
        let start = self.protocol.log_metadata().start;
        if std::mem::replace(&mut self.announced_start, start) != start {
            self.consumers.recheck(&self.protocol, &self.log, context.address(), Instant::now());
        }
        if self.stored_high_watermark != self.protocol.high_watermark() {
            self.stored_high_watermark = self.protocol.high_watermark();
            let now = Instant::now();
            self.log.store_high_watermark(self.stored_high_watermark);
            self.consumers.recheck(&self.protocol, &self.log, context.address(), now);
            let state = &self.protocol.assignment().state;
            if !self.consumers.are_active(now) && state.isr.len() == state.replicas.len() {
                self.log.evict_before(self.stored_high_watermark);
            }
        }
        self.arm_timer(context);
    }

    fn perform(&mut self, effect: Effect<AppendReply>, context: &mut Context<Self>) {
        match effect {
            Effect::Append(batch) => {
                if self.protocol.is_leader() {
                    self.manager.metrics.bytes_produced.inc_by(batch.bytes.len() as u64);
                }
                self.log.append(batch);
            }
            Effect::Truncate(end) => {
                self.past_log_ends = PastLogEnds::default();
                self.log.truncate(end);
            }
            Effect::Reset(start, producers) => {
                self.past_log_ends = PastLogEnds::default();
                self.log.reset(start, producers);
            }
            Effect::LoseCommitted(offsets) => tracing::error!(
                topic = &*self.topic,
                partition = self.id.index,
                leader_epoch = self.protocol.assignment().state.leader_epoch.0,
                "this replica truncates the committed records from offset {} up to {}, because the leader lacks them",
                offsets.start,
                offsets.end
            ),
            Effect::ExpireProducers(offset) => self.log.expire_producers(offset),
            Effect::AdvanceStart(start) => self.log.advance_start(start),
            Effect::Sync => self.log.sync(),
            Effect::Read(request) => self.read(request, context),
            Effect::ToFollower { peer, cursor, message, batches } => {
                let permit = if batches.is_empty() { None } else { self.read_permits.pop_front() };
                if let Some(link) = self.manager.leader_links.get(peer.link) {
                    // Consumers may read from a follower with a rack. And if the ISR is at its minimum, a follower that
                    // takes over cannot raise the high watermark by itself.
                    let Assignment { state, nodes, .. } = self.protocol.assignment();
                    let needs_high_watermark = state.isr.len() <= state.min_isr as usize
                        || nodes.get(&peer.node).is_some_and(|follower| follower.rack.is_some());
                    link.send(self.id, cursor, message, batches, permit, needs_high_watermark);
                }
            }
            Effect::ToLeader { route, cursor, message } => {
                if let Some(follower_link) =
                    self.follower_link.as_ref().filter(|follower_link| follower_link.route() == route)
                {
                    follower_link.send(FollowerEntry { partition: self.id, cursor, message });
                }
            }
            Effect::ToController(request) => {
                drop(self.manager.controller.replica_requests.try_send((self.id, request)))
            }
            Effect::Verify(request) => {
                let actor = context.address();
                let asked = request.clone();
                let reply = Box::new(move |outcome| actor.do_send(Command::Verified(asked, outcome)));
                let _ = self.manager.verifications.send(PendingVerification { partition: self.id, request, reply });
            }
            Effect::Respond(reply, outcome) => {
                let log_start = self.protocol.log_metadata().start;
                let outcome = outcome.map_err(|refusal| AppendError { log_start: Some(log_start), ..refusal.into() });
                reply(outcome.map(|base_offset| Appended { base_offset, log_start, append_time: None }));
            }
        }
    }

    /// Reads for a follower once the link's send budget allows that. If the batches are in the tail cache and fit into
    /// the budget now, the protocol gets them before this method returns.
    fn read(&mut self, request: ReadRequest, context: &mut Context<Self>) {
        let Some(link) = self.manager.leader_links.get(request.peer.link) else { return };
        let cached = self.log.read_cached(request.offsets.clone(), request.max_bytes);
        if let Some(batches) = cached
            && let Some(permit) = link.budget.try_acquire(&batches)
        {
            self.read_permits.push_back(permit);
            return self.protocol.on_read(Instant::now(), &request, batches);
        }
        let state = &self.protocol.assignment().state;
        let reading = if state.isr.contains(&request.peer.node) || !state.has_min_isr() {
            self.log.read(request.offsets.clone(), request.max_bytes).left_future()
        } else {
            self.log.read_in_background(request.offsets.clone(), request.max_bytes, CATCH_UP_SLICE_BYTES).right_future()
        };
        let actor = context.address();
        let budget = link.budget.clone();
        spawn_local(async move {
            let Some(permit) = budget.acquire(request.max_bytes).await else { return };
            actor.do_send(Command::ReadBegun(request.clone()));
            let batches = match reading.await {
                Ok(batches) => batches,
                Err(ReadError::Disk(error)) => crate::fatal(error),
                Err(ReadError::Moved | ReadError::Damaged(_)) => Vec::new(),
            };
            actor.do_send(Command::ReadDone { request, batches, permit });
        });
    }

    /// The timer is only ever moved to an earlier time. If it fires too soon, it finds nothing to do and is set again.
    fn arm_timer(&mut self, context: &mut Context<Self>) {
        let Some(deadline) = self.protocol.deadline().into_iter().chain(self.consumers.deadline()).min() else {
            return;
        };
        if let Some((_, handle)) = self.timer.take_if(|&mut (armed, _)| deadline < armed) {
            context.cancel_future(handle);
        }
        self.timer.get_or_insert_with(|| {
            let fire = |this: &mut ReplicaActor, context: &mut Context<Self>| {
                let now = Instant::now();
                this.timer = None;
                this.protocol.on_timer(now);
                this.consumers.recheck(&this.protocol, &this.log, context.address(), now);
                this.carry_out(context);
            };
            (deadline, context.run_later(deadline.saturating_duration_since(Instant::now()), fire))
        });
    }
}
