//! A record to send, and the result of its delivery.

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

    /// Sets the key. Records with the same key go to the same partition, and so stay in order.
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

    /// Sets the partition, which the key then does not affect.
    pub fn partition(self, partition: u32) -> Self {
        Record { partition: Some(partition), ..self }
    }

    /// Sets the timestamp, which is stored in whole milliseconds. The default is the time of sending.
    pub fn timestamp(self, timestamp: SystemTime) -> Self {
        Record { timestamp: Some(timestamp), ..self }
    }
}

/// Where a record was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivered {
    /// The partition that the record was sent to.
    pub partition: u32,
    /// The record's offset. `None` with [`Acks::None`](crate::Acks::None), because the node then sends no reply.
    pub offset: Option<Offset>,
}

/// The result of a whole batch: its base offset, or `None` with `acks=0`.
pub(super) type BatchResult = Result<Option<Offset>, Error>;

/// A future that resolves when the record is acknowledged or has failed. Dropping it does not cancel the record.
pub struct Delivery {
    pub(super) batch: Shared<oneshot::Receiver<BatchResult>>,
    pub(super) partition: u32,
    /// The record's index in its batch.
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
        let shut_down =
            |_| Err(Error::new(ErrorKind::Closed, "the producer's runtime shut down").with_may_have_landed(true));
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
