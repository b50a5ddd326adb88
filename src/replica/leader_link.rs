//! The leader's end of a replication link.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_net::NetError;
use abreast_net::frame::{FrameReader, OutgoingFrame};
use abreast_net::hello::{NodeIdentity, Purpose, Stream};
use abreast_net::peer::{Cursor, FollowerEntry, FollowerMessage, FromFollower, FromLeader, LeaderEntry, LeaderMessage};
use abreast_net::transport::SendHalf;
use abreast_record::PartitionId;
use abreast_storage::Batch;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::actor::LinkEvent;
use super::link_frames::{next_known_frame, write_frame};
use super::{ReplicaManager, SendBudget};
use crate::replication::{LinkId, LinkMonitor, Peer};

/// A follower processes a frame only once the whole frame has arrived. So the leader ends a frame at about this size.
const TARGET_FRAME_BYTES: usize = 512 << 10;
/// A message that has only a new high watermark waits this long for records to share a frame with.
const HIGH_WATERMARK_DELAY: Duration = Duration::from_millis(10);

/// One partition's message that waits to be sent. The permit returns to the send budget after the frame is written.
struct QueuedEntry {
    entry: LeaderEntry,
    batches: Vec<Batch>,
    _permit: Option<OwnedSemaphorePermit>,
}

/// The sending half of one link from a follower. It owns the queue of messages, and the budget that bounds the queue.
#[derive(Default)]
pub(super) struct LeaderLink {
    pub budget: SendBudget,
    queue: RefCell<VecDeque<QueuedEntry>>,
    /// Whether the queue has a message that must be sent at once.
    has_urgent: Cell<bool>,
    wake: Notify,
}

/// A shard's open links from followers, by id.
#[derive(Default)]
pub(super) struct LeaderLinks {
    links: RefCell<FxHashMap<LinkId, Rc<LeaderLink>>>,
    last_id: Cell<u64>,
}

impl LeaderLinks {
    pub(super) fn get(&self, id: LinkId) -> Option<Rc<LeaderLink>> {
        self.links.borrow().get(&id).cloned()
    }

    /// Serves one follower's stream until it ends.
    pub async fn serve(&self, manager: &ReplicaManager, mut stream: Stream, purpose: Purpose, follower: NodeIdentity) {
        self.last_id.update(|id| id + 1);
        let peer = Peer { node: follower.node, epoch: follower.epoch, link: LinkId(self.last_id.get()) };
        let link = Rc::<LeaderLink>::default();
        self.links.borrow_mut().insert(peer.link, link.clone());
        if purpose != Purpose::Replication {
            stream.send.lower_priority();
        }
        let mut reader = LinkReader {
            manager,
            link: &link,
            peer,
            partitions: FxHashSet::default(),
            monitor: LinkMonitor::new(Instant::now()),
        };
        let Err(error) = tokio::select! {
            failed = reader.run(&mut stream.frames) => failed,
            failed = link.write(manager, purpose, &mut stream.send, stream.version) => failed,
        };
        tracing::debug!(peer = peer.node.0, "the link from node {} ended: {error}", peer.node);
        self.links.borrow_mut().remove(&peer.link);
        link.budget.close();
        manager.shard_health.on_link_closed(peer.link);
        reader.notify_all(|| LinkEvent::Silent { link: peer.link, since: reader.monitor.last_frame(), closed: true });
        stream.refuse(&error).await;
    }
}

impl LeaderLink {
    pub fn send(
        &self,
        partition: PartitionId,
        cursor: Cursor,
        message: LeaderMessage,
        batches: Vec<Batch>,
        permit: Option<OwnedSemaphorePermit>,
        needs_high_watermark: bool,
    ) {
        let is_urgent =
            needs_high_watermark || !batches.is_empty() || !matches!(message, LeaderMessage::Records { .. });
        let must_wake = (is_urgent && !self.has_urgent.replace(true)) || self.queue.borrow().is_empty();
        let len = batches.iter().map(|batch| batch.bytes.len() as u32).sum();
        self.queue.borrow_mut().push_back(QueuedEntry {
            entry: LeaderEntry { partition, cursor, message, len },
            batches,
            _permit: permit,
        });
        if must_wake {
            self.wake.notify_one();
        }
    }

    async fn wait_until_due(&self) {
        while self.queue.borrow().is_empty() {
            self.wake.notified().await;
        }
        if !self.has_urgent.get() {
            let until_urgent = async {
                while !self.has_urgent.get() {
                    self.wake.notified().await;
                }
            };
            let _ = tokio::time::timeout(HIGH_WATERMARK_DELAY, until_urgent).await;
        }
    }

    async fn write(
        &self,
        manager: &ReplicaManager,
        purpose: Purpose,
        send: &mut SendHalf,
        version: u16,
    ) -> Result<std::convert::Infallible, NetError> {
        loop {
            self.wait_until_due().await;
            let mut entries = Vec::new();
            let mut bytes = 0;
            while bytes < TARGET_FRAME_BYTES
                && let Some(queued) = self.queue.borrow_mut().pop_front()
            {
                bytes += size_of::<LeaderEntry>() + queued.entry.len as usize;
                entries.push(queued);
            }
            self.has_urgent.set(!self.queue.borrow().is_empty());
            let batch_bytes = bytes - entries.len() * size_of::<LeaderEntry>();
            if purpose == Purpose::Move {
                manager.throttles.sending.acquire(batch_bytes).await;
            }
            manager.metrics.replication_sent.inc_by(batch_bytes as u64);
            let header = FromLeader(entries.iter().map(|queued| queued.entry).collect());
            let payload = entries.iter_mut().flat_map(|queued| queued.batches.drain(..)).map(|batch| batch.bytes);
            write_frame(send, version, OutgoingFrame::new(&header, payload.collect())).await?;
        }
    }
}

/// The receiving half of one link from a follower. It passes each entry to its replica, and notifies the replicas when
/// the link becomes silent or active again.
struct LinkReader<'a> {
    manager: &'a ReplicaManager,
    link: &'a LeaderLink,
    peer: Peer,
    /// The partitions that the follower has fetched on this link.
    partitions: FxHashSet<PartitionId>,
    monitor: LinkMonitor,
}

impl LinkReader<'_> {
    fn notify_all(&self, event: impl Fn() -> LinkEvent) {
        self.partitions.iter().for_each(|&partition| self.manager.on_link(partition, event()));
    }

    async fn run(&mut self, frames: &mut FrameReader) -> Result<std::convert::Infallible, NetError> {
        let link = self.peer.link;
        let mut timer = std::pin::pin!(tokio::time::sleep_until(Instant::now().into()));
        loop {
            let deadline = self.monitor.deadline().map(Into::into);
            if let Some(due) = deadline.filter(|&due| due != timer.deadline()) {
                timer.as_mut().reset(due);
            }
            let frame = tokio::select! {
                biased;
                frame = next_known_frame::<FromFollower>(frames, self.peer.node) => frame?,
                () = &mut timer, if deadline.is_some() => {
                    if self.monitor.on_timer(Instant::now()) {
                        self.notify_all(|| LinkEvent::Silent { link, since: self.monitor.last_frame(), closed: false });
                    }
                    continue;
                }
            };
            let now = Instant::now();
            self.manager.shard_health.on_link_frame(now, link);
            if self.monitor.on_frame(now) {
                self.notify_all(|| LinkEvent::Active(link));
            }
            for entry in frame.access::<FromFollower>()?.0.iter() {
                let Ok(entry) = rkyv::api::low::deserialize::<FollowerEntry, rkyv::rancor::Infallible>(entry);
                self.deliver(entry);
            }
        }
    }

    fn deliver(&mut self, FollowerEntry { partition, cursor, message }: FollowerEntry) {
        let replica = self.manager.replica(partition);
        if let Some(replica) = &replica {
            replica.on_link(LinkEvent::FromFollower { peer: self.peer, cursor, message });
        }
        match message {
            FollowerMessage::Fetch { .. } if replica.is_none() => {
                self.link.send(partition, cursor, LeaderMessage::NotLeader, Vec::new(), None, false)
            }
            FollowerMessage::Fetch { .. } => drop(self.partitions.insert(partition)),
            FollowerMessage::Ack(_) | FollowerMessage::Cleaned(_) => {}
        }
    }
}
