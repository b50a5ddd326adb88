//! Requests about records, by either protocol. Each is checked, and handed to a replica.

use std::time::Instant;

use abreast_net::access::Operation;
use abreast_net::api::{self, Acks, OffsetQuery};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchError, Checked, LeaderEpoch, PartitionId};
use bytes::BytesMut;

use super::{Visit, wait};
use crate::access::On;
use crate::replica::{Asked, Fetch, Fetched, Input, Looked, Place, Reply, Room, check_batch};
use crate::replication::Write;

impl Visit {
    fn pass(&self, operation: Operation, id: PartitionId, input: Input) {
        match self.check_partition(operation, id) {
            Ok(()) => self.tell(id, input),
            Err(refusal) => input.refuse(refusal),
        }
    }

    /// Returns once the batch is on its way to its replica, so that the next can follow it.
    pub async fn write(
        &self,
        id: PartitionId,
        batch: BytesMut,
        acks: Acks,
        timeout: u32,
        waiter: Reply<api::Produced>,
    ) {
        let arrived = Instant::now();
        if let Err(refusal) = self.check_partition(Operation::Write, id).and_then(|()| self.check_writable(id)) {
            return waiter(Err(refusal));
        }
        let error = match check_batch(batch).await {
            Ok((Checked { header, keyless }, bytes)) => {
                let deadline = arrived + wait(timeout);
                return self.tell(id, Input::Write(Write { header, keyless, bytes, acks, deadline, waiter }, arrived));
            }
            Err(error) => error,
        };
        let code = match error {
            BatchError::Crc { .. } | BatchError::Version(3..) => ErrorCode::CorruptMessage,
            BatchError::AppendTime => ErrorCode::InvalidTimestamp,
            _ => ErrorCode::InvalidRecord,
        };
        waiter(Err(Refusal::new(code, error)));
    }

    pub fn look(&self, id: PartitionId, place: Place) -> Asked<Looked> {
        Asked::by(|reply| self.pass(Operation::Read, id, Input::Look(place, reply)))
    }

    pub(super) fn fetch(&self, id: PartitionId, fetch: Fetch) {
        let (meters, reply) = (self.neighbours.meters.clone(), fetch.reply);
        let reply = Box::new(move |outcome: Result<Fetched, Refusal>| {
            meters.bytes_consumed.add(outcome.iter().flat_map(|it| &it.batches).map(|batch| batch.bytes.len()).sum());
            reply(outcome);
        });
        self.pass(Operation::Read, id, Input::Fetch(Fetch { reply, ..fetch }));
    }

    /// What is committed now. The caller bounds the memory that it takes.
    pub fn read(&self, id: PartitionId, place: Place, max_bytes: usize) -> Asked<Fetched> {
        let (room, deadline) = (Room::default(), Instant::now());
        Asked::by(|reply| self.fetch(id, Fetch { place, max_bytes, deadline, room, taken: None, reply }))
    }

    pub fn find_offset(
        &self,
        id: PartitionId,
        believed: Option<LeaderEpoch>,
        query: OffsetQuery,
    ) -> Asked<api::FoundOffset> {
        Asked::by(|reply| self.pass(Operation::Describe, id, Input::FindOffset { believed, query, reply }))
    }

    pub fn delete_records(&self, request: api::DeleteRecords) -> Asked<api::RecordsDeleted> {
        let (before, deadline) = (request.before, Instant::now() + wait(request.timeout));
        Asked::by(|reply| {
            self.pass(Operation::Delete, request.partition, Input::DeleteRecords { before, deadline, reply })
        })
    }

    pub(super) fn checksum(&self, request: api::GetChecksum) -> Asked<api::Checksum> {
        Asked::by(|reply| self.pass(Operation::Read, request.partition, Input::Checksum(request, reply)))
    }

    /// Of this shard's replicas.
    pub async fn log_states(&self, request: api::GetLogStates) -> Result<api::LogStates, Refusal> {
        let mut partitions = request.partitions;
        if !self.may(Operation::Describe, On::Cluster) {
            partitions.retain(|&id| self.neighbours.replicas.borrow().contains_key(&id));
            partitions.iter().try_for_each(|&id| self.check_partition(Operation::Describe, id))?;
        }
        Ok(api::LogStates { logs: self.standings(&partitions).await.into_iter().map(|it| it.log).collect() })
    }

    pub fn new_producer(&self) -> Result<api::ProducerGranted, Refusal> {
        if !self.may(Operation::IdempotentWrite, On::Cluster) {
            self.check_writer()?;
        }
        let (view, serial) = (self.control.view.borrow(), self.producers_granted.get());
        let registered = view.epoch.and_then(|_| view.image.nodes.get(&self.claim.node));
        let none_left =
            || Refusal::new(ErrorCode::NotController, format!("node {} has no producer ids to give", self.claim.node));
        let id = registered.and_then(|node| node.producer_id(self.shard as u8, serial)).ok_or_else(none_left)?;
        self.producers_granted.set(serial + 1);
        Ok(api::ProducerGranted { id })
    }
}
