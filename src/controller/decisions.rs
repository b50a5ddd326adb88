//! The active controller's decisions about nodes and replicas: registration, heartbeats, fencing, and the requests that
//! replicas send.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use abreast_config::ClusterSettings;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{DirectoryId, LeaderEpoch, NodeEpoch, NodeId, PartitionId};
use serde::{Deserialize, Serialize};

use super::draft::Cause;
use super::election::{self, LogReports};
use super::isr::{self, EvictionBackoff};
use super::protocol::Doubt;
use super::shutdown::ControlledShutdowns;
use super::{Draft, LastHeartbeats, admin};
use crate::metadata::{
    Change, EventKind, FeatureLevel, Image, NodeInfo, NodeStatus, PartitionState, Reason, node_removed, records_behind,
    with_commas,
};
use crate::replication::{HandOverReason, ReplicaRequest};

const MAX_NODES: usize = 1000;
/// The time between two ticks is at its shortest while a node is overdue.
const MIN_TICK_INTERVAL: Duration = Duration::from_millis(20);
const MAX_TICK_INTERVAL: Duration = Duration::from_millis(150);
/// When most nodes are silent at once, the fault is more likely with the controller than with the nodes. The session
/// timeout is then multiplied by this factor.
const MASS_SILENCE_FACTOR: u32 = 4;
/// A node that has just become active may be about to fail again. So leadership goes back to that node only after this
/// delay, or after one rebalance interval if that is shorter.
const PREFERRED_ELECTION_DELAY: Duration = Duration::from_secs(30);

/// After this long without a heartbeat, a node has certainly missed one.
pub(super) fn overdue_after(settings: &ClusterSettings) -> Duration {
    settings.heartbeat_interval * 3 / 2
}

/// The session timeout of a node that a majority of the voters do not hear. The full timeout has three more heartbeat
/// intervals, for heartbeats that are lost or delayed on the way to one voter.
pub(super) fn confirmed_timeout(settings: &ClusterSettings) -> Duration {
    let ClusterSettings { session_timeout, heartbeat_interval, .. } = *settings;
    session_timeout.saturating_sub(3 * heartbeat_interval).max(4 * heartbeat_interval).min(session_timeout)
}

/// What a broker sends to the controller when its process starts. From it, the controller decides which of the broker's
/// replicas may have lost records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    pub directory: DirectoryId,
    /// How many times the data directory has been opened.
    #[serde(rename = "opening")]
    pub open_count: u64,
    /// A random number that identifies the process. A repeated registration has the same number.
    pub incarnation: u64,
    pub rack: Option<String>,
    #[serde(rename = "is_guarded")]
    pub requires_authentication: bool,
    /// `HOST:PORT` of each shard.
    pub shards: Vec<String>,
    /// See [`NodeInfo::listeners`]. Below level 2, the controller ignores them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub listeners: BTreeMap<String, String>,
    /// The node epoch of the previous process, if that process stopped cleanly.
    pub clean_stop: Option<NodeEpoch>,
    /// The logs that acknowledge only synced records, and so lose nothing in a crash. A log that was restored from an
    /// older copy is listed too, because the node cannot tell the difference.
    pub intact: BTreeSet<PartitionId>,
    /// The logs that are damaged, or do not end where they did at the clean stop.
    pub suspect: BTreeSet<PartitionId>,
}

/// The active controller's state that is not in the metadata, such as the times of heartbeats. A new active controller
/// starts without this state, and builds it up again.
///
/// Create it with [`take_over`](Self::take_over). Then pass on the nodes' requests, and call [`tick`](Self::tick)
/// when it is due. Every decision is added to the [`Draft`] that the method is given.
pub(super) struct Controller {
    last_heartbeat: BTreeMap<NodeId, Instant>,
    /// The nodes that were active when this controller took over, and whose registered process it has not heard from.
    /// Each has the reason to fence it, once there is one. See [`fence`](Self::fence).
    unheard: BTreeMap<NodeId, Option<String>>,
    /// The nodes that a majority of the voters have not heard for the [`confirmed_timeout`].
    confirmed_silent: BTreeSet<NodeId>,
    /// When each node last became active.
    active_since: BTreeMap<NodeId, Instant>,
    shutdowns: ControlledShutdowns,
    pub(super) log_reports: LogReports,
    eviction_backoff: EvictionBackoff,
    pub(super) next_tick: Instant,
    last_rebalance: Instant,
}

impl Controller {
    /// Starts as the active controller.
    ///
    /// A node's session continues from the last heartbeat that this voter received, or starts now if there was none.
    /// Unless other voters confirm a doubt, a node gets at least three more heartbeat intervals, because this voter may
    /// have been the one that was cut off.
    pub fn take_over(draft: &mut Draft, now: Instant, me: NodeId, heartbeats: &LastHeartbeats) -> Controller {
        draft.record_event(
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
        let last_heartbeat = draft
            .image()
            .nodes
            .keys()
            .map(|&node| (node, heartbeats.get(node).map_or(now, |last| last.time.max(earliest))))
            .collect();
        let is_unheard = |node: &&NodeInfo| node.is_active() && heartbeats.time_of_registered(node) < Some(earliest);
        Controller {
            last_heartbeat,
            unheard: draft.image().nodes.values().filter(is_unheard).map(|node| (node.id, None)).collect(),
            confirmed_silent: BTreeSet::new(),
            active_since: BTreeMap::new(),
            shutdowns: ControlledShutdowns::default(),
            log_reports: LogReports::default(),
            eviction_backoff: EvictionBackoff::default(),
            next_tick: now,
            last_rebalance: now,
        }
    }

    /// Registers a node's new process, and returns its node epoch. The node leaves every ISR, and each of its replicas
    /// that may have lost records is no longer electable.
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
            // The new process holds the lock of the same data directory, which proves that the old process has ended.
            let is_restart = old.directory == new.directory && old.open_count < new.open_count;
            if !is_restart
                && self.time_since_heartbeat(id, now) < draft.image().cluster_settings().session_timeout
                && old.status != NodeStatus::Fenced
            {
                let message = format!("node {id} is already running at {}; check node.id", old.shards[0]);
                return Err(Refusal::new(ErrorCode::DuplicateBrokerRegistration, message));
            }
        }
        if new.shards.is_empty() || (old.is_none() && draft.image().nodes.len() >= MAX_NODES) {
            let message = format!("a node needs at least one shard, and a cluster has at most {MAX_NODES} nodes");
            return Err(Refusal::new(ErrorCode::InvalidRequest, message));
        }
        let same_directory =
            old.as_ref().is_some_and(|old| old.directory == new.directory && old.open_count < new.open_count);
        let stopped_cleanly = same_directory && new.clean_stop == old.as_ref().map(|old| old.epoch);
        let (reason, text) = match &old {
            None => (Reason::Started, format!("node {id} joined the cluster")),
            Some(_) if stopped_cleanly => (Reason::Restarted, format!("node {id} restarted after a clean stop")),
            Some(_) if same_directory => (Reason::Restarted, format!("node {id} restarted after a crash")),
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
            listeners,
            intact,
            suspect,
            ..
        } = new;
        let status = NodeStatus::Starting;
        let producer_block = draft.image().last_producer_block + 1;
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
            listeners: if draft.image().level.is_first() { BTreeMap::new() } else { listeners },
        }));
        draft.record_event(None, Some(id), EventKind::Node, reason, text.clone());
        self.renew_session(id, now);
        let can_mark_intact = draft.image().level >= FeatureLevel(2);
        for partition in draft.partitions_where(|state| state.is_election_candidate(id)) {
            let is_undamaged = same_directory && !suspect.contains(&partition);
            let cause = |_| Cause::new(reason, &text);
            // Only a clean stop proves that a log is whole, because its marker names the node's latest epoch. A copy that
            // was taken while the node ran looks like the directory after a crash.
            draft.edit_partition(partition, cause, |state| match is_undamaged {
                true if stopped_cleanly => state.leave_isr(id),
                true if can_mark_intact && intact.contains(&partition) => state.mark_intact(id),
                _ => state.mark_possibly_incomplete(id),
            });
        }
        Ok(epoch)
    }

    /// Renews a node's session, and advances its status. A node sends its epoch in heartbeats only once its metadata
    /// shows its registration, so the first such heartbeat makes the node active.
    pub fn heartbeat(
        &mut self,
        draft: &mut Draft,
        now: Instant,
        id: NodeId,
        epoch: NodeEpoch,
        leaving: bool,
    ) -> Result<(), Refusal> {
        let status = registered_node(draft, id, epoch)?.status;
        self.renew_session(id, now);
        if status != NodeStatus::Active {
            self.active_since.insert(id, now);
            self.shutdowns.remove(id);
        }
        match status {
            NodeStatus::Leaving => {}
            NodeStatus::Active if leaving && self.shutdowns.step(draft, now, id) => {}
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

    fn renew_session(&mut self, id: NodeId, now: Instant) {
        self.last_heartbeat.insert(id, now);
        self.unheard.remove(&id);
        self.confirmed_silent.remove(&id);
    }

    /// Whether the node has asked to stop. This can be true for some seconds before the node leaves the ISRs.
    pub(super) fn is_leaving(&self, image: &Image, id: NodeId) -> bool {
        self.shutdowns.contains(id) || image.nodes.get(&id).is_some_and(|node| node.status == NodeStatus::Leaving)
    }

    pub(super) fn time_since_heartbeat(&self, id: NodeId, now: Instant) -> Duration {
        self.last_heartbeat.get(&id).map_or(Duration::MAX, |&time| now.saturating_duration_since(time))
    }

    /// The active nodes that have missed heartbeats, each with what is worth checking about it.
    pub fn doubts<'a>(&'a self, draft: &'a Draft, now: Instant) -> impl Iterator<Item = (&'a NodeInfo, Doubt)> {
        let settings = draft.image().cluster_settings();
        let limits = [(Doubt::PortClosed, overdue_after(&settings)), (Doubt::Silent, confirmed_timeout(&settings))];
        draft.image().nodes.values().filter(|node| node.is_active()).flat_map(move |node| {
            let silence = self.time_since_heartbeat(node.id, now);
            limits.into_iter().filter(move |&(_, limit)| silence >= limit).map(move |(doubt, _)| (node, doubt))
        })
    }

    /// A majority of the voters share one of the [`doubts`](Self::doubts). That changes nothing if a heartbeat has
    /// arrived in the meantime.
    pub fn on_confirmed(&mut self, draft: &mut Draft, now: Instant, id: NodeId, epoch: NodeEpoch, doubt: Doubt) {
        if !self.doubts(draft, now).any(|(node, open)| (node.id, node.epoch, open) == (id, epoch, doubt)) {
            return;
        }
        match doubt {
            Doubt::PortClosed => self.fence(draft, BTreeMap::from([(id, format!("node {id}'s port is closed"))])),
            Doubt::Silent => {
                self.confirmed_silent.insert(id);
                self.tick(draft, now);
            }
        }
    }

    /// Fences these nodes. Each is given with the text of its event.
    ///
    /// The unheard nodes are fenced all at once, when there is a reason for each of them. After a crash of the whole
    /// cluster, the node that stays away would otherwise leave the ISRs first, while the other dead processes still
    /// count as in sync. No election would then wait for that node, although it may have the only complete logs.
    fn fence(&mut self, draft: &mut Draft, mut nodes: BTreeMap<NodeId, String>) {
        self.unheard.retain(|&id, _| draft.image().is_active(id));
        for (id, text) in &mut self.unheard {
            if let Some(reason) = nodes.remove(id) {
                text.get_or_insert(reason);
            }
        }
        if self.unheard.values().all(Option::is_some) {
            nodes.extend(std::mem::take(&mut self.unheard).into_iter().filter_map(|(id, text)| Some((id, text?))));
        }
        set_statuses(draft, NodeStatus::Fenced, Reason::Fenced, &nodes);
    }

    /// Fences silent nodes, runs elections for partitions without a leader, removes the throttle once no move is left,
    /// and gives leadership back to preferred replicas.
    pub fn tick(&mut self, draft: &mut Draft, now: Instant) {
        let settings = draft.image().cluster_settings();
        let lateness = now.saturating_duration_since(self.next_tick);
        if lateness > (settings.session_timeout / 5).max(MIN_TICK_INTERVAL) {
            // The controller itself was paused. That time does not count as silence of the nodes.
            self.last_heartbeat.values_mut().for_each(|time| *time = (*time + lateness).min(now));
            self.confirmed_silent.clear();
        }
        let unfenced = draft
            .image()
            .nodes
            .values()
            .filter(|node| matches!(node.status, NodeStatus::Active | NodeStatus::Starting));
        let silences: Vec<(NodeId, Duration)> =
            unfenced.map(|node| (node.id, self.time_since_heartbeat(node.id, now))).collect();
        let silent_count = silences.iter().filter(|&&(_, silence)| silence > settings.session_timeout / 2).count();
        let is_mass_silence = silent_count > 1 && 2 * silent_count > silences.len();
        let longest_silence = silences.iter().map(|&(_, silence)| silence).max().unwrap_or_default();
        let until_overdue = overdue_after(&settings).saturating_sub(longest_silence);
        self.next_tick = now + until_overdue.clamp(MIN_TICK_INTERVAL, MAX_TICK_INTERVAL);
        let expired = silences.into_iter().filter_map(|(id, silence)| {
            let timeout = match self.confirmed_silent.contains(&id) {
                _ if is_mass_silence => settings.session_timeout * MASS_SILENCE_FACTOR,
                true => confirmed_timeout(&settings),
                false => settings.session_timeout,
            };
            let millis = timeout.as_millis() as u64;
            (silence >= timeout).then(|| (id, format!("node {id} was silent for {} ms", with_commas(millis))))
        });
        self.fence(draft, expired.collect());
        self.log_reports.run_elections(draft);
        if draft.image().throttle.is_some() && draft.image().moving.is_empty() {
            draft.push(Change::Throttle(None));
        }
        if now >= self.last_rebalance + Duration::from_secs(settings.rebalance_interval_seconds) {
            self.last_rebalance = now;
            if settings.rebalance_leaders {
                let delay = PREFERRED_ELECTION_DELAY.min(Duration::from_secs(settings.rebalance_interval_seconds));
                let is_stable = |node| self.active_since.get(&node).is_none_or(|&time| now >= time + delay);
                let due = draft.partitions_where(|state| is_stable(state.replicas[0]));
                due.into_iter().for_each(|id| election::elect_preferred(draft, id));
            }
        }
    }

    /// Handles a request from the replica of partition `id` on `node`. A request with a stale epoch is ignored.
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
        let (Ok(_), Some(state)) = (registered_node(draft, node, epoch), state) else { return };
        match request {
            ReplicaRequest::Propose(proposal) => {
                if state.leader == Some(node) && state.partition_epoch == proposal.partition_epoch {
                    isr::apply_proposal(draft, &mut self.eviction_backoff, now, id, node, &proposal);
                }
            }
            ReplicaRequest::HandOver { partition_epoch, why } => {
                let max_silence = 3 * draft.image().cluster_settings().heartbeat_interval;
                let successor = state
                    .isr
                    .iter()
                    .copied()
                    .find(|&other| other != node && self.time_since_heartbeat(other, now) < max_silence);
                let text = match why {
                    HandOverReason::DiskHangs => format!("node {node}'s disk has stopped taking writes"),
                    HandOverReason::Unreachable => format!("no follower could reach node {node}"),
                };
                if state.leader == Some(node) && state.partition_epoch == partition_epoch && successor.is_some() {
                    draft.edit_partition(
                        id,
                        |_| Cause::new(Reason::HandedOver, &text),
                        |state| state.leader = successor,
                    );
                }
            }
            ReplicaRequest::LosingGround { node, records } => {
                let name = draft.partition_name(id);
                let lag = records_behind(records);
                let text =
                    format!("node {node} keeps losing ground on {name}, and is {lag}: producers are slowed for it");
                draft.record_event(Some(id), Some(node), EventKind::Alert, Reason::LosingGround, text);
            }
            ReplicaRequest::Report(report) => self.log_reports.add(id, node, epoch, report),
            ReplicaRequest::Resign { broken, detail } => {
                let is_first_report = !state.damaged.contains(&node);
                if is_first_report {
                    let text = format!("node {node}'s copy of {} is damaged: {detail}", draft.partition_name(id));
                    draft.record_event(Some(id), Some(node), EventKind::Damage, Reason::Damaged, text);
                }
                let cause = |_| Cause::new(Reason::Damaged, format!("node {node}'s copy is damaged"));
                draft.edit_partition(id, cause, |state| {
                    state.damaged.extend(is_first_report.then_some(node));
                    state.intact.retain(|&other| other != node);
                    if broken {
                        state.mark_possibly_incomplete(node);
                    }
                });
            }
            ReplicaRequest::Repaired { partition_epoch } if partition_epoch == state.partition_epoch => {
                let cause = |_| Cause::new(Reason::Repaired, format!("node {node} cut its damage away"));
                draft.edit_partition(id, cause, |state| {
                    state.damaged.retain(|&other| other != node);
                    // The new leader epoch makes the leader forget what the replica had acked before it truncated its
                    // log.
                    state.leader_epoch = LeaderEpoch(state.leader_epoch.0 + 1);
                });
            }
            ReplicaRequest::Repaired { .. } => {}
            ReplicaRequest::LeaderLacks { .. } if draft.image().level < FeatureLevel(2) => {}
            ReplicaRequest::LeaderLacks { leader_epoch, offsets } => {
                election::record_truncation(draft, id, node, leader_epoch, offsets)
            }
        }
    }
}

/// The node's entry in the metadata. Fails unless `epoch` is the epoch of the node's latest registration.
fn registered_node(draft: &Draft, id: NodeId, epoch: NodeEpoch) -> Result<&NodeInfo, Refusal> {
    match draft.image().nodes.get(&id) {
        Some(node) if node.epoch == epoch => Ok(node),
        Some(node) if node.epoch > epoch => {
            let message = format!("another process has registered as node {id}, at {}", node.shards[0]);
            Err(Refusal::new(ErrorCode::StaleBrokerEpoch, message))
        }
        None if draft.image().removed.contains(&id) => Err(node_removed(id)),
        _ => Err(Refusal::new(
            ErrorCode::NotController,
            "this controller does not know the registration, which a later controller made",
        )),
    }
}

fn set_status(draft: &mut Draft, id: NodeId, status: NodeStatus, reason: Reason, text: String) {
    set_statuses(draft, status, reason, &BTreeMap::from([(id, text)]));
}

/// Changes the status of these nodes, each of which is given with the text of its event. It then edits each partition
/// that one of them could lead. Nodes that stop being active leave the ISR together. A node that becomes active may be
/// elected from the ELR.
fn set_statuses(draft: &mut Draft, status: NodeStatus, reason: Reason, nodes: &BTreeMap<NodeId, String>) {
    let Some(first_text) = nodes.values().next() else { return };
    for (&id, text) in nodes {
        let Some(node) = draft.image().nodes.get(&id) else { continue };
        draft.push(Change::Node(NodeInfo { status, ..node.clone() }));
        draft.record_event(None, Some(id), EventKind::Node, reason, text.clone());
    }
    // A replica that returns after a crash is not electable, but a damaged leader gives way to a comparison with its log.
    let is_affected = |state: &PartitionState, id| {
        state.is_electable(id) || (!state.damaged.is_empty() && state.is_election_candidate(id))
    };
    for partition in draft.partitions_where(|state| nodes.keys().any(|&id| is_affected(state, id))) {
        let old_leader = draft.image().partition(partition).and_then(|state| state.leader);
        let cause =
            |node| Cause::new(reason, nodes.get(&node).or_else(|| nodes.get(&old_leader?)).unwrap_or(first_text));
        draft.edit_partition(partition, cause, |state| {
            let isr = state.isr.clone();
            state.set_isr(|member| isr.contains(&member) && !nodes.contains_key(&member));
        });
    }
}
