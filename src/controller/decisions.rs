//! The active controller's decisions about nodes and in-sync replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{DirectoryId, LeaderEpoch, NodeEpoch, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::draft::Cause;
use super::election::{self, Reports};
use super::isr::{self, Penalties};
use super::pipeline::{LastHeartbeats, TICK_INTERVAL};
use super::stopping::Stopping;
use super::{Draft, admin};
use crate::metadata::{Change, EventKind, Image, NodeInfo, NodeStatus, Reason, behind, node_removed, with_commas};
use crate::replication::{ReplicaRequest, Unfit};

const MAX_NODES: usize = 1000;
/// When most nodes are silent at once the fault is likelier the controller's, and sessions last this many times longer.
const SELF_DOUBT: u32 = 4;
/// A node that has just returned may be about to fail again. Leadership goes back to it only after this long, or
/// after one rebalancing interval if that is shorter.
const SETTLING: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub directory: DirectoryId,
    #[serde(rename = "opening")]
    pub open_count: u64,
    pub incarnation: u64,
    pub rack: Option<String>,
    #[serde(rename = "is_guarded")]
    pub requires_authentication: bool,
    pub shards: Vec<String>,
    /// The node epoch in the mark of a clean stop, if there was one.
    pub clean_stop: Option<NodeEpoch>,
    /// Logs that acknowledge only what is synced, and so lose nothing in a crash.
    pub intact: BTreeSet<PartitionId>,
    /// Logs that are damaged, or shorter than the clean stop left them.
    pub suspect: BTreeSet<PartitionId>,
}

/// What the active controller knows beyond the metadata. A new one starts without it, and learns it again.
pub(super) struct Controller {
    last_heard: BTreeMap<NodeId, Instant>,
    /// When each node last became active.
    returned: BTreeMap<NodeId, Instant>,
    stopping: Stopping,
    pub(super) reports: Reports,
    penalties: Penalties,
    last_tick: Instant,
    last_rebalance: Instant,
}

impl Controller {
    /// Takes over. A node gets a fresh session, unless this voter had been hearing it and knows it to have been silent.
    /// Even then it has three heartbeats' time, in case it is the voter that was deaf.
    pub fn take_over(draft: &mut Draft, now: Instant, me: NodeId, heartbeats: &LastHeartbeats) -> Controller {
        draft.note(
            None,
            Some(me),
            EventKind::Controller,
            Reason::Elected,
            format!("node {me} is the active controller"),
        );
        admin::apply_min_isr(draft, None);
        let settings = draft.image().cluster_settings();
        let earliest =
            now.checked_sub(settings.session_timeout.saturating_sub(3 * settings.heartbeat_interval)).unwrap_or(now);
        let last_heard = draft
            .image()
            .nodes
            .keys()
            .map(|&node| (node, heartbeats.time_of(node).map_or(now, |at| at.max(earliest))))
            .collect();
        Controller {
            last_heard,
            returned: BTreeMap::new(),
            stopping: Stopping::default(),
            reports: Reports::default(),
            penalties: Penalties::default(),
            last_tick: now,
            last_rebalance: now,
        }
    }

    pub fn register(
        &mut self,
        draft: &mut Draft,
        now: Instant,
        id: NodeId,
        new: Registration,
    ) -> Result<NodeEpoch, Refusal> {
        if draft.image().removed.contains(&id) {
            return Err(node_removed(id));
        }
        let old = draft.image().nodes.get(&id).cloned();
        if let Some(old) = &old {
            if old.incarnation == new.incarnation {
                return Ok(old.epoch);
            }
            // The directory's lock proves that an earlier process in the same directory is gone.
            let succeeds = old.directory == new.directory && old.open_count < new.open_count;
            if !succeeds
                && self.silence(id, now) < draft.image().cluster_settings().session_timeout
                && old.status != NodeStatus::Fenced
            {
                let message = format!("node {id} is already running at {}; check node.id", old.shards[0]);
                return Err(Refusal::new(ErrorCode::DuplicateBrokerRegistration, message));
            }
        }
        if new.shards.is_empty() || (old.is_none() && draft.image().nodes.len() >= MAX_NODES) {
            let message = format!("a node needs a shard, and a cluster takes at most {MAX_NODES} nodes");
            return Err(Refusal::new(ErrorCode::InvalidRequest, message));
        }
        let same_disk =
            old.as_ref().is_some_and(|old| old.directory == new.directory && old.open_count < new.open_count);
        let clean = same_disk && new.clean_stop == old.as_ref().map(|old| old.epoch);
        let (reason, words) = match &old {
            None => (Reason::Started, format!("node {id} joined the cluster")),
            Some(_) if clean => (Reason::Restarted, format!("node {id} restarted after a clean stop")),
            Some(_) if same_disk => (Reason::Restarted, format!("node {id} restarted after a crash")),
            Some(_) => (Reason::Restarted, format!("node {id} restarted with another data directory")),
        };
        let epoch = NodeEpoch(old.map_or(0, |old| old.epoch.0) + 1);
        let Registration {
            directory,
            open_count,
            incarnation,
            rack,
            requires_authentication,
            shards,
            intact,
            suspect,
            ..
        } = new;
        let (status, producer_block) = (NodeStatus::Starting, draft.image().last_producer_block + 1);
        draft.push(Change::Node(NodeInfo {
            id,
            epoch,
            status,
            directory,
            open_count,
            incarnation,
            producer_block,
            rack,
            requires_authentication,
            shards,
        }));
        draft.note(None, Some(id), EventKind::Node, reason, words.clone());
        self.last_heard.insert(id, now);
        for partition in draft.partitions(|state| state.is_electable(id)) {
            let whole = same_disk && !suspect.contains(&partition) && (clean || intact.contains(&partition));
            let cause = |_| Cause::new(reason, &words);
            draft.edit(
                partition,
                cause,
                |state| if whole { state.leave_isr(id) } else { state.mark_possibly_incomplete(id) },
            );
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
        if status != NodeStatus::Active {
            self.returned.insert(id, now);
            self.stopping.forget(id);
        }
        match status {
            NodeStatus::Leaving => {}
            NodeStatus::Active if leaving && self.stopping.prepare(draft, now, id) => {}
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

    /// From when it first asks to stop, which can be some seconds before it leaves the ISRs.
    pub(super) fn is_leaving(&self, image: &Image, id: NodeId) -> bool {
        self.stopping.includes(id) || image.nodes.get(&id).is_some_and(|node| node.status == NodeStatus::Leaving)
    }

    pub(super) fn silence(&self, id: NodeId, now: Instant) -> Duration {
        self.last_heard.get(&id).map_or(Duration::MAX, |&heard| now.saturating_duration_since(heard))
    }

    /// Active nodes that have missed a heartbeat, and so are worth a look for harder evidence.
    pub fn suspects<'a>(&'a self, draft: &'a Draft, now: Instant) -> impl Iterator<Item = &'a NodeInfo> {
        let overdue = draft.image().cluster_settings().heartbeat_interval * 3 / 2;
        draft.image().nodes.values().filter(move |node| node.is_active() && self.silence(node.id, now) > overdue)
    }

    /// The node's host has said that nothing listens on its port.
    pub fn found_dead(&self, draft: &mut Draft, now: Instant, id: NodeId, epoch: NodeEpoch) {
        if self.suspects(draft, now).any(|node| (node.id, node.epoch) == (id, epoch)) {
            set_status(draft, id, NodeStatus::Fenced, Reason::Fenced, format!("node {id}'s port is closed"));
        }
    }

    /// Fences silent nodes, ends the wait of leaderless partitions, and gives leadership back to preferred replicas.
    pub fn tick(&mut self, draft: &mut Draft, now: Instant) {
        let settings = draft.image().cluster_settings();
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.last_tick, now));
        if gap > (settings.session_timeout / 4).max(2 * TICK_INTERVAL) {
            // The controller itself was paused, so that time is not the nodes' silence.
            self.last_heard.values_mut().for_each(|heard| *heard = (*heard + gap).min(now));
        }
        let watched = draft
            .image()
            .nodes
            .values()
            .filter(|node| matches!(node.status, NodeStatus::Active | NodeStatus::Starting));
        let silences: Vec<(NodeId, Duration)> = watched.map(|node| (node.id, self.silence(node.id, now))).collect();
        let quiet = silences.iter().filter(|&&(_, silence)| silence > settings.session_timeout / 2).count();
        let timeout = settings.session_timeout * if quiet > 1 && 2 * quiet > silences.len() { SELF_DOUBT } else { 1 };
        for (id, _) in silences.into_iter().filter(|&(_, silence)| silence >= timeout) {
            let words = format!("node {id} was silent for {} ms", with_commas(timeout.as_millis() as u64));
            set_status(draft, id, NodeStatus::Fenced, Reason::Fenced, words);
        }
        self.reports.conclude(draft);
        if draft.image().throttle.is_some() && draft.image().moving.is_empty() {
            draft.push(Change::Throttle(None));
        }
        if now >= self.last_rebalance + Duration::from_secs(settings.rebalance_interval_seconds) {
            self.last_rebalance = now;
            if settings.rebalance_leaders {
                let settling = SETTLING.min(Duration::from_secs(settings.rebalance_interval_seconds));
                let has_settled = |node| self.returned.get(&node).is_none_or(|&at| now >= at + settling);
                let due = draft.partitions(|state| has_settled(state.replicas[0]));
                due.into_iter().for_each(|id| election::prefer(draft, id));
            }
        }
    }

    pub fn replica_request(
        &mut self,
        draft: &mut Draft,
        now: Instant,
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
                    isr::grant(draft, &mut self.penalties, now, id, node, &proposal);
                }
            }
            ReplicaRequest::HandOver { partition_epoch, why } => {
                let patience = 3 * draft.image().cluster_settings().heartbeat_interval;
                let successor =
                    state.isr.iter().copied().find(|&other| other != node && self.silence(other, now) < patience);
                let words = match why {
                    Unfit::DiskHangs => format!("node {node}'s disk has stopped taking writes"),
                    Unfit::Unreachable => format!("no follower could reach node {node}"),
                };
                if state.leader == Some(node) && state.partition_epoch == partition_epoch && successor.is_some() {
                    draft.edit(id, |_| Cause::new(Reason::HandedOver, &words), |state| state.leader = successor);
                }
            }
            ReplicaRequest::LosingGround { node, records } => {
                let (name, records) = (draft.name_of(id), behind(records));
                let text =
                    format!("node {node} keeps losing ground on {name}, and is {records}: producers are slowed for it");
                draft.note(Some(id), Some(node), EventKind::Alert, Reason::LosingGround, text);
            }
            ReplicaRequest::Report(report) => self.reports.add(id, node, epoch, report),
            ReplicaRequest::Resign { broken, detail } => {
                let is_news = !state.damaged.contains(&node);
                if is_news {
                    let text = format!("node {node}'s copy of {} is damaged: {detail}", draft.name_of(id));
                    draft.note(Some(id), Some(node), EventKind::Damage, Reason::Damaged, text);
                }
                let cause = |_| Cause::new(Reason::Damaged, format!("node {node}'s copy is damaged"));
                draft.edit(id, cause, |state| {
                    state.damaged.extend(is_news.then_some(node));
                    if broken {
                        state.mark_possibly_incomplete(node);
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
        None if draft.image().removed.contains(&id) => Err(node_removed(id)),
        _ => Err(Refusal::new(ErrorCode::NotController, "a later controller made this registration")),
    }
}

fn set_status(draft: &mut Draft, id: NodeId, status: NodeStatus, reason: Reason, words: String) {
    let Some(node) = draft.image().nodes.get(&id) else { return };
    draft.push(Change::Node(NodeInfo { status, ..node.clone() }));
    draft.note(None, Some(id), EventKind::Node, reason, words.clone());
    for partition in draft.partitions(|state| state.is_electable(id)) {
        draft.edit(partition, |_| Cause::new(reason, &words), |state| state.leave_isr(id));
    }
}
