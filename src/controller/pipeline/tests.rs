use abreast_record::DirectoryId;

use super::*;
use crate::controller::AdminChange;
use crate::controller::quorum::VoterId;

/// A pipeline whose writes are committed at once. Its callers have no identity.
struct Active {
    pipeline: Pipeline<()>,
    now: Instant,
    written: Vec<ChangeSet>,
}

impl Active {
    fn take_over(image: Image, founding_level: FeatureLevel) -> Active {
        let now = Instant::now();
        let known = TakeOver {
            node: NodeId(1),
            term: 1,
            image,
            file_settings: Overrides::new(),
            founding_level,
            heartbeats: LastHeartbeats::default(),
        };
        let mut active = Active { pipeline: Pipeline::take_over(now, 0, known), now, written: Vec::new() };
        active.commit();
        active
    }

    /// At level 1, with brokers 1 and 2 and the controller-only node 3, all of this build.
    fn with_nodes() -> Active {
        let mut active = Active::take_over(Image::default(), FeatureLevel::FIRST);
        for node in [1, 2] {
            active.register(node).unwrap();
        }
        (1..=3).for_each(|node| drop(active.heartbeat(node, Some(Release::this_build())).unwrap()));
        active
    }

    fn commit(&mut self) {
        if let Some(set) = self.pipeline.next_write() {
            self.written.push(set);
            self.pipeline.on_committed();
        }
    }

    /// Waits out the propagation, without moving the clock of later requests.
    fn request(&mut self, node: u32, request: Request) -> Result<Response, Refusal> {
        self.pipeline.on_request(self.now, NodeId(node), request, ());
        self.commit();
        self.pipeline.take_completions(self.now + LEVEL_PROPAGATION_TIMEOUT).pop().unwrap().outcome
    }

    fn register(&mut self, node: u32) -> Result<Response, Refusal> {
        let registration = Registration {
            directory: DirectoryId(1),
            open_count: 1,
            incarnation: 1,
            rack: None,
            requires_authentication: false,
            shards: vec!["host:1".into()],
            listeners: Default::default(),
            clean_stop: None,
            intact: BTreeSet::new(),
            suspect: BTreeSet::new(),
        };
        self.request(node, Request::Register(registration))
    }

    fn heartbeat_request(&self, node: u32, release: Option<Release>) -> Request {
        let image = self.pipeline.image();
        Request::Heartbeat(Heartbeat {
            epoch: image.nodes.get(&NodeId(node)).map(|node| node.epoch),
            version: image.version,
            leaving: false,
            voter: (node == 3).then(|| (VoterId::default(), "host:3".into())),
            lacks_controller: false,
            release,
            ..Heartbeat::default()
        })
    }

    fn heartbeat(&mut self, node: u32, release: Option<Release>) -> Result<Response, Refusal> {
        self.request(node, self.heartbeat_request(node, release))
    }

    fn raise(&mut self) -> Result<Response, Refusal> {
        self.request(1, Request::RaiseLevel(FeatureLevel(2)))
    }
}

fn create_topic() -> Request {
    create_topic_named("t")
}

fn create_topic_named(name: &str) -> Request {
    let (assignment, settings) = Default::default();
    let change = AdminChange::CreateTopic {
        name: name.into(),
        partitions: None,
        replication_factor: None,
        assignment,
        settings,
    };
    Request::Admin(AdminRequest::new(change, Duration::MAX))
}

#[test]
fn only_an_empty_cluster_takes_the_founding_level() {
    assert_eq!(Active::take_over(Image::default(), FeatureLevel(2)).pipeline.image().level, FeatureLevel(2));
    let running = Active::with_nodes().pipeline.image().clone();
    assert_eq!(Active::take_over(running, FeatureLevel(2)).pipeline.image().level, FeatureLevel::FIRST);
}

#[test]
fn the_level_is_raised_only_when_every_node_runs_and_supports_it() {
    let mut active = Active::with_nodes();
    active.now += 2 * NOT_RUNNING_AFTER;
    active.heartbeat(1, Some(Release::this_build())).unwrap();
    active.heartbeat(3, None).unwrap();
    let refusal = active.raise().unwrap_err();
    let named =
        ["node 1", "node 2 does not answer", "node 3 runs version 0.1.0"].map(|words| refusal.message.contains(words));
    assert_eq!((refusal.code(), named), (ErrorCode::FeatureUpdateFailed, [false, true, true]), "{refusal}");
    assert!(active.written.iter().all(|set| set.format == 1));

    (2..=3).for_each(|node| drop(active.heartbeat(node, Some(Release::this_build())).unwrap()));
    active.raise().unwrap();
    let raised = active.pipeline.image().clone();
    assert_eq!((raised.level, active.written.last().unwrap().format), (FeatureLevel(2), 2));
    active.raise().unwrap();
    active.request(1, Request::RaiseLevel(FeatureLevel::FIRST)).unwrap();
    assert_eq!(*active.pipeline.image(), raised);
}

#[test]
fn a_users_topic_never_becomes_the_transaction_log() {
    let mut active = Active::with_nodes();
    active.request(1, create_topic_named(TRANSACTIONS_TOPIC)).unwrap();
    assert!(!active.pipeline.image().is_internal_topic(TRANSACTIONS_TOPIC));
    assert!(active.raise().unwrap_err().message.contains(TRANSACTIONS_TOPIC));
}

#[test]
fn a_node_without_metadata_does_not_take_the_level_to_be_too_low() {
    assert_eq!(Image::default().require_level(FeatureLevel(2), "it").unwrap_err().code(), ErrorCode::NotController);
}

#[test]
fn a_controller_that_has_said_that_it_is_stopping_is_in_the_way_at_once() {
    let mut active = Active::with_nodes();
    (1..=2).for_each(|node| drop(active.heartbeat(node, Some(Release::this_build())).unwrap()));
    let Request::Heartbeat(heartbeat) = active.heartbeat_request(3, Some(Release::this_build())) else { panic!() };
    active.request(3, Request::Heartbeat(Heartbeat { leaving: true, ..heartbeat })).unwrap();
    assert!(active.raise().unwrap_err().message.contains("node 3 does not answer"));
}

#[test]
fn a_raise_is_answered_once_it_is_committed_and_every_node_has_it() {
    let mut active = Active::with_nodes();
    active.pipeline.on_request(active.now, NodeId(1), Request::RaiseLevel(FeatureLevel(2)), ());
    assert!(active.pipeline.take_completions(active.now + LEVEL_PROPAGATION_TIMEOUT).is_empty());
    active.commit();
    let completions_after_heartbeat = |node| {
        let heartbeat = active.heartbeat_request(node, Some(Release::this_build()));
        active.pipeline.on_request(active.now, NodeId(node), heartbeat, ());
        active.pipeline.take_completions(active.now).len()
    };
    assert_eq!([1, 2, 3].map(completions_after_heartbeat), [1, 1, 2]);
}

#[test]
fn after_the_raise_an_old_node_is_refused_and_cannot_register() {
    let mut active = Active::with_nodes();
    active.raise().unwrap();
    for outcome in [active.heartbeat(2, None), active.heartbeat(4, None), active.register(4)] {
        assert_eq!(outcome.unwrap_err().code(), ErrorCode::StaleBrokerEpoch);
    }
    assert!(!active.pipeline.image().nodes.contains_key(&NodeId(4)));
}

#[test]
fn a_request_above_the_level_changes_nothing_and_names_the_command() {
    let mut active = Active::with_nodes();
    let before = active.pipeline.image().clone();
    let settings = vec![("producer.id.expiration.ms".into(), Some("1000".into()))];
    let request = Request::Admin(AdminRequest::new(AdminChange::AlterCluster { settings }, Duration::MAX));
    let refusal = active.request(9, request.clone()).unwrap_err();
    assert_eq!(refusal.code(), ErrorCode::UnsupportedVersion);
    assert!(refusal.message.contains("needs feature level 2") && refusal.message.contains("`abreast cluster upgrade`"));
    assert_eq!(*active.pipeline.image(), before);
    active.raise().unwrap();
    active.request(9, request).unwrap();
}

#[test]
#[should_panic(expected = "older nodes cannot read")]
fn the_controller_never_writes_a_change_of_its_own_that_is_above_the_level() {
    let mut active = Active::with_nodes();
    active.pipeline.draft.push(Change::Event(std::sync::Arc::new(crate::metadata::Event {
        time: 0,
        partition: None,
        node: None,
        kind: EventKind::Upgrade,
        reason: Reason::Requested,
        text: String::new(),
    })));
    active.commit();
}

#[test]
fn health_waits_for_heartbeats_and_never_trusts_the_metadata_of_before_a_crash() {
    let mut before = Active::with_nodes();
    let assignment = vec![vec![NodeId(1), NodeId(2)]];
    let change = AdminChange::CreateTopic {
        name: "t".into(),
        partitions: None,
        replication_factor: None,
        assignment,
        settings: Vec::new(),
    };
    before.request(1, Request::Admin(AdminRequest::new(change, Duration::MAX))).unwrap();
    let mut active = Active::take_over(before.pipeline.image().clone(), FeatureLevel::FIRST);
    let health_after = |active: &mut Active, epoch_of_2| {
        let request = Request::Health { stopping: Some(NodeId(1)), voters: Voters::new() };
        active.pipeline.on_request(active.now, NodeId(1), request, ());
        assert!(active.pipeline.take_completions(active.now).is_empty());
        active.now += HEALTH_WAIT;
        for (node, epoch) in [(1, Some(NodeEpoch(1))), (2, epoch_of_2)] {
            let Request::Heartbeat(heartbeat) = active.heartbeat_request(node, None) else { panic!() };
            active.pipeline.on_request(
                active.now,
                NodeId(node),
                Request::Heartbeat(Heartbeat { epoch, ..heartbeat }),
                (),
            );
        }
        let Ok(Response::Health(health)) = active.pipeline.take_completions(active.now).pop().unwrap().outcome else {
            panic!()
        };
        active.now += HEALTH_WAIT;
        [health.problems.concat(), health.reasons_not_to_stop.concat()]
    };
    // A new process of node 2 sends heartbeats, and has not registered yet.
    assert_eq!(health_after(&mut active, None), ["node 2 is silent", "1 partition would have no leader: t-0"]);
    assert_eq!(health_after(&mut active, Some(NodeEpoch(1))), ["", ""]);
}

#[test]
fn resigning_refuses_only_what_is_not_committed() {
    let mut active = Active::with_nodes();
    active.pipeline.on_request(active.now, NodeId(1), create_topic(), ());
    active.commit();
    assert!(active.pipeline.take_completions(active.now).is_empty());
    active.pipeline.on_request(active.now, NodeId(1), Request::RaiseLevel(FeatureLevel(2)), ());
    let codes: Vec<_> =
        active.pipeline.resign().into_iter().map(|done| done.outcome.err().map(|it| it.code())).collect();
    assert_eq!(codes, [None, Some(ErrorCode::NotController)]);
}
