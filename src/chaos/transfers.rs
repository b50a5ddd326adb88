//! Moves money between accounts in transactions, and checks that the sum of the accounts never changes.
//!
//! A transfer is two records, a debit and a credit, which are usually in different partitions. Some transfers are aborted
//! after their records have been stored, and some after only the debit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use abreast_client::{Client, ConsumedRecord, Error, IsolationLevel, Position, Record, TransactionalProducer};
use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const ACCOUNTS: u32 = 16;
const PRODUCERS: u64 = 2;
const PAUSE: Duration = Duration::from_millis(20);
/// The last record of each partition, which tells the reader to stop.
const END: &str = "end";

/// The value of a record: one half of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Booking {
    transfer: u64,
    amount: i64,
}

/// What became of the transfers.
#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct TransferReport {
    pub committed: u64,
    pub aborted: u64,
    /// The sum of all accounts, which began at zero.
    pub balance: i64,
    /// Committed transfers of which a reader got no record.
    pub lost: u64,
    /// Transfers of which a reader got one record, or more than two.
    pub torn: u64,
    /// Aborted transfers of which a reader got a record.
    pub aborted_reads: u64,
}

impl TransferReport {
    pub fn is_clean(&self) -> bool {
        (self.balance, self.lost, self.torn, self.aborted_reads) == (0, 0, 0, 0)
    }

    /// `outcomes` says of each transfer whether its producer was told that it is committed.
    fn new(outcomes: &BTreeMap<u64, bool>, read: &[Booking]) -> TransferReport {
        let mut counts = BTreeMap::<u64, u64>::new();
        read.iter().for_each(|booking| *counts.entry(booking.transfer).or_default() += 1);
        let committed: BTreeSet<_> =
            outcomes.iter().filter(|(_, is_committed)| **is_committed).map(|(number, _)| number).collect();
        TransferReport {
            committed: committed.len() as u64,
            aborted: (outcomes.len() - committed.len()) as u64,
            balance: read.iter().map(|booking| booking.amount).sum(),
            lost: committed.iter().filter(|number| !counts.contains_key(number)).count() as u64,
            torn: counts.values().filter(|&&count| count != 2).count() as u64,
            aborted_reads: counts.keys().filter(|number| !committed.contains(number)).count() as u64,
        }
    }
}

/// The state that [`Transfers`] shares with its producers.
#[derive(Default)]
struct Shared {
    stopping: AtomicBool,
    last_transfer: AtomicU64,
    commits: AtomicU64,
}

/// A running load of transfers. It owns the producers' tasks and one reader's, which stop when it is dropped.
pub struct Transfers {
    client: Client,
    topic: String,
    shared: Arc<Shared>,
    producers: JoinSet<Result<BTreeMap<u64, bool>, Error>>,
    reader: JoinSet<anyhow::Result<Vec<Booking>>>,
}

impl Transfers {
    /// The topic must be empty. The reader reads from the replicas in `rack`, if there are any.
    pub async fn start(client: &Client, topic: &str, rack: &str) -> anyhow::Result<Transfers> {
        let shared = Arc::<Shared>::default();
        let mut producers = JoinSet::new();
        for index in 0..PRODUCERS {
            let producer = client.producer().build_transactional(format!("{topic}-{index}")).await?;
            producers.spawn(transfer_until_stopped(producer, topic.to_owned(), shared.clone()));
        }
        let mut reader = JoinSet::new();
        reader.spawn(read(client.clone(), topic.to_owned(), rack.to_owned()));
        Ok(Transfers { client: client.clone(), topic: topic.to_owned(), shared, producers, reader })
    }

    /// Waits until more transfers are committed. Fails if a producer has given up.
    pub async fn progress(&mut self) -> anyhow::Result<()> {
        let wanted = self.shared.commits.load(Relaxed) + PRODUCERS;
        while self.shared.commits.load(Relaxed) < wanted {
            if let Some(ended) = self.producers.try_join_next() {
                ended?.context("a transactional producer failed")?;
            }
            sleep(PAUSE).await;
        }
        Ok(())
    }

    /// Stops the producers. Then it compares what they were told with what was read during the run, and is read now.
    pub async fn finish(mut self, max_wait: Duration) -> anyhow::Result<TransferReport> {
        self.shared.stopping.store(true, Relaxed);
        let mut outcomes = BTreeMap::new();
        for ended in timeout(max_wait, self.producers.join_all()).await.context("the last transfers never ended")? {
            outcomes.extend(ended.context("a transactional producer failed")?);
        }
        let producer = self.client.producer().build();
        for partition in 0..producer.partition_count(&self.topic).await? {
            producer.send(&self.topic, Record::new(END).partition(partition)).await?;
        }
        producer.close().await?;
        let live = timeout(max_wait, self.reader.join_next())
            .await
            .context("a transaction hangs, and holds the reader back")?;
        let live = live.context("there is no reader")???;
        let report = TransferReport::new(&outcomes, &live);
        let again = read(self.client, self.topic, String::new()).await?;
        ensure!(again == live || !report.is_clean(), "a second reader got other transfers than the first");
        Ok(report)
    }
}

/// Returns for each transfer whether it is committed.
async fn transfer_until_stopped(
    mut producer: TransactionalProducer,
    topic: String,
    shared: Arc<Shared>,
) -> Result<BTreeMap<u64, bool>, Error> {
    let mut outcomes = BTreeMap::new();
    while !shared.stopping.load(Relaxed) {
        let transfer = shared.last_transfer.fetch_add(1, Relaxed);
        let is_committed = match transfer_once(&mut producer, &topic, transfer).await {
            Ok(is_committed) => is_committed,
            Err(error) if error.may_have_landed() => producer.settle().await?,
            Err(_) => producer.settle().await.map(|_| false)?,
        };
        outcomes.insert(transfer, is_committed);
        shared.commits.fetch_add(is_committed.into(), Relaxed);
        sleep(PAUSE).await;
    }
    producer.settle().await.map(|_| outcomes)
}

async fn transfer_once(producer: &mut TransactionalProducer, topic: &str, transfer: u64) -> Result<bool, Error> {
    let record = |amount| {
        let value = serde_json::to_vec(&Booking { transfer, amount }).expect("a booking has only numbers");
        Record::new(value).key(format!("account {}", fastrand::u32(..ACCOUNTS)))
    };
    let amount = fastrand::i64(1..1000);
    let transaction = producer.begin().await?;
    let debit = transaction.send(topic, record(-amount)).await?;
    match fastrand::u8(..10) {
        // The transaction is dropped while its batch is on its way.
        0 => Ok(false),
        1 => {
            let _ = debit.await;
            transaction.abort().await.map(|()| false)
        }
        _ => {
            transaction.send(topic, record(amount)).await?;
            transaction.commit().await.map(|()| true)
        }
    }
}

/// Reads every partition up to its [`END`], and returns the bookings sorted.
async fn read(client: Client, topic: String, rack: String) -> anyhow::Result<Vec<Booking>> {
    let mut unfinished = client.producer().build().partition_count(&topic).await?;
    let consumer =
        client.consumer(topic).rack(rack).isolation(IsolationLevel::ReadCommitted).start(Position::Beginning);
    let mut consumer = consumer.build().await?;
    let mut bookings = Vec::new();
    while unfinished > 0 {
        let ConsumedRecord { value, .. } = consumer.try_next().await?.context("the stream has ended")?;
        match value.unwrap_or_default() {
            value if value == END => unfinished -= 1,
            value => bookings.push(serde_json::from_slice(&value).context("a record is not a booking")?),
        }
    }
    bookings.sort();
    Ok(bookings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_report_finds_each_kind_of_mistake() {
        let outcomes = BTreeMap::from([(0, true), (1, true), (2, true), (3, false), (4, false)]);
        let read = [(0, -5), (0, 5), (1, -7), (3, -2), (3, 2)].map(|(transfer, amount)| Booking { transfer, amount });
        let expected = TransferReport { committed: 3, aborted: 2, balance: -7, lost: 1, torn: 1, aborted_reads: 1 };
        assert_eq!(TransferReport::new(&outcomes, &read), expected);
    }
}
