//! The leader's end of a replication link.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_net::NetError;
use abreast_net::frame::{self, FrameReader, Outgoing};
use abreast_net::hello::{Claim, Purpose, Stream};
use abreast_net::peer::{Cursor, FollowerEntry, FollowerSays, FromFollower, FromLeader, LeaderEntry, LeaderSays};
use abreast_record::PartitionId;
use abreast_storage::Batch;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::upstream::KEEP_ALIVE;
use super::{Input, Neighbours, Room};
use crate::replication::{LinkId, Peer};

/// After this long without even a keep-alive, the link's partitions are told.
const SILENCE: Duration = Duration::from_millis(600);
/// A follower starts on a frame only once it has all of it, so frames are ended at about this size.
const FRAME_BYTES: usize = 512 << 10;

struct Queued {
    entry: LeaderEntry,
    batches: Vec<Batch>,
    _room: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
pub(super) struct Downstream {
    pub room: Room,
    queue: RefCell<VecDeque<Queued>>,
    wake: Notify,
}

#[derive(Default)]
pub struct Downstreams {
    links: RefCell<FxHashMap<LinkId, Rc<Downstream>>>,
    last_id: Cell<u64>,
}

impl Downstreams {
    pub(super) fn get(&self, id: LinkId) -> Option<Rc<Downstream>> {
        self.links.borrow().get(&id).cloned()
    }

    /// Serves one follower's stream until it ends.
    pub async fn serve(&self, neighbours: &Neighbours, mut stream: Stream, purpose: Purpose, follower: Claim) {
        self.last_id.update(|id| id + 1);
        let (peer, link) = (
            Peer { node: follower.node, epoch: follower.epoch, link: LinkId(self.last_id.get()) },
            Rc::<Downstream>::default(),
        );
        self.links.borrow_mut().insert(peer.link, link.clone());
        let _ = stream.send.set_priority(if purpose == Purpose::Replication { 0 } else { -1 });
        let mut listening =
            Listening { neighbours, link: &link, peer, partitions: FxHashSet::default(), last_heard: Instant::now() };
        let Err(error) = tokio::select! {
            failed = listening.run(&mut stream.frames) => failed,
            failed = link.write(neighbours, purpose, &mut stream.send) => failed,
        };
        tracing::debug!("the link from node {} ended: {error}", peer.node);
        self.links.borrow_mut().remove(&peer.link);
        link.room.close();
        neighbours.surroundings.on_link_closed(peer.link);
        listening.tell_all(|| Input::LinkSilent { link: peer.link, since: listening.last_heard, closed: true });
        stream.refuse(&error).await;
    }
}

impl Downstream {
    pub fn send(
        &self,
        partition: PartitionId,
        cursor: Cursor,
        says: LeaderSays,
        batches: Vec<Batch>,
        room: Option<OwnedSemaphorePermit>,
    ) {
        let len = batches.iter().map(|batch| batch.bytes.len() as u32).sum();
        self.queue.borrow_mut().push_back(Queued {
            entry: LeaderEntry { partition, cursor, says, len },
            batches,
            _room: room,
        });
        self.wake.notify_one();
    }

    async fn write(
        &self,
        neighbours: &Neighbours,
        purpose: Purpose,
        send: &mut quinn::SendStream,
    ) -> Result<std::convert::Infallible, NetError> {
        loop {
            let (mut taken, mut bytes) = (Vec::new(), 0);
            while bytes < FRAME_BYTES
                && let Some(queued) = self.queue.borrow_mut().pop_front()
            {
                bytes += size_of::<LeaderEntry>() + queued.entry.len as usize;
                taken.push(queued);
            }
            if taken.is_empty() {
                self.wake.notified().await;
                continue;
            }
            let batch_bytes = bytes - taken.len() * size_of::<LeaderEntry>();
            if purpose == Purpose::Move {
                neighbours.throttles.sending.pass(batch_bytes).await;
            }
            neighbours.meters.replication_sent.add(batch_bytes);
            let header = FromLeader(taken.iter().map(|queued| queued.entry).collect());
            let payload = taken.iter_mut().flat_map(|queued| queued.batches.drain(..)).map(|batch| batch.bytes);
            frame::write(send, [Outgoing::new(&header, payload.collect())]).await?;
        }
    }
}

struct Listening<'a> {
    neighbours: &'a Neighbours,
    link: &'a Downstream,
    peer: Peer,
    /// Those that have been fetched on this link.
    partitions: FxHashSet<PartitionId>,
    last_heard: Instant,
}

impl Listening<'_> {
    fn tell_all(&self, input: impl Fn() -> Input) {
        self.partitions.iter().for_each(|&partition| drop(self.neighbours.tell(partition, input())));
    }

    async fn run(&mut self, frames: &mut FrameReader) -> Result<std::convert::Infallible, NetError> {
        let (link, mut silent) = (self.peer.link, false);
        let mut check = std::pin::pin!(tokio::time::sleep(SILENCE));
        loop {
            let frame = tokio::select! {
                biased;
                frame = frames.next() => frame?,
                () = &mut check, if !silent => {
                    // A check that comes late means that this node was paused, which is not the follower's silence.
                    silent = self.last_heard.elapsed() >= SILENCE && check.deadline().elapsed() < KEEP_ALIVE;
                    if silent {
                        self.tell_all(|| Input::LinkSilent { link, since: self.last_heard, closed: false });
                    }
                    check.as_mut().reset((self.last_heard + SILENCE).max(Instant::now() + KEEP_ALIVE).into());
                    continue;
                }
            };
            self.last_heard = Instant::now();
            self.neighbours.surroundings.on_link_heard(self.last_heard, link);
            if std::mem::take(&mut silent) {
                self.tell_all(|| Input::LinkHeard(link));
            }
            for entry in frame.access::<FromFollower>()?.0.iter() {
                let Ok(entry) = rkyv::api::low::deserialize::<FollowerEntry, rkyv::rancor::Infallible>(entry);
                self.deliver(entry);
            }
        }
    }

    fn deliver(&mut self, FollowerEntry { partition, cursor, says }: FollowerEntry) {
        let unknown = self.neighbours.tell(partition, Input::FromFollower { peer: self.peer, cursor, says }).is_some();
        match says {
            FollowerSays::Fetch { .. } if unknown => {
                self.link.send(partition, cursor, LeaderSays::NotNow, Vec::new(), None)
            }
            FollowerSays::Fetch { .. } => drop(self.partitions.insert(partition)),
            FollowerSays::Ack(_) | FollowerSays::Cleaned(_) => {}
        }
    }
}
