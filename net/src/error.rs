//! The error type of connections, streams and frames.

use crate::Refusal;

/// Why a connection, a stream or one request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NetError {
    /// The connection or stream could not be opened, or has ended. A request on it may still have been carried out.
    #[error("the connection was lost: {0}")]
    Lost(String),
    /// The TLS handshake failed, or the other side could not prove its identity.
    #[error("the secure connection failed: {0}")]
    Untrusted(String),
    /// A frame arrived, but its content is not valid.
    #[error("a frame is malformed: {0}")]
    Malformed(String),
    /// A frame's prefix gives a length that is over the stream's [`Limits`](crate::frame::Limits).
    #[error("a frame's {part} of {len} bytes is over the limit of {limit}")]
    Oversized { part: &'static str, len: usize, limit: usize },
    /// The request was answered with an error code.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl NetError {
    pub fn lost(cause: impl ToString) -> NetError {
        NetError::Lost(cause.to_string())
    }

    pub(crate) fn stream_closed() -> NetError {
        NetError::lost("the other side closed the stream")
    }
}

/// For an error on a TCP connection.
impl From<std::io::Error> for NetError {
    fn from(error: std::io::Error) -> NetError {
        use rustls::Error::{AlertReceived, InvalidCertificate, NoApplicationProtocol, PeerIncompatible};
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(AlertReceived(rustls::AlertDescription::DecodeError)) => {
                NetError::lost("another kind of TLS server answers there, such as a node's HTTPS port")
            }
            Some(AlertReceived(_) | InvalidCertificate(_) | NoApplicationProtocol | PeerIncompatible(_)) => {
                NetError::Untrusted(error.to_string())
            }
            _ if error.kind() == std::io::ErrorKind::UnexpectedEof => NetError::stream_closed(),
            _ => NetError::lost(error),
        }
    }
}

impl From<quinn::ConnectionError> for NetError {
    fn from(error: quinn::ConnectionError) -> NetError {
        let code = match &error {
            quinn::ConnectionError::TransportError(error) => u64::from(error.code),
            quinn::ConnectionError::ConnectionClosed(close) => u64::from(close.error_code),
            _ => 0,
        };
        // QUIC reports TLS alerts with the error codes in this range.
        if (0x100..0x200).contains(&code) { NetError::Untrusted(error.to_string()) } else { NetError::lost(error) }
    }
}

impl From<quinn::ReadError> for NetError {
    fn from(error: quinn::ReadError) -> NetError {
        match error {
            quinn::ReadError::ConnectionLost(cause) => cause.into(),
            other => NetError::lost(other),
        }
    }
}

impl From<quinn::WriteError> for NetError {
    fn from(error: quinn::WriteError) -> NetError {
        match error {
            quinn::WriteError::ConnectionLost(cause) => cause.into(),
            other => NetError::lost(other),
        }
    }
}
