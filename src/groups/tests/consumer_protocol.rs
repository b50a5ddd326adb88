//! Groups of the consumer protocol. The differential test compares each request's answers with Kafka's, so these tests
//! are about timers, failed writes and failovers.

use std::collections::{BTreeMap, BTreeSet};

use abreast_net::assignment::{decode_assignment, encode_assignment};
use abreast_record::{PartitionId, TopicId};

use super::*;

const CONSUMER_SESSION_TIMEOUT: u64 = 45;
const T: PartitionId = PartitionId { topic: TopicId(1), index: 0 };
const U: PartitionId = PartitionId { topic: TopicId(2), index: 0 };

fn harness() -> Harness {
    let mut harness = Harness::new();
    harness.change(json!([{"Level": 2}, {"GroupSettings": ["g", {"consumer.assignment.interval.ms": "0"}]}]));
    harness
}

/// A full request of a member that subscribes to `t` and `u`.
fn request(id: &str, epoch: i32, owned: &[PartitionId]) -> ConsumerHeartbeatRequest {
    ConsumerHeartbeatRequest {
        group: "g".into(),
        member: member_with_id(id),
        epoch,
        rebalance_timeout_ms: Some(REBALANCE_TIMEOUT as u32 * 1000),
        topics: Some(vec!["t".into(), "u".into()]),
        owned: Some(owned.iter().copied().collect()),
        ..Default::default()
    }
}

impl Harness {
    fn send(
        &mut self,
        request: ConsumerHeartbeatRequest,
    ) -> Result<PendingResponse<ConsumerHeartbeatResponse>, Refusal> {
        request.check()?;
        let may_describe = |topic: &str| topic != "hidden";
        self.call(|coordinator, context| {
            coordinator.consumer_heartbeat(context, request, [127, 0, 0, 1].into(), &may_describe)
        })
    }

    /// The member's epoch and its assignment.
    fn beat(&mut self, request: ConsumerHeartbeatRequest) -> Result<(i32, Vec<PartitionId>), ErrorCode> {
        let pending = self.send(request).map_err(|refusal| refusal.code())?;
        self.commit_writes();
        let response = answered(pending).unwrap();
        Ok((response.epoch, response.assignment.unwrap_or_default()))
    }

    fn consumers(&self) -> DescribedConsumerGroup {
        self.coordinator.describe_consumer_group("g").unwrap()
    }
}

#[test]
fn the_protocol_waits_for_feature_level_2_and_writes_nothing_before() {
    let mut harness = Harness::new();
    assert_eq!(harness.beat(request("a", 0, &[])), Err(ErrorCode::UnsupportedVersion));
    assert_eq!((harness.state(), harness.log.len()), (GroupState::Dead, 0));
}

#[test]
fn a_partition_changes_hands_only_once_it_is_released_or_its_holder_is_removed() {
    let mut harness = harness();
    assert_eq!(harness.beat(request("a", 0, &[])), Ok((2, vec![T, U])));
    assert_eq!(harness.beat(request("b", 0, &[])), Ok((3, vec![])));
    assert_eq!(harness.beat(request("a", 2, &[T, U])), Ok((2, vec![T])));
    harness.fail_over();
    harness.advance(REBALANCE_TIMEOUT - 1);
    assert_eq!(harness.beat(request("a", 2, &[T, U])), Ok((2, vec![T])));
    assert_eq!(harness.beat(request("b", 3, &[])), Ok((3, vec![])));
    harness.advance(1);
    assert_eq!(harness.beat(request("a", 2, &[T])), Err(ErrorCode::UnknownMemberId));
    assert_eq!(harness.beat(request("b", 3, &[])), Ok((4, vec![T, U])));
    harness.advance(CONSUMER_SESSION_TIMEOUT);
    harness.fail_over();
    assert_eq!(harness.state(), GroupState::Empty);
    harness.advance(WEEK);
    harness.fail_over();
    assert_eq!(harness.state(), GroupState::Dead);
}

#[test]
fn no_answer_shows_what_the_log_lacks() {
    let mut harness = harness();
    let join = harness.send(request("a", 0, &[])).unwrap();
    assert!(is_waiting(&join));
    harness.refuse_writes();
    assert_eq!(code(answered(join)), Some(ErrorCode::CoordinatorNotAvailable));
    let retry = harness.send(request("a", 0, &[])).unwrap();
    assert!(is_waiting(&retry));
    harness.commit_writes();
    let before = harness.consumers();
    harness.fail_over();
    assert_eq!((harness.consumers(), answered(retry).unwrap().assignment), (before, Some(vec![T, U])));
    let records = harness.log.len();
    assert_eq!((harness.beat(request("a", 2, &[T, U])), harness.log.len()), (Ok((2, vec![T, U])), records));
}

#[test]
fn a_pattern_follows_the_topics_that_its_member_may_describe_and_targets_wait_for_the_interval() {
    let mut harness = Harness::new();
    harness.change(json!([{"Level": 2}]));
    let by_pattern = |epoch| ConsumerHeartbeatRequest {
        topics: None,
        pattern: Some("t.*|hidden".into()),
        ..request("a", epoch, &[])
    };
    assert_eq!(harness.beat(by_pattern(0)), Ok((2, vec![T])));
    ["hidden", "not", "two"].iter().for_each(|name| harness.create_topic(name));
    assert_eq!((harness.beat(by_pattern(2)), harness.state()), (Ok((2, vec![T])), GroupState::Assigning));
    harness.advance(1);
    assert_eq!(harness.beat(by_pattern(2)), Ok((3, vec![T, PartitionId { topic: TopicId(5), index: 0 }])));
}

#[test]
fn a_live_group_goes_to_the_consumer_protocol_and_back_through_failovers() {
    let mut harness = harness();
    let waiting = harness.join(join_request("")).unwrap();
    harness.advance(INITIAL_DELAY);
    let classic = joined(waiting);
    let member = member_with_id(&classic.member_id);
    let assignments = vec![(member.id.clone(), encode_assignment(&vec![("t".into(), vec![0])]))];
    let sync =
        SyncRequest { group: "g".into(), generation: 1, member, protocol_type: None, protocol: None, assignments };
    harness.call(|coordinator, context| coordinator.sync(context, sync)).unwrap();
    harness.commit(Some(&classic), "t", 7).unwrap_err();
    harness.commit_writes();
    harness.commit(Some(&classic), "t", 7).unwrap();

    assert_eq!(harness.beat(request("new", 0, &[])), Ok((2, vec![U])));
    harness.fail_over();
    assert_eq!(harness.heartbeat(&classic), Some(ErrorCode::RebalanceInProgress));
    let waiting = harness.join(join_request(&classic.member_id)).unwrap();
    harness.commit_writes();
    let classic = joined(waiting);
    let assignment = answered(harness.sync(&classic).unwrap()).unwrap().assignment;
    assert_eq!((classic.generation, decode_assignment(&assignment).unwrap()), (2, vec![("t".into(), vec![0])]));
    assert_eq!((harness.heartbeat(&classic), harness.state()), (None, GroupState::Stable));

    assert_eq!(harness.beat(request("new", -1, &[])), Ok((-1, vec![])));
    harness.fail_over();
    assert_eq!(code(harness.coordinator.describe_consumer_group("g")), Some(ErrorCode::GroupIdNotFound));
    assert_eq!(harness.heartbeat(&classic), Some(ErrorCode::RebalanceInProgress));
    let classic = joined(harness.join(join_request(&classic.member_id)).unwrap());
    assert_eq!((classic.generation, &classic.leader, harness.offset("t")), (3, &classic.member_id, 7));
}

#[test]
fn a_conversion_respects_what_a_cooperative_member_still_has_and_an_assignors_own_data() {
    let stable_with = |assignment: Vec<u8>| {
        let mut harness = harness();
        // Version 1 of a subscription to `t`, whose member owns partition 0.
        let metadata = b"\0\x01\0\0\0\x01\0\x01t\0\0\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0".to_vec();
        let waiting = harness
            .join(JoinRequest { protocols: vec![Protocol { name: "sticky".into(), metadata }], ..join_request("") })
            .unwrap();
        harness.advance(INITIAL_DELAY);
        let member = member_with_id(&joined(waiting).member_id);
        let assignments = vec![(member.id.clone(), assignment)];
        let sync = SyncRequest {
            group: "g".into(),
            generation: 1,
            member: member.clone(),
            protocol_type: None,
            protocol: None,
            assignments,
        };
        harness.call(|coordinator, context| coordinator.sync(context, sync)).unwrap();
        harness.commit_writes();
        (harness, member)
    };
    let (mut harness, _) = stable_with(Vec::new());
    let only_t = ConsumerHeartbeatRequest { topics: Some(vec!["t".into()]), ..request("a", 0, &[]) };
    assert_eq!(harness.beat(only_t), Ok((2, vec![])));

    let (mut harness, member) = stable_with(b"\0\0\0\0\0\0\0\0\0\x01!".to_vec());
    harness.join(join_with_protocols(&member.id, &["sticky"])).unwrap();
    assert_eq!(
        (harness.state(), harness.beat(request("a", 0, &[]))),
        (GroupState::CompletingRebalance, Err(ErrorCode::GroupIdNotFound))
    );
}

#[test]
fn a_costly_pattern_is_tried_over_several_heartbeats_and_a_worse_one_is_refused() {
    let mut harness = harness();
    (0..60).for_each(|number| harness.create_topic(&format!("{number:x>200}")));
    let with = |pattern: String, epoch| ConsumerHeartbeatRequest {
        topics: None,
        pattern: Some(pattern),
        ..request("a", epoch, &[])
    };
    assert_eq!(harness.beat(with("()".repeat(101), 0)), Err(ErrorCode::InvalidRegularExpression));
    let costly = || "x.*|y{3000}".to_owned();
    let (mut epoch, first) = harness.beat(with(costly(), 0)).unwrap();
    assert!((1..60).contains(&first.len()), "{}", first.len());
    for _ in 0..5 {
        epoch = harness.beat(with(costly(), epoch)).unwrap().0;
    }
    assert_eq!(harness.consumers().members[0].assigned.len(), 60);
}

/// Members follow the protocol, while answers are lost, writes fail, topics appear and the coordinator changes.
#[test]
fn no_partition_ever_has_two_readers_and_every_partition_ends_up_with_one() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut harness = harness();
        let mut members = BTreeMap::<&str, (i32, Vec<PartitionId>)>::new();
        let mut waiting = BTreeMap::<&str, PendingResponse<ConsumerHeartbeatResponse>>::new();
        let names = ["a", "b", "c", "d"];
        for step in 0..200 {
            let is_calm = step >= 150;
            let id = names[if is_calm { step % 4 } else { random.usize(..4) }];
            match if is_calm { 99 } else { random.u8(..30) } {
                0 => harness.fail_over(),
                1 | 2 => harness.refuse_writes(),
                3 => harness.create_topic(&format!("topic-{step}")),
                4 => drop(waiting.remove(id)),
                5 if members.remove(id).is_some() => drop((waiting.remove(id), harness.send(request(id, -1, &[])))),
                6..14 => harness.commit_writes(),
                _ if !waiting.contains_key(id) => {
                    let (epoch, owned) = members.entry(id).or_default();
                    match harness.send(ConsumerHeartbeatRequest {
                        pattern: Some("topic-.*".into()),
                        ..request(id, *epoch, owned)
                    }) {
                        Ok(pending) => drop(waiting.insert(id, pending)),
                        Err(_) => drop(members.remove(id)),
                    }
                }
                _ => {}
            }
            if is_calm {
                harness.commit_writes();
            }
            for (id, mut pending) in waiting.extract_if(.., |_, pending| !is_waiting(pending)) {
                if let Ok(Ok(response)) = pending.try_recv() {
                    members.insert(id, (response.epoch, response.assignment.unwrap()));
                }
            }
            waiting.retain(|_, pending| pending.try_recv() == Err(tokio::sync::oneshot::error::TryRecvError::Empty));
            let read: Vec<_> = members.values().flat_map(|(_, owned)| owned).collect();
            assert_eq!(read.len(), BTreeSet::from_iter(&read).len(), "seed {seed}, step {step}: {members:?}");
        }
        let counts: Vec<_> = members.values().map(|(_, owned)| owned.len()).collect();
        assert_eq!(
            (harness.state(), counts.iter().sum()),
            (GroupState::Stable, harness.image.topics.len()),
            "seed {seed}"
        );
        assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "seed {seed}: {counts:?}");
    }
}
