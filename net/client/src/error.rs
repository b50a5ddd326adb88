//! The client's error type, and which errors are retried.

use std::fmt;
use std::sync::Arc;

use abreast_net::{ErrorCode, NetError};

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A node refused the request, or the client refused it because a node would.
    Refused(ErrorCode),
    /// No node could be reached.
    Unreachable,
    /// The deadline passed with no answer.
    TimedOut,
    /// A certificate could not be used or was not trusted.
    Untrusted,
    /// The call's arguments are not valid.
    InvalidInput,
    /// A node sent something that cannot be read.
    Protocol,
    /// The tokio runtime that ran the client's tasks has shut down.
    Closed,
}

/// Any failure of the client. Its text gives the error's name, its cause, and a remedy if there is one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    may_have_landed: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Error {
        Error { kind, message: message.to_string().into(), may_have_landed: false }
    }

    pub(crate) fn refused(code: ErrorCode, message: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Refused(code), message)
    }

    /// Puts the subject, such as a partition or a group, in front of the message.
    pub(crate) fn with_subject(self, subject: impl fmt::Display) -> Error {
        Error { message: format!("{subject}: {}", self.message).into(), ..self }
    }

    pub(crate) fn with_may_have_landed(self, may_have_landed: bool) -> Error {
        Error { may_have_landed, ..self }
    }

    /// What went wrong. If the call retried until its deadline, this is the error of the last attempt.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The error code, if the kind is [`ErrorKind::Refused`].
    pub fn code(&self) -> Option<ErrorCode> {
        if let ErrorKind::Refused(code) = self.kind { Some(code) } else { None }
    }

    /// The cause alone, without the error's name.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether the record or change may have taken effect despite this error. If false, it is safe to send again.
    pub fn may_have_landed(&self) -> bool {
        self.may_have_landed
    }

    /// Whether the same request could succeed later, or on another node.
    pub(crate) fn is_retriable(&self) -> bool {
        use ErrorCode::*;
        matches!(
            self.kind,
            ErrorKind::Unreachable
                | ErrorKind::TimedOut
                | ErrorKind::Refused(
                    LeaderNotAvailable
                        | NotLeaderOrFollower
                        | RequestTimedOut
                        | NotEnoughReplicas
                        | NotEnoughReplicasAfterAppend
                        | NotController
                        | StorageError
                        | FencedLeaderEpoch
                        | UnknownLeaderEpoch
                        | OffsetNotAvailable
                        | LeadershipLost
                        | CoordinatorLoadInProgress
                        | CoordinatorNotAvailable
                        | NotCoordinator
                        | ConcurrentTransactions
                        | UnstableOffsetCommit
                )
        )
    }

    /// Whether this error proves that the request was not carried out.
    pub(crate) fn is_definite_failure(&self) -> bool {
        use ErrorCode::*;
        self.code().is_some_and(|code| {
            !matches!(code, RequestTimedOut | NotEnoughReplicasAfterAppend | LeadershipLost | NotCoordinator | Unknown)
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            ErrorKind::Refused(code) => write!(f, "{code}: {}", self.message)?,
            kind => write!(f, "{kind:?}: {}", self.message)?,
        }
        if self.may_have_landed { f.write_str(" (the request may have taken effect anyway)") } else { Ok(()) }
    }
}

impl std::error::Error for Error {}

pub(crate) fn from_net(error: NetError) -> Error {
    match error {
        NetError::Refused(refusal) => Error::refused(refusal.code(), refusal.message),
        NetError::Lost(cause) => Error::new(ErrorKind::Unreachable, cause),
        NetError::Untrusted(cause) => Error::new(ErrorKind::Untrusted, cause),
        NetError::Malformed(_) | NetError::Oversized { .. } => Error::new(ErrorKind::Protocol, error),
    }
}
