//! Which voters a node sends heartbeats to.
//!
//! `controller.quorum.voters` in the node's file names the first voters, but the voters may have changed since. So the
//! node also stores the latest voters that it knows of in its data directory, together with the nodes that have been
//! removed from the cluster.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use abreast_config::NodeSettings;
use abreast_record::NodeId;
use abreast_storage::sealed;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::controller::founding::configured_voters;
use crate::controller::quorum::{Contact, Contacts};
use crate::metadata::Voters;

/// The contents of the address book's file.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct StoredVoters {
    voters: Contacts,
    removed: BTreeSet<NodeId>,
}

/// The addresses of the voters, from the node's settings and from its data directory. It owns the task that writes the
/// latter.
///
/// Start with [`all`](Self::all). Whenever the metadata lists the voters, turn them into contacts with
/// [`contacts_for`](Self::contacts_for), and [`store`](Self::store) those.
pub struct AddressBook {
    me: NodeId,
    /// The voters in `controller.quorum.voters`.
    configured: Contacts,
    stored: watch::Sender<Arc<StoredVoters>>,
}

impl AddressBook {
    pub fn open(settings: &NodeSettings, path: PathBuf) -> AddressBook {
        let loaded = sealed::load::<StoredVoters>(&path)
            .inspect_err(|error| tracing::warn!(?path, "{error}; using the voters in controller.quorum.voters"));
        let (stored, mut changes) = watch::channel(Arc::new(loaded.ok().flatten().unwrap_or_default()));
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                let file = path.clone();
                let voters = changes.borrow_and_update().clone();
                let save = move || sealed::save(&file, abreast_storage::FIRST_FORMAT, &voters);
                if let Ok(Err(error)) = tokio::task::spawn_blocking(save).await {
                    tracing::warn!(?path, "the voters could not be saved for the next start: {error}");
                }
            }
        });
        AddressBook { me: settings.node_id, configured: configured_voters(settings), stored }
    }

    /// Every configured or stored voter that has not been removed. Any of them may know the active controller.
    pub fn all(&self) -> Contacts {
        let stored = self.stored.borrow();
        let known = stored.voters.iter().filter(|contact| contact.node != self.me).chain(&self.configured);
        known.filter(|contact| !stored.removed.contains(&contact.node)).cloned().collect()
    }

    /// Each voter at the address that it announced, and also at its configured address. To reach itself, a node uses
    /// only its configured address.
    pub fn contacts_for(&self, voters: &Voters) -> Contacts {
        let announced = voters
            .iter()
            .filter(|&(&node, _)| node != self.me)
            .map(|(&node, voter)| Contact { node, address: voter.address.clone() });
        announced.chain(self.configured.iter().filter(|contact| voters.contains_key(&contact.node)).cloned()).collect()
    }

    /// Saves the voters for the node's next start. The file is written in the background, and only after a change.
    pub fn store(&self, voters: Contacts, removed: BTreeSet<NodeId>) {
        let latest = Arc::new(StoredVoters { voters, removed });
        self.stored.send_if_modified(|known| std::mem::replace(known, latest.clone()) != latest);
    }
}
