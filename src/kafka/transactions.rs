//! A producer's requests to its transaction coordinator: InitProducerId, AddPartitionsToTxn, AddOffsetsToTxn and EndTxn.

use std::rc::Rc;

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{PartitionId, ProducerEpoch, TransactionOutcome};
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnResponse, AddPartitionsToTxnResponse, EndTxnResponse, InitProducerIdResponse, TopicName,
};

use super::connection::{Connection, ConnectionError};
use super::convert;
use super::requests::{AddOffsetsToTxn, AddPartitionsToTxn, EndTxn, InitProducerId};
use crate::access::ResourceRef;
use crate::broker::ClientSession;
use crate::metadata::{Image, is_internal_topic};
use crate::replication::TransactionVersion;

/// Kafka's error code for an outcome. Older versions of each request do not know `PRODUCER_FENCED`.
fn error_code<T>(outcome: &Result<T, Refusal>, knows_fenced: bool) -> i16 {
    match outcome {
        Err(refusal) if refusal.code() == ErrorCode::ProducerFenced && !knows_fenced => {
            ErrorCode::InvalidProducerEpoch.number()
        }
        _ => convert::error_code(outcome),
    }
}

/// Closes the connection if the producer has moved to a newer one. A producer that still uses it then reconnects.
fn check_not_late<T>(outcome: &Result<T, Refusal>) -> Result<(), ConnectionError> {
    match outcome {
        Err(refusal) if refusal.code() == ErrorCode::StaleBrokerEpoch => {
            Err(ConnectionError::Refused(refusal.message.clone()))
        }
        _ => Ok(()),
    }
}

/// The producer's id and epoch as Kafka sends them, with -1 after an error.
fn signed(outcome: &Result<ProducerEpoch, Refusal>) -> (i64, i16) {
    outcome.as_ref().map_or((-1, -1), |producer| (producer.id.0 as i64, producer.epoch as i16))
}

impl Connection {
    /// Without a transactional id, every call returns a new producer id, as in Kafka.
    pub(super) async fn init_producer_id(&self, version: i16, request: InitProducerId) -> InitProducerIdResponse {
        let InitProducerId { transactional_id, transaction_timeout_ms: timeout_ms, producer_id, producer_epoch } =
            request;
        let granted = match transactional_id {
            _ if (producer_id == -1) != (producer_epoch == -1) => Err(convert::invalid_request("")),
            Some(id) if id.is_empty() => Err(convert::invalid_request("")),
            Some(id) => {
                let current = (producer_id != -1).then(|| convert::producer(producer_id, producer_epoch));
                let name = id.clone();
                let init =
                    async move |session: Rc<ClientSession>| session.init_transactions(&name, timeout_ms, current).await;
                self.session.on_transaction_shard(&id, init).await
            }
            None => match self.session.new_producer_id() {
                Err(refusal) if refusal.code() == ErrorCode::NotController => {
                    Err(Refusal::new(ErrorCode::CoordinatorLoadInProgress, refusal.message))
                }
                outcome => outcome.map(|id| ProducerEpoch { id, epoch: 0 }),
            },
        };
        let (id, epoch) = signed(&granted);
        let response = InitProducerIdResponse::default().with_error_code(error_code(&granted, version >= 4));
        response.with_producer_id(id.into()).with_producer_epoch(epoch)
    }

    fn transaction_partition(&self, image: &Image, topic: &str, index: i32) -> Result<PartitionId, Refusal> {
        self.session.check(Operation::Write, ResourceRef::Topic(topic))?;
        if is_internal_topic(topic) {
            return Err(Refusal::new(ErrorCode::TopicAuthorizationFailed, ""));
        }
        convert::partition(image, topic, index)
    }

    /// If one partition is refused, none is added.
    pub(super) async fn add_partitions_to_txn(
        &self,
        version: i16,
        request: AddPartitionsToTxn,
    ) -> Result<AddPartitionsToTxnResponse, ConnectionError> {
        let id = request.transactional_id;
        let image = self.session.image();
        let allowed = self.session.check(Operation::Write, ResourceRef::TransactionalId(&id));
        let find = |topic: &str, index| allowed.clone().and_then(|()| self.transaction_partition(&image, topic, index));
        let found: Vec<Vec<_>> = request
            .topics
            .iter()
            .map(|topic| topic.partitions.iter().map(|&index| find(&topic.name, index)).collect())
            .collect();
        let outcome = match found.iter().flatten().cloned().collect::<Result<Vec<_>, _>>() {
            Err(_) => Err(Refusal::new(ErrorCode::OperationNotAttempted, "")),
            Ok(partitions) => {
                let producer = convert::producer(request.producer_id, request.producer_epoch);
                let name = id.clone();
                let add = async move |session: Rc<ClientSession>| {
                    session.add_partitions_to_transaction(&name, producer, partitions).await
                };
                self.session.on_transaction_shard(&id, add).await
            }
        };
        check_not_late(&outcome)?;
        let topics = request.topics.into_iter().zip(found).map(|(topic, found)| {
            let partitions = topic.partitions.into_iter().zip(found).map(|(index, found)| {
                AddPartitionsToTxnPartitionResult::default()
                    .with_partition_index(index)
                    .with_partition_error_code(error_code(&found.and(outcome.clone()), version >= 2))
            });
            let result = AddPartitionsToTxnTopicResult::default().with_name(TopicName(topic.name));
            result.with_results_by_partition(partitions.collect())
        });
        Ok(AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics.collect()))
    }

    pub(super) async fn add_offsets_to_txn(
        &self,
        version: i16,
        request: AddOffsetsToTxn,
    ) -> Result<AddOffsetsToTxnResponse, ConnectionError> {
        let producer = convert::producer(request.producer_id, request.producer_epoch);
        let id = request.transactional_id.clone();
        let add = async move |session: Rc<ClientSession>| {
            session.add_group_to_transaction(&id, producer, &request.group_id).await
        };
        let outcome = self.session.on_transaction_shard(&request.transactional_id, add).await;
        check_not_late(&outcome)?;
        Ok(AddOffsetsToTxnResponse::default().with_error_code(error_code(&outcome, version >= 2)))
    }

    pub(super) async fn end_txn(&self, version: i16, request: EndTxn) -> Result<EndTxnResponse, ConnectionError> {
        let producer = convert::producer(request.producer_id, request.producer_epoch);
        let outcome = if request.committed { TransactionOutcome::Commit } else { TransactionOutcome::Abort };
        let protocol = if version >= 5 { TransactionVersion::V2 } else { TransactionVersion::V1 };
        let id = request.transactional_id.clone();
        let end =
            async move |session: Rc<ClientSession>| session.end_transaction(&id, producer, outcome, protocol).await;
        let next = self.session.on_transaction_shard(&request.transactional_id, end).await;
        check_not_late(&next)?;
        let (id, epoch) = signed(&next);
        let response = EndTxnResponse::default().with_error_code(error_code(&next, version >= 2));
        Ok(response.with_producer_id(id.into()).with_producer_epoch(epoch))
    }
}
