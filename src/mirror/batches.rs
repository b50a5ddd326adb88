//! Turns the source's batches into those of a mirrored partition, and a producer's batch into one for the source. This is pure.
//!
//! A batch keeps its offsets, its compression and every byte of its records. Only its producer's id changes. Markers and
//! aborted transactions are copied too, so that consumers of both isolation levels see what they see at the source.

use abreast_record::{
    BatchError, BatchHeader, BatchKind, ClusterId, HEADER_LEN, LeaderEpoch, MAX_BATCH_LEN, Marker, Offset, ProducerId,
    Records, take_kafka_batch,
};
use abreast_storage::Batch;
use bytes::{Bytes, BytesMut};

use crate::replication::COPIED_PRODUCER;

/// Is set in the id under which a producer of this cluster writes to the source.
const FORWARDED_PRODUCER: u64 = 1 << 61;
/// The most offsets that one batch can cover.
const MAX_SPAN: u64 = i32::MAX as u64;
/// The most offsets that one fetch may add to a partition. A larger gap would take more than 2 MB of empty batches.
/// No real log has one.
const MAX_ADVANCE: u64 = 1 << 46;

/// Maps producer ids between the two clusters, with no state. So every leader maps them alike.
///
/// A forwarded batch gets its own id back when it is copied. So after the promotion, the partition knows that producer's
/// sequence numbers, and recognises its retries.
#[derive(Clone, Copy)]
pub(super) struct ProducerIds(pub ClusterId);

impl ProducerIds {
    /// Differs from cluster to cluster, because several clusters may have forwarded to one source.
    fn mask(self) -> u64 {
        FORWARDED_PRODUCER | (self.0.0 % FORWARDED_PRODUCER)
    }

    pub fn at_source(self, own: ProducerId) -> ProducerId {
        ProducerId((own.0 % FORWARDED_PRODUCER) ^ self.mask())
    }

    fn here(self, at_source: ProducerId, kind: BatchKind) -> ProducerId {
        let is_forwarded = kind == BatchKind::Plain && at_source.0 / FORWARDED_PRODUCER == 1;
        ProducerId(if is_forwarded { at_source.0 ^ self.mask() } else { at_source.0 | COPIED_PRODUCER })
    }
}

/// Why a partition's copying has to stop.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Halt {
    #[error(
        "the source no longer has the records that were copied before offset {0}, as after an unclean election there; to \
         copy the topic again, delete it here"
    )]
    Diverged(Offset),
    #[error(
        "the records from offset {0} have message format {1}, and only format 2 is copied; wait until retention removes them"
    )]
    OldFormat(Offset, u8),
    #[error(
        "the batch from offset {0} has {1} bytes, and the limit is {MAX_BATCH_LEN}; wait until retention removes it"
    )]
    TooLarge(Offset, usize),
    #[error("the source's batch from offset {0} cannot be copied: {1}")]
    Unreadable(Offset, BatchError),
}

/// Takes the first batch off `fetched`. `None` if that batch is cut short. `at` is for the error.
pub(super) fn take_batch(fetched: &mut BytesMut, at: Offset) -> Result<Option<(BatchHeader, BytesMut)>, Halt> {
    // The length and the format are in the same place in every format. A message of an old one can be shorter than a header.
    let len = fetched.get(8..).and_then(<[u8]>::first_chunk).map_or(0, |&len| u32::from_be_bytes(len) as usize);
    match (fetched.get(16).copied(), take_kafka_batch(fetched)) {
        (_, Ok(batch)) => Ok(Some(batch)),
        (Some(format @ (0 | 1)), _) => Err(Halt::OldFormat(at, format)),
        _ if len > MAX_BATCH_LEN => Err(Halt::TooLarge(at, len)),
        (_, Err(BatchError::Incomplete { .. })) => Ok(None),
        (_, Err(error)) => Err(Halt::Unreadable(at, error)),
    }
}

/// The batches that are to be appended next, with no gap between them.
pub(super) struct Converted {
    start: Offset,
    pub end: Offset,
    pub batches: Vec<(BatchHeader, BytesMut)>,
    /// Abort markers that take the place of the first offsets that the source lacks.
    pub aborts: Vec<(BatchHeader, BytesMut)>,
}

impl Converted {
    pub fn starting_at(start: Offset) -> Converted {
        Converted { start, end: start, batches: Vec::new(), aborts: Vec::new() }
    }

    fn push(&mut self, mut header: BatchHeader, bytes: BytesMut) {
        header.base_offset = self.end;
        self.end = header.end_offset();
        self.batches.push((header, bytes));
    }

    /// Covers the offsets up to `until` with empty batches, as compaction does.
    pub fn fill(&mut self, until: Offset) -> Result<(), Halt> {
        if until.past(self.start) > MAX_ADVANCE {
            return Err(Halt::Unreadable(until, BatchError::Malformed("its offset is too large")));
        }
        while self.end < until
            && let Some((header, bytes)) = self.aborts.pop()
        {
            self.push(header, bytes);
        }
        while self.end < until {
            let Batch { header, bytes } =
                Batch::empty(self.end, until.past(self.end).min(MAX_SPAN) as u32, LeaderEpoch(0), None);
            self.push(header, bytes[..].into());
        }
        Ok(())
    }

    /// Adds the source's batches that lie between the end and `stable_end`. A batch that ends right at the end must be
    /// `last_copied`, if that is given.
    pub fn add(
        &mut self,
        mut fetched: BytesMut,
        stable_end: Offset,
        last_copied: Option<&Batch>,
        ids: ProducerIds,
    ) -> Result<(), Halt> {
        loop {
            let next = take_batch(&mut fetched, self.end)?.filter(|(header, _)| header.end_offset() <= stable_end);
            let Some((mut header, mut bytes)) = next else { return Ok(()) };
            if header.record_count == 0 {
                self.fill(header.end_offset())?;
            } else if header.base_offset >= self.end {
                self.fill(header.base_offset)?;
                if let Some(producer) = &mut header.producer {
                    producer.id = ids.here(producer.id, header.kind);
                    header.write(&mut bytes);
                }
                self.push(header, bytes);
            } else if header.end_offset() > self.end
                || last_copied
                    .is_some_and(|own| header.end_offset() == own.header.end_offset() && !is_same(own, &header, &bytes))
            {
                return Err(Halt::Diverged(self.end));
            }
        }
    }
}

/// Whether the batch here has the records that were forwarded to `base_offset`. The source may have compressed them anew,
/// and given them its own timestamps.
pub(super) fn is_copy_of(own: &Batch, forwarded: &Batch, base_offset: Offset) -> bool {
    let shape = |batch: &Batch| (batch.header.span, batch.header.record_count);
    let contents = |batch: &Batch| -> Option<Vec<_>> {
        Records::open(&batch.bytes).ok()?.map(|record| record.ok().map(|it| (it.key, it.value, it.headers))).collect()
    };
    own.header.base_offset == base_offset
        && shape(own) == shape(forwarded)
        && (own.bytes[HEADER_LEN..] == forwarded.bytes[HEADER_LEN..]
            || contents(own).is_some_and(|own| Some(own) == contents(forwarded)))
}

/// Compaction on either side may have removed records from the batch, and encoded the others anew.
fn is_same(own: &Batch, header: &BatchHeader, bytes: &[u8]) -> bool {
    // A marker that Kafka has emptied no longer says what it was. Each of Kafka's replicas empties it at its own time, so the
    // emptied one can be on either side.
    if let Some((own, theirs)) = own.header.marker().zip(header.marker())
        && [own.decided_at, theirs.decided_at].contains(&Marker::UNDECIDED)
    {
        return true;
    }
    if (own.header.base_offset, own.header.kind) != (header.base_offset, header.kind) {
        return false;
    }
    let records_in = |batch: &Bytes| Records::open(batch).into_iter().flatten().flatten();
    let mut theirs = records_in(&Bytes::copy_from_slice(bytes)).peekable();
    records_in(&own.bytes).all(|own| {
        while theirs.next_if(|other| other.offset < own.offset).is_some() {}
        theirs.peek().is_none_or(|other| other.offset > own.offset || *other == own)
    })
}

#[cfg(test)]
mod tests {
    use abreast_record::{BatchBuilder, Compression, ProducerEpoch, TransactionOutcome};

    use super::*;

    const IDS: ProducerIds = ProducerIds(ClusterId(u64::MAX - 7));
    const STABLE_END: Offset = Offset(1 << 62);

    fn batch(base: u64, values: &[&str], producer: Option<ProducerId>) -> Batch {
        let mut builder = BatchBuilder::with_capacity(100);
        values.iter().for_each(|value| builder.push(5, None, Some(value.as_bytes()), &[]));
        let stamp = producer.map(|id| ProducerEpoch { id, epoch: 0 }.at_sequence(0));
        let (header, mut bytes) = builder.finish_as(BatchKind::Plain, Compression::None, stamp);
        abreast_record::stamp(&mut bytes, Offset(base), LeaderEpoch(9));
        Batch { header: BatchHeader { base_offset: Offset(base), ..header }, bytes: bytes.freeze() }
    }

    fn convert(end: u64, fetched: &[u8], last_copied: Option<&Batch>) -> Result<Vec<BatchHeader>, Halt> {
        let mut converted = Converted::starting_at(Offset(end));
        converted.add(fetched.into(), STABLE_END, last_copied, IDS)?;
        assert!(converted.batches.iter().all(|(_, bytes)| BatchHeader::parse_checked(bytes).is_ok()));
        Ok(converted.batches.into_iter().map(|(header, _)| header).collect())
    }

    #[test]
    fn a_gap_of_any_size_is_filled_and_a_batch_that_is_cut_short_waits() {
        let far = 5_000_000_000;
        let fetched = [&batch(far, &["a", "b"], None).bytes[..], &batch(far + 2, &["c"], None).bytes[..62]].concat();
        let spans: Vec<_> = convert(3, &fetched, None)
            .unwrap()
            .iter()
            .map(|header| (header.base_offset.0, header.record_count))
            .collect();
        assert_eq!(spans, [(3, 0), (3 + MAX_SPAN, 0), (3 + 2 * MAX_SPAN, 0), (far, 2)]);
        let two_gaps = [1, 2].map(|step| batch(step * (MAX_ADVANCE - 1), &["a"], None).bytes).concat();
        assert!(matches!(convert(0, &two_gaps, None), Err(Halt::Unreadable(..))));
        assert_eq!(convert(STABLE_END.0 - 1, &batch(STABLE_END.0 - 1, &["a", "b"], None).bytes, None), Ok(Vec::new()));
    }

    #[test]
    fn abort_markers_take_only_offsets_that_the_source_lacks() {
        let mut converted = Converted::starting_at(Offset(3));
        converted.aborts = (0..5).map(|id| crate::replication::abort_marker(ProducerId(id), 0, -1)).collect();
        converted.add(batch(5, &["a"], None).bytes[..].into(), STABLE_END, None, IDS).unwrap();
        let kinds = converted.batches.iter().map(|(header, _)| (header.base_offset.0, header.marker().is_some()));
        assert_eq!(kinds.collect::<Vec<_>>(), [(3, true), (4, true), (5, false)]);
    }

    #[test]
    fn a_forwarded_batch_counts_as_copied_only_with_its_records_at_its_offset() {
        let forwarded = batch(0, &["a", "b"], None);
        let mut builder = BatchBuilder::with_capacity(100);
        ["a", "b"].iter().for_each(|value| builder.push(77, None, Some(value.as_bytes()), &[]));
        let (header, bytes) = builder.finish_as(BatchKind::Plain, Compression::Lz4, None);
        assert!(is_copy_of(&Batch { header, bytes: bytes.freeze() }, &forwarded, Offset(0)));
        assert!(is_copy_of(&batch(3, &["a", "b"], None), &forwarded, Offset(3)));
        for other in [batch(3, &["a", "x"], None), batch(2, &["a", "b"], None), batch(3, &["a"], None)] {
            assert!(!is_copy_of(&other, &forwarded, Offset(3)));
        }
    }

    #[test]
    fn a_source_that_has_other_records_at_the_end_of_the_copy_halts_it() {
        let own = batch(3, &["a", "b"], None);
        assert_eq!(convert(5, &own.bytes, Some(&own)), Ok(Vec::new()));
        for other in [batch(3, &["a", "x"], None), batch(4, &["b"], None), batch(4, &["b", "c"], None)] {
            assert_eq!(convert(5, &other.bytes, Some(&own)), Err(Halt::Diverged(Offset(5))));
        }
    }

    #[test]
    fn a_marker_that_is_emptied_on_only_one_side_is_the_same_marker() {
        let marker = |outcome, decided_at| {
            let producer = ProducerEpoch { id: ProducerId(7), epoch: 0 };
            let (header, bytes) = Marker { producer, outcome, coordinator_epoch: LeaderEpoch(0), decided_at }.encode();
            Batch { header, bytes: bytes.freeze() }
        };
        let commit = marker(TransactionOutcome::Commit, 5);
        let emptied = marker(TransactionOutcome::Abort, Marker::UNDECIDED);
        assert_eq!(convert(1, &emptied.bytes, Some(&commit)), Ok(Vec::new()));
        assert_eq!(convert(1, &commit.bytes, Some(&emptied)), Ok(Vec::new()));
        let abort = marker(TransactionOutcome::Abort, 5);
        assert_eq!(convert(1, &abort.bytes, Some(&commit)), Err(Halt::Diverged(Offset(1))));
    }

    #[test]
    fn an_old_format_and_damage_halt_the_copy() {
        let changed = |at: usize, byte| {
            let mut bytes = batch(0, &["a"], None).bytes.to_vec();
            bytes[at] = byte;
            convert(0, &bytes, None)
        };
        assert_eq!(changed(16, 1), Err(Halt::OldFormat(Offset(0), 1)));
        assert!(matches!(changed(HEADER_LEN + 3, 0xff), Err(Halt::Unreadable(..))));
    }

    #[test]
    fn only_a_forwarded_producer_has_an_id_of_this_cluster() {
        let own = ProducerId(1 << 36);
        let id_here = |id| convert(0, &batch(0, &["a"], Some(id)).bytes, None).unwrap()[0].producer.unwrap().id;
        assert_eq!((id_here(IDS.at_source(own)), id_here(own)), (own, ProducerId(own.0 | COPIED_PRODUCER)));
        assert!(
            id_here(ProducerIds(ClusterId(3)).at_source(own)) != own && i64::try_from(IDS.at_source(own).0).is_ok()
        );
    }
}
