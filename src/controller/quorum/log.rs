//! A voter's Raft log and vote: in memory, and in a journal that is rewritten when a snapshot purges the log.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use abreast_record::NodeId;
use abreast_storage::{Reserve, StorageError, sealed};
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use serde::{Deserialize, Serialize};

use super::journal::Journal;
use super::{Founders, Types, VoterId};

const FILE: &str = "log";

#[derive(Clone, Serialize, Deserialize)]
enum Record {
    /// Always the first. A voter that joined later has no founders.
    Origin(VoterId, Founders),
    Vote(VoteOf<Types>),
    Append(Vec<EntryOf<Types>>),
    TruncateAfter(Option<LogIdOf<Types>>),
    Purge(LogIdOf<Types>),
}

#[derive(Default)]
struct Contents {
    origin: (VoterId, Founders),
    vote: Option<VoteOf<Types>>,
    purged: Option<LogIdOf<Types>>,
    entries: BTreeMap<u64, EntryOf<Types>>,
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

    fn records(&self) -> Vec<Record> {
        let origin = Record::Origin(self.origin.0, self.origin.1.clone());
        let entries = Record::Append(self.entries.values().cloned().collect());
        [Some(origin), self.vote.map(Record::Vote), self.purged.map(Record::Purge), Some(entries)]
            .into_iter()
            .flatten()
            .collect()
    }
}

#[derive(Clone)]
pub(super) struct LogReader(Rc<RefCell<Contents>>);

pub(super) struct LogStore {
    path: PathBuf,
    reserve: Reserve,
    reader: LogReader,
    /// Away on a blocking thread while it is written, and gone for good if that fails.
    journal: Option<Journal>,
}

impl LogStore {
    pub fn create(directory: &Path, me: VoterId, founders: Founders) -> Result<(), StorageError> {
        Journal::create(&directory.join(FILE), &[Record::Origin(me, founders)]).map(drop)
    }

    pub fn open(directory: &Path, node: NodeId, reserve: Reserve) -> Result<LogStore, StorageError> {
        let path = directory.join(FILE);
        if !path.exists() {
            reserve.spend(|| LogStore::create(directory, VoterId::fresh(node), Founders::new()))?;
        }
        let (journal, records) = Journal::open(&path)?;
        if !matches!(records.first(), Some(Record::Origin(me, _)) if me.node == node) {
            return Err(StorageError::Corrupt {
                path,
                detail: format!("it does not begin with node {node}'s identity"),
            });
        }
        let mut contents = Contents::default();
        records.into_iter().for_each(|record| contents.apply(record));
        Ok(LogStore { path, reserve, reader: LogReader(Rc::new(RefCell::new(contents))), journal: Some(journal) })
    }

    pub fn origin(&self) -> (VoterId, Founders) {
        self.reader.0.borrow().origin.clone()
    }

    async fn record(&mut self, record: Record) -> io::Result<()> {
        let (bytes, reserve) = (sealed::encode(1, &record), self.reserve.clone());
        self.reader.0.borrow_mut().apply(record);
        self.on_journal(move |mut journal| reserve.spend(|| journal.append(&bytes)).map(|()| journal)).await
    }

    async fn on_journal(
        &mut self,
        write: impl FnOnce(Journal) -> Result<Journal, StorageError> + Send + 'static,
    ) -> io::Result<()> {
        let journal = self.journal.take().ok_or_else(|| io::Error::other("an earlier write to the Raft log failed"))?;
        self.journal = Some(tokio::task::spawn_blocking(|| write(journal)).await?.map_err(io::Error::other)?);
        Ok(())
    }
}

impl RaftLogReader<Types> for LogReader {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        Ok(self.0.borrow().entries.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.borrow().vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = LogReader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let contents = self.reader.0.borrow();
        let last = contents.entries.last_key_value().map(|(_, entry)| entry.log_id);
        Ok(LogState { last_purged_log_id: contents.purged, last_log_id: last.or(contents.purged) })
    }

    async fn get_log_reader(&mut self) -> LogReader {
        self.reader.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.record(Record::Vote(*vote)).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        self.record(Record::Append(entries.into_iter().collect())).await?;
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.record(Record::TruncateAfter(last)).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.reader.0.borrow_mut().apply(Record::Purge(last));
        let (path, records) = (self.path.clone(), self.reader.0.borrow().records());
        let reserve = self.reserve.clone();
        self.on_journal(move |_| reserve.spend(|| Journal::create(&path, &records))).await
    }
}
