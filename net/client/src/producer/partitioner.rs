//! Chooses the partition for a record.

use std::sync::Arc;

use abreast_net::api::PartitionMetadata;

/// How a producer chooses the partition of a record that names none.
///
/// All producers of a topic must use the same one. Otherwise the records of one key go to different partitions, and lose
/// their order.
#[derive(Clone)]
pub struct Partitioner(Rule);

type CustomRule = dyn Fn(&str, Option<&[u8]>, u32) -> Option<u32> + Send + Sync;

#[derive(Clone)]
enum Rule {
    Java,
    Librdkafka,
    Custom(Arc<CustomRule>),
}

impl Partitioner {
    /// The default of Kafka's Java producer and of franz-go, which hashes the key with murmur2.
    pub const JAVA: Partitioner = Partitioner(Rule::Java);

    /// The default of librdkafka, `consistent_random`, and so of rdkafka, confluent-kafka and kcat. It hashes the key with
    /// CRC-32, and treats an empty key as no key.
    pub const LIBRDKAFKA: Partitioner = Partitioner(Rule::Librdkafka);

    /// Calls `choose` with the topic's name, the record's key and the topic's number of partitions. If it returns `None`,
    /// the record may go to any partition. If it returns a partition that does not exist, `send` fails.
    pub fn custom(choose: impl Fn(&str, Option<&[u8]>, u32) -> Option<u32> + Send + Sync + 'static) -> Partitioner {
        Partitioner(Rule::Custom(Arc::new(choose)))
    }

    /// `None` if any partition will do.
    pub(super) fn choose(&self, topic: &str, key: Option<&[u8]>, partitions: u32) -> Option<u32> {
        match &self.0 {
            Rule::Java => key.map(|key| partition_for_key(key, partitions)),
            Rule::Librdkafka => key.filter(|key| !key.is_empty()).map(|key| crc32fast::hash(key) % partitions.max(1)),
            Rule::Custom(choose) => choose(topic, key, partitions),
        }
    }
}

impl std::fmt::Debug for Partitioner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self.0 {
            Rule::Java => "Partitioner::JAVA",
            Rule::Librdkafka => "Partitioner::LIBRDKAFKA",
            Rule::Custom(_) => "Partitioner::custom",
        })
    }
}

/// The partition that Kafka's Java producer picks for this key, out of `partitions`.
pub fn partition_for_key(key: &[u8], partitions: u32) -> u32 {
    (murmur2(key) & 0x7fff_ffff) % partitions.max(1)
}

/// MurmurHash2, with Kafka's seed.
fn murmur2(bytes: &[u8]) -> u32 {
    const MIX: u32 = 0x5bd1_e995;
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(0x9747_b28c ^ bytes.len() as u32, |hash, &word| {
        let word = u32::from_le_bytes(word).wrapping_mul(MIX);
        hash.wrapping_mul(MIX) ^ (word ^ word >> 24).wrapping_mul(MIX)
    });
    if !tail.is_empty() {
        hash = (hash ^ tail.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))).wrapping_mul(MIX);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(MIX);
    hash ^ hash >> 15
}

/// Chooses partitions for records with no key. It fills one partition's batch, and then moves to the next partition
/// that has a leader.
pub(super) struct StickyPartitioner {
    partition: usize,
    bytes: usize,
}

impl StickyPartitioner {
    pub fn new() -> StickyPartitioner {
        StickyPartitioner { partition: fastrand::usize(..1 << 20), bytes: 0 }
    }

    pub fn choose(&mut self, partitions: &[PartitionMetadata], len: usize, batch_bytes: usize) -> u32 {
        if self.bytes > 0 && self.bytes + len > batch_bytes {
            self.partition += 1;
            self.bytes = 0;
        }
        let mut order = (0..partitions.len()).map(|step| (self.partition + step) % partitions.len());
        self.partition =
            order.find(|&index| partitions[index].leader.is_some()).unwrap_or(self.partition % partitions.len());
        self.bytes += len;
        self.partition as u32
    }
}

#[cfg(test)]
mod tests {
    use super::murmur2;

    /// The values that Kafka's `Utils.murmur2` gives.
    #[test]
    fn keys_hash_as_in_kafka() {
        for (key, hash) in
            [("21", -973932308), ("foobar", -790332482), ("abc", 479470107), ("a-little-bit-long-string", -985981536)]
        {
            assert_eq!(murmur2(key.as_bytes()) as i32, hash, "{key}");
        }
    }
}
