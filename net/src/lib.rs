//! Abreast's wire protocol: messages, framing, QUIC, TCP and TLS. This crate is internal to Abreast.
//!
//! Every stream opens with a [`hello`] that agrees on a protocol version and says what the stream is for. After the
//! hello, the stream carries [`frame`]s: either requests and their replies ([`rpc`]), or replication ([`peer`]).

#[macro_use]
pub mod api;
pub mod access;
pub mod admin;
pub mod assignment;
pub mod backup;
#[cfg(feature = "node")]
pub mod certificate;
mod code;
mod congestion;
pub mod consuming;
pub mod coordination;
mod dialer;
pub mod dns;
mod error;
pub mod frame;
pub mod groups;
pub mod hello;
#[cfg(feature = "node")]
pub mod issue;
#[cfg(feature = "node")]
pub mod keystore;
pub mod level;
#[cfg(feature = "node")]
pub mod listener_tls;
pub mod mirror;
pub mod peer;
pub mod quic;
pub mod quotas;
pub mod rpc;
pub mod scram;
#[cfg(feature = "node")]
pub mod secret;
mod socket;
pub mod tcp;
pub mod tls;
pub mod transactions;
pub mod transport;

pub use code::{ErrorCode, Refusal};
pub use dialer::Dialer;
pub use error::NetError;
