//! Produce and InitProducerId.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, Compression, PartitionId, ProducerStamp};
use bytes::BytesMut;
use kafka_protocol::messages::produce_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{InitProducerIdResponse, ProduceResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::connection::{Connection, ConnectionError, EncodedResponse};
use super::convert::{self, Endpoint};
use super::requests::{Header, InitProducerId, Produce, ProducePartition, Topic};
use crate::metadata::MAX_NAME_LEN;
use crate::replica::{Appended, ReplyFuture};
use crate::replication::Acks;

pub(super) const NO_TRANSACTIONS: &str = "Abreast does not support transactions; unset transactional.id";
const FIRST_VERSION_WITH_ZSTD: i16 = 7;
const FIRST_VERSION_WITH_STORAGE_ERROR: i16 = 4;
/// How long a refused first batch blocks its producer. This is long enough for the batches that were in flight behind
/// it to arrive.
const BLOCK_DURATION: Duration = Duration::from_secs(1);
const MAX_BLOCKED_PRODUCERS: usize = 100_000;

/// The producers whose first batch for a partition has just been refused, by topic name and partition index.
///
/// A leader that knows nothing of a producer accepts any batch as the producer's first. The real first batch can be
/// refused, for example by a node that is about to learn that it is the leader. The second batch would then overtake
/// the first. The native producer avoids this by sending its first batch alone, but Kafka's producers do not. So the
/// connection responds to a first batch before it reads the next request, and if that batch was refused, it also
/// refuses the batches behind it.
#[derive(Default)]
pub(super) struct BlockedProducers(HashMap<(StrBytes, i32), (ProducerStamp, Instant)>);

impl BlockedProducers {
    fn blocks(&self, topic: &StrBytes, index: i32, stamp: ProducerStamp) -> bool {
        stamp.first_sequence > 0
            && !self.0.is_empty()
            && topic.len() <= MAX_NAME_LEN
            && self.0.get(&(topic.clone(), index)).is_some_and(|(first, refused_at)| {
                (first.id, first.epoch) == (stamp.id, stamp.epoch) && refused_at.elapsed() < BLOCK_DURATION
            })
    }

    /// Records the outcome of a first batch. `refused` is `None` if the batch was accepted.
    fn record(&mut self, topic: &StrBytes, index: i32, refused: Option<ProducerStamp>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (_, refused_at)| refused_at.elapsed() < BLOCK_DURATION);
        }
        match refused {
            Some(stamp) if self.0.len() < MAX_BLOCKED_PRODUCERS => {
                self.0.insert((topic.clone(), index), (stamp, Instant::now()))
            }
            _ => self.0.remove(&(topic.clone(), index)),
        };
    }
}

/// One partition's batch, which has been passed to its replica or has already been refused.
struct PendingAppend {
    index: i32,
    /// Set if this is the producer's first batch for the partition.
    first: Option<ProducerStamp>,
    write: Result<(PartitionId, ReplyFuture<Appended>), Refusal>,
}

/// A Produce request between [`Connection::begin_produce`] and [`Connection::finish_produce`].
pub(super) struct PendingProduce {
    header: Header,
    acks: i16,
    topics: Vec<Topic<PendingAppend>>,
    pub has_first_batch: bool,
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
        let admit = |topic: &StrBytes, index: i32, batch: Option<BatchHeader>| {
            if request.transactional_id.is_some() || batch.is_some_and(|batch| batch.transactional) {
                return Err(Refusal::new(ErrorCode::TransactionalIdAuthorizationFailed, NO_TRANSACTIONS));
            }
            if batch.is_some_and(|batch| batch.base_offset.0 != 0) {
                return Err(Refusal::new(ErrorCode::InvalidRecord, "a batch from a producer has base offset 0"));
            }
            if header.version < FIRST_VERSION_WITH_ZSTD
                && batch.is_some_and(|batch| batch.compression == Compression::Zstd)
            {
                return Err(Refusal::new(ErrorCode::UnsupportedCompressionType, "zstd needs Produce version 7"));
            }
            let stamp = batch.and_then(|batch| batch.producer);
            if stamp.is_some_and(|stamp| self.blocked_producers.borrow().blocks(topic, index, stamp)) {
                return Err(Refusal::new(ErrorCode::NotLeaderOrFollower, "the batch before this one was refused"));
            }
            Ok((self.partition(&image, topic, index)?, acks(request.acks)?))
        };
        let mut topics = Vec::new();
        let mut has_first_batch = false;
        for Topic { name, partitions } in request.topics {
            let mut appends = Vec::with_capacity(partitions.len());
            for ProducePartition { index, records } in partitions {
                let batch = records.unwrap_or_default();
                let parsed = BatchHeader::parse(&batch).ok();
                let write = match admit(&name, index, parsed) {
                    Ok((id, acks)) => {
                        // A batch in the tail cache keeps its whole request in memory, so a batch that is a small part
                        // of its request is copied.
                        let batch = if batch.len() < frame_len / 4 { BytesMut::from(&batch[..]) } else { batch };
                        let (appended, reply) = ReplyFuture::with_reply();
                        self.session.produce(id, batch, acks, timeout, reply).await;
                        Ok((id, appended))
                    }
                    Err(refusal) => Err(refusal),
                };
                let first = parsed.and_then(|parsed| parsed.producer).filter(|stamp| stamp.first_sequence == 0);
                let first = first.filter(|_| name.len() <= MAX_NAME_LEN);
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
        for Topic { name, partitions } in topics {
            let mut responses = Vec::with_capacity(partitions.len());
            for PendingAppend { index, first, write } in partitions {
                let id = write.as_ref().ok().map(|&(id, _)| id);
                let outcome = async { write?.1.await }.await;
                if let Some(id) = id.filter(|_| acks == 0 || outcome.is_err()) {
                    // The batch may still be in memory, waiting for the disk. The request's reservation must last as
                    // long.
                    self.session.broker().wait_for_write_capacity(id).await;
                }
                if first.is_some() {
                    self.blocked_producers.borrow_mut().record(&name, index, first.filter(|_| outcome.is_err()));
                }
                let mut partition = partition_response(header.version, index, &outcome);
                if let Err(refusal) = outcome {
                    let image = self.session.image();
                    if let Some((leader, epoch)) = id.and_then(|id| convert::leader_hint(&image, id, &refusal)) {
                        let hint = LeaderIdAndEpoch::default().with_leader_id(convert::broker(leader.id));
                        partition.current_leader = hint.with_leader_epoch(convert::signed_epoch(Some(epoch)));
                        leaders.entry(leader.id).or_insert_with(|| Endpoint::of(leader));
                    }
                    failure = Some(refusal);
                }
                responses.push(partition);
            }
            let topic = TopicProduceResponse::default().with_name(TopicName(name));
            response.responses.push(topic.with_partition_responses(responses));
        }
        if acks == 0 {
            // A producer with `acks=0` reads no response. Closing the connection is the only way to make it refresh its
            // metadata.
            return failure.map_or(Ok(Vec::new()), |refusal| Err(ConnectionError::Refused(refusal.to_string())));
        }
        let endpoints = leaders.into_values().map(|Endpoint { id, host, port, rack }| {
            NodeEndpoint::default().with_node_id(id).with_host(host).with_port(port).with_rack(rack)
        });
        header.respond(&response.with_node_endpoints(endpoints.collect()))
    }

    /// Every call returns a new producer id, as Kafka does for a producer that is not transactional.
    pub(super) fn init_producer_id(&self, request: InitProducerId) -> InitProducerIdResponse {
        let granted = match request.transactional_id {
            Some(name) if name.is_empty() => Err(ErrorCode::InvalidRequest),
            Some(_) => Err(ErrorCode::TransactionalIdAuthorizationFailed),
            None if (request.producer_id == -1) != (request.producer_epoch == -1) => Err(ErrorCode::InvalidRequest),
            None => self.session.new_producer_id().map_err(|refusal| match refusal.code() {
                ErrorCode::NotController => ErrorCode::CoordinatorLoadInProgress,
                code => code,
            }),
        };
        match granted {
            Ok(id) => InitProducerIdResponse::default().with_producer_id((id.0 as i64).into()),
            Err(code) => InitProducerIdResponse::default().with_error_code(code.number()).with_producer_epoch(-1),
        }
    }
}

fn partition_response(version: i16, index: i32, outcome: &Result<Appended, Refusal>) -> PartitionProduceResponse {
    let partition =
        PartitionProduceResponse::default().with_index(index).with_error_message(convert::error_message(outcome));
    match outcome {
        Ok(produced) => partition
            .with_base_offset(produced.base_offset.0 as i64)
            .with_log_start_offset(produced.log_start.0 as i64)
            .with_log_append_time_ms(produced.append_time.unwrap_or(-1)),
        Err(refusal) if refusal.code() == ErrorCode::StorageError && version < FIRST_VERSION_WITH_STORAGE_ERROR => {
            partition.with_base_offset(-1).with_error_code(ErrorCode::NotLeaderOrFollower.number())
        }
        Err(refusal) => partition.with_base_offset(-1).with_error_code(convert::refusal_code(refusal)),
    }
}
