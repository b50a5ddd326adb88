//! Kafka's four codecs. Only the records of a batch are compressed, never its header.

use std::io::{self, Read, Write};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::BatchError;

/// The most that one batch's records may expand to.
pub const MAX_EXPANDED_LEN: usize = 64 << 20;

/// Java clients wrap snappy blocks in a framing that starts with this, then two version numbers.
const SNAPPY_FRAMING: &[u8] = b"\x82SNAPPY\0";
/// No valid snappy block expands by more.
const SNAPPY_MAX_RATIO: usize = 32;
/// The largest window that zstd takes unless told otherwise.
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
        let (mut plain, decoder) = (Vec::new(), self.decoder(packed, MAX_EXPANDED_LEN, ZSTD_WINDOW_LOG)?);
        decoder.take(MAX_EXPANDED_LEN as u64 + 1).read_to_end(&mut plain).map_err(failed)?;
        if plain.len() > MAX_EXPANDED_LEN { Err(BatchError::ExpandsTooFar) } else { Ok(plain.into()) }
    }

    /// The limits bound what it holds at once: a snappy block, which cannot be read in parts, and zstd's window.
    pub(crate) fn decoder(
        self,
        packed: &[u8],
        block_limit: usize,
        window_log: u32,
    ) -> Result<Box<dyn Read + '_>, BatchError> {
        Ok(match self {
            Self::None => Box::new(packed),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Snappy => {
                let framed = packed.starts_with(SNAPPY_FRAMING);
                let rest = if framed { packed.get(SNAPPY_FRAMING.len() + 8..).ok_or_else(cut_short)? } else { packed };
                Box::new(SnappyBlocks { rest, framed, block_limit, block: Bytes::new() })
            }
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(packed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed).map_err(failed)?;
                decoder.window_log_max(window_log).map_err(failed)?;
                Box::new(decoder)
            }
        })
    }
}

pub(crate) fn failed(error: impl Into<io::Error>) -> BatchError {
    error.into().downcast().unwrap_or_else(|error| BatchError::Decompress(error.to_string()))
}

fn cut_short() -> BatchError {
    BatchError::Decompress("a snappy block is cut short".into())
}

struct SnappyBlocks<'a> {
    rest: &'a [u8],
    framed: bool,
    block_limit: usize,
    block: Bytes,
}

impl SnappyBlocks<'_> {
    fn next_block(&mut self) -> Result<Bytes, BatchError> {
        let mut packed = std::mem::take(&mut self.rest);
        if self.framed {
            let (len, after) = packed.split_first_chunk().ok_or_else(cut_short)?;
            (packed, self.rest) = after.split_at_checked(u32::from_be_bytes(*len) as usize).ok_or_else(cut_short)?;
        }
        match snap::raw::decompress_len(packed).map_err(failed)? {
            len if len > self.block_limit => Err(BatchError::ExpandsTooFar),
            len if len > packed.len() * SNAPPY_MAX_RATIO => Err(cut_short()),
            _ => snap::raw::Decoder::new().decompress_vec(packed).map(Bytes::from).map_err(failed),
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
