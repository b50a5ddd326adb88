//! Opening a log: trust the summary, scan what follows it, and cut a torn tail.
//!
//! A log that ends before its synced point is damaged. It is opened as far as it is good and its files are left alone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use abreast_record::Offset;
use tokio::sync::{Mutex, Notify, RwLock};

use super::checkpoint::{Checkpoint, SUMMARY, Summary};
use super::compaction::swap;
use super::index::POINT_LEN;
use super::scanner::{ScanError, Scanner};
use super::segment::{self, Segment, now_millis};
use super::syncer::{self, Depth};
use super::{LogConfig, Report, Shared, State, cut};
use crate::error::{Context, optional};
use crate::{Damage, LogMetadata, StorageError, Store};

const SCAN_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Recovered {
    /// All of it is synced.
    pub log_metadata: LogMetadata,
    pub high_watermark: Offset,
    /// The log says on disk that its owner acknowledges only synced records.
    pub strict: bool,
    /// Bytes that did not make a whole batch were cut from the end.
    pub torn: bool,
    /// If set, the log must be truncated or reset before anything is appended.
    pub damage: Option<Damage>,
    /// Damage that a read met before the restart. The log is usable around it.
    pub known_damage: Option<Damage>,
}

pub(super) async fn open(
    store: &Rc<Store>,
    directory: PathBuf,
    report: Box<dyn Fn(Report)>,
) -> Result<(Rc<Shared>, Recovered), StorageError> {
    let listing = optional(store.disk.list(directory.clone()).await.doing("list", &directory))?;
    // A full disk can leave a directory in which nothing was ever written.
    let listing = listing.filter(|files| files.iter().any(|(name, len)| *len > 0 || segment::base_of(name).is_some()));
    let state = State {
        config: LogConfig::default(),
        log_metadata: LogMetadata::default(),
        segments: Vec::new(),
        strays: Vec::new(),
        tail: Default::default(),
        synced: Offset(0),
        high_watermark: Offset(0),
        gaps: false,
        marks: Default::default(),
        swapping: None,
        damaged_at: None,
        strict: false,
        checkpoint: None,
        has_directory: listing.is_some(),
        unsynced_names: false,
        unsynced_bytes: 0,
        unsummarized: None,
        pending_cut: None,
        cuts_asked: 0,
        cuts_done: 0,
        resume_points: Default::default(),
        sync_wanted: false,
        roll_wanted: false,
        writer_running: false,
        writer_resting: false,
        syncer_running: false,
        ended: false,
        failed: false,
    };
    let log = Rc::new(Shared {
        store: store.clone(),
        directory,
        checkpoint_key: store.new_key(),
        state: RefCell::new(state),
        report,
        upkeep: Mutex::new(()),
        layout: RwLock::new(()),
        wake_syncer: Notify::new(),
        writer_stopped: Notify::new(),
    });
    let recovered = match listing {
        Some(listing) => {
            let _slot = store.reads.acquire().await;
            recover(&log, listing.into_iter().collect()).await?
        }
        None => Recovered::default(),
    };
    Ok((log, recovered))
}

async fn recover(log: &Shared, mut files: BTreeMap<String, u64>) -> Result<Recovered, StorageError> {
    let found = Checkpoint::read(log).await?;
    let checkpoint = found.unwrap_or_default();
    log.state.borrow_mut().gaps = checkpoint.gaps;
    if swap::resume(log, checkpoint, &files).await? {
        files = log.store.disk.list(log.directory.clone()).await.doing("list", &log.directory)?.into_iter().collect();
    }
    let summary = Summary::read(log, files.get(SUMMARY).copied().unwrap_or(0)).await?;
    let summary =
        summary.filter(|summary| !summary.segments.is_empty() || summary.log_metadata.end == checkpoint.start);
    let synced = checkpoint.synced.max(summary.as_ref().map_or(Offset(0), |summary| summary.log_metadata.end));
    let mut segments: Vec<(Offset, u64)> =
        files.iter().filter_map(|(name, &len)| Some((segment::base_of(name)?, len))).collect();
    let expired = segments.partition_point(|&(base, _)| base <= checkpoint.start).saturating_sub(1);
    let expired: Vec<Offset> = segments.drain(..expired).map(|(base, _)| base).collect();
    {
        let state = &mut *log.state.borrow_mut();
        (state.marks, state.strict) = (checkpoint.marks, checkpoint.strict);
        state.config.sync_records = if checkpoint.strict { 1 } else { u64::MAX };
        state.log_metadata =
            LogMetadata::empty_at(segments.first().map_or(checkpoint.start, |&(base, _)| base.min(checkpoint.start)));
        if let Some(summary) = summary.and_then(|summary| usable(summary, checkpoint.start, &segments, &files)) {
            state.log_metadata = summary.log_metadata;
            state.segments = summary.segments.into_iter().map(|segment| segment.keyed(&log.store)).collect();
        }
    }

    let stop = scan(log, &segments).await?;
    let recovered = {
        let state = &mut *log.state.borrow_mut();
        if state.log_metadata.end < checkpoint.start {
            state.segments.drain(..).for_each(|segment| segment.close(&log.store));
            state.log_metadata = LogMetadata::empty_at(checkpoint.start);
        }
        state.log_metadata.advance_start(checkpoint.start);
        state.strays = segments[state.segments.len()..].iter().map(|&(base, _)| base).collect();
        let end = state.log_metadata.end;
        state.marks.truncate(end);
        // The checkpoint is durable before a second segment is made or the start moves.
        let lost_checkpoint = found.is_none() && !state.strays.is_empty();
        let damage = (end < synced || lost_checkpoint).then(|| {
            let missing = || format!("{:?} ends there, and was synced further", log.directory);
            Damage { offset: end, detail: stop.as_ref().map_or_else(missing, |stop| stop.detail.clone()) }
        });
        state.synced = if damage.is_some() { synced.max(end.plus(1)) } else { synced };
        state.high_watermark = checkpoint.high_watermark.clamp(state.log_metadata.start, end);
        let (log_metadata, high_watermark) = (state.log_metadata.clone(), state.high_watermark);
        state.damaged_at = checkpoint.damaged_at.filter(|&at| at < end);
        let known_damage = state
            .damaged_at
            .map(|offset| Damage { offset, detail: format!("in {:?}, as found earlier", log.directory) });
        let torn = damage.is_none() && stop.is_some();
        Recovered { log_metadata, high_watermark, strict: checkpoint.strict, torn, damage, known_damage }
    };
    if recovered.damage.is_some() {
        return Ok(recovered);
    }
    // After a kill, any of what was just read may be in the page cache alone.
    cut::trim_files(log).await?;
    syncer::round(log, Depth::Summary).await?;
    for base in expired {
        segment::remove(log, base).await?;
    }
    Ok(recovered)
}

/// The part of the summary that retention has left, if the files bear it out.
fn usable(
    mut summary: Summary,
    start: Offset,
    segments: &[(Offset, u64)],
    files: &BTreeMap<String, u64>,
) -> Option<Summary> {
    let first = Some(segments.first().map_or(start, |&(first, _)| first)).filter(|&first| first <= start)?;
    summary.segments.retain(|segment| segment.base >= first);
    let borne_out = summary.segments.iter().zip(segments).all(|(known, &(base, len))| {
        let index_len = files.get(&segment::index_name(base)).copied().unwrap_or(0);
        known.base == base && known.len <= len && known.index.stored.saturating_mul(POINT_LEN) <= index_len
    });
    let joins_up = !summary.segments.is_empty() || summary.log_metadata.end == first;
    (borne_out && joins_up && summary.segments.len() <= segments.len()).then_some(summary)
}

/// Takes in every good batch past what the log already knows. Returns why it stopped early, if it did.
async fn scan(log: &Shared, files: &[(Offset, u64)]) -> Result<Option<Damage>, StorageError> {
    let known = log.state.borrow().segments.len();
    for (position, &(base, len)) in files.iter().enumerate().skip(known.saturating_sub(1)) {
        let (files, from, last_epoch) = {
            let state = &mut *log.state.borrow_mut();
            if position >= known {
                if base != state.log_metadata.end {
                    let detail = format!("in {:?}, the next segment starts at offset {base}", log.directory);
                    return Ok(Some(Damage { offset: state.log_metadata.end, detail }));
                }
                state.segments.push(Segment::new(&log.store, base, now_millis()));
                state.note_unsummarized(0);
            }
            (state.segments[position].files(), state.segments[position].end_point(), state.log_metadata.epochs.latest())
        };
        let mut scanner = Scanner::new(log, files, from, len, SCAN_BYTES).not_before_epoch(last_epoch);
        loop {
            match scanner.next().await {
                Ok(Some(batch)) => {
                    let state = &mut *log.state.borrow_mut();
                    state.segments[position].record(&batch.header, &state.config);
                    state.log_metadata.record(&batch.header);
                    state.note_unsummarized(0);
                }
                Ok(None) => break,
                Err(ScanError::Damaged(damage)) => return Ok(Some(damage)),
                Err(ScanError::Disk(error)) => return Err(error),
            }
        }
    }
    Ok(None)
}
