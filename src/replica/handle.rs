//! The typed way to one replica.

use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_record::{LeaderEpoch, Offset};
use actix::Addr;
use tokio::sync::oneshot;

use super::actor::{Command, LinkEvent, ReplicaActor, Setup};
use super::cleaner::CleanerTurn;
use super::consumers::PendingFetch;
use super::{
    ActiveProducer, Append, AppendReply, Checksum, ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset,
    OffsetQuery, Probe, ReplicaStatus, Reply,
};
use crate::replication::{CopiedBatches, IsolationLevel};

/// Sends requests to one replica's actor, from the thread of that replica's shard. It is cheap to clone.
///
/// The actor takes requests in the order in which they were sent. If it stops first, it drops their replies unanswered.
#[derive(Clone)]
pub struct ReplicaHandle(Rc<Addr<ReplicaActor>>);

impl ReplicaHandle {
    pub(super) fn new(address: Addr<ReplicaActor>) -> ReplicaHandle {
        ReplicaHandle(Rc::new(address))
    }

    /// The reply comes once the batch has the acks that it asks for.
    pub fn append(&self, request: Append, reply: AppendReply) {
        self.0.do_send(Command::Append(request, reply));
    }

    /// The reply comes once the batches are committed.
    pub fn copy(&self, copied: CopiedBatches, reply: AppendReply) {
        self.0.do_send(Command::Copy(copied, reply));
    }

    pub fn fetch(&self, request: FetchRequest, reply: Reply<Fetched>) {
        self.0.do_send(Command::Fetch(PendingFetch { request, permit: None, reply }));
    }

    pub fn probe(&self, position: FetchPosition, reply: Reply<Probe>) {
        self.0.do_send(Command::Probe(position, reply));
    }

    pub fn find_offset(
        &self,
        current_leader_epoch: Option<LeaderEpoch>,
        query: OffsetQuery,
        isolation: IsolationLevel,
        reply: Reply<FoundOffset>,
    ) {
        self.0.do_send(Command::FindOffset { current_leader_epoch, query, isolation, reply });
    }

    /// Deletes the records below an offset, or all committed records. The reply is the new start of the log, and comes
    /// once no in-sync replica has the records.
    pub fn delete_records(&self, before: Option<Offset>, deadline: Instant, reply: Reply<Offset>) {
        self.0.do_send(Command::DeleteRecords { before, deadline, reply });
    }

    pub fn checksum(&self, request: ChecksumRequest, reply: Reply<Checksum>) {
        self.0.do_send(Command::Checksum(request, reply));
    }

    pub fn status(&self, reply: Reply<ReplicaStatus>) {
        self.0.do_send(Command::Status(reply));
    }

    pub fn describe_producers(&self, reply: Reply<Vec<ActiveProducer>>) {
        self.0.do_send(Command::DescribeProducers(reply));
    }

    /// The reply is the end of the log. Each earlier append is below that offset, or will never be in the log.
    pub fn settle_appends(&self, reply: Reply<Offset>) {
        self.0.do_send(Command::SettleAppends(reply));
    }

    pub(super) fn configure(&self, setup: Setup) {
        self.0.do_send(Command::Configure(setup));
    }

    pub(super) fn on_link(&self, event: LinkEvent) {
        self.0.do_send(Command::Link(event));
    }

    pub(super) fn apply_retention(&self) {
        self.0.do_send(Command::ApplyRetention);
    }

    pub(super) fn expire_producers(&self, period: Duration) {
        self.0.do_send(Command::ExpireProducers(period));
    }

    pub(super) fn compact(&self, turn: CleanerTurn) {
        self.0.do_send(Command::Compact(turn));
    }

    /// Stops the replica. The result is the end of its log, once that is synced and closed.
    pub(super) fn close(&self) -> oneshot::Receiver<Offset> {
        let (done, closed) = oneshot::channel();
        self.0.do_send(Command::Close(done));
        closed
    }

    /// Stops the replica, and deletes its log.
    pub(super) fn remove(&self, done: oneshot::Sender<()>) {
        self.0.do_send(Command::Remove(done));
    }
}
