//! What a voter remembers of each node's latest heartbeat.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_record::{NodeEpoch, NodeId};

use super::protocol::Heartbeat;
use crate::metadata::{NodeInfo, Release};

/// The latest heartbeat of each node.
///
/// Every voter keeps these whether or not it is active, so that a new active controller knows at once who is silent.
#[derive(Clone, Default)]
pub struct LastHeartbeats {
    nodes: BTreeMap<NodeId, LastHeartbeat>,
    /// When heartbeats began to arrive without a break, and when the latest one arrived. A voter also gets its own
    /// heartbeats, so a break means that the voter itself was paused.
    listening: Option<(Instant, Instant)>,
}

/// One heartbeat, and when it arrived.
#[derive(Clone)]
pub(super) struct LastHeartbeat {
    pub time: Instant,
    pub release: Release,
    pub is_leaving: bool,
    /// The version of the node's metadata.
    pub version: u64,
    epoch: Option<NodeEpoch>,
}

impl LastHeartbeats {
    pub fn record(&mut self, now: Instant, node: NodeId, heartbeat: &Heartbeat, interval: Duration) {
        let release = heartbeat.release.clone().unwrap_or_else(Release::first);
        let last = LastHeartbeat {
            time: now,
            release,
            is_leaving: heartbeat.leaving,
            version: heartbeat.version,
            epoch: heartbeat.epoch,
        };
        self.nodes.insert(node, last);
        self.listening = Some((self.listening_since(now, interval), now));
    }

    pub(super) fn get(&self, node: NodeId) -> Option<&LastHeartbeat> {
        self.nodes.get(&node)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (NodeId, &LastHeartbeat)> {
        self.nodes.iter().map(|(&node, last)| (node, last))
    }

    fn listening_since(&self, now: Instant, interval: Duration) -> Instant {
        self.listening.filter(|&(_, latest)| now <= latest + 2 * interval).map_or(now, |(since, _)| since)
    }

    /// For how long this voter has been listening without a heartbeat from that process of the node.
    pub fn silence_of(&self, now: Instant, node: NodeId, epoch: NodeEpoch, interval: Duration) -> Duration {
        let heard = self.get(node).filter(|last| last.epoch == Some(epoch)).map(|last| last.time);
        let listening_since = self.listening_since(now, interval);
        now.saturating_duration_since(heard.map_or(listening_since, |heard| heard.max(listening_since)))
    }

    /// The time of the node's latest heartbeat, if it came from the very process that the metadata describes. A node
    /// that has restarted sends heartbeats before it registers again, and those say nothing about its replicas.
    pub(super) fn time_of_registered(&self, node: &NodeInfo) -> Option<Instant> {
        self.get(node.id).filter(|last| last.epoch == Some(node.epoch)).map(|last| last.time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_of_the_voter_is_not_silence_of_a_node() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let interval = Duration::from_millis(100);
        let heartbeat = Heartbeat { epoch: Some(NodeEpoch(1)), ..Heartbeat::default() };
        let mut heartbeats = LastHeartbeats::default();
        let silence = |heartbeats: &LastHeartbeats, millis, epoch| {
            heartbeats.silence_of(at(millis), NodeId(2), NodeEpoch(epoch), interval).as_millis()
        };
        for (millis, node) in [(0, 1), (100, 1), (100, 2), (200, 1), (300, 1), (400, 1)] {
            heartbeats.record(at(millis), NodeId(node), &heartbeat, interval);
        }
        assert_eq!(silence(&heartbeats, 450, 1), 350);
        assert_eq!(silence(&heartbeats, 450, 2), 450);
        assert_eq!(silence(&heartbeats, 2400, 1), 0);
        heartbeats.record(at(2400), NodeId(1), &heartbeat, interval);
        assert_eq!(silence(&heartbeats, 2450, 1), 50);
    }
}
