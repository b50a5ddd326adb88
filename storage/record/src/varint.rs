//! Zigzag variable-length integers, as used inside records.

use bytes::BytesMut;

use crate::BatchError;

pub const MAX_LEN: usize = 10;

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline]
pub fn len(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub fn put(out: &mut BytesMut, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.extend_from_slice(&[rest as u8 | 0x80]);
        rest >>= 7;
    }
    out.extend_from_slice(&[rest as u8]);
}

#[inline]
pub fn take(input: &mut &[u8]) -> Result<i64, BatchError> {
    let mut raw = 0u64;
    for (index, &byte) in input.iter().take(MAX_LEN).enumerate() {
        raw |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *input = &input[index + 1..];
            return Ok((raw >> 1) as i64 ^ -((raw & 1) as i64));
        }
    }
    Err(BatchError::Malformed("a varint in a record is truncated or too long"))
}
