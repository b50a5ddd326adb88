//! Faults of a node's process and disk. All but the corruption of a batch affect every partition on the node.

use std::time::Duration;

use abreast_record::{DirectoryId, NodeId, Offset};

use crate::model_log::ModelLog;
use crate::node::{Backup, Node, SlowDisk};
use crate::world::{Partition, World};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

impl World {
    /// Like `kill -9`. The page cache survives.
    pub fn kill(&mut self, id: NodeId) {
        self.trace(format_args!("node {id} is killed"));
        let node = self.node(id);
        node.process = None;
        node.stalled_disk = None;
        node.skips_background_sync = false;
        self.partitions().for_each(|partition| self.log_mut(id, partition).crash());
    }

    /// Each log loses its unsynced batches after `end`.
    pub fn cut_power(&mut self, id: NodeId, end: Offset) {
        self.cut_power_at(id, &vec![end; self.partitions().len()]);
    }

    /// Like [`cut_power`](Self::cut_power), with an offset for each partition.
    pub fn cut_power_at(&mut self, id: NodeId, ends: &[Offset]) {
        self.kill(id);
        for (partition, &end) in ends.iter().enumerate() {
            let is_torn = self.random.bool();
            let log = self.log_mut(id, partition);
            let old_end = log.end();
            log.lose_from(end.max(log.synced));
            if log.end() < old_end {
                log.is_torn |= is_torn;
                if !self.quorum.is_strict() {
                    self.note_loss(id, partition);
                }
            }
        }
    }

    /// Kills the node, and gives it an empty disk.
    pub fn wipe(&mut self, id: NodeId) {
        self.kill(id);
        let logs = std::mem::take(&mut self.node(id).logs);
        *self.node(id) = Node { logs, directory: DirectoryId(self.unique()), ..Node::default() };
        for partition in self.partitions() {
            self.log_mut(id, partition).erase();
            self.note_loss(id, partition);
        }
    }

    /// Copies the node's disk, whether or not the node is running.
    pub fn back_up(&mut self, id: NodeId) {
        self.trace(format_args!("node {id}'s disk is copied"));
        let node = self.node(id);
        let logs = node.logs.iter().map(ModelLog::snapshot).collect();
        node.backup = Some(Backup { logs, open_count: node.open_count, clean_stop: node.clean_stop });
    }

    /// Kills the node, and puts the last copy of its disk back.
    pub fn restore(&mut self, id: NodeId) {
        self.kill(id);
        let node = self.node(id);
        let Backup { logs, open_count, clean_stop } = node.backup.take().unwrap();
        node.open_count = open_count;
        node.clean_stop = clean_stop;
        for (partition, copy) in logs.into_iter().enumerate() {
            let log = self.log_mut(id, partition);
            let rewrites = log.rewrites + 1;
            *log = copy;
            log.rewrites = rewrites;
            self.note_loss(id, partition);
        }
    }

    /// Corrupts the batch that holds `offset`. The node does not notice until it reads the batch.
    pub fn corrupt(&mut self, id: NodeId, partition: Partition, offset: Offset) {
        let log = self.log_mut(id, partition);
        log.corrupt_batch = log.batch_at(offset).map(|batch| batch.header.base_offset);
        self.note_loss(id, partition);
    }

    /// Begins a controlled shutdown, as SIGTERM does.
    pub fn stop(&mut self, id: NodeId) {
        let deadline = self.now + SHUTDOWN_TIMEOUT;
        if let Some(process) = &mut self.node(id).process {
            process.exit_deadline.get_or_insert(deadline);
            self.send_heartbeat(id);
        }
    }

    /// Like SIGSTOP.
    pub fn pause(&mut self, id: NodeId) {
        if let Some(process) = &mut self.node(id).process {
            process.paused.get_or_insert_default();
        }
    }

    pub fn resume(&mut self, id: NodeId) {
        let waiting = self.node(id).process.as_mut().and_then(|process| process.paused.take());
        waiting.into_iter().flatten().for_each(|event| self.later(id, Duration::ZERO, event));
    }

    /// The node's check for pauses finds its timer to be this late.
    pub fn delay_timer(&mut self, id: NodeId, delay: Duration) {
        let now = self.now;
        self.node(id).process.iter().for_each(|process| process.shard_health.on_timer_delay(now, delay));
    }

    pub fn stall_disk(&mut self, id: NodeId) {
        self.node(id).stalled_disk.get_or_insert_default();
    }

    pub fn unstall_disk(&mut self, id: NodeId) {
        let waiting = self.node(id).stalled_disk.take();
        waiting.into_iter().flatten().for_each(|event| self.later(id, Duration::ZERO, event));
    }

    /// Stops the background syncs until the process ends.
    pub fn stall_sync(&mut self, id: NodeId) {
        self.node(id).skips_background_sync = true;
    }

    pub fn slow_disk(&mut self, id: NodeId, per_write: Duration) {
        self.node(id).slow_disk = Some(SlowDisk { per_write, busy_until: self.now });
    }
}
