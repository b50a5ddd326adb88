//! How a node whose `cluster.id` is a name gets its cluster's id, and how blank voters found a cluster.
//!
//! A blank node asks each voter for its [`Standing`]. If a voter is a member of a cluster, the node joins that cluster. The
//! voters found a cluster only if every one of them is blank. So a voter that has lost its disk waits for the others, and
//! then joins under a new identity.
//!
//! The cluster's id follows from the founders' random identities. So each founding has an id of its own, and nodes refuse a
//! node whose data is from another founding.

mod decision;
mod record;
mod standing;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_config::NodeSettings;
use abreast_net::quic::Listener;
use abreast_net::{Dialer, NetError};
use abreast_storage::directory::DataDirectory;
use futures_util::future::join_all;

use self::decision::{Decision, decide};
pub(crate) use self::record::{BlankDirectory, Opened, founders_of, open};
pub(super) use self::standing::tell;
pub(crate) use self::standing::{Standing, ask, ask_each};
use super::quorum::{Contact, Contacts};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// Nodes never start at the very same time, so a short wait is not worth a line in the log.
const QUIET_PERIOD: Duration = Duration::from_secs(3);

/// The voters in `controller.quorum.voters`.
pub(crate) fn configured_voters(settings: &NodeSettings) -> Contacts {
    settings.voters.iter().map(|voter| Contact { node: voter.node, address: voter.address.to_string() }).collect()
}

fn describe_failure(voter: &Contact, error: &NetError) -> String {
    match error {
        NetError::Untrusted(_) => {
            format!("{} is not trusted, so it has another cluster.secret or CA: {error}", voter.address)
        }
        _ => format!("{} does not answer: {error}", voter.address),
    }
}

/// Waits until the node has joined or founded a cluster, and returns its data directory. Meanwhile a voter tells the other
/// nodes on `listener` that it is blank.
pub(crate) async fn join_or_found(
    settings: &NodeSettings,
    blank: BlankDirectory,
    dialer: &Dialer,
    listener: Option<&Listener>,
) -> anyhow::Result<DataDirectory> {
    let name = settings.cluster_id.to_string();
    let voters = configured_voters(settings);
    let own = Standing::Blank { name: name.clone(), id: blank.id, voters: voters.clone() };
    let answering = async {
        if let Some(listener) = listener {
            standing::serve(listener, &own, settings.node_id).await;
        }
        std::future::pending().await
    };
    let asking = async {
        let began = Instant::now();
        let mut last_reason = String::new();
        loop {
            let answers = join_all(voters.iter().map(async |voter| match voter.node == settings.node_id {
                true => (voter.node, Ok(own.clone())),
                false => (voter.node, ask(dialer, voter).await.map_err(|error| describe_failure(voter, &error))),
            }));
            match decide(&name, blank.id, &voters, &BTreeMap::from_iter(answers.await)) {
                Ok(decision) => return decision,
                Err(reason) if reason != last_reason && began.elapsed() > QUIET_PERIOD => {
                    tracing::warn!(
                        "the data directory is blank, and this node waits to join or to found a cluster: {reason}"
                    );
                    last_reason = reason;
                }
                Err(_) => {}
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    };
    let decision = tokio::select! {
        decision = asking => decision,
        never = answering => never,
    };
    match &decision {
        Decision::Found(..) => tracing::info!("every voter was blank, so this node founds the cluster {name}"),
        Decision::Join(_) => tracing::info!("the data directory was blank, so this node joins the cluster {name}"),
    }
    blank.fill(settings, decision)
}
