//! Tests of encoding, validating, decoding and filtering record batches.

use abreast_record::*;
use bytes::{Bytes, BytesMut};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

fn blob() -> impl Strategy<Value = Option<Bytes>> {
    option::of(vec(0..4u8, 0..400).prop_map(Bytes::from))
}

fn records() -> impl Strategy<Value = Vec<Record>> {
    let header = (".{0,8}", blob()).prop_map(|(name, value)| Header::new(name, value));
    vec((any::<i64>(), blob(), blob(), vec(header, 0..3)), 1..20).prop_map(|all| {
        let numbered = all.into_iter().zip(70..);
        numbered
            .map(|((timestamp, key, value, headers), at)| Record { offset: Offset(at), timestamp, key, value, headers })
            .collect()
    })
}

fn encode(records: &[Record], codec: Compression) -> BytesMut {
    let mut builder = BatchBuilder::with_capacity(0);
    for record in records {
        let key = record.key.as_deref();
        let value = record.value.as_deref();
        let max_size = builder.size() + BatchBuilder::max_record_len(key, value, &record.headers);
        builder.push(record.timestamp, key, value, &record.headers);
        assert!(builder.size() <= max_size);
        assert!(builder.count() > 1 || builder.size() == BatchBuilder::single_record_batch_len(max_size - HEADER_LEN));
    }
    builder.finish(codec, None)
}

fn decode(batch: BytesMut) -> Result<Vec<Record>, BatchError> {
    Records::open(&batch.freeze())?.collect()
}

fn one_value(value: &[u8]) -> BytesMut {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(5, None, Some(value), &[]);
    builder.finish(Compression::None, None)
}

fn with_body(like: &[u8], compression: Compression, body: &[u8]) -> BytesMut {
    let mut batch = BytesMut::from(&like[..HEADER_LEN]);
    batch.extend_from_slice(body);
    BatchHeader { len: batch.len(), compression, ..BatchHeader::parse(like).unwrap() }.write(&mut batch);
    batch
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn records_come_back_as_written(records in records(), codec in 0..5usize) {
        let mut batch = encode(&records, CODECS[codec]);
        let header = check_produced(&mut batch).unwrap();
        assert_eq!(header.max_timestamp, records.iter().map(|record| record.timestamp).max().unwrap());
        stamp(&mut batch, Offset(70), LeaderEpoch(3));
        assert_eq!(BatchHeader::parse_checked(&batch).unwrap().leader_epoch, LeaderEpoch(3));
        assert_eq!(decode(batch).unwrap(), records);
    }

    #[test]
    fn a_flipped_bit_after_the_stamp_is_noticed(records in records(), at: prop::sample::Index, bit in 0..8u8) {
        let mut batch = encode(&records, Compression::None);
        let at = 16 + at.index(batch.len() - 16);
        batch[at] ^= 1u8 << bit;
        assert!(check_produced(&mut batch).is_err());
    }

    #[test]
    fn a_truncated_batch_is_refused(records in records(), at: prop::sample::Index) {
        let mut batch = encode(&records, Compression::None);
        batch.truncate(at.index(batch.len()));
        let result = check_produced(&mut batch);
        assert!(matches!(result, Err(BatchError::Incomplete { .. })));
    }

    #[test]
    fn what_a_node_accepts_a_consumer_can_read(
        records in records(), codec in 0..5usize, damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let good = encode(&records, CODECS[codec]);
        let mut body = good[HEADER_LEN..].to_vec();
        for (at, byte) in damage {
            *at.get_mut(&mut body) = byte;
        }
        let mut batch = with_body(&good, BatchHeader::parse(&good).unwrap().compression, &body);
        let accepted = check_produced(&mut batch).is_ok();
        let read = decode(batch);
        assert!(!accepted || read.unwrap().len() == records.len());
    }

    #[test]
    fn validation_gives_the_same_result_with_and_without_compression(
        records in records(), damage in vec(any::<(prop::sample::Index, u8)>(), 0..3),
    ) {
        let good = encode(&records, Compression::None);
        let mut body = good[HEADER_LEN..].to_vec();
        for (at, byte) in damage {
            *at.get_mut(&mut body) = byte;
        }
        let packed = zstd::bulk::compress(&body, 1).unwrap();
        let [plain, streamed] = [(Compression::None, body), (Compression::Zstd, packed)].map(|(codec, body)| {
            let checked = check_within(&mut with_body(&good, codec, &body), MAX_EXPANDED_LEN).ok();
            checked.map(|checked| (checked.header.max_timestamp, checked.keyless))
        });
        assert_eq!(plain, streamed);
    }

    #[test]
    fn a_header_that_misstates_the_timestamps_is_corrected(
        records in records(), codec in 0..5usize, max_timestamp in -1..3i64, append_time: bool,
    ) {
        let good = encode(&records, CODECS[codec]);
        let header = BatchHeader::parse(&good).unwrap();
        let mut batch = good.clone();
        BatchHeader { max_timestamp, append_time, ..header }.write(&mut batch);
        let checked = check_within(&mut batch, MAX_EXPANDED_LEN);
        if append_time && max_timestamp == -1 {
            assert_eq!(checked, Err(BatchError::AppendTime));
        } else {
            let keyless = records.iter().any(|record| record.key.is_none());
            assert_eq!((checked.map(|it| (it.header, it.keyless)), batch), (Ok((header, keyless)), good));
        }
    }

    #[test]
    fn a_filtered_batch_keeps_its_offsets_and_codec_and_the_chosen_records(
        mut records in records(), codec in 0..5usize, chosen: u32,
    ) {
        let mut batch = encode(&records, CODECS[codec]);
        stamp(&mut batch, Offset(70), LeaderEpoch(3));
        let before = BatchHeader::parse(&batch).unwrap();
        let batch = batch.freeze();
        let is_chosen = |offset: Offset| chosen >> (offset.0 - 70) & 1 == 1;
        let filtered = Records::open(&batch).unwrap().retain(|entry| is_chosen(entry.offset)).unwrap();
        let (header, bytes) = filtered.unwrap_or((before, batch));
        records.retain(|record| is_chosen(record.offset));
        assert_eq!(BatchHeader::parse_checked(&bytes), Ok(header));
        assert_eq!((header.base_offset, header.span, header.leader_epoch), (Offset(70), before.span, LeaderEpoch(3)));
        assert_eq!(header.max_timestamp, records.iter().map(|record| record.timestamp).max().unwrap_or(-1));
        assert!(records.is_empty() || header.compression == before.compression);
        assert_eq!(decode(bytes.into()).unwrap(), records);
    }
}

#[test]
fn a_record_has_kafkas_layout() {
    let batch = one_value(b"hi");
    assert_eq!(&batch[8..17], [0, 0, 0, 58, 255, 255, 255, 255, 2]);
    assert_eq!(&batch[HEADER_LEN..], [16, 0, 0, 0, 1, 4, b'h', b'i', 0]);
}

#[test]
fn every_codec_is_used_when_it_shrinks_the_records() {
    let records = decode(one_value(&[7; 5000])).unwrap();
    for codec in CODECS {
        assert_eq!(BatchHeader::parse(&encode(&records, codec)).unwrap().compression, codec);
    }
}

#[test]
fn snappy_in_javas_framing_is_read() {
    let plain = one_value(b"split over two blocks");
    let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    for part in plain[HEADER_LEN..].chunks(15) {
        let block = snap::raw::Encoder::new().compress_vec(part).unwrap();
        framed.extend((block.len() as u32).to_be_bytes());
        framed.extend(block);
    }
    assert_eq!(decode(with_body(&plain, Compression::Snappy, &framed)), decode(plain));
}

#[test]
fn a_batch_that_expands_without_bound_is_refused() {
    let large = decode(one_value(&vec![0; 100_000])).unwrap();
    for codec in &CODECS[1..] {
        assert_eq!(check_within(&mut encode(&large, *codec), 100_000), Err(BatchError::ExpandsTooFar));
        assert!(check_within(&mut encode(&large, *codec), 100_020).is_ok());
    }
    let bomb = zstd::bulk::compress(&one_value(&vec![0; MAX_EXPANDED_LEN])[HEADER_LEN..], 1).unwrap();
    let mut batch = with_body(&one_value(b""), Compression::Zstd, &bomb);
    assert_eq!(check_produced(&mut batch), Err(BatchError::ExpandsTooFar));
    assert_eq!(decode(batch), Err(BatchError::ExpandsTooFar));
}

#[test]
fn a_zstd_window_over_32_mib_is_refused() {
    let plain = one_value(b"small");
    let accepted = [25, 26].map(|window_log| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(window_log).unwrap();
        std::io::Write::write_all(&mut encoder, &plain[HEADER_LEN..]).unwrap();
        check_produced(&mut with_body(&plain, Compression::Zstd, &encoder.finish().unwrap())).is_ok()
    });
    assert_eq!(accepted, [true, false]);
}
