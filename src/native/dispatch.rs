//! Serving one stream of requests. A frame's kind and version together choose its handler.

use std::rc::Rc;

use abreast_net::frame::{Frame, Message};
use abreast_net::hello::Stream;
use abreast_net::rpc::{Request, Requests, Responder};
use abreast_net::{
    Refusal, admin as admin_wire, api, backup as backup_wire, coordination, groups as groups_wire, level,
    quotas as quotas_wire, transactions as transactions_wire,
};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_local;

use super::{admin, backup, groups, metadata, quotas, records, transactions};
use crate::broker::ClientSession;
use crate::controller::protocol::{self, Json};
use crate::metadata::QuotaKind;
use crate::replica::SendBudget;

/// The share of the stream's send budget that is taken for a response whose length the request does not limit.
const LARGE_RESPONSE_BYTES: usize = 1 << 20;

/// Builds a response and queues it, with the share of the send budget that it holds until it is sent.
type Respond = Box<dyn FnOnce(Responder, Option<OwnedSemaphorePermit>)>;
/// A request that is being handled. It is boxed so that the code which waits for it is compiled only once.
type Handling = LocalBoxFuture<'static, Result<Respond, Refusal>>;

/// Runs until the stream ends.
pub(super) async fn serve_requests(session: &Rc<ClientSession>, stream: Stream) {
    let mut requests = Requests::new(stream);
    let budget = SendBudget::default();
    while let Some((frame, responder)) = requests.next().await {
        tokio::select! {
            biased;
            () = apply_quotas(session, &frame) => {}
            () = responder.abandoned() => break,
        }
        if frame.is::<api::Produce>() {
            // The next frame is not read until this batch is on its way, which keeps the order of a producer's batches.
            records::produce(session, frame, responder).await;
        } else if frame.is::<transactions_wire::ProduceInTransaction>() && responder.version() >= 2 {
            records::produce_in_transaction(session, frame, responder).await;
        } else {
            dispatch(Call { session: session.clone(), budget: budget.clone(), responder }, frame);
        }
    }
    budget.close();
}

/// Waits until the client may make this request. No further request of the stream is read in the meantime.
async fn apply_quotas(session: &ClientSession, frame: &Frame) {
    session.wait_for_quota(QuotaKind::RequestTime).await;
    if frame.is::<api::Produce>() || frame.is::<transactions_wire::ProduceInTransaction>() {
        session.wait_for_quota(QuotaKind::ProducedBytes).await;
        session.charge_bytes(QuotaKind::ProducedBytes, frame.payload.len());
    } else if frame.is::<api::Fetch>() || frame.is::<transactions_wire::FetchCommitted>() {
        session.wait_for_quota(QuotaKind::FetchedBytes).await;
    }
}

fn dispatch(call: Call, frame: Frame) {
    macro_rules! table {
        ($($request:ty => $mode:ident($handler:expr),)*) => {
            match (frame.kind, frame.version) {
                $((<$request>::KIND, <$request>::VERSION) if <$request>::SINCE <= call.responder.version() => {
                    match frame.decode::<$request>() {
                        Ok(request) => call.$mode(request, $handler),
                        Err(error) => call.responder.refuse(protocol::refusal(error)),
                    }
                })*
                (Json::KIND, Json::VERSION) => call.shard_stats(frame),
                _ => call.responder.refuse(frame.unsupported()),
            }
        };
    }
    table! {
        api::Fetch => own_response(records::fetch),
        api::FindOffset => small(records::find_offset),
        api::DeleteRecords => small(records::delete_records),
        api::GetChecksum => small(records::checksum),
        api::GetLogStates => small(records::log_states),
        api::NewProducer => small(records::new_producer),
        api::GetMetadata => large_after_wait(metadata::metadata),
        api::GetEvents => large_after_wait(metadata::events),
        api::GetNodeStatus => small(admin::node_status),
        admin_wire::Administer => large(admin::administer),
        admin_wire::GetHealth => large(admin::health),
        admin_wire::GetMoves => large(admin::moves),
        admin_wire::ListAcls => large_for_version(admin::acls),
        admin_wire::ListUsers => large(admin::users),
        quotas_wire::SetClientId => small(quotas::set_client_id),
        quotas_wire::AlterQuotas => small(quotas::alter),
        quotas_wire::ListQuotas => large(quotas::list),
        backup_wire::ExportMetadata => large(backup::export),
        backup_wire::AlterGroupSettings => small(backup::alter_group_settings),
        abreast_net::mirror::MirrorRequest => large(backup::mirror),
        level::GetRelease => small(admin::release),
        level::GetReleases => large(admin::releases),
        level::RaiseLevel => small(admin::raise_level),
        groups_wire::FindCoordinator => large(groups::find_coordinator),
        groups_wire::JoinGroup => large(groups::join),
        groups_wire::SyncGroup => large(groups::sync),
        groups_wire::Heartbeat => large(groups::heartbeat),
        groups_wire::LeaveGroup => large(groups::leave),
        groups_wire::CommitOffsets => large(groups::commit_offsets),
        groups_wire::FetchOffsets => large(groups::fetch_offsets),
        groups_wire::DescribeGroup => large(groups::describe),
        groups_wire::ListGroups => large(groups::list),
        groups_wire::DeleteGroup => large(groups::delete),
        groups_wire::DeleteOffsets => large(groups::delete_offsets),
        transactions_wire::FindTransactionCoordinator => small(transactions::find_coordinator),
        transactions_wire::InitTransactions => small(transactions::init),
        transactions_wire::EndTransaction => small(transactions::end),
        transactions_wire::CommitOffsetsInTransaction => large(groups::commit_offsets_in_transaction),
        transactions_wire::FetchCommitted => own_response(records::fetch_committed),
        transactions_wire::FindStableOffset => small(records::find_stable_offset),
        transactions_wire::FetchStableOffsets => large(groups::fetch_stable_offsets),
        transactions_wire::ListTransactions => large(transactions::list),
        transactions_wire::DescribeTransaction => large(transactions::describe),
        transactions_wire::DescribeProducers => large(transactions::describe_producers),
        transactions_wire::AbortInPartition => small(transactions::abort_in_partition),
        coordination::WriteMarker => small(ClientSession::serve_node),
        coordination::VerifyTransaction => small(ClientSession::serve_node),
    }
}

/// One request's session, and the way to send its response. Each method is one way of limiting a response's memory.
struct Call {
    session: Rc<ClientSession>,
    budget: SendBudget,
    responder: Responder,
}

fn respond_with<M: Message>(build: impl FnOnce() -> M + 'static) -> Respond {
    Box::new(|responder, permit| responder.reply_with(&build(), Vec::new(), permit))
}

fn handling<M: Message + 'static>(response: impl Future<Output = Result<M, Refusal>> + 'static) -> Handling {
    response.map(|outcome| outcome.map(|message| respond_with(|| message))).boxed_local()
}

impl Call {
    /// For a response that is no longer than its request, or always short.
    fn small<R: Request<Reply: 'static>, F>(self, request: R, handler: fn(Rc<ClientSession>, R) -> F)
    where
        F: Future<Output = Result<R::Reply, Refusal>> + 'static,
    {
        spawn_for(self.session.clone(), finish(self.responder, handling(handler(self.session, request)), None));
    }

    /// For a response that may be large, and may be ready at once. The handler starts only when the stream's budget has
    /// space for the response. If the handler then has to wait, it holds no budget meanwhile.
    fn large<R: Request<Reply: 'static>, F>(self, request: R, handler: fn(Rc<ClientSession>, R) -> F)
    where
        F: Future<Output = Result<R::Reply, Refusal>> + 'static,
    {
        let handling = handling(handler(self.session.clone(), request));
        spawn_for(self.session, start_within_budget(self.responder, handling, self.budget));
    }

    /// Like [`large`](Self::large), for a response whose contents depend on the stream's protocol version.
    fn large_for_version<R: Request<Reply: 'static>, F>(self, request: R, handler: fn(Rc<ClientSession>, R, u16) -> F)
    where
        F: Future<Output = Result<R::Reply, Refusal>> + 'static,
    {
        let handling = handling(handler(self.session.clone(), request, self.responder.version()));
        spawn_for(self.session, start_within_budget(self.responder, handling, self.budget));
    }

    /// For a request that waits for the metadata to change. The handler returns a function that builds the response, and
    /// that function is called only when the stream's budget has space.
    fn large_after_wait<R: Request, F, B>(self, request: R, handler: fn(Rc<ClientSession>, R) -> F)
    where
        F: Future<Output = Result<B, Refusal>> + 'static,
        B: FnOnce() -> R::Reply + 'static,
    {
        let handling = handler(self.session.clone(), request).map(|outcome| outcome.map(respond_with)).boxed_local();
        spawn_for(self.session, finish(self.responder, handling, Some(self.budget)));
    }

    /// For a handler that uses the budget and sends the response by itself.
    fn own_response<R>(self, request: R, handler: fn(&ClientSession, R, SendBudget, Responder)) {
        handler(&self.session, request, self.budget, self.responder);
    }

    fn shard_stats(self, frame: Frame) {
        spawn_local(async move {
            let stats = self.session.shard_stats(|| protocol::decode(&frame).map_err(protocol::refusal)).await;
            protocol::reply(self.responder, stats);
        });
    }
}

/// Starts a task whose time counts against the client's request quota.
fn spawn_for(session: Rc<ClientSession>, task: impl Future<Output = ()> + 'static) {
    spawn_local(async move { session.charging_time(task).await });
}

async fn start_within_budget(responder: Responder, mut handling: Handling, budget: SendBudget) {
    let Some(permit) = budget.acquire(LARGE_RESPONSE_BYTES).await else { return };
    match handling.as_mut().now_or_never() {
        Some(Ok(respond)) => respond(responder, Some(permit)),
        Some(Err(refusal)) => responder.refuse(refusal),
        None => {
            drop(permit);
            finish(responder, handling, None).await;
        }
    }
}

/// Waits for the handler, then for space in `budget` if there is one, and responds. It gives up if the stream ends.
async fn finish(responder: Responder, handling: Handling, budget: Option<SendBudget>) {
    let ready = async {
        let respond = handling.await?;
        let permit = match budget {
            Some(budget) => budget.acquire(LARGE_RESPONSE_BYTES).await,
            None => None,
        };
        Ok((respond, permit))
    };
    tokio::select! {
        biased;
        outcome = ready => match outcome {
            Ok((respond, permit)) => respond(responder, permit),
            Err(refusal) => responder.refuse(refusal),
        },
        () = responder.abandoned() => {}
    }
}
