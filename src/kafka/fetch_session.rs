//! Fetch sessions (KIP-227). A client names its partitions once, and then only those that change.
//!
//! A partition with nothing to read is parked until its replica signals a change. So the work for a request depends on
//! the partitions that have news, and not on the size of the session. A session belongs to its connection. A client that
//! reconnects is told that its session is unknown, and opens another.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use abreast_net::ErrorCode;
use futures_util::future::{AbortHandle, LocalBoxFuture, abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;
use tokio::task::unconstrained;

use super::convert;
use super::fetch_response::{LogBounds, PartitionKey, PartitionResponse, TopicKey};
use super::requests::{Fetch, FetchPartition};
use crate::metadata::MAX_NAME_LEN;
use crate::replica::Probe;

/// The limit on the partitions in all the sessions of one shard. Each takes about 400 bytes. Past the limit, a client
/// gets no session, and names all its partitions in every request.
const MAX_SHARD_PARTITIONS: usize = 250_000;
/// The epoch of a request that opens a session.
const OPENING_EPOCH: i32 = 0;
/// The epoch of a request that wants no session.
const NO_SESSION_EPOCH: i32 = -1;

/// How many partitions the sessions of one shard have.
pub(super) type SessionPartitionCount = Rc<Cell<usize>>;

/// What a session knows of one partition.
struct SessionPartition {
    requested: FetchPartition,
    /// Partitions are read in the order of their turns. One that has given records gets a new, last turn.
    turn: u64,
    /// The offsets that the client was last told.
    sent_bounds: Option<LogBounds>,
    /// Set while the partition is parked.
    parking: Option<AbortHandle>,
}

/// One client's partitions, and its position in each.
///
/// For each request, call [`for_request`](Self::for_request), read the [`active`](Self::active) partitions and those that
/// are [`woken`](Self::woken) meanwhile, and give each outcome to [`record`](Self::record).
pub(super) struct FetchSession {
    pub id: i32,
    next_epoch: i32,
    /// Whether requests name topics by id, and whether they read only committed transactions.
    mode: (bool, i8),
    partitions: FxHashMap<PartitionKey, SessionPartition>,
    /// The partitions that are not parked, by turn.
    active: BTreeMap<u64, PartitionKey>,
    /// Each future gives its partition when the replica signals. It gives `None` if the partition was unparked before.
    parked: FuturesUnordered<LocalBoxFuture<'static, Option<PartitionKey>>>,
    last_turn: u64,
    shard_count: SessionPartitionCount,
}

impl Drop for FetchSession {
    fn drop(&mut self) {
        self.shard_count.update(|count| count - self.partitions.len());
    }
}

impl Fetch {
    /// Whether the request names all its partitions, and gets a response for each.
    pub fn is_full(&self) -> bool {
        matches!(self.session_epoch, OPENING_EPOCH | NO_SESSION_EPOCH)
    }
}

impl FetchSession {
    /// Takes the session that serves this request out of the connection's `slot`, or opens one, and applies the request's
    /// changes to it. A full request may be left without a session.
    pub fn for_request(
        slot: &mut Option<FetchSession>,
        request: &Fetch,
        has_topic_ids: bool,
        shard_count: &SessionPartitionCount,
    ) -> Result<Option<FetchSession>, ErrorCode> {
        if request.is_full() {
            slot.take_if(|session| request.session_epoch == OPENING_EPOCH || session.id == request.session_id);
            let open = || FetchSession::new((has_topic_ids, request.isolation_level), shard_count.clone());
            return Ok((request.session_epoch == OPENING_EPOCH).then(open).and_then(|session| session.update(request)));
        }
        match slot.as_ref().filter(|session| session.id == request.session_id) {
            None => Err(ErrorCode::FetchSessionIdNotFound),
            Some(session) if session.next_epoch != request.session_epoch => Err(ErrorCode::InvalidFetchSessionEpoch),
            Some(session) if session.mode.0 != has_topic_ids => Err(ErrorCode::FetchSessionTopicIdError),
            Some(_) => slot
                .take()
                .and_then(|session| session.update(request))
                .map(Some)
                .ok_or(ErrorCode::FetchSessionIdNotFound),
        }
    }

    fn new(mode: (bool, i8), shard_count: SessionPartitionCount) -> FetchSession {
        FetchSession {
            id: fastrand::i32(1..),
            next_epoch: OPENING_EPOCH,
            mode,
            partitions: FxHashMap::default(),
            active: BTreeMap::new(),
            parked: FuturesUnordered::new(),
            last_turn: 0,
            shard_count,
        }
    }

    /// Returns `None`, which closes the session, if the request would take it past a limit.
    fn update(mut self, request: &Fetch) -> Option<FetchSession> {
        self.next_epoch = self.next_epoch.checked_add(1).unwrap_or(1);
        for topic in &request.topics {
            // The name is copied, so that the session does not keep the request's buffer.
            let name = Some(&topic.name).filter(|name| name.len() <= MAX_NAME_LEN).map(convert::text)?;
            let topic_key = TopicKey { name, id: topic.id };
            topic
                .partitions
                .iter()
                .try_for_each(|&requested| self.set((topic_key.clone(), requested.index), requested))?;
        }
        for topic in &request.forgotten_topics {
            topic.partitions.iter().for_each(|&index| self.forget(&(TopicKey::of(topic), index)));
        }
        if std::mem::replace(&mut self.mode.1, request.isolation_level) != request.isolation_level {
            self.wake_all();
        }
        // Without `unconstrained`, tokio would leave some signals unseen, to be fair to other tasks.
        while let Some(Some(key)) = unconstrained(self.parked.next()).now_or_never() {
            key.iter().for_each(|key| _ = self.wake(key));
        }
        Some(self)
    }

    fn set(&mut self, key: PartitionKey, requested: FetchPartition) -> Option<()> {
        if let Some(partition) = self.partitions.get_mut(&key) {
            partition.requested = requested;
            self.wake(&key);
            return Some(());
        }
        self.shard_count.set(Some(self.shard_count.get() + 1).filter(|&count| count <= MAX_SHARD_PARTITIONS)?);
        self.last_turn += 1;
        self.active.insert(self.last_turn, key.clone());
        self.partitions
            .insert(key, SessionPartition { requested, turn: self.last_turn, sent_bounds: None, parking: None });
        Some(())
    }

    fn forget(&mut self, key: &PartitionKey) {
        if let Some(partition) = self.partitions.remove(key) {
            self.shard_count.update(|count| count - 1);
            self.active.remove(&partition.turn);
            partition.parking.inspect(AbortHandle::abort);
        }
    }

    /// Returns the client's position in the partition, if the partition was parked.
    fn wake(&mut self, key: &PartitionKey) -> Option<FetchPartition> {
        let partition = self.partitions.get_mut(key)?;
        partition.parking.take()?.abort();
        self.active.insert(partition.turn, key.clone());
        Some(partition.requested)
    }

    pub fn wake_all(&mut self) {
        self.parked.clear();
        for (key, partition) in &mut self.partitions {
            self.active.extend(partition.parking.take().map(|_| (partition.turn, key.clone())));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    pub fn has_parked(&self) -> bool {
        self.active.len() < self.partitions.len()
    }

    pub fn active(&self) -> impl Iterator<Item = (&TopicKey, FetchPartition)> {
        self.active.values().map(|key| (&key.0, self.partitions[key].requested))
    }

    /// Waits until a parked partition has news, and makes it active. This is cancel safe.
    pub async fn woken(&mut self) -> (TopicKey, FetchPartition) {
        while let Some(key) = self.parked.next().await {
            if let Some((requested, (topic, _))) = key.as_ref().and_then(|key| self.wake(key)).zip(key) {
                return (topic, requested);
            }
        }
        std::future::pending().await
    }

    /// Takes the outcome of reading an active partition, with the replica's probe if there is nothing to read. Returns
    /// whether the response has anything that the client does not know.
    pub fn record(&mut self, key: &PartitionKey, response: &PartitionResponse, idle: Option<Probe>) -> bool {
        let Some(partition) = self.partitions.get_mut(key) else { return false };
        let has_new_bounds = std::mem::replace(&mut partition.sent_bounds, response.bounds) != response.bounds;
        let must_act =
            response.error_code != 0 || response.preferred_read_replica.is_some() || response.diverging_epoch.is_some();
        if !response.batches.is_empty() {
            self.active.remove(&partition.turn);
            self.last_turn += 1;
            partition.turn = self.last_turn;
            self.active.insert(partition.turn, key.clone());
            return true;
        }
        if let Some(probe) = idle.filter(|_| !must_act) {
            self.active.remove(&partition.turn);
            let key = key.clone();
            let (signal, parking) = abortable(probe.changed);
            partition.parking = Some(parking);
            self.parked.push(signal.map(|outcome| outcome.ok().map(|_| key)).boxed_local());
        }
        has_new_bounds || must_act
    }
}
