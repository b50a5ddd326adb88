//! A steady load on every partition of a topic, from the ordinary client, with a record of all that it saw.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use abreast_client::{Client, ConsumedRecord, Consumer, Position, Producer, Record};
use anyhow::{Context, bail};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, sleep, timeout};

use super::{Findings, History};

const READERS_RACK: &str = "rack-1";
/// Each partition gets a record this often, or less often if the total would pass `RECORDS_PER_SECOND`.
const SEND_EVERY: Duration = Duration::from_millis(2);
const RECORDS_PER_SECOND: u32 = 2000;
const VALUE_LEN: usize = 200;
const POLL: Duration = Duration::from_millis(10);

/// The longest that any record took from being sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    pub ack: Duration,
    /// Until the consumer had it.
    pub record: Duration,
}

impl Waits {
    pub fn max(self, other: Waits) -> Waits {
        Waits { ack: self.ack.max(other.ack), record: self.record.max(other.record) }
    }
}

#[derive(Default)]
struct Shared {
    waits: Mutex<Waits>,
    histories: Mutex<Vec<History>>,
    stopping: AtomicBool,
}

impl Shared {
    fn waits(&self) -> MutexGuard<'_, Waits> {
        self.waits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note_wait(&self, wait: Waits) {
        let mut longest = self.waits();
        *longest = longest.max(wait);
    }

    fn histories(&self) -> MutexGuard<'_, Vec<History>> {
        self.histories.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Workload {
    client: Client,
    topic: String,
    shared: Arc<Shared>,
    writers: JoinSet<()>,
    _reader: JoinSet<()>,
}

/// All of a value follows from its number, so a record with any other bytes matches no number.
fn value(number: u64) -> Vec<u8> {
    number.to_be_bytes().repeat(VALUE_LEN / 8)
}

fn entry(record: &ConsumedRecord) -> (u64, u64) {
    let bytes = record.value.as_deref().unwrap_or_default();
    let number = bytes.first_chunk().map(|&first| u64::from_be_bytes(first)).filter(|&number| bytes == value(number));
    (record.offset.0, number.unwrap_or(u64::MAX))
}

impl Workload {
    /// The topic must be empty. The consumer reads from the replicas in `rack-1`, if there are any.
    pub async fn start(client: &Client, topic: &str) -> anyhow::Result<Workload> {
        let (producer, shared) =
            (client.producer().delivery_timeout(Duration::from_secs(3600)).build(), Arc::<Shared>::default());
        let (mut writers, mut reader) = (JoinSet::new(), JoinSet::new());
        let count = producer.partition_count(topic).await?;
        for partition in 0..count {
            shared.histories().push(History::default());
            writers.spawn(write(producer.clone(), topic.to_owned(), partition, count, shared.clone()));
        }
        let consumer = client.consumer(topic).rack(READERS_RACK).start(Position::Beginning);
        reader.spawn(read(consumer.build().await?, shared.clone()));
        Ok(Workload { client: client.clone(), topic: topic.to_owned(), shared, writers, _reader: reader })
    }

    pub fn acked(&self) -> usize {
        self.shared.histories().iter().map(|history| history.acked.len()).sum()
    }

    /// Of the records that have finished since the last call.
    pub fn take_waits(&self) -> Waits {
        std::mem::take(&mut self.shared.waits())
    }

    /// Waits until every partition has acked a further record. Fails if a client has met an error.
    pub async fn progress(&self) -> anyhow::Result<()> {
        let before: Vec<usize> = self.shared.histories().iter().map(|history| history.acked.len()).collect();
        while self.shared.histories().iter().zip(&before).any(|(history, &before)| history.acked.len() == before) {
            if let Some(error) = self.shared.histories().iter().find_map(|history| history.errors.first()) {
                bail!("a client failed: {error}");
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Stops writing, lets the consumer catch up, and judges it all against a fresh reading of the topic.
    pub async fn finish(self, patience: Duration) -> anyhow::Result<Findings> {
        Ok(self.finish_with_waits(patience).await?.0)
    }

    pub async fn finish_with_waits(self, patience: Duration) -> anyhow::Result<(Findings, Waits)> {
        self.shared.stopping.store(true, Ordering::Relaxed);
        timeout(patience, self.writers.join_all()).await.context("the last writes were never acked")?;
        let caught_up = async {
            while self
                .shared
                .histories()
                .iter()
                .any(|history| history.seen.last() < history.acked.last() && history.errors.is_empty())
            {
                sleep(POLL).await;
            }
        };
        // A consumer that never gets there shows in the findings.
        let _ = timeout(patience, caught_up).await;
        let mut logs = vec![Vec::new(); self.shared.histories().len()];
        let mut consumer = self.client.consumer(&self.topic).start(Position::Beginning).until_end().build().await?;
        while let Some(record) = consumer.try_next().await? {
            logs[record.partition as usize].push(entry(&record));
        }
        let mut findings = Findings::default();
        self.shared.histories().iter().zip(&logs).for_each(|(history, log)| findings.add(history, log));
        Ok((findings, *self.shared.waits()))
    }
}

async fn write(producer: Producer, topic: String, partition: u32, count: u32, shared: Arc<Shared>) {
    let (sent, mut unsettled) = mpsc::unbounded_channel();
    let send = async {
        let period = SEND_EVERY.max(Duration::from_secs(count.into()) / RECORDS_PER_SECOND);
        sleep(period * partition / count).await;
        let (sent, mut ticks) = (sent, tokio::time::interval(period));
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
    let settle = async {
        while let Some((number, sent_at, delivery)) = unsettled.recv().await {
            let outcome = async { delivery?.await }.await;
            shared.note_wait(Waits { ack: sent_at.elapsed(), ..Waits::default() });
            let history = &mut shared.histories()[partition as usize];
            match outcome {
                Ok(delivered) => history.acked.extend(delivered.offset.map(|offset| (offset.0, number))),
                Err(error) => history.errors.push(error.to_string()),
            }
        }
    };
    tokio::join!(send, settle);
}

async fn read(mut consumer: Consumer, shared: Arc<Shared>) {
    while let Some(next) = consumer.next().await {
        match next {
            Ok(record) => {
                shared.note_wait(Waits {
                    record: SystemTime::now().duration_since(record.timestamp).unwrap_or_default(),
                    ..Waits::default()
                });
                shared.histories()[record.partition as usize].seen.push(entry(&record));
            }
            Err(error) => shared.histories()[0].errors.push(error.to_string()),
        }
    }
}
