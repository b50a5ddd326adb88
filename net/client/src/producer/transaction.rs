//! The transactional producer. Each transaction has an epoch of its own, so a batch that is still on its way when its
//! transaction ends is refused, and cannot get into the next one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use abreast_net::groups::{CommitOffsets, MemberIdentity, NO_GENERATION};
use abreast_net::transactions::{
    CommitOffsetsInTransaction, EndTransaction, FindTransactionCoordinator, InitTransactions, TRANSACTIONS_TOPIC,
};
use abreast_record::{Offset, ProducerEpoch};
use futures_util::future::try_join;
use tokio::runtime::Handle;

use super::{Delivery, Producer, Record};
use crate::cluster::millis;
use crate::coordinator::Coordinator;
use crate::{Consumer, Error, ErrorCode};

/// What the producer knows of its last transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastTransaction {
    /// The coordinator has ended it, and the producer has the epoch for the next one.
    Ended { is_committed: bool },
    /// The producer has not asked to commit it, and never will.
    Aborting,
    /// The producer has asked to commit it, and has no answer. If it `was_ambiguous`, an earlier request may have got
    /// through.
    Committing { was_ambiguous: bool },
}

/// Writes records to any topics, and a group's offsets, so that all of them take effect or none does. It runs one
/// [`Transaction`] at a time. Consumers see the difference under [`ReadCommitted`](crate::IsolationLevel::ReadCommitted).
///
/// After `ProducerFenced`, another producer has the transactional id, and this one can do nothing more.
///
/// ```no_run
/// # use abreast_client::{Client, Record};
/// # async fn example(client: Client) -> Result<(), abreast_client::Error> {
/// let mut producer = client.producer().build_transactional("payments-1").await?;
/// let transaction = producer.begin().await?;
/// transaction.send("debits", Record::new("10").key("ann")).await?;
/// transaction.send("credits", Record::new("10").key("bo")).await?;
/// transaction.commit().await
/// # }
/// ```
pub struct TransactionalProducer {
    coordinator: Arc<Coordinator>,
    epoch: ProducerEpoch,
    last: LastTransaction,
    /// Sends the records of the current or the last transaction.
    records: Producer,
    runtime: Handle,
}

impl TransactionalProducer {
    pub(super) async fn new(records: Producer, id: String) -> Result<TransactionalProducer, Error> {
        let shared = &records.0.shared;
        let find = FindTransactionCoordinator { id: id.clone() };
        let coordinator = Coordinator::find_in(&shared.cluster, TRANSACTIONS_TOPIC, &id, &find).await?;
        let timeout = millis(shared.settings.transaction_timeout);
        let epoch = coordinator.call(&InitTransactions { id, timeout, current: None }).await?.producer;
        let last = LastTransaction::Ended { is_committed: false };
        Ok(TransactionalProducer {
            coordinator: Arc::new(coordinator),
            epoch,
            last,
            records,
            runtime: Handle::current(),
        })
    }

    /// Begins a transaction. If the last one has not ended yet, this first [settles](Self::settle) it.
    pub async fn begin(&mut self) -> Result<Transaction<'_>, Error> {
        self.settle().await?;
        self.records = self.records.for_transaction(self.coordinator.key.clone(), self.epoch);
        self.last = LastTransaction::Aborting;
        Ok(Transaction { producer: self, is_used: AtomicBool::new(false), missing_offsets: AtomicUsize::new(0) })
    }

    /// Waits until the last transaction has ended, and returns whether it is committed. Call this after a commit whose
    /// error [may have landed](Error::may_have_landed). If this fails too, the outcome is still unknown.
    pub async fn settle(&mut self) -> Result<bool, Error> {
        let was_aborting = self.last == LastTransaction::Aborting;
        match self.end().await {
            Err(_) if self.last == LastTransaction::Aborting && !was_aborting => self.end().await,
            outcome => outcome,
        }
    }

    fn end_request(&self, commits: bool) -> EndTransaction {
        EndTransaction { id: self.coordinator.key.clone(), producer: self.epoch, commits }
    }

    /// Asks the coordinator to end the last transaction. If it cannot be committed any more, it is marked as aborting.
    async fn end(&mut self) -> Result<bool, Error> {
        let (commits, was_ambiguous) = match self.last {
            LastTransaction::Ended { is_committed } => return Ok(is_committed),
            LastTransaction::Aborting => (false, false),
            LastTransaction::Committing { was_ambiguous } => (true, was_ambiguous),
        };
        // The caller may drop this future after the request has been sent.
        if commits {
            self.last = LastTransaction::Committing { was_ambiguous: true };
        }
        let error = match self.coordinator.change(&self.end_request(commits)).await {
            Ok(ended) => {
                self.epoch = ended.producer;
                self.last = LastTransaction::Ended { is_committed: commits };
                return Ok(commits);
            }
            Err(error) => error,
        };
        // With `InvalidTxnState` the coordinator says that it has aborted this very transaction.
        let is_aborted = !commits || error.code() == Some(ErrorCode::InvalidTxnState);
        let may_be_committed = !is_aborted && (was_ambiguous || error.may_have_landed());
        if !may_be_committed {
            self.last = LastTransaction::Aborting;
        }
        Err(error.with_may_have_landed(may_be_committed))
    }
}

/// An open transaction. Dropping it aborts it in the background.
#[must_use = "a transaction that is dropped is aborted"]
pub struct Transaction<'a> {
    producer: &'a mut TransactionalProducer,
    /// The coordinator may know of this transaction.
    is_used: AtomicBool,
    /// How many calls of `send_offsets` have begun, and have not succeeded.
    missing_offsets: AtomicUsize,
}

impl Transaction<'_> {
    /// Queues a record, like [`Producer::send`]. There is no need to await the [`Delivery`], because the transaction
    /// commits only if every queued record has been stored.
    pub async fn send(&self, topic: &str, record: Record) -> Result<Delivery, Error> {
        let delivery = self.producer.records.send(topic, record).await?;
        self.is_used.store(true, Ordering::Relaxed);
        Ok(delivery)
    }

    /// Adds a group's offsets in one topic, each with its partition. This is for a consumer that chooses its own
    /// partitions. For a member of a group, use [`commit_with`](Self::commit_with). If this fails or is cancelled, the
    /// transaction can only be aborted.
    pub async fn send_offsets(
        &self,
        group: &str,
        topic: &str,
        offsets: impl IntoIterator<Item = (u32, Offset)>,
    ) -> Result<(), Error> {
        let topics = vec![(topic.to_owned(), offsets.into_iter().collect::<Vec<_>>())];
        if topics[0].1.is_empty() {
            return Ok(());
        }
        self.missing_offsets.fetch_add(1, Ordering::Relaxed);
        let coordinator = Coordinator::find(&self.producer.records.0.shared.cluster, group.into()).await?;
        let request = coordinator.commit_request(NO_GENERATION, MemberIdentity::NON_MEMBER, topics);
        self.write_offsets(&coordinator, request).await?;
        self.missing_offsets.fetch_sub(1, Ordering::Relaxed);
        Ok(())
    }

    async fn write_offsets(&self, group: &Coordinator, offsets: CommitOffsets) -> Result<(), Error> {
        self.is_used.store(true, Ordering::Relaxed);
        let id = self.producer.coordinator.key.clone();
        let written = group.call(&CommitOffsetsInTransaction { id, producer: self.producer.epoch, offsets }).await?;
        group.check(written.0.topics)
    }

    /// Waits until every record is stored, and commits.
    ///
    /// After an error, [`Error::may_have_landed`] tells two cases apart. If it is false, the transaction is aborted. If it
    /// is true, the transaction may be committed, and [`TransactionalProducer::settle`] finds out.
    pub async fn commit(self) -> Result<(), Error> {
        let stored = self.producer.records.flush().await;
        self.decide(stored).await
    }

    /// Like [`commit`](Self::commit), and the transaction also commits the offsets of all the records that `consumer` has
    /// yielded. The consumer must be a member of a group, with [manual commit](crate::ConsumerBuilder::manual_commit) and
    /// [`ReadCommitted`](crate::IsolationLevel::ReadCommitted).
    ///
    /// After an error, call [`TransactionalProducer::settle`] and then [`Consumer::rewind`].
    pub async fn commit_with(self, consumer: &Consumer) -> Result<(), Error> {
        let membership = consumer.membership()?;
        let consumed = membership.offsets_for_transaction()?;
        let offsets = async {
            match consumed.offsets.is_empty() {
                true => Ok(()),
                false => self.write_offsets(consumed.coordinator, consumed.request.clone()).await,
            }
        };
        let stored = try_join(self.producer.records.flush(), offsets).await;
        self.decide(stored.map(drop)).await.inspect(|()| membership.record_transaction(&consumed))
    }

    /// Commits if all that belongs to the transaction is `stored`.
    async fn decide(self, stored: Result<(), Error>) -> Result<(), Error> {
        let stored = match self.missing_offsets.load(Ordering::Relaxed) {
            0 => stored,
            _ => Err(Error::refused(ErrorCode::TransactionAbortable, "a call of send_offsets did not succeed")),
        };
        stored.map_err(|error| error.with_subject("the transaction is aborted").with_may_have_landed(false))?;
        self.producer.last = match self.is_used.load(Ordering::Relaxed) {
            true => LastTransaction::Committing { was_ambiguous: false },
            false => LastTransaction::Ended { is_committed: true },
        };
        self.producer.end().await.map(drop)
    }

    /// Aborts, and waits until the coordinator has confirmed that. Even after an error, the transaction never commits.
    pub async fn abort(self) -> Result<(), Error> {
        // An abort that is cancelled must still reach the coordinator, and be settled by the next `begin`.
        self.is_used.store(true, Ordering::Relaxed);
        self.producer.end().await.map(drop)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        let producer = &mut *self.producer;
        if producer.last != LastTransaction::Aborting {
            return;
        }
        if !*self.is_used.get_mut() {
            producer.last = LastTransaction::Ended { is_committed: false };
            return;
        }
        // The next `begin` repeats this request, to learn its epoch.
        let request = producer.end_request(false);
        let coordinator = producer.coordinator.clone();
        producer.runtime.spawn(async move { drop(coordinator.call(&request).await) });
    }
}
