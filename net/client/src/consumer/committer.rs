//! Lets the application choose the offsets that a group's member commits.

use std::sync::{Arc, Weak};

use abreast_record::Offset;

use super::member::Member;
use crate::{Error, ErrorKind};

/// A handle with which any task can choose the offsets that a consumer commits. It does not keep the consumer alive.
///
/// Handlers that run side by side finish out of order. To process every record at least once, store an offset only when
/// all earlier records of its partition are done. `buffered` does that, because it gives the results in order:
///
/// ```no_run
/// # use abreast_client::{Client, ConsumedRecord, Error};
/// use futures_util::TryStreamExt;
///
/// # async fn handle(_: &ConsumedRecord) {}
/// # async fn example(client: Client) -> Result<(), Error> {
/// let consumer = client.consumer("orders").group("billing").manual_commit().build().await?;
/// let committer = consumer.committer()?;
/// let handlers = consumer.map_ok(async |record| {
///     handle(&record).await;
///     Ok(record)
/// });
/// let mut done = handlers.try_buffered(16);
/// while let Some(record) = done.try_next().await? {
///     committer.store_offset(&record.topic, record.partition, record.offset.plus(1));
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Committer(pub(super) Weak<Member>);

impl Committer {
    /// Makes `next` the offset that the member's later commits store for this partition. It is the offset of the first
    /// record that has not been processed. The member commits periodically, before each rebalance, and when it closes.
    ///
    /// Returns false, and stores nothing, if the member has rejoined its group without the partition. Another member then
    /// reads it from the last commit. It also returns false for an offset that the stream has not reached, or that is before
    /// the start of this assignment.
    pub fn store_offset(&self, topic: &str, partition: u32, next: Offset) -> bool {
        self.member().is_ok_and(|member| member.store_offset(topic, partition, next))
    }

    /// Commits the stored offsets now. Fails if the group has since rebalanced without this member.
    pub async fn commit(&self) -> Result<(), Error> {
        self.member()?.commit().await
    }

    fn member(&self) -> Result<Arc<Member>, Error> {
        let member = self.0.upgrade().filter(|member| !member.has_ended());
        member.ok_or_else(|| Error::new(ErrorKind::Closed, "the consumer has left its group"))
    }
}

impl std::fmt::Debug for Committer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Committer").finish_non_exhaustive()
    }
}
