//! Every supported request: its API key, its versions and its fields.
//!
//! A request has the name of its Kafka API, and fields follow the names in Kafka's message schemas. A field whose name
//! starts with an underscore is read and then ignored.

use std::ops::RangeInclusive;

use bytes::BytesMut;
use kafka_protocol::protocol::StrBytes as Text;
use uuid::Uuid;

use super::decode::{Decode, DecodeError, Nullable, Reader, structures};

pub(super) const PRODUCE: i16 = 0;
pub(super) const API_VERSIONS: i16 = 18;
pub(super) const CONSUMER_GROUP_HEARTBEAT: i16 = 68;
/// The first flexible version of an API that has no flexible version.
const NEVER: i16 = i16::MAX;

/// What a handler needs from a request's header.
#[derive(Default)]
pub(super) struct Header {
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: Text,
    /// How many array items the whole request has.
    pub items: usize,
}

macro_rules! supported_apis {
    ($($key:literal: $name:ident, $versions:expr, flexible from $flexible:expr;)*) => {
        /// A decoded request, with one variant for each API.
        pub(super) enum Request {
            $($name($name),)*
        }

        /// The key and the supported versions of each API.
        pub(super) const SUPPORTED_APIS: &[(i16, RangeInclusive<i16>)] = &[$(($key, $versions)),*];

        /// Decodes a frame that is given without its length prefix.
        pub(super) fn decode(frame: BytesMut) -> Result<(Header, Request), DecodeError> {
            let mut reader = Reader::new(frame);
            let api_key = reader.read()?;
            let version = reader.read()?;
            let correlation_id = reader.read()?;
            let (flexible, body): (i16, fn(&mut Reader) -> _) = match api_key {
                $($key if ($versions).contains(&version) => ($flexible, |reader| reader.read().map(Request::$name)),)*
                _ => return Err(DecodeError::Unsupported { api_key, version, correlation_id }),
            };
            // The client id is never in the flexible form.
            let client_id = reader.read::<Option<Text>>()?.unwrap_or_default();
            reader.version = version;
            reader.flexible = version >= flexible;
            reader.skip_tags()?;
            let request = body(&mut reader)?;
            Ok((Header { version, correlation_id, client_id, items: reader.items_read() }, request))
        }
    };
}

supported_apis! {
    0: Produce, 3..=12, flexible from 9;
    1: Fetch, 4..=16, flexible from 12;
    2: ListOffsets, 1..=10, flexible from 6;
    3: Metadata, 0..=12, flexible from 9;
    8: OffsetCommit, 2..=9, flexible from 8;
    9: OffsetFetch, 1..=9, flexible from 6;
    10: FindCoordinator, 0..=5, flexible from 3;
    11: JoinGroup, 0..=9, flexible from 6;
    12: Heartbeat, 0..=4, flexible from 4;
    13: LeaveGroup, 0..=5, flexible from 4;
    14: SyncGroup, 0..=5, flexible from 4;
    15: DescribeGroups, 0..=5, flexible from 5;
    16: ListGroups, 0..=5, flexible from 3;
    17: SaslHandshake, 0..=1, flexible from NEVER;
    18: ApiVersions, 0..=4, flexible from 3;
    19: CreateTopics, 2..=7, flexible from 5;
    20: DeleteTopics, 1..=6, flexible from 4;
    21: DeleteRecords, 0..=2, flexible from 2;
    22: InitProducerId, 0..=5, flexible from 2;
    23: OffsetForLeaderEpoch, 2..=4, flexible from 4;
    24: AddPartitionsToTxn, 0..=3, flexible from 3;
    25: AddOffsetsToTxn, 0..=4, flexible from 3;
    26: EndTxn, 0..=5, flexible from 3;
    27: WriteTxnMarkers, 1..=1, flexible from 1;
    28: TxnOffsetCommit, 0..=5, flexible from 3;
    29: DescribeAcls, 1..=3, flexible from 2;
    30: CreateAcls, 1..=3, flexible from 2;
    31: DeleteAcls, 1..=3, flexible from 2;
    32: DescribeConfigs, 1..=4, flexible from 4;
    33: AlterConfigs, 0..=2, flexible from 2;
    35: DescribeLogDirs, 1..=4, flexible from 2;
    36: SaslAuthenticate, 0..=2, flexible from 2;
    37: CreatePartitions, 0..=3, flexible from 2;
    42: DeleteGroups, 0..=2, flexible from 2;
    43: ElectLeaders, 0..=2, flexible from 2;
    44: IncrementalAlterConfigs, 0..=1, flexible from 1;
    45: AlterPartitionReassignments, 0..=1, flexible from 0;
    46: ListPartitionReassignments, 0..=0, flexible from 0;
    47: OffsetDelete, 0..=0, flexible from NEVER;
    48: DescribeClientQuotas, 0..=1, flexible from 1;
    49: AlterClientQuotas, 0..=1, flexible from 1;
    50: DescribeUserScramCredentials, 0..=0, flexible from 0;
    51: AlterUserScramCredentials, 0..=0, flexible from 0;
    55: DescribeQuorum, 0..=2, flexible from 0;
    57: UpdateFeatures, 0..=2, flexible from 0;
    60: DescribeCluster, 0..=2, flexible from 0;
    61: DescribeProducers, 0..=0, flexible from 0;
    64: UnregisterBroker, 0..=0, flexible from 0;
    65: DescribeTransactions, 0..=0, flexible from 0;
    66: ListTransactions, 0..=2, flexible from 0;
    68: ConsumerGroupHeartbeat, 0..=1, flexible from 0;
    69: ConsumerGroupDescribe, 0..=1, flexible from 0;
    74: ListConfigResources, 0..=1, flexible from 0;
    75: DescribeTopicPartitions, 0..=0, flexible from 0;
}

/// The whole request is one ACL filter.
pub(super) struct DescribeAcls(pub AclFields);

impl Decode for DescribeAcls {
    fn decode(reader: &mut Reader) -> Result<DescribeAcls, DecodeError> {
        reader.read().map(DescribeAcls)
    }
}

structures! {
    /// A topic's name, with one `P` for each of its partitions in the request.
    Topic<P> { name: Text, partitions: Vec<P>, }
    /// A topic or a user.
    Named { name: Text, }
    /// A protocol with its metadata in JoinGroup, or a member id with its assignment in SyncGroup.
    NamedBytes { name: Text, bytes: BytesMut, }
    ConfigEntry { name: Text, value: Option<Text>, }

    ApiVersions { client_software_name: Text [3..], client_software_version: Text [3..], }
    Metadata {
        topics: Option<Vec<MetadataTopic>>,
        allow_auto_topic_creation: bool [4..] = true,
        include_cluster_authorized_operations: bool [8..=10],
        include_topic_authorized_operations: bool [8..],
    }
    MetadataTopic { id: Uuid [10..], name: Option<Text>, }
    DescribeTopicPartitions {
        topics: Vec<Named>,
        response_partition_limit: i32,
        cursor: Nullable<Cursor>,
    }
    /// The partition at which a page of DescribeTopicPartitions starts.
    Cursor { topic: Text, partition: i32, }
    DescribeCluster {
        include_cluster_authorized_operations: bool,
        endpoint_type: i8 [1..] = 1,
        include_fenced_brokers: bool [2..],
    }
    DescribeLogDirs { topics: Option<Vec<Topic<i32>>>, }
    DescribeQuorum { topics: Vec<Topic<QuorumPartition>>, }
    QuorumPartition { index: i32, }
    UpdateFeatures { timeout_ms: i32, feature_updates: Vec<FeatureUpdate>, validate_only: bool [1..], }
    FeatureUpdate { feature: Text, max_version_level: i16, _allow_downgrade: bool [0..=0], _upgrade_type: i8 [1..], }
    UnregisterBroker { broker_id: i32, }
    ElectLeaders { election_type: i8 [1..], topics: Option<Vec<Topic<i32>>>, timeout_ms: i32, }
    ListPartitionReassignments { _timeout_ms: i32, topics: Option<Vec<Topic<i32>>>, }
    AlterPartitionReassignments {
        timeout_ms: i32,
        allow_replication_factor_change: bool [1..] = true,
        topics: Vec<Topic<ReassignablePartition>>,
    }
    /// Null `replicas` cancel the partition's reassignment.
    ReassignablePartition { index: i32, replicas: Option<Vec<i32>>, }

    SaslHandshake { mechanism: Text, }
    SaslAuthenticate { auth_bytes: BytesMut, }
    CreateAcls { creations: Vec<AclFields>, }
    DeleteAcls { filters: Vec<AclFields>, }
    /// An ACL to create, or a filter. In a filter, a null string matches any value.
    AclFields {
        resource_type: i8,
        resource_name: Option<Text>,
        pattern_type: i8,
        principal: Option<Text>,
        host: Option<Text>,
        operation: i8,
        permission_type: i8,
    }
    DescribeClientQuotas { components: Vec<QuotaFilter>, strict: bool, }
    QuotaFilter { entity_type: Text, match_type: i8, name: Option<Text>, }
    AlterClientQuotas { entries: Vec<QuotaEntry>, validate_only: bool, }
    QuotaEntry { entity: Vec<QuotaEntityPart>, ops: Vec<QuotaOp>, }
    /// A null name stands for the default.
    QuotaEntityPart { entity_type: Text, entity_name: Option<Text>, }
    QuotaOp { key: Text, value: f64, remove: bool, }
    DescribeUserScramCredentials { users: Option<Vec<Named>>, }
    AlterUserScramCredentials { deletions: Vec<ScramCredentialDeletion>, upsertions: Vec<ScramCredentialUpsertion>, }
    ScramCredentialDeletion { name: Text, mechanism: i8, }
    ScramCredentialUpsertion { name: Text, mechanism: i8, iterations: i32, salt: BytesMut, salted_password: BytesMut, }

    Produce {
        transactional_id: Option<Text>,
        acks: i16,
        timeout_ms: i32,
        topics: Vec<Topic<ProducePartition>>,
    }
    ProducePartition { index: i32, records: Option<BytesMut>, }
    InitProducerId {
        transactional_id: Option<Text>,
        transaction_timeout_ms: i32,
        producer_id: i64 [3..] = -1,
        producer_epoch: i16 [3..] = -1,
    }
    AddPartitionsToTxn { transactional_id: Text, producer_id: i64, producer_epoch: i16, topics: Vec<Topic<i32>>, }
    AddOffsetsToTxn { transactional_id: Text, producer_id: i64, producer_epoch: i16, group_id: Text, }
    EndTxn { transactional_id: Text, producer_id: i64, producer_epoch: i16, committed: bool, }
    TxnOffsetCommit {
        transactional_id: Text,
        group_id: Text,
        producer_id: i64,
        producer_epoch: i16,
        generation_id: i32 [3..] = -1,
        member_id: Text [3..],
        group_instance_id: Option<Text> [3..],
        topics: Vec<Topic<TxnOffsetCommitPartition>>,
    }
    TxnOffsetCommitPartition { index: i32, offset: i64, leader_epoch: i32 [2..] = -1, metadata: Option<Text>, }
    WriteTxnMarkers { markers: Vec<WritableTxnMarker>, }
    WritableTxnMarker {
        producer_id: i64,
        producer_epoch: i16,
        committed: bool,
        topics: Vec<Topic<i32>>,
        coordinator_epoch: i32,
    }
    DescribeProducers { topics: Vec<Topic<i32>>, }
    DescribeTransactions { transactional_ids: Vec<Text>, }
    ListTransactions {
        state_filters: Vec<Text>,
        producer_id_filters: Vec<i64>,
        duration_filter: i64 [1..] = -1,
        transactional_id_pattern: Option<Text> [2..],
    }

    Fetch {
        _replica_id: i32 [0..=14],
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32,
        isolation_level: i8,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<FetchTopic<FetchPartition>>,
        forgotten_topics: Vec<FetchTopic<i32>> [7..],
        rack_id: Text [11..],
    }
    FetchTopic<P> { name: Text [0..=12], id: Uuid [13..], partitions: Vec<P>, }
    #[derive(Clone, Copy)]
    FetchPartition {
        index: i32,
        current_leader_epoch: i32 [9..] = -1,
        fetch_offset: i64,
        last_fetched_epoch: i32 [12..] = -1,
        _log_start_offset: i64 [5..],
        partition_max_bytes: i32,
    }
    ListOffsets { _replica_id: i32, isolation_level: i8 [2..], topics: Vec<Topic<ListOffsetsPartition>>, _timeout_ms: i32 [10..], }
    ListOffsetsPartition { index: i32, current_leader_epoch: i32 [4..] = -1, timestamp: i64, }
    OffsetForLeaderEpoch { _replica_id: i32 [3..], topics: Vec<Topic<OffsetForLeaderPartition>>, }
    OffsetForLeaderPartition { index: i32, current_leader_epoch: i32, leader_epoch: i32, }
    DeleteRecords { topics: Vec<Topic<DeleteRecordsPartition>>, timeout_ms: i32, }
    DeleteRecordsPartition { index: i32, offset: i64, }

    CreateTopics { topics: Vec<CreatableTopic>, timeout_ms: i32, validate_only: bool, }
    CreatableTopic {
        name: Text,
        num_partitions: i32,
        replication_factor: i16,
        assignments: Vec<CreatableReplicaAssignment>,
        configs: Vec<ConfigEntry>,
    }
    CreatableReplicaAssignment { index: i32, broker_ids: Vec<i32>, }
    CreatePartitions { topics: Vec<CreatePartitionsTopic>, timeout_ms: i32, validate_only: bool, }
    /// `count` is the new total of partitions. `assignments` covers only the added partitions.
    CreatePartitionsTopic { name: Text, count: i32, assignments: Option<Vec<CreatePartitionsAssignment>>, }
    CreatePartitionsAssignment { broker_ids: Vec<i32>, }
    DeleteTopics { topics: Vec<DeletableTopic> [6..], topic_names: Vec<Text> [0..=5], timeout_ms: i32, }
    DeletableTopic { name: Option<Text>, id: Uuid, }

    DescribeConfigs {
        resources: Vec<DescribeConfigsResource>,
        include_synonyms: bool,
        include_documentation: bool [3..],
    }
    DescribeConfigsResource { resource_type: i8, resource_name: Text, configuration_keys: Option<Vec<Text>>, }
    ListConfigResources { resource_types: Vec<i8> [1..], }
    AlterConfigs { resources: Vec<AlterConfigsResource<ConfigEntry>>, validate_only: bool, }
    IncrementalAlterConfigs { resources: Vec<AlterConfigsResource<AlterableConfig>>, validate_only: bool, }
    AlterConfigsResource<E> { resource_type: i8, resource_name: Text, configs: Vec<E>, }
    AlterableConfig { name: Text, operation: i8, value: Option<Text>, }

    FindCoordinator { key: Text [0..=3], key_type: i8 [1..], coordinator_keys: Vec<Text> [4..], }
    JoinGroup {
        group_id: Text,
        session_timeout_ms: i32,
        rebalance_timeout_ms: i32 [1..] = -1,
        member_id: Text,
        group_instance_id: Option<Text> [5..],
        protocol_type: Text,
        protocols: Vec<NamedBytes>,
        _reason: Option<Text> [8..],
    }
    SyncGroup {
        group_id: Text,
        generation_id: i32,
        member_id: Text,
        group_instance_id: Option<Text> [3..],
        protocol_type: Option<Text> [5..],
        protocol_name: Option<Text> [5..],
        assignments: Vec<NamedBytes>,
    }
    Heartbeat {
        group_id: Text,
        generation_id: i32,
        member_id: Text,
        group_instance_id: Option<Text> [3..],
    }
    ConsumerGroupHeartbeat {
        group_id: Text,
        member_id: Text,
        member_epoch: i32,
        instance_id: Option<Text>,
        rack_id: Option<Text>,
        rebalance_timeout_ms: i32,
        subscribed_topic_names: Option<Vec<Text>>,
        subscribed_topic_regex: Option<Text> [1..],
        server_assignor: Option<Text>,
        topic_partitions: Option<Vec<OwnedPartitions>>,
    }
    OwnedPartitions { topic_id: Uuid, partitions: Vec<i32>, }
    ConsumerGroupDescribe { group_ids: Vec<Text>, include_authorized_operations: bool, }
    LeaveGroup { group_id: Text, member_id: Text [0..=2], members: Vec<LeavingMember> [3..], }
    LeavingMember { member_id: Text, group_instance_id: Option<Text>, _reason: Option<Text> [5..], }
    OffsetCommit {
        group_id: Text,
        generation_id: i32,
        member_id: Text,
        group_instance_id: Option<Text> [7..],
        retention_time_ms: i64 [0..=4] = -1,
        topics: Vec<Topic<OffsetCommitPartition>>,
    }
    OffsetCommitPartition { index: i32, offset: i64, leader_epoch: i32 [6..] = -1, metadata: Option<Text>, }
    OffsetFetch {
        group_id: Text [0..=7],
        topics: Option<Vec<Topic<i32>>> [0..=7],
        groups: Vec<OffsetFetchGroup> [8..],
        require_stable: bool [7..],
    }
    OffsetFetchGroup { group_id: Text, member_id: Option<Text> [9..], member_epoch: i32 [9..] = -1, topics: Option<Vec<Topic<i32>>>, }
    OffsetDelete { group_id: Text, topics: Vec<Topic<i32>>, }
    DescribeGroups { groups: Vec<Text>, include_authorized_operations: bool [3..], }
    ListGroups { states_filter: Vec<Text> [4..], types_filter: Vec<Text> [5..], }
    DeleteGroups { groups: Vec<Text>, }
}
