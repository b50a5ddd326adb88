//! The [`Admin`] calls that show and abort transactions.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use abreast_net::rpc::Request;
use abreast_net::transactions::{self as api, TRANSACTIONS_TOPIC};
use abreast_record::{LeaderEpoch, Offset, PartitionId, ProducerEpoch, ProducerId};

use crate::coordinator::Coordinator;
use crate::description::from_unix_millis;
use crate::{Admin, Error, ErrorCode};

/// A transactional id, as its coordinator knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransactionDescription {
    /// The transactional id.
    pub id: String,
    /// `Empty`, `Ongoing`, `PrepareCommit`, `PrepareAbort`, `CompleteCommit` or `CompleteAbort`.
    pub state: String,
    /// The id of the producer that has the transactional id.
    pub producer_id: u64,
    /// That producer's epoch.
    pub producer_epoch: u16,
    /// How long a transaction may stay open.
    pub timeout: Duration,
    /// When the open transaction began. `None` if none is open.
    pub open_since: Option<SystemTime>,
    /// The open transaction's partitions that have no marker yet, each as a topic and an index. A listing leaves them out.
    pub partitions: Vec<(String, u32)>,
}

impl From<api::DescribedTransaction> for TransactionDescription {
    fn from(described: api::DescribedTransaction) -> TransactionDescription {
        let is_open = described.state == "Ongoing" || described.state.starts_with("Prepare");
        TransactionDescription {
            id: described.id,
            state: described.state,
            producer_id: described.producer.id.0,
            producer_epoch: described.producer.epoch,
            timeout: Duration::from_millis(described.timeout.into()),
            open_since: described.started_at.filter(|_| is_open).map(from_unix_millis),
            partitions: described.partitions,
        }
    }
}

/// A transaction that has records in a partition, and no marker yet, as the partition's leader knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpenTransaction {
    /// The offset of the transaction's first record.
    pub start_offset: Offset,
    /// The id of the transaction's producer.
    pub producer_id: u64,
    /// That producer's epoch.
    pub producer_epoch: u16,
    coordinator_epoch: LeaderEpoch,
}

impl Admin {
    /// Lists the transactional ids in order, or with `only_open` those that have an open transaction. If some ids have no
    /// coordinator, the call fails rather than return a partial list.
    pub async fn list_transactions(&self, only_open: bool) -> Result<Vec<TransactionDescription>, Error> {
        let request = api::ListTransactions { only_open };
        let lists = self.ask_all_coordinators(TRANSACTIONS_TOPIC, request, |listed| &listed.partitions).await?;
        let by_id: BTreeMap<_, _> = lists
            .into_iter()
            .flat_map(|listed| listed.transactions)
            .map(|listed| (listed.id.clone(), listed))
            .collect();
        Ok(by_id.into_values().map(Into::into).collect())
    }

    async fn transaction_coordinator(&self, id: &str) -> Result<Coordinator, Error> {
        Coordinator::existing_in(&self.cluster, TRANSACTIONS_TOPIC, id).await.map_err(|error| match error.code() {
            Some(ErrorCode::UnknownTopicOrPartition) => {
                Error::refused(ErrorCode::TransactionalIdNotFound, format!("there is no transactional id {id:?}"))
            }
            _ => error,
        })
    }

    /// Describes one transactional id, with the partitions of its open transaction.
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription, Error> {
        let coordinator = self.transaction_coordinator(id).await?;
        Ok(coordinator.call(&api::DescribeTransaction { id: id.into() }).await?.into())
    }

    /// Fences the id's producer, and aborts its open transaction in all partitions, unless that is already committed.
    pub async fn abort_transaction(&self, id: &str) -> Result<(), Error> {
        let coordinator = self.transaction_coordinator(id).await?;
        let timeout = coordinator.call(&api::DescribeTransaction { id: id.into() }).await?.timeout;
        coordinator.change(&api::InitTransactions { id: id.into(), timeout, current: None }).await.map(drop)
    }

    /// The open transactions of one partition, in order of offset. The first holds back `ReadCommitted` consumers.
    pub async fn open_transactions(&self, topic: &str, partition: u32) -> Result<Vec<OpenTransaction>, Error> {
        let described = self.call_leader(topic, partition, |partition| api::DescribeProducers { partition }).await?;
        let open = described.producers.into_iter().filter_map(|described| {
            Some(OpenTransaction {
                start_offset: described.transaction_start?,
                producer_id: described.producer.id.0,
                producer_epoch: described.producer.epoch,
                coordinator_epoch: described.coordinator_epoch.unwrap_or_default(),
            })
        });
        let mut open: Vec<_> = open.collect();
        open.sort_by_key(|transaction| transaction.start_offset);
        Ok(open)
    }

    /// Aborts a transaction in one partition alone. Use this only if no coordinator knows the transaction: if a
    /// coordinator then commits it, its other partitions have their records and this one does not.
    pub async fn abort_in_partition(&self, topic: &str, partition: u32, open: &OpenTransaction) -> Result<(), Error> {
        let producer = ProducerEpoch { id: ProducerId(open.producer_id), epoch: open.producer_epoch };
        let request =
            |partition| api::AbortInPartition { partition, producer, coordinator_epoch: open.coordinator_epoch };
        let aborted = self.call_leader(topic, partition, request).await;
        aborted.map(drop).map_err(|error| error.clone().with_may_have_landed(!error.is_definite_failure()))
    }

    /// Makes one attempt.
    async fn call_leader<R: Request>(
        &self,
        topic: &str,
        index: u32,
        request: impl FnOnce(PartitionId) -> R,
    ) -> Result<R::Reply, Error> {
        let leader = self.cluster.watch(topic).await?.borrow().leader(index)?;
        let reply =
            self.cluster.streams.call(&leader.target, &request(leader.partition), self.cluster.request_timeout).await;
        reply.map_err(|error| error.with_subject(format_args!("{topic}-{index}")))
    }
}
