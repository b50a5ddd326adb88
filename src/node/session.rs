//! A node's dealings with the controller: heartbeats, registration, and keeping its metadata current.
//!
//! Heartbeats go to every voter, and the answers say which is active. So a new controller is found within one
//! interval, however the old one went.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_config::{NodeConfig, Scope, Voter};
use abreast_net::hello::{self, Purpose};
use abreast_net::rpc::Caller;
use abreast_net::{ErrorCode, NetError};
use abreast_record::{NodeEpoch, NodeId, PartitionId};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use crate::controller::protocol::{self, Control, Heartbeat, Pulse, Update};
use crate::controller::quorum::Network;
use crate::controller::{Image, NodeStatus, Registration};
use crate::replication::{ReplicaRequest, Surroundings};

/// A voter that answers no heartbeat for this long is dialled again.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(50);
const QUEUED_REQUESTS: usize = 65_536;
const REQUESTS_PER_CALL: usize = 8192;
/// How long a stopping node waits for its partitions to be handed over.
const LEAVE_WAIT: Duration = Duration::from_secs(5);
const SHARD_PULSE: Duration = Duration::from_millis(250);
/// A node with a shard that has not run for this long lets its session lapse, so that its partitions move.
const SHARD_HUNG: Duration = Duration::from_secs(3);

/// The node's copy of the metadata.
#[derive(Clone, Default)]
pub(super) struct View {
    pub image: Arc<Image>,
    /// Set once the image shows this process's registration. Until then it may speak of the process before.
    pub epoch: Option<NodeEpoch>,
}

#[derive(Clone)]
pub(super) struct ActiveController {
    node: NodeId,
    term: u64,
    pub caller: Caller,
}

/// The shards' way to the controller.
#[derive(Clone)]
pub(super) struct ControlHandle {
    pub view: watch::Receiver<View>,
    active: watch::Receiver<Option<ActiveController>>,
    /// `None` on a node that is no voter.
    pub voting: watch::Receiver<Option<bool>>,
    pub requests: mpsc::Sender<(PartitionId, ReplicaRequest)>,
    /// When each shard last ran.
    shard_pulses: watch::Sender<BTreeMap<usize, Instant>>,
}

impl ControlHandle {
    pub fn active_node(&self) -> Option<NodeId> {
        self.active.borrow().as_ref().map(|active| active.node)
    }

    /// Runs on a shard, to show that the shard does, and to tell its replicas whether the controller is in reach.
    pub async fn attend_shard(mut self, index: usize, surroundings: Rc<Surroundings>) {
        loop {
            self.shard_pulses.send_modify(|pulses| _ = pulses.insert(index, Instant::now()));
            surroundings.set_controller_lost(self.active.borrow_and_update().is_none());
            if let Ok(Err(_)) = timeout(SHARD_PULSE, self.active.changed()).await {
                return;
            }
        }
    }

    fn has_hung_shard(&self) -> bool {
        self.shard_pulses.borrow().values().any(|pulse| pulse.elapsed() > SHARD_HUNG)
    }

    /// Repeats a call, which must bear repeating, until an active controller answers it.
    pub async fn call<T>(&self, call: impl AsyncFn(&Caller) -> Result<T, NetError>) -> Result<T, NetError> {
        let mut active = self.active.clone();
        loop {
            let current = active.borrow_and_update().clone();
            let attempt = async {
                let Some(controller) = current else { return std::future::pending().await };
                match call(&controller.caller).await {
                    Err(NetError::Lost(_)) => {}
                    Err(NetError::Refused(refusal)) if refusal.code() == ErrorCode::NotController => {}
                    outcome => return Some(outcome),
                }
                sleep(RETRY).await;
                None
            };
            tokio::select! {
                outcome = attempt => if let Some(outcome) = outcome { return outcome },
                changed = active.changed() => changed.map_err(|_| NetError::lost("the node is stopping"))?,
            }
        }
    }
}

pub(super) struct Session {
    config: Arc<NodeConfig>,
    network: Network,
    voter: Option<Rc<crate::controller::Voter>>,
    handle: ControlHandle,
    view: watch::Sender<View>,
    active: watch::Sender<Option<ActiveController>>,
    seen_by_all: watch::Sender<u64>,
    voting: watch::Sender<Option<bool>>,
    registered: Cell<Option<NodeEpoch>>,
    leaving: Cell<bool>,
}

impl Session {
    pub fn start(
        config: Arc<NodeConfig>,
        network: Network,
        voter: Option<Rc<crate::controller::Voter>>,
    ) -> (Rc<Session>, ControlHandle) {
        let (view, active) = (watch::Sender::default(), watch::Sender::default());
        let voting = watch::Sender::new(voter.as_ref().map(|_| false));
        let (requests, queue) = mpsc::channel(QUEUED_REQUESTS);
        let handle = ControlHandle {
            view: view.subscribe(),
            active: active.subscribe(),
            voting: voting.subscribe(),
            requests,
            shard_pulses: watch::Sender::default(),
        };
        let (seen_by_all, registered, leaving) = Default::default();
        let session = Rc::new(Session {
            config,
            network,
            voter,
            handle: handle.clone(),
            view,
            active,
            voting,
            seen_by_all,
            registered,
            leaving,
        });
        for voter in &session.config.node.voters {
            spawn_local(session.clone().attend(voter.clone()));
        }
        spawn_local(session.clone().follow_metadata());
        spawn_local(session.clone().forward(queue));
        spawn_local(session.clone().warn_of_absence());
        (session, handle)
    }

    pub fn epoch(&self) -> Option<NodeEpoch> {
        self.registered.get()
    }

    pub async fn register(&self, registration: Registration) -> anyhow::Result<()> {
        let (request, began) = (Control::Register(registration), Instant::now());
        let epoch = loop {
            match self.handle.call(async |caller| protocol::ask(caller, &request).await).await {
                Ok(epoch) => break epoch,
                // If the other process is in fact dead, its session runs out meanwhile.
                Err(NetError::Refused(refusal))
                    if refusal.code() == ErrorCode::DuplicateBrokerRegistration
                        && began.elapsed()
                            < 2 * self.view.borrow().image.cluster_settings().session_timeout + PATIENCE => {}
                Err(error) => return Err(error.into()),
            }
            sleep(RETRY).await;
        };
        self.registered.set(Some(epoch));
        let image = self.view.borrow().image.clone();
        self.publish(image);
        Ok(())
    }

    /// Asks the controller to move this node's leaderships, and waits until every node knows of it.
    pub async fn leave(&self) {
        self.leaving.set(true);
        self.view.send_modify(|_| ());
        if self.view.borrow().epoch.is_none() {
            return;
        }
        let (me, mut view) = (self.network.claim.node, self.view.subscribe());
        let handed_over = async {
            let has_left =
                |view: &View| view.image.nodes.get(&me).is_some_and(|node| node.status == NodeStatus::Leaving);
            let version = view.wait_for(has_left).await.map_or(0, |view| view.image.version);
            let _ = self.seen_by_all.subscribe().wait_for(|&seen| seen >= version).await;
        };
        tokio::select! {
            () = handed_over => {}
            () = self.absent_for(PATIENCE) => tracing::warn!("no controller is active, so this node stops without handing over"),
            () = sleep(LEAVE_WAIT) => tracing::warn!("the hand-over was not confirmed in time"),
        }
    }

    async fn absent_for(&self, duration: Duration) {
        let mut active = self.active.subscribe();
        loop {
            let _ = active.wait_for(Option::is_none).await;
            if timeout(duration, active.wait_for(Option::is_some)).await.is_err() {
                return;
            }
        }
    }

    async fn warn_of_absence(self: Rc<Self>) {
        loop {
            self.absent_for(Duration::from_secs(5)).await;
            tracing::warn!("no controller is active; a majority of controller.quorum.voters must be running");
            let _ = self.active.subscribe().wait_for(Option::is_some).await;
        }
    }

    /// Keeps sending heartbeats to one voter.
    async fn attend(self: Rc<Self>, voter: Voter) {
        let mut last_error = None;
        loop {
            let Err(error) = self.beat(&voter).await;
            self.active.send_if_modified(|active| active.take_if(|active| active.node == voter.node).is_some());
            match &error {
                NetError::Refused(refusal) if refusal.code() == ErrorCode::StaleBrokerEpoch => crate::fatal(refusal),
                NetError::Lost(_) => {}
                _ if last_error.as_ref() != Some(&error) => {
                    tracing::warn!("voter {} at {}: {error}", voter.node, voter.address)
                }
                _ => {}
            }
            last_error = Some(error);
            sleep(RETRY).await;
        }
    }

    async fn beat(&self, voter: &Voter) -> Result<std::convert::Infallible, NetError> {
        let connect = async {
            let connection = self.network.dialer.connect(&voter.address.to_string(), Some(voter.node)).await?;
            let open = async || {
                Ok::<_, NetError>(Caller::spawn(
                    hello::open(&connection, Purpose::Requests, Some(self.network.claim)).await?.0,
                ))
            };
            // Heartbeats have a stream of their own, so that none waits behind metadata.
            tokio::try_join!(open(), open())
        };
        let (beats, caller) = timeout(2 * PATIENCE, connect).await.map_err(|_| NetError::lost("no answer"))??;
        let (mut view, mut unanswered) = (self.view.subscribe(), FuturesUnordered::new());
        let mut next_beat = Instant::now();
        loop {
            tokio::select! {
                biased;
                Some(pulse) = unanswered.next() => {
                    let pulse: Result<Result<Pulse, NetError>, _> = pulse;
                    self.on_pulse(voter.node, &caller, pulse.map_err(|_| NetError::lost("no answer"))??);
                    continue;
                }
                _ = view.changed() => {}
                () = tokio::time::sleep_until(next_beat) => {}
            }
            let View { image, epoch } = view.borrow_and_update().clone();
            let epoch = epoch.filter(|_| !self.handle.has_hung_shard());
            let hurried = self.leaving.get() || self.active.borrow().is_none();
            let interval = image.cluster_settings().heartbeat_interval;
            next_beat = Instant::now() + if hurried { interval.min(RETRY / 2) } else { interval };
            let own_entry = self.config.node.voters.iter().find(|entry| entry.node == self.network.claim.node);
            let voter =
                self.voter.as_ref().map(|voter| voter.id()).zip(own_entry.map(|entry| entry.address.to_string()));
            let beat =
                Control::Heartbeat(Heartbeat { epoch, version: image.version, leaving: self.leaving.get(), voter });
            let beats = &beats;
            unanswered.push(timeout(PATIENCE, async move { protocol::ask(beats, &beat).await }));
        }
    }

    fn on_pulse(&self, node: NodeId, caller: &Caller, pulse: Pulse) {
        self.voting.send_replace(self.voter.as_ref().map(|voter| voter.is_voting()));
        self.active.send_if_modified(|active| match pulse.active_term {
            None => active.take_if(|active| active.node == node).is_some(),
            Some(term) if active.as_ref().is_some_and(|active| active.term >= term) => false,
            Some(term) => {
                *active = Some(ActiveController { node, term, caller: caller.clone() });
                true
            }
        });
        self.seen_by_all.send_if_modified(|seen| std::mem::replace(seen, pulse.seen_by_all.max(*seen)) != *seen);
    }

    async fn follow_metadata(self: Rc<Self>) {
        let mut compared = Arc::default();
        loop {
            let mut image = self.view.borrow().image.clone();
            let request = Control::Changes { after: image.version };
            match self.handle.call(async |caller| protocol::ask(caller, &request).await).await {
                Ok(Update::Changes(sets)) if sets.is_empty() => continue,
                Ok(Update::Changes(sets)) => sets.iter().for_each(|set| _ = Arc::make_mut(&mut image).apply(set)),
                Ok(Update::Whole(whole)) => image = whole,
                Err(error) => crate::fatal(format_args!("cannot read the cluster's metadata: {error}")),
            }
            if std::mem::replace(&mut compared, image.file_settings.clone()) != image.file_settings {
                self.warn_of_unused_settings(&image);
            }
            self.publish(image);
        }
    }

    fn warn_of_unused_settings(&self, image: &Image) {
        for setting in Scope::Cluster.settings() {
            let (own, used) =
                (self.config.cluster.get(setting.cluster_name), setting.value_in(&[&image.file_settings]));
            if let (Some(own), Some(used)) = (own, used)
                && own != used
            {
                tracing::warn!(
                    "{} is {own} in this node's file, but the active controller's gives {used}",
                    setting.cluster_name
                );
            }
        }
    }

    fn publish(&self, image: Arc<Image>) {
        let shown = image.nodes.get(&self.network.claim.node).map(|node| node.epoch);
        if self.registered.get().is_some_and(|epoch| shown > Some(epoch)) {
            crate::fatal(format_args!("another process has registered as node {}", self.network.claim.node));
        }
        let epoch = self.registered.get().filter(|&epoch| shown == Some(epoch));
        self.view.send_replace(View { image, epoch });
    }

    /// Passes on what the replicas ask, all that is waiting in one call.
    async fn forward(self: Rc<Self>, mut queue: mpsc::Receiver<(PartitionId, ReplicaRequest)>) {
        let mut waiting = Vec::new();
        while queue.recv_many(&mut waiting, REQUESTS_PER_CALL).await > 0 {
            let (requests, active) = (std::mem::take(&mut waiting), self.active.borrow().clone());
            if let (Some(epoch), Some(active)) = (self.registered.get(), active) {
                let _ =
                    timeout(PATIENCE / 4, protocol::ask::<()>(&active.caller, &Control::Replicas { epoch, requests }))
                        .await;
            }
        }
    }
}
