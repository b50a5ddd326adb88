//! When a tombstone may be removed: only after every assigned replica has compacted past it.
//!
//! By then no replica holds an older record of the key. So the key cannot come back when a replica returns, loses its
//! tail or is refilled. A follower's report is valid only for the cursor on which it was sent, because the follower may
//! truncate or empty its log before it opens the next cursor.

use abreast_net::peer::LeaderMessage;
use abreast_record::Offset;

use super::{Effect, Replica, Role};

impl<W> Replica<W> {
    /// Reports to the other replicas that this log is compacted up to `cleaned`. Returns the offset up to which all
    /// replicas are known to be compacted.
    pub fn share_cleaned(&mut self, cleaned: Offset) -> Offset {
        match &self.role {
            _ if cleaned == Offset(0) => cleaned,
            Role::Idle => Offset(0),
            Role::Follower(follower_state) => follower_state.share_cleaned(&mut self.local, cleaned),
            Role::Leader(leader_state) => {
                let sessions = || leader_state.followers.iter().map(|follower| follower.session.as_ref());
                let reported = sessions().map(|session| session.map_or(Offset(0), |session| session.cleaned));
                let all_cleaned = reported.fold(cleaned, Offset::min);
                for session in sessions().flatten() {
                    let peer = session.peer;
                    let cursor = session.cursor;
                    let message = LeaderMessage::AllCleaned(all_cleaned);
                    self.local.effects.push(Effect::ToFollower { peer, cursor, message, batches: Vec::new() });
                }
                all_cleaned
            }
        }
    }
}
