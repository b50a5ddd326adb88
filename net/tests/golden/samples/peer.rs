//! Protocol 1: replication.

use abreast_net::peer::*;
use abreast_record::{LeaderEpoch, Offset};

use super::{Variants, partition};
use crate::sample::Sample;

pub fn follower_messages() -> Variants<FollowerSays> {
    let ack = Ack { written: Offset(21), synced: Offset(22), start: Offset(23), grant: 24 };
    let position = Position { offset: Offset(25), last_epoch: Some(LeaderEpoch(26)), restarted: false };
    let empty_log = Position { offset: Offset(27), last_epoch: None, restarted: true };
    vec![
        ("fetch", FollowerSays::Fetch { position, ack }),
        ("fetch_after_restart", FollowerSays::Fetch { position: empty_log, ack }),
        ("ack", FollowerSays::Ack(ack)),
        ("cleaned", FollowerSays::Cleaned(Offset(28))),
    ]
}

pub fn leader_messages() -> Variants<LeaderSays> {
    vec![
        ("records", LeaderSays::Records { from: Offset(21), high_watermark: Offset(22), log_start: Offset(23) }),
        ("diverged", LeaderSays::Diverged { epoch: LeaderEpoch(24), end: Offset(25) }),
        ("restart", LeaderSays::Restart { log_start: Offset(26) }),
        ("not_leader", LeaderSays::NotNow),
        ("all_cleaned", LeaderSays::AllCleaned(Offset(27))),
    ]
}

pub fn samples() -> Vec<Sample> {
    let partition = partition(11, 12);
    let cursor = Cursor { leader_epoch: LeaderEpoch(13), generation: 14 };
    let mut samples = vec![
        Sample::frame("follower.keep_alive", FromFollower(Vec::new())),
        Sample::frame("leader.keep_alive", FromLeader(Vec::new())),
    ];
    samples.extend(follower_messages().into_iter().map(|(name, says)| {
        Sample::frame(format!("follower.{name}"), FromFollower(vec![FollowerEntry { partition, cursor, says }]))
    }));
    samples.extend(leader_messages().into_iter().map(|(name, says)| {
        let message = FromLeader(vec![LeaderEntry { partition, cursor, says, len: 7 }]);
        Sample::with_payload(format!("leader.{name}"), message, b"batches")
    }));
    samples
}
