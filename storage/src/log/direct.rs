//! Large appends that nobody is expected to read go past the page cache, for under half the CPU.
//!
//! Only whole blocks can. The ragged ends take the usual way, so the file is the same as without this, and it is synced
//! as any other. Such a write waits for the device, so after a slow one the page cache is used for a while.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::time::Instant;

use super::Shared;
use super::segment::SegmentFiles;
use crate::StorageError;
use crate::disk::DiskFile;
use crate::error::Context;

const BLOCK: usize = 4096;
/// Below this, three writes cost more than the page cache does.
const LEAST_BYTES: usize = 128 << 10;
/// A fifth of the default stall limit.
const SLOW: Duration = Duration::from_millis(50);
const FIRST_REST: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(640);

/// Whether a shard's disk is fit for direct writes.
pub(crate) struct Fitness {
    allowed: Cell<bool>,
    /// The last rest: when it ends, and its length.
    rest: Cell<Option<(Instant, Duration)>>,
}

impl Fitness {
    pub fn new(allowed: bool) -> Fitness {
        Fitness { allowed: allowed.into(), rest: Cell::new(None) }
    }

    fn is_resting(&self, now: Instant) -> bool {
        self.rest.get().is_some_and(|(until, _)| now < until)
    }

    /// A disk that is slow again within the length of its last rest gets twice as long.
    fn note_slow(&self, now: Instant) {
        let length = match self.rest.get() {
            Some((until, _)) if now < until => return,
            Some((until, length)) if now < until + length => (2 * length).min(LONGEST_REST),
            _ => FIRST_REST,
        };
        self.rest.set(Some((now + length, length)));
    }

    fn note_failure(&self, error: &StorageError) {
        let is_refusal = matches!(error, StorageError::Io { cause, .. } if cause.kind() == io::ErrorKind::InvalidInput);
        if is_refusal && self.allowed.replace(false) {
            tracing::info!("{error}; this file system takes no direct writes, so all go through the page cache");
        } else if !is_refusal && !error.is_disk_full() {
            tracing::warn!("{error}; writing it again through the page cache");
            self.note_slow(Instant::now());
        }
    }
}

/// Writes `parts` to `file`, which is the segment opened in the usual way.
pub(super) async fn append(
    log: &Shared,
    (files, file): (SegmentFiles, Rc<dyn DiskFile>),
    position: u64,
    parts: Vec<Bytes>,
) -> io::Result<()> {
    let (len, fitness) = (parts.iter().map(Bytes::len).sum::<usize>(), &log.store.direct);
    let is_wanted = {
        let state = log.state.borrow();
        // A strict log waits for the device in any case.
        !state.tail.is_caching() && (state.strict || !fitness.is_resting(Instant::now()))
    };
    if len < LEAST_BYTES || !fitness.allowed.get() || !is_wanted {
        return file.write(position, parts).await;
    }
    let [head, blocks, tail] = split_at_blocks(position, &parts, len);
    drop(parts);
    let blocks_at = position + head.len() as u64;
    let tail_at = blocks_at + blocks.len() as u64;
    file.clone().write(position, vec![head]).await?;
    let began = Instant::now();
    let written = match files.open_direct(log).await {
        Ok(direct) => direct.write(blocks_at, vec![blocks.clone()]).await.doing("write", files.path(log)),
        Err(error) => Err(error),
    };
    if began.elapsed() > SLOW {
        fitness.note_slow(Instant::now());
    }
    match written.inspect_err(|error| fitness.note_failure(error)) {
        Ok(()) => file.write(tail_at, vec![tail]).await,
        // If the fault is the disk's, this write or the next sync reports it.
        Err(_) => file.write(blocks_at, vec![blocks, tail]).await,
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
    fn a_disk_that_stays_slow_rests_for_longer() {
        let (fitness, start) = (Fitness::new(true), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (slow, resting_until) in [(0, 5), (1, 5), (6, 16), (16, 36), (100, 105)] {
            fitness.note_slow(at(slow));
            assert!(fitness.is_resting(at(resting_until - 1)) && !fitness.is_resting(at(resting_until)), "{slow}");
        }
    }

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
