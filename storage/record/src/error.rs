//! The error for bytes that are not a valid record batch.

/// Why some bytes are not a usable record batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BatchError {
    #[error("the batch needs {needed} bytes, but only {available} are there")]
    Incomplete { needed: usize, available: usize },
    #[error("the batch has format version {0}, and only version 2 is supported")]
    Version(u8),
    #[error("the batch carries CRC {stored:#010x}, but its bytes give {computed:#010x}")]
    Crc { stored: u32, computed: u32 },
    #[error("the batch is malformed: {0}")]
    Malformed(&'static str),
    #[error("the batch cannot be decompressed: {0}")]
    Decompress(String),
    #[error("the batch expands to more than {} bytes", crate::MAX_EXPANDED_LEN)]
    ExpandsTooFar,
    #[error("the batch is a transaction marker, which only a coordinator may write")]
    Marker,
    #[error("the batch has the timestamp type LogAppendTime, but a producer must set its own timestamps")]
    AppendTime,
}
