//! Requests about transactions.
//!
//! A request about one transactional id must be made on the shard that leads the id's partition of the transaction log.
//! A native client connects to that shard. For a Kafka client, the front end goes through
//! [`ClientSession::on_transaction_shard`].

use std::rc::Rc;

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Marker, NodeId, PartitionId, ProducerEpoch, TransactionOutcome};

use super::{Broker, ClientSession};
use crate::access::ResourceRef;
use crate::access::grant::{Describe, Read, TransactionGrant, Write};
use crate::groups;
use crate::metadata::{FeatureLevel, MAX_TRANSACTIONAL_ID_LEN, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::replica::ReplyFuture;
use crate::replication::{TransactionContext, TransactionVersion};
use crate::transactions::{DescribedTransaction, ListedTransactions, ProducerStatus, TransactionRequest, partition_of};

impl Broker {
    /// Fails, with the command to run, if the cluster's feature level is too low for transactions.
    pub fn require_transactions(&self) -> Result<(), Refusal> {
        self.image().require_level(FeatureLevel(2), "a transaction")
    }

    /// Fails with `NotCoordinator` if the id's coordinator is not on this very shard.
    pub(super) async fn change_transaction(
        &self,
        grant: TransactionGrant<Write>,
        request: TransactionRequest,
    ) -> Result<ProducerStatus, Refusal> {
        let response = self.router.with_transaction(&grant, |coordinator, context| {
            coordinator.spare_id = coordinator.spare_id.or_else(|| self.new_producer_id().ok());
            coordinator.request(context, grant.id(), request)
        })?;
        let resigned = || Refusal::new(ErrorCode::NotCoordinator, "the coordinator resigned before it could answer");
        response.await.unwrap_or_else(|_| Err(resigned()))
    }
}

impl ClientSession {
    /// Runs `request` on the shard that would coordinate the id, if this node coordinated it.
    pub fn on_transaction_shard<T: Send + 'static>(
        &self,
        id: &str,
        request: impl AsyncFnOnce(Rc<ClientSession>) -> Result<T, Refusal> + Send + 'static,
    ) -> ReplyFuture<T> {
        let partition = partition_of(&self.image(), id);
        self.on_shard(partition.map_or(0, |id| self.broker.shard_of(id)), request)
    }

    fn authorize_writing_transaction(&self, id: &str) -> Result<TransactionGrant<Write>, Refusal> {
        let grant = self.authorize_transaction(id)?;
        if id.len() > MAX_TRANSACTIONAL_ID_LEN {
            let message = format!("a transactional id has at most {MAX_TRANSACTIONAL_ID_LEN} bytes");
            return Err(Refusal::new(ErrorCode::InvalidRequest, message));
        }
        self.broker.require_transactions().map(|()| grant)
    }

    /// For a request of V1. It fails with `StaleBrokerEpoch` if the producer has since moved to a newer connection.
    async fn change_in_order(
        &self,
        grant: TransactionGrant<Write>,
        request: TransactionRequest,
    ) -> Result<ProducerStatus, Refusal> {
        let opened_at = self.principal().connected_at;
        if !self
            .broker
            .router
            .with_transaction(&grant, |coordinator, _| Ok(coordinator.note_connection(grant.id(), opened_at)))?
        {
            let message = "the producer has since used a newer connection, so this request may be a late one";
            return Err(Refusal::new(ErrorCode::StaleBrokerEpoch, message));
        }
        self.broker.change_transaction(grant, request).await
    }

    /// What a client needs in order to write records or offsets under this transactional id.
    pub fn transaction_context(&self, id: &str, version: TransactionVersion) -> Result<TransactionContext, Refusal> {
        let grant = self.authorize_writing_transaction(id)?;
        Ok(TransactionContext { id: grant.id().clone(), version, has_sequence: true })
    }

    /// The node that coordinates the id. Any shard answers, and first creates the transaction log if there is none.
    pub async fn find_transaction_coordinator(&self, id: &str) -> Result<NodeId, Refusal> {
        self.check(Operation::Describe, ResourceRef::TransactionalId(id))?;
        self.broker.require_transactions()?;
        self.find_coordinator_in(TRANSACTIONS_TOPIC, id).await
    }

    /// See [`TransactionRequest::Init`].
    pub async fn init_transactions(
        &self,
        id: &str,
        timeout_ms: i32,
        current: Option<ProducerEpoch>,
    ) -> Result<ProducerEpoch, Refusal> {
        let request = TransactionRequest::Init { timeout_ms, current };
        Ok(self.broker.change_transaction(self.authorize_writing_transaction(id)?, request).await?.producer)
    }

    pub async fn add_partitions_to_transaction(
        &self,
        id: &str,
        producer: ProducerEpoch,
        partitions: Vec<PartitionId>,
    ) -> Result<(), Refusal> {
        let grant = self.authorize_writing_transaction(id)?;
        partitions.iter().try_for_each(|&partition| self.authorize_produce(partition).map(drop))?;
        self.change_in_order(grant, TransactionRequest::Add { producer, partitions }).await.map(drop)
    }

    /// Adds the group's partition of the offsets topic to the transaction.
    pub async fn add_group_to_transaction(
        &self,
        id: &str,
        producer: ProducerEpoch,
        group: &str,
    ) -> Result<(), Refusal> {
        let grant = self.authorize_writing_transaction(id)?;
        self.authorize_group::<Read>(group)?;
        self.ensure_internal_topic(OFFSETS_TOPIC).await?;
        let partitions = groups::partition_of(&self.image(), group).into_iter().collect();
        self.change_in_order(grant, TransactionRequest::Add { producer, partitions }).await.map(drop)
    }

    /// Returns the epoch of the producer's next transaction.
    pub async fn end_transaction(
        &self,
        id: &str,
        producer: ProducerEpoch,
        outcome: TransactionOutcome,
        version: TransactionVersion,
    ) -> Result<ProducerEpoch, Refusal> {
        let request = TransactionRequest::End { producer, outcome, version };
        let grant = self.authorize_writing_transaction(id)?;
        let status = match version {
            TransactionVersion::V1 => self.change_in_order(grant, request).await,
            TransactionVersion::V2 => self.broker.change_transaction(grant, request).await,
        };
        Ok(status?.producer)
    }

    /// The partitions of topics that the client may not describe are left out.
    pub fn describe_transaction(&self, id: &str) -> Result<DescribedTransaction, Refusal> {
        let grant = self.authorize_transaction::<Describe>(id)?;
        if id.is_empty() {
            return Err(Refusal::new(ErrorCode::InvalidRequest, "the transactional id is empty"));
        }
        let mut described = self.broker.router.with_transaction(&grant, |coordinator, _| coordinator.describe(id))?;
        let image = self.image();
        described.partitions.retain(|partition| {
            let topic = image.topics.get(&partition.topic);
            topic.is_some_and(|topic| self.may(Operation::Describe, ResourceRef::Topic(&topic.name)))
        });
        Ok(described)
    }

    /// The ids of this very shard that are `wanted`, and that the client may describe.
    pub fn list_transactions(
        &self,
        wanted: impl Fn(&DescribedTransaction) -> bool,
    ) -> Result<ListedTransactions, Refusal> {
        self.check_authenticated()?;
        self.broker.router.list_transactions(|listed| {
            wanted(listed) && self.may(Operation::Describe, ResourceRef::TransactionalId(&listed.id))
        })
    }

    /// Aborts a producer's transaction in one partition alone, without its coordinator. This is for a transaction whose
    /// coordinator has lost it. It must be called on the partition's shard.
    pub async fn abort_in_partition(
        &self,
        partition: PartitionId,
        producer: ProducerEpoch,
        coordinator_epoch: LeaderEpoch,
    ) -> Result<(), Refusal> {
        let grant = self.authorize_markers()?;
        self.broker.require_transactions()?;
        if !producer.is_valid() {
            return Err(Refusal::new(ErrorCode::InvalidRequest, "no producer has this id and epoch"));
        }
        let marker =
            Marker { producer, outcome: TransactionOutcome::Abort, coordinator_epoch, decided_at: Marker::UNDECIDED };
        self.broker.router.write_marker(grant, partition, marker).await
    }
}
