//! A coordinator in virtual time, over a log that is a list of batches.

use std::time::{Duration, Instant};

use super::messages::*;
use abreast_net::assignment::Subscription;
use abreast_net::groups::CONSUMER;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{Record, Records};
use serde_json::json;

use super::{Context, GroupCoordinator, MAX_SHARD_BYTES, PendingResponse};
use crate::coordinator::StateMachine;
use crate::metadata::{ChangeSet, Image};

const DELAY: u64 = 3;
const SESSION: u64 = 10;
const REBALANCE: u64 = 30;
const WEEK: u64 = 7 * 86_400;

struct World {
    coordinator: GroupCoordinator,
    image: Image,
    began: Instant,
    elapsed: Duration,
    free_bytes: usize,
    log: Vec<Record>,
}

fn named(id: &str) -> MemberIdentity {
    MemberIdentity { id: id.into(), instance: None }
}

fn joining(id: &str) -> JoinRequest {
    offering(id, &["range"])
}

fn offering(id: &str, protocols: &[&str]) -> JoinRequest {
    let offer = |name: &&str| Protocol { name: name.to_string(), metadata: Subscription::encode(&["t"]) };
    JoinRequest {
        group: "g".into(),
        member: named(id),
        client_id: "client".into(),
        session_timeout_ms: SESSION as i32 * 1000,
        rebalance_timeout_ms: REBALANCE as i32 * 1000,
        protocol_type: CONSUMER.into(),
        protocols: protocols.iter().map(offer).collect(),
        requires_member_id: false,
        can_skip_assignment: true,
    }
}

fn as_instance(instance: &str) -> JoinRequest {
    JoinRequest { member: MemberIdentity { id: String::new(), instance: Some(instance.into()) }, ..joining("") }
}

fn code<T>(outcome: Result<T, Refusal>) -> Option<ErrorCode> {
    outcome.err().map(|refusal| refusal.code())
}

fn is_waiting<T>(later: &PendingResponse<T>) -> bool {
    later.is_empty()
}

#[track_caller]
fn answered<T>(mut later: PendingResponse<T>) -> Result<T, Refusal> {
    later.try_recv().expect("an answer")
}

#[track_caller]
fn joined(later: PendingResponse<JoinResponse>) -> Generation {
    match answered(later).unwrap() {
        JoinResponse::Generation(generation) => generation,
        other => panic!("{other:?}"),
    }
}

impl World {
    /// With topics `t` and `u`, of one partition each.
    fn new() -> World {
        let (began, image, free_bytes) = (Instant::now(), Image::default(), MAX_SHARD_BYTES);
        let coordinator = GroupCoordinator::new(began, 0);
        let mut world = World { coordinator, image, began, elapsed: Duration::ZERO, free_bytes, log: Vec::new() };
        world.make_topic("t");
        world.make_topic("u");
        world.fail_over();
        world
    }

    fn change(&mut self, changes: serde_json::Value) {
        let set = json!({"format": 1, "based_on": self.image.version, "changes": changes});
        assert!(self.image.apply(&serde_json::from_value::<ChangeSet>(set).unwrap()));
    }

    fn make_topic(&mut self, name: &str) {
        let id = self.image.last_topic.0 + 1;
        let state = json!({
            "replicas": [1], "leader": 1, "isr": [1], "elr": [], "last_complete": [], "damaged": [], "benched": [],
            "min_isr": 1, "leader_epoch": 0, "partition_epoch": 0,
        });
        let topic = json!({"Topic": {"id": id, "name": name, "overrides": {}}});
        self.change(json!([topic, {"Partition": [{"topic": id, "index": 0}, state]}]));
    }

    fn ask<T>(&mut self, request: impl FnOnce(&mut GroupCoordinator, &Context) -> T) -> T {
        let (now, clock) = (self.began + self.elapsed, self.elapsed.as_millis() as i64);
        let settings = &self.image.cluster_settings();
        request(
            &mut self.coordinator,
            &Context { now, clock, image: &self.image, settings, free_bytes: self.free_bytes },
        )
    }

    /// Commits all that is queued.
    fn store(&mut self) {
        for (number, batch) in self.coordinator.take_writes() {
            self.log.extend(Records::open(&batch.freeze()).unwrap().map(Result::unwrap));
            self.ask(|it, context| it.on_written(context, number, Ok(())));
        }
    }

    fn refuse_writes(&mut self) {
        for (number, _) in self.coordinator.take_writes() {
            let refusal = Refusal::new(ErrorCode::CoordinatorNotAvailable, "too few replicas");
            self.ask(|it, context| it.on_written(context, number, Err(refusal)));
        }
    }

    fn pass(&mut self, seconds: u64) {
        let until = self.elapsed + Duration::from_secs(seconds);
        while self.coordinator.deadline() <= self.began + until {
            self.elapsed = self.elapsed.max(self.coordinator.deadline() - self.began);
            self.ask(GroupCoordinator::on_timer);
            self.store();
        }
        self.elapsed = until;
    }

    /// A new coordinator reads the log, compacted.
    fn fail_over(&mut self) {
        let now = self.began + self.elapsed;
        self.coordinator = GroupCoordinator::new(now, 1 + self.log.len() as u64);
        for (place, record) in self.log.iter().enumerate() {
            if self.log[place + 1..].iter().all(|later| later.key != record.key) {
                self.coordinator.replay(now, record).unwrap();
            }
        }
        self.ask(GroupCoordinator::open);
    }

    fn join(&mut self, request: JoinRequest) -> Result<PendingResponse<JoinResponse>, Refusal> {
        self.ask(|it, context| it.join(context, request, [127, 0, 0, 1].into()))
    }

    /// A leader gives each member its own id for an assignment.
    fn sync(&mut self, joined: &Generation) -> Result<PendingResponse<SyncResponse>, Refusal> {
        let assignments = joined.members.iter().map(|(name, _)| (name.id.clone(), name.id.clone().into())).collect();
        let (group, generation, member) = ("g".into(), joined.generation, named(&joined.member_id));
        let request = SyncRequest { group, generation, member, protocol_type: None, protocol: None, assignments };
        self.ask(|it, context| it.sync(context, request))
    }

    /// A stable group of these, of which the first leads.
    fn form<const N: usize>(&mut self, requests: [JoinRequest; N]) -> [Generation; N] {
        let waiting = requests.map(|request| self.join(request).unwrap());
        self.pass(2 * DELAY);
        let members = waiting.map(joined);
        members.iter().for_each(|member| drop(self.sync(member).unwrap()));
        self.store();
        assert_eq!(self.state(), GroupState::Stable);
        members
    }

    fn beat(&mut self, joined: &Generation) -> Option<ErrorCode> {
        let request =
            HeartbeatRequest { group: "g".into(), generation: joined.generation, member: named(&joined.member_id) };
        code(self.ask(|it, context| it.heartbeat(context, &request)))
    }

    fn leave(&mut self, member: MemberIdentity) -> Option<ErrorCode> {
        let request = LeaveRequest { group: "g".into(), members: vec![member] };
        self.ask(|it, context| it.leave(context, request)).0[0].1.err()
    }

    fn commit(&mut self, by: Option<&Generation>, topic: &str, offset: i64) -> Result<PendingResponse<()>, Refusal> {
        let (generation, member) =
            by.map_or((-1, MemberIdentity::default()), |it| (it.generation, named(&it.member_id)));
        let offset = PartitionOffset { partition: 0, offset, leader_epoch: 4, metadata: "note".into() };
        let topics = vec![(topic.into(), vec![offset])];
        let request = CommitRequest { group: "g".into(), generation, member, retention_ms: None, topics };
        self.ask(|it, context| it.commit(context, request)).map(|(_, later)| later)
    }

    fn offset(&mut self, topic: &str) -> i64 {
        let request = FetchOffsetsRequest { group: "g".into(), topics: Some(vec![(topic.into(), vec![0])]) };
        self.ask(|it, context| it.fetch_offsets(context, request)).unwrap().topics[0].1[0].offset
    }

    fn state(&self) -> GroupState {
        self.coordinator.describe("g").state
    }
}

#[test]
fn the_first_members_gather_and_get_their_assignments_once_those_are_committed() {
    let mut world = World::new();
    let invited = answered(world.join(JoinRequest { requires_member_id: true, ..joining("") }).unwrap());
    let Ok(JoinResponse::IdRequired(id)) = invited else { panic!("{invited:?}") };
    let first = world.join(joining(&id)).unwrap();
    world.pass(DELAY - 1);
    let second = world.join(joining("")).unwrap();
    world.pass(DELAY);
    assert!(is_waiting(&first), "a newcomer prolongs the wait");
    world.pass(1);
    let (leader, follower) = (joined(first), joined(second));
    assert_eq!((leader.generation, &leader.leader, leader.members.len(), follower.members.len()), (1, &id, 2, 0));

    let (early, own) = (world.sync(&follower).unwrap(), world.sync(&leader).unwrap());
    assert!(is_waiting(&early) && is_waiting(&own));
    assert_eq!(code(world.commit(Some(&leader), "t", 1)), Some(ErrorCode::RebalanceInProgress));
    world.store();
    assert_eq!(answered(early).unwrap().assignment, follower.member_id.as_bytes());
    assert_eq!(answered(own).unwrap().assignment, id.as_bytes());
}

#[test]
fn wrong_joins_get_kafkas_errors() {
    let mut world = World::new();
    assert_eq!(code(world.join(joining("stranger"))), Some(ErrorCode::UnknownMemberId));
    assert_eq!(code(world.join(offering("", &[]))), Some(ErrorCode::InconsistentGroupProtocol));
    world.form([joining("")]);
    for (request, expected) in [
        (JoinRequest { session_timeout_ms: -1, ..joining("") }, ErrorCode::InvalidSessionTimeout),
        (JoinRequest { session_timeout_ms: 5999, ..joining("") }, ErrorCode::InvalidSessionTimeout),
        (JoinRequest { protocol_type: "connect".into(), ..joining("") }, ErrorCode::InconsistentGroupProtocol),
        (offering("", &["other"]), ErrorCode::InconsistentGroupProtocol),
        (joining("stranger"), ErrorCode::UnknownMemberId),
        (offering("", &["range"; 33]), ErrorCode::InvalidRequest),
        (JoinRequest { group: "g".repeat(4097), ..joining("") }, ErrorCode::InvalidGroupId),
    ] {
        assert_eq!(code(world.join(request)), Some(expected));
    }
    let mut huge = joining("");
    huge.protocols[0].metadata = vec![0; super::MAX_GROUP_BYTES];
    assert_eq!(code(world.join(huge)), Some(ErrorCode::GroupMaxSizeReached));
    assert_eq!(world.state(), GroupState::Stable);
}

#[test]
fn members_vote_among_the_protocols_that_all_support() {
    let wishes = [&["x", "a", "b"][..], &["b", "a"], &["x", "b", "a"]];
    let [leader, ..] = World::new().form(wishes.map(|protocols| offering("", protocols)));
    assert_eq!(leader.protocol, "b");
}

#[test]
fn members_commit_while_a_rebalance_is_prepared_and_one_that_does_not_join_is_left_out() {
    let mut world = World::new();
    let [leader, idler] = world.form([joining(""), joining("")]);
    assert_eq!(joined(world.join(joining(&idler.member_id)).unwrap()).generation, 1, "a repeat changes nothing");
    let newcomer = world.join(joining("")).unwrap();
    assert_eq!(world.beat(&leader), Some(ErrorCode::RebalanceInProgress));
    world.commit(Some(&leader), "t", 7).unwrap();
    world.store();
    let again = world.join(joining(&leader.member_id)).unwrap();
    for _ in 0..REBALANCE {
        assert_eq!((world.beat(&idler), is_waiting(&again)), (Some(ErrorCode::RebalanceInProgress), true));
        world.pass(1);
    }
    assert_eq!((joined(again).members.len(), joined(newcomer).generation, world.offset("t")), (2, 2, 7));
    assert_eq!(world.beat(&idler), Some(ErrorCode::UnknownMemberId));
    assert_eq!(world.beat(&leader), Some(ErrorCode::IllegalGeneration));
}

#[test]
fn a_silent_member_is_expelled_and_the_last_to_leave_empties_the_group() {
    let mut world = World::new();
    let [silent, live] = world.form([joining(""), joining("")]);
    world.pass(SESSION - 1);
    assert_eq!(world.beat(&live), None);
    world.pass(1);
    assert_eq!(world.beat(&silent), Some(ErrorCode::UnknownMemberId));
    let live = joined(world.join(joining(&live.member_id)).unwrap());
    assert_eq!((live.generation, &live.leader), (2, &live.member_id));
    assert_eq!(world.leave(named("stranger")), Some(ErrorCode::UnknownMemberId));
    assert_eq!(world.leave(named(&live.member_id)), None);
    world.store();
    world.fail_over();
    assert_eq!((world.state(), world.coordinator.describe("g").generation), (GroupState::Empty, 3));
}

#[test]
fn a_leader_that_never_assigns_is_expelled_however_it_beats() {
    let mut world = World::new();
    let waiting = [joining(""), joining("")].map(|request| world.join(request).unwrap());
    world.pass(2 * DELAY);
    let [leader, follower] = waiting.map(joined);
    let syncing = world.sync(&follower).unwrap();
    for _ in 0..REBALANCE {
        assert_eq!(world.beat(&leader), None);
        world.pass(1);
    }
    assert_eq!(code(answered(syncing)), Some(ErrorCode::RebalanceInProgress));
    assert_eq!(world.beat(&leader), Some(ErrorCode::UnknownMemberId));
}

#[test]
fn a_static_member_returns_to_its_assignment_and_fences_its_old_self() {
    let mut world = World::new();
    let [old, other] = world.form([as_instance("a"), joining("")]);
    let returning = world.join(as_instance("a")).unwrap();
    assert!(is_waiting(&returning));
    world.store();
    let new = joined(returning);
    assert_eq!((new.generation, new.skip_assignment, &new.leader), (1, true, &new.member_id));
    world.fail_over();
    assert_eq!(answered(world.sync(&new).unwrap()).unwrap().assignment, old.member_id.as_bytes());
    assert_eq!(world.beat(&other), None);
    let stale = MemberIdentity { id: old.member_id, instance: Some("a".into()) };
    assert_eq!(
        code(world.join(JoinRequest { member: stale.clone(), ..joining("") })),
        Some(ErrorCode::FencedInstanceId)
    );
    assert_eq!(world.leave(stale), Some(ErrorCode::FencedInstanceId));

    let returning = world.join(JoinRequest { can_skip_assignment: false, ..as_instance("a") }).unwrap();
    world.store();
    assert_eq!(joined(returning).leader, new.member_id, "an older client is not told that it leads");
    let mut changed = as_instance("a");
    changed.protocols[0].metadata = Subscription::encode(&["u"]);
    let changed = world.join(changed).unwrap();
    assert_eq!(world.beat(&other), Some(ErrorCode::RebalanceInProgress));
    assert_eq!(world.leave(as_instance("a").member), None);
    assert_eq!(code(answered(changed)), Some(ErrorCode::UnknownMemberId));
}

#[test]
fn a_write_that_fails_shows_no_offset_and_gives_no_assignment() {
    let mut world = World::new();
    assert_eq!(
        code(world.commit(Some(&World::new().form([joining("")])[0]), "t", 1)),
        Some(ErrorCode::IllegalGeneration)
    );
    let first = world.commit(None, "t", 1).unwrap();
    assert_eq!((world.offset("t"), is_waiting(&first)), (-1, true));
    world.store();
    let second = world.commit(None, "t", 2).unwrap();
    world.refuse_writes();
    assert_eq!((code(answered(first)), code(answered(second))), (None, Some(ErrorCode::CoordinatorNotAvailable)));
    assert_eq!(world.offset("t"), 1);

    let waiting = world.join(joining("")).unwrap();
    assert_eq!(code(world.commit(None, "t", 3)), Some(ErrorCode::UnknownMemberId));
    world.pass(DELAY);
    let syncing = world.sync(&joined(waiting)).unwrap();
    world.refuse_writes();
    assert_eq!(code(answered(syncing)), Some(ErrorCode::CoordinatorNotAvailable));
    assert_eq!(world.state(), GroupState::PreparingRebalance);
}

#[test]
fn deleting_a_group_takes_the_commits_under_way_with_it() {
    let mut world = World::new();
    let [member] = world.form([joining("")]);
    world.commit(Some(&member), "t", 1).unwrap();
    world.commit(Some(&member), "u", 1).unwrap();
    assert_eq!(code(world.ask(|it, context| it.delete(context, "g"))), Some(ErrorCode::NonEmptyGroup));
    let topics = vec![("t".into(), vec![0, 1]), ("u".into(), vec![0])];
    let deleting =
        world.ask(|it, context| it.delete_offsets(context, DeleteOffsetsRequest { group: "g".into(), topics }));
    let outcomes: Vec<_> = deleting.unwrap().0.into_iter().flat_map(|(_, it)| it).map(|(_, it)| it.err()).collect();
    assert_eq!(outcomes, [Some(ErrorCode::GroupSubscribedToTopic), Some(ErrorCode::UnknownTopicOrPartition), None]);
    world.leave(named(&member.member_id));
    world.ask(|it, context| it.delete(context, "g")).unwrap();
    world.store();
    assert_eq!((world.state(), world.coordinator.memory_bytes()), (GroupState::Dead, 0));
    world.fail_over();
    assert_eq!((world.state(), world.offset("t")), (GroupState::Dead, -1));
}

#[test]
fn offsets_expire_once_nobody_has_needed_them_for_a_week() {
    let mut world = World::new();
    let [member] = world.form([JoinRequest { session_timeout_ms: 1_800_000, ..joining("") }]);
    world.commit(Some(&member), "t", 1).unwrap();
    world.commit(Some(&member), "u", 2).unwrap();
    for _ in 0..WEEK / 1200 + 1 {
        world.pass(1200);
        assert_eq!(world.beat(&member), None);
    }
    assert_eq!((world.offset("t"), world.offset("u")), (1, -1));
    world.leave(named(&member.member_id));
    world.pass(WEEK - 1);
    assert_eq!(world.offset("t"), 1);
    world.pass(601);
    assert_eq!((world.offset("t"), world.state()), (-1, GroupState::Dead));
}

#[test]
fn a_recreated_topic_inherits_no_offsets() {
    let mut world = World::new();
    world.commit(None, "t", 5).unwrap();
    world.store();
    world.change(json!([{"DeleteTopic": 1}]));
    world.make_topic("t");
    assert_eq!(world.offset("t"), -1);
    world.pass(600);
    world.fail_over();
    assert_eq!(world.state(), GroupState::Dead);
}

#[test]
fn a_full_shard_takes_nothing_new_and_serves_what_it_has() {
    let mut world = World::new();
    let [member] = world.form([joining("")]);
    world.commit(Some(&member), "t", 1).unwrap();
    world.store();
    world.free_bytes = 0;
    assert_eq!(code(world.commit(Some(&member), "u", 1)), Some(ErrorCode::PolicyViolation));
    assert_eq!(code(world.join(joining(""))), Some(ErrorCode::PolicyViolation));
    assert_eq!(code(world.commit(Some(&member), "t", 2)), None);
    let member = joined(world.join(joining(&member.member_id)).unwrap());
    assert_eq!(code(world.sync(&member)), None);
}

#[test]
fn a_record_of_a_later_version_is_refused() {
    let mut world = World::new();
    world.commit(None, "t", 5).unwrap();
    world.store();
    let mut record = world.log[0].clone();
    record.value = record.value.map(|value| [&[0, 2], &value[2..]].concat().into());
    assert!(world.coordinator.replay(world.began, &record).is_err());
}
