//! Controlled shutdown. While a node that has asked to stop still serves, the controller moves its leaderships away and
//! brings back followers to replace it. Clients then hardly notice when the node stops.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_record::NodeId;

use super::Draft;
use super::draft::Cause;
use crate::metadata::{PartitionState, Reason};

/// After this long, the node's remaining leaderships are moved all at once.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// How many leaderships move in one change. A partition is unavailable while nodes and clients process the change that
/// moves it, so changes are kept small.
const PARTITIONS_PER_STEP: usize = 50;
const STEP_INTERVAL: Duration = Duration::from_millis(25);

/// The progress of one node's controlled shutdown.
#[derive(Clone, Copy)]
struct Shutdown {
    /// When the node first asked to stop.
    started: Instant,
    /// The earliest time at which more leaderships may move.
    next_step: Instant,
}

/// The nodes that have asked to stop. Call [`step`](Self::step) for each heartbeat of such a node, until it returns
/// false.
#[derive(Default)]
pub(super) struct ControlledShutdowns(BTreeMap<NodeId, Shutdown>);

impl ControlledShutdowns {
    pub fn contains(&self, node: NodeId) -> bool {
        self.0.contains_key(&node)
    }

    pub fn remove(&mut self, node: NodeId) {
        self.0.remove(&node);
    }

    /// Takes the next step of the node's shutdown. Returns true if the node should stay active for more steps.
    /// Otherwise the caller takes the node out of every ISR, which also moves its last leaderships.
    pub fn step(&mut self, draft: &mut Draft, now: Instant, node: NodeId) -> bool {
        let Shutdown { started, next_step } = *self.0.entry(node).or_insert(Shutdown { started: now, next_step: now });
        if now >= started + SHUTDOWN_TIMEOUT {
            return false;
        }
        let awaits_followers = waive_penalties(draft, node);
        if now < next_step {
            return true;
        }
        let successor = |state: &PartitionState| state.isr.iter().copied().find(|other| !self.0.contains_key(other));
        let led = draft.partitions_where(|state| state.leader == Some(node) && successor(state).is_some());
        if led.len() <= PARTITIONS_PER_STEP {
            return awaits_followers;
        }
        for &id in &led[..PARTITIONS_PER_STEP] {
            let cause = |_| Cause::new(Reason::Shutdown, format!("node {node} is stopping"));
            draft.edit_partition(id, cause, |state| state.leader = successor(state));
        }
        self.0.insert(node, Shutdown { started, next_step: now + STEP_INTERVAL });
        true
    }
}

/// Finds the partitions whose ISR would fall below the eviction floor without the node `leaving`, and ends the
/// penalties there, so that evicted followers can rejoin at once. Returns whether there are such partitions.
fn waive_penalties(draft: &mut Draft, leaving: NodeId) -> bool {
    let at_floor = draft.partitions_where(|state| {
        let has_replacement = state.penalized.iter().any(|&(node, _)| draft.image().is_active(node));
        has_replacement && state.isr.contains(&leaving) && state.isr.len() <= state.eviction_floor()
    });
    for &id in &at_floor {
        let cause = |_| Cause::new(Reason::Shutdown, format!("node {leaving} is stopping"));
        draft.edit_partition(id, cause, |state| state.penalized.iter_mut().for_each(|(_, penalty)| *penalty = 0));
    }
    !at_floor.is_empty()
}
