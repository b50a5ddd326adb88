//! Pins the enums that travel as plain numbers.
//!
//! These two may gain variants, because a reader handles a number that it does not know. A released number never
//! changes its meaning.

use abreast_net::ErrorCode;
use abreast_net::hello::Purpose;

const ERROR_CODES: &[(ErrorCode, i16)] = &[
    (ErrorCode::OffsetOutOfRange, 1),
    (ErrorCode::CorruptMessage, 2),
    (ErrorCode::UnknownTopicOrPartition, 3),
    (ErrorCode::LeaderNotAvailable, 5),
    (ErrorCode::NotLeaderOrFollower, 6),
    (ErrorCode::RequestTimedOut, 7),
    (ErrorCode::MessageTooLarge, 10),
    (ErrorCode::OffsetMetadataTooLarge, 12),
    (ErrorCode::CoordinatorLoadInProgress, 14),
    (ErrorCode::CoordinatorNotAvailable, 15),
    (ErrorCode::NotCoordinator, 16),
    (ErrorCode::InvalidTopic, 17),
    (ErrorCode::NotEnoughReplicas, 19),
    (ErrorCode::NotEnoughReplicasAfterAppend, 20),
    (ErrorCode::InvalidRequiredAcks, 21),
    (ErrorCode::IllegalGeneration, 22),
    (ErrorCode::InconsistentGroupProtocol, 23),
    (ErrorCode::InvalidGroupId, 24),
    (ErrorCode::UnknownMemberId, 25),
    (ErrorCode::InvalidSessionTimeout, 26),
    (ErrorCode::RebalanceInProgress, 27),
    (ErrorCode::InvalidCommitOffsetSize, 28),
    (ErrorCode::TopicAuthorizationFailed, 29),
    (ErrorCode::GroupAuthorizationFailed, 30),
    (ErrorCode::ClusterAuthorizationFailed, 31),
    (ErrorCode::InvalidTimestamp, 32),
    (ErrorCode::UnsupportedSaslMechanism, 33),
    (ErrorCode::IllegalSaslState, 34),
    (ErrorCode::UnsupportedVersion, 35),
    (ErrorCode::TopicAlreadyExists, 36),
    (ErrorCode::InvalidPartitions, 37),
    (ErrorCode::InvalidReplicationFactor, 38),
    (ErrorCode::InvalidReplicaAssignment, 39),
    (ErrorCode::InvalidConfig, 40),
    (ErrorCode::NotController, 41),
    (ErrorCode::InvalidRequest, 42),
    (ErrorCode::PolicyViolation, 44),
    (ErrorCode::OutOfOrderSequenceNumber, 45),
    (ErrorCode::InvalidProducerEpoch, 47),
    (ErrorCode::TransactionalIdAuthorizationFailed, 53),
    (ErrorCode::StorageError, 56),
    (ErrorCode::SaslAuthenticationFailed, 58),
    (ErrorCode::ReassignmentInProgress, 60),
    (ErrorCode::NonEmptyGroup, 68),
    (ErrorCode::GroupIdNotFound, 69),
    (ErrorCode::FetchSessionIdNotFound, 70),
    (ErrorCode::FencedLeaderEpoch, 74),
    (ErrorCode::UnknownLeaderEpoch, 75),
    (ErrorCode::UnsupportedCompressionType, 76),
    (ErrorCode::StaleBrokerEpoch, 77),
    (ErrorCode::OffsetNotAvailable, 78),
    (ErrorCode::MemberIdRequired, 79),
    (ErrorCode::PreferredLeaderNotAvailable, 80),
    (ErrorCode::GroupMaxSizeReached, 81),
    (ErrorCode::FencedInstanceId, 82),
    (ErrorCode::EligibleLeadersNotAvailable, 83),
    (ErrorCode::ElectionNotNeeded, 84),
    (ErrorCode::NoReassignmentInProgress, 85),
    (ErrorCode::GroupSubscribedToTopic, 86),
    (ErrorCode::InvalidRecord, 87),
    (ErrorCode::ResourceNotFound, 91),
    (ErrorCode::DuplicateResource, 92),
    (ErrorCode::UnacceptableCredential, 93),
    (ErrorCode::UnknownTopicId, 100),
    (ErrorCode::DuplicateBrokerRegistration, 101),
    (ErrorCode::BrokerIdNotRegistered, 102),
    (ErrorCode::InconsistentClusterId, 104),
    (ErrorCode::LeadershipLost, 1000),
    (ErrorCode::LogTruncated, 1001),
    // Added in protocol 2.
    (ErrorCode::FeatureUpdateFailed, 96),
    (ErrorCode::InvalidTxnState, 48),
    (ErrorCode::InvalidProducerIdMapping, 49),
    (ErrorCode::InvalidTransactionTimeout, 50),
    (ErrorCode::ConcurrentTransactions, 51),
    (ErrorCode::TransactionCoordinatorFenced, 52),
    (ErrorCode::OperationNotAttempted, 55),
    (ErrorCode::UnstableOffsetCommit, 88),
    (ErrorCode::ProducerFenced, 90),
    (ErrorCode::TransactionalIdNotFound, 105),
    (ErrorCode::TransactionAbortable, 120),
    (ErrorCode::InvalidRegularExpression, 128),
    (ErrorCode::InvalidFetchSessionEpoch, 71),
    (ErrorCode::FetchSessionTopicIdError, 106),
    (ErrorCode::FencedMemberEpoch, 110),
    (ErrorCode::UnreleasedInstanceId, 111),
    (ErrorCode::UnsupportedAssignor, 112),
    (ErrorCode::StaleMemberEpoch, 113),
    (ErrorCode::TopicDeletionDisabled, 73),
    (ErrorCode::InvalidUpdateVersion, 95),
];

#[test]
fn error_codes_keep_their_numbers() {
    assert_eq!(ErrorCode::Unknown.number(), -1);
    for &(code, number) in ERROR_CODES {
        assert_eq!((code.number(), ErrorCode::from_number(number)), (number, code));
    }
    for number in i16::MIN..=i16::MAX {
        let code = ErrorCode::from_number(number);
        assert!(code == ErrorCode::Unknown || ERROR_CODES.contains(&(code, number)), "add {code} to ERROR_CODES");
    }
}

#[test]
fn stream_purposes_keep_their_numbers() {
    for purpose in
        [Purpose::Requests, Purpose::Replication, Purpose::CatchUp, Purpose::Move, Purpose::Login, Purpose::Founding]
    {
        // A new purpose stops this match from compiling. Give it an unused number, and add it to the list above.
        let number = match purpose {
            Purpose::Requests => 1,
            Purpose::Replication => 2,
            Purpose::CatchUp => 3,
            Purpose::Move => 4,
            Purpose::Login => 5,
            Purpose::Founding => 6,
        };
        assert_eq!(purpose as u16, number, "{purpose:?}");
    }
}
