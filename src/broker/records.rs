//! Requests about records. Each is authorized, and then routed to a replica.

use std::time::{Duration, Instant};

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchError, BatchKind, CheckedBatch, LeaderEpoch, Offset, PartitionId, ProducerId};
use bytes::BytesMut;

use super::router::Router;
use super::{Broker, ClientSession, limit_wait};
use crate::access::ResourceRef;
use crate::access::grant::{PartitionGrant, Right, Write};
use crate::replica::{
    ActiveProducer, Append, AppendReply, Checksum, ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset,
    OffsetQuery, Probe, ReplicaStatus, Reply, ReplyFuture, check_batch, recompress,
};
use crate::replication::{Acks, IsolationLevel, TransactionContext};

fn invalid_batch(error: BatchError) -> Refusal {
    let code = match error {
        BatchError::Crc { .. } | BatchError::Version(3..) => ErrorCode::CorruptMessage,
        BatchError::AppendTime => ErrorCode::InvalidTimestamp,
        _ => ErrorCode::InvalidRecord,
    };
    Refusal::new(code, error)
}

/// One batch from a producer, which has not been checked yet.
pub struct ProduceRequest {
    pub batch: BytesMut,
    pub acks: Acks,
    pub timeout: Duration,
    /// See [`Write::follows_refused_batch`](crate::replication::Write::follows_refused_batch).
    pub follows_refused_batch: bool,
    /// From [`ClientSession::transaction_context`]. It is used only if the batch says that it is transactional.
    pub transaction: Option<TransactionContext>,
}

impl ClientSession {
    /// Checks one batch, and sends it to the partition's replica. `reply` is called once the batch has its acks.
    ///
    /// This returns as soon as the batch is on its way. A connection must wait for that before it produces its next
    /// batch, so that its batches keep their order.
    pub async fn produce(&self, id: PartitionId, request: ProduceRequest, reply: AppendReply) {
        let ProduceRequest { batch, acks, timeout, follows_refused_batch, transaction } = request;
        let arrived = Instant::now();
        let grant = match self.authorize_produce(id) {
            Ok(grant) => grant,
            Err(refusal) => return reply(Err(refusal.into())),
        };
        let (checked, bytes) = match self.prepare_batch(id, batch).await {
            Ok(prepared) => prepared,
            Err(refusal) => return reply(Err(refusal.into())),
        };
        let request = Append {
            checked,
            bytes,
            acks,
            follows_refused_batch,
            transaction: transaction.filter(|_| checked.header.kind == BatchKind::Transactional),
            arrived,
            deadline: arrived + limit_wait(timeout),
        };
        self.broker.router.append(grant, request, reply);
    }

    /// Checks the batch, and gives it the topic's codec if the topic has one.
    async fn prepare_batch(&self, id: PartitionId, batch: BytesMut) -> Result<(CheckedBatch, BytesMut), Refusal> {
        let (checked, batch) = check_batch(batch).await.map_err(invalid_batch)?;
        let image = self.image();
        let Some(topic) = image.topics.get(&id.topic) else { return Ok((checked, batch)) };
        let Some(codec) = image.forced_codec(topic).filter(|&codec| codec != checked.header.compression) else {
            return Ok((checked, batch));
        };
        let settings = image.topic_settings(&topic.overrides);
        // As in Kafka, the limit on a batch also applies to the batch as it has arrived. The replica refuses such a batch.
        if batch.len() > settings.max_batch_bytes {
            return Ok((checked, batch));
        }
        let recompressed = recompress(batch, codec, &settings, self.broker.wait_for_write_capacity([id])).await;
        let (header, batch) = recompressed.map_err(invalid_batch)?.ok_or_else(|| {
            let limit = settings.max_batch_bytes;
            let message = format!("with the topic's compression.type, the batch is above max.message.bytes ({limit})");
            Refusal::new(ErrorCode::MessageTooLarge, message)
        })?;
        Ok((CheckedBatch { header, ..checked }, batch))
    }

    /// No client may write to an internal topic, whatever its rights. Only coordinators write there.
    pub(super) fn authorize_produce(&self, id: PartitionId) -> Result<PartitionGrant<Write>, Refusal> {
        let grant = self.authorize_partition(id)?;
        let image = self.image();
        let name = image.topic_name(id);
        if image.is_internal_topic(name) {
            return Err(Refusal::new(ErrorCode::InvalidTopic, format!("{name} is internal, and takes no records")));
        }
        Ok(grant)
    }

    /// Calls `route` if the client has the right that `route` needs. Otherwise `reply` gets the refusal.
    fn authorize_and_route<R: Right, T>(
        &self,
        id: PartitionId,
        reply: Reply<T>,
        route: impl FnOnce(&Router, PartitionGrant<R>, Reply<T>),
    ) {
        match self.authorize_partition(id) {
            Ok(grant) => route(&self.broker.router, grant, reply),
            Err(refusal) => reply(Err(refusal)),
        }
    }

    /// Like `authorize_and_route`, for a caller that awaits the outcome. The request is sent before this returns.
    fn request<R: Right, T: Send + 'static>(
        &self,
        id: PartitionId,
        route: impl FnOnce(&Router, PartitionGrant<R>, Reply<T>),
    ) -> ReplyFuture<T> {
        ReplyFuture::new(|reply| self.authorize_and_route(id, reply, route))
    }

    pub fn fetch(&self, id: PartitionId, request: FetchRequest, reply: Reply<Fetched>) {
        let bytes_consumed = self.broker.shared.metrics.bytes_consumed.clone();
        let reply = Box::new(move |outcome: Result<Fetched, Refusal>| {
            bytes_consumed.inc_by(
                outcome.iter().flat_map(|fetched| &fetched.batches).map(|batch| batch.bytes.len() as u64).sum(),
            );
            reply(outcome);
        });
        self.authorize_and_route(id, reply, |router, grant, reply| router.fetch(grant, request, reply));
    }

    pub fn probe(&self, id: PartitionId, position: FetchPosition) -> ReplyFuture<Probe> {
        self.request(id, |router, grant, reply| router.probe(grant, position, reply))
    }

    pub fn find_offset(
        &self,
        id: PartitionId,
        current_leader_epoch: Option<LeaderEpoch>,
        query: OffsetQuery,
        isolation: IsolationLevel,
    ) -> ReplyFuture<FoundOffset> {
        self.request(id, |router, grant, reply| {
            router.find_offset(grant, current_leader_epoch, query, isolation, reply)
        })
    }

    /// Any replica answers.
    pub fn describe_producers(&self, id: PartitionId) -> ReplyFuture<Vec<ActiveProducer>> {
        self.request(id, |router, grant, reply| router.describe_producers(grant, reply))
    }

    /// Deletes the records below an offset, or all committed records. The outcome is the new start of the log.
    pub fn delete_records(&self, id: PartitionId, before: Option<Offset>, timeout: Duration) -> ReplyFuture<Offset> {
        let deadline = Instant::now() + limit_wait(timeout);
        self.request(id, |router, grant, reply| router.delete_records(grant, before, deadline, reply))
    }

    pub fn checksum(&self, id: PartitionId, request: ChecksumRequest) -> ReplyFuture<Checksum> {
        self.request(id, |router, grant, reply| router.checksum(grant, request, reply))
    }

    /// Partitions that this very shard does not hold are left out.
    pub async fn replica_statuses(&self, partitions: Vec<PartitionId>) -> Result<Vec<ReplicaStatus>, Refusal> {
        let router = &self.broker.router;
        let held = partitions.into_iter().filter(|&id| router.holds(id));
        let grants: Vec<_> = if self.may(Operation::Describe, ResourceRef::Cluster) {
            let cluster = self.authorize_cluster()?;
            held.map(|id| cluster.describe(id)).collect()
        } else {
            held.map(|id| self.authorize_partition(id)).collect::<Result<_, _>>()?
        };
        Ok(router.statuses(&grants).await)
    }

    /// An id for an idempotent producer, which no producer of this cluster has had before.
    pub fn new_producer_id(&self) -> Result<ProducerId, Refusal> {
        if !self.may(Operation::IdempotentWrite, ResourceRef::Cluster) {
            self.check_writes_some_topic()?;
        }
        self.broker.new_producer_id()
    }
}

impl Broker {
    pub(super) fn new_producer_id(&self) -> Result<ProducerId, Refusal> {
        let view = self.controller.view.borrow();
        let serial = self.producer_ids_issued.get();
        let registered = view.epoch.and_then(|_| view.image.nodes.get(&self.node_id()));
        let none_left =
            || Refusal::new(ErrorCode::NotController, format!("node {} has no producer ids to give", self.node_id()));
        let id = registered.and_then(|node| node.producer_id(self.router.shard as u8, serial)).ok_or_else(none_left)?;
        self.producer_ids_issued.set(serial + 1);
        Ok(id)
    }
}
