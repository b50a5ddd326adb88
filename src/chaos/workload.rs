//! Puts a steady load on every partition of a topic through the ordinary client, and records what the client saw.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use abreast_client::{Client, ConsumedRecord, Consumer, Position, Producer, Record};
use anyhow::{Context, bail};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, sleep, timeout};

use super::history::{Entry, History, HistoryReport};

pub(super) const CONSUMER_RACK: &str = "rack-1";
/// Each partition gets a record this often, or less often if the total would exceed `MAX_RECORDS_PER_SECOND`.
const MIN_SEND_INTERVAL: Duration = Duration::from_millis(2);
const MAX_RECORDS_PER_SECOND: u32 = 2000;
const VALUE_LEN: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The longest latencies of any record, measured from when the record was sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct MaxLatencies {
    /// Until the producer got the ack.
    pub ack: Duration,
    /// Until the consumer received the record.
    pub record: Duration,
}

impl MaxLatencies {
    pub fn max(self, other: MaxLatencies) -> MaxLatencies {
        MaxLatencies { ack: self.ack.max(other.ack), record: self.record.max(other.record) }
    }
}

/// The state that a [`Workload`] shares with its producer and consumer tasks.
#[derive(Default)]
struct Shared {
    waits: Mutex<MaxLatencies>,
    histories: Mutex<Vec<History>>,
    stopping: AtomicBool,
}

impl Shared {
    fn waits(&self) -> MutexGuard<'_, MaxLatencies> {
        self.waits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record_wait(&self, wait: MaxLatencies) {
        let mut longest = self.waits();
        *longest = longest.max(wait);
    }

    fn histories(&self) -> MutexGuard<'_, Vec<History>> {
        self.histories.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A running load. It owns one producer task for each partition and one consumer task, which stop when it is dropped.
///
/// Call [`start`](Self::start), inject faults, and then call [`finish`](Self::finish) to check the records.
pub struct Workload {
    client: Client,
    topic: String,
    shared: Arc<Shared>,
    writers: JoinSet<()>,
    _reader: JoinSet<()>,
}

/// The value of the record with this number. Every byte depends on the number, so a corrupt value matches no number.
fn value(number: u64) -> Vec<u8> {
    number.to_be_bytes().repeat(VALUE_LEN / 8)
}

fn entry(record: &ConsumedRecord) -> Entry {
    let bytes = record.value.as_deref().unwrap_or_default();
    let number = bytes.first_chunk().map(|&first| u64::from_be_bytes(first)).filter(|&number| bytes == value(number));
    Entry { offset: record.offset.0, number: number.unwrap_or(u64::MAX) }
}

impl Workload {
    /// The topic must be empty. The consumer reads from the replicas in `rack-1`, if there are any.
    pub async fn start(client: &Client, topic: &str) -> anyhow::Result<Workload> {
        let producer = client.producer().delivery_timeout(Duration::from_secs(3600)).build();
        let shared = Arc::<Shared>::default();
        let mut writers = JoinSet::new();
        let mut reader = JoinSet::new();
        let partition_count = producer.partition_count(topic).await?;
        for partition in 0..partition_count {
            shared.histories().push(History::default());
            writers.spawn(write(producer.clone(), topic.to_owned(), partition, partition_count, shared.clone()));
        }
        let consumer = client.consumer(topic).rack(CONSUMER_RACK).start(Position::Beginning);
        reader.spawn(read(consumer.build().await?, shared.clone()));
        Ok(Workload { client: client.clone(), topic: topic.to_owned(), shared, writers, _reader: reader })
    }

    pub fn acked(&self) -> usize {
        self.shared.histories().iter().map(|history| history.acked.len()).sum()
    }

    /// The longest latencies of the records that were acked or consumed since the last call.
    pub fn take_latencies(&self) -> MaxLatencies {
        std::mem::take(&mut self.shared.waits())
    }

    /// Waits until one more record is acked in every partition. Fails if the producer or the consumer got an error.
    pub async fn progress(&self) -> anyhow::Result<()> {
        let before: Vec<usize> = self.shared.histories().iter().map(|history| history.acked.len()).collect();
        while self.shared.histories().iter().zip(&before).any(|(history, &before)| history.acked.len() == before) {
            if let Some(error) = self.shared.histories().iter().find_map(|history| history.errors.first()) {
                bail!("a client failed: {error}");
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Stops producing and lets the consumer catch up. Then it reads the topic again, and checks the histories against
    /// it.
    pub async fn finish(self, max_wait: Duration) -> anyhow::Result<HistoryReport> {
        Ok(self.finish_with_latencies(max_wait).await?.0)
    }

    pub async fn finish_with_latencies(self, max_wait: Duration) -> anyhow::Result<(HistoryReport, MaxLatencies)> {
        self.shared.stopping.store(true, Ordering::Relaxed);
        timeout(max_wait, self.writers.join_all()).await.context("the last writes were never acked")?;
        let caught_up = async {
            while self
                .shared
                .histories()
                .iter()
                .any(|history| history.seen.last() < history.acked.last() && history.errors.is_empty())
            {
                sleep(POLL_INTERVAL).await;
            }
        };
        // If the consumer never catches up, the report counts the missing records as skipped.
        let _ = timeout(max_wait, caught_up).await;
        let mut logs = vec![Vec::new(); self.shared.histories().len()];
        let mut consumer = self.client.consumer(&self.topic).start(Position::Beginning).until_end().build().await?;
        while let Some(record) = consumer.try_next().await? {
            logs[record.partition as usize].push(entry(&record));
        }
        let mut report = HistoryReport::default();
        self.shared.histories().iter().zip(&logs).for_each(|(history, log)| report.add(history, log));
        Ok((report, *self.shared.waits()))
    }
}

async fn write(producer: Producer, topic: String, partition: u32, partition_count: u32, shared: Arc<Shared>) {
    let (sent, mut pending) = mpsc::unbounded_channel();
    let send = async {
        let period = MIN_SEND_INTERVAL.max(Duration::from_secs(partition_count.into()) / MAX_RECORDS_PER_SECOND);
        sleep(period * partition / partition_count).await;
        // Take ownership of the sender, so that the channel closes when sending stops.
        let sent = sent;
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        for number in (0..).take_while(|_| !shared.stopping.load(Ordering::Relaxed)) {
            let _ = sent.send((
                number,
                std::time::Instant::now(),
                producer.send(&topic, Record::new(value(number)).partition(partition)).await,
            ));
            ticks.tick().await;
        }
    };
    let record_acks = async {
        while let Some((number, sent_at, delivery)) = pending.recv().await {
            let outcome = async { delivery?.await }.await;
            shared.record_wait(MaxLatencies { ack: sent_at.elapsed(), ..MaxLatencies::default() });
            let history = &mut shared.histories()[partition as usize];
            match outcome {
                Ok(delivered) => {
                    history.acked.extend(delivered.offset.map(|offset| Entry { offset: offset.0, number }))
                }
                Err(error) => history.errors.push(error.to_string()),
            }
        }
    };
    tokio::join!(send, record_acks);
}

async fn read(mut consumer: Consumer, shared: Arc<Shared>) {
    while let Some(next) = consumer.next().await {
        match next {
            Ok(record) => {
                shared.record_wait(MaxLatencies {
                    record: SystemTime::now().duration_since(record.timestamp).unwrap_or_default(),
                    ..MaxLatencies::default()
                });
                shared.histories()[record.partition as usize].seen.push(entry(&record));
            }
            Err(error) => shared.histories()[0].errors.push(error.to_string()),
        }
    }
}
