//! Carries requests between transaction coordinators and the leaders of partitions, whichever nodes those are on.
//!
//! A leader asks a coordinator to verify a transaction, and a coordinator asks leaders to write its markers. A request
//! is given up and sent again as soon as its partition has a new leader, so a frozen node delays it only until then.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_net::coordination::{MarkerWritten, TransactionVerified, VerifyTransaction, WriteMarker};
use abreast_net::rpc::Request;
use abreast_net::{ErrorCode, NetError, Refusal};
use abreast_record::{LeaderEpoch, Marker, NodeId, PartitionId, TransactionOutcome};
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{Broker, ClientSession};
use crate::access::grant::NodeGrant;
use crate::coordinator::TaskQueue;
use crate::metadata::{Image, NodeInfo};
use crate::replica::{PendingVerification, ReplyFuture, VerificationQueue};
use crate::replication::{Backoff, TransactionVersion, Verification, Verified};
use crate::transactions::{self, MarkerTask, TransactionRequest};

/// If a verification takes longer, the producer is told to try again.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(3);
/// The limit on one shard's verifications that are under way.
const MAX_VERIFICATIONS: usize = 10_000;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(2);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A request that a node sends to the leader of a partition, which may be the node itself.
pub trait NodeRequest: Request<Reply: Send + 'static> + Clone + Send + 'static {
    /// Runs on the shard that has the partition.
    fn serve(self, broker: &Broker, grant: NodeGrant) -> impl Future<Output = Result<Self::Reply, Refusal>>;
}

impl NodeRequest for WriteMarker {
    async fn serve(self, broker: &Broker, grant: NodeGrant) -> Result<MarkerWritten, Refusal> {
        let WriteMarker { partition, producer, commits, coordinator_epoch, decided_at } = self;
        let outcome = if commits { TransactionOutcome::Commit } else { TransactionOutcome::Abort };
        let marker = Marker { producer, outcome, coordinator_epoch, decided_at };
        broker.router.write_marker(grant.markers(), partition, marker).await.map(|()| MarkerWritten)
    }
}

impl NodeRequest for VerifyTransaction {
    async fn serve(self, broker: &Broker, grant: NodeGrant) -> Result<TransactionVerified, Refusal> {
        let VerifyTransaction { id, producer, partition, adds } = self;
        let request = match adds {
            true => TransactionRequest::AddForLeader { producer, partition },
            false => TransactionRequest::Verify { producer, partition },
        };
        let status = broker.change_transaction(grant.transaction(&id), request).await?;
        Ok(TransactionVerified { last_decided_at: status.last_decided_at })
    }
}

impl ClientSession {
    /// Only another node may ask for this.
    pub async fn serve_node<R: NodeRequest>(self: Rc<Self>, request: R) -> Result<R::Reply, Refusal> {
        request.serve(&self.broker, self.authorize_node()?).await
    }
}

fn leader_of(image: &Image, partition: PartitionId) -> Option<(NodeId, LeaderEpoch)> {
    let state = image.partition(partition)?;
    Some((state.leader?, state.leader_epoch))
}

impl Broker {
    /// Runs for the life of the shard.
    pub async fn run_verifications(self: Rc<Self>, mut queue: VerificationQueue) {
        let permits = Arc::new(Semaphore::new(MAX_VERIFICATIONS));
        while let Some(PendingVerification { partition, request, reply }) = queue.recv().await {
            let Ok(permit) = permits.clone().try_acquire_owned() else {
                let message = format!("{MAX_VERIFICATIONS} transactions already wait for their coordinators");
                reply(Err(Refusal::new(ErrorCode::NotEnoughReplicas, message)));
                continue;
            };
            let broker = self.clone();
            spawn_local(async move {
                let outcome = timeout(VERIFICATION_TIMEOUT, broker.verify(partition, request)).await;
                drop(permit);
                // Of the errors at which every producer sends its batch again, Kafka uses this one.
                let late = "the coordinator of the batch's transaction did not confirm it in time";
                reply(outcome.unwrap_or_else(|_| Err(Refusal::new(ErrorCode::NotEnoughReplicas, late))));
            });
        }
    }

    /// Asks until the coordinator gives an answer that will not change.
    async fn verify(&self, partition: PartitionId, verification: Verification) -> Result<Verified, Refusal> {
        let Verification { producer, transaction, .. } = verification;
        let adds = transaction.version == TransactionVersion::V2;
        let request = VerifyTransaction { id: transaction.id.to_string(), producer, partition, adds };
        let mut backoff = Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        loop {
            let Some(coordinator) = transactions::partition_of(&self.image(), &transaction.id) else {
                tokio::time::sleep(backoff.next_delay()).await;
                continue;
            };
            match self.call_leader(coordinator, &request, &mut backoff, is_final_verdict).await {
                Some(Ok(TransactionVerified { last_decided_at })) => return Ok(Verified { last_decided_at }),
                Some(Err(refusal)) if refusal.code() == ErrorCode::ProducerFenced => {
                    return Err(Refusal::new(ErrorCode::InvalidProducerEpoch, refusal.message));
                }
                Some(Err(refusal)) => return Err(refusal),
                None => {}
            }
        }
    }

    /// Runs for the life of the shard.
    pub async fn run_marker_tasks(self: Rc<Self>, mut queue: TaskQueue<MarkerTask>) {
        while let Some((coordinator, MarkerTask { id, marker, partitions })) = queue.recv().await {
            for partition in partitions {
                spawn_local(self.clone().deliver_marker(coordinator, id.clone(), marker, partition));
            }
        }
    }

    /// Tries for as long as the coordinator of the partition `coordinator` waits for the marker.
    async fn deliver_marker(
        self: Rc<Self>,
        coordinator: PartitionId,
        id: Arc<str>,
        marker: Marker,
        partition: PartitionId,
    ) {
        let Marker { producer, outcome, coordinator_epoch, decided_at } = marker;
        let commits = outcome == TransactionOutcome::Commit;
        let request = WriteMarker { partition, producer, commits, coordinator_epoch, decided_at };
        // With this error, the partition shows that it already has this decision or a later one.
        let is_final = |code| code == ErrorCode::InvalidProducerEpoch;
        let mut backoff = Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        while !self.image().is_deleted(partition.topic)
            && self.call_leader(partition, &request, &mut backoff, is_final).await.is_none()
        {
            if !self.router.awaits_marker(coordinator, &id, marker, partition) {
                return;
            }
        }
        self.router.on_marker_written(coordinator, &id, marker, partition);
    }

    /// Sends the request once. `None` means that it is time to send it again: the partition has another leader, or the
    /// request has failed with an error that is not final, and the backoff's delay has passed.
    async fn call_leader<R: NodeRequest>(
        &self,
        partition: PartitionId,
        request: &R,
        backoff: &mut Backoff,
        is_final: impl Fn(ErrorCode) -> bool,
    ) -> Option<Result<R::Reply, Refusal>> {
        let image = self.image();
        let leader = leader_of(&image, partition);
        let node = leader.and_then(|(node, _)| image.nodes.get(&node)).cloned();
        drop(image);
        let attempt = async {
            if let Some(node) = &node {
                match self.call_shard(node, NodeInfo::shard_of(partition, node.shards.len()), request).await {
                    Ok(reply) => return Some(Ok(reply)),
                    Err(NetError::Refused(refusal)) if is_final(refusal.code()) => return Some(Err(refusal)),
                    Err(_) => {}
                }
            }
            tokio::time::sleep(backoff.next_delay()).await;
            None
        };
        let mut view = self.controller.view.clone();
        tokio::select! {
            biased;
            outcome = attempt => outcome,
            Ok(_) = view.wait_for(|view| leader_of(&view.image, partition) != leader) => None,
        }
    }

    async fn call_shard<R: NodeRequest>(
        &self,
        node: &NodeInfo,
        shard: usize,
        request: &R,
    ) -> Result<R::Reply, NetError> {
        if node.id != self.node_id() {
            return self.shard_callers.call(node, shard, request).await;
        }
        let request = request.clone();
        let serve = async move |broker: &Broker| request.serve(broker, broker.shared.authorizer.authorize_self()).await;
        // Just after a restart with fewer shards, the metadata may still name a shard that is gone.
        let outcome = match shard.min(self.shard_count() - 1) {
            shard if shard == self.router.shard => serve(self).await,
            shard => {
                ReplyFuture::new(|reply| self.spawn_on_shard(shard, async |broker| reply(serve(&broker).await))).await
            }
        };
        outcome.map_err(NetError::Refused)
    }
}

fn is_final_verdict(code: ErrorCode) -> bool {
    use ErrorCode::*;
    matches!(code, ProducerFenced | InvalidProducerIdMapping | TransactionAbortable | PolicyViolation | InvalidRequest)
}
