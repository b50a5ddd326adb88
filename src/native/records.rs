//! The native requests about records.
//!
//! A handler here that is not an `async fn` sends its request to the replica before it returns. So the replica gets the
//! requests of one stream in the order in which the client sent them.

use std::rc::Rc;
use std::time::Instant;

use abreast_net::frame::Frame;
use abreast_net::rpc::Responder;
use abreast_net::{Refusal, api};
use futures_util::TryFutureExt;

use super::duration;
use crate::broker::{ClientSession, ProduceRequest, limit_wait};
use crate::controller::protocol;
use crate::replica::{
    AppendReply, Appended, Checksum, ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset, OffsetQuery,
    SendBudget,
};
use crate::replication::Acks;

const MAX_FETCH_BYTES: usize = 4 << 20;

/// Returns once the batch is on its way and the partition's disk can take more.
pub(super) async fn produce(session: &ClientSession, frame: Frame, responder: Responder) {
    let api::Produce { partition, acks, timeout } = match frame.decode() {
        Ok(request) => request,
        Err(error) => return responder.refuse(protocol::refusal(error)),
    };
    let acks = match acks {
        api::Acks::None => Acks::None,
        api::Acks::Leader => Acks::Leader,
        api::Acks::All => Acks::All,
    };
    let to_wire =
        |Appended { base_offset, log_start, append_time }| api::Produced { base_offset, log_start, append_time };
    let reply: AppendReply = Box::new(move |outcome| match acks {
        Acks::None => responder.skip(),
        Acks::Leader | Acks::All => responder.reply(outcome.map(to_wire).map_err(|error| error.refusal)),
    });
    let request =
        ProduceRequest { batch: frame.payload, acks, timeout: duration(timeout), follows_refused_batch: false };
    session.produce(partition, request, reply).await;
    session.broker().wait_for_write_capacity([partition]).await;
}

pub(super) fn fetch(session: &ClientSession, request: api::Fetch, budget: SendBudget, responder: Responder) {
    let api::Fetch { partition, leader_epoch, offset, last_epoch, max_bytes, max_wait } = request;
    let request = FetchRequest {
        is_urgent: false,
        position: FetchPosition { current_leader_epoch: Some(leader_epoch), offset, last_epoch },
        max_bytes: (max_bytes as usize).clamp(1, MAX_FETCH_BYTES),
        deadline: Instant::now() + limit_wait(duration(max_wait)),
        budget,
    };
    let reply = Box::new(|outcome| match outcome {
        Ok(Fetched { high_watermark, log_start, batches, permit }) => {
            let payload = batches.into_iter().map(|batch| batch.bytes).collect();
            responder.reply_with(&api::Fetched { high_watermark, log_start }, payload, permit);
        }
        Err(refusal) => responder.refuse(refusal),
    });
    session.fetch(partition, request, reply);
}

pub(super) fn find_offset(
    session: Rc<ClientSession>,
    request: api::FindOffset,
) -> impl Future<Output = Result<api::FoundOffset, Refusal>> {
    let query = match request.query {
        api::OffsetQuery::Earliest => OffsetQuery::Earliest,
        api::OffsetQuery::Latest => OffsetQuery::Latest,
        api::OffsetQuery::Time(timestamp) => OffsetQuery::Time(timestamp),
        api::OffsetQuery::MaxTime => OffsetQuery::MaxTime,
        api::OffsetQuery::EndOfEpoch(epoch) => OffsetQuery::EndOfEpoch(epoch),
    };
    let found = session.find_offset(request.partition, Some(request.leader_epoch), query);
    found.map_ok(|FoundOffset { offset, timestamp, epoch }| api::FoundOffset { offset, timestamp, epoch })
}

pub(super) fn delete_records(
    session: Rc<ClientSession>,
    request: api::DeleteRecords,
) -> impl Future<Output = Result<api::RecordsDeleted, Refusal>> {
    let deleted = session.delete_records(request.partition, request.before, duration(request.timeout));
    deleted.map_ok(|log_start| api::RecordsDeleted { log_start })
}

pub(super) fn checksum(
    session: Rc<ClientSession>,
    request: api::GetChecksum,
) -> impl Future<Output = Result<api::Checksum, Refusal>> {
    let api::GetChecksum { partition, from, until, sum } = request;
    let summed = session.checksum(partition, ChecksumRequest { from, until, sum });
    summed.map_ok(|Checksum { next, bytes, sum }| api::Checksum { next, bytes, sum })
}

pub(super) async fn log_states(
    session: Rc<ClientSession>,
    request: api::GetLogStates,
) -> Result<api::LogStates, Refusal> {
    let logs = session.replica_statuses(request.partitions).await?.into_iter().map(|status| api::LogState {
        partition: status.partition,
        start: status.start,
        high_watermark: status.high_watermark,
        end: status.end,
        size_bytes: status.size_bytes,
    });
    Ok(api::LogStates { logs: logs.collect() })
}

pub(super) async fn new_producer(
    session: Rc<ClientSession>,
    _: api::NewProducer,
) -> Result<api::ProducerGranted, Refusal> {
    Ok(api::ProducerGranted { id: session.new_producer_id()? })
}
