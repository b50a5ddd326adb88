//! A voter's Raft log and vote. They are kept in memory, and every change is also appended to a journal. The journal is
//! rewritten when a snapshot lets Raft purge the log.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use abreast_record::NodeId;
use abreast_storage::{FIRST_FORMAT, Reserve, StorageError, sealed};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::format::{Entry, LogId, Vote};
use super::journal::Journal;
use super::restart::METADATA_LOST;
use super::{Founders, Types, VoterId};

pub(super) const FILE: &str = "log";

/// Ends once a write to the journal is synced.
type PendingWrite = LocalBoxFuture<'static, io::Result<()>>;

/// One record of the journal. Applying all the records in order gives the [`Contents`].
#[derive(Clone, Serialize, Deserialize)]
enum Record {
    /// The voter's identity and the cluster's founders. This is always the first record. For a voter that joined the
    /// cluster later, the founders are empty.
    Origin(VoterId, Founders),
    Vote(Vote),
    Append(Vec<Entry>),
    TruncateAfter(Option<LogId>),
    /// Drops the entries up to and including this one, because a snapshot covers them.
    Purge(LogId),
}

impl Record {
    fn encode(&self) -> Vec<u8> {
        let entries = if let Record::Append(entries) = self { entries.as_slice() } else { &[] };
        sealed::encode(entries.iter().map(Entry::format).fold(FIRST_FORMAT, u32::max), self)
    }
}

/// The Raft log and vote in memory.
#[derive(Default)]
struct Contents {
    origin: (VoterId, Founders),
    vote: Option<Vote>,
    purged: Option<LogId>,
    entries: BTreeMap<u64, Entry>,
}

impl Contents {
    fn apply(&mut self, record: Record) {
        match record {
            Record::Origin(me, founders) => self.origin = (me, founders),
            Record::Vote(vote) => self.vote = Some(vote),
            Record::Append(entries) => {
                self.entries.extend(entries.into_iter().map(|entry| (entry.log_id.index, entry)))
            }
            Record::TruncateAfter(last) => {
                self.entries.retain(|&index, _| last.is_some_and(|last| index <= last.index))
            }
            Record::Purge(last) => {
                self.entries.retain(|&index, _| index > last.index);
                self.purged = Some(last);
            }
        }
    }

    /// The records of a new journal that has these contents.
    fn records(&self) -> Vec<Record> {
        let origin = Record::Origin(self.origin.0, self.origin.1.clone());
        let entries = Record::Append(self.entries.values().cloned().collect());
        [Some(origin), self.vote.map(Record::Vote), self.purged.map(Record::Purge), Some(entries)]
            .into_iter()
            .flatten()
            .collect()
    }
}

/// Raft's read access to the log. It shares the contents with the [`LogStore`].
#[derive(Clone)]
pub(super) struct LogReader(Rc<RefCell<Contents>>);

/// Raft's log storage. It owns the journal and the contents in memory.
///
/// For a founder, [`create`](Self::create) is called once, when the data directory is prepared. Every voter calls
/// [`open`](Self::open) when it starts, and gives the store to Raft.
pub(super) struct LogStore {
    path: PathBuf,
    reserve: Reserve,
    reader: LogReader,
    /// Each write holds the lock until it is synced. After a failed write there is no journal, so every later write fails
    /// too.
    journal: Arc<Mutex<Option<Journal>>>,
}

impl LogStore {
    pub fn create(directory: &Path, me: VoterId, founders: Founders) -> Result<(), StorageError> {
        Journal::create(&directory.join(FILE), &[Record::Origin(me, founders).encode()]).map(drop)
    }

    /// Reads the journal. If there is none, creates an empty log with a new identity.
    pub fn open(directory: &Path, node: NodeId, reserve: Reserve) -> Result<LogStore, StorageError> {
        let path = directory.join(FILE);
        if !path.exists() {
            reserve.retry_if_disk_full(|| LogStore::create(directory, VoterId::random(node), Founders::new()))?;
        }
        let (journal, records) = Journal::open(&path)?;
        if !matches!(records.first(), Some(Record::Origin(me, _)) if me.node == node) {
            return Err(StorageError::Corrupt {
                path,
                detail: format!("the Raft log does not begin with node {node}'s identity"),
            });
        }
        let mut contents = Contents::default();
        records.into_iter().for_each(|record| contents.apply(record));
        Ok(LogStore {
            path,
            reserve,
            reader: LogReader(Rc::new(RefCell::new(contents))),
            journal: Arc::new(Mutex::new(Some(journal))),
        })
    }

    /// The voter's identity, and the cluster's founders.
    pub fn origin(&self) -> (VoterId, Founders) {
        self.reader.0.borrow().origin.clone()
    }

    /// Every entry that has not been purged, whether or not it is committed.
    pub fn entries(&self) -> Vec<EntryOf<Types>> {
        self.reader.0.borrow().entries.values().map(|entry| entry.clone().into()).collect()
    }

    /// The term of the voter's latest vote.
    pub fn term(&self) -> u64 {
        self.reader.0.borrow().vote.map_or(0, |vote| VoteOf::<Types>::from(vote).leader_id.term)
    }

    /// Replaces the journal with one that starts after `last`, which a snapshot must cover.
    pub fn restart_after(self, last: LogIdOf<Types>) -> Result<(), StorageError> {
        let me = self.origin().0;
        let vote = VoteOf::<Types>::new(last.leader_id.term, me);
        let records = [Record::Origin(me, Founders::new()), Record::Vote(vote.into()), Record::Purge(last.into())];
        Journal::create(&self.path, &records.map(|record| record.encode())).map(drop)
    }

    /// Applies a record, and begins to write it. The returned future ends once the journal has synced the record.
    async fn begin_append(&mut self, record: Record) -> PendingWrite {
        let bytes = record.encode();
        let reserve = self.reserve.clone();
        self.reader.0.borrow_mut().apply(record);
        self.begin_write(move |mut journal| reserve.retry_if_disk_full(|| journal.append(&bytes)).map(|()| journal))
            .await
    }

    /// Applies a record, and returns once the journal has synced it.
    async fn append_record(&mut self, record: Record) -> io::Result<()> {
        self.begin_append(record).await.await
    }

    /// Applies a record that drops entries, and replaces the journal with what is left.
    async fn rewrite_after(&mut self, record: Record) -> io::Result<()> {
        self.reader.0.borrow_mut().apply(record);
        let records = self.reader.0.borrow().records();
        let path = self.path.clone();
        let reserve = self.reserve.clone();
        let rewrite = move |_| {
            let records: Vec<_> = records.iter().map(Record::encode).collect();
            reserve.retry_if_disk_full(|| Journal::create(&path, &records))
        };
        self.begin_write(rewrite).await.await
    }

    /// Waits for the previous write, and starts `write` on a blocking thread. The journal that `write` returns is kept.
    async fn begin_write(
        &mut self,
        write: impl FnOnce(Journal) -> Result<Journal, StorageError> + Send + 'static,
    ) -> PendingWrite {
        let mut slot = self.journal.clone().lock_owned().await;
        let writing = tokio::task::spawn_blocking(move || {
            let journal = slot.take().ok_or_else(|| io::Error::other("an earlier write to the Raft log failed"))?;
            *slot = Some(write(journal).map_err(io::Error::other)?);
            Ok(())
        });
        async { writing.await? }.boxed_local()
    }
}

impl RaftLogReader<Types> for LogReader {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        Ok(self.0.borrow().entries.range(range).map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.borrow().vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = LogReader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let contents = self.reader.0.borrow();
        let last = contents.entries.last_key_value().map(|(_, entry)| entry.log_id);
        Ok(LogState {
            last_purged_log_id: contents.purged.map(Into::into),
            last_log_id: last.or(contents.purged).map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> LogReader {
        self.reader.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.append_record(Record::Vote((*vote).into())).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        // Raft goes on without waiting, so the leader's sync and the followers' syncs overlap.
        let synced = self.begin_append(Record::Append(entries.into_iter().map(Into::into).collect())).await;
        tokio::task::spawn_local(async move { flushed.io_completed(synced.await) });
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let record = Record::TruncateAfter(last.map(Into::into));
        let first_dropped = last.map_or(0, |last| last.index + 1);
        let dropped_versions: BTreeSet<u64> =
            self.reader.0.borrow().entries.range(first_dropped..).filter_map(|(_, entry)| entry.based_on()).collect();
        // A controller writes a change set only after the one before it is committed. So if the dropped entries change two
        // versions, the first of them was committed.
        if dropped_versions.len() > 1 {
            tracing::error!(
                "{METADATA_LOST}; this voter drops them too, so check your topics, settings, users and ACLs"
            );
        }
        let drops_newer_format =
            self.reader.0.borrow().entries.range(first_dropped..).any(|(_, entry)| entry.format() > FIRST_FORMAT);
        // A raise of the feature level that was never committed must leave no trace in the file. The cluster is still
        // at the old level, so the previous binary has to be able to read the journal.
        if drops_newer_format { self.rewrite_after(record).await } else { self.append_record(record).await }
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.rewrite_after(Record::Purge(last.into())).await
    }
}
