//! Compacting a shard's logs, one at a time.

use std::time::SystemTime;

use abreast_config::TopicSettings;
use abreast_record::{Offset, PartitionId};
use abreast_storage::{CompactError, Compaction, Log, ReadError};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::{Input, Neighbours};

/// Merging segments keeps a record past `retention.ms` for at most one part in this many.
const MERGE_WINDOWS: u32 = 8;

/// One replica's turn, which ends when this is dropped.
pub struct Turn {
    memory_bytes: usize,
    _done: oneshot::Sender<()>,
}

/// Compacts each of these logs that the shard has, if it is due. Sweeps must not overlap.
pub async fn clean(neighbours: &Neighbours, partitions: Vec<PartitionId>, memory_bytes: usize) {
    for partition in partitions {
        let (_done, ended) = oneshot::channel();
        neighbours.tell(partition, Input::Clean(Turn { memory_bytes, _done }));
        let _ = ended.await;
    }
}

impl Turn {
    pub(super) fn take(
        self,
        id: PartitionId,
        log: &Log,
        settings: &TopicSettings,
        committed: Offset,
        all_cleaned: Offset,
    ) {
        let terms = Compaction {
            committed,
            all_cleaned,
            tombstone_retention: settings.tombstone_retention,
            min_lag: settings.min_compaction_lag,
            max_lag: settings.max_compaction_lag,
            dirty_ratio: settings.dirty_ratio.get(),
            merge_window: settings.retention_age.filter(|_| settings.cleanup.delete).map(|age| age / MERGE_WINDOWS),
            memory_bytes: self.memory_bytes,
        };
        let compacting = log.compact(terms, abreast_record::unix_millis(SystemTime::now()));
        spawn_local(async move {
            match compacting.await {
                // The log itself reports damage.
                Ok(_) | Err(CompactError::Read(ReadError::Moved | ReadError::Damaged(_))) => {}
                Err(CompactError::Read(ReadError::Disk(error))) => crate::fatal(error),
                Err(CompactError::Write(error)) if !error.is_disk_full() => crate::fatal(error),
                Err(error) => tracing::warn!("partition {id} is not compacted for now: {error}"),
            }
            drop(self);
        });
    }
}
