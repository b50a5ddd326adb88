//! Handing work to another of the node's shards. A native client goes to the right shard by itself, but a Kafka
//! connection may ask about any partition of the node.

use std::rc::Rc;

use abreast_record::PartitionId;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::Clients;
use crate::controller::NodeInfo;

/// What waits here is bounded by the connections that it is for: each has only so many requests in flight.
pub(super) type Job = Box<dyn FnOnce(&Rc<Clients>) + Send>;
pub(super) type Siblings = Vec<mpsc::UnboundedSender<Job>>;

impl Clients {
    pub(super) async fn work(self: Rc<Self>, mut jobs: mpsc::UnboundedReceiver<Job>) {
        while let Some(job) = jobs.recv().await {
            job(&self);
        }
    }

    pub fn shard_count(&self) -> usize {
        self.siblings.len()
    }

    pub fn shard_of(&self, id: PartitionId) -> usize {
        NodeInfo::shard_of(id, self.shard_count())
    }

    /// Jobs from one shard to another keep their order.
    pub(super) fn run_on(&self, shard: usize, job: impl FnOnce(&Rc<Clients>) + Send + 'static) {
        let _ = self.siblings[shard].send(Box::new(job));
    }

    pub fn spawn_on(&self, shard: usize, work: impl AsyncFnOnce(Rc<Clients>) + Send + 'static) {
        self.run_on(shard, |clients| {
            let clients = clients.clone();
            spawn_local(async move { work(clients).await });
        });
    }
}
