//! Handing work to another shard of the same node. A native client goes to the right shard by itself, but a Kafka
//! connection may ask about any partition of the node, and HTTP asks every shard.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use abreast_record::PartitionId;
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::Broker;
use crate::metadata::NodeInfo;

type Job = Box<dyn FnOnce(&Rc<Broker>) + Send>;

/// A job that starts `work` as a task.
fn spawning(work: impl AsyncFnOnce(Rc<Broker>) + Send + 'static) -> impl FnOnce(&Rc<Broker>) + Send + 'static {
    |broker| drop(spawn_local(work(broker.clone()).boxed_local()))
}

/// The sending ends of the job queues of all the node's shards.
///
/// The queues have no limit of their own, because each connection has only a limited number of requests in flight.
#[derive(Clone)]
pub struct ShardSenders(Vec<mpsc::UnboundedSender<Job>>);

/// The receiving end of one shard's job queue.
pub struct JobQueue(mpsc::UnboundedReceiver<Job>);

impl ShardSenders {
    pub fn new(shards: usize) -> (ShardSenders, Vec<JobQueue>) {
        let (senders, queues): (_, Vec<_>) = (0..shards).map(|_| mpsc::unbounded_channel()).unzip();
        (ShardSenders(senders), queues.into_iter().map(JobQueue).collect())
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn shard_of(&self, id: PartitionId) -> usize {
        NodeInfo::shard_of(id, self.count())
    }

    /// Runs `job` on a shard's thread. Jobs from one thread to one shard run in the order in which they were sent.
    pub(super) fn send(&self, shard: usize, job: impl FnOnce(&Rc<Broker>) + Send + 'static) {
        let _ = self.0[shard].send(Box::new(job));
    }

    /// Starts `work` as a task on a shard's thread.
    pub(super) fn spawn(&self, shard: usize, work: impl AsyncFnOnce(Rc<Broker>) + Send + 'static) {
        self.send(shard, spawning(work));
    }
}

/// One shard's jobs for the other shards. They are sent once the running task yields, with one message for each shard.
/// So a request with many partitions wakes each shard once. Jobs for one shard keep their order.
pub(super) struct Outbox {
    senders: ShardSenders,
    jobs: RefCell<BTreeMap<usize, Vec<Job>>>,
}

impl Outbox {
    pub fn new(senders: ShardSenders) -> Rc<Outbox> {
        Rc::new(Outbox { senders, jobs: RefCell::default() })
    }

    /// Runs `job` on a shard's thread.
    pub fn send(self: &Rc<Self>, shard: usize, job: impl FnOnce(&Rc<Broker>) + Send + 'static) {
        if self.jobs.borrow().is_empty() {
            let outbox = self.clone();
            spawn_local(async move {
                for (shard, jobs) in outbox.jobs.take() {
                    outbox.senders.send(shard, |broker| jobs.into_iter().for_each(|job| job(broker)));
                }
            });
        }
        self.jobs.borrow_mut().entry(shard).or_default().push(Box::new(job));
    }

    /// Starts `work` as a task on a shard's thread.
    pub fn spawn(self: &Rc<Self>, shard: usize, work: impl AsyncFnOnce(Rc<Broker>) + Send + 'static) {
        self.send(shard, spawning(work));
    }
}

impl JobQueue {
    /// Runs for the life of the shard.
    pub async fn run(mut self, broker: Rc<Broker>) {
        while let Some(job) = self.0.recv().await {
            job(&broker);
        }
    }
}
