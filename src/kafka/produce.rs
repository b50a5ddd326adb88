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

use super::connection::{Connection, Hangup, Response};
use super::convert::{self, Endpoint};
use super::requests::{Header, InitProducerId, Produce, ProducePartition, Topic};
use crate::metadata::MAX_NAME_LEN;
use crate::replica::{Appended, ReplyFuture};
use crate::replication::Acks;

pub(super) const NO_TRANSACTIONS: &str = "Abreast does not support transactions; unset transactional.id";
const FIRST_WITH_ZSTD: i16 = 7;
const FIRST_WITH_STORAGE_ERROR: i16 = 4;
/// Long enough for the batches that were in flight behind a refused one to have arrived.
const BLOCKED_FOR: Duration = Duration::from_secs(1);
const MAX_BLOCKED: usize = 100_000;

/// Producers whose first batch for a partition has just been refused.
///
/// A leader that knows nothing of a producer takes any batch as its first. If the real first one is refused, as by a
/// node that is about to learn that it leads, the second would overtake it. The native producer sends its first batch
/// alone. Kafka's do not, so here a first batch is answered before the next request is read, and those behind a
/// refused one are refused too.
#[derive(Default)]
pub(super) struct RefusedFirsts(HashMap<(StrBytes, i32), (ProducerStamp, Instant)>);

impl RefusedFirsts {
    fn blocks(&self, topic: &StrBytes, index: i32, stamp: ProducerStamp) -> bool {
        stamp.first_sequence > 0
            && !self.0.is_empty()
            && topic.len() <= MAX_NAME_LEN
            && self.0.get(&(topic.clone(), index)).is_some_and(|(first, at)| {
                (first.id, first.epoch) == (stamp.id, stamp.epoch) && at.elapsed() < BLOCKED_FOR
            })
    }

    fn note(&mut self, topic: &StrBytes, index: i32, refused: Option<ProducerStamp>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (_, at)| at.elapsed() < BLOCKED_FOR);
        }
        match refused {
            Some(stamp) if self.0.len() < MAX_BLOCKED => self.0.insert((topic.clone(), index), (stamp, Instant::now())),
            _ => self.0.remove(&(topic.clone(), index)),
        };
    }
}

struct Begun {
    index: i32,
    /// Set if this is its producer's first batch.
    first: Option<ProducerStamp>,
    write: Result<(PartitionId, ReplyFuture<Appended>), Refusal>,
}

/// One request's batches, on their way.
pub(super) struct Writes {
    header: Header,
    acks: i16,
    topics: Vec<Topic<Begun>>,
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
    pub(super) async fn begin_produce(&self, header: Header, request: Produce, frame_len: usize) -> Writes {
        let (image, timeout) = (self.session.image(), convert::duration(request.timeout));
        let admit = |topic: &StrBytes, index: i32, batch: Option<BatchHeader>| {
            if request.transactional_id.is_some() || batch.is_some_and(|batch| batch.transactional) {
                return Err(Refusal::new(ErrorCode::TransactionalIdAuthorizationFailed, NO_TRANSACTIONS));
            }
            if batch.is_some_and(|batch| batch.base_offset.0 != 0) {
                return Err(Refusal::new(ErrorCode::InvalidRecord, "a batch from a producer has base offset 0"));
            }
            if header.version < FIRST_WITH_ZSTD && batch.is_some_and(|batch| batch.compression == Compression::Zstd) {
                return Err(Refusal::new(ErrorCode::UnsupportedCompressionType, "zstd needs Produce version 7"));
            }
            if batch.and_then(|it| it.producer).is_some_and(|it| self.refused_firsts.borrow().blocks(topic, index, it))
            {
                return Err(Refusal::new(ErrorCode::NotLeaderOrFollower, "the batch before this one was refused"));
            }
            Ok((self.partition(&image, topic, index)?, acks(request.acks)?))
        };
        let (mut topics, mut has_first_batch) = (Vec::new(), false);
        for Topic { name, partitions } in request.topics {
            let mut begun = Vec::with_capacity(partitions.len());
            for ProducePartition { index, batch } in partitions {
                let batch = batch.unwrap_or_default();
                let parsed = BatchHeader::parse(&batch).ok();
                let write = match admit(&name, index, parsed) {
                    Ok((id, acks)) => {
                        // A batch in the cache keeps alive all the memory that it shares.
                        let batch = if batch.len() < frame_len / 4 { BytesMut::from(&batch[..]) } else { batch };
                        let (asked, reply) = ReplyFuture::with_reply();
                        self.session.produce(id, batch, acks, timeout, reply).await;
                        Ok((id, asked))
                    }
                    Err(refusal) => Err(refusal),
                };
                let first = parsed.and_then(|parsed| parsed.producer).filter(|stamp| stamp.first_sequence == 0);
                let first = first.filter(|_| name.len() <= MAX_NAME_LEN);
                has_first_batch |= first.is_some();
                begun.push(Begun { index, first, write });
                tokio::task::coop::consume_budget().await;
            }
            topics.push(Topic { name, partitions: begun });
        }
        Writes { header, acks: request.acks, topics, has_first_batch }
    }

    pub(super) async fn finish_produce(&self, Writes { header, acks, topics, .. }: Writes) -> Response {
        let (mut response, mut leaders, mut failure) = (ProduceResponse::default(), BTreeMap::new(), None);
        for Topic { name, partitions } in topics {
            let mut answers = Vec::with_capacity(partitions.len());
            for Begun { index, first, write } in partitions {
                let id = write.as_ref().ok().map(|&(id, _)| id);
                let outcome = async { write?.1.await }.await;
                if let Some(id) = id.filter(|_| acks == 0 || outcome.is_err()) {
                    // The batch may still be in memory, and the request's count for it has to last as long.
                    self.session.broker().wait_for_write_capacity(id).await;
                }
                if first.is_some() {
                    self.refused_firsts.borrow_mut().note(&name, index, first.filter(|_| outcome.is_err()));
                }
                let mut answer = describe(header.version, index, &outcome);
                if let Err(refusal) = outcome {
                    let image = self.session.image();
                    if let Some((leader, epoch)) = id.and_then(|id| convert::leader_hint(&image, id, &refusal)) {
                        let hint = LeaderIdAndEpoch::default().with_leader_id(convert::broker(leader.id));
                        answer.current_leader = hint.with_leader_epoch(convert::signed_epoch(Some(epoch)));
                        leaders.entry(leader.id).or_insert_with(|| Endpoint::of(leader));
                    }
                    failure = Some(refusal);
                }
                answers.push(answer);
            }
            let topic = TopicProduceResponse::default().with_name(TopicName(name));
            response.responses.push(topic.with_partition_responses(answers));
        }
        if acks == 0 {
            // Hanging up is the only way to make such a producer look at the metadata again.
            return failure.map_or(Ok(Vec::new()), |refusal| Err(Hangup::Refused(refusal.to_string())));
        }
        let endpoints = leaders.into_values().map(|Endpoint { id, host, port, rack }| {
            NodeEndpoint::default().with_node_id(id).with_host(host).with_port(port).with_rack(rack)
        });
        header.respond(&response.with_node_endpoints(endpoints.collect()))
    }

    /// Every call gives a new id, as Kafka's does for a producer that is not transactional.
    pub(super) fn init_producer(&self, request: InitProducerId) -> InitProducerIdResponse {
        let granted = match request.transactional_id {
            Some(name) if name.is_empty() => Err(ErrorCode::InvalidRequest),
            Some(_) => Err(ErrorCode::TransactionalIdAuthorizationFailed),
            None if (request.id == -1) != (request.epoch == -1) => Err(ErrorCode::InvalidRequest),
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

fn describe(version: i16, index: i32, outcome: &Result<Appended, Refusal>) -> PartitionProduceResponse {
    let answer = PartitionProduceResponse::default().with_index(index).with_error_message(convert::message(outcome));
    match outcome {
        Ok(produced) => answer
            .with_base_offset(produced.base_offset.0 as i64)
            .with_log_start_offset(produced.log_start.0 as i64)
            .with_log_append_time_ms(produced.append_time.unwrap_or(-1)),
        Err(refusal) if refusal.code() == ErrorCode::StorageError && version < FIRST_WITH_STORAGE_ERROR => {
            answer.with_base_offset(-1).with_error_code(ErrorCode::NotLeaderOrFollower.number())
        }
        Err(refusal) => answer.with_base_offset(-1).with_error_code(convert::number(refusal)),
    }
}
