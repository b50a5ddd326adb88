//! The native protocol's requests, checked and handed to the replica, the metadata or the controller.

use std::cell::Cell;
use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_net::api::{self, Acks};
use abreast_net::frame::{Frame, Message};
use abreast_net::hello::{Claim, Stream};
use abreast_net::rpc::{Requests, Responder};
use abreast_net::{ErrorCode, NetError, Refusal, groups};
use abreast_record::{BatchError, Checked, PartitionId};
use abreast_storage::disk::Engine;
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::metadata;
use super::session::{ControlHandle, View};
use crate::groups::Coordinators;
use crate::replica::{Fetch, Fetched, Input, Neighbours, Reply, Room, check_batch};
use crate::replication::Write;

/// No request waits longer, whatever it asks for.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const LONG_REPLY_BYTES: usize = 1 << 20;
const MAX_FETCH_BYTES: usize = 4 << 20;

pub(super) struct Clients {
    neighbours: Rc<Neighbours>,
    pub(super) control: ControlHandle,
    pub(super) groups: Rc<Coordinators>,
    pub claim: Claim,
    engine: Engine,
    shard: u8,
    producers_granted: Cell<u32>,
}

fn wait(millis: u32) -> Duration {
    Duration::from_millis(millis.into()).min(LONGEST_WAIT)
}

fn refusal(error: NetError) -> Refusal {
    match error {
        NetError::Refused(refusal) => refusal,
        NetError::Lost(_) => Refusal::new(ErrorCode::NotController, error),
        _ => Refusal::new(ErrorCode::InvalidRequest, error),
    }
}

fn no_controller() -> Refusal {
    let message = "no active controller answered in time; a majority of the controller voters must be running";
    Refusal::new(ErrorCode::RequestTimedOut, message)
}

impl Clients {
    pub fn new(neighbours: Rc<Neighbours>, control: ControlHandle, claim: Claim, engine: Engine, shard: u8) -> Clients {
        let groups = Coordinators::new(neighbours.clone());
        Clients { neighbours, control, groups, claim, engine, shard, producers_granted: Cell::new(0) }
    }

    pub async fn serve(self: Rc<Self>, stream: Stream, peer: IpAddr) {
        let (mut requests, room) = (Requests::new(stream), Room::default());
        while let Some((frame, responder)) = requests.next().await {
            if frame.is::<api::Produce>() {
                self.produce(frame, responder).await;
                self.neighbours.store.room().await;
            } else {
                self.dispatch(frame, responder, &room, peer);
            }
        }
        room.close();
    }

    fn dispatch(self: &Rc<Self>, frame: Frame, responder: Responder, room: &Room, peer: IpAddr) {
        macro_rules! route {
            ($($request:ty => $handler:expr,)*) => {
                match frame.kind {
                    $(<$request>::KIND => match frame.decode::<$request>() {
                        Ok(request) => $handler(request, responder),
                        Err(error) => responder.refuse(refusal(error)),
                    },)*
                    _ => responder.refuse(frame.unsupported()),
                }
            };
        }
        macro_rules! group {
            ($method:ident) => {
                |request, responder| {
                    let this = self.clone();
                    soon_at_length(responder, room, async move { this.$method(request).await })
                }
            };
        }
        route! {
            api::Fetch => |request, responder| self.fetch(request, room, responder),
            api::FindOffset => |request, responder| self.find_offset(request, responder),
            api::GetChecksum => |request: api::GetChecksum, responder: Responder| {
                self.tell(request.partition, Input::Checksum(request, Box::new(|outcome| responder.reply(outcome))));
            },
            api::GetLogStates => |request, responder| later(responder, self.clone().log_states(request)),
            api::GetMetadata => |request, responder| later_at_length(responder, room, self.clone().metadata(request)),
            api::GetEvents => |request, responder| later_at_length(responder, room, self.clone().events(request)),
            api::Administer => |request, responder| {
                let this = self.clone();
                later(responder, async move { this.administer(request).await })
            },
            api::NewProducer => |_, responder: Responder| responder.reply(self.new_producer()),
            api::GetNodeStatus => |_, responder: Responder| responder.reply(Ok(self.status())),
            groups::FindCoordinator => group!(find_coordinator),
            groups::JoinGroup => |request: groups::JoinGroup, responder| {
                let client_host = format!("/{}", peer.to_canonical());
                group!(join_group)(groups::JoinGroup { client_host, ..request }, responder)
            },
            groups::SyncGroup => group!(sync_group),
            groups::Heartbeat => group!(heartbeat),
            groups::LeaveGroup => group!(leave_group),
            groups::CommitOffsets => group!(commit_offsets),
            groups::FetchOffsets => group!(fetch_offsets),
            groups::DescribeGroup => group!(describe_group),
            groups::ListGroups => group!(list_groups),
            groups::DeleteGroup => group!(delete_group),
            groups::DeleteOffsets => group!(delete_offsets),
        }
    }

    fn not_held(&self, id: PartitionId) -> Refusal {
        let image = &self.control.view.borrow().image;
        if id.topic <= image.last_topic && !image.topics.contains_key(&id.topic) {
            return Refusal::new(ErrorCode::UnknownTopicOrPartition, "the topic has been deleted");
        }
        Refusal::new(
            ErrorCode::NotLeaderOrFollower,
            format!("this shard of node {} does not hold the partition", self.claim.node),
        )
    }

    fn tell(&self, id: PartitionId, input: Input) {
        match self.neighbours.tell(id, input) {
            Some(Input::Write(Write { waiter: reply, .. }) | Input::FindOffset { reply, .. }) => {
                reply(Err(self.not_held(id)))
            }
            Some(Input::Checksum(_, reply)) => reply(Err(self.not_held(id))),
            Some(Input::Fetch(fetch)) => (fetch.reply)(Err(self.not_held(id))),
            _ => {}
        }
    }

    async fn produce(&self, frame: Frame, responder: Responder) {
        let api::Produce { partition, acks, timeout } = match frame.decode() {
            Ok(request) => request,
            Err(error) => return responder.refuse(refusal(error)),
        };
        let waiter: Reply<_> = Box::new(move |outcome| match acks {
            Acks::None => responder.skip(),
            Acks::Leader | Acks::All => responder.reply(outcome.map(|base_offset| api::Produced { base_offset })),
        });
        if let Err(refusal) = self.check_writable(partition) {
            return waiter(Err(refusal));
        }
        match check_batch(frame.payload).await {
            Ok((Checked { header, keyless }, bytes)) => self.tell(
                partition,
                Input::Write(Write { header, keyless, bytes, acks, deadline: Instant::now() + wait(timeout), waiter }),
            ),
            Err(error @ BatchError::Crc { .. }) => waiter(Err(Refusal::new(ErrorCode::CorruptMessage, error))),
            Err(error) => waiter(Err(Refusal::new(ErrorCode::InvalidRecord, error))),
        }
    }

    fn fetch(&self, request: api::Fetch, room: &Room, responder: Responder) {
        let reply = Box::new(|outcome| match outcome {
            Ok(Fetched { high_watermark, log_start, batches, room }) => {
                let payload = batches.into_iter().map(|batch| batch.bytes).collect();
                responder.reply_with(&api::Fetched { high_watermark, log_start }, payload, room);
            }
            Err(refusal) => responder.refuse(refusal),
        });
        let fetch = Fetch {
            believed: Some(request.leader_epoch),
            offset: request.offset,
            last_epoch: request.last_epoch,
            max_bytes: (request.max_bytes as usize).clamp(1, MAX_FETCH_BYTES),
            deadline: Instant::now() + wait(request.max_wait),
            room: room.clone(),
            taken: None,
            reply,
        };
        self.tell(request.partition, Input::Fetch(fetch));
    }

    fn find_offset(&self, request: api::FindOffset, responder: Responder) {
        let reply: Reply<_> = Box::new(|outcome| responder.reply(outcome.map(|offset| api::FoundOffset { offset })));
        self.tell(
            request.partition,
            Input::FindOffset { believed: Some(request.leader_epoch), query: request.query, reply },
        );
    }

    async fn log_states(self: Rc<Self>, request: api::GetLogStates) -> Result<api::LogStates, Refusal> {
        let asked = request.partitions.into_iter().map(|id| {
            let (reply, state) = oneshot::channel();
            self.neighbours.tell(id, Input::Describe(reply));
            state
        });
        Ok(api::LogStates { logs: futures_util::future::join_all(asked).await.into_iter().flatten().collect() })
    }

    /// The node's view once `ready` holds of it, or as it is when the wait is over.
    pub(super) async fn view_when(&self, max_wait: u32, ready: impl FnMut(&View) -> bool) -> Result<View, Refusal> {
        let mut view = self.control.view.clone();
        let _ = timeout(wait(max_wait), view.wait_for(ready)).await;
        let starting = || {
            Refusal::new(ErrorCode::NotController, format!("node {} has not yet reached a controller", self.claim.node))
        };
        Some(view.borrow().clone()).filter(|view| view.image.version > 0).ok_or_else(starting)
    }

    async fn metadata(self: Rc<Self>, request: api::GetMetadata) -> Result<impl FnOnce() -> api::Metadata, Refusal> {
        let view = self.view_when(request.max_wait, |view| view.image.version >= request.min_version.max(1)).await?;
        Ok(move || metadata::describe(&view.image, self.claim.cluster, self.control.active_node(), request))
    }

    async fn events(self: Rc<Self>, request: api::GetEvents) -> Result<impl FnOnce() -> api::Events, Refusal> {
        let view = self.view_when(request.max_wait, |view| view.image.event_count > request.from).await?;
        Ok(move || metadata::events(&view.image, &request))
    }

    pub async fn administer(&self, mut request: api::Administer) -> Result<api::Administered, Refusal> {
        super::groups::guard_offsets_topic(&self.control.view.borrow().image, &mut request.change)?;
        let call = self.control.call(async |caller| caller.call(&request).await);
        timeout(wait(request.timeout), call).await.map_err(|_| no_controller())?.map_err(refusal)
    }

    fn new_producer(&self) -> Result<api::ProducerGranted, Refusal> {
        let (view, serial) = (self.control.view.borrow(), self.producers_granted.get());
        let registered = view.epoch.and_then(|_| view.image.nodes.get(&self.claim.node));
        let none_left =
            || Refusal::new(ErrorCode::NotController, format!("node {} has no producer ids to give", self.claim.node));
        let id = registered.and_then(|node| node.producer_id(self.shard, serial)).ok_or_else(none_left)?;
        self.producers_granted.set(serial + 1);
        Ok(api::ProducerGranted { id })
    }

    fn status(&self) -> api::NodeStatus {
        let view = self.control.view.borrow();
        let serving = view.epoch.is_some() && view.image.is_active(self.claim.node);
        api::NodeStatus {
            node: self.claim.node,
            serving,
            voting: *self.control.voting.borrow(),
            version: env!("CARGO_PKG_VERSION").into(),
            disk_engine: self.engine.name().into(),
        }
    }
}

/// Answers from a task of its own, which ends early if the client goes away.
fn later<M: Message>(responder: Responder, work: impl Future<Output = Result<M, Refusal>> + 'static) {
    spawn_local(async move {
        tokio::select! {
            outcome = work => responder.reply(outcome),
            () = responder.abandoned() => {}
        }
    });
}

/// For work that may end at once, with a long reply. It begins only when the stream has room, and holds none if it
/// has to wait.
fn soon_at_length<M: Message>(
    responder: Responder,
    room: &Room,
    work: impl Future<Output = Result<M, Refusal>> + 'static,
) {
    let room = room.clone();
    spawn_local(async move {
        let Some(room) = room.take(LONG_REPLY_BYTES).await else { return };
        let mut work = pin!(work);
        match work.as_mut().now_or_never() {
            Some(Ok(reply)) => return responder.reply_with(&reply, Vec::new(), Some(room)),
            Some(Err(refusal)) => return responder.refuse(refusal),
            None => drop(room),
        }
        tokio::select! {
            outcome = work => responder.reply(outcome),
            () = responder.abandoned() => {}
        }
    });
}

/// For a reply that can be far longer than its request. It is built only when the stream has room.
fn later_at_length<M: Message, B: FnOnce() -> M>(
    responder: Responder,
    room: &Room,
    work: impl Future<Output = Result<B, Refusal>> + 'static,
) {
    let room = room.clone();
    spawn_local(async move {
        tokio::select! {
            (outcome, room) = async { (work.await, room.take(LONG_REPLY_BYTES).await) } => match outcome {
                Ok(build) => responder.reply_with(&build(), Vec::new(), room),
                Err(refusal) => responder.refuse(refusal),
            },
            () = responder.abandoned() => {}
        }
    });
}
