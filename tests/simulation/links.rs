//! Both ends of the replication links, modelled on `src/replica/follower_link.rs` and `leader_link.rs`.
//!
//! A follower has one link for each route, which all its replicas on that route share. So keep-alives, silence and a
//! broken link affect all those partitions together.

use std::collections::{BTreeMap, BTreeSet};

use abreast::replication::{LinkId, LinkMonitor, Peer, Replica, Route};
use abreast_net::peer::{Cursor, FollowerEntry, FollowerMessage, LeaderMessage};
use abreast_record::NodeId;

use crate::network::Message;
use crate::node::NodeEvent;
use crate::producers::Ticket;
use crate::world::{Partition, World, partition_id};

/// The links of one process.
#[derive(Default)]
pub struct Links {
    to_leaders: BTreeMap<Route, LinkId>,
    from_followers: BTreeMap<LinkId, LeaderLink>,
    /// The links from followers that this process has seen end.
    closed: BTreeSet<LinkId>,
}

/// The leader's end of a link.
struct LeaderLink {
    monitor: LinkMonitor,
    /// The partitions that have been fetched on this link.
    partitions: BTreeSet<Partition>,
}

impl Links {
    pub fn is_closed(&self, link: LinkId) -> bool {
        self.closed.contains(&link)
    }
}

/// The follower's end.
impl World {
    /// Opens a link on the route if there is none. Each replica on the route then fetches again.
    pub fn ensure_link(&mut self, id: NodeId, route: Route) {
        if self.process(id).links.to_leaders.contains_key(&route) {
            return;
        }
        let link = LinkId(self.unique());
        self.process(id).links.to_leaders.insert(route, link);
        for partition in self.partitions_on(id, route) {
            self.with_replica(id, partition, |replica, _| replica.on_link_opened(route));
        }
    }

    /// Replaces a broken link. In half of the cases, the leader never learns that the old link has ended.
    pub fn reconnect(&mut self, id: NodeId, broken: LinkId) {
        let to_leaders = &mut self.process(id).links.to_leaders;
        let Some((&route, _)) = to_leaders.iter().find(|&(_, &link)| link == broken) else { return };
        to_leaders.remove(&route);
        if self.random.bool() {
            self.send(id, route.leader, Message::LinkClosed(broken));
        }
        self.ensure_link(id, route);
    }

    /// Also closes the links that no replica uses.
    pub fn send_keep_alives(&mut self, id: NodeId) {
        for (route, link) in self.process(id).links.to_leaders.clone() {
            if self.partitions_on(id, route).is_empty() {
                self.process(id).links.to_leaders.remove(&route);
                self.send(id, route.leader, Message::LinkClosed(link));
            } else {
                self.send_frame(id, route, None);
            }
        }
    }

    /// Drops the message if the replica no longer uses the route, or if the link is not open yet.
    pub fn send_to_leader(
        &mut self,
        id: NodeId,
        partition: Partition,
        route: Route,
        cursor: Cursor,
        message: FollowerMessage,
    ) {
        if self.process(id).slots[partition].route == Some(route) {
            self.send_frame(id, route, Some(FollowerEntry { partition: partition_id(partition), cursor, message }));
        }
    }

    fn send_frame(&mut self, id: NodeId, route: Route, entry: Option<FollowerEntry>) {
        let process = self.process(id);
        let Some(&link) = process.links.to_leaders.get(&route) else { return };
        let peer = Peer { node: id, epoch: process.epoch.unwrap(), link };
        self.send(id, route.leader, Message::FromFollower { peer, leader_epoch: route.epoch, entry });
    }

    fn partitions_on(&mut self, id: NodeId, route: Route) -> Vec<Partition> {
        let slots = &self.process(id).slots;
        (0..slots.len()).filter(|&partition| slots[partition].route == Some(route)).collect()
    }
}

/// The leader's end.
impl World {
    pub fn on_follower_frame(&mut self, id: NodeId, peer: Peer, entry: Option<FollowerEntry>) {
        let now = self.now;
        let link = peer.link;
        let process = self.process(id);
        if process.links.is_closed(link) {
            return;
        }
        process.shard_health.on_link_frame(now, link);
        let is_new = !process.links.from_followers.contains_key(&link);
        let open = || LeaderLink { monitor: LinkMonitor::new(now), partitions: BTreeSet::new() };
        let was_silent = process.links.from_followers.entry(link).or_insert_with(open).monitor.on_frame(now);
        if was_silent {
            self.notify_all(id, link, |replica| replica.on_link_active(now, link));
        }
        if is_new || was_silent {
            self.arm_link_timer(id, link);
        }
        let Some(FollowerEntry { partition, cursor, message }) = entry else { return };
        let partition = partition.index as Partition;
        self.with_replica(id, partition, |replica, _| replica.on_follower(now, peer, cursor, message));
        match message {
            FollowerMessage::Fetch { .. } if self.nodes[&id].replica(partition).is_none() => {
                let message = LeaderMessage::NotLeader;
                self.send(id, peer.node, Message::FromLeader { link, partition, cursor, message, batches: Vec::new() });
            }
            FollowerMessage::Fetch { .. } => _ = self.leader_link(id, link).unwrap().partitions.insert(partition),
            FollowerMessage::Ack(_) | FollowerMessage::Cleaned(_) => {}
        }
    }

    pub fn on_link_timer(&mut self, id: NodeId, link: LinkId) {
        let now = self.now;
        let Some(LeaderLink { monitor, .. }) = self.leader_link(id, link) else { return };
        if monitor.on_timer(now) {
            let since = monitor.last_frame();
            self.notify_all(id, link, |replica| replica.on_link_silent(link, since, false));
        }
        self.arm_link_timer(id, link);
    }

    pub fn on_link_closed(&mut self, id: NodeId, link: LinkId) {
        let Some(since) = self.leader_link(id, link).map(|open| open.monitor.last_frame()) else { return };
        self.process(id).links.closed.insert(link);
        self.process(id).shard_health.on_link_closed(link);
        self.notify_all(id, link, |replica| replica.on_link_silent(link, since, true));
        self.process(id).links.from_followers.remove(&link);
    }

    fn leader_link(&mut self, id: NodeId, link: LinkId) -> Option<&mut LeaderLink> {
        self.process(id).links.from_followers.get_mut(&link)
    }

    fn notify_all(&mut self, id: NodeId, link: LinkId, notify: impl Fn(&mut Replica<Ticket>)) {
        for partition in self.leader_link(id, link).unwrap().partitions.clone() {
            self.with_replica(id, partition, |replica, _| notify(replica));
        }
    }

    fn arm_link_timer(&mut self, id: NodeId, link: LinkId) {
        if let Some(due) = self.leader_link(id, link).unwrap().monitor.deadline() {
            self.later(id, due.saturating_duration_since(self.now), NodeEvent::LinkTimer(link));
        }
    }
}
