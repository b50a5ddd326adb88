//! The active controller's decisions about nodes and in-sync replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use abreast_config::{ClusterSettings, Overrides};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{DirectoryId, LeaderEpoch, NodeEpoch, NodeId, PartitionEpoch, PartitionId};
use serde::{Deserialize, Serialize};

use super::draft::Cause;
use super::election::{self, Reports};
use super::events::Kind;
use super::metadata::Change;
use super::{Draft, NodeInfo, NodeStatus, Reason, admin};
use crate::replication::{Departure, Proposal, ReplicaRequest};

const MAX_NODES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub directory: DirectoryId,
    pub opening: u64,
    pub incarnation: u64,
    pub rack: Option<String>,
    pub shards: Vec<String>,
    /// The node epoch in the mark of a clean stop, if there was one.
    pub clean_stop: Option<NodeEpoch>,
    /// Logs that acknowledge only what is synced, and so lose nothing in a crash.
    pub intact: BTreeSet<PartitionId>,
    /// Logs that are damaged, or shorter than the clean stop left them.
    pub suspect: BTreeSet<PartitionId>,
}

/// What the active controller knows beyond the metadata. A new one starts without it, and learns it again.
pub struct Controller {
    last_heard: BTreeMap<NodeId, Instant>,
    pub(super) reports: Reports,
    last_tick: Instant,
    last_rebalance: Instant,
}

impl Controller {
    /// How often [`tick`](Self::tick) is to be called.
    pub const TICK: Duration = Duration::from_millis(20);

    /// Takes over, giving every node a fresh session.
    pub fn take_over(draft: &mut Draft, now: Instant, me: NodeId, file_settings: Overrides) -> Controller {
        draft.push(Change::Controller { node: me, file_settings });
        draft.note(None, Some(me), Kind::Controller, Reason::Elected, format!("node {me} is the active controller"));
        admin::apply_min_isr(draft, None);
        let last_heard = draft.image().nodes.keys().map(|&node| (node, now)).collect();
        Controller { last_heard, reports: Reports::default(), last_tick: now, last_rebalance: now }
    }

    pub fn register(
        &mut self,
        draft: &mut Draft,
        now: Instant,
        id: NodeId,
        new: Registration,
    ) -> Result<NodeEpoch, Refusal> {
        let old = draft.image().nodes.get(&id).cloned();
        if let Some(old) = &old {
            if old.incarnation == new.incarnation {
                return Ok(old.epoch);
            }
            // The directory's lock proves that an earlier process in the same directory is gone.
            let succeeds = old.directory == new.directory && old.opening < new.opening;
            if !succeeds && self.is_heard(id, now, &draft.image().cluster_settings()) {
                let message = format!("node {id} is already running at {}; check node.id", old.shards[0]);
                return Err(Refusal::new(ErrorCode::DuplicateBrokerRegistration, message));
            }
        }
        if new.shards.is_empty() || (old.is_none() && draft.image().nodes.len() >= MAX_NODES) {
            let message = format!("a node needs a shard, and a cluster takes at most {MAX_NODES} nodes");
            return Err(Refusal::new(ErrorCode::InvalidRequest, message));
        }
        let same_disk = old.as_ref().is_some_and(|old| old.directory == new.directory && old.opening < new.opening);
        let clean = same_disk && new.clean_stop == old.as_ref().map(|old| old.epoch);
        let (reason, words) = match &old {
            None => (Reason::Started, format!("node {id} joined the cluster")),
            Some(_) if clean => (Reason::Restarted, format!("node {id} restarted after a clean stop")),
            Some(_) if same_disk => (Reason::Restarted, format!("node {id} restarted after a crash")),
            Some(_) => (Reason::Restarted, format!("node {id} restarted with another data directory")),
        };
        let epoch = NodeEpoch(old.map_or(0, |old| old.epoch.0) + 1);
        let Registration { directory, opening, incarnation, rack, shards, intact, suspect, .. } = new;
        let (status, producer_block) = (NodeStatus::Starting, draft.image().last_producer_block + 1);
        draft.push(Change::Node(NodeInfo {
            id,
            epoch,
            status,
            directory,
            opening,
            incarnation,
            producer_block,
            rack,
            shards,
        }));
        draft.note(None, Some(id), Kind::Node, reason, words.clone());
        self.last_heard.insert(id, now);
        for partition in draft.partitions(|state| state.is_electable(id)) {
            let whole = same_disk && !suspect.contains(&partition) && (clean || intact.contains(&partition));
            let cause = |_| Cause::new(reason, &words);
            draft.edit(partition, cause, |state| if whole { state.leave_isr(id) } else { state.distrust(id) });
        }
        Ok(epoch)
    }

    /// A node sends heartbeats only once its metadata shows its registration.
    pub fn heartbeat(
        &mut self,
        draft: &mut Draft,
        now: Instant,
        id: NodeId,
        epoch: NodeEpoch,
        leaving: bool,
    ) -> Result<(), Refusal> {
        let status = current(draft, id, epoch)?.status;
        self.last_heard.insert(id, now);
        match status {
            NodeStatus::Leaving => {}
            _ if leaving => {
                set_status(draft, id, NodeStatus::Leaving, Reason::Shutdown, format!("node {id} is stopping"))
            }
            NodeStatus::Starting => {
                set_status(draft, id, NodeStatus::Active, Reason::Started, format!("node {id} is serving"))
            }
            NodeStatus::Fenced => {
                set_status(draft, id, NodeStatus::Active, Reason::Returned, format!("node {id} is heard again"))
            }
            NodeStatus::Active => {}
        }
        Ok(())
    }

    fn is_heard(&self, id: NodeId, now: Instant, settings: &ClusterSettings) -> bool {
        self.last_heard.get(&id).is_some_and(|&heard| now < heard + settings.session_timeout)
    }

    /// Fences silent nodes, ends the wait of leaderless partitions, and gives leadership back to preferred replicas.
    pub fn tick(&mut self, draft: &mut Draft, now: Instant) {
        let settings = draft.image().cluster_settings();
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.last_tick, now));
        if gap > (settings.session_timeout / 4).max(2 * Controller::TICK) {
            // The controller itself was paused, so that time is not the nodes' silence.
            self.last_heard.values_mut().for_each(|heard| *heard = (*heard + gap).min(now));
        }
        let watched = draft
            .image()
            .nodes
            .values()
            .filter(|node| matches!(node.status, NodeStatus::Active | NodeStatus::Starting));
        let silent: Vec<NodeId> =
            watched.map(|node| node.id).filter(|&id| !self.is_heard(id, now, &settings)).collect();
        for id in silent {
            let words = format!("node {id} was silent for {} ms", settings.session_timeout.as_millis());
            set_status(draft, id, NodeStatus::Fenced, Reason::Fenced, words);
        }
        self.reports.conclude(draft);
        if now >= self.last_rebalance + Duration::from_secs(settings.rebalance_seconds) {
            self.last_rebalance = now;
            if settings.rebalance_leaders {
                draft.partitions(|_| true).into_iter().for_each(|id| election::prefer(draft, id));
            }
        }
    }

    pub fn replica_request(
        &mut self,
        draft: &mut Draft,
        node: NodeId,
        epoch: NodeEpoch,
        id: PartitionId,
        request: ReplicaRequest,
    ) {
        let state = draft.image().partition(id).filter(|state| state.replicas.contains(&node)).cloned();
        let (Ok(_), Some(state)) = (current(draft, node, epoch), state) else { return };
        match request {
            ReplicaRequest::Propose(proposal) => {
                if state.leader == Some(node) && state.partition_epoch == proposal.partition_epoch {
                    change_isr(draft, id, &proposal);
                }
            }
            ReplicaRequest::Report(report) => self.reports.add(id, node, epoch, report),
            ReplicaRequest::Resign { broken, detail } => {
                let is_news = !state.damaged.contains(&node);
                if is_news {
                    let text = format!("node {node}'s copy of {} is damaged: {detail}", draft.name_of(id));
                    draft.note(Some(id), Some(node), Kind::Damage, Reason::Damaged, text);
                }
                let cause = |_| Cause::new(Reason::Damaged, format!("node {node}'s copy is damaged"));
                draft.edit(id, cause, |state| {
                    state.damaged.extend(is_news.then_some(node));
                    if broken {
                        state.distrust(node);
                    }
                });
            }
            ReplicaRequest::Repaired { partition_epoch } if partition_epoch == state.partition_epoch => {
                let cause = |_| Cause::new(Reason::Repaired, format!("node {node} cut its damage away"));
                draft.edit(id, cause, |state| {
                    state.damaged.retain(|&other| other != node);
                    // Makes the leader forget what the replica had acked before the cut.
                    state.leader_epoch = LeaderEpoch(state.leader_epoch.0 + 1);
                });
            }
            ReplicaRequest::Repaired { .. } => {}
        }
    }
}

fn current(draft: &Draft, id: NodeId, epoch: NodeEpoch) -> Result<&NodeInfo, Refusal> {
    match draft.image().nodes.get(&id) {
        Some(node) if node.epoch == epoch => Ok(node),
        Some(node) if node.epoch > epoch => {
            let message = format!("another process has registered as node {id}, at {}", node.shards[0]);
            Err(Refusal::new(ErrorCode::StaleBrokerEpoch, message))
        }
        _ => Err(Refusal::new(ErrorCode::NotController, "a later controller made this registration")),
    }
}

fn set_status(draft: &mut Draft, id: NodeId, status: NodeStatus, reason: Reason, words: String) {
    let Some(node) = draft.image().nodes.get(&id) else { return };
    draft.push(Change::Node(NodeInfo { status, ..node.clone() }));
    draft.note(None, Some(id), Kind::Node, reason, words.clone());
    for partition in draft.partitions(|state| state.is_electable(id)) {
        draft.edit(partition, |_| Cause::new(reason, &words), |state| state.leave_isr(id));
    }
}

/// The partition epoch rises even if nothing is granted. That tells the leader the outcome, and voids any copy of
/// the proposal that is still on its way.
fn change_isr(draft: &mut Draft, id: PartitionId, proposal: &Proposal) {
    let nodes = draft.image().nodes.clone();
    let departure = |node: NodeId| proposal.leaving.iter().find(|(leaving, _)| *leaving == node).map(|&(_, why)| why);
    let cause = |node| match departure(node) {
        Some(Departure::Lagged { millis, records }) => Cause::new(
            Reason::Lagged,
            format!("it had not caught up for {millis} ms, and was {records} records behind"),
        ),
        Some(Departure::Silent { millis }) => Cause::new(Reason::Silent, format!("it had not fetched for {millis} ms")),
        None => Cause::new(Reason::CaughtUp, "it caught up"),
    };
    draft.edit(id, cause, |state| {
        let old = state.clone();
        let joins = |node: NodeId| {
            let registered = nodes.get(&node).filter(|info| info.is_active() && !old.damaged.contains(&node));
            registered.is_some_and(|info| proposal.joining.contains(&(node, info.epoch)))
        };
        let stays = |node: NodeId| old.isr.contains(&node) && (departure(node).is_none() || old.leader == Some(node));
        state.set_isr(|node| stays(node) || joins(node));
        state.partition_epoch = PartitionEpoch(old.partition_epoch.0 + 1);
    });
}
