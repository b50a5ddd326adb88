use std::io::Read;
use std::path::PathBuf;

use futures_util::TryStreamExt;

use crate::harness::*;

const TOTAL: usize = 1 << 30;
const PARTITIONS: u32 = 4;
const RECORD_LEN: u64 = 48 << 10;

/// Pieces of this machine's own files. A machine with too few is read more than once.
fn real_data() -> impl Iterator<Item = Vec<u8>> {
    let (mut pending, mut file): (Vec<PathBuf>, Option<std::fs::File>) = (Vec::new(), None);
    std::iter::from_fn(move || {
        loop {
            let mut piece = Vec::new();
            if file.as_ref().is_some_and(|file| file.take(RECORD_LEN).read_to_end(&mut piece).is_ok_and(|len| len > 0))
            {
                return Some(piece);
            }
            let path = pending.pop().unwrap_or_else(|| "/usr/lib".into());
            let kind = path.symlink_metadata().ok().map(|metadata| metadata.file_type());
            file = kind.filter(|kind| kind.is_file()).and_then(|_| std::fs::File::open(&path).ok());
            if kind.is_some_and(|kind| kind.is_dir()) {
                pending.extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
            }
        }
    })
}

async fn assert_holds(cluster: &Cluster, sent: &[Vec<u32>]) {
    let mut consumer = cluster.client.consumer("files").start(Position::Beginning).until_end().build().await.unwrap();
    let mut found = vec![Vec::new(); sent.len()];
    while let Some(record) = consumer.try_next().await.unwrap() {
        assert_eq!(record.offset.0 as usize, found[record.partition as usize].len());
        found[record.partition as usize].push(abreast_record::crc32c(&record.value.unwrap()));
    }
    assert!(found == sent, "the records differ from those that were acked");
}

#[tokio::test]
async fn a_gibibyte_of_real_files_outlives_its_leader_and_then_the_whole_cluster() {
    let mut cluster = nodes(3).start().await;
    let topic = NewTopic::new("files").partitions(PARTITIONS).replication_factor(3);
    cluster.admin.create_topic(topic.set("min.insync.replicas", 2).set("segment.bytes", 100 << 20)).await.unwrap();

    let producer = cluster.client.producer().build();
    let (mut sent, mut deliveries, mut total) = (vec![Vec::new(); PARTITIONS as usize], Vec::new(), 0);
    for (piece, partition) in real_data().zip((0..PARTITIONS).cycle()) {
        if total >= TOTAL {
            break;
        }
        if total < TOTAL / 2 && total + piece.len() >= TOTAL / 2 {
            cluster.kill([1]);
        }
        total += piece.len();
        let offset = Offset(sent[partition as usize].len() as u64);
        sent[partition as usize].push(abreast_record::crc32c(&piece));
        deliveries.push((offset, producer.send("files", Record::new(piece).partition(partition)).await.unwrap()));
    }
    for (offset, delivery) in deliveries {
        assert_eq!(delivery.await.unwrap().offset, Some(offset));
    }
    assert_holds(&cluster, &sent).await;

    cluster.kill([2, 3]);
    cluster.start([1, 2, 3]).await;
    cluster.until_level("files").await;
    assert_holds(&cluster, &sent).await;
    for index in 0..PARTITIONS {
        cluster.until_identical([1, 2, 3], &format!("1-{index}")).await;
    }
}
