//! Tests that frames survive any chunking, and that damaged or oversized frames are refused.

use abreast_net::api::*;
use abreast_net::frame::*;
use abreast_net::peer::*;
use abreast_net::{ErrorCode, NetError, Refusal};
use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn bytes_of(frame: OutgoingFrame) -> Vec<u8> {
    frame.into_parts().flatten().collect()
}

fn decode_all(wire: &[u8], chunk_len: usize) -> Result<Vec<Frame>, NetError> {
    let mut decoder = Decoder::new(Limits::REQUEST);
    let mut frames = Vec::new();
    for chunk in wire.chunks(chunk_len) {
        let mut chunk = Bytes::copy_from_slice(chunk);
        while !chunk.is_empty() {
            frames.extend(decoder.feed(&mut chunk)?);
        }
    }
    Ok(frames)
}

fn request() -> impl Strategy<Value = GetMetadata> {
    (proptest::option::of(vec(".{0,20}", 0..4)), any::<u64>(), any::<u32>())
        .prop_map(|(topics, min_version, max_wait)| GetMetadata { topics, min_version, max_wait })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn frames_survive_any_chunking(sent in vec((request(), vec(any::<u8>(), 0..200), any::<u32>()), 0..6), chunk_len in 1..300usize) {
        let encode = |(message, payload, id): &(GetMetadata, Vec<u8>, u32)| {
            bytes_of(OutgoingFrame::new(message, payload.chunks(70).map(Bytes::copy_from_slice).collect()).with_id(*id))
        };
        let frames = decode_all(&sent.iter().flat_map(encode).collect::<Vec<_>>(), chunk_len).unwrap();
        let received: Vec<_> = frames.iter().map(|frame| (frame.decode().unwrap(), frame.payload.to_vec(), frame.id)).collect();
        assert_eq!(received, sent);
    }

    #[test]
    fn a_damaged_header_is_refused_or_is_a_valid_message(message in request(), damage in vec(any::<(prop::sample::Index, u8)>(), 1..6)) {
        let mut wire = bytes_of(OutgoingFrame::of(&message));
        for (at, byte) in damage {
            *at.get_mut(&mut wire[PREFIX_LEN..]) = byte;
        }
        match decode_all(&wire, 64).unwrap()[0].decode::<GetMetadata>() {
            Ok(read) => assert_eq!(decode_all(&bytes_of(OutgoingFrame::of(&read)), 64).unwrap()[0].decode(), Ok(read)),
            Err(error) => assert!(matches!(error, NetError::Malformed(_))),
        }
    }
}

#[test]
fn an_oversized_frame_is_refused_from_its_prefix_alone() {
    let mut prefix = [0; PREFIX_LEN];
    prefix[4..8].fill(0xff);
    assert!(matches!(decode_all(&prefix, 16), Err(NetError::Oversized { part: "payload", .. })));
}

#[test]
fn a_refusal_or_an_unexpected_kind_becomes_the_error() {
    let refusal = Refusal::new(ErrorCode::InvalidTopic, "no");
    let frame = &decode_all(&bytes_of(OutgoingFrame::of(&refusal)), 5).unwrap()[0];
    assert_eq!(frame.decode::<Metadata>(), Err(refusal.into()));
    let frame = &decode_all(&bytes_of(OutgoingFrame::of(&FromFollower(Vec::new()))), 5).unwrap()[0];
    assert!(
        matches!(frame.decode::<FromLeader>(), Err(NetError::Refused(why)) if why.code() == ErrorCode::UnsupportedVersion)
    );
}
