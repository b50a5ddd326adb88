//! Kafka's protocol on TCP, translated to the node's own requests.
//!
//! Requests are decoded here, because no length from a socket may be trusted. Responses are encoded by
//! `kafka-protocol`, but for a fetch's, whose batches are not to be copied.

mod acls;
mod authorization;
mod cluster;
mod configs;
mod connection;
mod convert;
mod decode;
mod dispatch;
mod fetch;
mod fetch_response;
mod group_offsets;
mod groups;
mod listener;
mod login;
mod memory;
mod metadata;
mod moves;
mod offsets;
mod produce;
mod requests;
mod topics;
mod users;

use bytes::BytesMut;
pub use decode::DecodeError;
pub(crate) use listener::{Acceptor, ConnectionQueue};

/// Decodes one request, given without its length, and drops it. For tests and fuzzing.
pub fn check_request(frame: &[u8]) -> Result<(), DecodeError> {
    requests::decode(BytesMut::from(frame)).map(drop)
}
