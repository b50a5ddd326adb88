//! The native protocol: each frame is decoded, and handed to the node's request of its kind.

use std::pin::pin;
use std::rc::Rc;
use std::time::Instant;

use abreast_net::api::{self, Acks};
use abreast_net::frame::{Frame, Message};
use abreast_net::hello::Stream;
use abreast_net::rpc::{Requests, Responder};
use abreast_net::{Refusal, admin, groups};
use futures_util::FutureExt;
use tokio::task::spawn_local;

use super::clients::refusal;
use super::{Visit, wait};
use crate::controller::protocol::Json;
use crate::replica::{Fetch, Fetched, Place, Reply, Room};

const LONG_REPLY_BYTES: usize = 1 << 20;
const MAX_FETCH_BYTES: usize = 4 << 20;

impl Visit {
    pub(super) async fn serve(self: Rc<Self>, stream: Stream) {
        let (mut requests, room) = (Requests::new(stream), Room::default());
        while let Some((frame, responder)) = requests.next().await {
            if frame.is::<api::Produce>() {
                self.produce(frame, responder).await;
            } else {
                self.dispatch(frame, responder, &room);
            }
        }
        room.close();
    }

    fn dispatch(self: &Rc<Self>, frame: Frame, responder: Responder, room: &Room) {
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
        let (this, long) = (self.clone(), room.clone());
        macro_rules! soon {
            ($method:ident) => {
                |request, responder| soon_at_length(responder, long, async move { this.$method(request).await })
            };
        }
        macro_rules! listing {
            ($method:ident) => {
                |_, responder| soon_at_length(responder, long, async move { this.$method() })
            };
        }
        macro_rules! parked {
            ($method:ident) => {
                |request, responder| {
                    later_at_length(responder, async move {
                        let (build, room) = (this.$method(request).await?, long.take(LONG_REPLY_BYTES).await);
                        Ok((build(), room))
                    })
                }
            };
        }
        route! {
            api::Fetch => |request, responder| self.fetch_into(request, room, responder),
            api::FindOffset => |api::FindOffset { partition, leader_epoch, query }, responder| {
                later(responder, self.find_offset(partition, Some(leader_epoch), query))
            },
            api::DeleteRecords => |request, responder| later(responder, self.delete_records(request)),
            api::GetChecksum => |request, responder| later(responder, self.checksum(request)),
            api::GetLogStates => |request, responder| later(responder, async move { this.log_states(request).await }),
            api::GetMetadata => parked!(metadata),
            api::GetEvents => parked!(events),
            api::NewProducer => |_, responder: Responder| responder.reply(self.new_producer()),
            api::GetNodeStatus => |_, responder: Responder| responder.reply(self.status()),
            admin::Administer => soon!(administer),
            admin::GetHealth => soon!(health),
            admin::GetMoves => listing!(moves),
            admin::ListAcls => listing!(acls),
            admin::ListUsers => listing!(users),
            groups::FindCoordinator => soon!(find_coordinator),
            groups::JoinGroup => soon!(join_group),
            groups::SyncGroup => soon!(sync_group),
            groups::Heartbeat => soon!(heartbeat),
            groups::LeaveGroup => soon!(leave_group),
            groups::CommitOffsets => soon!(commit_offsets),
            groups::FetchOffsets => soon!(fetch_offsets),
            groups::DescribeGroup => soon!(describe_group),
            groups::ListGroups => soon!(list_groups),
            groups::DeleteGroup => soon!(delete_group),
            groups::DeleteOffsets => soon!(delete_offsets),
            Json => |_, responder| this.answer_survey(&frame, responder),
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

    fn fetch_into(&self, request: api::Fetch, room: &Room, responder: Responder) {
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
        self.fetch(request.partition, fetch);
    }
}

/// A reply, and the room that it takes on its stream.
type Roomed<M> = Result<(M, Option<tokio::sync::OwnedSemaphorePermit>), Refusal>;

/// Gives up if the client goes away.
async fn reply<M: Message>(responder: Responder, work: impl Future<Output = Roomed<M>>) {
    tokio::select! {
        biased;
        outcome = work => match outcome {
            Ok((reply, room)) => responder.reply_with(&reply, Vec::new(), room),
            Err(refusal) => responder.refuse(refusal),
        },
        () = responder.abandoned() => {}
    }
}

fn later<M: Message + 'static>(responder: Responder, work: impl Future<Output = Result<M, Refusal>> + 'static) {
    later_at_length(responder, async { Ok((work.await?, None)) });
}

/// For a reply that can be far longer than its request, and so is built only once the work has found it room.
fn later_at_length<M: Message + 'static>(responder: Responder, work: impl Future<Output = Roomed<M>> + 'static) {
    spawn_local(reply(responder, work));
}

/// For work that may end at once, with a long reply. It begins only when the stream has room, and holds none if it
/// has to wait.
fn soon_at_length<M: Message + 'static>(
    responder: Responder,
    room: Room,
    work: impl Future<Output = Result<M, Refusal>> + 'static,
) {
    spawn_local(async move {
        let Some(room) = room.take(LONG_REPLY_BYTES).await else { return };
        let mut work = pin!(work);
        match work.as_mut().now_or_never() {
            Some(outcome) => reply(responder, async { Ok((outcome?, Some(room))) }).await,
            None => {
                drop(room);
                reply(responder, async { Ok((work.await?, None)) }).await;
            }
        }
    });
}
