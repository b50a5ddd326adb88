//! Compacting a shard's logs, one at a time, with a pause of `log.cleaner.backoff.ms` between sweeps.

use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use abreast_config::TopicSettings;
use abreast_record::{Offset, PartitionId};
use abreast_storage::{CompactError, CompactionParams, Log, ReadError};
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

use super::ReplicaManager;

/// Merging segments can keep a record for longer than `retention.ms`, by at most one part in this many.
const MERGE_WINDOWS: u32 = 8;

/// Lets one replica use the shard's memory for compaction. The next replica's turn begins when this is dropped.
pub(super) struct CleanerTurn {
    memory_bytes: usize,
    _done: oneshot::Sender<()>,
}

/// Runs for the life of the shard.
pub async fn run_cleaner(manager: Rc<ReplicaManager>, memory_bytes: usize) {
    let mut view = manager.controller.view.clone();
    let mut last_sweep = Instant::now();
    loop {
        let due = last_sweep + view.borrow_and_update().image.cluster_settings().cleaner_interval;
        match timeout_at(due, view.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return,
            Err(_) => {
                sweep(&manager, memory_bytes).await;
                last_sweep = Instant::now();
            }
        }
    }
}

/// Gives each of the shard's replicas of a compacted topic its turn.
async fn sweep(manager: &ReplicaManager, memory_bytes: usize) {
    let image = manager.controller.image();
    let compacted = image.topics.values().filter(|topic| image.topic_settings(&topic.overrides).cleanup.compact);
    let replicas: Vec<_> =
        compacted.flat_map(|topic| topic.all_partitions()).filter_map(|(id, _)| manager.replica(id)).collect();
    drop(image);
    for replica in replicas {
        let (_done, ended) = oneshot::channel();
        replica.compact(CleanerTurn { memory_bytes, _done });
        let _ = ended.await;
    }
}

impl CleanerTurn {
    /// Compacts the log in the background, if it is due. `all_cleaned` is how far every replica has been compacted.
    pub fn compact(
        self,
        topic: Arc<str>,
        id: PartitionId,
        log: &Log,
        settings: &TopicSettings,
        committed: Offset,
        all_cleaned: Offset,
    ) {
        let compaction = CompactionParams {
            committed,
            all_cleaned,
            tombstone_retention: settings.tombstone_retention,
            min_lag: settings.min_compaction_lag,
            max_lag: settings.max_compaction_lag,
            dirty_ratio: settings.dirty_ratio.get(),
            merge_window: settings.retention_age.filter(|_| settings.cleanup.delete).map(|age| age / MERGE_WINDOWS),
            memory_bytes: self.memory_bytes,
        };
        let compacting = log.compact(compaction, abreast_record::unix_millis(SystemTime::now()));
        spawn_local(async move {
            match compacting.await {
                // The log reports damage to its replica by itself.
                Ok(_) | Err(CompactError::Read(ReadError::Moved | ReadError::Damaged(_))) => {}
                Err(CompactError::Read(ReadError::Disk(error))) => crate::fatal(error),
                Err(CompactError::Write(error)) if !error.is_disk_full() => crate::fatal(error),
                Err(error) => {
                    tracing::warn!(
                        topic = &*topic,
                        partition = id.index,
                        "{topic}-{} is not compacted for now: {error}",
                        id.index
                    )
                }
            }
            drop(self);
        });
    }
}
