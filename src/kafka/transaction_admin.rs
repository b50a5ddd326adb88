//! The requests of `kafka-transactions`: ListTransactions, DescribeTransactions, DescribeProducers and WriteTxnMarkers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use kafka_protocol::messages::describe_producers_response::{PartitionResponse, ProducerState, TopicResponse};
use kafka_protocol::messages::describe_transactions_response::{self, TopicData};
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeProducersResponse, DescribeTransactionsResponse, ListTransactionsResponse, TransactionalId,
    WriteTxnMarkersResponse, list_transactions_response,
};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, for_each_partition};
use super::requests::{DescribeProducers, DescribeTransactions, ListTransactions, WritableTxnMarker, WriteTxnMarkers};
use crate::access::ResourceRef;
use crate::metadata::NamePattern;
use crate::replica::ActiveProducer;
use crate::transactions::{DescribedTransaction, TransactionState};

/// States that Kafka's tools may ask for, and that no transaction has here.
const UNUSED_STATES: [&str; 2] = ["PrepareEpochFence", "Dead"];
/// Once a DescribeProducers response lists this many producers, the remaining partitions of the request are refused.
const MAX_DESCRIBED_PRODUCERS: usize = 500_000;

/// Which transactional ids a ListTransactions request wants.
struct Filter {
    /// `None` for every state.
    states: Option<Vec<TransactionState>>,
    producer_ids: BTreeSet<i64>,
    /// Only transactions that began before this time, in Unix milliseconds.
    started_before: Option<i64>,
    pattern: Option<NamePattern>,
}

impl Filter {
    fn new(request: &ListTransactions) -> Result<Filter, Refusal> {
        let names: BTreeSet<&str> = request.state_filters.iter().map(|name| &**name).collect();
        let named = TransactionState::ALL.into_iter().filter(|state| names.contains(&*format!("{state:?}")));
        let now = abreast_record::unix_millis(SystemTime::now());
        let pattern = request.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
        Ok(Filter {
            states: (!names.is_empty()).then(|| named.collect()),
            producer_ids: request.producer_id_filters.iter().copied().collect(),
            started_before: (request.duration_filter >= 0).then(|| now - request.duration_filter),
            pattern: pattern.map(NamePattern::new).transpose()?,
        })
    }

    fn matches(&self, transaction: &DescribedTransaction) -> bool {
        self.states.as_ref().is_none_or(|states| states.contains(&transaction.state))
            && (self.producer_ids.is_empty() || self.producer_ids.contains(&(transaction.producer.id.0 as i64)))
            && self.started_before.is_none_or(|limit| transaction.started_at.unwrap_or(-1) < limit)
            && self.pattern.as_ref().is_none_or(|pattern| pattern.is_match(&transaction.id))
    }
}

fn producer_state(ActiveProducer { state, last_timestamp }: ActiveProducer) -> ProducerState {
    ProducerState::default()
        .with_producer_id((state.id.0 as i64).into())
        .with_producer_epoch(state.epoch.into())
        .with_last_sequence(state.last_sequence.map_or(-1, |sequence| sequence as i32))
        .with_last_timestamp(last_timestamp.unwrap_or(-1))
        .with_coordinator_epoch(convert::signed_epoch(state.coordinator_epoch))
        .with_current_txn_start_offset(state.transaction_start.map_or(-1, |start| start.0 as i64))
}

impl Connection {
    pub(super) async fn list_transactions(&self, request: ListTransactions) -> ListTransactionsResponse {
        let listing = async {
            let filter = Arc::new(Filter::new(&request)?);
            let on_each_shard = (0..self.session.broker().shard_count()).map(|shard| {
                let filter = filter.clone();
                self.session
                    .on_shard(shard, async move |session| session.list_transactions(|listed| filter.matches(listed)))
            });
            join_all(on_each_shard).await.into_iter().collect::<Result<Vec<_>, Refusal>>()
        };
        let lists = listing.await;
        let response = ListTransactionsResponse::default().with_error_code(convert::error_code(&lists));
        let transactions = lists.into_iter().flatten().flat_map(|list| list.transactions).map(|listed| {
            list_transactions_response::TransactionState::default()
                .with_transactional_id(TransactionalId(convert::text(&listed.id)))
                .with_producer_id((listed.producer.id.0 as i64).into())
                .with_transaction_state(format!("{:?}", listed.state).into())
        });
        let is_known = |name: &str| {
            UNUSED_STATES.contains(&name) || TransactionState::ALL.iter().any(|state| format!("{state:?}") == name)
        };
        let unknown = request.state_filters.into_iter().filter(|name| !is_known(name));
        response.with_transaction_states(transactions.collect()).with_unknown_state_filters(unknown.collect())
    }

    pub(super) async fn describe_transactions(&self, request: DescribeTransactions) -> DescribeTransactionsResponse {
        let describe = async |(id, _): (StrBytes, _)| {
            let name = id.clone();
            let found =
                self.session.on_transaction_shard(&id, async move |session| session.describe_transaction(&name)).await;
            let response = describe_transactions_response::TransactionState::default()
                .with_transactional_id(TransactionalId(id))
                .with_error_code(convert::error_code(&found));
            let Ok(found) = found else { return response };
            let image = self.session.image();
            let topics = found.partitions.chunk_by(|one, next| one.topic == next.topic).map(|partitions| {
                TopicData::default()
                    .with_topic(convert::topic_name(image.topic_name(partitions[0])))
                    .with_partitions(partitions.iter().map(|partition| partition.index as i32).collect())
            });
            response
                .with_transaction_state(format!("{:?}", found.state).into())
                .with_transaction_timeout_ms(found.timeout_ms as i32)
                .with_transaction_start_time_ms(found.started_at.unwrap_or(-1))
                .with_producer_id((found.producer.id.0 as i64).into())
                .with_producer_epoch(found.producer.epoch as i16)
                .with_topics(topics.collect())
        };
        let ids = convert::deduplicate(request.transactional_ids, Clone::clone);
        DescribeTransactionsResponse::default().with_transaction_states(join_all(ids.into_iter().map(describe)).await)
    }

    pub(super) async fn describe_producers(&self, request: DescribeProducers) -> DescribeProducersResponse {
        let image = self.session.image();
        let mut response = DescribeProducersResponse::default();
        let mut count = 0;
        for topic in request.topics {
            let mut partitions = Vec::new();
            for index in topic.partitions {
                let describing = async {
                    let id = convert::partition_in(self.topic_checking_name(&image, &topic.name)?, index)?;
                    if count >= MAX_DESCRIBED_PRODUCERS {
                        return Err(convert::invalid_request("the response is too large; ask for fewer partitions"));
                    }
                    self.session.describe_producers(id).await
                };
                let found = describing.await;
                let partition = PartitionResponse::default()
                    .with_partition_index(index)
                    .with_error_code(convert::error_code(&found))
                    .with_error_message(convert::error_message(&found))
                    .with_active_producers(found.into_iter().flatten().map(producer_state).collect());
                count += partition.active_producers.len();
                partitions.push(partition);
            }
            let name = convert::topic_name(topic.name);
            response.topics.push(TopicResponse::default().with_name(name).with_partitions(partitions));
        }
        response
    }

    /// Only an operator sends this, to abort a transaction that hangs. Nodes send their markers over the native protocol.
    pub(super) async fn write_txn_markers(&self, request: WriteTxnMarkers) -> WriteTxnMarkersResponse {
        let image = self.session.image();
        let mut response = WriteTxnMarkersResponse::default();
        for WritableTxnMarker { producer_id, producer_epoch, committed, topics, coordinator_epoch } in request.markers {
            let producer = convert::producer(producer_id, producer_epoch);
            let coordinator_epoch = convert::epoch(coordinator_epoch).unwrap_or_default();
            let topics = for_each_partition(topics, |topic, index| {
                let allowed = self.session.check(Operation::Alter, ResourceRef::Cluster);
                let partition = allowed.and_then(|()| match committed {
                    true => Err(Refusal::new(ErrorCode::InvalidRequest, "only a coordinator may commit a transaction")),
                    false => convert::partition(&image, topic, index),
                });
                let aborting = partition.map(|id| {
                    self.session.on_shard(self.session.broker().shard_of(id), async move |session| {
                        session.abort_in_partition(id, producer, coordinator_epoch).await
                    })
                });
                async move {
                    let code = convert::error_code(&async { aborting?.await }.await);
                    WritableTxnMarkerPartitionResult::default().with_partition_index(index).with_error_code(code)
                }
            });
            let topic = |(name, partitions)| {
                WritableTxnMarkerTopicResult::default().with_name(name).with_partitions(partitions)
            };
            let result = WritableTxnMarkerResult::default().with_producer_id(producer_id.into());
            response.markers.push(result.with_topics(topics.await.map(topic).collect()));
        }
        response
    }
}
