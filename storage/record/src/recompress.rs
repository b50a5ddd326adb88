//! Changing the codec of a batch, for a topic with a `compression.type`. The records keep their exact bytes.

use std::io::{self, Write};

use bytes::{BufMut, BytesMut};

use crate::{BatchError, BatchHeader, Compression, HEADER_LEN};

/// In Kafka, this level of LZ4 stands for the fast compressor.
const FAST_LZ4_LEVEL: u32 = 9;

/// A codec, and the level to use with each codec that has levels.
#[derive(Clone, Copy, Debug)]
pub struct Recompression {
    pub codec: Compression,
    /// `None` for the library's default.
    pub gzip_level: Option<u32>,
    pub lz4_level: u32,
    pub zstd_level: i32,
}

impl Recompression {
    /// Returns the batch with this codec, or `None` if it would then be longer than `max_len`.
    pub fn apply(&self, batch: &[u8], max_len: usize) -> Result<Option<(BatchHeader, BytesMut)>, BatchError> {
        let old = BatchHeader::parse(batch)?;
        let records = old.compression.decompress(&old.whole_batch(batch)?[HEADER_LEN..])?;
        let mut new = BytesMut::zeroed(HEADER_LEN);
        self.compress(&records, &mut new).map_err(|_| BatchError::Malformed("its records cannot be compressed"))?;
        if new.len() > max_len {
            return Ok(None);
        }
        let header = BatchHeader { compression: self.codec, len: new.len(), ..old };
        header.write(&mut new);
        Ok(Some((header, new)))
    }

    fn compress(&self, records: &[u8], out: &mut BytesMut) -> io::Result<()> {
        match (self.codec, self.gzip_level) {
            (Compression::Gzip, Some(level)) => {
                let mut encoder = flate2::write::GzEncoder::new(out.writer(), flate2::Compression::new(level));
                encoder.write_all(records)?;
                encoder.finish().map(drop)
            }
            (Compression::Lz4, _) if self.lz4_level != FAST_LZ4_LEVEL => {
                // Kafka's Java client reads only independent blocks.
                let mut encoder = lz4::EncoderBuilder::new()
                    .level(self.lz4_level)
                    .block_mode(lz4::BlockMode::Independent)
                    .block_size(lz4::BlockSize::Max64KB)
                    .block_checksum(lz4::liblz4::BlockChecksum::NoBlockChecksum)
                    .checksum(lz4::ContentChecksum::NoChecksum)
                    .build(out.writer())?;
                encoder.write_all(records)?;
                encoder.finish().1
            }
            (Compression::Zstd, _) => out.writer().write_all(&zstd::bulk::compress(records, self.zstd_level)?),
            (codec, _) => codec.compress(records, out),
        }
    }
}
