//! What is done for a node that has asked to stop, while it still serves, so that clients hardly notice it go.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_record::NodeId;

use super::Draft;
use super::draft::Cause;
use crate::metadata::{PartitionState, Reason};

/// After this long, whatever is left is moved at once.
const PATIENCE: Duration = Duration::from_secs(2);
/// A partition waits while nodes and clients work through the change that moves it, so changes are kept small.
const SLICE: usize = 50;
const SLICE_EVERY: Duration = Duration::from_millis(25);

/// When each node first asked to stop, and when its next slice may move.
#[derive(Default)]
pub(super) struct Stopping(BTreeMap<NodeId, (Instant, Instant)>);

impl Stopping {
    pub fn includes(&self, node: NodeId) -> bool {
        self.0.contains_key(&node)
    }

    pub fn forget(&mut self, node: NodeId) {
        self.0.remove(&node);
    }

    /// Takes the next step, and returns whether the node should stay in service for more.
    pub fn prepare(&mut self, draft: &mut Draft, now: Instant, node: NodeId) -> bool {
        let (began, next_slice) = *self.0.entry(node).or_insert((now, now));
        if now >= began + PATIENCE {
            return false;
        }
        let is_recalling = recall(draft, node);
        if now < next_slice {
            return true;
        }
        let successor = |state: &PartitionState| state.isr.iter().copied().find(|other| !self.0.contains_key(other));
        let led = draft.partitions(|state| state.leader == Some(node) && successor(state).is_some());
        if led.len() <= SLICE {
            return is_recalling;
        }
        for &id in &led[..SLICE] {
            let cause = |_| Cause::new(Reason::Shutdown, format!("node {node} is stopping"));
            draft.edit(id, cause, |state| state.leader = successor(state));
        }
        self.0.insert(node, (began, now + SLICE_EVERY));
        true
    }
}

/// Ends the penalties of followers that would make up the floor once `leaving` has gone. Returns whether there are any
/// such followers.
fn recall(draft: &mut Draft, leaving: NodeId) -> bool {
    let short = draft.partitions(|state| {
        let has_stand_in = state.penalized.iter().any(|&(node, _)| draft.image().is_active(node));
        has_stand_in && state.isr.contains(&leaving) && state.isr.len() <= state.eviction_floor()
    });
    for &id in &short {
        let cause = |_| Cause::new(Reason::Shutdown, format!("node {leaving} is stopping"));
        draft.edit(id, cause, |state| state.penalized.iter_mut().for_each(|(_, penalty)| *penalty = 0));
    }
    !short.is_empty()
}
