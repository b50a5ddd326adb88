//! The native protocol's front end: rkyv messages over QUIC, converted to the broker's requests.
//!
//! `listener.rs` accepts connections and streams, and `dispatch.rs` has the table of requests. The other files convert
//! between the released messages of `abreast-net` and the broker's own types.

mod admin;
mod backup;
mod dispatch;
mod groups;
mod listener;
mod metadata;
mod quotas;
mod records;
mod transactions;

use std::time::Duration;

pub use listener::{accept, serve_tcp};

/// Times on the wire are in milliseconds.
fn duration(millis: u32) -> Duration {
    Duration::from_millis(millis.into())
}
