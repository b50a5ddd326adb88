use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use abreast_net::assignment::{Subscription, decode_assignment};
use abreast_net::groups::{self as wire, Joined, MemberIdentity};
use abreast_net::rpc::Caller;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::json;

use crate::harness::*;

const NEVER: Duration = Duration::from_secs(3600);

/// With topic `t`, on every node.
pub async fn cluster(count: u32, partitions: u32) -> Cluster {
    let setup = nodes(count).set(("group.initial.rebalance.delay.ms", "0")).set(("offsets.topic.num.partitions", "3"));
    let cluster = setup.set(("num.shards", "2")).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(partitions).replication_factor(count)).await.unwrap();
    cluster
}

/// It commits only when something makes it.
pub fn member(cluster: &Cluster) -> ConsumerBuilder {
    cluster.client.consumer("t").group("g").start(Position::Beginning).commit_interval(NEVER)
}

/// Each number goes to the partition that is its remainder.
pub async fn spread(cluster: &Cluster, partitions: u32, range: std::ops::Range<u32>) {
    let producer = cluster.client.producer().build();
    for number in range {
        producer.send("t", Record::new(number.to_string()).partition(number % partitions)).await.unwrap();
    }
    producer.close().await.unwrap();
}

pub async fn take(consumer: &mut Consumer, count: usize) -> Vec<u32> {
    let taking = consumer.take(count).map_ok(|record| text(record).parse::<u32>().unwrap()).try_collect();
    tokio::time::timeout(PATIENCE, taking).await.unwrap().unwrap()
}

pub fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort();
    numbers
}

pub async fn until_stable(cluster: &Cluster, members: usize) -> GroupDescription {
    let is_stable = |group: &GroupDescription| group.state == "Stable" && group.members.len() == members;
    eventually(async || holds(cluster.admin.describe_group("g").await.map_err(|_| None)?, is_stable).map_err(Some))
        .await
}

pub async fn committed(cluster: &Cluster) -> u64 {
    let group = cluster.admin.describe_group("g").await.unwrap();
    group.partitions.iter().filter_map(|partition| partition.committed).map(|offset| offset.0).sum()
}

#[tokio::test]
async fn members_share_partitions_and_hand_them_over_with_no_gap_or_repeat() {
    let cluster = cluster(1, 4).await;
    spread(&cluster, 4, 0..400).await;
    let mut first = member(&cluster).build().await.unwrap();
    let mut seen = take(&mut first, 150).await;
    let mut second = member(&cluster).build().await.unwrap();
    let group = until_stable(&cluster, 2).await;
    assert!(group.members.iter().all(|member| member.partitions.len() == 2 && member.host == "/127.0.0.1"));
    assert_eq!(committed(&cluster).await, 150);

    spread(&cluster, 4, 400..800).await;
    seen.extend(take(&mut first, 100).await);
    seen.extend(take(&mut second, 100).await);
    first.close().await.unwrap();
    seen.extend(take(&mut second, 450).await);
    assert_eq!(sorted(seen), Vec::from_iter(0..800));

    cluster.admin.alter_topic("t", TopicChange::new().partitions(5)).await.unwrap();
    spread(&cluster, 5, 804..805).await;
    assert_eq!(take(&mut second, 1).await, [804]);
    drop(second);
    eventually(async || holds(cluster.admin.describe_group("g").await.unwrap().state, |state| state == "Empty")).await;
}

#[tokio::test]
async fn only_what_was_taken_or_marked_is_committed() {
    let cluster = cluster(1, 1).await;
    spread(&cluster, 1, 0..100).await;
    let mut consumer = member(&cluster).commit_interval(Duration::from_millis(10)).build().await.unwrap();
    take(&mut consumer, 10).await;
    eventually(async || holds(committed(&cluster).await, |&sum| sum == 10)).await;
    consumer.close().await.unwrap();

    let mut consumer = member(&cluster).manual_commit().build().await.unwrap();
    assert_eq!(take(&mut consumer, 2).await, [10, 11]);
    consumer.commit().await.unwrap();
    assert_eq!(committed(&cluster).await, 12);
    take(&mut consumer, 3).await;
    consumer.mark_done();
    take(&mut consumer, 20).await;
    consumer.close().await.unwrap();
    assert_eq!(cluster.admin.describe_group("g").await.unwrap().partitions[0].lag(), Some(85));

    let mut consumer = member(&cluster).until_end().build().await.unwrap();
    assert_eq!(take(&mut consumer, 1000).await, Vec::from_iter(15..100));
    consumer.close().await.unwrap();
    cluster.admin.delete_topic("t").await.unwrap();
    cluster.topic("t", [1], &[]).await;
    spread(&cluster, 1, 0..3).await;
    assert_eq!(take(&mut member(&cluster).until_end().build().await.unwrap(), 1000).await, [0, 1, 2]);
}

#[tokio::test]
async fn a_static_member_restarts_without_a_rebalance_and_fences_its_double() {
    let cluster = cluster(1, 2).await;
    spread(&cluster, 2, 0..10).await;
    let _other = member(&cluster).instance_id("b").build().await.unwrap();
    let mut consumer = member(&cluster).instance_id("a").build().await.unwrap();
    let before = until_stable(&cluster, 2).await;
    assert_eq!(take(&mut consumer, 2).await, [0, 2]);
    consumer.close().await.unwrap();

    let mut consumer = member(&cluster).instance_id("a").build().await.unwrap();
    assert_eq!(take(&mut consumer, 3).await, [4, 6, 8]);
    let _double = member(&cluster).instance_id("a").build().await.unwrap();
    assert_eq!(consumer.try_next().await.unwrap_err().code(), Some(ErrorCode::FencedInstanceId));
    assert!(consumer.next().await.is_none());
    assert_eq!(until_stable(&cluster, 2).await.generation, before.generation);
}

#[tokio::test]
async fn a_group_outlives_its_coordinator_and_the_whole_cluster() {
    let mut cluster = cluster(3, 3).await;
    spread(&cluster, 3, 0..300).await;
    let mut consumer = member(&cluster).build().await.unwrap();
    let before = until_stable(&cluster, 1).await;
    let mut seen = take(&mut consumer, 50).await;
    consumer.commit().await.unwrap();

    let killed = before.coordinator.unwrap().0;
    cluster.kill([killed]);
    seen.extend(take(&mut consumer, 50).await);
    consumer.commit().await.unwrap();
    cluster.start([killed]).await;
    cluster.until_level(OFFSETS_TOPIC).await;

    let frozen = until_stable(&cluster, 1).await.coordinator.unwrap().0;
    cluster.pause(frozen).await;
    seen.extend(take(&mut consumer, 50).await);
    consumer.commit().await.unwrap();
    cluster.resume(frozen);
    let after = until_stable(&cluster, 1).await;
    assert_eq!((after.generation, &after.members), (before.generation, &before.members));
    consumer.close().await.unwrap();

    cluster.kill([1, 2, 3]);
    cluster.start([1, 2, 3]).await;
    seen.extend(take(&mut member(&cluster).until_end().build().await.unwrap(), 1000).await);
    assert_eq!(sorted(seen), Vec::from_iter(0..300));
}

#[tokio::test]
async fn a_native_leader_assigns_for_a_cooperative_member_that_reads_another_topic_too() {
    let cluster = nodes(1).set(ONE_SHARD).set(("group.initial.rebalance.delay.ms", "0")).start().await;
    cluster.admin.create_topic(NewTopic::new("t").partitions(3)).await.unwrap();
    cluster.topic("u", [1], &[]).await;
    let _leader = member(&cluster).build().await.unwrap();
    let caller = Caller::spawn(cluster.raw(1).await);
    let request = wire::JoinGroup {
        group: "g".into(),
        member: MemberIdentity::NON_MEMBER,
        client_id: "\x1b[2J".into(),
        client_host: String::new(),
        session_timeout: 600_000,
        rebalance_timeout: 600_000,
        protocol_type: wire::CONSUMER.into(),
        protocols: vec![wire::Protocol {
            name: "cooperative-sticky".into(),
            metadata: Subscription::encode(&["t", "u"]),
        }],
        requires_member_id: false,
        can_skip_assignment: false,
    };
    let Joined::Generation(joined) = caller.call(&request).await.unwrap() else { panic!("no generation") };
    let (group, generation, member) =
        ("g".into(), joined.generation, MemberIdentity { id: joined.member_id, instance: None });
    let request =
        wire::SyncGroup { group, generation, member, protocol_type: None, protocol: None, assignments: vec![] };
    let share = decode_assignment(&caller.call(&request).await.unwrap().assignment).unwrap();
    assert_eq!(
        share.iter().map(|(topic, indexes)| (topic.as_str(), indexes.len())).collect::<Vec<_>>(),
        [("t", 1), ("u", 1)]
    );
    assert!(until_stable(&cluster, 2).await.partitions.iter().all(|partition| partition.member.is_some()));
    assert!(!cluster.succeeds("groups describe --members", b"").contains(&0x1b));

    let written = cluster.write_with(cluster.client.producer(), OFFSETS_TOPIC, &numbers(0..1)).await;
    assert_eq!(written.unwrap_err().code(), Some(ErrorCode::InvalidTopic));
    let grown = cluster.admin.alter_topic(OFFSETS_TOPIC, TopicChange::new().partitions(60)).await;
    assert_eq!(grown.unwrap_err().code(), Some(ErrorCode::InvalidPartitions));
}

#[tokio::test]
async fn the_command_line_commits_what_it_printed_and_manages_groups() {
    let cluster = cluster(1, 1).await;
    spread(&cluster, 1, 0..10).await;
    let consume = |options: &str| cluster.succeeds(&format!("consume --topic t --group g {options}"), b"");
    let progress = || cluster.json("groups describe --group g")["groups"][0]["partitions"][0].clone();
    assert_eq!(cluster.json("groups list"), json!({"groups": []}));
    assert_fails(cluster.run("groups describe --group g", b""), &["GroupIdNotFound", "abreast groups list"]);
    assert_eq!(consume("--from-beginning --max-messages 3"), b"0\n1\n2\n");
    assert_eq!(consume("--from-beginning --max-messages 2"), b"3\n4\n");
    let expected = json!({"topic": "t", "partition": 0, "committed": 5, "high_watermark": 10, "lag": 5, "expired": 0, "member": null});
    assert_eq!(progress(), expected);

    let mut child = cluster.command("consume --topic t --group g").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().take(5).count();
    let reset = cluster.run("groups reset --group g --topic t --to-earliest", b"");
    let delete = cluster.run("groups delete --group g", b"");
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    assert!(child.wait().unwrap().success() && lines == 5);
    assert_fails(reset, &["NonEmptyGroup", "Stop its consumers"]);
    assert_fails(delete, &["NonEmptyGroup"]);
    assert_eq!(progress()["committed"], 10);

    for (line, offset) in [
        ("reset --group g --all-topics --shift-by -4", 6),
        ("--group g --topic t --to-earliest --reset-offsets", 6),
        ("--group g --topic t:0 --to-earliest --reset-offsets --execute", 0),
        ("reset --group g --topic t --to-offset 99", 10),
        ("reset --group g --topic t --to-datetime 2001-01-01T00:00:00.000", 0),
        ("reset --group g --topic t --to-latest --dry-run", 0),
        ("reset --group g --topic t --to-offset 8", 8),
    ] {
        cluster.succeeds(&format!("groups {line}"), b"");
        assert_eq!(progress()["committed"], offset, "{line}");
    }
    assert_eq!(consume("--until-end"), b"8\n9\n");
    assert_eq!(cluster.succeeds("groups --list", b""), b"g\n");
    assert_eq!(cluster.succeeds("topics list --exclude-internal", b""), b"t\n");
    cluster.succeeds("groups --delete-offsets --group g --topic t", b"");
    assert_eq!(progress(), json!(null));
    cluster.succeeds("groups delete --group g", b"");
    assert_eq!(cluster.succeeds("groups list", b""), b"");
}

#[tokio::test]
async fn a_member_that_dies_at_once_leaves_its_starting_position_to_the_next() {
    let cluster = cluster(1, 2).await;
    spread(&cluster, 2, 0..10).await;
    drop(member(&cluster).start(Position::End).build().await.unwrap());
    spread(&cluster, 2, 10..14).await;
    let mut next = member(&cluster).start(Position::End).build().await.unwrap();
    assert_eq!(sorted(take(&mut next, 4).await), [10, 11, 12, 13]);
}

#[tokio::test]
async fn a_partition_that_is_added_is_read_from_its_beginning_by_a_running_member_and_by_a_later_one() {
    use futures_util::TryStreamExt;
    let cluster = nodes(1)
        .set(("offsets.topic.num.partitions", "1"))
        .set(("group.initial.rebalance.delay.ms", "0"))
        .start()
        .await;
    cluster.topic("t", [1], &[]).await;
    cluster.write("t", 0..5).await;
    let grow_and_write = async |partition: u32| {
        cluster.admin.alter_topic("t", TopicChange::new().partitions(partition + 1)).await.unwrap();
        cluster.succeeds(&format!("produce --topic t --partition {partition}"), partition.to_string().as_bytes());
    };
    let next = async |member: &mut Consumer| {
        text(tokio::time::timeout(PATIENCE, member.try_next()).await.unwrap().unwrap().unwrap())
    };
    let mut member = cluster.client.consumer("t").group("g").build().await.unwrap();
    grow_and_write(1).await;
    assert_eq!(next(&mut member).await, "1");
    member.close().await.unwrap();
    grow_and_write(2).await;
    assert_eq!(next(&mut cluster.client.consumer("t").group("g").build().await.unwrap()).await, "2");
}
