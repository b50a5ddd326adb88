//! Kafka's four codecs. Only the records of a batch are compressed, never its header.

use std::io::{self, Read, Write};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::BatchError;

/// The maximum size of one batch's records after decompression.
pub const MAX_EXPANDED_LEN: usize = 64 << 20;

/// Java clients wrap snappy blocks in a framing format. It starts with these bytes, followed by two version numbers.
const SNAPPY_FRAMING: &[u8] = b"\x82SNAPPY\0";
/// No valid snappy block has a higher compression ratio than this.
const SNAPPY_MAX_RATIO: usize = 32;
/// zstd's default limit on the window size, as a power of two.
const ZSTD_WINDOW_LOG: u32 = 27;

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

    pub(crate) fn compress(self, uncompressed: &[u8], out: &mut BytesMut) -> io::Result<()> {
        let mut out = out.writer();
        match self {
            Self::None => out.write_all(uncompressed),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(uncompressed)?;
                encoder.finish().map(drop)
            }
            Self::Snappy => out.write_all(&snap::raw::Encoder::new().compress_vec(uncompressed)?),
            Self::Lz4 => {
                let blocks = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(blocks, out);
                encoder.write_all(uncompressed)?;
                encoder.finish().map(drop).map_err(io::Error::from)
            }
            Self::Zstd => out.write_all(&zstd::bulk::compress(uncompressed, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        }
    }

    pub(crate) fn decompress(self, compressed: &[u8]) -> Result<Bytes, BatchError> {
        let mut uncompressed = Vec::new();
        let decoder = self.decoder(compressed, MAX_EXPANDED_LEN, ZSTD_WINDOW_LOG)?;
        decoder.take(MAX_EXPANDED_LEN as u64 + 1).read_to_end(&mut uncompressed).map_err(decompress_error)?;
        if uncompressed.len() > MAX_EXPANDED_LEN { Err(BatchError::ExpandsTooFar) } else { Ok(uncompressed.into()) }
    }

    /// Returns a streaming decoder. The two limits bound its memory: `block_limit` applies to a snappy block, which
    /// must be decompressed whole, and `window_log` to zstd's window.
    pub(crate) fn decoder(
        self,
        compressed: &[u8],
        block_limit: usize,
        window_log: u32,
    ) -> Result<Box<dyn Read + '_>, BatchError> {
        Ok(match self {
            Self::None => Box::new(compressed),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
            Self::Snappy => {
                let framed = compressed.starts_with(SNAPPY_FRAMING);
                let rest = if framed {
                    compressed.get(SNAPPY_FRAMING.len() + 8..).ok_or_else(truncated_block)?
                } else {
                    compressed
                };
                Box::new(SnappyBlocks { rest, framed, block_limit, block: Bytes::new() })
            }
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(compressed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(compressed).map_err(decompress_error)?;
                decoder.window_log_max(window_log).map_err(decompress_error)?;
                Box::new(decoder)
            }
        })
    }
}

pub(crate) fn decompress_error(error: impl Into<io::Error>) -> BatchError {
    error.into().downcast().unwrap_or_else(|error| BatchError::Decompress(error.to_string()))
}

fn truncated_block() -> BatchError {
    BatchError::Decompress("a snappy block is truncated".into())
}

/// Decompresses snappy data one block at a time, with or without Java's framing.
struct SnappyBlocks<'a> {
    rest: &'a [u8],
    framed: bool,
    block_limit: usize,
    block: Bytes,
}

impl SnappyBlocks<'_> {
    fn next_block(&mut self) -> Result<Bytes, BatchError> {
        let mut compressed = std::mem::take(&mut self.rest);
        if self.framed {
            let (len, after) = compressed.split_first_chunk().ok_or_else(truncated_block)?;
            (compressed, self.rest) =
                after.split_at_checked(u32::from_be_bytes(*len) as usize).ok_or_else(truncated_block)?;
        }
        match snap::raw::decompress_len(compressed).map_err(decompress_error)? {
            len if len > self.block_limit => Err(BatchError::ExpandsTooFar),
            len if len > compressed.len() * SNAPPY_MAX_RATIO => Err(truncated_block()),
            _ => snap::raw::Decoder::new().decompress_vec(compressed).map(Bytes::from).map_err(decompress_error),
        }
    }
}

impl Read for SnappyBlocks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.block.is_empty() && !self.rest.is_empty() {
            self.block = self.next_block().map_err(io::Error::other)?;
        }
        (&mut self.block).reader().read(buffer)
    }
}
