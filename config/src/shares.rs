//! Each shard's share of a node's memory. A budget that is not set grows with the number of shards, so that a shard of a
//! large node is not left with too little.

use crate::NodeSettings;

const MIB: usize = 1 << 20;

fn share(configured: Option<usize>, shards: usize, least_in_all: usize, least_for_each: usize) -> usize {
    configured.map_or((least_in_all / shards).max(least_for_each), |bytes| bytes / shards)
}

impl NodeSettings {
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
    fn only_a_default_grows_with_the_shards() {
        assert_eq!([1, 2, 4, 64].map(|shards| share(None, shards, 128, 32)), [128, 64, 32, 32]);
        assert_eq!([1, 64].map(|shards| share(Some(128), shards, 128, 32)), [128, 2]);
    }
}
