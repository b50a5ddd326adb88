//! Recovering a shard's logs at start-up, and from then on starting, configuring and removing its replicas as the
//! metadata changes.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use abreast_net::hello::NodeIdentity;
use abreast_record::{NodeEpoch, NodeId, Offset, PartitionId};
use futures_util::future::try_join_all;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::task::spawn_local;

use super::actor::{RecoveredReplica, Setup};
use super::{ReplicaHandle, ReplicaManager};
use crate::metadata::{Image, NodeInfo};
use crate::replication::{Assignment, Policy};

/// Where each of some logs ends.
pub type LogEnds = Vec<(PartitionId, Offset)>;

/// What recovery found out about one log.
pub struct FoundLog {
    pub end: Offset,
    pub damaged: bool,
    /// The log acknowledged only synced records, and had no torn tail. So a crash cannot have lost an acked record.
    pub intact: bool,
}

/// How far the recovery of the whole node has got, for `/health`.
pub struct RecoveryProgress {
    pub logs_found: AtomicUsize,
    pub logs_recovered: AtomicUsize,
    shards_recovering: AtomicUsize,
}

impl RecoveryProgress {
    pub fn new(shards: usize) -> RecoveryProgress {
        RecoveryProgress { logs_found: 0.into(), logs_recovered: 0.into(), shards_recovering: shards.into() }
    }

    pub fn is_done(&self) -> bool {
        self.shards_recovering.load(Relaxed) == 0
    }
}

/// Decides which replicas one shard runs. It owns the logs that have no running replica.
///
/// Call [`recover`](Self::recover) once, then [`apply`](Self::apply) with each new image, and last
/// [`close`](Self::close).
pub struct ReplicaLifecycle {
    shard: usize,
    shard_count: usize,
    manager: Rc<ReplicaManager>,
    /// Logs that were found on disk, and that the metadata has not mentioned yet.
    unassigned: FxHashMap<PartitionId, (ReplicaHandle, RecoveredReplica)>,
    /// Logs that are being deleted. If such a partition is assigned here again, its new log waits for the deletion.
    removing: FxHashMap<PartitionId, oneshot::Receiver<()>>,
    applied: Arc<Image>,
}

impl ReplicaLifecycle {
    pub fn new(manager: Rc<ReplicaManager>, shard: usize, shard_count: usize) -> ReplicaLifecycle {
        ReplicaLifecycle {
            shard,
            shard_count,
            manager,
            unassigned: FxHashMap::default(),
            removing: FxHashMap::default(),
            applied: Arc::default(),
        }
    }

    fn belongs_here(&self, id: PartitionId) -> bool {
        NodeInfo::shard_of(id, self.shard_count) == self.shard
    }

    pub async fn recover(&mut self, progress: &RecoveryProgress) -> anyhow::Result<Vec<(PartitionId, FoundLog)>> {
        let store = &self.manager.store;
        let logs = store.logs(|id| self.belongs_here(id)).await?;
        progress.logs_found.fetch_add(logs.len(), Relaxed);
        let opening = logs.into_iter().map(async |id| {
            let (handle, opening) = RecoveredReplica::open(store, id);
            let replica = opening.await?;
            progress.logs_recovered.fetch_add(1, Relaxed);
            anyhow::Ok((id, (handle, replica)))
        });
        self.unassigned = try_join_all(opening).await?.into_iter().collect();
        progress.shards_recovering.fetch_sub(1, Relaxed);
        let found = self.unassigned.iter().map(|(&id, (_, RecoveredReplica { recovered, .. }))| {
            if let Some(damage) = &recovered.damage {
                tracing::error!(topic_id = id.topic.0, partition = id.index, "{damage}");
            }
            let log = FoundLog {
                end: recovered.log_metadata.end,
                damaged: recovered.damage.is_some(),
                intact: recovered.strict && !recovered.torn,
            };
            (id, log)
        });
        Ok(found.collect())
    }

    /// Starts, configures and removes replicas, wherever `image` differs from the image that was applied before.
    /// `image` must show this process's registration, which has `epoch`.
    pub fn apply(&mut self, image: &Arc<Image>, epoch: NodeEpoch) {
        self.manager.follower_links.identity.update(|identity| NodeIdentity { epoch, ..identity });
        let old = std::mem::replace(&mut self.applied, image.clone());
        let node_ids = old.nodes.keys().chain(image.nodes.keys());
        let changed_nodes: FxHashSet<NodeId> = match Arc::ptr_eq(&old.nodes, &image.nodes) {
            true => FxHashSet::default(),
            false => node_ids.copied().filter(|id| old.nodes.get(id) != image.nodes.get(id)).collect(),
        };
        let affects_all =
            old.level != image.level || old.settings != image.settings || old.file_settings != image.file_settings;
        let me = self.manager.node;
        let cluster_settings = image.cluster_settings();
        if self.shard == 0 {
            let [sending, receiving] = image.move_send_and_receive_rates(Some(me));
            self.manager.throttles.sending.set_rate(sending);
            self.manager.throttles.receiving.set_rate(receiving);
        }
        self.removing.retain(|_, removed| removed.try_recv() == Err(TryRecvError::Empty));
        for topic in image.topics.values() {
            let before = old.topics.get(&topic.id).filter(|before| !affects_all && before.overrides == topic.overrides);
            let before = before.filter(|_| old.is_mirrored(topic.id) == image.is_mirrored(topic.id));
            let mut settings = None;
            for (id, state) in topic.all_partitions() {
                let old_state = before.and_then(|before| before.partitions.get(id.index as usize));
                // A replica looks only at the nodes of its own partition.
                let is_unchanged = old_state.is_some_and(|old| Arc::ptr_eq(old, state))
                    && !state.replicas.iter().any(|node| changed_nodes.contains(node));
                if is_unchanged || !self.belongs_here(id) {
                    continue;
                }
                if !state.replicas.contains(&me) {
                    // A move that the recovered metadata lacks may have left the only copy here.
                    if !(self.unassigned.contains_key(&id) && image.may_lack_changes_to(id.topic)) {
                        self.remove(id);
                    } else if old_state.is_none() {
                        tracing::warn!(
                            "the log `{}-{}` of the topic {:?} is not assigned to this node, and is kept because the quorum \
                             was recovered",
                            id.topic,
                            id.index,
                            topic.name
                        );
                    }
                    continue;
                }
                let settings = settings.get_or_insert_with(|| Arc::new(image.topic_settings(&topic.overrides))).clone();
                let policy = Policy {
                    is_mirrored: image.is_mirrored(topic.id),
                    ..Policy::new(&cluster_settings, &settings, image.level)
                };
                let assignment = Assignment { state: state.clone(), nodes: image.nodes.clone(), policy };
                let setup = Setup { topic: topic.name.clone(), assignment, settings };
                match self.manager.replica(id) {
                    Some(replica) => replica.configure(setup),
                    None => self.start(id, setup),
                }
            }
        }
        let deleted: Vec<_> = {
            let running = self.manager.replicas.borrow();
            running.keys().chain(self.unassigned.keys()).copied().filter(|id| image.is_deleted(id.topic)).collect()
        };
        deleted.into_iter().for_each(|id| self.remove(id));
    }

    /// Has every replica delete the records that its topic no longer keeps.
    pub fn apply_retention(&self) {
        self.manager.replicas.borrow().values().for_each(ReplicaHandle::apply_retention);
    }

    /// Deletes the partition's log, if this shard has one.
    fn remove(&mut self, id: PartitionId) {
        let (done, removed) = oneshot::channel();
        if let Some(replica) = self.manager.replicas.borrow_mut().remove(&id) {
            replica.remove(done);
        } else if let Some((_, replica)) = self.unassigned.remove(&id) {
            spawn_local(async move {
                replica.log.remove().await.unwrap_or_else(|error| crate::fatal(error));
                let _ = done.send(());
            });
        } else {
            return;
        }
        self.removing.insert(id, removed);
    }

    fn start(&mut self, id: PartitionId, setup: Setup) {
        let manager = self.manager.clone();
        let handle = match self.unassigned.remove(&id) {
            Some((handle, replica)) => {
                replica.start(manager, id, setup);
                handle
            }
            None => {
                let (handle, opening) = RecoveredReplica::open(&manager.store, id);
                let earlier_removal = self.removing.remove(&id);
                spawn_local(async move {
                    if let Some(removed) = earlier_removal {
                        let _ = removed.await;
                    }
                    opening.await.unwrap_or_else(|error| crate::fatal(error)).start(manager, id, setup)
                });
                handle
            }
        };
        self.manager.replicas.borrow_mut().insert(id, handle);
    }

    /// Returns once every log is synced and closed.
    pub async fn close(&mut self) -> anyhow::Result<LogEnds> {
        let closing: Vec<_> =
            self.manager.replicas.take().into_iter().map(|(id, replica)| (id, replica.close())).collect();
        let mut ends = LogEnds::new();
        for (id, closed) in closing {
            ends.push((id, closed.await?));
        }
        ends.extend(self.unassigned.iter().map(|(&id, (_, replica))| (id, replica.recovered.log_metadata.end)));
        Ok(ends)
    }
}
