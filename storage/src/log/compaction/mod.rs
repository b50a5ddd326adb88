//! Compaction: rewriting closed segments without the records that a later one of the same key supersedes.
//!
//! A pass notes where each key last occurs in the uncompacted part, as far as memory allows, and then sifts the log
//! from its start up to there. Records are decoded only on a blocking thread.

mod draft;
mod keys;
mod marks;
mod sieve;
pub(super) mod swap;

use std::rc::Rc;
use std::time::Duration;

use abreast_record::{BatchError, Offset};
use tokio::time::Instant;

use self::draft::Draft;
use self::keys::Keys;
pub(super) use self::marks::Marks;
use self::sieve::Sieve;
use super::index::Search;
use super::reader::{conclude, next_verified};
use super::scanner::Scanner;
use super::segment::{Segment, elapsed};
use super::{Batch, Log, ReadError, Shared, State, writer};
use crate::StorageError;

const STEP_BYTES: usize = 256 << 10;

/// The terms of one compaction.
#[derive(Clone, Copy, Debug)]
pub struct Compaction {
    /// Nothing from here on is removed, or supersedes anything.
    pub committed: Offset,
    /// Every replica is compacted up to here. A later tombstone stays, since one of them may still need it.
    pub all_cleaned: Offset,
    pub tombstone_retention: Duration,
    pub min_lag: Duration,
    pub max_lag: Duration,
    pub dirty_ratio: f64,
    /// Segments are merged only within one such stretch of time, so that retention by age still finds old ones.
    pub merge_window: Option<Duration>,
    pub memory_bytes: usize,
}

/// Why a compaction stopped early. What it had done by then stands.
#[derive(Debug, thiserror::Error)]
pub enum CompactError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Write(#[from] StorageError),
    #[error("the batch at offset {offset} cannot be rewritten: {cause}")]
    Batch { offset: Offset, cause: BatchError },
}

impl Log {
    /// No record below this offset is superseded by another below it.
    pub fn cleaned(&self) -> Offset {
        self.0.state.borrow().marks.end()
    }

    /// Compacts the log if that is due, and returns whether it was. One that is idle has its last segment closed when
    /// that is old enough, for the next time. A cut that is asked for after this call stops it. Calls must not overlap.
    pub fn compact(
        &self,
        terms: Compaction,
        now_millis: i64,
    ) -> impl Future<Output = Result<bool, CompactError>> + use<> {
        let plan = plan(&self.0.state.borrow(), &terms, now_millis);
        let (log, cuts, began) = (self.0.clone(), self.0.state.borrow().cuts_done, Instant::now());
        writer::roll_if_old(&log, now_millis);
        async move {
            let Some((end, horizon)) = plan else { return Ok(false) };
            let run = Run { log, cuts, terms, end, horizon };
            loop {
                let sieve = run.pass().await?;
                let (reached, tombstones_from) = (sieve.end(), sieve.tombstones_from);
                // Giving back a large map takes milliseconds.
                tokio::task::spawn_blocking(|| drop(sieve));
                run.check(end)?;
                let now = now_millis.saturating_add(began.elapsed().as_millis() as i64);
                run.log.state.borrow_mut().marks.advance(reached, tombstones_from, now, terms.tombstone_retention);
                super::syncer::wake(&run.log);
                if reached >= end {
                    return Ok(true);
                }
            }
        }
    }
}

/// If a compaction is due: where it ends, and the offset below which it drops tombstones.
fn plan(state: &State, terms: &Compaction, now: i64) -> Option<(Offset, Offset)> {
    let (_, closed) = state.segments.split_last().filter(|_| state.is_sound())?;
    let limit = terms.committed.min(state.synced);
    let ripe = closed.iter().take_while(|segment| segment.end <= limit && segment.age(now) >= terms.min_lag);
    let ripe = &closed[..ripe.count()];
    let end = ripe.last()?.end;
    let dirty = &ripe[ripe.partition_point(|segment| segment.end <= state.marks.end())..];
    let bytes = |segments: &[Segment]| segments.iter().map(|segment| segment.len).sum::<u64>() as f64;
    let is_dirty = dirty.first().is_some_and(|oldest| {
        bytes(dirty) >= bytes(ripe) * terms.dirty_ratio || elapsed(oldest.created, now) >= terms.max_lag
    });
    let horizon = state.marks.older_than(terms.tombstone_retention, now).min(terms.all_cleaned).min(end);
    (is_dirty || state.marks.tombstones_from < horizon).then_some((end, horizon))
}

struct Run {
    log: Rc<Shared>,
    cuts: u64,
    terms: Compaction,
    end: Offset,
    horizon: Offset,
}

impl Run {
    /// Fails if the log has been cut or closed, or retention has taken all that lies before `end`.
    fn check(&self, end: Offset) -> Result<(), ReadError> {
        conclude(&self.log, self.cuts, Offset(end.0 - 1), Ok(()))
    }

    async fn pass(&self) -> Result<Sieve, CompactError> {
        let (segments, from) = {
            let state = self.log.state.borrow();
            let wanted = |segment: &&Segment| segment.end > state.log_metadata.start && segment.base < self.end;
            (state.segments.iter().filter(wanted).cloned().collect::<Vec<_>>(), state.marks.end())
        };
        let keys = self.find_keys(&segments, from).await?;
        let mut sieve = Sieve::new(keys, self.horizon, self.log.state.borrow().log_metadata.producers.offsets());
        let mut left = &segments[..segments.partition_point(|segment| segment.base < sieve.end())];
        while !left.is_empty() {
            let outcome = self.rewrite(&mut left, sieve).await;
            if outcome.is_err() {
                // Once the log is removed, any step may fail.
                let _ = Draft::discard(&self.log).await;
                self.check(self.end)?;
            }
            sieve = outcome?;
        }
        Ok(sieve)
    }

    async fn find_keys(&self, segments: &[Segment], from: Offset) -> Result<Keys, CompactError> {
        let mut keys = Keys::new(from..self.end, self.terms.memory_bytes);
        for segment in segments.iter().filter(|segment| segment.end > from) {
            let point = Search::begin(segment, move |point| point.offset <= from).finish(&self.log).await.point;
            let mut scanner = Scanner::new(&self.log, segment.files(), point, segment.len, STEP_BYTES);
            while scanner.point.offset < keys.end()
                && let Some(batches) = self.read(&mut scanner, segment).await?
            {
                (keys, ()) =
                    off_thread(keys, move |keys| batches.iter().try_for_each(|batch| keys.note(batch))).await?;
            }
        }
        Ok(keys)
    }

    /// Replaces as many segments from the front of `left` as go into one.
    async fn rewrite(&self, left: &mut &[Segment], mut sieve: Sieve) -> Result<Sieve, CompactError> {
        let (all, removed_before) = (*left, sieve.removed);
        let mut draft = Draft::begin(&self.log, &all[0]).await?;
        let window = |segment: &Segment| {
            self.terms.merge_window.map(|window| segment.newest().max(0) as u128 / window.as_millis().max(1))
        };
        while let [segment, later @ ..] = *left
            && (segment.base == all[0].base || (draft.has_room_for(segment) && window(segment) == window(&all[0])))
        {
            let mut scanner = Scanner::new(&self.log, segment.files(), segment.start_point(), segment.len, STEP_BYTES);
            while let Some(batches) = self.read(&mut scanner, segment).await? {
                let kept;
                (sieve, kept) = off_thread(sieve, |sieve| sieve.sift(batches)).await?;
                draft.append(kept).await?;
            }
            *left = later;
        }
        draft.append(sieve.take_filler().into_iter().collect()).await?;
        let old = &all[..all.len() - left.len()];
        if matches!(old, [only] if only.len == draft.len() && sieve.removed == removed_before) {
            drop(draft);
            Draft::discard(&self.log).await?;
        } else {
            swap::perform(&self.log, self.cuts, old, draft.finish(old[old.len() - 1].created).await?).await?;
        }
        Ok(sieve)
    }

    /// The batches that one read of the file gives. `None` at the segment's end.
    async fn read(&self, scanner: &mut Scanner<'_>, segment: &Segment) -> Result<Option<Vec<Batch>>, ReadError> {
        let reading = async {
            let mut batches = Vec::new();
            while (batches.is_empty() || scanner.has_buffered())
                && let Some(batch) = next_verified(&self.log, scanner).await?
            {
                batches.push(batch);
            }
            Ok(Some(batches).filter(|batches| !batches.is_empty()))
        };
        conclude(&self.log, self.cuts, Offset(segment.end.0 - 1), reading.await)
    }
}

async fn off_thread<S: Send + 'static, T: Send + 'static>(
    mut state: S,
    work: impl FnOnce(&mut S) -> Result<T, CompactError> + Send + 'static,
) -> Result<(S, T), CompactError> {
    let working = tokio::task::spawn_blocking(move || work(&mut state).map(|outcome| (state, outcome)));
    working.await.expect("decoding records never panics")
}

fn unusable(batch: &Batch) -> impl Fn(BatchError) -> CompactError {
    let offset = batch.header.base_offset;
    move |cause| CompactError::Batch { offset, cause }
}
