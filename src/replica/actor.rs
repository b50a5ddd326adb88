//! One partition replica. It passes each input to the replication rules and carries out their effects, and decides
//! nothing itself.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::TopicSettings;
use abreast_net::api::{Acks, Checksum, FoundOffset, GetChecksum, LogState, OffsetQuery, Produced, RecordsDeleted};
use abreast_net::peer::{Cursor, FollowerEntry, FollowerSays, LeaderSays};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, NodeId, Offset, PartitionId};
use abreast_storage::{Batch, Log, LogConfig, ReadError, Recovered, Report, Retention, StorageError, Store};
use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler, SpawnHandle};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::spawn_local;

use super::cleaning::Turn;
use super::consumers::{self, Consumers, Fetch, Looked, Place};
use super::intake;
use super::meters::Stopwatch;
use super::upstream::Upstream;
use super::{Neighbours, Reply};
use crate::replication::{Assignment, Effect, LinkId, Peer, ReadOrder, Replica, Route, Write};

const LONGEST_SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Setup {
    pub assignment: Assignment,
    pub settings: Arc<TopicSettings>,
}

/// How far a replica has got, and if it leads, how many records each follower is behind.
pub struct Standing {
    pub log: LogState,
    pub lags: Vec<(NodeId, u64)>,
}

pub enum Input {
    Setup(Setup),
    /// With when it arrived.
    Write(Write<Reply<Produced>>, Instant),
    Fetch(Fetch),
    FindOffset {
        believed: Option<LeaderEpoch>,
        query: OffsetQuery,
        reply: Reply<FoundOffset>,
    },
    Look(Place, Reply<Looked>),
    DeleteRecords {
        before: Option<Offset>,
        deadline: Instant,
        reply: Reply<RecordsDeleted>,
    },
    Checksum(GetChecksum, Reply<Checksum>),
    Describe(oneshot::Sender<Standing>),
    FromFollower {
        peer: Peer,
        cursor: Cursor,
        says: FollowerSays,
    },
    FromLeader {
        cursor: Cursor,
        says: LeaderSays,
        batches: Vec<Batch>,
    },
    LinkOpened(Route),
    LinkSilent {
        link: LinkId,
        since: Instant,
        closed: bool,
    },
    LinkHeard(LinkId),
    Disk(Report),
    ReadBegun(ReadOrder),
    /// The permit is the room that the batches take in the link's queue.
    Read {
        order: ReadOrder,
        batches: Vec<Batch>,
        room: OwnedSemaphorePermit,
    },
    ApplyRetention,
    Clean(Turn),
    /// Answers with where the log ends, once it is synced and closed.
    Close(oneshot::Sender<Offset>),
    Remove(oneshot::Sender<()>),
}

impl Input {
    /// Answers whoever waits for it, when there is no replica to give it to.
    pub fn refuse(self, refusal: Refusal) {
        match self {
            Input::Write(write, _) => (write.waiter)(Err(refusal)),
            Input::Fetch(fetch) => (fetch.reply)(Err(refusal)),
            Input::FindOffset { reply, .. } => reply(Err(refusal)),
            Input::Look(_, reply) => reply(Err(refusal)),
            Input::DeleteRecords { reply, .. } => reply(Err(refusal)),
            Input::Checksum(_, reply) => reply(Err(refusal)),
            _ => {}
        }
    }
}

impl actix::Message for Input {
    type Result = ();
}

/// An open log, and the mailbox of the actor that will own it.
pub struct Dormant {
    pub log: Log,
    pub recovered: Recovered,
    context: Context<ReplicaActor>,
}

impl Dormant {
    /// The address takes messages at once, and they wait until the actor starts.
    pub fn open(
        store: &Rc<Store>,
        id: PartitionId,
    ) -> (Addr<ReplicaActor>, impl Future<Output = Result<Dormant, StorageError>> + use<>) {
        let (context, store) = (Context::new(), store.clone());
        let address: Addr<ReplicaActor> = context.address();
        let owner = address.clone();
        let opening = async move {
            let (log, recovered) = Log::open(&store, id, move |report| owner.do_send(Input::Disk(report))).await?;
            Ok(Dormant { log, recovered, context })
        };
        (address, opening)
    }

    pub fn start(self, neighbours: Rc<Neighbours>, id: PartitionId, setup: Setup) {
        let Dormant { log, recovered, context } = self;
        log.configure(log_config(&setup.settings));
        let noted = recovered.high_watermark;
        let rules =
            Replica::new(Instant::now(), neighbours.me, neighbours.surroundings.clone(), recovered, setup.assignment);
        let (consumers, effects) = (Consumers::default(), Vec::new());
        let settings = setup.settings;
        context.run(ReplicaActor {
            id,
            neighbours,
            log,
            rules,
            settings,
            consumers,
            effects,
            noted,
            upstream: None,
            rooms: VecDeque::new(),
            timer: None,
            stopwatch: Stopwatch::default(),
        });
    }
}

pub struct ReplicaActor {
    id: PartitionId,
    neighbours: Rc<Neighbours>,
    log: Log,
    rules: Replica<Reply<Produced>>,
    settings: Arc<TopicSettings>,
    consumers: Consumers,
    effects: Vec<Effect<Reply<Produced>>>,
    /// The high watermark that the log was last told.
    noted: Offset,
    upstream: Option<Upstream>,
    /// For reads that have been handed to the rules, in order. Each goes with its batches to the follower.
    rooms: VecDeque<OwnedSemaphorePermit>,
    timer: Option<(Instant, SpawnHandle)>,
    stopwatch: Stopwatch,
}

fn log_config(settings: &TopicSettings) -> LogConfig {
    let max_lag = if settings.cleanup.compact { settings.max_compaction_lag } else { Duration::MAX };
    LogConfig {
        segment_bytes: settings.segment_bytes,
        segment_age: settings.segment_age.min(max_lag),
        index_interval_bytes: settings.index_interval_bytes,
        sync_interval: settings.flush_interval.clamp(Duration::from_millis(1), LONGEST_SYNC_INTERVAL),
        sync_records: settings.flush_records,
    }
}

impl Actor for ReplicaActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.log.cache_tail(self.rules.is_leader());
        self.carry_out(context);
    }
}

impl Handler<Input> for ReplicaActor {
    type Result = ();

    fn handle(&mut self, input: Input, context: &mut Context<Self>) {
        if !context.state().alive() {
            return;
        }
        let (now, was_leader) = (Instant::now(), self.rules.is_leader());
        let is_full = self.neighbours.store.is_full();
        match input {
            Input::Setup(setup) => {
                self.log.configure(log_config(&setup.settings));
                self.settings = setup.settings;
                self.rules.on_assignment(now, setup.assignment);
                self.consumers.review(&self.rules, &self.log, context.address(), now);
            }
            Input::Write(write, _) if is_full && was_leader => {
                let message = format!("node {}'s disk is full; writes resume when it has room", self.neighbours.me);
                (write.waiter)(Err(Refusal::new(ErrorCode::StorageError, message)));
            }
            Input::Write(write, arrived) => self.write(now, write, arrived),
            Input::DeleteRecords { reply, .. } if !self.settings.cleanup.delete => {
                return reply(Err(Refusal::new(ErrorCode::PolicyViolation, "the topic's cleanup.policy lacks delete")));
            }
            Input::DeleteRecords { before, deadline, reply } => {
                let deleted = |done: Produced| RecordsDeleted { log_start: done.base_offset };
                self.rules.on_delete(now, before, deadline, Box::new(move |outcome| reply(outcome.map(deleted))));
            }
            Input::Look(place, reply) => {
                self.log.cache_tail(true);
                return reply(self.consumers.look(&self.rules, place, now));
            }
            Input::Fetch(fetch) => {
                self.log.cache_tail(true);
                self.consumers.admit(fetch, &self.rules, &self.log, context.address(), now);
            }
            Input::FindOffset { believed, query, reply } => {
                consumers::find_offset(&self.rules, &self.log, believed, query, reply)
            }
            Input::Checksum(request, reply) => drop(spawn_local(consumers::checksum(self.log.clone(), request, reply))),
            Input::Describe(reply) => drop(reply.send(self.describe())),
            Input::FromFollower { peer, cursor, says } => self.rules.on_follower(now, peer, cursor, says),
            Input::FromLeader { cursor, says: says @ LeaderSays::Records { .. }, batches }
                if is_full && !batches.is_empty() =>
            {
                self.rules.on_leader_without_room(now, cursor, says);
            }
            Input::FromLeader { cursor, says, batches } => self.rules.on_leader(now, cursor, says, batches),
            Input::LinkOpened(route) => self.rules.on_link_opened(route),
            Input::LinkSilent { link, since, closed } => self.rules.on_link_silent(link, since, closed),
            Input::LinkHeard(link) => self.rules.on_link_heard(now, link),
            Input::Disk(Report::Progress(progress)) => self.rules.on_disk(now, progress),
            Input::Disk(Report::Damaged(damage)) => self.rules.on_damage(now, damage),
            Input::Disk(Report::Failed(error)) => crate::fatal(error),
            Input::ReadBegun(order) => self.rules.on_read_begun(&order),
            Input::Read { order, batches, room } => {
                self.rooms.push_back(room);
                self.rules.on_read(now, &order, batches);
            }
            Input::Clean(turn) if self.settings.cleanup.compact => {
                let all_cleaned = self.rules.share_cleaned(self.log.cleaned());
                turn.take(self.id, &self.log, &self.settings, self.rules.high_watermark(), all_cleaned);
            }
            Input::Clean(_) => return,
            Input::ApplyRetention if !self.settings.cleanup.delete => return,
            Input::ApplyRetention => {
                let retention = Retention { age: self.settings.retention_age, bytes: self.settings.retention_bytes };
                let clock = abreast_record::unix_millis(SystemTime::now());
                self.rules.on_retention(now, self.log.retention_point(retention, clock, self.rules.high_watermark()));
            }
            Input::Close(done) => {
                return self.end(context, async |log| log.close().await.map(|end| _ = done.send(end)));
            }
            Input::Remove(done) => {
                return self.end(context, async |log| log.remove().await.map(|()| _ = done.send(())));
            }
        }
        if self.rules.is_leader() != was_leader {
            self.log.cache_tail(!was_leader);
            self.stopwatch = Stopwatch::default();
        }
        self.stopwatch.advance(&self.neighbours.meters, now, self.rules.held(), self.rules.high_watermark());
        self.carry_out(context);
    }
}

impl ReplicaActor {
    fn write(&mut self, now: Instant, write: Write<Reply<Produced>>, arrived: Instant) {
        let Some(write) = intake::apply_time_rules(&self.settings, write) else { return };
        let (before, len, awaits_commit) = (self.rules.log_metadata().end, write.bytes.len(), write.acks == Acks::All);
        self.rules.on_write(now, write);
        let (end, meters) = (self.rules.log_metadata().end, &self.neighbours.meters);
        if end > before {
            meters.records_produced.add(end.past(before) as usize);
            meters.bytes_produced.add(len);
            self.stopwatch.start(meters, end, arrived, now, awaits_commit);
        }
    }

    fn describe(&self) -> Standing {
        let (log_metadata, high_watermark) = (self.rules.log_metadata(), self.rules.high_watermark());
        let log = LogState {
            partition: self.id,
            start: log_metadata.start,
            high_watermark,
            end: log_metadata.end,
            size_bytes: self.log.size_bytes(),
        };
        Standing { log, lags: self.rules.lags() }
    }

    /// Answers everyone who is waiting, stops, and hands the log to `finish`.
    fn end(
        &mut self,
        context: &mut Context<Self>,
        finish: impl AsyncFnOnce(Log) -> Result<(), StorageError> + 'static,
    ) {
        self.rules.stop();
        self.carry_out(context);
        self.consumers.review(&self.rules, &self.log, context.address(), Instant::now());
        context.stop();
        let log = self.log.clone();
        spawn_local(async move { finish(log).await.unwrap_or_else(|error| crate::fatal(error)) });
    }

    fn carry_out(&mut self, context: &mut Context<Self>) {
        if self.upstream.as_ref().map(Upstream::route) != self.rules.route() {
            let join = |route| {
                self.neighbours.upstreams.join(&self.neighbours, route, self.id, &self.rules.assignment().nodes)
            };
            self.upstream = self.rules.route().and_then(join);
        }
        let mut effects = std::mem::take(&mut self.effects);
        self.rules.take_effects(&mut effects);
        while !effects.is_empty() {
            effects.drain(..).for_each(|effect| self.perform(effect, context));
            self.rules.take_effects(&mut effects);
        }
        self.effects = effects;
        self.rooms.clear();
        if std::mem::replace(&mut self.noted, self.rules.high_watermark()) != self.noted {
            let now = Instant::now();
            self.log.note_high_watermark(self.noted);
            self.consumers.review(&self.rules, &self.log, context.address(), now);
            let state = &self.rules.assignment().state;
            if !self.consumers.are_expected(now) && state.isr.len() == state.replicas.len() {
                self.log.uncache_before(self.noted);
            }
        }
        self.arm_timer(context);
    }

    fn perform(&mut self, effect: Effect<Reply<Produced>>, context: &mut Context<Self>) {
        match effect {
            Effect::Append(batch) => self.log.append(batch),
            Effect::Truncate(end) => self.log.truncate(end),
            Effect::Reset(start, producers) => self.log.reset(start, producers),
            Effect::AdvanceStart(start) => self.log.advance_start(start),
            Effect::Sync => self.log.sync(),
            Effect::Read(order) => self.read(order, context),
            Effect::ToFollower { peer, cursor, says, batches } => {
                let room = if batches.is_empty() { None } else { self.rooms.pop_front() };
                if let Some(link) = self.neighbours.downstreams.get(peer.link) {
                    link.send(self.id, cursor, says, batches, room);
                }
            }
            Effect::ToLeader { route, cursor, says } => {
                if let Some(upstream) = self.upstream.as_ref().filter(|upstream| upstream.route() == route) {
                    upstream.send(FollowerEntry { partition: self.id, cursor, says });
                }
            }
            Effect::ToController(request) => drop(self.neighbours.controller.try_send((self.id, request))),
            Effect::Answer(reply, outcome) => {
                let log_start = self.rules.log_metadata().start;
                reply(outcome.map(|base_offset| Produced { base_offset, log_start, append_time: None }));
            }
        }
    }

    /// Reads for a follower once its link has room. From the tail cache onto a free link, that is at once.
    fn read(&mut self, order: ReadOrder, context: &mut Context<Self>) {
        let Some(link) = self.neighbours.downstreams.get(order.peer.link) else { return };
        let cached = self.log.read_cached(order.offsets.clone(), order.max_bytes);
        if let Some(batches) = cached
            && let Some(room) = link.room.try_take(&batches)
        {
            self.rooms.push_back(room);
            return self.rules.on_read(Instant::now(), &order, batches);
        }
        let (reading, actor, room) =
            (self.log.read(order.offsets.clone(), order.max_bytes), context.address(), link.room.clone());
        spawn_local(async move {
            let Some(room) = room.take(order.max_bytes).await else { return };
            actor.do_send(Input::ReadBegun(order.clone()));
            let batches = match reading.await {
                Ok(batches) => batches,
                Err(ReadError::Disk(error)) => crate::fatal(error),
                Err(ReadError::Moved | ReadError::Damaged(_)) => Vec::new(),
            };
            actor.do_send(Input::Read { order, batches, room });
        });
    }

    /// The timer is only ever moved earlier. One that fires too soon finds nothing to do, and is set again.
    fn arm_timer(&mut self, context: &mut Context<Self>) {
        let Some(deadline) = self.rules.deadline().into_iter().chain(self.consumers.deadline()).min() else { return };
        if let Some((_, handle)) = self.timer.take_if(|&mut (armed, _)| deadline < armed) {
            context.cancel_future(handle);
        }
        self.timer.get_or_insert_with(|| {
            let fire = |this: &mut ReplicaActor, context: &mut Context<Self>| {
                let now = Instant::now();
                this.timer = None;
                this.rules.on_timer(now);
                this.consumers.review(&this.rules, &this.log, context.address(), now);
                this.carry_out(context);
            };
            (deadline, context.run_later(deadline.saturating_duration_since(Instant::now()), fire))
        });
    }
}
