//! The native protocol: each frame is decoded, and handed to the node's request of its kind.

use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Instant;

use abreast_net::api::{self, Acks};
use abreast_net::frame::{Frame, Message};
use abreast_net::hello::Stream;
use abreast_net::rpc::{Requests, Responder};
use abreast_net::{Refusal, groups};
use futures_util::FutureExt;
use tokio::task::spawn_local;

use super::metadata;
use super::requests::{Clients, refusal, wait};
use crate::replica::{Fetch, Fetched, Input, Place, Reply, Room};

const LONG_REPLY_BYTES: usize = 1 << 20;
const MAX_FETCH_BYTES: usize = 4 << 20;

impl Clients {
    pub(super) async fn serve(self: Rc<Self>, stream: Stream, peer: IpAddr) {
        let (mut requests, room) = (Requests::new(stream), Room::default());
        while let Some((frame, responder)) = requests.next().await {
            if frame.is::<api::Produce>() {
                self.produce(frame, responder).await;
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
        let this = self.clone();
        route! {
            api::Fetch => |request, responder| self.fetch(request, room, responder),
            api::FindOffset => |api::FindOffset { partition, leader_epoch, query }, responder| {
                later(responder, self.find_offset(partition, Some(leader_epoch), query))
            },
            api::DeleteRecords => |request, responder| later(responder, self.delete_records(request)),
            api::GetChecksum => |request: api::GetChecksum, responder: Responder| {
                self.tell(request.partition, Input::Checksum(request, Box::new(|outcome| responder.reply(outcome))));
            },
            api::GetLogStates => |request, responder| later(responder, async move { this.log_states(request).await }),
            api::GetMetadata => |request, responder| later_at_length(responder, room, this.metadata(request)),
            api::GetEvents => |request, responder| later_at_length(responder, room, this.events(request)),
            api::Administer => |request, responder| later(responder, async move { this.administer(request).await }),
            api::NewProducer => |_, responder: Responder| responder.reply(self.new_producer()),
            api::GetNodeStatus => |_, responder: Responder| responder.reply(Ok(self.status())),
            groups::FindCoordinator => group!(find_coordinator),
            groups::JoinGroup => |request: groups::JoinGroup, responder| {
                let client_host = crate::groups::host_name(peer);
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

    async fn produce(&self, frame: Frame, responder: Responder) {
        let api::Produce { partition, acks, timeout } = match frame.decode() {
            Ok(request) => request,
            Err(error) => return responder.refuse(refusal(error)),
        };
        let reply: Reply<_> = Box::new(move |outcome| match acks {
            Acks::None => responder.skip(),
            Acks::Leader | Acks::All => responder.reply(outcome),
        });
        self.write(partition, frame.payload, acks, timeout, reply).await;
        self.disk_room(partition).await;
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
            place: Place {
                believed: Some(request.leader_epoch),
                offset: request.offset,
                last_epoch: request.last_epoch,
            },
            max_bytes: (request.max_bytes as usize).clamp(1, MAX_FETCH_BYTES),
            deadline: Instant::now() + wait(request.max_wait),
            room: room.clone(),
            taken: None,
            reply,
        };
        self.tell(request.partition, Input::Fetch(fetch));
    }

    async fn metadata(self: Rc<Self>, request: api::GetMetadata) -> Result<impl FnOnce() -> api::Metadata, Refusal> {
        let view = self.view_when(request.max_wait, |view| view.image.version >= request.min_version.max(1)).await?;
        Ok(move || metadata::describe(&view.image, self.claim.cluster, self.active_controller(), request))
    }

    async fn events(self: Rc<Self>, request: api::GetEvents) -> Result<impl FnOnce() -> api::Events, Refusal> {
        let view = self.view_when(request.max_wait, |view| view.image.event_count > request.from).await?;
        Ok(move || metadata::events(&view.image, &request))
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
