//! Every request that is served: its key, its versions and its fields.

use std::ops::RangeInclusive;

use bytes::BytesMut;
use kafka_protocol::protocol::StrBytes as Text;
use uuid::Uuid;

use super::decode::{Decode, DecodeError, Nullable, Reader, structures};

pub(super) const PRODUCE: i16 = 0;
pub(super) const API_VERSIONS: i16 = 18;
const NEVER: i16 = i16::MAX;

#[derive(Default)]
pub(super) struct Header {
    pub version: i16,
    pub correlation: i32,
    pub client_id: Text,
    /// In all the arrays of the request.
    pub items: usize,
}

macro_rules! served {
    ($($key:literal: $name:ident, $versions:expr, flexible from $flexible:expr;)*) => {
        pub(super) enum Request {
            $($name($name),)*
        }

        pub(super) const SERVED: &[(i16, RangeInclusive<i16>)] = &[$(($key, $versions)),*];

        /// Takes a frame without its length.
        pub(super) fn decode(frame: BytesMut) -> Result<(Header, Request), DecodeError> {
            let mut reader = Reader::new(frame);
            let (key, version, correlation) = (reader.read()?, reader.read()?, reader.read()?);
            let (flexible, body): (i16, fn(&mut Reader) -> _) = match key {
                $($key if ($versions).contains(&version) => ($flexible, |reader| reader.read().map(Request::$name)),)*
                _ => return Err(DecodeError::Unsupported { key, version, correlation }),
            };
            // The client id is never in the flexible form.
            let client_id = reader.read::<Option<Text>>()?.unwrap_or_default();
            (reader.version, reader.flexible) = (version, version >= flexible);
            reader.skip_tags()?;
            let request = body(&mut reader)?;
            Ok((Header { version, correlation, client_id, items: reader.items_read() }, request))
        }
    };
}

served! {
    0: Produce, 3..=11, flexible from 9;
    1: Fetch, 4..=16, flexible from 12;
    2: ListOffsets, 1..=7, flexible from 6;
    3: Metadata, 0..=12, flexible from 9;
    8: OffsetCommit, 2..=8, flexible from 8;
    9: OffsetFetch, 1..=8, flexible from 6;
    10: FindCoordinator, 0..=4, flexible from 3;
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
    22: InitProducerId, 0..=4, flexible from 2;
    23: OffsetForLeaderEpoch, 2..=4, flexible from 4;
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
    50: DescribeUserScramCredentials, 0..=0, flexible from 0;
    51: AlterUserScramCredentials, 0..=0, flexible from 0;
    60: DescribeCluster, 0..=2, flexible from 0;
    75: DescribeTopicPartitions, 0..=0, flexible from 0;
}

/// The whole request is one filter.
pub(super) struct DescribeAcls(pub AclFields);

impl Decode for DescribeAcls {
    fn decode(reader: &mut Reader) -> Result<DescribeAcls, DecodeError> {
        reader.read().map(DescribeAcls)
    }
}

structures! {
    Topic<P> { name: Text, partitions: Vec<P>, }
    Named { name: Text, }
    NamedBytes { name: Text, bytes: BytesMut, }
    Setting { name: Text, value: Option<Text>, }

    ApiVersions { software: Text [3..], software_version: Text [3..], }
    Metadata {
        topics: Option<Vec<MetadataTopic>>,
        auto_create: bool [4..] = true,
        cluster_operations: bool [8..=10],
        topic_operations: bool [8..],
    }
    MetadataTopic { id: Uuid [10..], name: Option<Text>, }
    DescribeTopicPartitions { topics: Vec<Named>, limit: i32, cursor: Nullable<Cursor>, }
    Cursor { topic: Text, partition: i32, }
    DescribeCluster { operations: bool, endpoint_type: i8 [1..] = 1, include_fenced: bool [2..], }
    DescribeLogDirs { topics: Option<Vec<Topic<i32>>>, }
    ElectLeaders { kind: i8 [1..], topics: Option<Vec<Topic<i32>>>, timeout: i32, }
    ListPartitionReassignments { _timeout: i32, topics: Option<Vec<Topic<i32>>>, }
    AlterPartitionReassignments { timeout: i32, may_resize: bool [1..] = true, topics: Vec<Topic<Reassigned>>, }
    Reassigned { index: i32, nodes: Option<Vec<i32>>, }

    SaslHandshake { mechanism: Text, }
    SaslAuthenticate { message: BytesMut, }
    CreateAcls { acls: Vec<AclFields>, }
    DeleteAcls { filters: Vec<AclFields>, }
    AclFields {
        kind: i8,
        name: Option<Text>,
        pattern: i8,
        principal: Option<Text>,
        host: Option<Text>,
        operation: i8,
        permission: i8,
    }
    DescribeClientQuotas { _components: Vec<QuotaFilter>, _strict: bool, }
    QuotaFilter { _kind: Text, _match_kind: i8, _name: Option<Text>, }
    DescribeUserScramCredentials { users: Option<Vec<Named>>, }
    AlterUserScramCredentials { delete: Vec<OldPassword>, set: Vec<NewPassword>, }
    OldPassword { name: Text, mechanism: i8, }
    NewPassword { name: Text, mechanism: i8, iterations: i32, salt: BytesMut, salted: BytesMut, }

    Produce { transactional_id: Option<Text>, acks: i16, timeout: i32, topics: Vec<Topic<ProducePartition>>, }
    ProducePartition { index: i32, batch: Option<BytesMut>, }
    InitProducerId { transactional_id: Option<Text>, _timeout: i32, id: i64 [3..] = -1, epoch: i16 [3..] = -1, }

    Fetch {
        _replica: i32 [0..=14],
        max_wait: i32,
        min_bytes: i32,
        max_bytes: i32,
        isolation: i8,
        _session: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<FetchTopic<FetchPartition>>,
        _forgotten: Vec<FetchTopic<i32>> [7..],
        rack: Text [11..],
    }
    FetchTopic<P> { name: Text [0..=12], id: Uuid [13..], partitions: Vec<P>, }
    FetchPartition {
        index: i32,
        leader_epoch: i32 [9..] = -1,
        offset: i64,
        last_epoch: i32 [12..] = -1,
        _log_start: i64 [5..],
        max_bytes: i32,
    }
    ListOffsets { _replica: i32, _isolation: i8 [2..], topics: Vec<Topic<ListOffsetsPartition>>, }
    ListOffsetsPartition { index: i32, leader_epoch: i32 [4..] = -1, timestamp: i64, }
    OffsetForLeaderEpoch { _replica: i32 [3..], topics: Vec<Topic<EpochPartition>>, }
    EpochPartition { index: i32, leader_epoch: i32, epoch: i32, }
    DeleteRecords { topics: Vec<Topic<DeleteRecordsPartition>>, timeout: i32, }
    DeleteRecordsPartition { index: i32, offset: i64, }

    CreateTopics { topics: Vec<NewTopic>, timeout: i32, validate_only: bool, }
    NewTopic { name: Text, partitions: i32, factor: i16, assignment: Vec<NewPartition>, settings: Vec<Setting>, }
    NewPartition { index: i32, nodes: Vec<i32>, }
    CreatePartitions { topics: Vec<GrownTopic>, timeout: i32, validate_only: bool, }
    GrownTopic { name: Text, count: i32, assignment: Option<Vec<Replicas>>, }
    Replicas { nodes: Vec<i32>, }
    DeleteTopics { topics: Vec<DoomedTopic> [6..], names: Vec<Text> [0..=5], timeout: i32, }
    DoomedTopic { name: Option<Text>, id: Uuid, }

    DescribeConfigs { resources: Vec<DescribedResource>, synonyms: bool, documentation: bool [3..], }
    DescribedResource { kind: i8, name: Text, keys: Option<Vec<Text>>, }
    AlterConfigs { resources: Vec<AlteredResource<Setting>>, validate_only: bool, }
    IncrementalAlterConfigs { resources: Vec<AlteredResource<Edit>>, validate_only: bool, }
    AlteredResource<E> { kind: i8, name: Text, edits: Vec<E>, }
    Edit { name: Text, operation: i8, value: Option<Text>, }

    FindCoordinator { key: Text [0..=3], kind: i8 [1..], keys: Vec<Text> [4..], }
    JoinGroup {
        group: Text,
        session_timeout: i32,
        rebalance_timeout: i32 [1..] = -1,
        member: Text,
        instance: Option<Text> [5..],
        protocol_type: Text,
        protocols: Vec<NamedBytes>,
        _reason: Option<Text> [8..],
    }
    SyncGroup {
        group: Text,
        generation: i32,
        member: Text,
        instance: Option<Text> [3..],
        protocol_type: Option<Text> [5..],
        protocol: Option<Text> [5..],
        assignments: Vec<NamedBytes>,
    }
    Heartbeat { group: Text, generation: i32, member: Text, instance: Option<Text> [3..], }
    LeaveGroup { group: Text, member: Text [0..=2], members: Vec<Leaver> [3..], }
    Leaver { member: Text, instance: Option<Text>, _reason: Option<Text> [5..], }
    OffsetCommit {
        group: Text,
        generation: i32,
        member: Text,
        instance: Option<Text> [7..],
        retention: i64 [0..=4] = -1,
        topics: Vec<Topic<Commit>>,
    }
    Commit { index: i32, offset: i64, leader_epoch: i32 [6..] = -1, metadata: Option<Text>, }
    OffsetFetch {
        group: Text [0..=7],
        topics: Option<Vec<Topic<i32>>> [0..=7],
        groups: Vec<OffsetFetchGroup> [8..],
        _require_stable: bool [7..],
    }
    OffsetFetchGroup { group: Text, topics: Option<Vec<Topic<i32>>>, }
    OffsetDelete { group: Text, topics: Vec<Topic<i32>>, }
    DescribeGroups { groups: Vec<Text>, operations: bool [3..], }
    ListGroups { states: Vec<Text> [4..], types: Vec<Text> [5..], }
    DeleteGroups { groups: Vec<Text>, }
}
