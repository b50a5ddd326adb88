//! Following a topic's leaders. A request for newer metadata is kept parked on a few nodes, so news of an election
//! arrives as soon as it is committed, and does not depend on the node that failed.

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

const PARKED_MILLIS: u32 = 10_000;
const WATCHING: Fanout = Fanout { at_once: 3, then_every: Duration::from_secs(15) };

pub(crate) struct TopicView {
    pub name: Arc<str>,
    version: u64,
    topic: Result<TopicMetadata, Error>,
    nodes: Vec<NodeMetadata>,
}

pub(crate) type TopicWatch = watch::Receiver<Arc<TopicView>>;

/// Where to send a partition's requests. For a consumer with a rack, that may be a follower.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Leader {
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub target: Target,
}

pub(crate) fn shard_target(nodes: &[NodeMetadata], (node, shard): (NodeId, u16)) -> Option<Target> {
    let node = nodes.iter().find(|known| known.id == node)?;
    Some(Target { address: node.shards.get(usize::from(shard))?.as_str().into(), epoch: Some(node.epoch) })
}

pub(crate) fn no_such_topic(name: &str) -> Error {
    Error::refused(ErrorCode::UnknownTopicOrPartition, format!("there is no topic {name:?}"))
}

/// From metadata that was asked for about this one topic.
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

    pub fn leader(&self, index: u32) -> Result<Leader, Error> {
        self.nearest(index, None)
    }

    /// The leader, unless it is outside `rack` and an in-sync follower is inside.
    pub fn nearest(&self, index: u32, rack: Option<&str>) -> Result<Leader, Error> {
        self.check_partition(index)?;
        let topic = self.topic()?;
        let state = &topic.partitions[index as usize];
        let is_near =
            |id| rack.is_some() && self.nodes.iter().any(|node| node.id == id && node.rack.as_deref() == rack);
        let nearest = nearest_replica(state.leader, &state.isr, is_near);
        let replica = state.replicas.iter().find(|&&(node, _)| Some(node) == nearest);
        let offline = || {
            Error::refused(
                ErrorCode::LeaderNotAvailable,
                "the partition is offline, until a replica that holds all its records is back",
            )
        };
        let target = replica.and_then(|&replica| shard_target(&self.nodes, replica)).ok_or_else(offline)?;
        Ok(Leader { partition: PartitionId { topic: topic.id, index }, epoch: state.leader_epoch, target })
    }
}

/// Ends when the partition's leader is no longer `known`, and never if nobody is left to say.
pub(crate) async fn leader_change(view: &mut TopicWatch, index: u32, known: Option<&Leader>) {
    nearest_change(view, index, None, known).await;
}

pub(crate) async fn nearest_change(view: &mut TopicWatch, index: u32, rack: Option<&str>, known: Option<&Leader>) {
    if view.wait_for(|view| view.nearest(index, rack).ok().as_ref() != known).await.is_err() {
        std::future::pending().await
    }
}

#[derive(Default)]
pub(crate) struct Watchers(Mutex<FxHashMap<Arc<str>, watch::Sender<Arc<TopicView>>>>);

impl Cluster {
    /// Fails if the topic does not exist now. It is followed for as long as anyone holds the watch.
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
        tokio::spawn(self.clone().follow(view.name.clone(), sender));
        Ok(receiver)
    }

    async fn follow(self: Arc<Self>, name: Arc<str>, sender: watch::Sender<Arc<TopicView>>) {
        let mut backoff = retry_backoff();
        loop {
            let min_version = sender.borrow().version + 1;
            let request = GetMetadata { topics: Some(vec![name.to_string()]), min_version, max_wait: PARKED_MILLIS };
            tokio::select! {
                reply = self.ask_once(&request, WATCHING, |metadata| self.learn(metadata)) => match reply {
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
