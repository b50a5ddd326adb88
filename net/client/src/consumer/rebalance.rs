//! Tells the application when a group's member gains or loses partitions.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use crate::streams::lock;
use crate::{Error, ErrorKind};

/// One partition of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct TopicPartition {
    /// The topic's name.
    pub topic: Arc<str>,
    /// The partition's number.
    pub partition: u32,
}

/// A change of a member's partitions. See [`on_rebalance`](crate::ConsumerBuilder::on_rebalance).
///
/// The member gives up all of its partitions in every rebalance, and may then get the same ones again. So each `Assigned`
/// is followed by one `Revoked` or `Lost`, unless the consumer is dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rebalance {
    /// The member has these partitions, which may be none. The stream yields their records after the listener returns.
    Assigned(Vec<TopicPartition>),
    /// The stream has stopped yielding records of these partitions. The member commits once more, and then gives them up.
    /// With manual commit, a rebalance first waits up to five seconds for the yielded records to be marked as done.
    Revoked(Vec<TopicPartition>),
    /// The member has lost these partitions with no last commit. Another member may already read them.
    Lost(Vec<TopicPartition>),
}

pub(super) type Callback = Box<dyn Fn(Rebalance) + Send + Sync>;

/// Owns the application's listener, and remembers which partitions the listener was last told of.
pub(super) struct RebalanceListener {
    callback: Option<Callback>,
    assigned: Mutex<Option<Vec<TopicPartition>>>,
}

impl RebalanceListener {
    pub fn new(callback: Option<Callback>) -> RebalanceListener {
        RebalanceListener { callback, assigned: Mutex::default() }
    }

    pub fn assign(&self, mut partitions: Vec<TopicPartition>) -> Result<(), Error> {
        partitions.sort();
        *lock(&self.assigned) = Some(partitions.clone());
        self.call(Rebalance::Assigned(partitions))
    }

    /// Reports the end of the current assignment as `event`. It does nothing if there is no assignment.
    pub fn unassign(&self, event: fn(Vec<TopicPartition>) -> Rebalance) -> Result<(), Error> {
        let assigned = lock(&self.assigned).take();
        assigned.map_or(Ok(()), |partitions| self.call(event(partitions)))
    }

    /// A panic would end the membership task, and the stream would then wait for ever. So it becomes an error.
    fn call(&self, event: Rebalance) -> Result<(), Error> {
        let Some(callback) = &self.callback else { return Ok(()) };
        catch_unwind(AssertUnwindSafe(|| callback(event)))
            .map_err(|_| Error::new(ErrorKind::Closed, "the consumer's rebalance listener panicked"))
    }
}
