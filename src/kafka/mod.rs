//! Kafka's protocol on TCP, translated to calls on a [`ClientSession`](crate::broker::ClientSession).
//!
//! This module decodes requests itself, because a length that comes from a socket cannot be trusted. The
//! `kafka-protocol` crate encodes the responses. The exception is the Fetch response, which is encoded here so that its
//! batches are not copied.

mod acceptor;
mod acls;
mod authorization;
mod cluster;
mod configs;
mod connection;
mod consumer_groups;
mod convert;
mod decode;
mod dispatch;
mod features;
mod fetch;
mod fetch_order;
mod fetch_response;
mod fetch_session;
mod first_batches;
mod group_offsets;
mod groups;
mod listener;
mod loggers;
mod login;
mod memory;
mod metadata;
mod offsets;
mod produce;
mod quorum;
mod quotas;
mod reassignments;
mod requests;
mod topics;
mod transaction_admin;
mod transactions;
mod users;

use bytes::BytesMut;

pub(crate) use self::acceptor::Acceptor;
pub use self::decode::DecodeError;
pub(crate) use self::listener::ConnectionQueue;

/// Decodes one request, given without its length prefix, and drops the result. Tests and fuzzing use this function.
pub fn check_request(frame: &[u8]) -> Result<(), DecodeError> {
    requests::decode(BytesMut::from(frame)).map(drop)
}
