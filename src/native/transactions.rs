//! The native requests about transactions, apart from those that carry records or a group's offsets.

use std::rc::Rc;

use abreast_net::{Refusal, transactions as wire};
use abreast_record::{ProducerEpoch, TransactionOutcome};

use crate::broker::ClientSession;
use crate::metadata::Image;
use crate::replication::TransactionVersion;
use crate::transactions::DescribedTransaction;

fn to_wire(image: &Image, described: DescribedTransaction) -> wire::DescribedTransaction {
    let DescribedTransaction { id, state, producer, timeout_ms, started_at, partitions } = described;
    wire::DescribedTransaction {
        id: id.to_string(),
        state: format!("{state:?}"),
        producer,
        timeout: timeout_ms,
        started_at,
        partitions: partitions.into_iter().map(|id| (image.topic_name(id).to_string(), id.index)).collect(),
    }
}

pub(super) async fn find_coordinator(
    session: Rc<ClientSession>,
    request: wire::FindTransactionCoordinator,
) -> Result<wire::TransactionCoordinator, Refusal> {
    Ok(wire::TransactionCoordinator { node: session.find_transaction_coordinator(&request.id).await? })
}

pub(super) async fn init(
    session: Rc<ClientSession>,
    request: wire::InitTransactions,
) -> Result<wire::TransactionsInitialized, Refusal> {
    let timeout_ms = request.timeout.try_into().unwrap_or(i32::MAX);
    let producer = session.init_transactions(&request.id, timeout_ms, request.current).await?;
    Ok(wire::TransactionsInitialized { producer })
}

pub(super) async fn end(
    session: Rc<ClientSession>,
    request: wire::EndTransaction,
) -> Result<wire::TransactionEnded, Refusal> {
    let outcome = if request.commits { TransactionOutcome::Commit } else { TransactionOutcome::Abort };
    let producer = session.end_transaction(&request.id, request.producer, outcome, TransactionVersion::V2).await?;
    Ok(wire::TransactionEnded { producer })
}

pub(super) async fn list(
    session: Rc<ClientSession>,
    request: wire::ListTransactions,
) -> Result<wire::ListedTransactions, Refusal> {
    let listed = session.list_transactions(|listed| !request.only_open || listed.state.is_open())?;
    let image = session.image();
    let transactions = listed.transactions.into_iter().map(|described| to_wire(&image, described)).collect();
    Ok(wire::ListedTransactions { transactions, partitions: listed.partitions })
}

pub(super) async fn describe(
    session: Rc<ClientSession>,
    request: wire::DescribeTransaction,
) -> Result<wire::DescribedTransaction, Refusal> {
    Ok(to_wire(&session.image(), session.describe_transaction(&request.id)?))
}

pub(super) async fn describe_producers(
    session: Rc<ClientSession>,
    request: wire::DescribeProducers,
) -> Result<wire::DescribedProducers, Refusal> {
    let producers =
        session.describe_producers(request.partition).await?.into_iter().map(|active| wire::DescribedProducer {
            producer: ProducerEpoch { id: active.state.id, epoch: active.state.epoch },
            coordinator_epoch: active.state.coordinator_epoch,
            transaction_start: active.state.transaction_start,
        });
    Ok(wire::DescribedProducers { producers: producers.collect() })
}

pub(super) async fn abort_in_partition(
    session: Rc<ClientSession>,
    request: wire::AbortInPartition,
) -> Result<wire::AbortedInPartition, Refusal> {
    let wire::AbortInPartition { partition, producer, coordinator_epoch } = request;
    session.abort_in_partition(partition, producer, coordinator_epoch).await.map(|()| wire::AbortedInPartition)
}
