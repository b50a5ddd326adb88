//! Large appends that nobody is expected to read go past the page cache, for under half the CPU.
//!
//! Only whole blocks can. The ragged ends take the usual way, so the file is the same as without this, and it is synced
//! as any other. Such a write waits for the device, so after a slow one the page cache is used for a while.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::time::Instant;

use super::Shared;
use super::segment::SegmentFiles;
use crate::disk::DiskFile;

const BLOCK: usize = 4096;
/// Below this, three writes cost more than the page cache does.
const LEAST_BYTES: usize = 128 << 10;
/// A fifth of the default stall limit.
const SLOW: Duration = Duration::from_millis(50);
const REST: Duration = Duration::from_secs(5);

/// Writes `parts` to `file`, which is the segment opened in the usual way.
pub(super) async fn append(
    log: &Shared,
    (files, file): (SegmentFiles, Rc<dyn DiskFile>),
    position: u64,
    parts: Vec<Bytes>,
) -> io::Result<()> {
    let (len, rest_until) = (parts.iter().map(Bytes::len).sum::<usize>(), &log.store.no_direct_until);
    if len < LEAST_BYTES || log.state.borrow().tail.is_caching() || Instant::now() < rest_until.get() {
        return file.write(position, parts).await;
    }
    let [head, blocks, tail] = split_at_blocks(position, &parts, len);
    drop(parts);
    let blocks_at = position + head.len() as u64;
    let tail_at = blocks_at + blocks.len() as u64;
    file.clone().write(position, vec![head]).await?;
    let began = Instant::now();
    let written = match files.open_direct(log).await {
        Ok(direct) => direct.write(blocks_at, vec![blocks.clone()]).await.is_ok(),
        Err(_) => false,
    };
    if !written || began.elapsed() > SLOW {
        rest_until.set(Instant::now() + REST);
    }
    if written {
        file.write(tail_at, vec![tail]).await
    } else {
        // Not every file system can. If the fault is the disk's, this write or the next sync reports it.
        file.write(blocks_at, vec![blocks, tail]).await
    }
}

/// Copies the parts to memory that is aligned as `position` is, and cuts them at the first and last block boundary.
fn split_at_blocks(position: u64, parts: &[Bytes], len: usize) -> [Bytes; 3] {
    let head_len = (position.next_multiple_of(BLOCK as u64) - position) as usize;
    let mut copy = BytesMut::with_capacity(len + BLOCK);
    let padding = (copy.as_ptr().addr() + head_len).wrapping_neg() % BLOCK;
    copy.resize(padding, 0);
    parts.iter().for_each(|part| copy.extend_from_slice(part));
    let mut rest = copy.freeze();
    rest.advance(padding);
    let head = rest.split_to(head_len);
    let blocks = rest.split_to(rest.len() / BLOCK * BLOCK);
    [head, blocks, rest]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_middle_is_whole_blocks_in_the_file_and_in_memory() {
        let bytes: Bytes = std::iter::repeat_with(|| fastrand::u8(..)).take(5 * BLOCK).collect();
        for (position, lens) in [(0, [0, 5 * BLOCK, 0]), (1, [4095, 4 * BLOCK, 1]), (12_287, [1, 4 * BLOCK, 4095])] {
            let pieces = split_at_blocks(position, &[bytes.slice(..7), bytes.slice(7..)], bytes.len());
            assert_eq!(pieces.each_ref().map(Bytes::len), lens);
            assert_eq!(pieces[1].as_ptr().addr() % BLOCK, 0);
            assert_eq!(pieces.concat(), bytes);
        }
    }
}
