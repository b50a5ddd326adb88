//! Watches a topic's metadata. A long-poll request for newer metadata is kept open on a few nodes. So the client learns
//! of an election as soon as it is committed, and does not depend on the node that failed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use abreast_net::api::{GetMetadata, Metadata, NodeMetadata, TopicMetadata};
use abreast_net::consuming::nearest_replica;
use abreast_record::{LeaderEpoch, NodeId, PartitionId};
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use crate::cluster::{Cluster, Fanout, next_delay, retry_backoff};
use crate::streams::{Target, lock};
use crate::{Error, ErrorCode};

const METADATA_MAX_WAIT_MILLIS: u32 = 10_000;
const WATCH_FANOUT: Fanout = Fanout { initial: 3, hedge_delay: Duration::from_secs(15) };

/// One version of a topic's metadata, with the nodes at that version.
pub(crate) struct TopicView {
    pub name: Arc<str>,
    version: u64,
    topic: Result<TopicMetadata, Error>,
    nodes: Vec<NodeMetadata>,
}

/// Holds the newest [`TopicView`], and wakes its owner when the topic or the nodes change.
pub(crate) type TopicWatch = watch::Receiver<Arc<TopicView>>;

/// Where to send a partition's requests. For a consumer with a rack, that may be a follower.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub target: Target,
}

pub(crate) fn shard_target(nodes: &[NodeMetadata], (node, shard): (NodeId, u16)) -> Option<Target> {
    Target::shard_of(nodes.iter().find(|known| known.id == node)?, shard)
}

pub(crate) fn no_such_topic(name: &str) -> Error {
    Error::refused(ErrorCode::UnknownTopicOrPartition, format!("there is no topic {name:?}"))
}

/// Takes the topic out of the reply to a metadata request for only that topic.
pub(crate) fn take_topic(metadata: &mut Metadata, name: &str) -> Result<TopicMetadata, Error> {
    if !metadata.denied.is_empty() {
        let message = format!("this user is not allowed Describe on topic {name:?}");
        return Err(Error::refused(ErrorCode::TopicAuthorizationFailed, message));
    }
    metadata.topics.pop().filter(|topic| !topic.partitions.is_empty()).ok_or_else(|| no_such_topic(name))
}

impl TopicView {
    fn new(name: Arc<str>, mut metadata: Metadata) -> Arc<TopicView> {
        let topic = take_topic(&mut metadata, &name);
        Arc::new(TopicView { name, version: metadata.version, topic, nodes: metadata.nodes })
    }

    pub fn topic(&self) -> Result<&TopicMetadata, Error> {
        self.topic.as_ref().map_err(Clone::clone)
    }

    pub fn check_partition(&self, index: u32) -> Result<(), Error> {
        let count = self.topic()?.partitions.len();
        let missing = || format!("topic {:?} has no partition {index}; it has 0 to {}", self.name, count - 1);
        if (index as usize) < count {
            Ok(())
        } else {
            Err(Error::refused(ErrorCode::UnknownTopicOrPartition, missing()))
        }
    }

    pub fn leader(&self, index: u32) -> Result<Route, Error> {
        self.nearest(index, None)
    }

    /// The route to the leader, unless the leader is outside `rack` and an in-sync follower is inside it.
    pub fn nearest(&self, index: u32, rack: Option<&str>) -> Result<Route, Error> {
        self.check_partition(index)?;
        let topic = self.topic()?;
        let state = &topic.partitions[index as usize];
        let is_in_rack =
            |id| rack.is_some() && self.nodes.iter().any(|node| node.id == id && node.rack.as_deref() == rack);
        let nearest = nearest_replica(state.leader, &state.isr, is_in_rack);
        let replica = state.replicas.iter().find(|&&(node, _)| Some(node) == nearest);
        let offline = || {
            Error::refused(
                ErrorCode::LeaderNotAvailable,
                "the partition is offline until a replica that holds all its records is back",
            )
        };
        let target = replica.and_then(|&replica| shard_target(&self.nodes, replica)).ok_or_else(offline)?;
        Ok(Route { partition: PartitionId { topic: topic.id, index }, epoch: state.leader_epoch, target })
    }
}

/// Resolves when the route to the partition's leader differs from `known`. Never resolves if the watch has ended.
pub(crate) async fn leader_change(view: &mut TopicWatch, index: u32, known: Option<&Route>) {
    nearest_change(view, index, None, known).await;
}

/// Like [`leader_change`], for the replica that [`TopicView::nearest`] chooses.
pub(crate) async fn nearest_change(view: &mut TopicWatch, index: u32, rack: Option<&str>, known: Option<&Route>) {
    if view.wait_for(|view| view.nearest(index, rack).ok().as_ref() != known).await.is_err() {
        std::future::pending().await
    }
}

/// The watched topics, by name. Each has one background task.
#[derive(Default)]
pub(crate) struct Watchers(Mutex<FxHashMap<Arc<str>, watch::Sender<Arc<TopicView>>>>);

impl Cluster {
    /// Starts watching a topic, and fails if the topic does not exist now. The background task runs for as long as any
    /// [`TopicWatch`] of the topic exists.
    pub async fn watch(self: &Arc<Self>, name: &str) -> Result<TopicWatch, Error> {
        let view = TopicView::new(name.into(), self.metadata(Some(vec![name.to_owned()])).await?);
        view.topic()?;
        let mut watchers = lock(&self.watchers.0);
        if let Some(sender) = watchers.get(name) {
            publish(sender, view);
            return Ok(sender.subscribe());
        }
        let (sender, receiver) = watch::channel(view.clone());
        watchers.insert(view.name.clone(), sender.clone());
        tokio::spawn(self.clone().watch_loop(view.name.clone(), sender));
        Ok(receiver)
    }

    async fn watch_loop(self: Arc<Self>, name: Arc<str>, sender: watch::Sender<Arc<TopicView>>) {
        let mut backoff = retry_backoff();
        loop {
            let min_version = sender.borrow().version + 1;
            let request =
                GetMetadata { topics: Some(vec![name.to_string()]), min_version, max_wait: METADATA_MAX_WAIT_MILLIS };
            tokio::select! {
                reply = self.try_nodes(&request, WATCH_FANOUT, |metadata| self.update_nodes(metadata)) => match reply {
                    Ok(metadata) => {
                        backoff = retry_backoff();
                        publish(&sender, TopicView::new(name.clone(), metadata));
                    }
                    Err(_) => tokio::time::sleep(next_delay(&mut backoff)).await,
                },
                () = sender.closed() => {
                    let mut watchers = lock(&self.watchers.0);
                    if sender.is_closed() {
                        watchers.remove(&name);
                        return;
                    }
                }
            }
        }
    }
}

fn publish(sender: &watch::Sender<Arc<TopicView>>, view: Arc<TopicView>) {
    sender.send_if_modified(|current| {
        let differs = view.version > current.version && (view.topic != current.topic || view.nodes != current.nodes);
        if view.version > current.version {
            *current = view;
        }
        differs
    });
}
