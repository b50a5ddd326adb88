//! The active controller's commit pipeline, as a pure state machine: requests and the time go in, and change sets and
//! responses come out. The controller actor and the simulator both run this code.
//!
//! One change set is being written at a time, and whatever is decided meanwhile goes into the next one. No response
//! leaves before the changes that it depends on are committed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use abreast_config::Overrides;
use abreast_net::level::check_raise;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeEpoch, NodeId, PartitionId};

use super::protocol::{Doubt, Heartbeat, HeartbeatResponse};
use super::{
    AdminOutcome, AdminRequest, Controller, Draft, GroupEdits, Health, LastHeartbeats, MirrorEdit, QuotaEdits,
    Registration, admin, health, mirror, quotas,
};
use crate::metadata::{
    Change, ChangeSet, EventKind, FeatureLevel, Image, NodeInfo, NodeStatus, Reason, Release, TRANSACTIONS_TOPIC,
    Voters, check_node_supports, setting_level,
};
use crate::replication::ReplicaRequest;

/// The longest that the response to an operator waits for every active broker to have the change.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest that the response to a raise of the feature level waits for every node to have stored the new level.
const LEVEL_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(5);
/// A node that has sent no heartbeat for this long, and for three heartbeat intervals, counts as not running.
const NOT_RUNNING_AFTER: Duration = Duration::from_secs(2);
/// The longest that a report of the cluster's health waits for the next heartbeat of every active broker.
const HEALTH_WAIT: Duration = Duration::from_secs(1);

/// What a node asks of the active controller.
#[derive(Clone, Debug)]
pub enum Request {
    Heartbeat(Heartbeat),
    Register(Registration),
    Replicas(NodeEpoch, Vec<(PartitionId, ReplicaRequest)>),
    Admin(AdminRequest),
    /// In `voters`, only those that have sent a heartbeat very recently are live.
    Health {
        stopping: Option<NodeId>,
        voters: Voters,
    },
    RaiseLevel(FeatureLevel),
    /// Its response is [`Response::Admin`].
    AlterGroup(GroupEdits),
    /// Its response is [`Response::Admin`].
    AlterQuotas(QuotaEdits),
    /// Its response is [`Response::Admin`].
    AlterMirror(MirrorEdit),
}

/// The response to each kind of [`Request`], in the same order.
#[derive(Clone, Debug)]
pub enum Response {
    Heartbeat(HeartbeatResponse),
    Registered(NodeEpoch),
    /// The replicas learn the outcome from the metadata.
    Accepted,
    Admin(AdminOutcome),
    Health(Health),
    /// Metadata of this version shows the level.
    LevelRaised {
        version: u64,
    },
}

/// A response that is ready to be sent to `caller`.
pub struct Completion<C> {
    pub caller: C,
    pub outcome: Result<Response, Refusal>,
}

/// What a voter knows when it becomes the active controller.
pub struct TakeOver {
    pub node: NodeId,
    pub term: u64,
    /// It holds all that any earlier controller committed.
    pub image: Image,
    /// The cluster settings in this voter's own file.
    pub file_settings: Overrides,
    /// The level that the cluster starts at, if `image` is still empty.
    pub founding_level: FeatureLevel,
    pub heartbeats: LastHeartbeats,
}

/// A response that waits until metadata of `version` is committed, and then perhaps until nodes have that version.
struct Waiting<C> {
    version: u64,
    arrived: Instant,
    completion: Completion<C>,
}

/// A request for the cluster's health. It is answered once every active broker has sent a heartbeat since it arrived,
/// because the metadata shows a broker as active for some time after the broker has died.
struct HealthRequest<C> {
    arrived: Instant,
    stopping: Option<NodeId>,
    voters: Voters,
    caller: C,
}

/// The state of one active controller, from its take-over until it resigns. `C` stands for a caller that is waiting.
///
/// After each input (`on_request`, `on_tick`, `on_voters`, `on_confirmed`, `on_committed`), send what
/// [`take_completions`](Self::take_completions) returns, and write what [`next_write`](Self::next_write) returns to
/// the Raft log. If a write fails or has no effect, another controller has taken over: call [`resign`](Self::resign).
pub struct Pipeline<C> {
    node: NodeId,
    term: u64,
    controller: Controller,
    draft: Draft,
    file_settings: Overrides,
    heartbeats: LastHeartbeats,
    /// The version of this controller's own first change. Until that is committed, it does not claim to be active.
    first_version: u64,
    committed_version: u64,
    is_writing: bool,
    /// The version of each node's metadata, as of its latest heartbeat.
    node_versions: BTreeMap<NodeId, u64>,
    health_requests: Vec<HealthRequest<C>>,
    /// In order of version.
    uncommitted: VecDeque<Waiting<C>>,
    propagating: Vec<Waiting<C>>,
    ready: Vec<Completion<C>>,
}

pub(super) fn not_controller(node: NodeId) -> Refusal {
    Refusal::new(ErrorCode::NotController, format!("node {node} is not the active controller"))
}

/// Adds the settings from the controller's file to the metadata, as far as the cluster's feature level allows them.
fn publish_file_settings(draft: &mut Draft, settings: &Overrides) {
    let mut allowed = settings.clone();
    allowed.retain(|name, value| setting_level(name, value) <= draft.image().level);
    draft.push(Change::FileSettings(allowed));
}

impl<C> Pipeline<C> {
    /// `clock` is the time in Unix milliseconds, as for [`set_clock`](Self::set_clock).
    pub fn take_over(now: Instant, clock: i64, known: TakeOver) -> Pipeline<C> {
        let TakeOver { node, term, image, file_settings, founding_level, heartbeats } = known;
        let committed_version = image.version;
        let mut draft = Draft::new(image);
        draft.time = clock;
        if committed_version == 0 && !founding_level.is_first() {
            draft.push(Change::Level(founding_level));
        }
        publish_file_settings(&mut draft, &file_settings);
        let controller = Controller::take_over(&mut draft, now, node, &heartbeats);
        Pipeline {
            node,
            term,
            controller,
            first_version: draft.version(),
            draft,
            file_settings,
            heartbeats,
            committed_version,
            is_writing: false,
            node_versions: BTreeMap::new(),
            health_requests: Vec::new(),
            uncommitted: VecDeque::new(),
            propagating: Vec::new(),
            ready: Vec::new(),
        }
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    /// The metadata as it will be once every decision so far is committed.
    pub fn image(&self) -> &Image {
        self.draft.image()
    }

    /// Sets the time, in Unix milliseconds, that new events show. No decision depends on it.
    pub fn set_clock(&mut self, clock: i64) {
        self.draft.time = clock;
    }

    pub fn on_request(&mut self, now: Instant, node: NodeId, request: Request, caller: C) {
        if let Request::Heartbeat(heartbeat) = &request {
            self.heartbeats.record(now, node, heartbeat, self.draft.image().cluster_settings().heartbeat_interval);
        }
        if let Err(refusal) = self.check_release(node) {
            return self.complete(now, caller, Err(refusal));
        }
        let outcome = match request {
            Request::Heartbeat(heartbeat) => self.heartbeat(now, node, &heartbeat).map(Response::Heartbeat),
            Request::Register(registration) => {
                self.controller.register(&mut self.draft, now, node, registration).map(Response::Registered)
            }
            Request::Replicas(epoch, requests) => {
                for (partition, request) in requests {
                    self.controller.replica_request(&mut self.draft, now, node, epoch, partition, request);
                }
                Ok(Response::Accepted)
            }
            Request::Admin(request) => admin::administer(&self.controller, &mut self.draft, request)
                .map(|moves| Response::Admin(AdminOutcome { version: self.draft.version(), moves })),
            Request::AlterGroup(edits) => admin::alter_group(&mut self.draft, edits)
                .map(|()| Response::Admin(AdminOutcome { version: self.draft.version(), moves: Vec::new() })),
            Request::AlterQuotas(edits) => quotas::alter_quotas(&mut self.draft, edits)
                .map(|()| Response::Admin(AdminOutcome { version: self.draft.version(), moves: Vec::new() })),
            Request::AlterMirror(edit) => mirror::alter_mirror(&mut self.draft, edit)
                .map(|()| Response::Admin(AdminOutcome { version: self.draft.version(), moves: Vec::new() })),
            Request::Health { stopping, voters } => {
                return self.health_requests.push(HealthRequest { arrived: now, stopping, voters, caller });
            }
            Request::RaiseLevel(level) => {
                self.raise_level(now, level).map(|()| Response::LevelRaised { version: self.draft.version() })
            }
        };
        self.complete(now, caller, outcome);
    }

    /// Queues a response. If it depends on the decisions so far, it waits until those are committed.
    fn complete(&mut self, now: Instant, caller: C, outcome: Result<Response, Refusal>) {
        let promises_nothing = matches!(outcome, Ok(Response::Heartbeat(_) | Response::Accepted));
        let completion = Completion { caller, outcome };
        if promises_nothing {
            self.ready.push(completion);
        } else {
            self.uncommitted.push_back(Waiting { version: self.draft.version(), arrived: now, completion });
        }
    }

    /// Returns when to call this again.
    pub fn on_tick(&mut self, now: Instant) -> Instant {
        self.controller.tick(&mut self.draft, now);
        self.controller.next_tick
    }

    /// Active brokers that have missed heartbeats, each with what is worth checking about it.
    pub fn doubts(&self, now: Instant) -> impl Iterator<Item = (&NodeInfo, Doubt)> {
        self.controller.doubts(&self.draft, now)
    }

    /// A majority of the voters share one of the [`doubts`](Self::doubts).
    pub fn on_confirmed(&mut self, now: Instant, node: NodeId, epoch: NodeEpoch, doubt: Doubt) {
        self.controller.on_confirmed(&mut self.draft, now, node, epoch, doubt);
    }

    /// Copies the Raft membership into the metadata, where every node can see it.
    pub fn on_voters(&mut self, new: Voters) {
        let old = self.image().voters.clone();
        if *old == new {
            return;
        }
        for node in old.keys().chain(new.keys()).copied().collect::<BTreeSet<_>>() {
            let (reason, change) = match [&*old, &new].map(|voters| voters.get(&node).map(|voter| voter.is_live)) {
                [None, Some(_)] => (Reason::Requested, "is a voter"),
                [Some(_), None] => (Reason::Removed, "is no longer a voter"),
                [Some(true), Some(false)] => (Reason::Silent, "has stopped voting"),
                [Some(false), Some(true)] => (Reason::Returned, "votes again"),
                _ => continue,
            };
            self.draft.record_event(None, Some(node), EventKind::Voter, reason, format!("node {node} {change}"));
        }
        self.draft.push(Change::Voters(new));
    }

    /// The next entry for the Raft log. `None` if nothing has changed, or while the last entry is still being written.
    pub fn next_write(&mut self) -> Option<ChangeSet> {
        if self.is_writing {
            return None;
        }
        let set = self.draft.take_change_set()?;
        self.is_writing = true;
        Some(set)
    }

    /// The entry that [`next_write`](Self::next_write) last returned is committed, and took effect.
    pub fn on_committed(&mut self) {
        self.committed_version += 1;
        self.is_writing = false;
    }

    pub fn take_completions(&mut self, now: Instant) -> Vec<Completion<C>> {
        for request in std::mem::take(&mut self.health_requests) {
            if now >= request.arrived + HEALTH_WAIT || self.active_brokers_silent_since(request.arrived).is_empty() {
                let health = self.health(now, request.stopping, request.voters);
                self.complete(now, request.caller, health.map(Response::Health));
            } else {
                self.health_requests.push(request);
            }
        }
        let committed = self.committed_version;
        while let Some(waiting) = self.uncommitted.pop_front_if(|waiting| waiting.version <= committed) {
            self.propagating.push(waiting);
        }
        for waiting in std::mem::take(&mut self.propagating) {
            if self.has_propagated(now, &waiting) {
                self.ready.push(waiting.completion);
            } else {
                self.propagating.push(waiting);
            }
        }
        std::mem::take(&mut self.ready)
    }

    /// Ends this controller's time as the active one. A caller whose changes are not known to be committed is told to
    /// ask the next controller.
    pub fn resign(self) -> Vec<Completion<C>> {
        let committed = self.propagating.into_iter().map(|waiting| waiting.completion);
        let uncommitted = self.uncommitted.into_iter().map(|waiting| waiting.completion.caller);
        let refused = uncommitted.chain(self.health_requests.into_iter().map(|request| request.caller));
        let refused = refused.map(|caller| Completion { caller, outcome: Err(not_controller(self.node)) });
        self.ready.into_iter().chain(committed).chain(refused).collect()
    }

    /// An operator is answered only once the nodes have the change, so that the operator's next command finds it there.
    fn has_propagated(&self, now: Instant, waiting: &Waiting<C>) -> bool {
        match waiting.completion.outcome {
            Ok(Response::Admin(_)) => {
                self.version_on_all_brokers() >= waiting.version || now >= waiting.arrived + PROPAGATION_TIMEOUT
            }
            Ok(Response::LevelRaised { .. }) => {
                self.members().into_iter().all(|node| self.version_on(node) >= waiting.version)
                    || now >= waiting.arrived + LEVEL_PROPAGATION_TIMEOUT
            }
            _ => true,
        }
    }

    fn version_on(&self, node: NodeId) -> u64 {
        self.node_versions.get(&node).copied().unwrap_or(0)
    }

    fn version_on_all_brokers(&self) -> u64 {
        let active = self.image().nodes.values().filter(|node| node.is_active());
        active.map(|node| self.version_on(node.id)).fold(self.committed_version, u64::min)
    }

    /// Every broker, and every node with the controller role, whether it votes or stands by.
    fn members(&self) -> BTreeSet<NodeId> {
        self.image().nodes.keys().chain(&self.image().controllers).copied().collect()
    }

    /// A node that has sent no heartbeat yet passes. Its first heartbeat will be refused, if any is.
    fn check_release(&self, node: NodeId) -> Result<(), Refusal> {
        let Some(release) = self.heartbeats.get(node).map(|last| &last.release) else { return Ok(()) };
        check_node_supports(node, release.lowest_level..=release.highest_level, self.image().level)
    }

    fn heartbeat(&mut self, now: Instant, node: NodeId, heartbeat: &Heartbeat) -> Result<HeartbeatResponse, Refusal> {
        self.node_versions.insert(node, heartbeat.version);
        let image = self.image();
        if heartbeat.voter.is_some() && !image.controllers.contains(&node) && !image.removed.contains(&node) {
            self.draft.push(Change::Controller(node));
        }
        if let Some(epoch) = heartbeat.epoch {
            self.controller.heartbeat(&mut self.draft, now, node, epoch, heartbeat.leaving)?;
            health::record_disk_state(&mut self.draft, node, heartbeat.is_disk_full);
        }
        Ok(HeartbeatResponse {
            active_term: (self.committed_version >= self.first_version).then_some(self.term),
            seen_by_all: self.version_on_all_brokers(),
            ..HeartbeatResponse::default()
        })
    }

    /// The brokers that the metadata shows as active, and whose registered process has sent no heartbeat since `since`.
    fn active_brokers_silent_since(&self, since: Instant) -> Vec<NodeId> {
        let active = self.image().nodes.values().filter(|node| node.is_active());
        active.filter(|node| self.heartbeats.time_of_registered(node) < Some(since)).map(|node| node.id).collect()
    }

    fn health(&self, now: Instant, stopping: Option<NodeId>, mut voters: Voters) -> Result<Health, Refusal> {
        let image = self.image();
        let recently = HEALTH_WAIT.max(3 * image.cluster_settings().heartbeat_interval);
        let silent = self.active_brokers_silent_since(now.checked_sub(recently).unwrap_or(now));
        let is_leaving = |node| self.controller.is_leaving(image, node);
        let is_available = |node| !silent.contains(&node) && !is_leaving(node) && !image.full_disks.contains(&node);
        voters.iter_mut().for_each(|(&node, voter)| voter.is_live &= Some(node) == stopping || !is_leaving(node));
        let reasons_not_to_stop = stopping.map(|node| health::reasons_not_to_stop(image, &voters, node, is_available));
        Ok(Health {
            reasons_not_to_stop: reasons_not_to_stop.transpose()?.unwrap_or_default(),
            ..health::health(image, Some(self.node), &silent)
        })
    }

    /// The release that a node is running now. `None` if the node is not running.
    fn running_release(&self, now: Instant, node: NodeId) -> Option<&Release> {
        let image = self.image();
        let max_silence = NOT_RUNNING_AFTER.max(3 * image.cluster_settings().heartbeat_interval);
        let last = self.heartbeats.get(node)?;
        let is_gone =
            image.nodes.get(&node).is_some_and(|info| matches!(info.status, NodeStatus::Fenced | NodeStatus::Leaving));
        (now <= last.time + max_silence && !last.is_leaving && !is_gone).then_some(&last.release)
    }

    fn raise_level(&mut self, now: Instant, level: FeatureLevel) -> Result<(), Refusal> {
        let previous = self.image().level;
        if level <= previous {
            return Ok(());
        }
        check_raise(level, self.members().into_iter().map(|node| (node, self.running_release(now, node))))?;
        if previous.is_first() && self.image().topic_named(TRANSACTIONS_TOPIC).is_some() {
            let message =
                format!("level 2 needs the name {TRANSACTIONS_TOPIC} for itself; delete the topic of that name");
            return Err(Refusal::new(ErrorCode::FeatureUpdateFailed, message));
        }
        self.draft.push(Change::Level(level));
        let text = format!("the feature level was raised from {previous} to {level}");
        self.draft.record_event(None, None, EventKind::Upgrade, Reason::Requested, text);
        publish_file_settings(&mut self.draft, &self.file_settings);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
