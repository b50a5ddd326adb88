//! Logins and rights on the native protocol. `kafka/access.rs` has the same for Kafka's.

use std::collections::BTreeSet;

use abreast::controller::protocol::Json;
use abreast_net::admin::{self, AdminChange, Plan};
use abreast_net::frame::{Frame, Message, OutgoingFrame};
use abreast_net::hello::{self, NodeIdentity, Purpose};
use abreast_net::rpc::Caller;
use abreast_net::scram::{Mechanism, Password, Verifier};
use abreast_net::tls::ClientTls;
use abreast_net::{Dialer, NetError, Refusal, api, coordination, groups, level, quotas, transactions};
use abreast_record::{BatchBuilder, LeaderEpoch, NodeEpoch, PartitionId, ProducerEpoch, ProducerId, TopicId};
use futures_util::TryStreamExt;

use crate::credentials::Pem;
use crate::harness::*;

struct Case {
    kind: u16,
    request: OutgoingFrame,
    needs: Vec<(Operation, Resource)>,
}

fn case<M: Message>(request: M, needs: &[(Operation, &Resource)]) -> Case {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(1000, None, Some(b"forged"), &[]);
    let payload = [api::Produce::KIND, transactions::ProduceInTransaction::KIND]
        .contains(&M::KIND)
        .then(|| builder.finish(Compression::None, None).freeze());
    let needs = needs.iter().map(|&(operation, resource)| (operation, resource.clone())).collect();
    Case { kind: M::KIND, request: OutgoingFrame::new(&request, payload.into_iter().collect()), needs }
}

const PRODUCER: ProducerEpoch = ProducerEpoch { id: ProducerId(1), epoch: 0 };

fn transaction_cases() -> Vec<Case> {
    use Operation::*;
    use transactions::*;
    let (topic, group, cluster) = (&Resource::topic("secret"), &Resource::group("secret"), &Resource::cluster());
    let (id, name) = (&Resource::transactional_id("secret"), || "secret".to_owned());
    let (partition, leader_epoch) = (PartitionId { topic: TopicId(1), index: 0 }, LeaderEpoch(0));
    let offset = groups::PartitionOffset { partition: 0, offset: 0, leader_epoch: -1, metadata: String::new() };
    let offsets = groups::CommitOffsets {
        group: name(),
        generation: groups::NO_GENERATION,
        member: groups::MemberIdentity::NON_MEMBER,
        retention: None,
        topics: vec![(name(), vec![offset])],
    };
    let fetch =
        api::Fetch { partition, leader_epoch, offset: Offset(0), last_epoch: None, max_bytes: 1000, max_wait: 0 };
    vec![
        case(FindTransactionCoordinator { id: name() }, &[(Describe, id)]),
        case(InitTransactions { id: name(), timeout: 30_000, current: None }, &[(Write, id)]),
        case(EndTransaction { id: name(), producer: PRODUCER, commits: true }, &[(Write, id)]),
        case(ProduceInTransaction { id: name(), partition, timeout: 30_000 }, &[(Write, id), (Write, topic)]),
        case(
            CommitOffsetsInTransaction { id: name(), producer: PRODUCER, offsets },
            &[(Write, id), (Read, group), (Read, topic)],
        ),
        case(FetchCommitted(fetch), &[(Read, topic)]),
        case(
            FindStableOffset(api::FindOffset { partition, leader_epoch, query: api::OffsetQuery::Latest }),
            &[(Describe, topic)],
        ),
        case(
            FetchStableOffsets(groups::FetchOffsets { group: name(), topics: None }),
            &[(Describe, group), (Describe, topic)],
        ),
        case(ListTransactions { only_open: false }, &[(Describe, id)]),
        case(DescribeTransaction { id: name() }, &[(Describe, id)]),
        case(DescribeProducers { partition }, &[(Read, topic)]),
        case(AbortInPartition { partition, producer: PRODUCER, coordinator_epoch: leader_epoch }, &[(Alter, cluster)]),
    ]
}

/// The requests that only a node may send.
fn node_cases() -> Vec<Case> {
    let (partition, producer) = (PartitionId { topic: TopicId(1), index: 0 }, PRODUCER);
    vec![
        case(
            coordination::WriteMarker {
                partition,
                producer,
                commits: true,
                coordinator_epoch: LeaderEpoch(0),
                decided_at: 1,
            },
            &[],
        ),
        case(coordination::VerifyTransaction { id: "secret".into(), producer, partition, adds: true }, &[]),
    ]
}

/// One of each kind of request that a client may send, and of each kind of change.
fn cases() -> Vec<Case> {
    transaction_cases().into_iter().chain(other_cases()).collect()
}

fn other_cases() -> Vec<Case> {
    use Operation::*;
    let (topic, group, cluster) = (&Resource::topic("secret"), &Resource::group("secret"), &Resource::cluster());
    let (partition, leader_epoch) = (PartitionId { topic: TopicId(1), index: 0 }, LeaderEpoch(0));
    let (name, member, generation) =
        (|| "secret".to_owned(), || groups::MemberIdentity::NON_MEMBER, groups::NO_GENERATION);
    let change = |change, operation, resource| {
        case(
            admin::Administer { token: fastrand::u64(..), timeout: 30_000, dry_run: false, change },
            &[(operation, resource)],
        )
    };
    let setting = |name: &str| vec![(name.to_owned(), Some("7777777".to_owned()))];
    let offset = groups::PartitionOffset { partition: 0, offset: 0, leader_epoch: -1, metadata: String::new() };
    let (made, doomed) = (&Resource::topic("made"), &Resource::topic("doomed"));
    vec![
        case(api::GetMetadata { topics: None, min_version: 0, max_wait: 0 }, &[(Describe, topic)]),
        case(api::Produce { partition, acks: Acks::All, timeout: 30_000 }, &[(Write, topic)]),
        case(
            api::Fetch { partition, leader_epoch, offset: Offset(0), last_epoch: None, max_bytes: 1000, max_wait: 0 },
            &[(Read, topic)],
        ),
        case(api::FindOffset { partition, leader_epoch, query: api::OffsetQuery::Latest }, &[(Describe, topic)]),
        case(api::GetLogStates { partitions: vec![partition] }, &[(Describe, topic)]),
        case(api::GetChecksum { partition, from: Offset(0), until: Offset(1), sum: 0 }, &[(Read, topic)]),
        case(api::DeleteRecords { partition, before: None, timeout: 30_000 }, &[(Delete, topic)]),
        case(api::GetEvents { topic: None, from: 0, max_wait: 0 }, &[(Describe, cluster)]),
        case(api::GetEvents { topic: Some(name()), from: 0, max_wait: 0 }, &[(Describe, topic)]),
        case(api::NewProducer, &[(Write, topic)]),
        case(api::GetNodeStatus, &[(Describe, cluster)]),
        case(admin::GetHealth { stopping: None }, &[(Describe, cluster)]),
        case(level::GetRelease, &[(Describe, cluster)]),
        case(level::GetReleases, &[(Describe, cluster)]),
        case(level::RaiseLevel { level: level::FeatureLevel::HIGHEST, timeout: 30_000 }, &[(Alter, cluster)]),
        case(abreast_net::mirror::MirrorRequest(b"\"Stop\"".into()), &[(Alter, cluster)]),
        case(abreast_net::mirror::MirrorRequest(b"\"Status\"".into()), &[(Describe, cluster)]),
        case(abreast_net::backup::ExportMetadata, &[(Alter, cluster)]),
        case(
            abreast_net::backup::AlterGroupSettings { group: "secret".into(), settings: Vec::new(), timeout: 30_000 },
            &[(AlterConfigs, group)],
        ),
        case(quotas::ListQuotas, &[(DescribeConfigs, cluster)]),
        case(
            quotas::AlterQuotas {
                entity: QuotaEntity::user("eve"),
                quotas: vec![("producer_byte_rate".into(), Some("1".into()))],
                timeout: 30_000,
            },
            &[(AlterConfigs, cluster)],
        ),
        case(admin::GetMoves, &[(Describe, cluster)]),
        case(admin::ListAcls, &[(Describe, cluster)]),
        case(admin::ListUsers, &[(Describe, cluster)]),
        case(groups::FindCoordinator { group: name() }, &[(Describe, group)]),
        case(
            groups::JoinGroup {
                group: name(),
                member: member(),
                client_id: name(),
                client_host: name(),
                session_timeout: 1,
                rebalance_timeout: 1,
                protocol_type: name(),
                protocols: Vec::new(),
                requires_member_id: true,
                can_skip_assignment: true,
            },
            &[(Read, group)],
        ),
        case(
            groups::SyncGroup {
                group: name(),
                generation,
                member: member(),
                protocol_type: None,
                protocol: None,
                assignments: Vec::new(),
            },
            &[(Read, group)],
        ),
        case(groups::Heartbeat { group: name(), generation, member: member() }, &[(Read, group)]),
        case(groups::LeaveGroup { group: name(), members: Vec::new() }, &[(Read, group)]),
        case(groups::FetchOffsets { group: name(), topics: None }, &[(Describe, group), (Describe, topic)]),
        case(
            groups::CommitOffsets {
                group: name(),
                generation,
                member: member(),
                retention: None,
                topics: vec![(name(), vec![offset])],
            },
            &[(Read, group), (Read, topic)],
        ),
        case(groups::DescribeGroup { group: name() }, &[(Describe, group)]),
        case(groups::ListGroups { states: Vec::new() }, &[(Describe, group)]),
        case(
            groups::DeleteOffsets { group: name(), topics: vec![(name(), vec![0])] },
            &[(Delete, group), (Read, topic)],
        ),
        case(groups::DeleteGroup { group: name() }, &[(Delete, group)]),
        change(
            AdminChange::CreateTopic {
                name: "made".into(),
                partitions: None,
                replication_factor: None,
                assignment: Vec::new(),
                settings: Vec::new(),
            },
            Create,
            made,
        ),
        change(
            AdminChange::AlterTopic { name: name(), partitions: Some(2), assignment: Vec::new(), settings: Vec::new() },
            Alter,
            topic,
        ),
        change(
            AdminChange::AlterTopic {
                name: name(),
                partitions: None,
                assignment: Vec::new(),
                settings: setting("retention.ms"),
            },
            AlterConfigs,
            topic,
        ),
        change(AdminChange::DeleteTopic { name: "doomed".into(), id: None }, Delete, doomed),
        change(AdminChange::AlterCluster { settings: setting("log.retention.ms") }, AlterConfigs, cluster),
        change(
            AdminChange::AlterNode { node: NodeId(1), settings: setting("leader.replication.throttled.rate") },
            AlterConfigs,
            cluster,
        ),
        change(AdminChange::Elect { topic: None, partition: None, unclean: false }, Alter, cluster),
        change(AdminChange::Reassign { plan: Plan::Rebalance, throttle: None }, Alter, cluster),
        change(AdminChange::RemoveNode { node: NodeId(1) }, Alter, cluster),
        change(AdminChange::SetVoters { voters: ids([1]) }, Alter, cluster),
        change(
            AdminChange::AlterAcls { add: vec![Acl::allow("eve", All, cluster.clone())], remove: Vec::new() },
            Alter,
            cluster,
        ),
        change(
            AdminChange::AlterUser {
                name: "eve".into(),
                set: vec![Verifier::new(Mechanism::Sha256, "x")],
                delete: Vec::new(),
            },
            Alter,
            cluster,
        ),
    ]
}

async fn dial(cluster: &Cluster, address: &str, identity: Option<&Pem>) -> Result<quinn::Connection, NetError> {
    let authority = std::fs::read(cluster.file("ca.pem")).unwrap();
    Dialer::new(ClientTls::new(Some(&authority), identity.map(|pem| (&pem[..], &pem[..]))).unwrap())
        .connect(address, None)
        .await
}

async fn ask(connection: &quinn::Connection, request: &OutgoingFrame) -> Result<Frame, NetError> {
    let frame = Caller::spawn(hello::open(connection, Purpose::Requests, None).await?.0).send(request.clone()).await?;
    if frame.is::<Refusal>() { Err(frame.decode::<Refusal>()?.into()) } else { Ok(frame) }
}

fn code<T>(outcome: &Result<T, NetError>) -> Option<ErrorCode> {
    if let Err(NetError::Refused(refusal)) = outcome { Some(refusal.code()) } else { None }
}

/// Some replies leave out what the user has no right to, or refuse it part by part.
fn is_denied(outcome: Result<Frame, NetError>) -> bool {
    use ErrorCode::*;
    let Ok(frame) = outcome else {
        return matches!(
            code(&outcome).unwrap(),
            TopicAuthorizationFailed
                | GroupAuthorizationFailed
                | ClusterAuthorizationFailed
                | TransactionalIdAuthorizationFailed
        );
    };
    let is_refused =
        |topics: groups::ByTopic<(i32, groups::Outcome)>| topics[0].1[0].1.error() == Some(TopicAuthorizationFailed);
    frame.decode().is_ok_and(|it: api::Metadata| it.topics.is_empty())
        || frame.decode().is_ok_and(|it: groups::ListedGroups| it.groups.is_empty())
        || frame.decode().is_ok_and(|it: groups::FetchedOffsets| it.topics.is_empty())
        || frame.decode().is_ok_and(|it: groups::OffsetsCommitted| is_refused(it.topics))
        || frame.decode().is_ok_and(|it: transactions::OffsetsInTransaction| is_refused(it.0.topics))
        || frame.decode().is_ok_and(|it: transactions::FetchedStableOffsets| it.0.topics.is_empty())
        || frame.decode().is_ok_and(|it: transactions::ListedTransactions| it.transactions.is_empty())
        || frame.decode().is_ok_and(|it: groups::OffsetsDeleted| is_refused(it.topics))
}

#[tokio::test]
async fn the_cases_cover_every_kind_that_a_node_serves() {
    let cluster = nodes(1).start().await;
    let (mut stream, mut served) = (cluster.raw(1).await, BTreeSet::new());
    for kind in 1..1000 {
        let prefix = bytes::Bytes::from([&[0; 8][..], &u16::to_be_bytes(kind), &[0, 1, 0, 0, 0, 1]].concat());
        let unknown = format!("message kind {kind} is not known");
        stream.send.write_all(vec![prefix]).await.unwrap();
        if !stream.frames.next().await.unwrap().decode::<Refusal>().is_ok_and(|it| it.message.contains(&unknown)) {
            served.insert(kind);
        }
    }
    // Setting a client id needs no right. Like any request, it needs a stream, which needs a login.
    assert_eq!(
        served,
        cases()
            .iter()
            .chain(&node_cases())
            .map(|case| case.kind)
            .chain([Json::KIND, quotas::SetClientId::KIND])
            .collect()
    );
}

#[tokio::test]
async fn every_request_is_refused_without_good_credentials() {
    let cluster = Cluster::with_secrets().await;
    cluster.admin.add_acls([Acl::allow("*", Operation::All, Resource::topic("*"))]).await.unwrap();
    let (address, before) = (cluster.address(1), cluster.everything().await);
    for password in [None, Some(("ann", "wrong")), Some(("nobody", "right"))] {
        let connection = dial(&cluster, &address, None).await.unwrap();
        if let Some((user, password)) = password {
            let outcome = hello::log_in(&connection, &Password::new(user.into(), password.into())).await;
            assert_eq!(outcome.unwrap_err().to_string(), "SaslAuthenticationFailed: the user or the password is wrong");
        }
        for case in cases() {
            assert_eq!(
                code(&ask(&connection, &case.request).await),
                Some(ErrorCode::SaslAuthenticationFailed),
                "{}",
                case.kind
            );
        }
    }
    for (what, pem) in cluster.bad_certificates() {
        for case in cases() {
            let outcome = async { ask(&dial(&cluster, &address, Some(&pem)).await?, &case.request).await }.await;
            assert!(matches!(outcome, Err(NetError::Untrusted(_))), "{what}, {}: {outcome:?}", case.kind);
        }
    }
    assert_eq!(cluster.everything().await, before);
}

#[tokio::test]
async fn every_request_takes_its_rights_and_no_others() {
    let cluster = Cluster::with_secrets().await;
    let mut users = Vec::new();
    for (number, case) in cases().into_iter().enumerate() {
        users.push((cluster.users_around(&format!("user-{number}"), &case.needs).await, case));
    }
    let (address, before, nobody) = (cluster.address(1), cluster.everything().await, cluster.certificate("nobody"));
    let is_denied_to = async |pem, case: &Case| {
        is_denied(ask(&dial(&cluster, &address, Some(pem)).await.unwrap(), &case.request).await)
    };
    for ((lacking, _), case) in &users {
        for pem in lacking.iter().chain([&nobody]) {
            assert!(is_denied_to(pem, case).await, "{} with {:?}", case.kind, case.needs);
        }
    }
    assert_eq!(cluster.everything().await, before);
    for ((_, entitled), case) in &users {
        assert!(!is_denied_to(entitled, case).await, "{} with {:?}", case.kind, case.needs);
    }
}

#[tokio::test]
async fn a_client_certificate_gives_no_nodes_rights_whatever_its_name() {
    let cluster = Cluster::with_secrets().await;
    let (shard, controller) = (cluster.address(1), cluster.settings(1).controller_address().unwrap().to_string());
    let claim =
        NodeIdentity { cluster: cluster.settings(1).cluster_id.id().unwrap(), node: NodeId(1), epoch: NodeEpoch(1) };
    let refused = Some(ErrorCode::ClusterAuthorizationFailed);
    for pem in ["admin", "node-1.abreast.internal"].map(|user| cluster.certificate(user)) {
        for address in [&shard, &controller] {
            for purpose in [Purpose::Requests, Purpose::Replication, Purpose::CatchUp, Purpose::Move] {
                for claim in [Some(claim), None].into_iter().filter(|it| it.is_some() || purpose != Purpose::Requests) {
                    let connection = dial(&cluster, address, Some(&pem)).await.unwrap();
                    assert_eq!(code(&hello::open(&connection, purpose, claim).await), refused);
                }
            }
        }
        for case in cases() {
            assert_eq!(
                code(&ask(&dial(&cluster, &controller, Some(&pem)).await.unwrap(), &case.request).await),
                refused
            );
        }
        for case in node_cases() {
            assert_eq!(code(&ask(&dial(&cluster, &shard, Some(&pem)).await.unwrap(), &case.request).await), refused);
        }
        let survey = OutgoingFrame::new(&Json, vec![r#"{"logs": [], "groups": true}"#.into()]);
        assert_eq!(code(&ask(&dial(&cluster, &shard, Some(&pem)).await.unwrap(), &survey).await), refused);
    }
}

#[tokio::test]
async fn the_usual_rights_do_for_a_producer_and_a_group_and_end_when_they_are_taken_away() {
    let cluster = nodes(3)
        .secure()
        .set(("group.initial.rebalance.delay.ms", "0"))
        .set(("offsets.topic.num.partitions", "3"))
        .start()
        .await;
    cluster.topic("orders.east", [1, 2, 3], &[("retention.ms", "-1")]).await;
    cluster.topic("other", [1], &[]).await;
    cluster.succeeds("users set shop", b"\xef\xbb\xbfp\xc3\xa4ss word\r\n");
    let generated = cluster.json("users set billing --generate")["password"].as_str().unwrap().to_owned();
    cluster.succeeds("acls add --user shop --producer --topic orders. --prefixed", b"");
    cluster.succeeds("acls add --user User:billing --consumer --topic orders.east --group g", b"");
    let shop = cluster.stranger().password("shop", "päss word").connect().await.unwrap();
    let billing = cluster.stranger().password("billing", &generated).connect().await.unwrap();

    let producer = shop.producer().build();
    let write = async || producer.send("orders.east", Record::new("0")).await?.await;
    write().await.unwrap();
    let mut consumer = billing.consumer("orders.east").group("g").start(Position::Beginning).build().await.unwrap();
    assert_eq!(text(consumer.try_next().await.unwrap().unwrap()), "0");
    consumer.close().await.unwrap();
    assert_eq!(billing.admin().describe_group("g").await.unwrap().partitions[0].committed, Some(Offset(1)));

    assert_eq!(shop.admin().list_topics().await.unwrap(), ["orders.east"]);
    assert_eq!(shop.admin().describe_topic("orders.east").await.unwrap().settings, None);
    for hidden in ["other", "absent"] {
        assert_eq!(
            shop.admin().describe_topic(hidden).await.unwrap_err().code(),
            Some(ErrorCode::TopicAuthorizationFailed)
        );
    }
    let mut reading = shop.consumer("orders.east").start(Position::Beginning).build().await.unwrap();
    assert_eq!(reading.try_next().await.unwrap_err().code(), Some(ErrorCode::TopicAuthorizationFailed));

    cluster.succeeds("acls remove --user shop --operation write --topic orders. --prefixed", b"");
    assert_eq!(write().await.unwrap_err().code(), Some(ErrorCode::TopicAuthorizationFailed));
    assert_eq!(cluster.json("acls list --user shop")["acls"].as_array().unwrap().len(), 2);
    cluster.succeeds("users delete billing", b"");
    assert_eq!(billing.admin().list_topics().await.unwrap_err().code(), Some(ErrorCode::SaslAuthenticationFailed));
    assert_eq!(cluster.json("users list")["users"][0]["name"], "shop");
    cluster.succeeds("users set billing", b"another");
    assert_eq!(billing.admin().list_topics().await.unwrap_err().code(), Some(ErrorCode::SaslAuthenticationFailed));
    let everywhere = cluster.json("acls add --user cy --operation read --topic a. --group * --prefixed");
    assert_eq!([0, 1].map(|at| everywhere["acls"][at]["prefixed"].clone()), [true, false]);
    assert!(cluster.admin.add_acls([Acl::deny("cy", Operation::Read, Resource::group("*").prefixed())]).await.is_err());
    assert_eq!(cluster.read("orders.east").await, ["0"]);
}

#[tokio::test]
async fn users_and_acls_outlast_a_restart_and_no_secret_reaches_a_log() {
    let mut cluster = Cluster::with_secrets().await;
    cluster.admin.add_acls([Acl::allow("ann", Operation::Read, Resource::topic("secret"))]).await.unwrap();
    cluster.stop([1]).await;
    let log = cluster.file("loud.log");
    let mut loud = program("serve --stop-with-parent --config");
    loud.arg(cluster.nodes.layout.config_file(NodeId(1))).env("ABREAST_LOG", "debug");
    let mut loud = loud.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap();
    eventually(async || cluster.admin.set_password("bo", "hunter2-of-bo").await).await;

    let consume = |user: &str, password: &str| {
        let mut command = cluster.command("consume --topic secret --from-beginning --until-end");
        command.env_remove("ABREAST_CERT_FILE").env("ABREAST_USERNAME", user).env("ABREAST_PASSWORD", password);
        run(command, b"")
    };
    assert_eq!(consume("ann", "right").stdout, b"0\n");
    assert_fails(consume("bo", "hunter2-of-bo"), &["TopicAuthorizationFailed", "abreast acls add"]);
    assert_fails(consume("hunter2-as-a-name", "x"), &["the user or the password is wrong"]);
    (0..10).for_each(|_| assert_fails(consume("ann", "hunter2-wrong"), &["the user or the password is wrong"]));
    assert_eq!(consume("ann", "right").stdout, b"0\n");
    loud.kill().and(loud.wait()).unwrap();

    let log = std::fs::read_to_string(log).unwrap();
    assert!(log.contains("as user \"ann\" failed") && log.contains("DEBUG"));
    assert!(["hunter2", "stored_key", "server_key", "salt", "PRIVATE KEY"].iter().all(|secret| !log.contains(secret)));
    assert!(!format!("{:?}", cluster.stranger().password("ann", "hunter2")).contains("hunter2"));
}

#[tokio::test]
async fn anonymous_clients_get_what_the_acls_give_them_and_one_address_only_so_many_connections() {
    let cluster = nodes(1).secure().set(("allow.anonymous", "true")).set(("max.connections.per.ip", "8")).start().await;
    cluster.topic("open", [1], &[]).await;
    cluster.topic("closed", [1], &[]).await;
    cluster.admin.add_acls([Acl::allow("ANONYMOUS", Operation::Describe, Resource::topic("open"))]).await.unwrap();
    let mut clients = vec![cluster.stranger().connect().await.unwrap()];
    assert_eq!(clients[0].admin().list_topics().await.unwrap(), ["open"]);
    let refusal = loop {
        match cluster.stranger().connect().await {
            Ok(client) if clients.len() < 8 => clients.push(client),
            outcome => break outcome.unwrap_err(),
        }
    };
    assert!(refusal.to_string().contains("max.connections.per.ip"), "{refusal}");
    clients.pop().unwrap().close().await;
    eventually(async || cluster.stranger().connect().await).await;
}

#[tokio::test]
async fn a_connection_that_never_logs_in_is_closed() {
    let cluster = nodes(1).secure().start().await;
    let (native, mut kafka) =
        (dial(&cluster, &cluster.address(1), None).await.unwrap(), cluster.tls(&cluster.address(1), None));
    std::io::Write::flush(&mut kafka).and_then(|()| kafka.conn.complete_io(&mut kafka.sock)).unwrap();
    let reason = tokio::time::timeout(PATIENCE, native.closed()).await.unwrap();
    assert!(reason.to_string().contains("did not log in"), "{reason}");
    let ended = std::io::Read::read(&mut kafka, &mut [0]).unwrap_err();
    assert_eq!(ended.kind(), std::io::ErrorKind::UnexpectedEof);
}

#[tokio::test]
async fn a_node_that_asks_for_no_login_is_a_problem() {
    let mut cluster = nodes(2).secure().start().await;
    cluster.stop([2]).await;
    cluster.nodes.layout.set(NodeId(2), &pairs(&[("authentication.enable", "false")])).unwrap();
    cluster.start([2]).await;
    let problems = async || cluster.admin.health().await.unwrap().problems;
    eventually(async || holds(problems().await, |all| all.len() == 1 && all[0].starts_with("node 2 lets anyone in")))
        .await;
}

#[tokio::test]
async fn the_command_line_is_never_somebody_else_than_was_meant() {
    let cluster = Cluster::with_secrets().await;
    let with = |line: &str, variables: &[(&str, &str)]| {
        let mut command = cluster.command(line);
        command.envs(variables.iter().copied());
        run(command, b"")
    };
    assert_fails(with("users list", &[("ABREAST_PASSWORD", "right")]), &["needs --username"]);
    let as_ann = [("ABREAST_USERNAME", "ann"), ("ABREAST_PASSWORD", "right")];
    assert_fails(with("users list", &as_ann), &["user \"ann\" is not allowed"]);
    let file = cluster.file("other.pem");
    let line = format!("users list --cert-file {}", file.display());
    std::fs::write(&file, cluster.certificate("admin")).unwrap();
    assert!(with(&line, &as_ann).status.success());
    std::fs::write(&file, "").unwrap();
    assert_fails(with(&line, &[]), &["other.pem", "no PEM certificate"]);
}
