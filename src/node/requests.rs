//! The node's own requests, in which both protocols end. Each is checked, and handed to a replica, the metadata or
//! the controller.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_config::NodeConfig;
use abreast_net::api::{self, Acks, AdminChange, OffsetQuery};
use abreast_net::groups::OFFSETS_TOPIC;
use abreast_net::hello::Claim;
use abreast_net::{ErrorCode, NetError, Refusal};
use abreast_record::{BatchError, Checked, LeaderEpoch, NodeId, PartitionId};
use abreast_storage::disk::Engine;
use bytes::BytesMut;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::session::{ControlHandle, View};
use super::siblings::Siblings;
use crate::controller::Image;
use crate::groups::Coordinators;
use crate::kafka::Memory;
use crate::replica::{Asked, Fetch, Fetched, Input, Looked, Neighbours, Place, Reply, Room, check_batch};
use crate::replication::Write;

/// No request waits longer, whatever it asks for.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// How long to wait for this node's metadata to show what has just happened.
const CATCH_UP_MILLIS: u32 = 1000;
/// For making a topic that a client needs and has not asked for in so many words.
const CREATION_MILLIS: u32 = 5000;

/// One shard's side of all its clients.
pub(crate) struct Clients {
    pub config: Arc<NodeConfig>,
    pub claim: Claim,
    pub kafka_memory: Rc<Memory>,
    pub(super) control: ControlHandle,
    pub(super) groups: Rc<Coordinators>,
    pub(super) siblings: Siblings,
    neighbours: Rc<Neighbours>,
    engine: Engine,
    shard: usize,
    producers_granted: Cell<u32>,
}

pub(crate) fn wait(millis: u32) -> Duration {
    Duration::from_millis(millis.into()).min(LONGEST_WAIT)
}

pub(super) fn refusal(error: NetError) -> Refusal {
    match error {
        NetError::Refused(refusal) => refusal,
        NetError::Lost(_) => Refusal::new(ErrorCode::NotController, error),
        _ => Refusal::new(ErrorCode::InvalidRequest, error),
    }
}

fn no_controller() -> Refusal {
    let message = "no active controller answered in time; a majority of the controller voters must be running";
    Refusal::new(ErrorCode::RequestTimedOut, message)
}

impl Clients {
    pub(super) fn new(
        config: Arc<NodeConfig>,
        neighbours: Rc<Neighbours>,
        control: ControlHandle,
        engine: Engine,
        (shard, siblings): (usize, Siblings),
    ) -> Rc<Clients> {
        Rc::new(Clients {
            claim: neighbours.upstreams.claim.get(),
            kafka_memory: Memory::new(config.node.kafka_memory_bytes / siblings.len()),
            groups: Coordinators::new(neighbours.clone()),
            producers_granted: Cell::new(0),
            config,
            control,
            siblings,
            neighbours,
            engine,
            shard,
        })
    }

    pub fn image(&self) -> Arc<Image> {
        self.control.view.borrow().image.clone()
    }

    pub fn active_controller(&self) -> Option<NodeId> {
        self.control.active_node()
    }

    /// The node's view once `ready` holds of it, or as it is when the wait is over.
    pub(super) async fn view_when(&self, max_wait: u32, ready: impl FnMut(&View) -> bool) -> Result<View, Refusal> {
        let mut view = self.control.view.clone();
        let _ = timeout(wait(max_wait), view.wait_for(ready)).await;
        let starting = || {
            Refusal::new(ErrorCode::NotController, format!("node {} has not yet reached a controller", self.claim.node))
        };
        Some(view.borrow().clone()).filter(|view| view.image.version > 0).ok_or_else(starting)
    }

    /// Metadata that lists a node, once there is some.
    pub async fn first_image(&self) -> Result<Arc<Image>, Refusal> {
        let lists_a_node = |view: &View| view.image.nodes.values().any(|node| node.is_active());
        Ok(self.view_when(CREATION_MILLIS, lists_a_node).await?.image)
    }

    fn not_held(&self, id: PartitionId) -> Refusal {
        let image = self.image();
        if id.topic <= image.last_topic && !image.topics.contains_key(&id.topic) {
            return Refusal::new(ErrorCode::UnknownTopicOrPartition, "the topic has been deleted");
        }
        Refusal::new(ErrorCode::NotLeaderOrFollower, format!("node {} does not hold the partition", self.claim.node))
    }

    /// Passes an input to a replica, on whichever shard that is.
    pub(super) fn tell(&self, id: PartitionId, input: Input) {
        if self.shard_of(id) != self.shard {
            self.run_on(self.shard_of(id), move |clients| clients.tell(id, input));
        } else if let Some(input) = self.neighbours.tell(id, input) {
            input.refuse(self.not_held(id));
        }
    }

    /// Returns once the batch is on its way to its replica, so that the next can follow it.
    pub async fn write(
        &self,
        id: PartitionId,
        batch: BytesMut,
        acks: Acks,
        timeout: u32,
        waiter: Reply<api::Produced>,
    ) {
        if let Err(refusal) = self.check_writable(id) {
            return waiter(Err(refusal));
        }
        let error = match check_batch(batch).await {
            Ok((Checked { header, keyless }, bytes)) => {
                let deadline = Instant::now() + wait(timeout);
                return self.tell(id, Input::Write(Write { header, keyless, bytes, acks, deadline, waiter }));
            }
            Err(error) => error,
        };
        let code = match error {
            BatchError::Crc { .. } | BatchError::Version(3..) => ErrorCode::CorruptMessage,
            BatchError::AppendTime => ErrorCode::InvalidTimestamp,
            _ => ErrorCode::InvalidRecord,
        };
        waiter(Err(Refusal::new(code, error)));
    }

    /// Waits until the disk of the partition's shard has caught up enough to take more.
    pub async fn disk_room(&self, id: PartitionId) {
        if self.shard_of(id) == self.shard {
            return self.neighbours.store.room().await;
        }
        let wait_there = async |clients: Rc<Clients>| {
            clients.neighbours.store.room().await;
            Ok(())
        };
        let _ = self.ask_shard(self.shard_of(id), wait_there).await;
    }

    pub fn look(&self, id: PartitionId, place: Place) -> Asked<Looked> {
        Asked::by(|reply| self.tell(id, Input::Look(place, reply)))
    }

    /// What is committed now. The caller bounds the memory that it takes.
    pub fn read(&self, id: PartitionId, place: Place, max_bytes: usize) -> Asked<Fetched> {
        let (room, deadline) = (Room::default(), Instant::now());
        Asked::by(|reply| self.tell(id, Input::Fetch(Fetch { place, max_bytes, deadline, room, taken: None, reply })))
    }

    pub fn find_offset(
        &self,
        id: PartitionId,
        believed: Option<LeaderEpoch>,
        query: OffsetQuery,
    ) -> Asked<api::FoundOffset> {
        Asked::by(|reply| self.tell(id, Input::FindOffset { believed, query, reply }))
    }

    pub fn delete_records(&self, request: api::DeleteRecords) -> Asked<api::RecordsDeleted> {
        let (before, deadline) = (request.before, Instant::now() + wait(request.timeout));
        Asked::by(|reply| self.tell(request.partition, Input::DeleteRecords { before, deadline, reply }))
    }

    /// Of this shard's replicas.
    pub async fn log_states(&self, request: api::GetLogStates) -> Result<api::LogStates, Refusal> {
        let asked = request.partitions.into_iter().map(|id| {
            let (reply, state) = oneshot::channel();
            self.neighbours.tell(id, Input::Describe(reply));
            state
        });
        Ok(api::LogStates { logs: futures_util::future::join_all(asked).await.into_iter().flatten().collect() })
    }

    pub async fn administer(&self, mut request: api::Administer) -> Result<api::Administered, Refusal> {
        super::groups::guard_offsets_topic(&self.image(), &mut request.change)?;
        let call = self.control.call(async |caller| caller.call(&request).await);
        let done = timeout(wait(request.timeout), call).await.map_err(|_| no_controller())?.map_err(refusal)?;
        let _ = self.view_when(CATCH_UP_MILLIS, |view| view.image.version >= done.version).await;
        Ok(done)
    }

    /// Makes a topic with the cluster's defaults, if the settings allow that, and waits for the metadata to show it.
    pub async fn create_automatically(&self, name: &str) -> Result<(), Refusal> {
        let settings = self.image().cluster_settings();
        let (partitions, replication_factor) = match name {
            OFFSETS_TOPIC => (Some(settings.offsets_partitions), Some(settings.offsets_replication_factor)),
            _ if settings.auto_create_topics => (None, None),
            _ => return Ok(()),
        };
        let (assignment, settings) = Default::default();
        let change =
            AdminChange::CreateTopic { name: name.into(), partitions, replication_factor, assignment, settings };
        let request = api::Administer { token: fastrand::u64(..), timeout: CREATION_MILLIS, dry_run: false, change };
        match self.administer(request).await {
            Err(refusal) if refusal.code() == ErrorCode::RequestTimedOut => {
                Err(Refusal::new(ErrorCode::LeaderNotAvailable, refusal.message))
            }
            Err(refusal) if refusal.code() != ErrorCode::TopicAlreadyExists => Err(refusal),
            _ => self.view_when(CATCH_UP_MILLIS, |view| view.image.topic_named(name).is_some()).await.map(drop),
        }
    }

    pub fn new_producer(&self) -> Result<api::ProducerGranted, Refusal> {
        let (view, serial) = (self.control.view.borrow(), self.producers_granted.get());
        let registered = view.epoch.and_then(|_| view.image.nodes.get(&self.claim.node));
        let none_left =
            || Refusal::new(ErrorCode::NotController, format!("node {} has no producer ids to give", self.claim.node));
        let id = registered.and_then(|node| node.producer_id(self.shard as u8, serial)).ok_or_else(none_left)?;
        self.producers_granted.set(serial + 1);
        Ok(api::ProducerGranted { id })
    }

    pub(super) fn status(&self) -> api::NodeStatus {
        let view = self.control.view.borrow();
        let serving = view.epoch.is_some() && view.image.is_active(self.claim.node);
        api::NodeStatus {
            node: self.claim.node,
            serving,
            voting: *self.control.voting.borrow(),
            version: env!("CARGO_PKG_VERSION").into(),
            disk_engine: self.engine.name().into(),
        }
    }
}
