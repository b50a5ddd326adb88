//! Runs a coordinator over each partition of the offsets topic that a shard leads, and decides nothing itself.
//!
//! A coordinator is dropped in the very call that tells its replica of a new epoch, and the replica's mailbox keeps
//! order. So all that one has written is in the log, or never will be, before the next asks where the log ends.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::ClusterSettings;
use abreast_net::api::{Acks, OffsetQuery};
use abreast_net::groups::{ListGroups, ListedGroups, OFFSETS_TOPIC};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, LeaderEpoch, PartitionId, Records};
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, spawn_local};

use super::{Context, Coordinator, MAX_SHARD_BYTES, Progress, partition_of};
use crate::controller::Image;
use crate::replica::{Asked, Fetch, Input, Neighbours, Place, Reply, Room};
use crate::replication::Write;

/// Long enough for a lagging follower to have left the ISR.
const WRITE_WAIT: Duration = Duration::from_secs(60);
const READ_WAIT: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 1 << 20;
const RETRY: Duration = Duration::from_millis(50);
const RETRY_UNREADABLE: Duration = Duration::from_secs(60);
/// In a report of progress, a group counts as at least this many offsets.
const GROUP_WEIGHT: usize = 40;

enum News {
    Written(u64, Result<(), Refusal>),
    EarlierDeadline,
}

struct Loaded {
    coordinator: Coordinator,
    news: mpsc::UnboundedSender<News>,
}

/// One partition, for as long as this node leads it in one epoch.
struct Seat {
    epoch: LeaderEpoch,
    /// What requests are told, until it is loaded.
    state: Result<Loaded, Refusal>,
    task: AbortHandle,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The coordinators of one shard.
pub struct Coordinators {
    neighbours: Rc<Neighbours>,
    metadata: RefCell<(Arc<Image>, ClusterSettings)>,
    seats: RefCell<FxHashMap<PartitionId, Seat>>,
}

fn loading() -> Refusal {
    Refusal::new(ErrorCode::CoordinatorLoadInProgress, "the coordinator is reading its groups from the log")
}

fn unreadable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(ErrorCode::CoordinatorNotAvailable, format!("the coordinator cannot read its groups: {cause}"))
}

/// What a client is told of a write that is certainly not in the log. `None` if it may be.
fn unwritten(refusal: &Refusal) -> Option<Refusal> {
    let code = match refusal.code() {
        ErrorCode::NotEnoughReplicas | ErrorCode::StorageError => ErrorCode::CoordinatorNotAvailable,
        ErrorCode::MessageTooLarge => ErrorCode::InvalidCommitOffsetSize,
        _ => return None,
    };
    Some(Refusal::new(code, format!("the coordinator cannot write to {OFFSETS_TOPIC}: {}", refusal.message)))
}

impl Coordinators {
    pub fn new(neighbours: Rc<Neighbours>) -> Rc<Coordinators> {
        let image = Arc::<Image>::default();
        let metadata = RefCell::new((image.clone(), image.cluster_settings()));
        Rc::new(Coordinators { neighbours, metadata, seats: RefCell::default() })
    }

    /// To be called as soon as the shard's replicas have been told of this image.
    pub fn apply(self: &Rc<Self>, image: Arc<Image>, settings: ClusterSettings) {
        let partitions = image.topic_named(OFFSETS_TOPIC).into_iter().flat_map(|topic| topic.each_partition());
        let is_held = |id: &PartitionId| self.neighbours.replicas.borrow().contains_key(id);
        let led = partitions.filter(|(id, state)| state.leader == Some(self.neighbours.me) && is_held(id));
        let led: FxHashMap<_, _> = led.map(|(id, state)| (id, state.leader_epoch)).collect();
        let mut seats = self.seats.borrow_mut();
        seats.retain(|id, seat| led.get(id) == Some(&seat.epoch));
        for (id, epoch) in led {
            seats.entry(id).or_insert_with(|| {
                let task = spawn_local(self.clone().preside(id, epoch)).abort_handle();
                Seat { epoch, state: Err(loading()), task }
            });
        }
        self.metadata.replace((image, settings));
    }

    pub fn close(&self) {
        self.seats.take();
    }

    pub fn not_coordinator(&self) -> Refusal {
        let message = format!("this shard of node {} does not coordinate the group", self.neighbours.me);
        Refusal::new(ErrorCode::NotCoordinator, message)
    }

    /// Puts a request to a group's coordinator, if that is here.
    pub fn ask<T>(
        &self,
        group: &str,
        request: impl FnOnce(&mut Coordinator, &Context) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let id = partition_of(&self.metadata.borrow().0, group).ok_or_else(|| self.not_coordinator())?;
        self.step(id, request)?
    }

    pub fn list(&self, request: &ListGroups) -> Result<ListedGroups, Refusal> {
        let wanted: BTreeSet<_> = request.states.iter().map(|state| state.trim().to_ascii_lowercase()).collect();
        let mut listed = ListedGroups { groups: Vec::new(), partitions: Vec::new() };
        for (id, seat) in self.seats.borrow().iter() {
            listed.groups.extend(seat.state.as_ref().map_err(Refusal::clone)?.coordinator.list());
            listed.partitions.push(id.index);
        }
        listed.groups.retain(|it| wanted.is_empty() || wanted.contains(&format!("{:?}", it.state).to_lowercase()));
        Ok(listed)
    }

    /// Of the groups that are loaded, as many as have `most` offsets between them. Also returns how many are left out.
    pub fn progress(&self, mut most: usize) -> (Vec<Progress>, usize) {
        let seats = self.seats.borrow();
        let loaded = || seats.values().flat_map(|seat| &seat.state).map(|loaded| &loaded.coordinator);
        let fits = |group: &Progress| {
            most.checked_sub(group.offsets.len().max(GROUP_WEIGHT)).map(|left| most = left).is_some()
        };
        let shown: Vec<_> = loaded().flat_map(Coordinator::progress).take_while(fits).collect();
        let left_out = loaded().map(|coordinator| coordinator.groups.len()).sum::<usize>() - shown.len();
        (shown, left_out)
    }

    /// Gives a coordinator one input, and carries out what follows.
    fn step<T>(&self, id: PartitionId, input: impl FnOnce(&mut Coordinator, &Context) -> T) -> Result<T, Refusal> {
        let ((image, settings), mut seats) = (&*self.metadata.borrow(), self.seats.borrow_mut());
        let held: usize = seats.values().flat_map(|seat| &seat.state).map(|it| it.coordinator.weight()).sum();
        let (now, clock) = (Instant::now(), abreast_record::unix_millis(SystemTime::now()));
        let context = Context { now, clock, image, settings, room: MAX_SHARD_BYTES.saturating_sub(held) };
        let seat = seats.get_mut(&id).ok_or_else(|| self.not_coordinator())?;
        let Loaded { coordinator, news } = seat.state.as_mut().map_err(|refusal| refusal.clone())?;

        let deadline = coordinator.deadline();
        let outcome = input(coordinator, &context);
        if coordinator.deadline() < deadline {
            let _ = news.send(News::EarlierDeadline);
        }
        for (number, bytes) in coordinator.take_writes() {
            let news = news.clone();
            let waiter: Reply<_> = Box::new(move |outcome| drop(news.send(News::Written(number, outcome.map(drop)))));
            match BatchHeader::parse(&bytes) {
                Ok(header) => {
                    let write =
                        Write { header, keyless: false, bytes, acks: Acks::All, deadline: now + WRITE_WAIT, waiter };
                    self.neighbours.tell(id, Input::Write(write, now));
                }
                Err(error) => waiter(Err(Refusal::new(ErrorCode::MessageTooLarge, error))),
            }
        }
        Ok(outcome)
    }

    fn set_state(&self, id: PartitionId, state: Result<Loaded, Refusal>) {
        self.seats.borrow_mut().entry(id).and_modify(|seat| seat.state = state);
    }

    async fn preside(self: Rc<Self>, id: PartitionId, epoch: LeaderEpoch) {
        loop {
            let pause = match self.load(id, epoch).await {
                Ok(coordinator) => {
                    let Err(cause) = self.serve(id, coordinator).await;
                    tracing::info!("the groups of {OFFSETS_TOPIC}-{} are to be read again: {cause}", id.index);
                    self.set_state(id, Err(loading()));
                    RETRY
                }
                Err(refusal) if refusal.code() == ErrorCode::CoordinatorNotAvailable => {
                    tracing::error!("{OFFSETS_TOPIC}-{}: {}", id.index, refusal.message);
                    self.set_state(id, Err(refusal));
                    RETRY_UNREADABLE
                }
                Err(_) => RETRY,
            };
            tokio::time::sleep(pause).await;
        }
    }

    /// Reads to the end of the log. A fetch gives only what is committed, so this waits for the high watermark to
    /// pass all that earlier coordinators wrote.
    async fn load(&self, id: PartitionId, epoch: LeaderEpoch) -> Result<Coordinator, Refusal> {
        let believed = Some(epoch);
        let mut offset =
            self.call(id, |reply| Input::FindOffset { believed, query: OffsetQuery::Earliest, reply }).await?.offset;
        let (reply, described) = oneshot::channel();
        self.neighbours.tell(id, Input::Describe(reply));
        let end = described.await.map_err(|_| self.not_coordinator())?.log.end;
        let mut coordinator = Coordinator::new(Instant::now(), fastrand::u64(..));
        while offset < end {
            let fetch = |reply| {
                let (room, deadline) = (Room::default(), Instant::now() + READ_WAIT);
                let place = Place { believed, offset, last_epoch: None };
                Input::Fetch(Fetch { place, max_bytes: READ_BYTES, deadline, room, taken: None, reply })
            };
            for batch in self.call(id, fetch).await?.batches {
                let now = Instant::now();
                for record in Records::open(&batch.bytes).map_err(unreadable)? {
                    coordinator.replay(now, &record.map_err(unreadable)?).map_err(unreadable)?;
                }
                offset = batch.header.end_offset();
            }
        }
        Ok(coordinator)
    }

    fn call<T: Send + 'static>(&self, id: PartitionId, input: impl FnOnce(Reply<T>) -> Input) -> Asked<T> {
        Asked::by(|reply| drop(self.neighbours.tell(id, input(reply))))
    }

    /// Ends when the fate of a write is unknown.
    async fn serve(&self, id: PartitionId, coordinator: Coordinator) -> Result<std::convert::Infallible, Refusal> {
        let (news, mut inbox) = mpsc::unbounded_channel();
        self.set_state(id, Ok(Loaded { coordinator, news }));
        self.step(id, Coordinator::open)?;
        loop {
            let deadline = self.step(id, |coordinator, context| {
                coordinator.on_timer(context);
                coordinator.deadline()
            })?;
            if let Ok(Some(News::Written(number, outcome))) =
                tokio::time::timeout_at(deadline.into(), inbox.recv()).await
            {
                let outcome = match outcome {
                    Ok(()) => Ok(()),
                    Err(refusal) => Err(unwritten(&refusal).ok_or(refusal)?),
                };
                self.step(id, |coordinator, context| coordinator.on_written(context, number, outcome))?;
            }
        }
    }
}
