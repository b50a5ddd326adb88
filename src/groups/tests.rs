//! Tests of one group coordinator, in virtual time and with its log in memory.

use std::time::{Duration, Instant};

use abreast_net::assignment::Subscription;
use abreast_net::groups::CONSUMER;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{
    BatchHeader, LeaderEpoch, Marker, ProducerEpoch, ProducerId, Record, Records, TransactionOutcome,
};
use serde_json::json;

use super::messages::*;
use super::{Context, GroupCoordinator, MAX_SHARD_BYTES, PendingResponse};
use crate::coordinator::{CoordinatorWrite, StateMachine};
use crate::metadata::{ChangeSet, Image};
use crate::replication::{TransactionContext, TransactionVersion};

mod consumer_protocol;
mod transactions;

/// The initial rebalance delay. This and the next constants are in seconds.
const INITIAL_DELAY: u64 = 3;
const SESSION_TIMEOUT: u64 = 10;
const REBALANCE_TIMEOUT: u64 = 30;
const WEEK: u64 = 7 * 86_400;

/// A coordinator, with the clock, metadata and log that the runtime would give it.
struct Harness {
    coordinator: GroupCoordinator,
    image: Image,
    began: Instant,
    elapsed: Duration,
    free_bytes: usize,
    log: Vec<(BatchHeader, Record)>,
}

fn member_with_id(id: &str) -> MemberIdentity {
    MemberIdentity { id: id.into(), instance: None }
}

fn join_request(id: &str) -> JoinRequest {
    join_with_protocols(id, &["range"])
}

fn join_with_protocols(id: &str, protocols: &[&str]) -> JoinRequest {
    let offer = |name: &&str| Protocol { name: name.to_string(), metadata: Subscription::encode(&["t"]) };
    JoinRequest {
        group: "g".into(),
        member: member_with_id(id),
        client_id: "client".into(),
        session_timeout_ms: SESSION_TIMEOUT as i32 * 1000,
        rebalance_timeout_ms: REBALANCE_TIMEOUT as i32 * 1000,
        protocol_type: CONSUMER.into(),
        protocols: protocols.iter().map(offer).collect(),
        requires_member_id: false,
        can_skip_assignment: true,
    }
}

fn static_join(instance: &str) -> JoinRequest {
    JoinRequest { member: MemberIdentity { id: String::new(), instance: Some(instance.into()) }, ..join_request("") }
}

fn code<T>(outcome: Result<T, Refusal>) -> Option<ErrorCode> {
    outcome.err().map(|refusal| refusal.code())
}

fn is_waiting<T>(pending: &PendingResponse<T>) -> bool {
    pending.is_empty()
}

#[track_caller]
fn answered<T>(mut pending: PendingResponse<T>) -> Result<T, Refusal> {
    pending.try_recv().expect("an answer")
}

#[track_caller]
fn joined(pending: PendingResponse<JoinResponse>) -> Generation {
    match answered(pending).unwrap() {
        JoinResponse::Generation(generation) => generation,
        other => panic!("{other:?}"),
    }
}

impl Harness {
    /// Starts with the topics `t` and `u`, which have one partition each.
    fn new() -> Harness {
        let began = Instant::now();
        let image = Image::default();
        let free_bytes = MAX_SHARD_BYTES;
        let coordinator = GroupCoordinator::new(began, 0);
        let mut harness = Harness { coordinator, image, began, elapsed: Duration::ZERO, free_bytes, log: Vec::new() };
        harness.create_topic("t");
        harness.create_topic("u");
        harness.fail_over();
        harness
    }

    fn change(&mut self, changes: serde_json::Value) {
        let set = json!({"format": 1, "based_on": self.image.version, "changes": changes});
        assert!(self.image.apply(&serde_json::from_value::<ChangeSet>(set).unwrap()));
    }

    fn create_topic(&mut self, name: &str) {
        let id = self.image.last_topic.0 + 1;
        let state = json!({
            "replicas": [1], "leader": 1, "isr": [1], "elr": [], "last_complete": [], "damaged": [], "benched": [],
            "min_isr": 1, "leader_epoch": 0, "partition_epoch": 0,
        });
        let topic = json!({"Topic": {"id": id, "name": name, "overrides": {}}});
        self.change(json!([topic, {"Partition": [{"topic": id, "index": 0}, state]}]));
    }

    fn call<T>(&mut self, request: impl FnOnce(&mut GroupCoordinator, &Context) -> T) -> T {
        let now = self.began + self.elapsed;
        let clock = self.elapsed.as_millis() as i64;
        let settings = &self.image.cluster_settings();
        request(
            &mut self.coordinator,
            &Context { now, clock, epoch: LeaderEpoch(0), image: &self.image, settings, free_bytes: self.free_bytes },
        )
    }

    /// Commits every queued write, and the writes that follow from those.
    fn commit_writes(&mut self) {
        let mut writes = std::collections::VecDeque::from(self.coordinator.take_writes());
        while let Some(CoordinatorWrite { number, batch, .. }) = writes.pop_front() {
            let records = Records::open(&batch.freeze()).unwrap();
            let header = *records.header();
            self.log.extend(records.map(|record| (header, record.unwrap())));
            self.call(|coordinator, context| coordinator.on_written(context, number, Ok(())));
            writes.extend(self.coordinator.take_writes());
        }
    }

    fn refuse_writes(&mut self) {
        for CoordinatorWrite { number, .. } in self.coordinator.take_writes() {
            let refusal = Refusal::new(ErrorCode::CoordinatorNotAvailable, "too few replicas");
            self.call(|coordinator, context| coordinator.on_written(context, number, Err(refusal)));
        }
    }

    /// Advances the clock, fires the timers that come due, and commits what they write.
    fn advance(&mut self, seconds: u64) {
        let until = self.elapsed + Duration::from_secs(seconds);
        while self.coordinator.deadline() <= self.began + until {
            self.elapsed = self.elapsed.max(self.coordinator.deadline() - self.began);
            self.call(GroupCoordinator::on_timer);
            self.commit_writes();
        }
        self.elapsed = until;
    }

    /// Replaces the coordinator with a new one, which replays the compacted log.
    fn fail_over(&mut self) {
        let now = self.began + self.elapsed;
        self.coordinator = GroupCoordinator::new(now, 1 + self.log.len() as u64);
        for (index, (header, record)) in self.log.iter().enumerate() {
            let supersedes =
                |(batch, later): &(BatchHeader, Record)| batch.producer.is_none() && later.key == record.key;
            if !self.log[index + 1..].iter().any(supersedes) {
                self.coordinator.replay(now, header, record).unwrap();
            }
        }
        self.call(GroupCoordinator::open);
    }

    fn join(&mut self, request: JoinRequest) -> Result<PendingResponse<JoinResponse>, Refusal> {
        self.call(|coordinator, context| coordinator.join(context, request, [127, 0, 0, 1].into()))
    }

    /// Sends a sync request. A leader gives each member that member's own id as its assignment.
    fn sync(&mut self, joined: &Generation) -> Result<PendingResponse<SyncResponse>, Refusal> {
        let assignments = joined.members.iter().map(|(name, _)| (name.id.clone(), name.id.clone().into())).collect();
        let member = member_with_id(&joined.member_id);
        let request = SyncRequest {
            group: "g".into(),
            generation: joined.generation,
            member,
            protocol_type: None,
            protocol: None,
            assignments,
        };
        self.call(|coordinator, context| coordinator.sync(context, request))
    }

    /// Forms a stable group from these join requests. The first member is the leader.
    fn form_group<const N: usize>(&mut self, requests: [JoinRequest; N]) -> [Generation; N] {
        let waiting = requests.map(|request| self.join(request).unwrap());
        self.advance(2 * INITIAL_DELAY);
        let members = waiting.map(joined);
        members.iter().for_each(|member| drop(self.sync(member).unwrap()));
        self.commit_writes();
        assert_eq!(self.state(), GroupState::Stable);
        members
    }

    fn heartbeat(&mut self, joined: &Generation) -> Option<ErrorCode> {
        let request = HeartbeatRequest {
            group: "g".into(),
            generation: joined.generation,
            member: member_with_id(&joined.member_id),
        };
        code(self.call(|coordinator, context| coordinator.heartbeat(context, &request)))
    }

    fn leave(&mut self, member: MemberIdentity) -> Option<ErrorCode> {
        let request = LeaveRequest { group: "g".into(), members: vec![member] };
        self.call(|coordinator, context| coordinator.leave(context, request)).0[0].1.err()
    }

    fn commit(&mut self, by: Option<&Generation>, topic: &str, offset: i64) -> Result<PendingResponse<()>, Refusal> {
        self.commit_in(None, by, topic, offset)
    }

    /// With a `producer`, the offset is part of that producer's transaction.
    fn commit_in(
        &mut self,
        producer: Option<u64>,
        by: Option<&Generation>,
        topic: &str,
        offset: i64,
    ) -> Result<PendingResponse<()>, Refusal> {
        let context = TransactionContext { id: "id".into(), version: TransactionVersion::V2, has_sequence: true };
        let transaction = producer.map(|id| (ProducerEpoch { id: ProducerId(id), epoch: 0 }, context));
        let (generation, member) =
            by.map_or((-1, MemberIdentity::default()), |member| (member.generation, member_with_id(&member.member_id)));
        let offset = PartitionOffset { partition: 0, offset, leader_epoch: 4, metadata: "note".into() };
        let topics = vec![(topic.into(), vec![offset])];
        let request = CommitRequest {
            group: "g".into(),
            generation,
            member,
            knows_member_epochs: false,
            retention_ms: None,
            topics,
            transaction,
        };
        self.call(|coordinator, context| coordinator.commit(context, request)).map(|(_, pending)| pending)
    }

    fn end_transaction(&mut self, id: u64, outcome: TransactionOutcome) -> PendingResponse<()> {
        let producer = ProducerEpoch { id: ProducerId(id), epoch: 0 };
        self.coordinator
            .write_marker(Marker { producer, outcome, coordinator_epoch: LeaderEpoch(0), decided_at: 0 })
            .unwrap()
    }

    fn fetch_offset(&mut self, topic: &str, requires_stable: bool) -> Option<i64> {
        let topics = Some(vec![(topic.into(), vec![0])]);
        let request = FetchOffsetsRequest { group: "g".into(), member: None, topics, requires_stable };
        let fetched = self.call(|coordinator, context| coordinator.fetch_offsets(context, request)).unwrap();
        fetched.unstable.is_empty().then(|| fetched.topics[0].1[0].offset)
    }

    fn offset(&mut self, topic: &str) -> i64 {
        self.fetch_offset(topic, false).unwrap()
    }

    fn state(&self) -> GroupState {
        self.coordinator.describe(&self.image, "g").state
    }
}

#[test]
fn the_first_members_wait_for_more_and_get_their_assignments_after_the_commit() {
    let mut harness = Harness::new();
    let first_response = answered(harness.join(JoinRequest { requires_member_id: true, ..join_request("") }).unwrap());
    let Ok(JoinResponse::IdRequired(id)) = first_response else { panic!("{first_response:?}") };
    let first = harness.join(join_request(&id)).unwrap();
    harness.advance(INITIAL_DELAY - 1);
    let second = harness.join(join_request("")).unwrap();
    harness.advance(INITIAL_DELAY);
    assert!(is_waiting(&first), "a newcomer prolongs the wait");
    harness.advance(1);
    let leader = joined(first);
    let follower = joined(second);
    assert_eq!((leader.generation, &leader.leader, leader.members.len(), follower.members.len()), (1, &id, 2, 0));

    let follower_sync = harness.sync(&follower).unwrap();
    let leader_sync = harness.sync(&leader).unwrap();
    assert!(is_waiting(&follower_sync) && is_waiting(&leader_sync));
    assert_eq!(code(harness.commit(Some(&leader), "t", 1)), Some(ErrorCode::RebalanceInProgress));
    harness.commit_writes();
    assert_eq!(answered(follower_sync).unwrap().assignment, follower.member_id.as_bytes());
    assert_eq!(answered(leader_sync).unwrap().assignment, id.as_bytes());
}

#[test]
fn wrong_joins_get_kafkas_errors() {
    let mut harness = Harness::new();
    assert_eq!(code(harness.join(join_request("unknown"))), Some(ErrorCode::UnknownMemberId));
    assert_eq!(code(harness.join(join_with_protocols("", &[]))), Some(ErrorCode::InconsistentGroupProtocol));
    harness.form_group([join_request("")]);
    for (request, expected) in [
        (JoinRequest { session_timeout_ms: -1, ..join_request("") }, ErrorCode::InvalidSessionTimeout),
        (JoinRequest { session_timeout_ms: 5999, ..join_request("") }, ErrorCode::InvalidSessionTimeout),
        (JoinRequest { protocol_type: "connect".into(), ..join_request("") }, ErrorCode::InconsistentGroupProtocol),
        (join_with_protocols("", &["other"]), ErrorCode::InconsistentGroupProtocol),
        (join_request("unknown"), ErrorCode::UnknownMemberId),
        (join_with_protocols("", &["range"; 33]), ErrorCode::InvalidRequest),
        (JoinRequest { group: "g".repeat(4097), ..join_request("") }, ErrorCode::InvalidGroupId),
    ] {
        assert_eq!(code(harness.join(request)), Some(expected));
    }
    let mut huge = join_request("");
    huge.protocols[0].metadata = vec![0; super::MAX_GROUP_BYTES];
    assert_eq!(code(harness.join(huge)), Some(ErrorCode::GroupMaxSizeReached));
    assert_eq!(harness.state(), GroupState::Stable);
}

#[test]
fn members_vote_among_the_protocols_that_all_support() {
    let preferences = [&["x", "a", "b"][..], &["b", "a"], &["x", "b", "a"]];
    let [leader, ..] = Harness::new().form_group(preferences.map(|protocols| join_with_protocols("", protocols)));
    assert_eq!(leader.protocol, "b");
}

#[test]
fn members_commit_while_a_rebalance_is_prepared_and_one_that_does_not_join_is_left_out() {
    let mut harness = Harness::new();
    let [leader, idler] = harness.form_group([join_request(""), join_request("")]);
    assert_eq!(joined(harness.join(join_request(&idler.member_id)).unwrap()).generation, 1, "a repeat changes nothing");
    let newcomer = harness.join(join_request("")).unwrap();
    assert_eq!(harness.heartbeat(&leader), Some(ErrorCode::RebalanceInProgress));
    harness.commit(Some(&leader), "t", 7).unwrap();
    harness.commit_writes();
    let again = harness.join(join_request(&leader.member_id)).unwrap();
    for _ in 0..REBALANCE_TIMEOUT {
        assert_eq!((harness.heartbeat(&idler), is_waiting(&again)), (Some(ErrorCode::RebalanceInProgress), true));
        harness.advance(1);
    }
    assert_eq!((joined(again).members.len(), joined(newcomer).generation, harness.offset("t")), (2, 2, 7));
    assert_eq!(harness.heartbeat(&idler), Some(ErrorCode::UnknownMemberId));
    assert_eq!(harness.heartbeat(&leader), Some(ErrorCode::IllegalGeneration));
}

#[test]
fn a_silent_member_is_removed_and_the_last_to_leave_empties_the_group() {
    let mut harness = Harness::new();
    let [silent, live] = harness.form_group([join_request(""), join_request("")]);
    harness.advance(SESSION_TIMEOUT - 1);
    assert_eq!(harness.heartbeat(&live), None);
    harness.advance(1);
    assert_eq!(harness.heartbeat(&silent), Some(ErrorCode::UnknownMemberId));
    let live = joined(harness.join(join_request(&live.member_id)).unwrap());
    assert_eq!((live.generation, &live.leader), (2, &live.member_id));
    assert_eq!(harness.leave(member_with_id("unknown")), Some(ErrorCode::UnknownMemberId));
    assert_eq!(harness.leave(member_with_id(&live.member_id)), None);
    harness.commit_writes();
    harness.fail_over();
    assert_eq!((harness.state(), harness.coordinator.describe(&harness.image, "g").generation), (GroupState::Empty, 3));
}

#[test]
fn a_leader_that_never_assigns_is_removed_despite_its_heartbeats() {
    let mut harness = Harness::new();
    let waiting = [join_request(""), join_request("")].map(|request| harness.join(request).unwrap());
    harness.advance(2 * INITIAL_DELAY);
    let [leader, follower] = waiting.map(joined);
    let syncing = harness.sync(&follower).unwrap();
    for _ in 0..REBALANCE_TIMEOUT {
        assert_eq!(harness.heartbeat(&leader), None);
        harness.advance(1);
    }
    assert_eq!(code(answered(syncing)), Some(ErrorCode::RebalanceInProgress));
    assert_eq!(harness.heartbeat(&leader), Some(ErrorCode::UnknownMemberId));
}

#[test]
fn a_static_member_returns_to_its_assignment_and_fences_its_old_process() {
    let mut harness = Harness::new();
    let [old, other] = harness.form_group([static_join("a"), join_request("")]);
    let returning = harness.join(static_join("a")).unwrap();
    assert!(is_waiting(&returning));
    harness.commit_writes();
    let new = joined(returning);
    assert_eq!((new.generation, new.skip_assignment, &new.leader), (1, true, &new.member_id));
    harness.fail_over();
    assert_eq!(answered(harness.sync(&new).unwrap()).unwrap().assignment, old.member_id.as_bytes());
    assert_eq!(harness.heartbeat(&other), None);
    let stale = MemberIdentity { id: old.member_id, instance: Some("a".into()) };
    assert_eq!(
        code(harness.join(JoinRequest { member: stale.clone(), ..join_request("") })),
        Some(ErrorCode::FencedInstanceId)
    );
    assert_eq!(harness.leave(stale), Some(ErrorCode::FencedInstanceId));

    let returning = harness.join(JoinRequest { can_skip_assignment: false, ..static_join("a") }).unwrap();
    harness.commit_writes();
    assert_eq!(joined(returning).leader, new.member_id, "an older client is not told that it leads");
    let mut changed = static_join("a");
    changed.protocols[0].metadata = Subscription::encode(&["u"]);
    let changed = harness.join(changed).unwrap();
    assert_eq!(harness.heartbeat(&other), Some(ErrorCode::RebalanceInProgress));
    assert_eq!(harness.leave(static_join("a").member), None);
    assert_eq!(code(answered(changed)), Some(ErrorCode::UnknownMemberId));
}

#[test]
fn a_write_that_fails_shows_no_offset_and_gives_no_assignment() {
    let mut harness = Harness::new();
    assert_eq!(
        code(harness.commit(Some(&Harness::new().form_group([join_request("")])[0]), "t", 1)),
        Some(ErrorCode::IllegalGeneration)
    );
    let first = harness.commit(None, "t", 1).unwrap();
    assert_eq!((harness.offset("t"), is_waiting(&first)), (-1, true));
    harness.commit_writes();
    let second = harness.commit(None, "t", 2).unwrap();
    harness.refuse_writes();
    assert_eq!((code(answered(first)), code(answered(second))), (None, Some(ErrorCode::CoordinatorNotAvailable)));
    assert_eq!(harness.offset("t"), 1);

    let waiting = harness.join(join_request("")).unwrap();
    assert_eq!(code(harness.commit(None, "t", 3)), Some(ErrorCode::UnknownMemberId));
    harness.advance(INITIAL_DELAY);
    let syncing = harness.sync(&joined(waiting)).unwrap();
    harness.refuse_writes();
    assert_eq!(code(answered(syncing)), Some(ErrorCode::CoordinatorNotAvailable));
    assert_eq!(harness.state(), GroupState::PreparingRebalance);
}

#[test]
fn deleting_a_group_also_deletes_its_uncommitted_offsets() {
    let mut harness = Harness::new();
    let [member] = harness.form_group([join_request("")]);
    harness.commit(Some(&member), "t", 1).unwrap();
    harness.commit(Some(&member), "u", 1).unwrap();
    assert_eq!(
        code(harness.call(|coordinator, context| coordinator.delete(context, "g"))),
        Some(ErrorCode::NonEmptyGroup)
    );
    let topics = vec![("t".into(), vec![0, 1]), ("u".into(), vec![0])];
    let deleting = harness.call(|coordinator, context| {
        coordinator.delete_offsets(context, DeleteOffsetsRequest { group: "g".into(), topics })
    });
    let outcomes: Vec<_> = deleting
        .unwrap()
        .0
        .into_iter()
        .flat_map(|(_, partitions)| partitions)
        .map(|(_, outcome)| outcome.err())
        .collect();
    assert_eq!(outcomes, [Some(ErrorCode::GroupSubscribedToTopic), Some(ErrorCode::UnknownTopicOrPartition), None]);
    harness.leave(member_with_id(&member.member_id));
    harness.call(|coordinator, context| coordinator.delete(context, "g")).unwrap();
    harness.commit_writes();
    assert_eq!((harness.state(), harness.coordinator.memory_bytes()), (GroupState::Dead, 0));
    harness.fail_over();
    assert_eq!((harness.state(), harness.offset("t")), (GroupState::Dead, -1));
}

#[test]
fn offsets_expire_once_nobody_has_needed_them_for_a_week() {
    let mut harness = Harness::new();
    let [member] = harness.form_group([JoinRequest { session_timeout_ms: 1_800_000, ..join_request("") }]);
    harness.commit(Some(&member), "t", 1).unwrap();
    harness.commit(Some(&member), "u", 2).unwrap();
    for _ in 0..WEEK / 1200 + 1 {
        harness.advance(1200);
        assert_eq!(harness.heartbeat(&member), None);
    }
    assert_eq!((harness.offset("t"), harness.offset("u")), (1, -1));
    harness.leave(member_with_id(&member.member_id));
    harness.advance(WEEK - 1);
    assert_eq!(harness.offset("t"), 1);
    harness.advance(601);
    assert_eq!((harness.offset("t"), harness.state()), (-1, GroupState::Dead));
}

#[test]
fn a_recreated_topic_inherits_no_offsets() {
    let mut harness = Harness::new();
    harness.commit(None, "t", 5).unwrap();
    harness.commit_writes();
    harness.change(json!([{"DeleteTopic": 1}]));
    harness.create_topic("t");
    assert_eq!(harness.offset("t"), -1);
    harness.advance(600);
    harness.fail_over();
    assert_eq!(harness.state(), GroupState::Dead);
}

#[test]
fn a_full_shard_takes_nothing_new_and_serves_what_it_has() {
    let mut harness = Harness::new();
    let [member] = harness.form_group([join_request("")]);
    harness.commit(Some(&member), "t", 1).unwrap();
    harness.commit_writes();
    harness.free_bytes = 0;
    assert_eq!(code(harness.commit(Some(&member), "u", 1)), Some(ErrorCode::PolicyViolation));
    assert_eq!(code(harness.join(join_request(""))), Some(ErrorCode::PolicyViolation));
    assert_eq!(code(harness.commit(Some(&member), "t", 2)), None);
    let member = joined(harness.join(join_request(&member.member_id)).unwrap());
    assert_eq!(code(harness.sync(&member)), None);
}

#[test]
fn a_record_of_a_later_version_is_refused() {
    let mut harness = Harness::new();
    harness.commit(None, "t", 5).unwrap();
    harness.commit_writes();
    let (header, mut record) = harness.log[0].clone();
    record.value = record.value.map(|value| [&[0, 2], &value[2..]].concat().into());
    assert!(harness.coordinator.replay(harness.began, &header, &record).is_err());
}
