//! Produce.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, BatchKind, Compression, PartitionId, ProducerStamp};
use bytes::BytesMut;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::connection::{Connection, ConnectionError, EncodedResponse};
use super::convert::{self, Endpoint};
use super::requests::{Header, Produce, ProducePartition, Topic};
use crate::broker::ProduceRequest;
use crate::metadata::{MAX_NAME_LEN, QuotaKind};
use crate::replica::{AppendError, Appended, BadRecord, ReplyFuture};
use crate::replication::{Acks, TransactionVersion};

const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
const FIRST_VERSION_THAT_ADDS_PARTITIONS: i16 = 12;
const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 4;

/// One partition's batch, which has been passed to its replica or has already been refused.
struct PendingAppend {
    index: i32,
    /// Set if this is the producer's first batch for the partition.
    first: Option<ProducerStamp>,
    write: Result<(PartitionId, ReplyFuture<Appended, AppendError>), Refusal>,
}

/// A Produce request between [`Connection::begin_produce`] and [`Connection::finish_produce`].
pub(super) struct PendingProduce {
    header: Header,
    acks: i16,
    topics: Vec<Topic<PendingAppend>>,
    pub has_first_batch: bool,
}

impl PendingProduce {
    /// The partitions whose batches were passed on.
    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        let appends = self.topics.iter().flat_map(|topic| &topic.partitions);
        appends.filter_map(|append| Some(append.write.as_ref().ok()?.0))
    }
}

fn acks(number: i16) -> Result<Acks, Refusal> {
    match number {
        0 => Ok(Acks::None),
        1 => Ok(Acks::Leader),
        -1 => Ok(Acks::All),
        _ => Err(Refusal::new(ErrorCode::InvalidRequiredAcks, format!("acks is 0, 1 or -1, not {number}"))),
    }
}

impl Connection {
    /// Checks each batch and passes it to its replica, without waiting for the append.
    pub(super) async fn begin_produce(&self, header: Header, request: Produce, frame_len: usize) -> PendingProduce {
        let image = self.session.image();
        let timeout = convert::duration(request.timeout_ms);
        let protocol = match header.version {
            FIRST_VERSION_THAT_ADDS_PARTITIONS.. => TransactionVersion::V2,
            _ => TransactionVersion::V1,
        };
        let context = LazyCell::new(|| {
            let no_id = "the batch belongs to a transaction, but the request has no transactional id";
            let id = request.transactional_id.as_deref();
            let id = id.ok_or_else(|| Refusal::new(ErrorCode::TransactionalIdAuthorizationFailed, no_id))?;
            self.session.transaction_context(id, protocol)
        });
        let admit = |topic: &StrBytes, index: i32, batch: Option<BatchHeader>| {
            let is_transactional = batch.is_some_and(|batch| batch.kind == BatchKind::Transactional);
            let transaction = is_transactional.then(|| Result::clone(&context)).transpose()?;
            if batch.is_some_and(|batch| batch.base_offset.0 != 0) {
                return Err(Refusal::new(ErrorCode::InvalidRecord, "a batch from a producer has base offset 0"));
            }
            if header.version < FIRST_VERSION_WITH_ZSTD
                && batch.is_some_and(|batch| batch.compression == Compression::Zstd)
            {
                return Err(Refusal::new(ErrorCode::UnsupportedCompressionType, "zstd needs Produce version 7"));
            }
            Ok((self.partition(&image, topic, index)?, acks(request.acks)?, transaction))
        };
        let mut topics = Vec::new();
        let mut has_first_batch = false;
        for Topic { name, partitions } in request.topics {
            let mut appends = Vec::with_capacity(partitions.len());
            for ProducePartition { index, records } in partitions {
                let batch = records.unwrap_or_default();
                let parsed = BatchHeader::parse(&batch).ok();
                let stamp = parsed.and_then(|parsed| parsed.producer).filter(|_| name.len() <= MAX_NAME_LEN);
                let write = match admit(&name, index, parsed) {
                    Ok((id, acks, transaction)) => {
                        // A batch in the tail cache keeps its whole request in memory, so a batch that is a small part
                        // of its request is copied.
                        let batch = if batch.len() < frame_len / 4 { BytesMut::from(&batch[..]) } else { batch };
                        let (appended, reply) = ReplyFuture::with_reply();
                        let follows_refused_batch = stamp
                            .is_some_and(|stamp| self.refused_first_batches.borrow_mut().mark(&name, index, stamp));
                        let request = ProduceRequest { batch, acks, timeout, follows_refused_batch, transaction };
                        self.session.produce(id, request, reply).await;
                        Ok((id, appended))
                    }
                    Err(refusal) => Err(refusal),
                };
                let first = stamp.filter(|stamp| stamp.first_sequence == 0);
                has_first_batch |= first.is_some();
                appends.push(PendingAppend { index, first, write });
                tokio::task::coop::consume_budget().await;
            }
            topics.push(Topic { name, partitions: appends });
        }
        PendingProduce { header, acks: request.acks, topics, has_first_batch }
    }

    /// Waits for the outcome of each batch, and builds the response.
    pub(super) async fn finish_produce(
        &self,
        PendingProduce { header, acks, topics, .. }: PendingProduce,
    ) -> EncodedResponse {
        let mut response = ProduceResponse::default();
        let mut leaders = BTreeMap::new();
        let mut failure = None;
        let mut maybe_unwritten = Vec::new();
        for Topic { name, partitions } in topics {
            let mut responses = Vec::with_capacity(partitions.len());
            for PendingAppend { index, first, write } in partitions {
                let id = write.as_ref().ok().map(|&(id, _)| id);
                let outcome = async { write?.1.await }.await;
                maybe_unwritten.extend(id.filter(|_| acks == 0 || outcome.is_err()));
                if first.is_some() {
                    self.refused_first_batches.borrow_mut().record(&name, index, first.filter(|_| outcome.is_err()));
                }
                let mut partition = partition_response(header.version, index, &outcome);
                if let Err(AppendError { refusal, .. }) = outcome {
                    let image = self.session.image();
                    if let Some((leader, epoch)) =
                        id.and_then(|id| convert::leader_hint(&image, &self.listener.config, id, &refusal))
                    {
                        let hint = LeaderIdAndEpoch::default().with_leader_id(leader.id);
                        partition.current_leader = hint.with_leader_epoch(convert::signed_epoch(Some(epoch)));
                        leaders.insert(leader.id, leader);
                    }
                    failure = Some(refusal);
                }
                responses.push(partition);
            }
            let topic = TopicProduceResponse::default().with_name(TopicName(name));
            response.responses.push(topic.with_partition_responses(responses));
        }
        // These batches may still be in memory, waiting for the disk. The request's reservation must last as long.
        self.session.broker().wait_for_write_capacity(maybe_unwritten).await;
        if acks == 0 {
            // A producer with `acks=0` reads no response. Closing the connection is the only way to make it refresh its
            // metadata.
            return failure.map_or(Ok(Vec::new()), |refusal| Err(ConnectionError::Refused(refusal.to_string())));
        }
        let endpoints = leaders.into_values().map(|Endpoint { id, host, port, rack }| {
            NodeEndpoint::default().with_node_id(id).with_host(host).with_port(port).with_rack(rack)
        });
        response.throttle_time_ms = convert::throttle_time_ms(self.session.throttle_time(QuotaKind::ProducedBytes));
        header.respond(&response.with_node_endpoints(endpoints.collect()))
    }
}

fn partition_response(version: i16, index: i32, outcome: &Result<Appended, AppendError>) -> PartitionProduceResponse {
    let partition = PartitionProduceResponse::default().with_index(index);
    let AppendError { refusal, log_start, bad_records } = match outcome {
        Ok(produced) => {
            return partition
                .with_base_offset(produced.base_offset.0 as i64)
                .with_log_start_offset(produced.log_start.0 as i64)
                .with_log_append_time_ms(produced.append_time.unwrap_or(-1));
        }
        Err(error) => error,
    };
    let code = match refusal.code() {
        ErrorCode::StorageError if version < FIRST_VERSION_WITH_STORAGE_ERROR => {
            ErrorCode::NotLeaderOrFollower.number()
        }
        ErrorCode::TransactionAbortable if version < FIRST_VERSION_WITH_ABORTABLE => {
            ErrorCode::InvalidTxnState.number()
        }
        _ => convert::refusal_code(refusal),
    };
    // Kafka leaves the log start offset out of these errors.
    let without_start = [ErrorCode::NotLeaderOrFollower, ErrorCode::MessageTooLarge, ErrorCode::StorageError];
    let log_start = log_start.filter(|_| !without_start.map(ErrorCode::number).contains(&code));
    let record_errors = bad_records.iter().map(|BadRecord { index, fault }| {
        BatchIndexAndErrorMessage::default()
            .with_batch_index(*index as i32)
            .with_batch_index_error_message(Some(fault.to_string().into()))
    });
    partition
        .with_base_offset(-1)
        .with_error_code(code)
        .with_error_message(convert::error_message(&Err::<(), _>(refusal.clone())))
        .with_log_start_offset(log_start.map_or(-1, |start| start.0 as i64))
        .with_record_errors(record_errors.collect())
}
