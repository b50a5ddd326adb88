//! Checks the active controller's doubts about a silent broker, together with the other voters.
//!
//! A firewall may close a port for one node only, and a link between two nodes may fail. So a broker is fenced before
//! its session times out only if a majority of the voters have the same evidence.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::protocol::{Control, Doubt};
use super::quorum::{Contact, Network};
use crate::metadata::{FeatureLevel, NodeInfo, Voters};

/// How long a silent node's host has to answer that the node's port is closed.
pub(super) const PORT_PROBE_TIMEOUT: Duration = Duration::from_millis(200);
/// How long the other voters have to answer. After that, they are asked again.
const CONFIRM_TIMEOUT: Duration = Duration::from_millis(300);

/// When a process has died, its host answers at once that the port is closed. An open port gives no answer.
pub(super) async fn is_port_closed(address: &str, limit: Duration) -> bool {
    timeout(limit.min(PORT_PROBE_TIMEOUT), abreast_net::quic::until_port_closed(address)).await.is_ok()
}

/// Whether a majority of the voters share the doubt. This runs on the active controller.
///
/// If there is no other voter that can be asked, a closed port is enough, and silence is not.
pub(super) async fn is_confirmed(network: &Network, voters: &Voters, node: &NodeInfo, doubt: Doubt) -> bool {
    if doubt == Doubt::PortClosed && !is_port_closed(&node.shards[0], PORT_PROBE_TIMEOUT).await {
        return false;
    }
    let needed = voters.len() / 2;
    if needed == 0 || network.level_mark.get() < FeatureLevel(2) {
        return doubt == Doubt::PortClosed;
    }
    let question = Control::Confirm { node: node.id, epoch: node.epoch, doubt };
    let others = voters.iter().filter(|&(&id, _)| id != network.identity.node && id != node.id);
    let answers = others.map(async |(&id, voter)| {
        network.ask(&Contact { node: id, address: voter.address.clone() }, &question, FeatureLevel(2)).await
    });
    let agreeing = FuturesUnordered::from_iter(answers).filter(|answer| std::future::ready(*answer == Ok(true)));
    timeout(CONFIRM_TIMEOUT, agreeing.take(needed).count()).await == Ok(needed)
}
