//! The only way from a request to a replica or a coordinator.
//!
//! The router's fields are private to this file, and each method that reaches a replica takes a grant, which only the
//! authorizer can make. The grant names the partition or the group, and its type names the right that was checked.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_net::hello::{NodeIdentity, Purpose, Stream};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Marker, NodeId, Offset, PartitionId};
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::shards::Outbox;
use super::{ShardParts, ShardSenders};
use crate::access::grant::{
    ClusterGrant, Delete, Describe, GroupGrant, MarkerGrant, NodeGrant, PartitionGrant, Read, Right, TransactionGrant,
    Write,
};
use crate::controller::client::ControllerHandle;
use crate::coordinator::Context;
use crate::groups::{GroupCoordinator, GroupCoordinators, ListedGroups, ShardProgress};
use crate::metadata::{Image, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use crate::replica::{
    ActiveProducer, Append, AppendReply, Checksum, ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset,
    OffsetQuery, Probe, ReplicaHandle, ReplicaManager, ReplicaStatus, Reply, ReplyFuture,
};
use crate::replication::IsolationLevel;
use crate::transactions::{DescribedTransaction, ListedTransactions, TransactionCoordinator, TransactionCoordinators};

/// A marker that is not committed in this time is sent again.
const MARKER_TIMEOUT: Duration = Duration::from_secs(8);
/// After this many replicas have been asked for their status, other work on the shard gets a turn.
const STATUSES_AT_ONCE: usize = 256;

/// Takes an authorized request to the replica that it is for, on whichever of the node's shards that is.
pub(super) struct Router {
    pub shard: usize,
    pub senders: ShardSenders,
    pub outbox: Rc<Outbox>,
    replicas: Rc<ReplicaManager>,
    groups: Rc<GroupCoordinators>,
    transactions: Rc<TransactionCoordinators>,
    controller: ControllerHandle,
}

/// The refusal for a partition of which node `me` has no replica.
pub(super) fn not_held(image: &Image, me: NodeId, id: PartitionId) -> Refusal {
    if image.is_deleted(id.topic) {
        return Refusal::new(ErrorCode::UnknownTopicOrPartition, "the topic has been deleted");
    }
    Refusal::new(ErrorCode::NotLeaderOrFollower, format!("node {me} does not hold the partition"))
}

impl Router {
    pub fn new(
        ShardParts { index, senders, replicas, groups, transactions, .. }: ShardParts,
        controller: ControllerHandle,
    ) -> Router {
        Router {
            shard: index,
            outbox: Outbox::new(senders.clone()),
            senders,
            replicas,
            groups,
            transactions,
            controller,
        }
    }

    /// Calls `call` with the partition's replica, on that replica's shard. If there is none, `reply` gets a refusal.
    fn route<T: 'static, E: From<Refusal> + 'static>(
        &self,
        id: PartitionId,
        reply: Reply<T, E>,
        call: impl FnOnce(&ReplicaHandle, Reply<T, E>) + Send + 'static,
    ) {
        let shard = self.senders.shard_of(id);
        if shard != self.shard {
            return self.outbox.send(shard, move |broker| broker.router.route(id, reply, call));
        }
        match self.replicas.replica(id) {
            Some(replica) => call(&replica, reply),
            None => reply(Err(not_held(&self.controller.image(), self.replicas.node, id).into())),
        }
    }

    pub fn append(&self, grant: PartitionGrant<Write>, request: Append, reply: AppendReply) {
        self.route(grant.partition(), reply, move |replica, reply| replica.append(request, reply));
    }

    pub fn fetch(&self, grant: PartitionGrant<Read>, request: FetchRequest, reply: Reply<Fetched>) {
        self.route(grant.partition(), reply, move |replica, reply| replica.fetch(request, reply));
    }

    pub fn probe(&self, grant: PartitionGrant<Read>, position: FetchPosition, reply: Reply<Probe>) {
        self.route(grant.partition(), reply, move |replica, reply| replica.probe(position, reply));
    }

    pub fn checksum(&self, grant: PartitionGrant<Read>, request: ChecksumRequest, reply: Reply<Checksum>) {
        self.route(grant.partition(), reply, move |replica, reply| replica.checksum(request, reply));
    }

    pub fn find_offset(
        &self,
        grant: PartitionGrant<Describe>,
        current_leader_epoch: Option<LeaderEpoch>,
        query: OffsetQuery,
        isolation: IsolationLevel,
        reply: Reply<FoundOffset>,
    ) {
        self.route(grant.partition(), reply, move |replica, reply| {
            replica.find_offset(current_leader_epoch, query, isolation, reply)
        });
    }

    pub fn delete_records(
        &self,
        grant: PartitionGrant<Delete>,
        before: Option<Offset>,
        deadline: Instant,
        reply: Reply<Offset>,
    ) {
        self.route(grant.partition(), reply, move |replica, reply| replica.delete_records(before, deadline, reply));
    }

    pub fn describe_producers(&self, grant: PartitionGrant<Read>, reply: Reply<Vec<ActiveProducer>>) {
        self.route(grant.partition(), reply, |replica, reply| replica.describe_producers(reply));
    }

    /// Returns once the marker is committed. A marker for the offsets topic must come on the shard of its partition.
    pub async fn write_marker(&self, _: MarkerGrant, id: PartitionId, marker: Marker) -> Result<(), Refusal> {
        let image = self.groups.image();
        match image.topics.get(&id.topic).map(|topic| &*topic.name) {
            None => Err(not_held(&image, self.replicas.node, id)),
            Some(TRANSACTIONS_TOPIC) => Err(Refusal::new(ErrorCode::InvalidTopic, "this topic has no transactions")),
            Some(OFFSETS_TOPIC) => {
                let written = self.groups.with_machine(id, |coordinator, _| coordinator.write_marker(marker))??;
                written.await.unwrap_or_else(|_| Err(self.groups.not_coordinator()))
            }
            Some(_) => {
                let (header, bytes) = marker.encode();
                let request = Append::internal(header, bytes, MARKER_TIMEOUT);
                let append = |reply| self.route(id, reply, |replica, reply| replica.append(request, reply));
                ReplyFuture::new(append).await.map(drop).map_err(|error| error.refusal)
            }
        }
    }

    /// Gives a request to the id's coordinator. It fails with `NotCoordinator` if that is not on this very shard.
    pub fn with_transaction<R: Right, T>(
        &self,
        grant: &TransactionGrant<R>,
        request: impl FnOnce(&mut TransactionCoordinator, &Context) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.transactions.with_coordinator(grant.id(), request)
    }

    /// The transactional ids of this shard that `are_shown` to the client.
    pub fn list_transactions(
        &self,
        are_shown: impl Fn(&DescribedTransaction) -> bool,
    ) -> Result<ListedTransactions, Refusal> {
        self.transactions.list(are_shown)
    }

    pub fn oldest_transactions(&self, _: ClusterGrant, count: usize) -> Vec<DescribedTransaction> {
        self.transactions.oldest_open(count)
    }

    /// Whether the coordinator of the partition `coordinator` is still on this shard, and waits for this marker.
    pub fn awaits_marker(&self, coordinator: PartitionId, id: &str, marker: Marker, partition: PartitionId) -> bool {
        let ask = |machine: &mut TransactionCoordinator, context: &Context| {
            machine.awaits_marker(context, id, marker, partition)
        };
        self.transactions.with_machine(coordinator, ask) == Ok(true)
    }

    pub fn on_marker_written(&self, coordinator: PartitionId, id: &Arc<str>, marker: Marker, partition: PartitionId) {
        // A coordinator that has resigned needs no report, because its successor sends the marker again.
        let _ = self
            .transactions
            .with_machine(coordinator, |machine, context| machine.on_marker_written(context, id, marker, partition));
    }

    /// Whether this very shard has a replica of the partition.
    pub fn holds(&self, id: PartitionId) -> bool {
        self.replicas.replica(id).is_some()
    }

    /// Partitions that this very shard does not hold are left out.
    pub async fn statuses(&self, grants: &[PartitionGrant<Describe>]) -> Vec<ReplicaStatus> {
        let mut statuses = Vec::new();
        for chunk in grants.chunks(STATUSES_AT_ONCE) {
            let replicas = chunk.iter().filter_map(|grant| self.replicas.replica(grant.partition()));
            let pending = replicas.map(|replica| ReplyFuture::new(|reply| replica.status(reply)));
            statuses.extend(join_all(pending).await.into_iter().flatten());
        }
        statuses
    }

    /// Serves a replication link, if it comes from the node that it claims to come from.
    pub async fn serve_follower(&self, grant: NodeGrant, stream: Stream, purpose: Purpose, follower: NodeIdentity) {
        if grant.node() == follower.node {
            self.replicas.serve_follower(stream, purpose, follower).await;
        }
    }

    /// Gives a request to the group's coordinator. It fails with `NotCoordinator` if that is not on this very shard.
    pub fn with_coordinator<R: Right, T>(
        &self,
        grant: GroupGrant<R>,
        request: impl FnOnce(&mut GroupCoordinator, &Context) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.groups.with_coordinator(grant.group(), request)
    }

    pub fn not_coordinator(&self) -> Refusal {
        self.groups.not_coordinator()
    }

    /// The groups of this shard that are in one of `states`, and that the client `may_describe`.
    pub fn list_groups(&self, states: &[String], may_describe: impl Fn(&str) -> bool) -> Result<ListedGroups, Refusal> {
        let mut listed = self.groups.list(states)?;
        listed.groups.retain(|listed| may_describe(&listed.group));
        Ok(listed)
    }

    /// See [`GroupCoordinators::progress`].
    pub fn group_progress(&self, _: ClusterGrant, max_offsets: usize, members_of: Option<&str>) -> ShardProgress {
        self.groups.progress(max_offsets, members_of)
    }

    /// Adds what this shard has counted to the node's metrics.
    pub fn flush_metrics(&self) {
        self.replicas.metrics.flush();
    }

    pub async fn wait_for_write_capacity(&self, partitions: impl IntoIterator<Item = PartitionId>) {
        let mut is_own_shard_used = false;
        // A native request is for this very shard, and must not cost an allocation here.
        let mut others = BTreeSet::new();
        for id in partitions {
            match self.senders.shard_of(id) {
                shard if shard == self.shard => is_own_shard_used = true,
                shard => _ = others.insert(shard),
            }
        }
        let ask = |shard| {
            let (done, has_capacity) = oneshot::channel();
            self.outbox.spawn(shard, async |broker| {
                broker.router.replicas.wait_for_write_capacity().await;
                let _ = done.send(());
            });
            has_capacity
        };
        for has_capacity in others.into_iter().map(ask).collect::<Vec<_>>() {
            let _ = has_capacity.await;
        }
        if is_own_shard_used {
            self.replicas.wait_for_write_capacity().await;
        }
    }
}
