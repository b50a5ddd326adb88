//! When a tombstone may be dropped: only once every assigned replica has compacted past it.
//!
//! By then no copy holds an older record of its key, so no absence, lost tail or refill can bring the key back. What a
//! follower says counts only on the cursor that it said it on, since it may have been cut or emptied before the next.

use abreast_net::peer::LeaderMessage;
use abreast_record::Offset;

use super::{Effect, Replica, Role};

impl<W> Replica<W> {
    /// Passes on that this log is compacted up to `cleaned`, and returns how far all the replicas are known to be.
    pub fn share_cleaned(&mut self, cleaned: Offset) -> Offset {
        match &self.role {
            _ if cleaned == Offset(0) => cleaned,
            Role::Idle => Offset(0),
            Role::Follower(following) => following.share_cleaned(&mut self.local, cleaned),
            Role::Leader(leading) => {
                let sessions = || leading.followers.iter().map(|follower| follower.session.as_ref());
                let each = sessions().map(|session| session.map_or(Offset(0), |session| session.cleaned));
                let all = each.fold(cleaned, Offset::min);
                for session in sessions().flatten() {
                    let (peer, cursor, message) = (session.peer, session.cursor, LeaderMessage::AllCleaned(all));
                    self.local.effects.push(Effect::ToFollower { peer, cursor, message, batches: Vec::new() });
                }
                all
            }
        }
    }
}
