//! Runs a state machine over each partition of its topic that a shard leads. The runtime decides nothing itself.
//!
//! An old coordinator is dropped right after its replica is told of the new leader epoch, with no other task in
//! between, and the replica's mailbox keeps order. So when the next coordinator has settled the replica's appends, each
//! write of the old one is either in the log or never will be.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::ClusterSettings;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, LeaderEpoch, PartitionId, Records};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::timeout_at;

use super::{Context, CoordinatorWrite, StateMachine, partition_for};
use crate::metadata::Image;
use crate::replica::{
    Append, AppendReply, FetchPosition, FetchRequest, OffsetQuery, ReplicaHandle, ReplicaManager, ReplyFuture,
    SendBudget,
};
use crate::replication::IsolationLevel;

/// Long enough for a lagging follower to have left the ISR.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 1 << 20;
const RETRY_DELAY: Duration = Duration::from_millis(50);
const UNREADABLE_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Why the task of a partition is woken.
enum Wake {
    /// The write with this number has ended.
    Written(u64, Result<(), Refusal>),
    EarlierDeadline,
}

/// A state machine that has replayed its log, and the way to wake its task.
struct Loaded<S> {
    machine: S,
    wake: mpsc::UnboundedSender<Wake>,
}

/// One partition, for as long as this node leads it in one leader epoch. Dropping it resigns.
struct CoordinatorPartition<S> {
    epoch: LeaderEpoch,
    replica: ReplicaHandle,
    /// Until the state machine is loaded, this is the refusal that requests get.
    state: Result<Loaded<S>, Refusal>,
    task: AbortHandle,
}

impl<S> Drop for CoordinatorPartition<S> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The tasks of a shard's coordinators, each with its coordinator's partition.
pub type TaskQueue<T> = mpsc::UnboundedReceiver<(PartitionId, T)>;

/// The coordinators of one kind on one shard. It owns a state machine and a task for each partition that it leads.
pub struct CoordinatorRuntime<S: StateMachine> {
    manager: Rc<ReplicaManager>,
    /// The image that was last applied, with its settings.
    metadata: RefCell<(Arc<Image>, ClusterSettings)>,
    partitions: RefCell<FxHashMap<PartitionId, CoordinatorPartition<S>>>,
    tasks: mpsc::UnboundedSender<(PartitionId, S::Task)>,
}

impl<S: StateMachine> CoordinatorRuntime<S> {
    pub fn new(manager: Rc<ReplicaManager>) -> (Rc<Self>, TaskQueue<S::Task>) {
        let image = Arc::<Image>::default();
        let metadata = RefCell::new((image.clone(), image.cluster_settings()));
        let (tasks, queue) = mpsc::unbounded_channel();
        (Rc::new(CoordinatorRuntime { manager, metadata, partitions: RefCell::default(), tasks }), queue)
    }

    /// Resigns from the partitions that this shard no longer leads, and starts to load those that it now leads. It
    /// must be called right after the shard's replicas have been given the same image, with no `await` in between.
    pub fn apply(self: &Rc<Self>, image: Arc<Image>) {
        let topic = image.topic_named(S::TOPIC).filter(|_| image.is_internal_topic(S::TOPIC));
        let all = topic.into_iter().flat_map(|topic| topic.all_partitions());
        let led = all.filter(|(_, state)| state.leader == Some(self.manager.node));
        let led: FxHashMap<_, _> =
            led.filter_map(|(id, state)| Some((id, (state.leader_epoch, self.manager.replica(id)?)))).collect();
        let mut partitions = self.partitions.borrow_mut();
        partitions.retain(|id, partition| led.get(id).is_some_and(|(epoch, _)| *epoch == partition.epoch));
        for (id, (epoch, replica)) in led {
            partitions.entry(id).or_insert_with(|| {
                let task = spawn_local(self.clone().run(id, epoch, replica.clone())).abort_handle();
                CoordinatorPartition { epoch, replica, state: Err(Self::loading()), task }
            });
        }
        let settings = image.cluster_settings();
        self.metadata.replace((image, settings));
    }

    /// Resigns from every partition.
    pub fn close(&self) {
        self.partitions.take();
    }

    /// The image that the coordinators go by.
    pub fn image(&self) -> Arc<Image> {
        self.metadata.borrow().0.clone()
    }

    pub fn not_coordinator(&self) -> Refusal {
        let message = format!("this shard of node {} does not coordinate the {}", self.manager.node, S::SUBJECT);
        Refusal::new(ErrorCode::NotCoordinator, message)
    }

    /// Shows `visit` each partition that this shard leads: its state machine, or why there is none yet.
    pub fn for_each(&self, mut visit: impl FnMut(PartitionId, Result<&S, &Refusal>)) {
        for (&id, partition) in self.partitions.borrow().iter() {
            visit(id, partition.state.as_ref().map(|loaded| &loaded.machine));
        }
    }

    /// Gives a request to the coordinator of `key`. It fails with `NotCoordinator` if that is not on this shard.
    pub fn with_coordinator<T>(
        &self,
        key: &str,
        request: impl FnOnce(&mut S, &Context) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let id = partition_for(&self.image(), S::TOPIC, key).ok_or_else(|| self.not_coordinator())?;
        self.with_machine(id, request)?
    }

    /// Gives one input to a partition's state machine, and appends the writes that follow from it.
    pub fn with_machine<T>(&self, id: PartitionId, input: impl FnOnce(&mut S, &Context) -> T) -> Result<T, Refusal> {
        let (image, settings) = &*self.metadata.borrow();
        let mut partitions = self.partitions.borrow_mut();
        let used: usize = partitions
            .values()
            .flat_map(|partition| &partition.state)
            .map(|loaded| loaded.machine.memory_bytes())
            .sum();
        let partition = partitions.get_mut(&id).ok_or_else(|| self.not_coordinator())?;
        let context = Context {
            epoch: partition.epoch,
            now: Instant::now(),
            clock: abreast_record::unix_millis(SystemTime::now()),
            image,
            settings,
            free_bytes: S::MAX_SHARD_BYTES.saturating_sub(used),
        };
        let loaded = partition.state.as_mut().map_err(|refusal| refusal.clone())?;
        let old_deadline = loaded.machine.deadline();
        let outcome = input(&mut loaded.machine, &context);
        if loaded.machine.deadline() < old_deadline {
            let _ = loaded.wake.send(Wake::EarlierDeadline);
        }
        loaded.append_writes(&partition.replica);
        loaded.machine.take_tasks().into_iter().for_each(|task| drop(self.tasks.send((id, task))));
        Ok(outcome)
    }

    fn loading() -> Refusal {
        let message = format!("the coordinator is reading its {}s from the log", S::SUBJECT);
        Refusal::new(ErrorCode::CoordinatorLoadInProgress, message)
    }

    fn unreadable(cause: impl std::fmt::Display) -> Refusal {
        Refusal::new(
            ErrorCode::CoordinatorNotAvailable,
            format!("the coordinator cannot read its {}s: {cause}", S::SUBJECT),
        )
    }

    /// What a client is told of a failed write that is certainly not in the log. `None` if the write may be in the log.
    fn definite_failure(refusal: &Refusal) -> Option<Refusal> {
        let code = match refusal.code() {
            ErrorCode::NotEnoughReplicas | ErrorCode::StorageError => ErrorCode::CoordinatorNotAvailable,
            ErrorCode::MessageTooLarge => S::WRITE_TOO_LARGE,
            // The leader has refused a transaction's offsets or its marker.
            ErrorCode::InvalidProducerEpoch
            | ErrorCode::InvalidProducerIdMapping
            | ErrorCode::InvalidTxnState
            | ErrorCode::TransactionAbortable
            | ErrorCode::ConcurrentTransactions
            | ErrorCode::TransactionCoordinatorFenced
            | ErrorCode::PolicyViolation => return Some(refusal.clone()),
            _ => return None,
        };
        Some(Refusal::new(code, format!("the coordinator cannot write to {}: {}", S::TOPIC, refusal.message)))
    }

    fn set_state(&self, id: PartitionId, state: Result<Loaded<S>, Refusal>) {
        self.partitions.borrow_mut().entry(id).and_modify(|partition| partition.state = state);
    }

    /// The task of one partition. It loads and serves, again and again, until it is aborted.
    async fn run(self: Rc<Self>, id: PartitionId, epoch: LeaderEpoch, replica: ReplicaHandle) {
        let topic = S::TOPIC;
        let partition = id.index;
        loop {
            let delay = match Self::load(&replica, epoch).await {
                Ok(machine) => {
                    let Err(cause) = self.serve(id, machine).await;
                    tracing::info!(
                        topic,
                        partition,
                        leader_epoch = epoch.0,
                        "the coordinator of {topic}-{partition} reads its log again: {cause}"
                    );
                    self.set_state(id, Err(Self::loading()));
                    RETRY_DELAY
                }
                Err(refusal) if refusal.code() == ErrorCode::CoordinatorNotAvailable => {
                    tracing::error!(
                        topic,
                        partition,
                        leader_epoch = epoch.0,
                        "{topic}-{partition}: {}",
                        refusal.message
                    );
                    self.set_state(id, Err(refusal));
                    UNREADABLE_RETRY_DELAY
                }
                Err(_) => RETRY_DELAY,
            };
            tokio::time::sleep(delay).await;
        }
    }

    /// Replays the log up to its end. A fetch returns only committed records, so this waits until the high watermark
    /// has passed all that earlier coordinators wrote.
    async fn load(replica: &ReplicaHandle, epoch: LeaderEpoch) -> Result<S, Refusal> {
        let current_leader_epoch = Some(epoch);
        let isolation = IsolationLevel::ReadUncommitted;
        let find_start = |reply| replica.find_offset(current_leader_epoch, OffsetQuery::Earliest, isolation, reply);
        let mut offset = ReplyFuture::new(find_start).await?.offset;
        let end = ReplyFuture::new(|reply| replica.settle_appends(reply)).await?;
        let mut machine = S::new(Instant::now(), fastrand::u64(..));
        while offset < end {
            let request = FetchRequest {
                is_urgent: true,
                position: FetchPosition { current_leader_epoch, offset, last_epoch: None, isolation },
                max_bytes: READ_BYTES,
                deadline: Instant::now() + READ_TIMEOUT,
                budget: SendBudget::default(),
            };
            for batch in ReplyFuture::new(|reply| replica.fetch(request, reply)).await?.batches {
                let now = Instant::now();
                for record in Records::open(&batch.bytes).map_err(Self::unreadable)? {
                    machine.replay(now, &batch.header, &record.map_err(Self::unreadable)?).map_err(Self::unreadable)?;
                }
                offset = batch.header.end_offset();
            }
        }
        Ok(machine)
    }

    /// Gives the state machine its timers and the outcomes of its writes. It ends when a write fails in a way that leaves
    /// open whether the write is in the log, because the state machine may then differ from the log.
    async fn serve(&self, id: PartitionId, machine: S) -> Result<Infallible, Refusal> {
        let (wake, mut wakes) = mpsc::unbounded_channel();
        self.set_state(id, Ok(Loaded { machine, wake }));
        self.with_machine(id, S::open)?;
        loop {
            let deadline = self.with_machine(id, |machine, context| {
                machine.on_timer(context);
                machine.deadline()
            })?;
            if let Ok(Some(Wake::Written(number, outcome))) = timeout_at(deadline.into(), wakes.recv()).await {
                let outcome = match outcome {
                    Ok(()) => Ok(()),
                    Err(refusal) => Err(Self::definite_failure(&refusal).ok_or(refusal)?),
                };
                self.with_machine(id, |machine, context| machine.on_written(context, number, outcome))?;
            }
        }
    }
}

impl<S: StateMachine> Loaded<S> {
    fn append_writes(&mut self, replica: &ReplicaHandle) {
        for CoordinatorWrite { number, batch, transaction } in self.machine.take_writes() {
            let wake = self.wake.clone();
            let reply: AppendReply = Box::new(move |outcome| {
                let _ = wake.send(Wake::Written(number, outcome.map(drop).map_err(|error| error.refusal)));
            });
            match BatchHeader::parse(&batch) {
                Ok(header) => {
                    replica.append(Append { transaction, ..Append::internal(header, batch, WRITE_TIMEOUT) }, reply)
                }
                Err(error) => reply(Err(Refusal::new(ErrorCode::MessageTooLarge, error).into())),
            }
        }
    }
}
