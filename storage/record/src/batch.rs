//! The 61-byte header at the start of every batch.
//!
//! The CRC covers everything after the CRC field. The base offset, length and leader epoch come before that field. So a
//! leader can set the base offset and epoch without computing the CRC again, but readers must check these three fields
//! in another way.

use std::ops::Range;

use crate::crc::crc32c;
use crate::{BatchError, Compression, LeaderEpoch, Offset, ProducerEpoch, ProducerId, TransactionOutcome, marker};

pub const HEADER_LEN: usize = 61;
/// No setting allows a larger batch.
pub const MAX_BATCH_LEN: usize = 32 << 20;

const BASE_OFFSET: Range<usize> = 0..8;
const LENGTH: Range<usize> = 8..12;
const LEADER_EPOCH: Range<usize> = 12..16;
const MAGIC: usize = 16;
const CRC: Range<usize> = 17..21;
const ATTRIBUTES: Range<usize> = 21..23;
const LAST_OFFSET_DELTA: Range<usize> = 23..27;
const BASE_TIMESTAMP: Range<usize> = 27..35;
const MAX_TIMESTAMP: Range<usize> = 35..43;
const PRODUCER_ID: Range<usize> = 43..51;
const PRODUCER_EPOCH: Range<usize> = 51..53;
const BASE_SEQUENCE: Range<usize> = 53..57;
const RECORD_COUNT: Range<usize> = 57..61;

const CODEC_BITS: u16 = 0x07;
const APPEND_TIME_BIT: u16 = 0x08;
const TRANSACTIONAL_BIT: u16 = 0x10;
const CONTROL_BIT: u16 = 0x20;

/// The idempotent producer that wrote a batch, and the sequence number of the batch's first record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStamp {
    pub id: ProducerId,
    pub epoch: u16,
    pub first_sequence: u32,
}

impl ProducerEpoch {
    /// Whether the id and the epoch fit into a batch's signed fields.
    pub fn is_valid(self) -> bool {
        i64::try_from(self.id.0).is_ok() && i16::try_from(self.epoch).is_ok()
    }

    pub fn at_sequence(self, first_sequence: u32) -> ProducerStamp {
        ProducerStamp { id: self.id, epoch: self.epoch, first_sequence }
    }
}

impl ProducerStamp {
    pub fn producer(&self) -> ProducerEpoch {
        ProducerEpoch { id: self.id, epoch: self.epoch }
    }

    /// The sequence number `count` records after `sequence`. Sequences wrap from 2^31 - 1 to 0.
    pub fn advance(sequence: u32, count: u32) -> u32 {
        sequence.wrapping_add(count) & i32::MAX as u32
    }
}

/// What a batch has to do with transactions. Every kind except `Plain` has a producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchKind {
    Plain,
    /// The records belong to a transaction, which the producer's next marker commits or aborts.
    Transactional,
    /// A [`Marker`](crate::Marker). It has no sequence number, and its stamp shows 0.
    Marker {
        outcome: TransactionOutcome,
        coordinator_epoch: LeaderEpoch,
    },
}

/// The parsed header of a record batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// The length of the whole batch in bytes, including this header.
    pub len: usize,
    pub leader_epoch: LeaderEpoch,
    pub compression: Compression,
    /// The timestamp type is `LogAppendTime`: every record has the timestamp `max_timestamp`, and its own is ignored.
    pub append_time: bool,
    pub kind: BatchKind,
    /// How many offsets the batch covers. After compaction, it can have fewer records than offsets.
    pub span: u32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer: Option<ProducerStamp>,
    pub record_count: u32,
}

fn field<const N: usize>(header: &[u8; HEADER_LEN], at: Range<usize>) -> [u8; N] {
    std::array::from_fn(|index| header[at.start + index])
}

impl BatchHeader {
    /// Parses the header at the start of `bytes`. The rest of the batch may be missing, unless it is a marker.
    pub fn parse(bytes: &[u8]) -> Result<BatchHeader, BatchError> {
        BatchHeader::parse_with(bytes, marker::parse_kind)
    }

    /// `control_kind` gets the bytes and the length of a control batch.
    pub(crate) fn parse_with(
        bytes: &[u8],
        control_kind: impl Fn(&[u8], usize) -> Result<BatchKind, BatchError>,
    ) -> Result<BatchHeader, BatchError> {
        if let Some(&version) = bytes.get(MAGIC).filter(|&&version| version != 2) {
            return Err(BatchError::Version(version));
        }
        let raw = bytes.first_chunk().ok_or(BatchError::Incomplete { needed: HEADER_LEN, available: bytes.len() })?;
        let len = u32::from_be_bytes(field(raw, LENGTH)) as usize + LENGTH.end;
        if !(HEADER_LEN..=MAX_BATCH_LEN).contains(&len) {
            return Err(BatchError::Malformed("its length field is out of range"));
        }
        let last_delta = u32::try_from(i32::from_be_bytes(field(raw, LAST_OFFSET_DELTA)))
            .map_err(|_| BatchError::Malformed("its last offset is before its first"))?;
        let record_count = u32::from_be_bytes(field(raw, RECORD_COUNT));
        if record_count > last_delta + 1 {
            return Err(BatchError::Malformed("it has more records than offsets"));
        }
        let attributes = u16::from_be_bytes(field(raw, ATTRIBUTES));
        let kind = match attributes & (TRANSACTIONAL_BIT | CONTROL_BIT) {
            0 => BatchKind::Plain,
            TRANSACTIONAL_BIT => BatchKind::Transactional,
            _ => control_kind(bytes, len)?,
        };
        Ok(BatchHeader {
            base_offset: Offset(u64::from_be_bytes(field(raw, BASE_OFFSET))),
            len,
            leader_epoch: LeaderEpoch(u32::from_be_bytes(field(raw, LEADER_EPOCH))),
            compression: Compression::from_code(attributes & CODEC_BITS)?,
            append_time: attributes & APPEND_TIME_BIT != 0,
            kind,
            span: last_delta + 1,
            base_timestamp: i64::from_be_bytes(field(raw, BASE_TIMESTAMP)),
            max_timestamp: i64::from_be_bytes(field(raw, MAX_TIMESTAMP)),
            producer: parse_producer(raw, kind)?,
            record_count,
        })
    }

    /// Like [`parse`](Self::parse), but the whole batch must be there and match its CRC.
    pub fn parse_checked(bytes: &[u8]) -> Result<BatchHeader, BatchError> {
        BatchHeader::parse(bytes)?.check_crc(bytes)
    }

    pub(crate) fn check_crc(self, bytes: &[u8]) -> Result<BatchHeader, BatchError> {
        let batch = self.whole_batch(bytes)?;
        let stored = batch[CRC].iter().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
        let computed = crc32c(&batch[CRC.end..]);
        if stored == computed { Ok(self) } else { Err(BatchError::Crc { stored, computed }) }
    }

    /// The first offset after this batch.
    pub fn end_offset(&self) -> Offset {
        self.base_offset.plus(self.span.into())
    }

    pub(crate) fn whole_batch<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], BatchError> {
        bytes.get(..self.len).ok_or(BatchError::Incomplete { needed: self.len, available: bytes.len() })
    }

    /// Writes this header to the start of `batch`, and computes the CRC. The records must already be in `batch`.
    pub fn write(&self, batch: &mut [u8]) {
        let (id, epoch, sequence) = match self.producer {
            Some(producer) => (producer.id.0, producer.epoch, producer.first_sequence),
            None => (u64::MAX, u16::MAX, u32::MAX),
        };
        let (kind_bits, sequence) = match self.kind {
            BatchKind::Plain => (0, sequence),
            BatchKind::Transactional => (TRANSACTIONAL_BIT, sequence),
            BatchKind::Marker { .. } => (TRANSACTIONAL_BIT | CONTROL_BIT, u32::MAX),
        };
        let attributes = self.compression.code() | kind_bits | if self.append_time { APPEND_TIME_BIT } else { 0 };
        stamp(batch, self.base_offset, self.leader_epoch);
        batch[LENGTH].copy_from_slice(&((self.len - LENGTH.end) as u32).to_be_bytes());
        batch[MAGIC] = 2;
        batch[ATTRIBUTES].copy_from_slice(&attributes.to_be_bytes());
        batch[LAST_OFFSET_DELTA].copy_from_slice(&self.span.wrapping_sub(1).to_be_bytes());
        batch[BASE_TIMESTAMP].copy_from_slice(&self.base_timestamp.to_be_bytes());
        batch[MAX_TIMESTAMP].copy_from_slice(&self.max_timestamp.to_be_bytes());
        batch[PRODUCER_ID].copy_from_slice(&id.to_be_bytes());
        batch[PRODUCER_EPOCH].copy_from_slice(&epoch.to_be_bytes());
        batch[BASE_SEQUENCE].copy_from_slice(&sequence.to_be_bytes());
        batch[RECORD_COUNT].copy_from_slice(&self.record_count.to_be_bytes());
        let crc = crc32c(&batch[CRC.end..]);
        batch[CRC].copy_from_slice(&crc.to_be_bytes());
    }
}

fn parse_producer(raw: &[u8; HEADER_LEN], kind: BatchKind) -> Result<Option<ProducerStamp>, BatchError> {
    let id = match u64::try_from(i64::from_be_bytes(field(raw, PRODUCER_ID))) {
        Ok(id) => id,
        Err(_) if kind == BatchKind::Plain => return Ok(None),
        Err(_) => return Err(BatchError::Malformed("it belongs to a transaction, but has no producer id")),
    };
    let epoch = u16::try_from(i16::from_be_bytes(field(raw, PRODUCER_EPOCH)));
    let sequence = match kind {
        BatchKind::Marker { .. } => Ok(0),
        _ => u32::try_from(i32::from_be_bytes(field(raw, BASE_SEQUENCE))),
    };
    match (epoch, sequence) {
        (Ok(epoch), Ok(first_sequence)) => Ok(Some(ProducerStamp { id: ProducerId(id), epoch, first_sequence })),
        _ => Err(BatchError::Malformed("it has a producer id, but no producer epoch or no sequence number")),
    }
}

/// Sets a batch's base offset and leader epoch. The caller must have checked that the batch's header parses.
pub fn stamp(batch: &mut [u8], base_offset: Offset, leader_epoch: LeaderEpoch) {
    batch[BASE_OFFSET].copy_from_slice(&base_offset.0.to_be_bytes());
    batch[LEADER_EPOCH].copy_from_slice(&leader_epoch.0.to_be_bytes());
}

/// Iterates over consecutive batches, without checking their CRCs. The iterator ends after the first error.
pub fn batches(mut bytes: &[u8]) -> impl Iterator<Item = Result<(BatchHeader, &[u8]), BatchError>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let next = BatchHeader::parse(bytes).and_then(|header| Ok((header, header.whole_batch(bytes)?)));
        bytes = next.as_ref().map_or(&[], |(header, _)| &bytes[header.len..]);
        Some(next)
    })
}
