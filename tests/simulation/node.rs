//! A node: a disk, and perhaps a process that does for the rules what the replica actor and the session do.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast::controller::Registration;
use abreast::metadata::NodeStatus;
use abreast::replication::{
    Assignment, Effect, LinkId, LinkMonitor, Peer, Policy, ReadOrder, Replica, Route, ShardHealth,
};
use abreast_record::{DirectoryId, NodeEpoch, NodeId, Offset};
use abreast_storage::RecoveredLog;

use crate::disk::{Disk, Operation};
use crate::network::{Message, Packet};
use crate::producers::Ticket;
use crate::world::{CLIENT, CONTROLLER, Event, PARTITION, World};

const BEAT: Duration = Duration::from_millis(100);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum NodeEvent {
    Packet(Packet),
    Beat,
    Timer(Instant),
    Write,
    Sync,
    Read(ReadOrder),
    LinkBroke(LinkId),
    LinkTimer(LinkId),
    /// A scrub looks at the whole log.
    Scrub,
    Retention(Offset),
}

#[derive(Default)]
pub struct Node {
    pub disk: Disk,
    pub rack: Option<String>,
    directory: DirectoryId,
    open_count: u64,
    clean_stop: Option<NodeEpoch>,
    pub process: Option<Process>,
    /// While set, the disk's work waits here.
    stalled_disk: Option<Vec<NodeEvent>>,
    /// Only what `flush.messages=1` demands is synced.
    lazy_sync: bool,
    /// How long each write takes, and when the last one queued will be done.
    slow_writes: Option<(Duration, Instant)>,
}

pub struct Process {
    pub incarnation: u64,
    registration: Registration,
    pub epoch: Option<NodeEpoch>,
    version: u64,
    recovered: Option<RecoveredLog>,
    replica: Option<Replica<Ticket>>,
    shard_health: Rc<ShardHealth>,
    follower_link: Option<(Route, LinkId)>,
    leader_links: BTreeMap<LinkId, LinkMonitor>,
    timer: Option<Instant>,
    next_sync: Instant,
    /// While set, everything waits here.
    paused: Option<Vec<NodeEvent>>,
    leaving_by: Option<Instant>,
}

impl Node {
    pub fn replica(&self) -> Option<&Replica<Ticket>> {
        self.process.as_ref()?.replica.as_ref()
    }

    pub fn is_leaving(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.leaving_by.is_some())
    }
}

impl World {
    pub fn start(&mut self, id: NodeId) {
        let finds_rot = self.random.bool();
        self.start_with(id, finds_rot);
    }

    pub fn start_with(&mut self, id: NodeId, finds_rot: bool) {
        let (incarnation, now, strict) = (self.unique(), self.now, self.quorum.is_strict());
        let node = self.node(id);
        if node.process.is_some() {
            return;
        }
        node.open_count += 1;
        let recovered = node.disk.recover(strict, finds_rot);
        let only_if = |listed: bool| listed.then_some(PARTITION).into_iter().collect::<BTreeSet<_>>();
        let registration = Registration {
            directory: node.directory,
            open_count: node.open_count,
            incarnation,
            rack: node.rack.clone(),
            requires_authentication: false,
            shards: vec![String::new()],
            clean_stop: node.clean_stop.take(),
            intact: only_if(strict),
            suspect: only_if(recovered.damage.is_some()),
        };
        node.process = Some(Process {
            incarnation,
            registration,
            epoch: None,
            version: 0,
            recovered: Some(recovered),
            replica: None,
            shard_health: Rc::default(),
            follower_link: None,
            leader_links: BTreeMap::new(),
            timer: None,
            next_sync: now + SYNC_INTERVAL,
            paused: None,
            leaving_by: None,
        });
        self.trace(format_args!("node {id} starts"));
        self.later(id, Duration::ZERO, NodeEvent::Beat);
    }

    /// The page cache survives.
    pub fn kill(&mut self, id: NodeId) {
        self.trace(format_args!("node {id} is killed"));
        let node = self.node(id);
        (node.process, node.stalled_disk, node.lazy_sync) = (None, None, false);
        node.disk.crash();
    }

    /// The log ends at `end` afterwards, or as soon after it as was synced.
    pub fn cut_power(&mut self, id: NodeId, end: Offset) {
        self.kill(id);
        let disk = &mut self.node(id).disk;
        let (before, end) = (disk.end(), end.max(disk.synced));
        disk.lose_from(end);
        if disk.end() < before && !self.quorum.is_strict() {
            self.note_loss(id);
        }
    }

    pub fn wipe(&mut self, id: NodeId) {
        self.kill(id);
        *self.node(id) = Node { directory: DirectoryId(self.unique()), ..Node::default() };
        self.note_loss(id);
    }

    /// Damages the batch that holds `offset`. Nobody knows yet.
    pub fn rot(&mut self, id: NodeId, offset: Offset) {
        let disk = &mut self.node(id).disk;
        disk.rotten = disk.batch_at(offset).map(|batch| batch.header.base_offset);
        self.note_loss(id);
    }

    /// As on SIGTERM.
    pub fn stop(&mut self, id: NodeId) {
        let deadline = self.now + Duration::from_secs(1);
        if let Some(process) = &mut self.node(id).process {
            process.leaving_by.get_or_insert(deadline);
            self.send_heartbeat(id);
        }
    }

    pub fn pause(&mut self, id: NodeId) {
        self.node(id).process.iter_mut().for_each(|process| _ = process.paused.get_or_insert_default());
    }

    pub fn resume(&mut self, id: NodeId) {
        let waiting = self.node(id).process.as_mut().and_then(|process| process.paused.take());
        waiting.into_iter().flatten().for_each(|event| self.later(id, Duration::ZERO, event));
    }

    pub fn stall_disk(&mut self, id: NodeId) {
        self.node(id).stalled_disk.get_or_insert_default();
    }

    /// Until the process ends.
    pub fn stall_sync(&mut self, id: NodeId) {
        self.node(id).lazy_sync = true;
    }

    pub fn slow_disk(&mut self, id: NodeId, per_write: Duration) {
        self.node(id).slow_writes = Some((per_write, self.now));
    }

    pub fn unstall_disk(&mut self, id: NodeId) {
        let waiting = self.node(id).stalled_disk.take();
        waiting.into_iter().flatten().for_each(|event| self.later(id, Duration::ZERO, event));
    }

    /// For the process that runs now, if one does.
    pub fn later(&mut self, id: NodeId, delay: Duration, event: NodeEvent) {
        if let Some(incarnation) = self.nodes[&id].process.as_ref().map(|process| process.incarnation) {
            self.after(delay, Event::Node(id, incarnation, event));
        }
    }

    pub fn on_node_event(&mut self, id: NodeId, incarnation: u64, event: NodeEvent) {
        if self.nodes[&id].process.as_ref().is_some_and(|process| process.incarnation == incarnation) {
            self.deliver(id, event);
        }
    }

    pub fn deliver(&mut self, id: NodeId, event: NodeEvent) {
        let (now, strict, most) = (self.now, self.quorum.is_strict(), self.random.usize(1..8));
        if !matches!(
            event,
            NodeEvent::Beat
                | NodeEvent::LinkTimer(_)
                | NodeEvent::Packet(Packet { message: Message::FromFollower { message: None, .. }, .. })
        ) {
            self.trace(format_args!("node {id}: {event:?}"));
        }
        let Node { process: Some(process), disk, stalled_disk, lazy_sync, .. } = self.node(id) else { return };
        let on_disk = matches!(event, NodeEvent::Write | NodeEvent::Sync);
        if let Some(waiting) = process.paused.as_mut().or(stalled_disk.as_mut().filter(|_| on_disk)) {
            return waiting.push(event);
        }
        match (event, &mut process.replica) {
            (NodeEvent::Beat, _) => self.beat(id),
            (NodeEvent::Packet(packet), _) => self.on_packet(id, packet.message),
            (NodeEvent::LinkTimer(link), replica) => {
                let monitor = process.leader_links.get_mut(&link).unwrap();
                if let (true, Some(replica)) = (monitor.on_timer(now), replica) {
                    replica.on_link_silent(link, monitor.last_heard(), false);
                }
                self.arm_link_timer(id, link);
            }
            (_, None) => {}
            (NodeEvent::Timer(due), Some(replica)) => {
                if process.timer.take_if(|armed| *armed == due).is_some() {
                    replica.on_timer(now);
                    assert!(replica.deadline().is_none_or(|next| next > now), "node {id}'s timer would spin");
                }
            }
            (NodeEvent::Write, Some(replica)) => {
                disk.step();
                replica.on_disk(now, disk.progress(strict));
                if strict {
                    self.on_disk_later(id, NodeEvent::Sync);
                }
            }
            (NodeEvent::Sync, Some(replica)) => {
                if (strict || !*lazy_sync)
                    && disk.queued.iter().all(|operation| matches!(operation, Operation::Append(_)))
                {
                    disk.sync(replica.high_watermark());
                    replica.on_disk(now, disk.progress(strict));
                }
            }
            (NodeEvent::Read(order), Some(replica)) => {
                let read = disk.read(&order.offsets, most).map_err(|damage| replica.on_damage(now, damage));
                replica.on_read_begun(&order);
                replica.on_read(now, &order, read.unwrap_or_default());
            }
            (NodeEvent::Scrub, Some(replica)) => {
                if let Some(damage) = disk.damage().filter(|_| disk.queued.is_empty()) {
                    replica.on_damage(now, damage);
                }
            }
            (NodeEvent::Retention(start), Some(replica)) => replica.on_retention(now, start),
            (NodeEvent::LinkBroke(link), Some(_)) => _ = process.follower_link.take_if(|(_, current)| *current == link),
        }
        self.carry_out(id);
    }

    fn arm_link_timer(&mut self, id: NodeId, link: LinkId) {
        if let Some(due) = self.nodes[&id].process.as_ref().unwrap().leader_links[&link].deadline() {
            self.later(id, due.saturating_duration_since(self.now), NodeEvent::LinkTimer(link));
        }
    }

    fn on_disk_later(&mut self, id: NodeId, event: NodeEvent) {
        let delay = self.latency();
        self.later(id, delay, event);
    }

    fn send_heartbeat(&mut self, id: NodeId) {
        let process = self.nodes[&id].process.as_ref().unwrap();
        let shown = self.quorum.history[process.version as usize].nodes.get(&id).map(|node| node.epoch);
        let message = match process.epoch {
            None => Message::Register(process.registration.clone()),
            Some(epoch) if shown == Some(epoch) => {
                Message::Heartbeat { epoch, version: process.version, leaving: process.leaving_by.is_some() }
            }
            Some(_) => return,
        };
        self.send(id, CONTROLLER, message);
    }

    fn beat(&mut self, id: NodeId) {
        self.send_heartbeat(id);
        self.later(id, BEAT, NodeEvent::Beat);
        let (now, latest, in_touch) = (self.now, self.quorum.image().version, self.reaches_controller(id));
        let process = self.node(id).process.as_mut().unwrap();
        process.shard_health.set_controller_lost(!in_touch);
        let (is_stale, follower_link, epoch, leaving_by) =
            (process.version < latest, process.follower_link, process.epoch, process.leaving_by);
        if now >= process.next_sync {
            process.next_sync = now + SYNC_INTERVAL;
            self.on_disk_later(id, NodeEvent::Sync);
        }
        if is_stale {
            self.send(CONTROLLER, id, Message::Metadata { version: latest });
        }
        if let (Some((route, link)), Some(epoch)) = (follower_link, epoch) {
            let peer = Peer { node: id, epoch, link };
            self.send(id, route.leader, Message::FromFollower { peer, leader_epoch: route.epoch, message: None });
        }
        if leaving_by.is_some_and(|deadline| now >= deadline) {
            self.exit_cleanly(id);
        }
    }

    fn exit_cleanly(&mut self, id: NodeId) {
        self.node(id).process.iter_mut().flat_map(|process| &mut process.replica).for_each(Replica::stop);
        self.carry_out(id);
        let node = self.node(id);
        while !node.disk.queued.is_empty() {
            node.disk.step();
        }
        node.disk.sync(node.replica().map_or(Offset(0), Replica::high_watermark));
        node.clean_stop = node.process.as_ref().and_then(|process| process.epoch);
        self.kill(id);
    }

    fn on_packet(&mut self, id: NodeId, message: Message) {
        let now = self.now;
        let process = self.nodes.get_mut(&id).unwrap().process.as_mut().unwrap();
        match (message, &mut process.replica) {
            (Message::Registered { incarnation, epoch }, _) if incarnation == process.incarnation => {
                process.epoch = Some(epoch);
                self.apply_metadata(id);
            }
            (Message::Metadata { version }, _) if version > process.version => {
                process.version = version;
                self.apply_metadata(id);
            }
            (Message::FromFollower { peer, leader_epoch, message }, replica) if process.epoch == Some(leader_epoch) => {
                process.shard_health.on_link_heard(now, peer.link);
                let is_new = !process.leader_links.contains_key(&peer.link);
                let was_silent = process.leader_links.entry(peer.link).or_insert(LinkMonitor::new(now)).on_frame(now);
                match (replica, message) {
                    (Some(replica), message) => {
                        if was_silent {
                            replica.on_link_heard(now, peer.link);
                        }
                        message
                            .into_iter()
                            .for_each(|(cursor, message)| replica.on_follower(now, peer, cursor, message));
                    }
                    (None, _) => self.later(peer.node, BEAT, NodeEvent::LinkBroke(peer.link)),
                }
                if is_new || was_silent {
                    self.arm_link_timer(id, peer.link);
                }
            }
            // The stream does not reach the process that it was meant for.
            (Message::FromFollower { peer, .. }, _) => self.later(peer.node, BEAT, NodeEvent::LinkBroke(peer.link)),
            (Message::FromLeader { link, cursor, message, batches }, Some(replica)) if link.0 > process.incarnation => {
                replica.on_leader(now, cursor, message, batches);
            }
            (Message::Write(ticket), Some(replica)) => replica.on_write(now, self.writes.encode(ticket, now)),
            _ => {}
        }
    }

    fn apply_metadata(&mut self, id: NodeId) {
        let Node { process: Some(process), disk, .. } = self.nodes.get_mut(&id).unwrap() else { return };
        let (image, mut unanswered) = (&self.quorum.history[process.version as usize], Vec::new());
        if process.epoch.is_some_and(|own| image.nodes.get(&id).is_some_and(|node| node.epoch > own)) {
            // A late registration of a dead process was taken while this one was silent. A node then stops, and here
            // its supervisor restarts it.
            self.kill(id);
            return self.start(id);
        }
        let Some(own) = image.nodes.get(&id).filter(|node| Some(node.epoch) == process.epoch) else { return };
        if let Some(state) = image.partition(PARTITION) {
            let policy = Policy::new(&image.cluster_settings(), &image.topic_settings(&Default::default()));
            let assignment = Assignment { state: state.clone(), nodes: image.nodes.clone(), policy };
            match (process.recovered.take(), &mut process.replica) {
                _ if !state.replicas.contains(&id) => {
                    if let Some(mut replica) = process.replica.take() {
                        replica.stop();
                        replica.take_effects(&mut unanswered);
                    }
                    (*disk, process.follower_link, process.timer) = (Disk::default(), None, None);
                    process.recovered = Some(disk.recover(self.quorum.is_strict(), false));
                }
                (Some(recovered), replica) => {
                    *replica = Some(Replica::new(self.now, id, process.shard_health.clone(), recovered, assignment))
                }
                (None, replica) => replica.as_mut().unwrap().on_assignment(self.now, assignment),
            }
        }
        match own.status {
            NodeStatus::Leaving => process.leaving_by = Some(self.now),
            NodeStatus::Starting => self.send_heartbeat(id),
            NodeStatus::Active | NodeStatus::Fenced => {}
        }
        for effect in unanswered {
            if let Effect::Answer(ticket, outcome) = effect {
                self.send(id, CLIENT, Message::Answer(ticket, outcome));
            }
        }
    }

    fn carry_out(&mut self, id: NodeId) {
        let (link, now, mut effects) = (LinkId(self.unique()), self.now, Vec::new());
        let Some(Process { replica: Some(replica), epoch: Some(epoch), follower_link, timer, .. }) =
            &mut self.node(id).process
        else {
            return;
        };
        replica.take_effects(&mut effects);
        if follower_link.map(|(route, _)| route) != replica.route() {
            effects.retain(|effect| !matches!(effect, Effect::ToLeader { .. }));
            *follower_link = replica.route().inspect(|&route| replica.on_link_opened(route)).map(|route| (route, link));
            replica.take_effects(&mut effects);
        }
        let (epoch, follower_link) = (*epoch, *follower_link);
        if let Some(due) = replica.deadline().filter(|&due| timer.is_none_or(|armed| due < armed)) {
            *timer = Some(due);
            self.later(id, due.saturating_duration_since(now).max(Duration::from_micros(100)), NodeEvent::Timer(due));
        }
        for effect in effects {
            match effect {
                Effect::Append(batch) => {
                    self.check_append(id, &batch);
                    self.queue_on_disk(id, Operation::Append(batch));
                }
                Effect::Truncate(end) => self.queue_on_disk(id, Operation::Truncate(end)),
                Effect::Reset(start, producers) => self.queue_on_disk(id, Operation::Reset(start, producers)),
                Effect::AdvanceStart(start) => {
                    self.node(id).disk.start = start;
                    self.on_disk_later(id, NodeEvent::Sync);
                }
                Effect::Sync => self.on_disk_later(id, NodeEvent::Sync),
                Effect::Read(order) => self.later(id, Duration::from_micros(100), NodeEvent::Read(order)),
                Effect::ToFollower { peer, cursor, message, batches } => {
                    self.send(id, peer.node, Message::FromLeader { link: peer.link, cursor, message, batches });
                }
                Effect::ToLeader { route, cursor, message } => {
                    let Some((_, link)) = follower_link.filter(|&(current, _)| current == route) else { continue };
                    let peer = Peer { node: id, epoch, link };
                    self.send(
                        id,
                        route.leader,
                        Message::FromFollower { peer, leader_epoch: route.epoch, message: Some((cursor, message)) },
                    );
                }
                Effect::ToController(request) => self.send(id, CONTROLLER, Message::Request(epoch, request)),
                Effect::Answer(ticket, outcome) => self.send(id, CLIENT, Message::Answer(ticket, outcome)),
            }
        }
    }

    fn queue_on_disk(&mut self, id: NodeId, operation: Operation) {
        self.node(id).disk.queued.push_back(operation);
        let now = self.now;
        let Some((per_write, done)) = &mut self.node(id).slow_writes else {
            return self.on_disk_later(id, NodeEvent::Write);
        };
        *done = now.max(*done) + *per_write;
        let delay = *done - now;
        self.later(id, delay, NodeEvent::Write);
    }
}
