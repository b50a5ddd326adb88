//! A record on its way in, and word of its fate.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use abreast_record::{Header, Offset};
use bytes::Bytes;
use futures_util::future::Shared;
use tokio::sync::oneshot;

use crate::{Error, ErrorKind};

/// A record to send.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Record {
    pub(super) key: Option<Bytes>,
    pub(super) value: Option<Bytes>,
    pub(super) headers: Vec<Header>,
    pub(super) partition: Option<u32>,
    pub(super) timestamp: Option<SystemTime>,
}

impl Record {
    /// A record with this value.
    pub fn new(value: impl Into<Bytes>) -> Record {
        Record { value: Some(value.into()), ..Record::default() }
    }

    /// A record with no value, which is not the same as an empty one.
    pub fn null() -> Record {
        Record::default()
    }

    /// Records with the same key go to the same partition, and so stay in order.
    pub fn key(self, key: impl Into<Bytes>) -> Self {
        Record { key: Some(key.into()), ..self }
    }

    /// Adds a header. Names may repeat.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push(Header::new(name, Some(value.into())));
        self
    }

    /// Adds headers as they are, such as those of a consumed record.
    pub fn headers(mut self, headers: impl IntoIterator<Item = Header>) -> Self {
        self.headers.extend(headers);
        self
    }

    /// Chooses the partition, whatever the key.
    pub fn partition(self, partition: u32) -> Self {
        Record { partition: Some(partition), ..self }
    }

    /// Kept to the millisecond. The default is the time of sending.
    pub fn timestamp(self, timestamp: SystemTime) -> Self {
        Record { timestamp: Some(timestamp), ..self }
    }
}

/// Where a record was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivered {
    /// The partition that it went to.
    pub partition: u32,
    /// `None` under [`Acks::None`](crate::Acks::None), where the node does not say.
    pub offset: Option<Offset>,
}

/// Of a whole batch: its first offset.
pub(super) type Outcome = Result<Option<Offset>, Error>;

/// Ends when the record is acknowledged, or is given up. Dropping it does not stop the record.
pub struct Delivery {
    pub(super) batch: Shared<oneshot::Receiver<Outcome>>,
    pub(super) partition: u32,
    pub(super) position: u32,
}

impl Delivery {
    /// The partition that the record is going to.
    pub fn partition(&self) -> u32 {
        self.partition
    }
}

impl Future for Delivery {
    type Output = Result<Delivered, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let shut_down = |_| Err(Error::new(ErrorKind::Closed, "the producer's runtime shut down").landed_if(true));
        let base = ready!(Pin::new(&mut self.batch).poll(context)).unwrap_or_else(shut_down)?;
        Poll::Ready(Ok(Delivered {
            partition: self.partition,
            offset: base.map(|base| base.plus(self.position.into())),
        }))
    }
}

impl std::fmt::Debug for Delivery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Delivery").field("partition", &self.partition).finish_non_exhaustive()
    }
}
