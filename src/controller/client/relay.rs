//! A voter passes on the requests of a node that cannot reach the active controller, as when a firewall stands between
//! those two. So a node that the other voters hear is not fenced, and goes on working.
//!
//! The node asks for this in its heartbeats, and then treats the voter as it would the active controller. The voter
//! serves metadata from its own copy. A request is relayed at most once.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::rc::{Rc, Weak};
use std::time::Duration;

use abreast_net::frame::OutgoingFrame;
use abreast_net::rpc::Responder;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::handle::ActiveController;
use super::{ControllerClient, HEARTBEAT_TIMEOUT};
use crate::controller::protocol::{self, Control, Heartbeat, HeartbeatResponse};

/// Longer than the slowest request, which is a change of the voters.
const RELAY_TIMEOUT: Duration = Duration::from_secs(120);

/// A voter's list of the nodes that want it to relay. It uses the stream of the voter's own [`ControllerClient`].
#[derive(Default)]
pub(in crate::controller) struct Relay {
    client: OnceCell<Weak<ControllerClient>>,
    nodes: RefCell<BTreeSet<NodeId>>,
}

/// A voter's own, direct way to the active controller.
pub(in crate::controller) struct RelayRoute {
    controller: ActiveController,
    seen_by_all: u64,
}

impl Relay {
    pub(super) fn attach(&self, client: &Rc<ControllerClient>) {
        let _ = self.client.set(Rc::downgrade(client));
    }

    pub fn on_heartbeat(&self, node: NodeId, heartbeat: &Heartbeat) {
        match heartbeat.wants_relay {
            true => self.nodes.borrow_mut().insert(node),
            false => self.nodes.borrow_mut().remove(&node),
        };
    }

    /// `None` unless the node wants a relay, and the active controller answers this voter.
    pub fn route_for(&self, node: NodeId) -> Option<RelayRoute> {
        let client = self.client.get().filter(|_| self.nodes.borrow().contains(&node))?.upgrade()?;
        let me = client.network.identity.node;
        let controller = client.active.borrow().clone().filter(|active| !active.is_relayed())?;
        let is_usable = !client.is_controller_overdue() && node != me && ![me, node].contains(&controller.node);
        is_usable.then(|| RelayRoute { controller, seen_by_all: *client.seen_by_all.borrow() })
    }
}

impl RelayRoute {
    /// Returns the response at once. It must not wait for the active controller, which may have failed just now.
    pub fn forward_heartbeat(self, node: NodeId, heartbeat: &Heartbeat) -> HeartbeatResponse {
        let ActiveController { node: controller, term, caller, .. } = self.controller;
        let request = Box::new(Control::Heartbeat(heartbeat.clone()));
        let relayed = protocol::encode(&Control::Relayed { node, request });
        spawn_local(async move { timeout(HEARTBEAT_TIMEOUT, caller.send(relayed)).await });
        HeartbeatResponse {
            active_term: Some(term),
            relays_to: Some(controller),
            seen_by_all: self.seen_by_all,
            ..HeartbeatResponse::default()
        }
    }

    pub fn forward(self, request: OutgoingFrame, responder: Responder) {
        spawn_local(async move {
            match timeout(RELAY_TIMEOUT, self.controller.caller.send(request)).await {
                Ok(Ok(response)) => responder.reply_with_frame(response.to_outgoing()),
                _ => responder.refuse(Refusal::new(ErrorCode::NotController, "the active controller did not answer")),
            }
        });
    }
}
