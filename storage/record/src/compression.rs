//! Kafka's four codecs. Only the records of a batch are compressed, never its header.

use std::io::{self, Read, Write};

use bytes::{BufMut, Bytes, BytesMut};

use crate::BatchError;

/// The most that one batch's records may expand to.
pub const MAX_EXPANDED_LEN: usize = 64 << 20;

/// Java clients wrap snappy blocks in a framing that starts with this, then two version numbers.
const SNAPPY_FRAMING: &[u8] = b"\x82SNAPPY\0";

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl Compression {
    pub(crate) fn code(self) -> u16 {
        self as u16
    }

    pub(crate) fn from_code(code: u16) -> Result<Compression, BatchError> {
        [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd]
            .get(usize::from(code))
            .copied()
            .ok_or(BatchError::Malformed("it names an unknown compression codec"))
    }

    pub(crate) fn compress(self, plain: &[u8], out: &mut BytesMut) -> io::Result<()> {
        let mut out = out.writer();
        match self {
            Self::None => out.write_all(plain),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(plain)?;
                encoder.finish().map(drop)
            }
            Self::Snappy => out.write_all(&snap::raw::Encoder::new().compress_vec(plain)?),
            Self::Lz4 => {
                let blocks = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(blocks, out);
                encoder.write_all(plain)?;
                encoder.finish().map(drop).map_err(io::Error::from)
            }
            Self::Zstd => out.write_all(&zstd::bulk::compress(plain, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        }
    }

    pub(crate) fn expand(self, packed: &[u8]) -> Result<Bytes, BatchError> {
        match self {
            Self::None => Ok(Bytes::copy_from_slice(packed)),
            Self::Gzip => drain(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Snappy => expand_snappy(packed),
            Self::Lz4 => drain(lz4_flex::frame::FrameDecoder::new(packed)),
            Self::Zstd => drain(zstd::Decoder::with_buffer(packed).map_err(failed)?),
        }
    }
}

fn failed(error: impl ToString) -> BatchError {
    BatchError::Decompress(error.to_string())
}

fn drain(decoder: impl Read) -> Result<Bytes, BatchError> {
    let mut plain = Vec::new();
    decoder.take(MAX_EXPANDED_LEN as u64 + 1).read_to_end(&mut plain).map_err(failed)?;
    if plain.len() > MAX_EXPANDED_LEN { Err(BatchError::ExpandsTooFar) } else { Ok(plain.into()) }
}

fn expand_snappy(packed: &[u8]) -> Result<Bytes, BatchError> {
    let mut plain = Vec::new();
    let Some(framed) = packed.strip_prefix(SNAPPY_FRAMING) else {
        expand_snappy_block(packed, &mut plain)?;
        return Ok(plain.into());
    };
    let cut_short = || failed("a snappy block is cut short");
    let mut rest = framed.get(8..).ok_or_else(cut_short)?;
    while !rest.is_empty() {
        let (len, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let (block, after) = after.split_at_checked(u32::from_be_bytes(*len) as usize).ok_or_else(cut_short)?;
        expand_snappy_block(block, &mut plain)?;
        rest = after;
    }
    Ok(plain.into())
}

fn expand_snappy_block(block: &[u8], plain: &mut Vec<u8>) -> Result<(), BatchError> {
    let start = plain.len();
    let len = snap::raw::decompress_len(block).map_err(failed)?;
    if len > MAX_EXPANDED_LEN - start {
        return Err(BatchError::ExpandsTooFar);
    }
    plain.resize(start + len, 0);
    snap::raw::Decoder::new().decompress(block, &mut plain[start..]).map(drop).map_err(failed)
}
