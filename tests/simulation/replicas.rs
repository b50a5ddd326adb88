//! Drives one [`Replica`] as the replica actor does: passes events to it, and carries out its effects.

use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast::replication::{Assignment, Effect, Policy, ReadRequest, Replica, Route, Verification, Verified};
use abreast_net::Refusal;
use abreast_record::{NodeId, Offset};
use abreast_storage::RecoveredLog;

use crate::model_log::{ModelLog, Operation};
use crate::network::Message;
use crate::node::{Node, NodeEvent};
use crate::producers::Ticket;
use crate::world::{CLIENT, CONTROLLER, Partition, World, partition_id};

const READ_LATENCY: Duration = Duration::from_micros(100);
const MIN_TIMER_DELAY: Duration = Duration::from_micros(100);

/// Something that happens to one replica.
#[derive(Debug)]
pub enum ReplicaEvent {
    /// The timer that was set for this deadline fires.
    Timer(Instant),
    /// The disk finishes the log's oldest queued operation.
    Write,
    Sync,
    Read(ReadRequest),
    /// The scrubber reads the whole log.
    Scrub,
    /// Retention wants the log to start at this offset.
    Retention(Offset),
    /// The cleaner rewrites the next part of the log.
    CompactionStep,
    Verified(Verification, Result<Verified, Refusal>),
}

impl ReplicaEvent {
    pub fn writes_to_disk(&self) -> bool {
        matches!(self, ReplicaEvent::Write | ReplicaEvent::Sync | ReplicaEvent::CompactionStep)
    }
}

/// A process's state for one partition.
pub struct ReplicaSlot {
    /// The recovered log, until the metadata assigns the partition to this node. Then it becomes `replica`.
    recovered: Option<RecoveredLog>,
    pub replica: Option<Replica<Ticket>>,
    /// The route of the link that the replica uses as a follower.
    pub route: Option<Route>,
    timer: Option<Instant>,
}

impl ReplicaSlot {
    pub fn new(recovered: RecoveredLog) -> ReplicaSlot {
        ReplicaSlot { recovered: Some(recovered), replica: None, route: None, timer: None }
    }
}

impl World {
    /// Every change to a log goes through this method or [`with_replica`](Self::with_replica), so that the checker
    /// knows which partitions have changed.
    pub fn log_mut(&mut self, id: NodeId, partition: Partition) -> &mut ModelLog {
        self.checkers[partition].is_due = true;
        &mut self.node(id).logs[partition]
    }

    /// Calls `action` if the node runs a replica of the partition, and then carries out the replica's effects.
    pub fn with_replica(
        &mut self,
        id: NodeId,
        partition: Partition,
        action: impl FnOnce(&mut Replica<Ticket>, &mut ModelLog),
    ) {
        let Node { process: Some(process), logs, .. } = self.node(id) else { return };
        let Some(replica) = &mut process.slots[partition].replica else { return };
        action(replica, &mut logs[partition]);
        self.checkers[partition].is_due = true;
        self.carry_out(id, partition);
    }

    /// Starts, configures or removes the replica, to match the process's metadata.
    pub fn apply_assignment(&mut self, id: NodeId, partition: Partition) {
        let now = self.now;
        let process = self.nodes.get_mut(&id).unwrap().process.as_mut().unwrap();
        let image = &self.quorum.history[process.version as usize];
        let Some(state) = image.partition(partition_id(partition)) else { return };
        if !state.replicas.contains(&id) {
            return self.remove_replica(id, partition);
        }
        let policy = Policy::new(&image.cluster_settings(), &image.topic_settings(&Default::default()), image.level);
        let assignment = Assignment { state: state.clone(), nodes: image.nodes.clone(), policy };
        let slot = &mut process.slots[partition];
        if let Some(recovered) = slot.recovered.take() {
            slot.replica = Some(Replica::new(now, id, process.shard_health.clone(), recovered, assignment));
            return self.with_replica(id, partition, |_, _| {});
        }
        self.with_replica(id, partition, |replica, _| {
            // As on a real node, a change to another partition does not reach this replica.
            let old = replica.assignment();
            let is_same = Arc::ptr_eq(&old.state, &assignment.state) && Arc::ptr_eq(&old.nodes, &assignment.nodes);
            if !is_same || old.policy != policy {
                replica.on_assignment(now, assignment);
            }
        });
    }

    fn remove_replica(&mut self, id: NodeId, partition: Partition) {
        self.with_replica(id, partition, |replica, _| replica.stop());
        let strict = self.quorum.is_strict();
        let log = self.log_mut(id, partition);
        log.erase();
        let recovered = log.recover(strict, false);
        self.process(id).slots[partition] = ReplicaSlot::new(recovered);
    }

    pub fn on_replica_event(&mut self, id: NodeId, partition: Partition, event: ReplicaEvent) {
        let now = self.now;
        let strict = self.quorum.is_strict();
        match event {
            ReplicaEvent::Timer(due) => {
                if self.process(id).slots[partition].timer.take_if(|armed| *armed == due).is_some() {
                    self.with_replica(id, partition, |replica, _| {
                        replica.on_timer(now);
                        assert!(replica.deadline().is_none_or(|next| next > now), "node {id}'s timer would spin");
                    });
                }
            }
            ReplicaEvent::Write => {
                if strict {
                    self.after_disk_latency(id, partition, ReplicaEvent::Sync);
                }
                self.with_replica(id, partition, |replica, log| {
                    log.step();
                    replica.on_disk(now, log.progress(strict));
                });
            }
            ReplicaEvent::Sync if !strict && self.nodes[&id].skips_background_sync => {}
            ReplicaEvent::Sync => self.with_replica(id, partition, |replica, log| {
                if !log.is_truncating() {
                    log.sync(replica.high_watermark());
                    replica.on_disk(now, log.progress(strict));
                }
            }),
            ReplicaEvent::Read(request) => {
                let max_batches = self.random.usize(1..8);
                self.with_replica(id, partition, |replica, log| {
                    let read = log.read(&request.offsets, max_batches).map_err(|damage| replica.on_damage(now, damage));
                    replica.on_read_begun(&request);
                    replica.on_read(now, &request, read.unwrap_or_default());
                });
            }
            ReplicaEvent::Scrub => self.with_replica(id, partition, |replica, log| {
                if let Some(damage) = log.damage().filter(|_| log.queued.is_empty()) {
                    replica.on_damage(now, damage);
                }
            }),
            ReplicaEvent::Retention(start) => {
                self.with_replica(id, partition, |replica, _| replica.on_retention(now, start));
            }
            ReplicaEvent::Verified(request, outcome) => {
                self.with_replica(id, partition, |replica, _| replica.on_verified(now, &request, outcome));
            }
            ReplicaEvent::CompactionStep => self.continue_compaction(id, partition),
        }
    }

    pub fn after_disk_latency(&mut self, id: NodeId, partition: Partition, event: ReplicaEvent) {
        let delay = self.latency();
        self.later(id, delay, NodeEvent::Replica(partition, event));
    }

    fn carry_out(&mut self, id: NodeId, partition: Partition) {
        let now = self.now;
        let slot = &mut self.process(id).slots[partition];
        let replica = slot.replica.as_mut().unwrap();
        let mut effects = Vec::new();
        replica.take_effects(&mut effects);
        slot.route = replica.route();
        let route = slot.route;
        if let Some(due) = replica.deadline().filter(|&due| slot.timer.is_none_or(|armed| due < armed)) {
            slot.timer = Some(due);
            let delay = due.saturating_duration_since(now).max(MIN_TIMER_DELAY);
            self.later(id, delay, NodeEvent::Replica(partition, ReplicaEvent::Timer(due)));
        }
        effects.into_iter().for_each(|effect| self.perform(id, partition, effect));
        if let Some(route) = route {
            self.ensure_link(id, route);
        }
    }

    fn perform(&mut self, id: NodeId, partition: Partition, effect: Effect<Ticket>) {
        match effect {
            Effect::Append(batch) => {
                self.check_append(id, partition, &batch);
                self.queue_on_disk(id, partition, Operation::Append(batch));
            }
            Effect::Truncate(end) => self.queue_on_disk(id, partition, Operation::Truncate(end)),
            Effect::Reset(start, producers) => self.queue_on_disk(id, partition, Operation::Reset(start, producers)),
            Effect::AdvanceStart(start) => {
                self.log_mut(id, partition).start = start;
                self.after_disk_latency(id, partition, ReplicaEvent::Sync);
            }
            Effect::ExpireProducers(_) => unreachable!("no simulation runs for long enough"),
            Effect::LoseCommitted(offsets) => {
                assert!(self.checkers[partition].is_disabled, "node {id} removes the committed records {offsets:?}")
            }
            Effect::Sync => self.after_disk_latency(id, partition, ReplicaEvent::Sync),
            Effect::Read(ReadRequest { peer, .. }) | Effect::ToFollower { peer, .. }
                if self.process(id).links.is_closed(peer.link) => {}
            Effect::Read(request) => {
                self.later(id, READ_LATENCY, NodeEvent::Replica(partition, ReplicaEvent::Read(request)));
            }
            Effect::ToFollower { peer, cursor, message, batches } => {
                self.send(id, peer.node, Message::FromLeader { link: peer.link, partition, cursor, message, batches });
            }
            Effect::ToLeader { route, cursor, message } => self.send_to_leader(id, partition, route, cursor, message),
            Effect::ToController(request) => {
                let epoch = self.process(id).epoch.unwrap();
                self.send(id, CONTROLLER, Message::Request(epoch, partition, request));
            }
            Effect::Verify(request) => self.verify(id, partition, request),
            Effect::Respond(ticket, outcome) => self.send(id, CLIENT, Message::Response(ticket, outcome)),
        }
    }

    fn queue_on_disk(&mut self, id: NodeId, partition: Partition, operation: Operation) {
        self.log_mut(id, partition).enqueue(operation);
        let now = self.now;
        let Some(disk) = &mut self.node(id).slow_disk else {
            return self.after_disk_latency(id, partition, ReplicaEvent::Write);
        };
        disk.busy_until = now.max(disk.busy_until) + disk.per_write;
        let delay = disk.busy_until - now;
        self.later(id, delay, NodeEvent::Replica(partition, ReplicaEvent::Write));
    }
}
