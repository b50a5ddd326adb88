//! Error codes, and the reply that carries one.

use std::fmt;

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// Why a node refused a request. An error that Kafka also has uses Kafka's number.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorCode {
            /// An error code from a newer node, which this library does not know.
            Unknown,
            $($(#[$doc])* $name,)*
        }

        impl ErrorCode {
            #[doc(hidden)]
            pub fn number(self) -> i16 {
                match self {
                    ErrorCode::Unknown => -1,
                    $(ErrorCode::$name => $number,)*
                }
            }

            #[doc(hidden)]
            pub fn from_number(number: i16) -> ErrorCode {
                match number {
                    $($number => ErrorCode::$name,)*
                    _ => ErrorCode::Unknown,
                }
            }
        }
    };
}

codes! {
    /// The offset is before the partition's start or past its end.
    OffsetOutOfRange = 1,
    /// The batch does not match its CRC.
    CorruptMessage = 2,
    /// No such topic exists, or it has no such partition.
    UnknownTopicOrPartition = 3,
    /// The partition has no leader.
    LeaderNotAvailable = 5,
    /// The node does not lead the partition. Nothing was written.
    NotLeaderOrFollower = 6,
    /// The request did not finish within its timeout. It may still take effect.
    RequestTimedOut = 7,
    /// The batch is larger than the topic's `max.message.bytes`.
    MessageTooLarge = 10,
    /// The metadata of a committed offset is longer than `offset.metadata.max.bytes`.
    OffsetMetadataTooLarge = 12,
    /// The coordinator is still reading its groups or transactions from the log.
    CoordinatorLoadInProgress = 14,
    /// There is no coordinator, or the coordinator cannot write. A change may still take effect.
    CoordinatorNotAvailable = 15,
    /// The node is not, or is no longer, the coordinator of the group or the transactional id.
    NotCoordinator = 16,
    /// The topic name is not valid.
    InvalidTopic = 17,
    /// Fewer than `min.insync.replicas` replicas are in sync. Nothing was written.
    NotEnoughReplicas = 19,
    /// The batch was written, and then the in-sync replicas fell below `min.insync.replicas`.
    NotEnoughReplicasAfterAppend = 20,
    /// `acks` is not 0, 1 or all.
    InvalidRequiredAcks = 21,
    /// The group has rebalanced since the member last joined it.
    IllegalGeneration = 22,
    /// The member supports no assignor that the group's other members support.
    InconsistentGroupProtocol = 23,
    /// The group name is not valid.
    InvalidGroupId = 24,
    /// The group has no such member.
    UnknownMemberId = 25,
    /// The session timeout is outside `group.min.session.timeout.ms` and `group.max.session.timeout.ms`.
    InvalidSessionTimeout = 26,
    /// The group is rebalancing, and the member must join it again.
    RebalanceInProgress = 27,
    /// The offsets to commit are too large for one write.
    InvalidCommitOffsetSize = 28,
    /// The user is not allowed this operation on the topic.
    TopicAuthorizationFailed = 29,
    /// The user is not allowed this operation on the group.
    GroupAuthorizationFailed = 30,
    /// The user is not allowed this operation on the cluster, or only a node may perform it.
    ClusterAuthorizationFailed = 31,
    /// The topic does not accept a record's timestamp.
    InvalidTimestamp = 32,
    /// The listener does not offer this way to log in.
    UnsupportedSaslMechanism = 33,
    /// A login message arrived in the wrong order.
    IllegalSaslState = 34,
    /// The node is too old for the request, or the request needs a higher feature level than the cluster has.
    UnsupportedVersion = 35,
    /// A topic of this name exists.
    TopicAlreadyExists = 36,
    /// The number of partitions is not valid for the topic.
    InvalidPartitions = 37,
    /// The replication factor is out of range, or above the number of nodes.
    InvalidReplicationFactor = 38,
    /// The nodes given for a partition cannot hold it.
    InvalidReplicaAssignment = 39,
    /// A setting is unknown, or cannot have this value.
    InvalidConfig = 40,
    /// The node is not the active controller, or no active controller could be reached.
    NotController = 41,
    /// The request is malformed or over a limit.
    InvalidRequest = 42,
    /// The request is well formed, but not allowed.
    PolicyViolation = 44,
    /// An idempotent producer's batch does not have the sequence number that follows its previous batch.
    OutOfOrderSequenceNumber = 45,
    /// The idempotent producer has already written with a newer epoch.
    InvalidProducerEpoch = 47,
    /// The request does not suit the state of the transaction. For example, a commit names a transaction that was aborted.
    InvalidTxnState = 48,
    /// The transactional id is unknown, or has another producer id.
    InvalidProducerIdMapping = 49,
    /// The transaction timeout is not between 1 ms and `transaction.max.timeout.ms`.
    InvalidTransactionTimeout = 50,
    /// The previous change to the transaction has not finished. Nothing was changed.
    ConcurrentTransactions = 51,
    /// The partition has a marker from a later coordinator.
    TransactionCoordinatorFenced = 52,
    /// The producer may not use this transactional id.
    TransactionalIdAuthorizationFailed = 53,
    /// This part of the request was not tried, because another part was refused.
    OperationNotAttempted = 55,
    /// The disk is full, or the records on it are damaged.
    StorageError = 56,
    /// The client has not logged in, or its user name or password is wrong.
    SaslAuthenticationFailed = 58,
    /// The change has to wait until replicas have been moved.
    ReassignmentInProgress = 60,
    /// The group has members.
    NonEmptyGroup = 68,
    /// No such group exists.
    GroupIdNotFound = 69,
    /// The node keeps no such fetch session.
    FetchSessionIdNotFound = 70,
    /// The request does not have the next epoch of its fetch session.
    InvalidFetchSessionEpoch = 71,
    /// `delete.topic.enable` is false.
    TopicDeletionDisabled = 73,
    /// The caller's leader epoch is older than the node's.
    FencedLeaderEpoch = 74,
    /// The caller's leader epoch is newer than the node's.
    UnknownLeaderEpoch = 75,
    /// The request's version is too old for the batch's codec.
    UnsupportedCompressionType = 76,
    /// A newer process has registered with this node's id.
    StaleBrokerEpoch = 77,
    /// A new leader does not yet know how far the partition is committed.
    OffsetNotAvailable = 78,
    /// The member must join again, with the id that it has just been given.
    MemberIdRequired = 79,
    /// The partition's first replica is not in sync.
    PreferredLeaderNotAvailable = 80,
    /// The group already has the maximum number of members.
    GroupMaxSizeReached = 81,
    /// Another process has joined the group under this instance id.
    FencedInstanceId = 82,
    /// No replica is alive to be elected.
    EligibleLeadersNotAvailable = 83,
    /// The partition already has the leader that the election would give it.
    ElectionNotNeeded = 84,
    /// The partition is not being moved.
    NoReassignmentInProgress = 85,
    /// A member of the group reads the topic.
    GroupSubscribedToTopic = 86,
    /// The batch matches its CRC but is not well formed.
    InvalidRecord = 87,
    /// An open transaction has an offset for the partition, so the committed offset may be about to change.
    UnstableOffsetCommit = 88,
    /// Another producer has taken over the transactional id, or the transaction has timed out.
    ProducerFenced = 90,
    /// There is no such user, password or node.
    ResourceNotFound = 91,
    /// The request names a user twice.
    DuplicateResource = 92,
    /// The user name or the password's parameters are not valid.
    UnacceptableCredential = 93,
    /// The feature is unknown, or cannot have this level.
    InvalidUpdateVersion = 95,
    /// The feature level cannot be raised, because a node is too old or is not running.
    FeatureUpdateFailed = 96,
    /// No topic has this id.
    UnknownTopicId = 100,
    /// A live node already has this id.
    DuplicateBrokerRegistration = 101,
    /// The node has been removed from the cluster.
    BrokerIdNotRegistered = 102,
    /// The node belongs to another cluster.
    InconsistentClusterId = 104,
    /// No such transactional id exists.
    TransactionalIdNotFound = 105,
    /// A fetch session must name its topics always by name or always by id.
    FetchSessionTopicIdError = 106,
    /// The member has missed a change of its epoch. It must give up its partitions, and join again.
    FencedMemberEpoch = 110,
    /// Another process has this instance id, and has not left the group.
    UnreleasedInstanceId = 111,
    /// The coordinator has no such assignor.
    UnsupportedAssignor = 112,
    /// The request does not have the member's current epoch. It can be repeated after the next heartbeat.
    StaleMemberEpoch = 113,
    /// The transaction cannot be committed. Abort it, and begin another.
    TransactionAbortable = 120,
    /// The pattern is not a regular expression.
    InvalidRegularExpression = 128,
    /// The batch was written, but the node lost leadership before the batch was committed. The batch may or may not
    /// survive.
    LeadershipLost = 1000,
    /// Records that the consumer has read are no longer in the log, as after an unclean election.
    LogTruncated = 1001,
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The reply to any request that fails.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[error("{}: {message}", self.code())]
pub struct Refusal {
    number: i16,
    /// The cause, and the remedy if there is one.
    pub message: String,
}

impl Refusal {
    pub fn new(code: ErrorCode, message: impl ToString) -> Refusal {
        Refusal { number: code.number(), message: message.to_string() }
    }

    pub fn code(&self) -> ErrorCode {
        ErrorCode::from_number(self.number)
    }
}
