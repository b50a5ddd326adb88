use abreast::kafka::{DecodeError, check_request};
use abreast_record::BatchHeader;

use super::*;

/// The default `kafka.memory.bytes` and tail cache, the decoders' worst case, and the program itself.
const MEMORY_CAP_KIB: u64 = 400 << 10;

fn assert_serves_within_the_cap(cluster: &Cluster) {
    let (mut wire, value) = (Wire::to(cluster, 1), vec![7; 500_000]);
    let written = wire.write("t", 0, batch(&value, None));
    assert_eq!(written.error_code, 0);
    let read = wire.ask(12, &fetch("t", [written.base_offset]));
    assert!(values(&read.responses[0].partitions[0].records) == [value]);
    assert_eq!(wire.ask(12, &MetadataRequest::default().with_topics(None)).topics.len(), 1);

    let status = std::fs::read_to_string(format!("/proc/{}/status", cluster.nodes.pid(NodeId(1)).unwrap())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak.trim().trim_end_matches(" kB").parse::<u64>().unwrap() < MEMORY_CAP_KIB, "{peak}");
}

fn allow_many_sockets() {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard)).unwrap();
}

#[tokio::test]
async fn what_is_not_a_request_ends_only_its_own_connection() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let header =
        |key: i16, version: i16| [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0, 0, 0, 1, 0, 0]].concat();
    let mut bystander = Wire::to(&cluster, 1);
    for greeting in [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
        vec![0x16, 0x03, 0x01, 0x02, 0x00, 0x01, 0x00, 0x01, 0xfc, 0x03, 0x03],
        vec![0x7f, 0xff, 0xff, 0xff],
        vec![0xff; 4],
        framed(&[]),
        framed(&header(999, 0)),
        framed(&header(3, 99)),
        framed(&header(3, -1)),
        // Metadata for two billion topics, in both forms, and for one whose name is longer than the request.
        framed(&[&header(3, 1)[..], &[0x7f, 0xff, 0xff, 0xff]].concat()),
        framed(&[&header(3, 9)[..], &[0, 0xff, 0xff, 0xff, 0xff, 0x07]].concat()),
        framed(&[&header(3, 1)[..], &[0, 0, 0, 1, 0x7f, 0xff]].concat()),
        framed(&[&header(3, 1)[..], &300_000u32.to_be_bytes(), &[0; 600_000]].concat()),
    ] {
        let mut wire = Wire::to(&cluster, 1);
        wire.0.write_all(&greeting).unwrap();
        wire.until_closed();
    }
    let whole = frame(11, &produce("t", 0, batch(b"half sent", None)));
    for len in 0..whole.len() {
        Wire::to(&cluster, 1).0.write_all(&whole[..len]).unwrap();
    }
    assert_eq!(bystander.write("t", 0, batch(b"first", None)).base_offset, 0);
    assert_serves_within_the_cap(&cluster);
}

#[test]
fn no_part_of_a_request_passes_for_the_whole() {
    let (write, read) = (produce("t", 0, batch(b"value", None)), fetch("t", [0, 1]));
    for whole in [frame(3, &write), frame(11, &write), frame(4, &read), frame(12, &read)] {
        assert_eq!(check_request(&whole[4..]), Ok(()));
        assert!((4..whole.len()).all(|len| matches!(check_request(&whole[4..len]), Err(DecodeError::Malformed(_)))));
    }
}

#[tokio::test]
async fn compression_bombs_and_lying_counts_are_refused() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let mut wires = Vec::new();
    for codec in [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd] {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(0, None, Some(&vec![0; 70 << 20]), &[]);
        let bomb = builder.finish(codec, None).freeze();
        let mut lying = batch(b"one", None).to_vec();
        let header = BatchHeader::parse(&lying).unwrap();
        BatchHeader { span: i32::MAX as u32, record_count: i32::MAX as u32, ..header }.write(&mut lying);
        for batch in std::iter::repeat_n(bomb, 8).chain([lying.into()]) {
            wires.push(Wire::to(&cluster, 1));
            wires.last_mut().unwrap().send(11, &produce("t", 0, batch));
        }
    }
    for mut wire in wires {
        let response: ProduceResponse = wire.receive(11);
        assert_eq!(response.responses[0].partition_responses[0].error_code, ErrorCode::InvalidRecord.number());
    }
    assert_serves_within_the_cap(&cluster);
}

#[tokio::test]
async fn a_thousand_connections_that_idle_or_stop_halfway_keep_nobody_out() {
    allow_many_sockets();
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let mut idle: Vec<_> = (0..1000).map(|_| Wire::to(&cluster, 1)).collect();
    let beginning = [&(90u32 << 20).to_be_bytes()[..], &[0; 40_000]].concat();
    let halfway = (0..1000).map(|_| Wire::to(&cluster, 1)).inspect(|wire| (&wire.0).write_all(&beginning).unwrap());
    let _halfway: Vec<_> = halfway.collect();
    assert_serves_within_the_cap(&cluster);
    assert!(idle.iter_mut().all(|wire| wire.ask(0, &ApiVersionsRequest::default()).error_code == 0));
}

#[tokio::test]
async fn a_thousand_connections_that_never_read_keep_nobody_out() {
    allow_many_sockets();
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let mut wire = Wire::to(&cluster, 1);
    (0..50).for_each(|_| assert_eq!(wire.write("t", 0, batch(&[1; 1_000_000], None)).error_code, 0));
    let requests = frame(12, &fetch("t", [0])).repeat(20);
    let deaf = (0..1000).map(|_| Wire::to(&cluster, 1)).inspect(|wire| (&wire.0).write_all(&requests).unwrap());
    let deaf: Vec<_> = deaf.collect();
    assert_serves_within_the_cap(&cluster);
    // Each has been sent something, or been hung up on.
    deaf.iter().for_each(|wire| {
        assert!(wire.0.peek(&mut [0]).err().is_none_or(|it| it.kind() == std::io::ErrorKind::ConnectionReset))
    });
    assert_serves_within_the_cap(&cluster);
}

#[tokio::test]
async fn connections_past_the_limit_are_refused_and_idle_ones_are_closed() {
    let cluster = nodes(1).set(("max.connections", "1")).start().await;
    let mut first = Wire::to(&cluster, 1);
    assert_eq!(first.ask(0, &ApiVersionsRequest::default()).error_code, 0);
    Wire::to(&cluster, 1).until_closed();
    eventually(async || holds(cluster.log(1), |log| log.contains("raise max.connections"))).await;

    let cluster = nodes(1).set(("connections.max.idle.ms", "100")).start().await;
    Wire::to(&cluster, 1).until_closed();
}

#[tokio::test]
async fn requests_that_are_short_to_send_and_long_to_answer_stay_within_the_cap() {
    // Each shard may go past its share by one Produce request and one other, and the cap allows that for one shard.
    let cluster = nodes(1).set(ONE_SHARD).start().await;
    cluster.topic("t", [1], &[]).await;
    let long_name = TopicName("n".repeat(32_000).into());
    let partitions = elect_leaders_request::TopicPartitions::default().with_topic(long_name.clone());
    let elect =
        ElectLeadersRequest::default().with_topic_partitions(Some(vec![partitions.with_partitions(vec![0; 100_000])]));
    let asked = vec![list_offsets_request::ListOffsetsPartition::default(); 100_000];
    let topic = list_offsets_request::ListOffsetsTopic::default().with_name(long_name).with_partitions(asked);
    let mut nothing = produce("t", 0, Bytes::new());
    nothing.topic_data[0].partition_data = vec![PartitionProduceData::default(); 100_000];
    let requests =
        [frame(2, &elect), frame(7, &ListOffsetsRequest::default().with_topics(vec![topic])), frame(11, &nothing)];
    std::thread::scope(|scope| {
        for request in requests.iter().cycle().take(9) {
            let mut wire = Wire::to(&cluster, 1);
            // Each is answered or hung up on, which ends the read.
            scope.spawn(move || drop(wire.0.write_all(request).and_then(|()| wire.0.read(&mut [0]))));
        }
    });
    assert_serves_within_the_cap(&cluster);
}

#[tokio::test]
async fn producers_that_never_read_keep_nobody_out() {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
    let cluster = nodes(1).set(ONE_SHARD).set(("kafka.memory.bytes", "4000000")).start().await;
    cluster.topic("t", [1], &[]).await;
    // Refused, with an answer of some kilobytes, so that the socket soon fills.
    let mut request = produce("missing", 0, batch(&[0; 300_000], None));
    request.topic_data[0].partition_data.extend(vec![PartitionProduceData::default(); 200]);
    let request = frame(11, &request);
    // Each producer writes until the node stops reading from it. Together they want more memory than there is.
    let mut producers: Vec<Wire> = (0..8).map(|_| Wire::to(&cluster, 1)).collect();
    for wire in &mut producers {
        wire.0.set_write_timeout(Some(std::time::Duration::from_millis(300))).unwrap();
        let ended = (0..100_000).find_map(|_| wire.0.write_all(&request).err()).unwrap();
        assert!([WouldBlock, ConnectionReset, BrokenPipe].contains(&ended.kind()), "{ended}");
    }
    assert_serves_within_the_cap(&cluster);
}
