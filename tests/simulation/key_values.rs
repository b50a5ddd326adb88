//! The invariant of a compacted topic: replaying a replica's log gives each key the same value as replaying the
//! committed log, from which nothing is ever removed.

use std::collections::BTreeMap;

use abreast_record::{NodeId, Offset, Record, Records};
use abreast_storage::Batch;
use bytes::Bytes;

use crate::model_log::ModelLog;

pub fn records(batch: &Batch) -> impl Iterator<Item = Record> + use<> {
    Records::open(&batch.bytes).unwrap().map(Result::unwrap)
}

/// What a consumer knows after it has read a log up to `end`.
#[derive(Default)]
pub struct KeyValues {
    /// The offset and value of each key's latest record. A tombstone removes its key from the map.
    values: BTreeMap<Bytes, (Offset, Bytes)>,
    end: Offset,
}

impl KeyValues {
    pub fn apply(&mut self, batch: &Batch) {
        for record in records(batch) {
            match (record.key, record.value) {
                (Some(key), Some(value)) => _ = self.values.insert(key, (record.offset, value)),
                (Some(key), None) => _ = self.values.remove(&key),
                (None, _) => {}
            }
        }
        self.end = batch.header.end_offset();
    }

    /// Leaves out the keys that retention has deleted from a log that begins at `start`.
    fn since(&self, start: Offset) -> impl Iterator<Item = (&Bytes, &(Offset, Bytes))> {
        self.values.iter().filter(move |(_, (offset, _))| *offset >= start)
    }
}

/// The replay of one replica's log. It is kept between checks, so that only new batches have to be read.
#[derive(Default)]
pub struct Replay {
    replayed: KeyValues,
    /// The log's count of rewrites when the replay began.
    rewrites: u64,
    /// The offsets for which the last comparison was made.
    compared: std::ops::Range<Offset>,
}

impl Replay {
    /// `log` must reach the end of the committed log.
    pub fn check(&mut self, id: NodeId, log: &ModelLog, committed: &KeyValues) {
        if self.rewrites != log.rewrites {
            *self = Replay { rewrites: log.rewrites, ..Replay::default() };
        }
        let offsets = log.start..committed.end;
        if std::mem::replace(&mut self.compared, offsets.clone()) == offsets {
            return;
        }
        let unread = &log.written[log.index_of(self.replayed.end)..log.index_of(committed.end)];
        unread.iter().for_each(|batch| self.replayed.apply(batch));
        if self.replayed.since(log.start).eq(committed.since(log.start)) {
            return;
        }
        for (key, latest) in committed.since(log.start) {
            let found = self.replayed.values.get(key);
            assert_eq!(found, Some(latest), "node {id} has lost the latest value of key {key:?}");
        }
        let resurrected = self.replayed.since(log.start).find(|&(key, found)| committed.values.get(key) != Some(found));
        panic!("node {id} has resurrected a deleted key: {resurrected:?}");
    }
}
