use abreast_net::api::{GetNodeStatus, NodeStatus, Produce, Produced};
use abreast_net::frame::{self, OutgoingFrame};
use abreast_net::rpc::Caller;
use abreast_record::{BatchBuilder, PartitionId, TopicId};

use crate::harness::*;

#[tokio::test]
async fn bad_topics_and_settings_are_refused_with_their_cause() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let long_name = format!("topics create --topic {}", "n".repeat(250));
    for (line, expected) in [
        ("topics create --topic ..", &["InvalidTopic", "reserved"][..]),
        ("topics create --topic a/b", &["InvalidTopic", "'/'"]),
        (&long_name, &["InvalidTopic", "250 characters"]),
        ("topics create --topic t", &["TopicAlreadyExists"]),
        ("topics create --topic u --partitions 0", &["InvalidPartitions", "not 0"]),
        ("topics create --topic u --partitions 1000000", &["InvalidPartitions", "10000"]),
        ("topics create --topic u --replication-factor 0", &["InvalidReplicationFactor"]),
        ("topics create --topic u --replica-assignment 1:1", &["InvalidReplicaAssignment", "twice"]),
        ("topics create --topic u --replica-assignment 7", &["InvalidReplicaAssignment", "node 7"]),
        ("topics create --topic u --config compression.type=brotli", &["InvalidConfig", "lz4 or zstd"]),
        ("topics create --topic u --config remote.storage.enable=true", &["InvalidConfig", "no tiered storage"]),
        ("topics create --topic u --config retension.ms=5", &["InvalidConfig", "nearest is retention.ms"]),
        ("topics alter --topic t --partitions 2 --config segment.bytes=1", &["InvalidConfig", "from 16384"]),
        ("topics alter --topic t --partitions 1", &["InvalidPartitions", "only grow"]),
        ("configs alter --config broker.session.timeout.ms=150", &["InvalidConfig", "at least twice"]),
        ("topics delete --topic u", &["UnknownTopicOrPartition"]),
        ("produce --topic u", &["UnknownTopicOrPartition", "topics create"]),
        ("produce --topic t --partition 3", &["no partition 3"]),
        ("consume --topic t --offset 5 --until-end", &["OffsetOutOfRange", "from 0 to 0"]),
    ] {
        assert_fails(cluster.run(line, b"line\n"), expected);
    }
    let topics = cluster.admin.describe_topics().await.unwrap();
    assert_eq!(
        (topics.len(), topics[0].partitions.len(), topics[0].partitions[0].high_watermark),
        (1, 1, Some(Offset(0)))
    );
}

#[tokio::test]
async fn an_oversized_record_is_refused_and_its_neighbours_are_kept() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    let input = format!("0\n1\n{}\nnever sent\n", "x".repeat(1_048_560));
    assert_fails(
        cluster.run("produce --topic t", input.as_bytes()),
        &["line 3", "MessageTooLarge", "max.message.bytes", "2 acked"],
    );

    // With compression only the leader can tell, and the batches behind it are already numbered.
    let producer = cluster.client.producer().compression(Compression::Lz4).build();
    let noise: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(2 << 20).collect();
    let mut deliveries = Vec::new();
    for record in [Record::new("2"), Record::new(noise), Record::new("3")] {
        deliveries.push(producer.send("t", record).await.unwrap());
    }
    let outcomes = futures_util::future::join_all(deliveries)
        .await
        .into_iter()
        .map(|outcome| outcome.err().map(|error| error.code()));
    assert_eq!(outcomes.collect::<Vec<_>>(), [None, Some(Some(ErrorCode::MessageTooLarge)), None]);
    assert_eq!(cluster.read("t").await, numbers(0..4));
}

#[tokio::test]
async fn bad_batches_and_frames_get_an_error_and_the_node_serves_on() {
    let cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.topic("compacted", [1], &[("cleanup.policy", "compact")]).await;
    cluster.write("t", 0..1).await;
    cluster.succeeds("produce --topic compacted --key-separator :", b"k:v");
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(0, None, Some(b"value"), &[]);
    let good = builder.finish(Compression::None, None);
    let mut flipped = good.clone();
    flipped[70] ^= 1;
    let caller = Caller::spawn(cluster.raw(1).await);
    for (topic, batch, expected) in [
        (1, &flipped[..], "CorruptMessage: the batch carries CRC"),
        (1, &good[..65], "InvalidRecord"),
        (1, b"", "InvalidRecord"),
        (2, &good[..], "InvalidRecord: the topic is compacted"),
    ] {
        let produce =
            Produce { partition: PartitionId { topic: TopicId(topic), index: 0 }, acks: Acks::All, timeout: 60_000 };
        let reply =
            caller.send(OutgoingFrame::new(&produce, vec![batch.to_vec().into()])).await.unwrap().decode::<Produced>();
        assert!(reply.as_ref().unwrap_err().to_string().starts_with(expected), "{reply:?}");
    }

    let mut stream = cluster.raw(1).await;
    let prefix = |header: u32, payload: u32, kind: u16| {
        [&header.to_be_bytes()[..], &payload.to_be_bytes(), &kind.to_be_bytes(), &[0, 1, 0, 0, 0, 9]].concat()
    };
    for (bytes, expected) in [
        (prefix(0, 0, 9999), "UnsupportedVersion: version 1 of message kind 9999"),
        ([prefix(40, 0, 100), vec![0xfe; 40]].concat(), "InvalidRequest: a frame is malformed"),
    ] {
        stream.send.write_all(vec![bytes.into()]).await.unwrap();
        let reply = stream.frames.next().await.unwrap().decode::<NodeStatus>();
        assert!(reply.as_ref().unwrap_err().to_string().starts_with(expected), "{reply:?}");
    }
    frame::write(&mut stream.send, [OutgoingFrame::of(&GetNodeStatus).with_id(1)]).await.unwrap();
    assert!(stream.frames.next().await.unwrap().decode::<NodeStatus>().unwrap().serving);
    stream.send.write_all(vec![prefix(8, u32::MAX, 102).into()]).await.unwrap();
    assert!(
        stream.frames.next().await.unwrap().decode::<Produced>().unwrap_err().to_string().contains("over the limit")
    );
    assert_eq!(cluster.read("t").await, numbers(0..1));
}

#[tokio::test]
async fn a_node_refuses_to_start_where_it_would_do_harm() {
    // With one shard, the listener's port is the only one that the second process has to change.
    let mut cluster = nodes(2).set(ONE_SHARD).start().await;
    cluster.topic("t", [2], &[]).await;
    cluster.write("t", 0..5).await;
    let (ports, file) = (Ports::take(), cluster.nodes.layout.config_file(NodeId(2)));
    let (original, address) = (
        std::fs::read_to_string(&file).unwrap(),
        cluster.nodes.layout.settings(NodeId(2)).unwrap().listener().to_string(),
    );
    let serve = |text: String| {
        std::fs::write(file.with_file_name("other.toml"), text).unwrap();
        let mut command = program("serve --config");
        command.arg(file.with_file_name("other.toml"));
        run(command, b"")
    };
    let elsewhere =
        original.replace("log.dirs = \"data\"", "log.dirs = \"elsewhere\"").replace("pid.file = \"pid\"", "");
    assert_fails(serve(original.clone()), &["in use by another process"]);
    assert_fails(serve(elsewhere.clone()), &[&format!("UDP port {address} is in use")]);
    assert_fails(serve(elsewhere.replace(&address, &format!("127.0.0.1:{}", ports.0))), &["node 2 is already running"]);
    assert_fails(serve(elsewhere.replace(&address, &format!("0.0.0.0:{}", ports.0))), &["allow.anonymous"]);
    assert_fails(serve(elsewhere.replace("node.id = 2", "node.id = 3")), &["not issued to node 3"]);

    cluster.stop([2]).await;
    let cluster_id = cluster.admin.describe_cluster().await.unwrap().id;
    assert_fails(serve(original.replace(&cluster_id, "00000000000000aa")), &["belongs to another cluster"]);
    std::fs::write(
        &file,
        format!("\u{feff}{}", original.replace("node.id = 2", "\"node.id\" = \"2\"").replace('\n', "\r\n")),
    )
    .unwrap();
    cluster.start([2]).await;
    assert_eq!(cluster.read("t").await, numbers(0..5));
}

#[test]
fn a_bootstrap_address_with_no_node_is_named() {
    let ports = Ports::take();
    // Nothing is bound to the first port, and the last is bound but never answers.
    for port in [ports.0, ports.0 + 99] {
        let output = run(program(&format!("topics list --timeout-ms 1000 --bootstrap-server 127.0.0.1:{port}")), b"");
        assert_fails(
            output,
            &["Unreachable", &format!("no Abreast node answers at 127.0.0.1:{port}"), "--bootstrap-server"],
        );
    }
    assert_fails(run(program("topics list --bootstrap-server localhost"), b""), &["is not HOST:PORT"]);
}
