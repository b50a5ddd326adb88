//! Keeping a producer's batches behind its first one.
//!
//! A leader that knows nothing of a producer accepts any batch as the producer's first. The real first batch can be
//! refused, for example by a node that is about to learn that it is the leader. The second batch would then overtake
//! the first. The native producer avoids this by sending its first batch alone, but Kafka's producers do not. So the
//! connection responds to a first batch before it reads the next request. If that batch was refused, the connection
//! marks the batches behind it, and the leader refuses those unless it has got to know the producer meanwhile.

use abreast_record::ProducerStamp;
use kafka_protocol::protocol::StrBytes;
use lru::LruCache;

/// How many batches are marked after a refused one. A producer has at most five in flight. No timer ends the marking,
/// because nothing limits how long those batches wait in the socket.
const MAX_MARKED_BATCHES: u8 = 8;
/// Above this number, the oldest refusal is forgotten.
const MAX_REFUSALS: usize = 100_000;

/// The first batches that one connection has had refused, by topic name and partition index. Each has the number of
/// batches that may still be marked.
pub(super) struct RefusedFirstBatches(LruCache<(StrBytes, i32), (ProducerStamp, u8)>);

impl Default for RefusedFirstBatches {
    fn default() -> RefusedFirstBatches {
        RefusedFirstBatches(LruCache::unbounded())
    }
}

impl RefusedFirstBatches {
    /// Returns whether a batch with this stamp is behind a refused first batch, and counts it if it is.
    pub fn mark(&mut self, topic: &StrBytes, index: i32, stamp: ProducerStamp) -> bool {
        if stamp.first_sequence == 0 || self.0.is_empty() {
            return false;
        }
        let key = (topic.clone(), index);
        let refused = self.0.peek_mut(&key).filter(|(first, _)| (first.id, first.epoch) == (stamp.id, stamp.epoch));
        let Some((_, remaining)) = refused else { return false };
        *remaining -= 1;
        if *remaining == 0 {
            self.0.pop(&key);
        }
        true
    }

    /// Records the outcome of a first batch. `refused` is `None` if the batch was accepted.
    pub fn record(&mut self, topic: &StrBytes, index: i32, refused: Option<ProducerStamp>) {
        match refused {
            Some(stamp) => drop(self.0.put((topic.clone(), index), (stamp, MAX_MARKED_BATCHES))),
            None => drop(self.0.pop(&(topic.clone(), index))),
        }
        if self.0.len() > MAX_REFUSALS {
            self.0.pop_lru();
        }
    }
}
