//! The consumer.

mod assignment;
mod assignors;
mod builder;
mod committer;
mod fetcher;
mod member;
mod position;
mod reader;
mod rebalance;
mod topics;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::SystemTime;

use abreast_record::{Header, Offset, PartitionId};
use bytes::Bytes;
use futures_util::Stream;

pub use self::builder::ConsumerBuilder;
pub use self::committer::Committer;
use self::fetcher::FetchContext;
use self::member::Membership;
pub use self::position::Position;
use self::reader::Reader;
pub use self::rebalance::{Rebalance, TopicPartition};
pub(crate) use self::topics::Selection;
use crate::{Error, ErrorKind};

/// Which records of transactions a consumer reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsolationLevel {
    /// All of them, also those of transactions that are open or aborted.
    #[default]
    ReadUncommitted,
    /// Only those of committed transactions. The consumer waits at the first record of an open transaction, and that
    /// record counts as the end of the partition. Nodes of the first release cannot serve this.
    ReadCommitted,
}

/// A committed record. Its key, value and headers share the memory of a whole fetch reply, so copy any that you keep
/// for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumedRecord {
    /// The record's topic.
    pub topic: Arc<str>,
    /// The record's partition.
    pub partition: u32,
    /// The record's offset in that partition.
    pub offset: Offset,
    /// The record's timestamp.
    pub timestamp: SystemTime,
    /// The key, or `None` if the record has none.
    pub key: Option<Bytes>,
    /// The value, or `None` if the record has none.
    pub value: Option<Bytes>,
    /// The headers, in the order in which the producer added them.
    pub headers: Vec<Header>,
}

/// A [`Stream`] of the committed records of one or more topics, in order within each partition.
///
/// The consumer follows leader changes by itself. If a partition cannot be read for the client's request timeout, the
/// stream yields the error and keeps trying. After any other error, such as `OffsetOutOfRange` or `LogTruncated`, the
/// consumer stops reading that partition until you call [`seek`](Self::seek). The stream ends when no partition is
/// being read, unless the consumer has a pattern and so waits for new topics.
///
/// A member of a [group](ConsumerBuilder::group) commits the offsets of the records that the stream has yielded, and
/// never of records that were only fetched. It commits periodically, before each rebalance, and on
/// [`close`](Self::close). It stays in the group whether or not the stream is polled. Its stream ends only with
/// [`until_end`](ConsumerBuilder::until_end), or after an error that removes it from the group.
///
/// ```no_run
/// # use std::time::{Duration, SystemTime};
/// # use abreast_client::{Client, Position};
/// use futures_util::TryStreamExt;
///
/// # async fn example(client: Client) -> Result<(), abreast_client::Error> {
/// let an_hour_ago = Position::Time(SystemTime::now() - Duration::from_secs(3600));
/// let mut consumer = client.consumer("readings").start(an_hour_ago).until_end().build().await?;
/// while let Some(record) = consumer.try_next().await? {
///     println!("{}/{}: {:?}", record.partition, record.offset, record.value);
/// }
/// # Ok(()) }
/// ```
pub struct Consumer {
    reader: Reader,
    membership: Option<Membership>,
}

impl Consumer {
    /// Like [`position_in`](Self::position_in), for a consumer of one topic.
    pub fn position(&self, partition: u32) -> Option<Offset> {
        self.position_of(self.reader.topics.only()?.id_of(partition))
    }

    /// The offset of the next record that the stream will yield from this partition. `None` if the consumer does not
    /// read the partition.
    pub fn position_in(&self, topic: &str, partition: u32) -> Option<Offset> {
        self.position_of(self.reader.topics.named(topic)?.id_of(partition))
    }

    fn position_of(&self, partition: PartitionId) -> Option<Offset> {
        match &self.membership {
            Some(membership) => membership.assignment().position(partition),
            None => self.reader.position(partition),
        }
    }

    /// Like [`seek_in`](Self::seek_in), for a consumer of one topic.
    pub async fn seek(&mut self, partition: u32, position: Position) -> Result<Offset, Error> {
        let several = || Error::new(ErrorKind::InvalidInput, "a consumer of several topics must use seek_in");
        self.seek_to(self.reader.topics.only().ok_or_else(several)?, partition, position).await
    }

    /// Moves to another position in a partition that the consumer reads, and discards the records that were fetched
    /// ahead. Returns the new offset.
    pub async fn seek_in(&mut self, topic: &str, partition: u32, position: Position) -> Result<Offset, Error> {
        let not_reading =
            || Error::new(ErrorKind::InvalidInput, format!("this consumer does not read topic {topic:?}"));
        self.seek_to(self.reader.topics.named(topic).ok_or_else(not_reading)?, partition, position).await
    }

    async fn seek_to(&mut self, topic: Arc<FetchContext>, partition: u32, position: Position) -> Result<Offset, Error> {
        let not_reading =
            || Error::new(ErrorKind::InvalidInput, format!("this consumer does not read partition {partition}"));
        let id = topic.id_of(partition);
        self.position_of(id).ok_or_else(not_reading)?;
        let offset = topic.resolve(partition, position).await?;
        if self.membership.as_ref().is_some_and(|membership| !membership.assignment().advance(id, offset)) {
            return Err(not_reading());
        }
        self.reader.start_partition(topic, partition, offset);
        Ok(offset)
    }

    /// Stops yielding and fetching the records of a partition, until [`resume`](Self::resume). The stream does not end
    /// while a partition is paused. In a group, the pause lasts for as long as this member has the partition.
    pub fn pause(&mut self, topic: &str, partition: u32) -> Result<(), Error> {
        let partition = self.find_partition(topic, partition)?;
        self.reader.pause(partition);
        Ok(())
    }

    /// Goes on with a paused partition, at the first record that the stream has not yielded. It does nothing if the
    /// partition is not paused.
    pub fn resume(&mut self, topic: &str, partition: u32) -> Result<(), Error> {
        let partition = self.find_partition(topic, partition)?;
        self.reader.resume(partition);
        Ok(())
    }

    /// Fails if the consumer does not read this partition.
    fn find_partition(&self, topic: &str, partition: u32) -> Result<PartitionId, Error> {
        let id = self.reader.topics.named(topic).map(|topic| topic.id_of(partition));
        id.filter(|&id| self.position_of(id).is_some()).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("this consumer does not read partition {partition} of {topic:?}"),
            )
        })
    }

    /// Returns a handle with which any task can choose the offsets that this member commits. The consumer needs
    /// [manual commit](ConsumerBuilder::manual_commit).
    pub fn committer(&self) -> Result<Committer, Error> {
        self.membership()?.committer()
    }

    /// With [manual commit](ConsumerBuilder::manual_commit), marks every record that the stream has yielded as
    /// processed, so that the next commit includes it. A rebalance waits up to five seconds for this call, so that
    /// another member need not repeat those records.
    pub fn mark_done(&self) {
        self.membership.iter().for_each(Membership::mark_done);
    }

    /// Commits now the offsets of every record that the stream has yielded. Fails if the group has since rebalanced
    /// without this member.
    pub async fn commit(&self) -> Result<(), Error> {
        self.membership()?.commit().await
    }

    /// Goes back to the group's committed offsets. Call this after a transaction with this consumer's records has failed.
    pub async fn rewind(&mut self) -> Result<(), Error> {
        self.membership()?.rewind().await
    }

    pub(crate) fn membership(&self) -> Result<&Membership, Error> {
        let no_group = || Error::new(ErrorKind::InvalidInput, "only a member of a group has committed offsets");
        self.membership.as_ref().ok_or_else(no_group)
    }

    /// Commits one last time, and leaves the group unless the consumer is a static member. A consumer that is dropped
    /// also leaves, but does not commit.
    pub async fn close(self) -> Result<(), Error> {
        drop(self.reader);
        match self.membership {
            Some(membership) => membership.close().await,
            None => Ok(()),
        }
    }
}

impl Stream for Consumer {
    type Item = Result<ConsumedRecord, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Consumer { reader, membership } = self.get_mut();
        match membership {
            Some(membership) => membership.assignment().poll(reader, context),
            None => reader.poll(context).map_ok(|(_, record)| record),
        }
    }
}
