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
        let (key, value) = (record.key.as_deref(), record.value.as_deref());
        let most = builder.size() + BatchBuilder::room_for(key, value, &record.headers);
        builder.push(record.timestamp, key, value, &record.headers);
        assert!(builder.size() <= most);
        assert!(builder.count() > 1 || builder.size() == BatchBuilder::len_alone(most - HEADER_LEN));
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
        let header = check_produced(&batch).unwrap();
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
        assert!(check_produced(&batch).is_err());
    }

    #[test]
    fn a_batch_cut_short_is_refused(records in records(), at: prop::sample::Index) {
        let batch = encode(&records, Compression::None);
        let result = check_produced(&batch[..at.index(batch.len())]);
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
        let batch = with_body(&good, BatchHeader::parse(&good).unwrap().compression, &body);
        let accepted = check_produced(&batch).is_ok();
        let read = decode(batch);
        assert!(!accepted || read.unwrap().len() == records.len());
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
    let bomb = zstd::bulk::compress(&vec![0; MAX_EXPANDED_LEN + 1], 1).unwrap();
    let batch = with_body(&one_value(b""), Compression::Zstd, &bomb);
    assert_eq!(check_produced(&batch), Err(BatchError::ExpandsTooFar));
}
