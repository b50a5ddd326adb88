//! The steps that every record takes, one at a time: appending to a log, reading it back, and framing.

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use abreast_net::api::{Acks, Produce};
use abreast_net::frame::{Decoder, Limits, OutgoingFrame};
use abreast_record::{
    BatchBuilder, BatchHeader, Compression, LeaderEpoch, Offset, PartitionId, TopicId, check_produced, stamp,
};
use abreast_storage::disk::{self, Engine};
use abreast_storage::{Batch, Log, Report, Store, StoreLimits};
use bytes::{Bytes, BytesMut};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tokio::sync::watch;

const PARTITION: PartitionId = PartitionId { topic: TopicId(1), index: 0 };
const RECORD: usize = 1024;
/// Records in a batch.
const COUNTS: [u64; 2] = [16, 256];
const FETCH: usize = 1 << 20;
const BACKLOG_BATCHES: u64 = 64;

fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

fn encode(values: &[u8]) -> BytesMut {
    let mut builder = BatchBuilder::with_capacity(values.len() + values.len() / 16);
    values.chunks(RECORD).for_each(|value| builder.push(1, None, Some(value), &[]));
    builder.finish(Compression::None, None)
}

fn batch_of(count: u64) -> BytesMut {
    encode(&random(count as usize * RECORD))
}

/// A log on the real disk.
struct Opened {
    store: std::rc::Rc<Store>,
    log: Log,
    written: watch::Receiver<Offset>,
}

impl Opened {
    fn with<T>(work: impl AsyncFnOnce(&mut Opened) -> T) -> T {
        let root = tempfile::tempdir_in(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap();
        let run = disk::run(Engine::IoUring, async |disk, _| {
            let store = Store::new(disk, root.path(), StoreLimits::default());
            let (progress, written) = watch::channel(Offset(0));
            let report = move |report| match report {
                Report::Progress(now) => drop(progress.send_replace(now.written)),
                trouble => panic!("{trouble:?}"),
            };
            let (log, _) = Log::open(&store, PARTITION, report).await.unwrap();
            log.cache_tail(true);
            let mut opened = Opened { store, log, written };
            let outcome = work(&mut opened).await;
            opened.log.remove().await.unwrap();
            outcome
        });
        run.unwrap()
    }

    /// Appends copies of `batch` to the empty log, and returns its end once they are written.
    async fn fill(&mut self, batch: &BytesMut, copies: u64) -> Offset {
        let mut end = Offset(0);
        for _ in 0..copies {
            let mut bytes = batch.clone();
            stamp(&mut bytes, end, LeaderEpoch(1));
            let header = BatchHeader::parse(&bytes).unwrap();
            end = header.end_offset();
            self.store.wait_for_write_capacity().await;
            self.log.append(Batch { header, bytes: bytes.freeze() });
        }
        *self.written.wait_for(|&written| written == end).await.unwrap()
    }
}

fn append(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("append");
    for count in COUNTS {
        let (values, mut batch) = (random(count as usize * RECORD), batch_of(count));
        group.throughput(Throughput::Bytes(batch.len() as u64));
        group.bench_function(BenchmarkId::new("encode", count), |bencher| bencher.iter(|| encode(black_box(&values))));
        group.bench_function(BenchmarkId::new("check", count), |bencher| {
            bencher.iter(|| check_produced(black_box(&mut batch)).unwrap())
        });
        group.bench_function(BenchmarkId::new("write", count), |bencher| {
            bencher.iter_custom(|copies| {
                Opened::with(async |opened| {
                    let start = Instant::now();
                    opened.fill(&batch, copies).await;
                    start.elapsed()
                })
            })
        });
    }
}

fn read(criterion: &mut Criterion) {
    let (mut group, batch) = (criterion.benchmark_group("read"), batch_of(256));
    let per_fetch = FETCH / batch.len();
    group.throughput(Throughput::Bytes((per_fetch * batch.len()) as u64));
    for (name, from_files) in [("tail", false), ("files", true)] {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|fetches| {
                Opened::with(async |opened| {
                    let (end, start) = (opened.fill(&batch, BACKLOG_BATCHES).await, Instant::now());
                    for fetch in 0..fetches {
                        let offsets = Offset(fetch % (BACKLOG_BATCHES - per_fetch as u64) * 256)..end;
                        let batches = match from_files {
                            true => opened.log.read_stored(offsets, FETCH).await.unwrap(),
                            false => opened.log.read_cached(offsets, FETCH).unwrap(),
                        };
                        assert_eq!(black_box(batches).len(), per_fetch);
                    }
                    start.elapsed()
                })
            })
        });
    }
}

fn framing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("framing");
    let request = Produce { partition: PARTITION, acks: Acks::All, timeout: 30_000 };
    let payload = batch_of(256).freeze();
    let frame = || OutgoingFrame::new(black_box(&request), vec![payload.clone()]).with_id(1);
    group.bench_function("encode", |bencher| bencher.iter(frame));

    let wire: Bytes = frame().into_parts().flatten().collect();
    group.throughput(Throughput::Bytes(wire.len() as u64));
    // What one packet carries, on an ordinary network and on loopback.
    for packet in [1400, 65_000] {
        let mut decoder = Decoder::new(Limits::REQUEST);
        group.bench_function(BenchmarkId::new("decode", packet), |bencher| {
            bencher.iter(|| {
                let mut packets = wire.chunks(packet).map(|chunk| wire.slice_ref(chunk));
                let frame = packets.find_map(|mut chunk| decoder.feed(&mut chunk).unwrap()).unwrap();
                frame.decode::<Produce>().unwrap()
            })
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = append, read, framing
}
criterion_main!(benches);
