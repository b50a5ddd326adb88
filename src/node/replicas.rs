//! A shard's set of replicas: recovered from disk, and then kept in line with the metadata.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use abreast_net::hello::Claim;
use abreast_record::{Offset, PartitionId};
use actix::Addr;
use futures_util::future::{join_all, try_join_all};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::task::spawn_local;

use super::Clients;
use super::commons::Life;
use super::control::{ControlHandle, View};
use crate::controller::{Image, NodeInfo};
use crate::groups::Coordinators;
use crate::replica::{Dormant, Input, Neighbours, ReplicaActor, Setup};
use crate::replication::{Assignment, Policy};

pub(super) type LogEnds = Vec<(PartitionId, Offset)>;

/// A log, as it was found at start-up.
pub(super) struct Found {
    pub end: Offset,
    pub damaged: bool,
    /// It acknowledged only what was synced, and nothing had to be cut.
    pub intact: bool,
}

pub(super) struct Replicas {
    index: usize,
    count: usize,
    neighbours: Rc<Neighbours>,
    groups: Rc<Coordinators>,
    /// Logs found on disk that the metadata has not yet spoken of.
    dormant: FxHashMap<PartitionId, (Addr<ReplicaActor>, Dormant)>,
    /// Logs that are being deleted. One that is wanted again is opened only after that.
    removing: FxHashMap<PartitionId, oneshot::Receiver<()>>,
    applied: Option<Arc<Image>>,
}

impl Replicas {
    pub fn new(clients: &Clients) -> Replicas {
        Replicas {
            index: clients.shard,
            count: clients.shard_count(),
            neighbours: clients.neighbours.clone(),
            groups: clients.groups.clone(),
            dormant: FxHashMap::default(),
            removing: FxHashMap::default(),
            applied: None,
        }
    }

    fn is_mine(&self, id: PartitionId) -> bool {
        NodeInfo::shard_of(id, self.count) == self.index
    }

    pub async fn recover(&mut self, life: &Life) -> anyhow::Result<Vec<(PartitionId, Found)>> {
        let store = &self.neighbours.store;
        let logs = store.logs(|id| self.is_mine(id)).await?;
        life.logs_found.add(logs.len());
        let opening = logs.into_iter().map(async |id| {
            let (address, opening) = Dormant::open(store, id);
            opening.await.inspect(|_| life.logs_recovered.add(1)).map(|dormant| (id, (address, dormant)))
        });
        self.dormant = try_join_all(opening).await?.into_iter().collect();
        life.shards_recovering.fetch_sub(1, Relaxed);
        let found = self.dormant.iter().map(|(&id, (_, Dormant { recovered, .. }))| {
            if let Some(damage) = &recovered.damage {
                tracing::error!("{damage}");
            }
            (
                id,
                Found {
                    end: recovered.log_metadata.end,
                    damaged: recovered.damage.is_some(),
                    intact: recovered.strict && !recovered.torn,
                },
            )
        });
        Ok(found.collect())
    }

    pub async fn follow(&mut self, mut control: ControlHandle) {
        let mut last_retention = tokio::time::Instant::now();
        loop {
            let View { image, epoch } = control.view.borrow_and_update().clone();
            let retention_due = last_retention + image.cluster_settings().retention_interval;
            if let Some(epoch) = epoch {
                self.neighbours.upstreams.claim.update(|claim| Claim { epoch, ..claim });
                self.apply(image);
            }
            tokio::select! {
                changed = control.view.changed() => if changed.is_err() { return },
                () = tokio::time::sleep_until(retention_due) => {
                    last_retention = tokio::time::Instant::now();
                    self.neighbours.replicas.borrow().values().for_each(|replica| replica.do_send(Input::ApplyRetention));
                }
            }
        }
    }

    /// Starts, updates and removes replicas, going by what differs from the image applied before.
    fn apply(&mut self, image: Arc<Image>) {
        let old = self.applied.replace(image.clone()).unwrap_or_default();
        let all_changed = !Arc::ptr_eq(&old.nodes, &image.nodes)
            || old.settings != image.settings
            || old.file_settings != image.file_settings;
        let (me, cluster) = (self.neighbours.me, image.cluster_settings());
        if self.index == 0 {
            let [sending, receiving] = image.move_rates(Some(me));
            self.neighbours.throttles.sending.set_rate(sending);
            self.neighbours.throttles.receiving.set_rate(receiving);
        }
        self.removing.retain(|_, removed| removed.try_recv() == Err(TryRecvError::Empty));
        for topic in image.topics.values() {
            let before = old.topics.get(&topic.id).filter(|before| !all_changed && before.overrides == topic.overrides);
            let mut settings = None;
            for (id, state) in topic.each_partition() {
                let unchanged = before
                    .and_then(|before| before.partitions.get(id.index as usize))
                    .is_some_and(|old| Arc::ptr_eq(old, state));
                if unchanged || !self.is_mine(id) {
                    continue;
                }
                if !state.replicas.contains(&me) {
                    self.remove(id);
                    continue;
                }
                let settings = settings.get_or_insert_with(|| Arc::new(image.topic_settings(&topic.overrides))).clone();
                let policy = Policy::new(&cluster, &settings);
                let setup = Setup {
                    assignment: Assignment { state: state.clone(), nodes: image.nodes.clone(), policy },
                    settings,
                };
                if let Some(Input::Setup(setup)) = self.neighbours.tell(id, Input::Setup(setup)) {
                    self.start(id, setup);
                }
            }
        }
        // A topic id that the metadata has yet to give out is no proof of a deletion.
        let is_gone = |id: &PartitionId| id.topic <= image.last_topic && !image.topics.contains_key(&id.topic);
        let gone: Vec<_> =
            self.neighbours.replicas.borrow().keys().chain(self.dormant.keys()).copied().filter(is_gone).collect();
        gone.into_iter().for_each(|id| self.remove(id));
        self.groups.apply(image, cluster);
    }

    /// Deletes the log, if this shard has one.
    fn remove(&mut self, id: PartitionId) {
        let (done, removed) = oneshot::channel();
        if let Some(replica) = self.neighbours.replicas.borrow_mut().remove(&id) {
            replica.do_send(Input::Remove(done));
        } else if let Some((_, dormant)) = self.dormant.remove(&id) {
            spawn_local(async move {
                dormant.log.remove().await.unwrap_or_else(|error| crate::fatal(error));
                let _ = done.send(());
            });
        } else {
            return;
        }
        self.removing.insert(id, removed);
    }

    fn start(&mut self, id: PartitionId, setup: Setup) {
        let neighbours = self.neighbours.clone();
        let address = match self.dormant.remove(&id) {
            Some((address, dormant)) => {
                dormant.start(neighbours, id, setup);
                address
            }
            None => {
                let ((address, opening), removed) = (Dormant::open(&neighbours.store, id), self.removing.remove(&id));
                spawn_local(async move {
                    if let Some(removed) = removed {
                        let _ = removed.await;
                    }
                    opening.await.unwrap_or_else(|error| crate::fatal(error)).start(neighbours, id, setup)
                });
                address
            }
        };
        self.neighbours.replicas.borrow_mut().insert(id, address);
    }

    pub async fn close(&mut self) -> anyhow::Result<LogEnds> {
        self.groups.close();
        let closing = self.neighbours.replicas.take().into_iter().map(|(id, replica)| {
            let (done, closed) = oneshot::channel();
            replica.do_send(Input::Close(done));
            async move { closed.await.map(|end| (id, end)) }
        });
        let mut ends: LogEnds = join_all(closing).await.into_iter().collect::<Result<_, _>>()?;
        ends.extend(self.dormant.iter().map(|(&id, (_, dormant))| (id, dormant.recovered.log_metadata.end)));
        Ok(ends)
    }
}
