//! The native requests about records.
//!
//! A handler here that is not an `async fn` sends its request to the replica before it returns. So the replica gets the
//! requests of one stream in the order in which the client sent them.

use std::rc::Rc;
use std::time::Instant;

use abreast_net::frame::{Frame, Message};
use abreast_net::rpc::Responder;
use abreast_net::{Refusal, api, transactions};
use abreast_record::{BatchHeader, PartitionId};
use bytes::Bytes;
use futures_util::TryFutureExt;

use super::duration;
use crate::broker::{ClientSession, ProduceRequest, limit_wait};
use crate::controller::protocol;
use crate::metadata::QuotaKind;
use crate::replica::{
    AppendReply, Appended, Checksum, ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset, OffsetQuery,
    SendBudget,
};
use crate::replication::{Acks, IsolationLevel, TransactionVersion};

const MAX_FETCH_BYTES: usize = 4 << 20;

fn to_wire(Appended { base_offset, log_start, append_time }: Appended) -> api::Produced {
    api::Produced { base_offset, log_start, append_time }
}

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
    let reply: AppendReply = Box::new(move |outcome| match acks {
        Acks::None => responder.skip(),
        Acks::Leader | Acks::All => responder.reply(outcome.map(to_wire).map_err(|error| error.refusal)),
    });
    let timeout = duration(timeout);
    let request =
        ProduceRequest { batch: frame.payload, acks, timeout, follows_refused_batch: false, transaction: None };
    pass_on(session, partition, request, reply).await;
}

/// Like [`produce`].
pub(super) async fn produce_in_transaction(session: &ClientSession, frame: Frame, responder: Responder) {
    let admitted = frame.decode().map_err(protocol::refusal).and_then(|request: transactions::ProduceInTransaction| {
        Ok((session.transaction_context(&request.id, TransactionVersion::V2)?, request))
    });
    let (transaction, transactions::ProduceInTransaction { partition, timeout, .. }) = match admitted {
        Ok(admitted) => admitted,
        Err(refusal) => return responder.refuse(refusal),
    };
    let reply: AppendReply = Box::new(move |outcome| {
        responder.reply(outcome.map(to_wire).map(transactions::ProducedInTransaction).map_err(|error| error.refusal))
    });
    let request = ProduceRequest {
        batch: frame.payload,
        acks: Acks::All,
        timeout: duration(timeout),
        follows_refused_batch: false,
        transaction: Some(transaction),
    };
    pass_on(session, partition, request, reply).await;
}

async fn pass_on(session: &ClientSession, partition: PartitionId, request: ProduceRequest, reply: AppendReply) {
    session.produce(partition, request, reply).await;
    session.broker().wait_for_write_capacity([partition]).await;
}

pub(super) fn fetch(session: &ClientSession, request: api::Fetch, budget: SendBudget, responder: Responder) {
    let header =
        |fetched: &Fetched| api::Fetched { high_watermark: fetched.high_watermark, log_start: fetched.log_start };
    fetch_with(session, request, IsolationLevel::ReadUncommitted, budget, responder, header);
}

pub(super) fn fetch_committed(
    session: &ClientSession,
    transactions::FetchCommitted(request): transactions::FetchCommitted,
    budget: SendBudget,
    responder: Responder,
) {
    let header = |fetched: &Fetched| transactions::FetchedCommitted { stable_end: fetched.stable_end };
    fetch_with(session, request, IsolationLevel::ReadCommitted, budget, responder, header);
}

fn fetch_with<M: Message + 'static>(
    session: &ClientSession,
    request: api::Fetch,
    isolation: IsolationLevel,
    budget: SendBudget,
    responder: Responder,
    header: fn(&Fetched) -> M,
) {
    let api::Fetch { partition, leader_epoch, offset, last_epoch, max_bytes, max_wait } = request;
    let request = FetchRequest {
        is_urgent: false,
        position: FetchPosition { current_leader_epoch: Some(leader_epoch), offset, last_epoch, isolation },
        max_bytes: (max_bytes as usize).min(session.max_fetch_bytes()).clamp(1, MAX_FETCH_BYTES),
        deadline: Instant::now() + limit_wait(duration(max_wait)),
        budget,
    };
    let meter = session.meter(QuotaKind::FetchedBytes);
    let reply = Box::new(move |outcome| match outcome {
        Ok(fetched) => {
            let batches = visible_batches(&fetched);
            meter.inspect(|meter| meter.charge(Instant::now(), batches.iter().map(Bytes::len).sum::<usize>() as f64));
            responder.reply_with(&header(&fetched), batches, fetched.permit)
        }
        Err(refusal) => responder.refuse(refusal),
    });
    session.fetch(partition, request, reply);
}

/// Markers and aborted batches are sent as batches with no records, which a client of every release skips.
fn visible_batches(Fetched { batches, aborted, .. }: &Fetched) -> Vec<Bytes> {
    let is_hidden = |header: &BatchHeader| header.marker().is_some() || aborted.transaction_of(header).is_some();
    batches
        .iter()
        .map(|batch| if is_hidden(&batch.header) { batch.emptied().bytes } else { batch.bytes.clone() })
        .collect()
}

pub(super) fn find_offset(
    session: Rc<ClientSession>,
    request: api::FindOffset,
) -> impl Future<Output = Result<api::FoundOffset, Refusal>> {
    find_offset_with(&session, request, IsolationLevel::ReadUncommitted)
}

pub(super) fn find_stable_offset(
    session: Rc<ClientSession>,
    transactions::FindStableOffset(request): transactions::FindStableOffset,
) -> impl Future<Output = Result<transactions::FoundStableOffset, Refusal>> {
    find_offset_with(&session, request, IsolationLevel::ReadCommitted).map_ok(transactions::FoundStableOffset)
}

fn find_offset_with(
    session: &ClientSession,
    request: api::FindOffset,
    isolation: IsolationLevel,
) -> impl Future<Output = Result<api::FoundOffset, Refusal>> + use<> {
    let query = match request.query {
        api::OffsetQuery::Earliest => OffsetQuery::Earliest,
        api::OffsetQuery::Latest => OffsetQuery::Latest,
        api::OffsetQuery::Time(timestamp) => OffsetQuery::Time(timestamp),
        api::OffsetQuery::MaxTime => OffsetQuery::MaxTime,
        api::OffsetQuery::EndOfEpoch(epoch) => OffsetQuery::EndOfEpoch(epoch),
    };
    let found = session.find_offset(request.partition, Some(request.leader_epoch), query, isolation);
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
