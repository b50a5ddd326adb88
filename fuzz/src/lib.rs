//! What each fuzz target does with its input. Any panic is a finding.

use std::path::Path;
use std::rc::Rc;

use abreast_net::frame::{Decoder, Frame, Limits, PREFIX_LEN};
use abreast_net::{admin, api, groups, hello, level, peer};
use abreast_record::{BatchBuilder, BatchHeader, Compression, LeaderEpoch, Offset, PartitionId, Records, TopicId};
use abreast_storage::disk::FaultyDisk;
use abreast_storage::{Batch, Log, LogConfig, RecoveredLog, Store, StoreLimits};
use bytes::{Bytes, BytesMut};

/// Reads the input as a batch, and again as the records of a batch whose header and CRC are right.
pub fn batch(input: &[u8]) {
    read_batch(Bytes::copy_from_slice(input));
    let [codec, count, records @ ..] = input else { return };
    let codecs = [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
    let (model, span) = (sample(0), u32::from(count % 4) + 1);
    let mut bytes = BytesMut::from(&model.bytes[..abreast_record::HEADER_LEN]);
    bytes.extend_from_slice(records);
    let compression = codecs[usize::from(*codec) % codecs.len()];
    BatchHeader { len: bytes.len(), compression, span, record_count: span, ..model.header }.write(&mut bytes);
    read_batch(bytes.freeze());
}

fn read_batch(bytes: Bytes) {
    abreast_record::batches(&bytes).for_each(drop);
    let read = Records::open(&bytes).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    if let Ok(records) = Records::open(&bytes)
        && let Ok(Some((header, thinned))) = records.retain(|entry| entry.offset.0 % 2 == 0)
    {
        let left = Records::open(&thinned).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        assert_eq!(left.map(|left| left.len()), Ok(header.record_count as usize), "compaction spoils a batch");
    }
    if let Ok(header) = abreast_record::check_produced(&mut bytes.to_vec()) {
        assert_eq!(
            read.map(|records| records.len()),
            Ok(header.record_count as usize),
            "a node accepts what a consumer cannot read"
        );
    }
}

/// Reads the input as a stream of frames, and again as the header of each kind of message.
pub fn frame(input: &[u8]) {
    read_frames(input);
    let [kind, header @ ..] = input else { return };
    let prefix = [&(header.len() as u32).to_be_bytes()[..], &[0; 4], &[0, *kind, 0, 1], &[0; PREFIX_LEN - 12]];
    read_frames(&[&prefix.concat(), header].concat());
}

fn read_frames(input: &[u8]) {
    let mut decoder = Decoder::new(Limits::REQUEST);
    for mut chunk in input.chunks(37).map(Bytes::copy_from_slice) {
        while !chunk.is_empty() {
            match decoder.feed(&mut chunk) {
                Ok(frame) => frame.iter().for_each(read_message),
                Err(_) => return,
            }
        }
    }
}

fn read_message(frame: &Frame) {
    macro_rules! read_as {
        ($($message:ty),*) => { $(let _ = frame.decode::<$message>();)* };
    }
    read_as!(hello::Hello, hello::HelloReply, peer::FromFollower, peer::FromLeader);
    read_as!(level::GetRelease, level::Release, level::GetReleases, level::Releases, level::RaiseLevel);
    read_as!(api::GetMetadata, api::Metadata, api::Produce, api::Produced, api::Fetch, api::Fetched, api::FindOffset);
    read_as!(
        api::GetLogStates,
        api::LogStates,
        admin::Administer,
        admin::GetHealth,
        admin::Health,
        admin::Acls,
        admin::Moves,
        hello::LoginStep,
        hello::LoginReply,
        api::GetEvents,
        api::Events,
        api::GetChecksum,
        api::NodeStatus,
        api::DeleteRecords,
        api::FoundOffset
    );
    read_as!(groups::JoinGroup, groups::SyncGroup, groups::LeaveGroup, groups::CommitOffsets, groups::FetchOffsets);
}

/// Reads the input as one of Kafka's requests, and again as the body of one whose key and version are likely served.
pub fn kafka(input: &[u8]) {
    let _ = abreast::kafka::check_request(input);
    let [key, version, body @ ..] = input else { return };
    let _ = abreast::kafka::check_request(&[&[0, key % 80, 0, version % 17, 0, 0, 0, 0, 0, 0], body].concat());
}

fn sample(number: u64) -> Batch {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(number as i64, None, Some(&[number as u8; 40]), &[]);
    let mut bytes = builder.finish(Compression::None, None);
    abreast_record::stamp(&mut bytes, Offset(number), LeaderEpoch(1));
    Batch { header: BatchHeader::parse(&bytes).expect("it was just built"), bytes: bytes.freeze() }
}

async fn open(disk: &FaultyDisk) -> Option<(Log, RecoveredLog)> {
    let store = Store::new(Rc::new(disk.clone()), Path::new("/"), StoreLimits::default());
    Log::open(&store, PartitionId { topic: TopicId(1), index: 0 }, drop).await.ok()
}

/// Takes the input as edits to the files of a small log, five bytes each. Whatever the log then serves must be a
/// record that was written at that offset.
pub fn recovery(input: &[u8]) {
    const RECORDS: u64 = 12;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .expect("it needs no I/O");
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let disk = FaultyDisk::default();
        let (log, _) = open(&disk).await.expect("a blank disk opens");
        log.configure(LogConfig { segment_bytes: 500, index_interval_bytes: 100, ..LogConfig::default() });
        (0..RECORDS).for_each(|number| log.append(sample(number)));
        log.close().await.expect("the disk is sound");

        let files = [".log", ".index", "checkpoint", "summary"].map(|ending| disk.files(ending)).concat();
        let mut touched = Vec::new();
        for &[file, action, high, low, byte] in input.as_chunks().0 {
            let path = &files[usize::from(file) % files.len()];
            touched.push(path);
            disk.tamper(path, |bytes| {
                let at = usize::from(u16::from_be_bytes([high, low])) % (bytes.len() + 1);
                match (action % 8, bytes.get_mut(at)) {
                    (0, _) => bytes.truncate(at),
                    (1, _) => bytes.extend_from_within(at..bytes.len().min(at + 256)),
                    (2, _) | (_, None) => bytes.insert(at, byte),
                    (_, Some(old)) => *old = byte,
                }
            });
        }
        let (log, recovered) = open(&disk).await.expect("damage is reported, and is no reason not to open");
        let knows_its_end =
            ["checkpoint", "summary"].iter().any(|name| !touched.iter().any(|path| path.ends_with(name)));
        assert!(recovered.log_metadata.end <= Offset(RECORDS));
        assert!(
            recovered.log_metadata.end == Offset(RECORDS) || recovered.damage.is_some() || !knows_its_end,
            "synced records were cut in silence"
        );
        for offset in recovered.log_metadata.start.0..recovered.log_metadata.end.0 {
            for batch in log.read(Offset(offset)..recovered.log_metadata.end, 1).await.unwrap_or_default() {
                let expected = sample(offset);
                // With the summary lost as well, nothing on one disk can vouch for a batch's leader epoch.
                assert_eq!((batch.header.base_offset, &batch.bytes[16..]), (Offset(offset), &expected.bytes[16..]));
            }
            let _ = log.find_timestamp(offset as i64, recovered.log_metadata.end).await;
        }
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_target_survives_random_input() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..1500 {
            let largest = if random.bool() { 3 } else { 255 };
            let input: Vec<u8> = (0..random.usize(..60)).map(|_| random.u8(..=largest)).collect();
            [super::batch, super::frame, super::kafka, super::recovery].into_iter().for_each(|target| target(&input));
        }
    }
}
