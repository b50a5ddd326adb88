//! Writing records. `send` encodes a record straight into its partition's batch, and a task per partition delivers.

mod partitioner;
mod queue;
mod record;
mod sender;
mod turn;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use abreast_net::api::{Acks, GetNodeStatus, NewProducer};
use abreast_record::{BatchBuilder, Compression, HEADER_LEN, MAX_BATCH_LEN, ProducerId};
use futures_util::future::join_all;
pub use partitioner::partition_for_key;
pub use record::{Delivered, Delivery, Record};
use rustc_hash::FxHashMap;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use self::partitioner::Sticky;
use self::queue::Queue;
use self::sender::Sender;
use self::turn::Turn;
use crate::cluster::{Cluster, Fanout};
use crate::streams::{Streams, lock};
use crate::topic::TopicWatch;
use crate::{Error, ErrorCode, ErrorKind};

const LONGEST_WAIT: Duration = Duration::from_secs(365 * 86_400);

struct Settings {
    acks: Acks,
    idempotent: bool,
    compression: Compression,
    linger: Duration,
    batch_bytes: usize,
    memory_bytes: usize,
    delivery_timeout: Duration,
}

/// Settings for a [`Producer`].
#[must_use]
pub struct ProducerBuilder {
    cluster: Arc<Cluster>,
    settings: Settings,
}

impl ProducerBuilder {
    pub(crate) fn new(cluster: Arc<Cluster>) -> ProducerBuilder {
        let settings = Settings {
            acks: Acks::All,
            idempotent: true,
            compression: Compression::None,
            linger: Duration::from_millis(1),
            batch_bytes: 256 << 10,
            memory_bytes: 32 << 20,
            delivery_timeout: Duration::from_secs(120),
        };
        ProducerBuilder { cluster, settings }
    }

    /// The default is [`Acks::All`].
    pub fn acks(mut self, acks: Acks) -> Self {
        self.settings.acks = acks;
        self
    }

    /// Whether batches are numbered, so that retries neither repeat nor reorder them. On by default, except under
    /// [`Acks::None`].
    pub fn idempotent(mut self, on: bool) -> Self {
        self.settings.idempotent = on;
        self
    }

    /// The default is none. A batch that the codec does not shrink is sent as it is.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.settings.compression = compression;
        self
    }

    /// How long a batch that is not full waits for more records. The default is 1 ms. It also waits while two batches
    /// of its partition are unanswered.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.settings.linger = linger.min(LONGEST_WAIT);
        self
    }

    /// When a batch is full, before compression. The default is 256 KiB, and the topic's `max.message.bytes` caps it.
    pub fn batch_bytes(mut self, bytes: usize) -> Self {
        self.settings.batch_bytes = bytes;
        self
    }

    /// How much may be undelivered before [`send`](Producer::send) waits. The default is 32 MiB.
    pub fn memory_bytes(mut self, bytes: usize) -> Self {
        self.settings.memory_bytes = bytes.min(Semaphore::MAX_PERMITS);
        self
    }

    /// How long a record is tried, and how long `send` waits for memory. The default is two minutes.
    pub fn delivery_timeout(mut self, timeout: Duration) -> Self {
        self.settings.delivery_timeout = timeout.min(LONGEST_WAIT);
        self
    }

    /// Makes the producer. It connects to leaders as it needs them.
    pub fn build(self) -> Producer {
        let ProducerBuilder { cluster, mut settings } = self;
        settings.idempotent &= settings.acks != Acks::None;
        let (streams, memory) =
            (Streams::new(cluster.connections.clone(), None), Arc::new(Semaphore::new(settings.memory_bytes)));
        let shared =
            Arc::new(Shared { cluster, streams, settings, id: OnceCell::new(), first_error: Mutex::default() });
        Producer(Arc::new(Front { shared, memory, topics: Mutex::default(), turn: Turn::default() }))
    }
}

/// What the senders share.
struct Shared {
    cluster: Arc<Cluster>,
    streams: Streams,
    settings: Settings,
    id: OnceCell<ProducerId>,
    /// Since the last flush.
    first_error: Mutex<Option<Error>>,
}

impl Shared {
    async fn producer_id(&self) -> Result<ProducerId, Error> {
        let ask = || async { Ok(self.cluster.ask(&NewProducer, Fanout::QUICK, |_| Ok(())).await?.id) };
        self.id.get_or_try_init(ask).await.copied()
    }
}

struct Topic {
    view: TopicWatch,
    sticky: Sticky,
    queues: FxHashMap<u32, Arc<Queue>>,
}

struct Front {
    shared: Arc<Shared>,
    memory: Arc<Semaphore>,
    topics: Mutex<FxHashMap<String, Topic>>,
    turn: Turn,
}

impl Front {
    fn queues(&self) -> Vec<Arc<Queue>> {
        lock(&self.topics).values().flat_map(|topic| topic.queues.values().cloned()).collect()
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        self.queues().iter().for_each(|queue| queue.close());
    }
}

/// Sends records to any topic. Those sent to one partition are stored in the order that they were sent.
///
/// Clones share their batches. When the last is dropped, what is undelivered goes on in the background for as long
/// as the runtime lasts; [`close`](Self::close) waits for it.
///
/// ```no_run
/// # use abreast_client::{Client, Compression, Record};
/// # async fn example(client: Client) -> Result<(), abreast_client::Error> {
/// let producer = client.producer().compression(Compression::Lz4).build();
/// for number in 0..1000 {
///     producer.send("readings", Record::new(number.to_string()).header("unit", "mm")).await?;
/// }
/// producer.close().await
/// # }
/// ```
#[derive(Clone)]
pub struct Producer(Arc<Front>);

impl Producer {
    /// Queues a record, waiting only if memory is full or the topic has to be looked up. Await the [`Delivery`] to
    /// learn its fate. If this call fails or is cancelled, the record has not been queued.
    pub async fn send(&self, topic: &str, record: Record) -> Result<Delivery, Error> {
        let len = BatchBuilder::room_for(record.key.as_deref(), record.value.as_deref(), &record.headers);
        let now = abreast_record::unix_millis(SystemTime::now());
        let mut memory = self.reserve(len, now).await?;
        let mut looked_up = false;
        loop {
            match self.push(topic, &record, now, memory) {
                Ok(delivery) => return Ok(delivery),
                Err((error, _)) if looked_up || error.code() != Some(ErrorCode::UnknownTopicOrPartition) => {
                    return Err(error);
                }
                Err((_, unused)) => memory = unused,
            }
            self.partition_count(topic).await?;
            looked_up = true;
        }
    }

    /// Looks a topic up, and gets ready to send to it.
    pub async fn partition_count(&self, topic: &str) -> Result<u32, Error> {
        let view = self.0.shared.cluster.watch(topic).await?;
        let count = view.borrow().topic()?.partitions.len() as u32;
        lock(&self.0.topics).entry(topic.to_owned()).or_insert(Topic {
            view,
            sticky: Sticky::new(),
            queues: FxHashMap::default(),
        });
        Ok(count)
    }

    async fn reserve(&self, len: usize, now: i64) -> Result<OwnedSemaphorePermit, Error> {
        let settings = &self.0.shared.settings;
        if len > settings.memory_bytes.min(MAX_BATCH_LEN) {
            let limits = format!(
                "the producer has {} bytes of memory, and no batch exceeds {MAX_BATCH_LEN}",
                settings.memory_bytes
            );
            return Err(Error::refused(ErrorCode::MessageTooLarge, format!("the record takes {len} bytes; {limits}")));
        }
        if let Ok(memory) = self.0.memory.clone().try_acquire_many_owned(len as u32) {
            self.0.turn.take(len, now).await;
            return Ok(memory);
        }
        if settings.linger > Duration::from_millis(10) {
            self.0.queues().iter().for_each(|queue| drop(queue.hurry()));
        }
        let waiting =
            tokio::time::timeout(settings.delivery_timeout, self.0.memory.clone().acquire_many_owned(len as u32));
        let full = || Error::new(ErrorKind::TimedOut, "the producer's memory stayed full of undelivered records");
        waiting.await.ok().and_then(Result::ok).ok_or_else(full)
    }

    fn push(
        &self,
        name: &str,
        record: &Record,
        now: i64,
        memory: OwnedSemaphorePermit,
    ) -> Result<Delivery, (Error, OwnedSemaphorePermit)> {
        let (shared, mut topics) = (&self.0.shared, lock(&self.0.topics));
        let Some(topic) = topics.get_mut(name) else { return Err((crate::topic::no_such_topic(name), memory)) };
        let (partition, batch_bytes) = match topic.place(record, memory.num_permits(), &shared.settings) {
            Ok(placed) => placed,
            Err(error) => return Err((error, memory)),
        };
        let queue = topic.queues.entry(partition).or_insert_with(|| {
            let queue = Arc::<Queue>::default();
            Sender::spawn(shared.clone(), queue.clone(), topic.view.clone(), partition);
            queue
        });
        let timestamp = record.timestamp.map_or(now, abreast_record::unix_millis);
        Ok(queue.push(record, timestamp, partition, memory, batch_bytes))
    }

    /// Sends everything queued so far at once, and waits for its outcome. Fails with the first error that any record
    /// has met since the last flush.
    pub async fn flush(&self) -> Result<(), Error> {
        let (shared, queues) = (&self.0.shared, self.0.queues());
        join_all(queues.iter().flat_map(|queue| queue.hurry()).collect::<Vec<_>>()).await;
        if shared.settings.acks == Acks::None {
            // A stream keeps its order, so any answer shows that the records before it have arrived.
            let callers = shared.streams.open_ones();
            let arrived = join_all(callers.iter().map(|caller| caller.call(&GetNodeStatus)).collect::<Vec<_>>());
            let _ = tokio::time::timeout(shared.cluster.request_timeout, arrived).await;
        }
        lock(&shared.first_error).take().map_or(Ok(()), Err)
    }

    /// Flushes, and gives up this handle.
    pub async fn close(self) -> Result<(), Error> {
        self.flush().await
    }
}

impl Topic {
    /// The record's partition, and the room for records in one of its batches.
    fn place(&mut self, record: &Record, len: usize, settings: &Settings) -> Result<(u32, usize), Error> {
        let view = self.view.borrow();
        let topic = view.topic()?;
        if topic.needs_keys && record.key.is_none() {
            // The leader would refuse its whole batch.
            let message = format!("topic {:?} is compacted, so every record needs a key", view.name);
            return Err(Error::refused(ErrorCode::InvalidRecord, message));
        }
        let limit = topic.max_batch_bytes as usize;
        let alone = BatchBuilder::len_alone(len);
        if alone > limit && settings.compression == Compression::None {
            let message = format!(
                "with its framing the record takes {alone} bytes, and max.message.bytes of {:?} is {limit}",
                view.name
            );
            return Err(Error::refused(ErrorCode::MessageTooLarge, message));
        }
        let batch_bytes = settings.batch_bytes.min(limit.saturating_sub(HEADER_LEN));
        let partition = match (record.partition, &record.key) {
            (Some(partition), _) => view.check_partition(partition).map(|()| partition)?,
            (None, Some(key)) => partition_for_key(key, topic.partitions.len() as u32),
            (None, None) => self.sticky.choose(&topic.partitions, len, batch_bytes),
        };
        Ok((partition, batch_bytes))
    }
}
