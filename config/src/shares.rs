//! Each shard's share of a node's memory. A budget that is not set grows with the number of shards, so that a shard of a
//! large node is not left with too little.

use crate::NodeSettings;

const MIB: usize = 1 << 20;

fn share(configured: Option<usize>, shards: usize, least_in_all: usize, least_for_each: usize) -> usize {
    configured.map_or((least_in_all / shards).max(least_for_each), |bytes| bytes / shards)
}

/// A shard needs about this much memory under load.
const MEMORY_FOR_A_SHARD: usize = 256 * MIB;
const MAX_SHARDS: usize = 256;

/// What a process may use. A limit is `None` if the process's cgroup sets none.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    pub cores: usize,
    pub memory_bytes: Option<usize>,
    /// Each thread counts as a process.
    pub processes: Option<usize>,
}

impl NodeSettings {
    /// Gives the settings that were not set values that fit `resources`.
    pub fn fit_to(&mut self, Resources { cores, memory_bytes, processes }: Resources) {
        let by_memory = memory_bytes.map_or(MAX_SHARDS, |bytes| bytes / MEMORY_FOR_A_SHARD);
        let shards = *self.shards.get_or_insert(cores.min(by_memory).clamp(1, MAX_SHARDS));
        self.io_workers.get_or_insert((16 * shards).max(256).min(processes.map_or(usize::MAX, |limit| limit / 4)));
        let Some(limit) = memory_bytes else { return };
        self.kafka_memory_bytes.get_or_insert((shards * self.kafka_memory_for_one_of(shards)).min(limit / 4));
        self.tail_cache_bytes.get_or_insert((shards * self.tail_cache_for_one_of(shards)).min(limit / 16));
        self.cleaner_memory_bytes.get_or_insert((shards * self.cleaner_memory_for_one_of(shards)).min(limit / 8));
    }

    /// One shard's share of `io.uring.max.workers`.
    pub fn io_workers_for_one_of(&self, shards: usize) -> usize {
        share(self.io_workers, shards, 256, 16).max(1)
    }

    /// One shard's share of `kafka.memory.bytes`.
    pub fn kafka_memory_for_one_of(&self, shards: usize) -> usize {
        share(self.kafka_memory_bytes, shards, 128 * MIB, 32 * MIB)
    }

    /// One shard's share of `log.tail.cache.bytes`.
    pub fn tail_cache_for_one_of(&self, shards: usize) -> usize {
        share(self.tail_cache_bytes, shards, 32 * MIB, 8 * MIB)
    }

    /// One shard's share of `log.cleaner.dedupe.buffer.size`.
    pub fn cleaner_memory_for_one_of(&self, shards: usize) -> usize {
        share(self.cleaner_memory_bytes, shards, 128 * MIB, 16 * MIB)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_follow_the_limits_and_given_values_do_not() {
        let fitted = |given: &[(&str, &str)], cores, memory_bytes, processes| {
            let required = [("node.id", "1"), ("cluster.id", "c"), ("controller.quorum.voters", "1@h:1")];
            let given = required.iter().chain(given).map(|&(name, value)| (name.into(), value.into())).collect();
            let mut node = NodeSettings::read(&[&given]).unwrap();
            node.fit_to(Resources { cores, memory_bytes, processes });
            let shards = node.shards.unwrap();
            (shards, node.kafka_memory_for_one_of(shards) / MIB, node.io_workers_for_one_of(shards))
        };
        assert_eq!(fitted(&[], 2, None, None), (2, 64, 128));
        assert_eq!(fitted(&[], 64, None, None), (64, 32, 16));
        assert_eq!(fitted(&[], 64, Some(1024 * MIB), Some(400)), (4, 32, 25));
        assert_eq!(fitted(&[], 64, Some(128 * MIB), Some(3)), (1, 32, 1));
        let given = [("num.shards", "2"), ("kafka.memory.bytes", "209715200"), ("io.uring.max.workers", "600")];
        assert_eq!(fitted(&given, 64, Some(128 * MIB), Some(3)), (2, 100, 300));
    }

    #[test]
    fn only_a_default_grows_with_the_shards() {
        assert_eq!([1, 2, 4, 64].map(|shards| share(None, shards, 128, 32)), [128, 64, 32, 32]);
        assert_eq!([1, 64].map(|shards| share(Some(128), shards, 128, 32)), [128, 2]);
    }
}
