//! Which controllers a node sends heartbeats to. Its file names the first; the voters may have changed since, so it
//! keeps the latest that it has heard of in its data directory, with the nodes that are no longer to be believed.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use crate::metadata::Voters;
use abreast_config::NodeSettings;
use abreast_record::NodeId;
use abreast_storage::sealed;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A node, and the address of its controller listener.
pub(super) type Contact = (NodeId, String);
pub(super) type Contacts = BTreeSet<Contact>;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Remembered {
    voters: Contacts,
    removed: BTreeSet<NodeId>,
}

pub struct AddressBook {
    me: NodeId,
    pub from_file: Contacts,
    remembered: watch::Sender<Arc<Remembered>>,
}

impl AddressBook {
    pub fn open(settings: &NodeSettings, path: PathBuf) -> AddressBook {
        let stored = sealed::load::<Remembered>(&path)
            .inspect_err(|error| tracing::warn!("{error}; going by controller.quorum.voters"));
        let (remembered, mut changes) = watch::channel(Arc::new(stored.ok().flatten().unwrap_or_default()));
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                let (path, contacts) = (path.clone(), changes.borrow_and_update().clone());
                if let Ok(Err(error)) =
                    tokio::task::spawn_blocking(move || sealed::save(&path, abreast_storage::FIRST_FORMAT, &contacts))
                        .await
                {
                    tracing::warn!("the voters could not be noted for the next start: {error}");
                }
            }
        });
        let from_file = settings.voters.iter().map(|voter| (voter.node, voter.address.to_string())).collect();
        AddressBook { me: settings.node_id, from_file, remembered }
    }

    /// Every one that might know of the active controller.
    pub fn all(&self) -> Contacts {
        let remembered = self.remembered.borrow();
        let known = remembered.voters.iter().filter(|(node, _)| *node != self.me).chain(&self.from_file);
        known.filter(|(node, _)| !remembered.removed.contains(node)).cloned().collect()
    }

    /// Each voter at the address that it has given, and at the one in the file. For itself a node goes by its file.
    pub fn of(&self, voters: &Voters) -> Contacts {
        let given =
            voters.iter().filter(|&(&node, _)| node != self.me).map(|(&node, voter)| (node, voter.address.clone()));
        given.chain(self.from_file.iter().filter(|(node, _)| voters.contains_key(node)).cloned()).collect()
    }

    pub fn remember(&self, voters: Contacts, removed: BTreeSet<NodeId>) {
        let latest = Arc::new(Remembered { voters, removed });
        self.remembered.send_if_modified(|known| std::mem::replace(known, latest.clone()) != latest);
    }
}
