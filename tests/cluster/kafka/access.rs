//! Logins and rights on Kafka's protocol.

use std::collections::BTreeSet;

use abreast_net::scram::{Mechanism, Password};
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialDeletion;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_topic_partitions_request::TopicRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};

use super::*;
use crate::credentials::{Duplex, Pem};

pub(super) type Secured = Wire<Box<dyn Duplex>>;

struct Case {
    key: i16,
    frame: Vec<u8>,
    /// Reads the response, and gives it as text.
    receive: Box<dyn Fn(&mut Secured) -> String>,
    needs: Vec<(Operation, Resource)>,
}

fn case<R: Request<Response: std::fmt::Debug> + 'static>(
    version: i16,
    request: R,
    needs: &[(Operation, &Resource)],
) -> Case {
    let receive = Box::new(move |wire: &mut Secured| format!("{:?}", wire.receive::<R::Response>(version)));
    let needs = needs.iter().map(|&(operation, resource)| (operation, resource.clone())).collect();
    Case { key: R::KEY, frame: frame(version, &request), receive, needs }
}

fn cases() -> Vec<Case> {
    transaction_cases().into_iter().chain(other_cases()).collect()
}

fn transaction_cases() -> Vec<Case> {
    use Operation::*;
    let (topic, group, cluster) = (&Resource::topic("secret"), &Resource::group("secret"), &Resource::cluster());
    let (transactional, id) = (&Resource::transactional_id("secret"), || TransactionalId("secret".into()));
    let group_id = || GroupId("secret".into());
    let added = add_partitions_to_txn_request::AddPartitionsToTxnTopic::default()
        .with_name(name("secret"))
        .with_partitions(vec![0]);
    let offsets = txn_offset_commit_request::TxnOffsetCommitRequestTopic::default()
        .with_name(name("secret"))
        .with_partitions(vec![Default::default()]);
    let marked = write_txn_markers_request::WritableTxnMarkerTopic::default()
        .with_name(name("secret"))
        .with_partition_indexes(vec![0]);
    let marker = write_txn_markers_request::WritableTxnMarker::default().with_topics(vec![marked]);
    let described =
        describe_producers_request::TopicRequest::default().with_name(name("secret")).with_partition_indexes(vec![0]);
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(1000, None, Some(b"forged"), &[]);
    let stamp = ProducerStamp { id: abreast_record::ProducerId(1), epoch: 0, first_sequence: 0 };
    let batch = builder.finish_as(abreast_record::BatchKind::Transactional, Compression::None, Some(stamp)).1.freeze();
    vec![
        case(
            4,
            FindCoordinatorRequest::default().with_key_type(1).with_coordinator_keys(vec!["secret".into()]),
            &[(Describe, transactional)],
        ),
        case(
            4,
            InitProducerIdRequest::default().with_transactional_id(Some(id())).with_transaction_timeout_ms(30_000),
            &[(Write, transactional)],
        ),
        case(
            3,
            AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(id())
                .with_v3_and_below_topics(vec![added]),
            &[(Write, transactional), (Write, topic)],
        ),
        case(
            3,
            AddOffsetsToTxnRequest::default().with_transactional_id(id()).with_group_id(group_id()),
            &[(Write, transactional), (Read, group)],
        ),
        case(
            12,
            produce("secret", 0, batch).with_transactional_id(Some(id())),
            &[(Write, transactional), (Write, topic)],
        ),
        case(
            5,
            TxnOffsetCommitRequest::default()
                .with_transactional_id(id())
                .with_group_id(group_id())
                .with_topics(vec![offsets]),
            &[(Write, transactional), (Read, group), (Read, topic)],
        ),
        case(5, EndTxnRequest::default().with_transactional_id(id()), &[(Write, transactional)]),
        case(1, WriteTxnMarkersRequest::default().with_markers(vec![marker]), &[(Alter, cluster)]),
        case(0, DescribeProducersRequest::default().with_topics(vec![described]), &[(Read, topic)]),
        case(
            0,
            DescribeTransactionsRequest::default().with_transactional_ids(vec![id()]),
            &[(Describe, transactional)],
        ),
        case(2, ListTransactionsRequest::default(), &[(Describe, transactional)]),
    ]
}

fn other_cases() -> Vec<Case> {
    use Operation::*;
    let (topic, group, cluster) = (&Resource::topic("secret"), &Resource::group("secret"), &Resource::cluster());
    let (secret, id) = (|| name("secret"), || GroupId("secret".into()));
    let metadata = |topic| {
        MetadataRequest::default().with_topics(Some(vec![MetadataRequestTopic::default().with_name(Some(name(topic)))]))
    };
    let describe = |kind, name: &'static str| {
        let resource = DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(name.into());
        DescribeConfigsRequest::default().with_resources(vec![resource])
    };
    let edit = |kind, name: &'static str| {
        let resource = incremental_alter_configs_request::AlterConfigsResource::default().with_resource_type(kind);
        let setting = incremental_alter_configs_request::AlterableConfig::default().with_name("retention.ms".into());
        let resource =
            resource.with_resource_name(name.into()).with_configs(vec![setting.with_value(Some("7777777".into()))]);
        IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
    };
    let replaced = alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name("secret".into());
    let acl = AclCreation::default()
        .with_resource_type(4)
        .with_resource_name("kafka-cluster".into())
        .with_resource_pattern_type(3);
    let acl = acl.with_principal("User:eve".into()).with_host("*".into()).with_operation(2).with_permission_type(3);
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(1)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(1);
    let filter = filter
        .with_principal_filter(Some("User:eve".into()))
        .with_host_filter(None)
        .with_operation(1)
        .with_permission_type(1);
    let target = ReassignablePartition::default().with_replicas(Some(vec![BrokerId(1)]));
    let eve = alter_client_quotas_request::EntityData::default().with_entity_type("user".into());
    let rate = alter_client_quotas_request::OpData::default().with_key("producer_byte_rate".into()).with_value(1.0);
    let quota = alter_client_quotas_request::EntryData::default()
        .with_entity(vec![eve.with_entity_name(Some("eve".into()))])
        .with_ops(vec![rate]);
    let latest = ListOffsetsPartition::default().with_timestamp(-1);
    vec![
        case(11, produce("secret", 0, batch(b"forged", None)), &[(Write, topic)]),
        case(12, fetch("secret", [0]), &[(Read, topic)]),
        case(
            7,
            ListOffsetsRequest::default()
                .with_topics(vec![ListOffsetsTopic::default().with_name(secret()).with_partitions(vec![latest])]),
            &[(Describe, topic)],
        ),
        case(12, metadata("secret"), &[(Describe, topic)]),
        case(
            12,
            metadata("by-mention"),
            &[(Describe, &Resource::topic("by-mention")), (Create, &Resource::topic("by-mention"))],
        ),
        case(
            0,
            DescribeTopicPartitionsRequest::default().with_topics(vec![TopicRequest::default().with_name(secret())]),
            &[(Describe, topic)],
        ),
        case(
            4,
            OffsetForLeaderEpochRequest::default().with_topics(vec![
                OffsetForLeaderTopic::default()
                    .with_topic(secret())
                    .with_partitions(vec![OffsetForLeaderPartition::default()]),
            ]),
            &[(Describe, topic)],
        ),
        case(4, InitProducerIdRequest::default().with_transactional_id(None), &[(Write, topic)]),
        case(4, FindCoordinatorRequest::default().with_coordinator_keys(vec!["secret".into()]), &[(Describe, group)]),
        case(9, JoinGroupRequest::default().with_group_id(id()), &[(Read, group)]),
        case(4, SyncGroupRequest::default().with_group_id(id()), &[(Read, group)]),
        case(4, HeartbeatRequest::default().with_group_id(id()), &[(Read, group)]),
        case(
            1,
            ConsumerGroupHeartbeatRequest::default()
                .with_group_id(id())
                .with_subscribed_topic_names(Some(vec![secret()])),
            &[(Read, group), (Describe, topic)],
        ),
        case(1, ConsumerGroupDescribeRequest::default().with_group_ids(vec![id()]), &[(Describe, group)]),
        case(4, describe(32, "secret"), &[(DescribeConfigs, group)]),
        case(1, edit(32, "secret"), &[(AlterConfigs, group)]),
        case(5, LeaveGroupRequest::default().with_group_id(id()), &[(Read, group)]),
        case(
            7,
            OffsetFetchRequest::default().with_group_id(id()).with_topics(Some(vec![
                OffsetFetchRequestTopic::default().with_name(secret()).with_partition_indexes(vec![0]),
            ])),
            &[(Describe, group), (Describe, topic)],
        ),
        case(
            8,
            OffsetCommitRequest::default().with_group_id(id()).with_topics(vec![
                OffsetCommitRequestTopic::default()
                    .with_name(secret())
                    .with_partitions(vec![OffsetCommitRequestPartition::default()]),
            ]),
            &[(Read, group), (Read, topic)],
        ),
        case(5, DescribeGroupsRequest::default().with_groups(vec![id()]), &[(Describe, group)]),
        case(5, ListGroupsRequest::default(), &[(Describe, group)]),
        case(
            0,
            OffsetDeleteRequest::default().with_group_id(id()).with_topics(vec![
                OffsetDeleteRequestTopic::default()
                    .with_name(secret())
                    .with_partitions(vec![OffsetDeleteRequestPartition::default()]),
            ]),
            &[(Delete, group), (Read, topic)],
        ),
        case(2, DeleteGroupsRequest::default().with_groups_names(vec![id()]), &[(Delete, group)]),
        case(
            2,
            DeleteRecordsRequest::default().with_topics(vec![
                DeleteRecordsTopic::default()
                    .with_name(secret())
                    .with_partitions(vec![DeleteRecordsPartition::default().with_offset(1)]),
            ]),
            &[(Delete, topic)],
        ),
        case(
            4,
            CreateTopicsRequest::default().with_topics(vec![
                CreatableTopic::default().with_name(name("made")).with_num_partitions(1).with_replication_factor(1),
            ]),
            &[(Create, &Resource::topic("made"))],
        ),
        case(
            3,
            CreatePartitionsRequest::default().with_topics(vec![
                CreatePartitionsTopic::default().with_name(secret()).with_count(2).with_assignments(None),
            ]),
            &[(Alter, topic)],
        ),
        case(
            5,
            DeleteTopicsRequest::default().with_topic_names(vec![name("doomed")]),
            &[(Delete, &Resource::topic("doomed"))],
        ),
        case(4, describe(2, "secret"), &[(DescribeConfigs, topic)]),
        case(4, describe(4, "1"), &[(DescribeConfigs, cluster)]),
        case(2, AlterConfigsRequest::default().with_resources(vec![replaced]), &[(AlterConfigs, topic)]),
        case(1, edit(2, "secret"), &[(AlterConfigs, topic)]),
        case(1, edit(4, ""), &[(AlterConfigs, cluster)]),
        case(4, DescribeLogDirsRequest::default().with_topics(None), &[(Describe, cluster)]),
        case(
            2,
            DescribeClusterRequest::default().with_include_cluster_authorized_operations(true),
            &[(Describe, cluster)],
        ),
        case(2, ElectLeadersRequest::default().with_topic_partitions(None), &[(Alter, cluster)]),
        case(
            1,
            AlterPartitionReassignmentsRequest::default()
                .with_topics(vec![ReassignableTopic::default().with_name(secret()).with_partitions(vec![target])]),
            &[(Alter, cluster)],
        ),
        case(0, ListPartitionReassignmentsRequest::default(), &[(Describe, cluster)]),
        case(3, DescribeAclsRequest::default(), &[(Describe, cluster)]),
        case(3, CreateAclsRequest::default().with_creations(vec![acl]), &[(Alter, cluster)]),
        case(3, DeleteAclsRequest::default().with_filters(vec![filter]), &[(Alter, cluster)]),
        case(1, DescribeClientQuotasRequest::default(), &[(DescribeConfigs, cluster)]),
        case(1, AlterClientQuotasRequest::default().with_entries(vec![quota]), &[(AlterConfigs, cluster)]),
        case(1, ListConfigResourcesRequest::default(), &[(DescribeConfigs, cluster)]),
        case(4, describe(8, "1"), &[(DescribeConfigs, cluster)]),
        case(1, edit(8, "1"), &[(AlterConfigs, cluster)]),
        case(2, DescribeQuorumRequest::default(), &[(Describe, cluster)]),
        case(2, UpdateFeaturesRequest::default(), &[(Alter, cluster)]),
        case(0, UnregisterBrokerRequest::default().with_broker_id(BrokerId(9)), &[(Alter, cluster)]),
        case(0, DescribeUserScramCredentialsRequest::default(), &[(Describe, cluster)]),
        case(
            0,
            AlterUserScramCredentialsRequest::default()
                .with_deletions(vec![ScramCredentialDeletion::default().with_name("ann".into()).with_mechanism(1)]),
            &[(Alter, cluster)],
        ),
    ]
}

pub(super) fn dial(cluster: &Cluster, identity: Option<&Pem>) -> Secured {
    Wire(Box::new(cluster.tls(&cluster.address(1), identity)))
}

impl Secured {
    /// Returns the error of the last step. Version 0 of the handshake has no way to give one.
    pub(super) fn log_in(&mut self, version: i16, mechanism: Mechanism, user: &str, password: &str) -> i16 {
        assert_eq!(
            self.ask(version, &SaslHandshakeRequest::default().with_mechanism(mechanism.name().into())).error_code,
            0
        );
        let mut say = |message: &str| {
            if version > 0 {
                let response =
                    self.ask(2, &SaslAuthenticateRequest::default().with_auth_bytes(message.to_owned().into()));
                return (response.auth_bytes.to_vec(), response.error_code);
            }
            let mut len = [0; 4];
            self.0.write_all(&framed(message.as_bytes())).and_then(|()| self.0.read_exact(&mut len)).unwrap();
            let mut reply = vec![0; u32::from_be_bytes(len) as usize];
            self.0.read_exact(&mut reply).map(|()| (reply, 0)).unwrap()
        };
        let password = Password::new(user.into(), password.into());
        let greeting = password.client_first();
        let (proof, expected) = password.prove(mechanism, &greeting, &say(&greeting).0).unwrap();
        let (last, code) = say(&proof);
        assert_eq!(last == expected.as_bytes(), code == 0);
        code
    }

    /// For a mechanism that has only one message.
    pub(super) fn log_in_with(&mut self, mechanism: &'static str, message: &str) -> SaslAuthenticateResponse {
        assert_eq!(self.ask(1, &SaslHandshakeRequest::default().with_mechanism(mechanism.into())).error_code, 0);
        self.ask(2, &SaslAuthenticateRequest::default().with_auth_bytes(message.to_owned().into()))
    }

    /// Whether the node hangs up with no word in answer.
    pub(super) fn is_ignored(&mut self, frame: &[u8]) -> bool {
        let outcome = self.0.write_all(frame).and_then(|()| self.0.read(&mut [0]));
        outcome.map_or_else(|error| error.kind() != std::io::ErrorKind::WouldBlock, |len| len == 0)
    }

    /// Some responses leave out what the user has no right to, and have no error for it.
    fn is_denied(&mut self, case: &Case) -> bool {
        self.0.write_all(&case.frame).unwrap();
        let response = (case.receive)(self);
        let signs = [
            "error_code: 29",
            "error_code: 30",
            "error_code: 31",
            "error_code: 53",
            "cluster_authorized_operations: 0,",
        ];
        signs.iter().any(|sign| response.contains(sign))
            || ([ListGroupsRequest::KEY, ListTransactionsRequest::KEY].contains(&case.key)
                && !response.contains("secret"))
    }
}

#[tokio::test]
async fn every_request_is_refused_without_good_credentials() {
    let mut cluster = Cluster::with_secrets().await;
    cluster.take_tokens("file:/dev/null", &[("sasl.jaas.config", "PlainLoginModule required user_jo=hers;")]).await;
    cluster.admin.add_acls([Acl::allow("*", Operation::All, Resource::topic("*"))]).await.unwrap();
    let offered = dial(&cluster, None).ask(0, &ApiVersionsRequest::default()).api_keys;
    let open = [ApiVersionsRequest::KEY, SaslHandshakeRequest::KEY, SaslAuthenticateRequest::KEY];
    assert_eq!(
        offered.iter().map(|api| api.api_key).collect::<BTreeSet<_>>(),
        cases().iter().map(|case| case.key).chain(open).collect()
    );

    let (before, bad) = (cluster.everything().await, cluster.bad_certificates());
    for case in cases() {
        assert!(dial(&cluster, None).is_ignored(&case.frame), "no credentials, {}", case.key);
        let mut wire = dial(&cluster, None);
        assert_eq!(wire.log_in(1, Mechanism::Sha256, "ann", "wrong"), 58);
        assert!(wire.is_ignored(&case.frame), "a wrong password, {}", case.key);
        let mut wire = dial(&cluster, None);
        assert_eq!(wire.log_in_with("PLAIN", "admin\0ann\0right").error_code, 58);
        assert!(wire.is_ignored(&case.frame), "another user's name, {}", case.key);
        let mut wire = dial(&cluster, None);
        assert_eq!(wire.log_in_with("PLAIN", "\0ann\0hers").error_code, 58);
        assert!(wire.is_ignored(&case.frame), "the password of a JAAS user, {}", case.key);
        let mut wire = dial(&cluster, None);
        assert_eq!(wire.log_in_with("OAUTHBEARER", "n,,\x01auth=Bearer\x01\x01").error_code, 58);
        assert!(wire.is_ignored(&case.frame), "no token, {}", case.key);
        let mut wire = dial(&cluster, None);
        wire.ask(1, &SaslHandshakeRequest::default().with_mechanism("SCRAM-SHA-512".into()));
        assert!(wire.is_ignored(&case.frame), "half a login, {}", case.key);
        for (what, pem) in &bad {
            assert!(dial(&cluster, Some(pem)).is_ignored(&case.frame), "{what}, {}", case.key);
        }
    }
    assert_eq!(cluster.everything().await, before);
    assert!(!dial(&cluster, Some(&cluster.certificate("admin"))).is_ignored(&cases()[1].frame));
    assert_eq!(dial(&cluster, None).log_in_with("PLAIN", "\0jo\0hers").error_code, 0);
    let node = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(4)
        .with_resource_name("1".into());
    let request = DescribeConfigsRequest::default().with_resources(vec![node.with_configuration_keys(None)]);
    let described = format!(
        "{:?}",
        dial(&cluster, Some(&cluster.certificate("admin"))).ask(4, &request.with_include_synonyms(true))
    );
    assert!(described.contains("sasl.jaas.config") && !described.contains("user_jo"));
}

#[tokio::test]
async fn every_request_takes_its_rights_and_no_others() {
    let cluster = Cluster::with_secrets().await;
    let mut users = Vec::new();
    for (number, case) in cases().into_iter().enumerate() {
        users.push((cluster.users_around(&format!("user-{number}"), &case.needs).await, case));
    }
    let (before, nobody) = (cluster.everything().await, cluster.certificate("nobody"));
    for ((lacking, _), case) in &users {
        for pem in lacking.iter().chain([&nobody]) {
            assert!(dial(&cluster, Some(pem)).is_denied(case), "{} with {:?}", case.key, case.needs);
        }
    }
    let listed = dial(&cluster, Some(&nobody)).ask(12, &MetadataRequest::default().with_topics(None));
    assert_eq!((listed.topics.len(), cluster.everything().await), (0, before));
    for ((_, entitled), case) in &users {
        assert!(!dial(&cluster, Some(entitled)).is_denied(case), "{} with {:?}", case.key, case.needs);
    }
}

#[tokio::test]
async fn each_way_of_logging_in_gives_the_users_rights() {
    let cluster = Cluster::with_secrets().await;
    cluster.admin.add_acls([Acl::allow("ann", Operation::Read, Resource::topic("secret"))]).await.unwrap();
    let admin = cluster.certificate("admin");
    for (version, mechanism, identity) in
        [(0, Mechanism::Sha256, None), (1, Mechanism::Sha512, None), (1, Mechanism::Sha256, Some(&admin))]
    {
        let mut wire = dial(&cluster, identity);
        assert_eq!(wire.log_in(version, mechanism, "ann", "right"), 0);
        assert_eq!(values(&wire.ask(12, &fetch("secret", [0])).responses[0].partitions[0].records), ["0"]);
        assert_eq!(wire.write("secret", 0, batch(b"forged", None)).error_code, 29);
    }
    let refused = dial(&cluster, None).ask(1, &SaslHandshakeRequest::default().with_mechanism("GSSAPI".into()));
    assert_eq!((refused.error_code, refused.mechanisms.len()), (33, 3));
    for (message, code) in
        [("\0ann\0right", 0), ("ann\0ann\0right", 0), ("\0ann\0wrong", 58), ("\0bo\0right", 58), ("ann\0right", 58)]
    {
        let mut wire = dial(&cluster, None);
        assert_eq!(wire.log_in_with("PLAIN", message).error_code, code, "{message:?}");
        assert_eq!(wire.is_ignored(&frame(12, &fetch("secret", [0]))), code != 0);
    }
    assert!(dial(&cluster, None).is_ignored(&(1u32 << 20).to_be_bytes()));
}
