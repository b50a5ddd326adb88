//! What a voter remembers of each node's latest heartbeat.

use std::collections::BTreeMap;
use std::time::Instant;

use abreast_record::{NodeEpoch, NodeId};

use super::protocol::Heartbeat;
use crate::metadata::{NodeInfo, Release};

/// The latest heartbeat of each node.
///
/// Every voter keeps these whether or not it is active, so that a new active controller knows at once who is silent.
#[derive(Clone, Default)]
pub struct LastHeartbeats(BTreeMap<NodeId, LastHeartbeat>);

/// One heartbeat, and when it arrived.
#[derive(Clone)]
pub(super) struct LastHeartbeat {
    pub time: Instant,
    pub release: Release,
    pub is_leaving: bool,
    epoch: Option<NodeEpoch>,
}

impl LastHeartbeats {
    pub fn record(&mut self, now: Instant, node: NodeId, heartbeat: &Heartbeat) {
        let release = heartbeat.release.clone().unwrap_or_else(Release::first);
        self.0
            .insert(node, LastHeartbeat { time: now, release, is_leaving: heartbeat.leaving, epoch: heartbeat.epoch });
    }

    pub(super) fn get(&self, node: NodeId) -> Option<&LastHeartbeat> {
        self.0.get(&node)
    }

    /// The time of the node's latest heartbeat, if it came from the very process that the metadata describes. A node
    /// that has restarted sends heartbeats before it registers again, and those say nothing about its replicas.
    pub(super) fn time_of_registered(&self, node: &NodeInfo) -> Option<Instant> {
        self.get(node.id).filter(|last| last.epoch == Some(node.epoch)).map(|last| last.time)
    }
}
