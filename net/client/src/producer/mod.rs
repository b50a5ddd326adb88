//! The producer. `send` encodes a record directly into its partition's batch, and one task for each partition delivers
//! the batches.

mod coop;
mod partitioner;
mod queue;
mod record;
mod sender;
mod transaction;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use abreast_net::api::{Acks, GetNodeStatus, NewProducer};
use abreast_record::{BatchBuilder, Compression, HEADER_LEN, MAX_BATCH_LEN, ProducerEpoch, ProducerId};
use futures_util::future::join_all;
pub use partitioner::{Partitioner, partition_for_key};
pub use record::{Delivered, Delivery, Record};
use rustc_hash::FxHashMap;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
pub use transaction::{Transaction, TransactionalProducer};

use self::coop::CoopBudget;
use self::partitioner::StickyPartitioner;
use self::queue::Queue;
use self::sender::Sender;
use crate::cluster::{Cluster, Fanout};
use crate::streams::{Streams, lock};
use crate::topic::TopicWatch;
use crate::{Error, ErrorCode, ErrorKind};

const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

/// The values that a [`ProducerBuilder`] sets.
#[derive(Clone)]
struct Settings {
    acks: Acks,
    idempotent: bool,
    compression: Compression,
    partitioner: Partitioner,
    linger: Duration,
    batch_bytes: usize,
    memory_bytes: usize,
    delivery_timeout: Duration,
    transaction_timeout: Duration,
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
            partitioner: Partitioner::JAVA,
            linger: Duration::from_millis(1),
            batch_bytes: 256 << 10,
            memory_bytes: 32 << 20,
            delivery_timeout: Duration::from_secs(120),
            transaction_timeout: Duration::from_secs(60),
        };
        ProducerBuilder { cluster, settings }
    }

    /// When a record counts as delivered. The default is [`Acks::All`].
    pub fn acks(mut self, acks: Acks) -> Self {
        self.settings.acks = acks;
        self
    }

    /// Whether batches get sequence numbers, so that retries neither duplicate nor reorder records. This is on by
    /// default, and always off with [`Acks::None`].
    pub fn idempotent(mut self, on: bool) -> Self {
        self.settings.idempotent = on;
        self
    }

    /// The compression codec. The default is none. A batch that the codec does not shrink is sent uncompressed.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.settings.compression = compression;
        self
    }

    /// How a record's key decides its partition. The default is [`Partitioner::JAVA`]. A service that has written with
    /// rdkafka needs [`Partitioner::LIBRDKAFKA`], so that its keys stay in their partitions.
    pub fn partitioner(mut self, partitioner: Partitioner) -> Self {
        self.settings.partitioner = partitioner;
        self
    }

    /// How long a batch that is not full waits for more records. The default is 1 ms. Such a batch also waits while two
    /// earlier batches of its partition are unacknowledged.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.settings.linger = linger.min(MAX_TIMEOUT);
        self
    }

    /// The size at which a batch is full, before compression. The default is 256 KiB. The topic's `max.message.bytes`
    /// is an upper limit.
    pub fn batch_bytes(mut self, bytes: usize) -> Self {
        self.settings.batch_bytes = bytes;
        self
    }

    /// How many bytes of records may be undelivered before [`send`](Producer::send) waits. The default is 32 MiB.
    pub fn memory_bytes(mut self, bytes: usize) -> Self {
        self.settings.memory_bytes = bytes.min(Semaphore::MAX_PERMITS);
        self
    }

    /// How long the producer retries a record, and how long `send` waits for memory. The default is two minutes.
    pub fn delivery_timeout(mut self, timeout: Duration) -> Self {
        self.settings.delivery_timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// How long a transaction may stay open before its coordinator aborts it. The default is one minute.
    pub fn transaction_timeout(mut self, timeout: Duration) -> Self {
        self.settings.transaction_timeout = timeout;
        self
    }

    /// Creates the producer. It connects to each leader when it first needs that leader.
    pub fn build(self) -> Producer {
        let ProducerBuilder { cluster, mut settings } = self;
        settings.idempotent &= settings.acks != Acks::None;
        let streams = Arc::new(Streams::new(cluster.connections.clone(), None));
        Producer::new(cluster, streams, settings, None)
    }

    /// Creates a producer that writes in transactions. This fences every earlier producer with the same transactional
    /// `id`, and aborts that producer's open transaction. The cluster needs feature level 2.
    pub async fn build_transactional(self, id: impl Into<String>) -> Result<TransactionalProducer, Error> {
        if self.settings.acks != Acks::All || !self.settings.idempotent {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a transactional producer needs Acks::All and idempotence",
            ));
        }
        TransactionalProducer::new(self.build(), id.into()).await
    }
}

/// The state that a producer shares with the [`Sender`] task of each partition.
struct SenderContext {
    cluster: Arc<Cluster>,
    streams: Arc<Streams>,
    settings: Settings,
    id: OnceCell<ProducerId>,
    /// Set if the records belong to the transaction of this transactional id and epoch.
    transaction: Option<(String, ProducerEpoch)>,
    /// The first delivery error since the last flush.
    first_error: Mutex<Option<Error>>,
}

impl SenderContext {
    async fn producer_id(&self) -> Result<ProducerId, Error> {
        let request_id = || async { Ok(self.cluster.call(&NewProducer, Fanout::DIRECT, |_| Ok(())).await?.id) };
        self.id.get_or_try_init(request_id).await.copied()
    }
}

/// The producer's state for one topic: its metadata, and a queue for each partition that has been sent to.
struct Topic {
    view: TopicWatch,
    sticky: StickyPartitioner,
    queues: FxHashMap<u32, Arc<Queue>>,
}

/// The state that the clones of a [`Producer`] share. Dropping it closes the queues, so each [`Sender`] ends once its
/// queue is empty.
struct ProducerInner {
    shared: Arc<SenderContext>,
    memory: Arc<Semaphore>,
    topics: Mutex<FxHashMap<String, Topic>>,
    coop: CoopBudget,
}

impl ProducerInner {
    fn queues(&self) -> Vec<Arc<Queue>> {
        lock(&self.topics).values().flat_map(|topic| topic.queues.values().cloned()).collect()
    }
}

impl Drop for ProducerInner {
    fn drop(&mut self) {
        self.queues().iter().for_each(|queue| queue.close());
    }
}

/// Sends records to any topic. Records for the same partition are stored in the order in which they were sent.
///
/// Clones share their batches. When the last clone is dropped, delivery continues in the background for as long as the
/// runtime runs. Call [`close`](Self::close) to wait for it.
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
pub struct Producer(Arc<ProducerInner>);

impl Producer {
    fn new(
        cluster: Arc<Cluster>,
        streams: Arc<Streams>,
        settings: Settings,
        transaction: Option<(String, ProducerEpoch)>,
    ) -> Producer {
        let memory = Arc::new(Semaphore::new(settings.memory_bytes));
        let first_error = Mutex::default();
        let shared =
            Arc::new(SenderContext { cluster, streams, settings, id: OnceCell::new(), transaction, first_error });
        Producer(Arc::new(ProducerInner { shared, memory, topics: Mutex::default(), coop: CoopBudget::default() }))
    }

    /// A producer for one transaction. It shares this producer's streams and metadata, and has queues of its own.
    fn for_transaction(&self, id: String, epoch: ProducerEpoch) -> Producer {
        let SenderContext { cluster, streams, settings, .. } = &*self.0.shared;
        let next = Producer::new(cluster.clone(), streams.clone(), settings.clone(), Some((id, epoch)));
        let topics = lock(&self.0.topics);
        lock(&next.0.topics).extend(topics.iter().map(|(name, topic)| (name.clone(), Topic::new(topic.view.clone()))));
        next
    }

    /// Queues a record. This waits only if the producer's memory is full, or if the topic has to be looked up. Await
    /// the [`Delivery`] to learn whether the record was stored. If this call fails or is cancelled, the record was not
    /// queued.
    pub async fn send(&self, topic: &str, record: Record) -> Result<Delivery, Error> {
        let len = BatchBuilder::max_record_len(record.key.as_deref(), record.value.as_deref(), &record.headers);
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

    /// Returns the number of partitions of a topic. This also loads the topic's metadata, so that the first `send` need
    /// not.
    pub async fn partition_count(&self, topic: &str) -> Result<u32, Error> {
        let view = self.0.shared.cluster.watch(topic).await?;
        let count = view.borrow().topic()?.partitions.len() as u32;
        lock(&self.0.topics).entry(topic.to_owned()).or_insert(Topic::new(view));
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
            self.0.coop.charge(len, now).await;
            return Ok(memory);
        }
        if settings.linger > Duration::from_millis(10) {
            self.0.queues().iter().for_each(|queue| drop(queue.flush()));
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
        let shared = &self.0.shared;
        let mut topics = lock(&self.0.topics);
        let Some(topic) = topics.get_mut(name) else { return Err((crate::topic::no_such_topic(name), memory)) };
        let Placement { partition, batch_bytes } =
            match topic.choose_partition(record, memory.num_permits(), &shared.settings) {
                Ok(placement) => placement,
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

    /// Sends all queued records now, and waits until each is delivered or has failed. Returns the first error of any
    /// record since the last flush.
    pub async fn flush(&self) -> Result<(), Error> {
        let shared = &self.0.shared;
        let queues = self.0.queues();
        join_all(queues.iter().flat_map(|queue| queue.flush()).collect::<Vec<_>>()).await;
        if shared.settings.acks == Acks::None {
            // A stream keeps its order, so a reply to any request shows that the records sent before that request have
            // arrived.
            let callers = shared.streams.open_callers();
            let arrived = join_all(callers.iter().map(|caller| caller.call(&GetNodeStatus)).collect::<Vec<_>>());
            if tokio::time::timeout(shared.cluster.request_timeout, arrived).await.is_err() {
                let error =
                    Error::new(ErrorKind::TimedOut, "a node has not yet read all the records that were sent to it");
                lock(&shared.first_error).get_or_insert(error.with_may_have_landed(true));
            }
        }
        lock(&shared.first_error).take().map_or(Ok(()), Err)
    }

    /// Flushes, and drops this handle.
    pub async fn close(self) -> Result<(), Error> {
        self.flush().await
    }
}

/// Where a record goes.
struct Placement {
    partition: u32,
    /// How many bytes of records fit in one batch of that partition.
    batch_bytes: usize,
}

impl Topic {
    fn new(view: TopicWatch) -> Topic {
        Topic { view, sticky: StickyPartitioner::new(), queues: FxHashMap::default() }
    }

    /// Checks that the topic accepts the record, and chooses its partition.
    fn choose_partition(&mut self, record: &Record, len: usize, settings: &Settings) -> Result<Placement, Error> {
        let view = self.view.borrow();
        let topic = view.topic()?;
        if topic.needs_keys && record.key.is_none() {
            // The leader would refuse the whole batch that holds this record.
            let message = format!("topic {:?} is compacted, so every record needs a key", view.name);
            return Err(Error::refused(ErrorCode::InvalidRecord, message));
        }
        let limit = topic.max_batch_bytes as usize;
        let len_with_header = BatchBuilder::single_record_batch_len(len);
        if len_with_header > limit && settings.compression == Compression::None {
            let message = format!(
                "with its framing the record takes {len_with_header} bytes, and max.message.bytes of {:?} is {limit}",
                view.name
            );
            return Err(Error::refused(ErrorCode::MessageTooLarge, message));
        }
        let batch_bytes = settings.batch_bytes.min(limit.saturating_sub(HEADER_LEN));
        let by_key = || settings.partitioner.choose(&view.name, record.key.as_deref(), topic.partitions.len() as u32);
        let partition = match record.partition.or_else(by_key) {
            Some(partition) => view.check_partition(partition).map(|()| partition)?,
            None => self.sticky.choose(&topic.partitions, len, batch_bytes),
        };
        Ok(Placement { partition, batch_bytes })
    }
}
