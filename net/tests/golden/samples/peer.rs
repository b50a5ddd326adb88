//! Protocol 1: replication.

use abreast_net::peer::*;
use abreast_record::{LeaderEpoch, Offset};

use super::{Variants, partition};
use crate::sample::Sample;

pub fn follower_messages() -> Variants<FollowerMessage> {
    let ack = Ack { written: Offset(21), synced: Offset(22), start: Offset(23), grant: 24 };
    let position = Position { offset: Offset(25), last_epoch: Some(LeaderEpoch(26)), restarted: false };
    let empty_log = Position { offset: Offset(27), last_epoch: None, restarted: true };
    vec![
        ("fetch", FollowerMessage::Fetch { position, ack }),
        ("fetch_after_restart", FollowerMessage::Fetch { position: empty_log, ack }),
        ("ack", FollowerMessage::Ack(ack)),
        ("cleaned", FollowerMessage::Cleaned(Offset(28))),
    ]
}

pub fn leader_messages() -> Variants<LeaderMessage> {
    vec![
        ("records", LeaderMessage::Records { from: Offset(21), high_watermark: Offset(22), log_start: Offset(23) }),
        ("diverged", LeaderMessage::Diverged { epoch: LeaderEpoch(24), end: Offset(25) }),
        ("restart", LeaderMessage::Restart { log_start: Offset(26) }),
        ("not_leader", LeaderMessage::NotLeader),
        ("all_cleaned", LeaderMessage::AllCleaned(Offset(27))),
    ]
}

pub fn samples() -> Vec<Sample> {
    let partition = partition(11, 12);
    let cursor = Cursor { leader_epoch: LeaderEpoch(13), generation: 14 };
    let mut samples = vec![
        Sample::frame("follower.keep_alive", FromFollower(Vec::new())),
        Sample::frame("leader.keep_alive", FromLeader(Vec::new())),
    ];
    samples.extend(follower_messages().into_iter().map(|(name, message)| {
        Sample::frame(format!("follower.{name}"), FromFollower(vec![FollowerEntry { partition, cursor, message }]))
    }));
    samples.extend(leader_messages().into_iter().map(|(name, message)| {
        let message = FromLeader(vec![LeaderEntry { partition, cursor, message, len: 7 }]);
        Sample::with_payload(format!("leader.{name}"), message, b"batches")
    }));
    samples
}
