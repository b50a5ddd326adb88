//! Internal to Abreast: messages, framing, QUIC and TLS.
//!
//! Every stream opens with a [`hello`] that agrees on a protocol version and says what the stream is for. After that
//! it carries [`frame`]s: either requests and their replies ([`rpc`]), or a replication link ([`peer`]).

#[macro_use]
pub mod api;
pub mod access;
pub mod admin;
pub mod assignment;
#[cfg(feature = "node")]
pub mod certificate;
mod code;
pub mod consuming;
mod error;
pub mod frame;
pub mod groups;
pub mod hello;
#[cfg(feature = "node")]
pub mod issue;
pub mod level;
pub mod peer;
pub mod quic;
pub mod rpc;
pub mod scram;
mod socket;
pub mod tls;

pub use code::{ErrorCode, Refusal};
pub use error::NetError;
