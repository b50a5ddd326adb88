//! Every node's side of the controller: registering, keeping the node's metadata current, and passing on what its
//! replicas ask for. `heartbeats.rs` finds the active controller, and `handle.rs` is what other threads use.

mod address_book;
mod handle;
mod heartbeats;
mod relay;
mod snapshot;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_config::{NodeConfig, Scope};
use abreast_net::{ErrorCode, NetError};
use abreast_record::{NodeEpoch, NodeId, PartitionId};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

pub use self::address_book::AddressBook;
use self::handle::ActiveController;
pub use self::handle::{ControllerHandle, MetadataView};
pub(super) use self::relay::{Relay, RelayRoute};
pub use self::snapshot::ShardSnapshot;
use super::protocol::{self, Control, Update};
use super::quorum::{Contact, Network};
use super::{Registration, Voter};
use crate::metadata::{FeatureLevel, Image, NodeStatus, setting_level};
use crate::replication::ReplicaRequest;

const RETRY_DELAY: Duration = Duration::from_millis(50);
/// A voter that answers no heartbeat for this long is dialled again.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_QUEUED_REQUESTS: usize = 65_536;
const MAX_REQUESTS_PER_CALL: usize = 8192;
/// Replicas repeat their requests, so a slow controller is not waited for. Until this timeout, the requests also go to
/// each new active controller at once.
const REPLICA_REQUEST_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a stopping node waits for its partitions to be handed over.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(5);

/// A node's client of the controller, on the node's main thread. It owns the node's copy of the metadata and its
/// streams to the voters.
///
/// Call [`start`](Self::start) first. A broker calls [`register`](Self::register) once its logs are recovered, and
/// [`leave`](Self::leave) before it stops.
pub struct ControllerClient {
    config: NodeConfig,
    network: Network,
    voter: Option<Rc<Voter>>,
    handle: ControllerHandle,
    view: watch::Sender<MetadataView>,
    active: watch::Sender<Option<ActiveController>>,
    /// Every active broker has metadata of at least this version.
    seen_by_all: watch::Sender<u64>,
    voting: watch::Sender<Option<bool>>,
    registered_epoch: Cell<Option<NodeEpoch>>,
    /// Heartbeats are due at multiples of their interval after this time, so that one wake-up serves all voters.
    started: Instant,
    /// When the active controller itself last answered a heartbeat.
    last_direct_response: Cell<Instant>,
    is_leaving: Cell<bool>,
    is_removed: watch::Sender<bool>,
    address_book: AddressBook,
    heartbeat_tasks: RefCell<BTreeMap<Contact, AbortHandle>>,
}

impl ControllerClient {
    pub fn start(
        config: NodeConfig,
        network: Network,
        voter: Option<Rc<Voter>>,
        address_book: AddressBook,
    ) -> (Rc<ControllerClient>, ControllerHandle) {
        let view = watch::Sender::default();
        let active = watch::Sender::default();
        let voting = watch::Sender::new(voter.as_ref().map(|_| false));
        let (replica_requests, queue) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let handle = ControllerHandle {
            view: view.subscribe(),
            active: active.subscribe(),
            voting: voting.subscribe(),
            replica_requests,
            shard_reports: watch::Sender::default(),
        };
        let client = Rc::new(ControllerClient {
            config,
            network,
            voter,
            handle: handle.clone(),
            view,
            active,
            seen_by_all: watch::Sender::default(),
            voting,
            registered_epoch: Cell::default(),
            started: Instant::now(),
            last_direct_response: Cell::new(Instant::now()),
            is_leaving: Cell::default(),
            is_removed: watch::Sender::default(),
            address_book,
            heartbeat_tasks: RefCell::default(),
        });
        client.voter.iter().for_each(|voter| voter.relay.attach(&client));
        client.set_contacts(client.address_book.all());
        spawn_local(client.clone().follow_metadata());
        spawn_local(client.clone().forward_replica_requests(queue));
        spawn_local(client.clone().warn_while_no_controller());
        (client, handle)
    }

    /// The epoch that this process registered with, once it has.
    pub fn epoch(&self) -> Option<NodeEpoch> {
        self.registered_epoch.get()
    }

    /// Ends if a voter says that this node has been removed from the cluster.
    pub async fn removal(&self) {
        let _ = self.is_removed.subscribe().wait_for(|&is_removed| is_removed).await;
    }

    async fn call<T: DeserializeOwned>(&self, request: &Control) -> Result<T, NetError> {
        protocol::decode(&self.handle.call(protocol::encode(request)).await?)
    }

    pub async fn register(self: &Rc<Self>, registration: Registration) -> anyhow::Result<()> {
        let request = Control::Register(registration);
        // Time without a controller does not count, because a new controller starts the other process's session afresh.
        let mut refused_for = Duration::ZERO;
        let max_wait = || 2 * self.handle.image().cluster_settings().session_timeout + HEARTBEAT_TIMEOUT;
        let epoch = loop {
            match self.call(&request).await {
                Ok(epoch) => break epoch,
                // Another process holds this node's id. If that process is in fact dead, its session times out soon.
                Err(NetError::Refused(refusal))
                    if refusal.code() == ErrorCode::DuplicateBrokerRegistration && refused_for < max_wait() =>
                {
                    refused_for += RETRY_DELAY
                }
                Err(error) => return Err(error.into()),
            }
            sleep(RETRY_DELAY).await;
        };
        self.registered_epoch.set(Some(epoch));
        self.publish(self.handle.image());
        Ok(())
    }

    /// Asks the controller to move this node's leaderships, and waits until every broker knows the new leaders.
    pub async fn leave(&self) {
        self.is_leaving.set(true);
        // A change of the view makes the heartbeat loops send at once.
        self.view.send_modify(|_| ());
        if self.view.borrow().epoch.is_none() || *self.is_removed.borrow() {
            return;
        }
        let me = self.network.identity.node;
        let mut view = self.view.subscribe();
        let handed_over = async {
            let has_left =
                |view: &MetadataView| view.image.nodes.get(&me).is_some_and(|node| node.status == NodeStatus::Leaving);
            let version = view.wait_for(has_left).await.map_or(0, |view| view.image.version);
            let _ = self.seen_by_all.subscribe().wait_for(|&seen| seen >= version).await;
        };
        tokio::select! {
            () = handed_over => {}
            () = self.no_controller_for(HEARTBEAT_TIMEOUT) => {
                tracing::warn!("no controller is active, so this node stops without handing over its partitions")
            }
            () = sleep(HAND_OVER_TIMEOUT) => tracing::warn!("the hand-over of this node's partitions was not confirmed in time"),
        }
    }

    /// Ends once this node has known of no active controller for `duration` without a break.
    async fn no_controller_for(&self, duration: Duration) {
        let mut active = self.active.subscribe();
        loop {
            let _ = active.wait_for(Option::is_none).await;
            if timeout(duration, active.wait_for(Option::is_some)).await.is_err() {
                return;
            }
        }
    }

    async fn warn_while_no_controller(self: Rc<Self>) {
        loop {
            self.no_controller_for(Duration::from_secs(5)).await;
            tracing::warn!(
                "no controller is active; a majority of the voters must be running. `abreast doctor` tries them"
            );
            self.add_contacts(self.address_book.all());
            let _ = self.active.subscribe().wait_for(Option::is_some).await;
        }
    }

    async fn follow_metadata(self: Rc<Self>) {
        let mut compared_settings = Arc::default();
        loop {
            let mut image = self.handle.image();
            match self.call(&Control::Changes { after: image.version }).await {
                Ok(Update::Changes(sets)) if sets.is_empty() => continue,
                Ok(Update::Changes(sets)) => sets.iter().for_each(|set| _ = Arc::make_mut(&mut image).apply(set)),
                Ok(Update::Whole(whole)) => image = whole,
                Err(error) => crate::fatal(format_args!("cannot read the cluster's metadata: {error}")),
            }
            if image.level > FeatureLevel::HIGHEST {
                crate::fatal(format_args!(
                    "the cluster is at feature level {}; start this node with a newer Abreast",
                    image.level
                ));
            }
            // The mark comes first, so that this node stores nothing of a new level in a directory that looks older.
            if let Err(error) = self.network.level_mark.raise(image.level).await {
                crate::fatal(format_args!("cannot store the cluster's feature level: {error}"));
            }
            if std::mem::replace(&mut compared_settings, image.file_settings.clone()) != image.file_settings {
                self.warn_of_unused_settings(&image);
            }
            if !image.voters.keys().eq(self.handle.image().voters.keys()) {
                self.warn_of_other_voters(&image);
            }
            self.publish(image);
        }
    }

    /// A blank node asks only the voters in its settings whether the cluster exists.
    fn warn_of_other_voters(&self, image: &Image) {
        let settings = &self.config.node;
        let is_listed = |node: &NodeId| settings.voters.iter().any(|voter| voter.node == *node);
        if settings.cluster_id.id().is_none() && !image.voters.keys().all(is_listed) {
            tracing::warn!(
                "the voters are now {:?}; put them into controller.quorum.voters, because the nodes in that setting found a \
                 new cluster if they all lose their disks",
                image.voters.keys()
            );
        }
    }

    /// Only the active controller's file counts for cluster settings, so a different value in this node's is a mistake.
    fn warn_of_unused_settings(&self, image: &Image) {
        for setting in Scope::Cluster.settings() {
            let name = setting.cluster_name;
            let Some(own) = self.config.cluster.get(name) else { continue };
            if let Err(refusal) = image.require_level(setting_level(name, own), name) {
                tracing::warn!("a setting in this node's file is not used yet: {}", refusal.message);
            } else if let Some(used) = setting.value_in(&[&image.file_settings]).filter(|used| used != own) {
                tracing::warn!("{name} is {own} in this node's file, but the active controller's gives {used}");
            }
        }
    }

    /// Makes `image` the metadata that the whole node sees.
    fn publish(self: &Rc<Self>, image: Arc<Image>) {
        if !image.voters.is_empty() {
            let contacts = self.address_book.contacts_for(&image.voters);
            self.address_book.store(contacts.clone(), image.removed.iter().copied().collect());
            self.set_contacts(contacts);
        }
        let me = self.network.identity.node;
        let epoch_in_image = image.nodes.get(&me).map(|node| node.epoch);
        if self.epoch().is_some_and(|epoch| epoch_in_image > Some(epoch)) {
            crate::fatal(format_args!("another process has registered as node {me}"));
        }
        let epoch = self.epoch().filter(|&epoch| epoch_in_image == Some(epoch));
        let MetadataView { image: previous, mut inactive_since, .. } = self.view.borrow().clone();
        for node in previous.nodes.values().filter(|node| node.is_active() && !image.is_active(node.id)) {
            Arc::make_mut(&mut inactive_since).insert(node.id, Instant::now());
        }
        self.view.send_replace(MetadataView { image, epoch, inactive_since });
    }

    /// Sends the requests of this node's replicas to the active controller. All that are waiting go in one call.
    async fn forward_replica_requests(self: Rc<Self>, mut queue: mpsc::Receiver<(PartitionId, ReplicaRequest)>) {
        let mut waiting = Vec::new();
        while queue.recv_many(&mut waiting, MAX_REQUESTS_PER_CALL).await > 0 {
            let requests = std::mem::take(&mut waiting);
            if let Some(epoch) = self.epoch() {
                let request = protocol::encode(&Control::Replicas { epoch, requests });
                let _ = timeout(REPLICA_REQUEST_TIMEOUT, self.handle.call(request)).await;
            }
        }
    }
}
