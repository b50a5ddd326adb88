//! Heartbeats go to every voter, and the responses say which voter is the active controller. So a node finds a new
//! controller within one heartbeat interval, however the old one failed.

use std::convert::Infallible;
use std::rc::Rc;

use abreast_net::hello::{self, Purpose};
use abreast_net::rpc::Caller;
use abreast_net::{ErrorCode, NetError};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::handle::ActiveController;
use super::{ControllerClient, HEARTBEAT_TIMEOUT, MetadataView, RETRY_DELAY};
use crate::controller::decisions::overdue_after;
use crate::controller::founding::{self, Standing};
use crate::controller::protocol::{self, Control, Heartbeat, HeartbeatResponse};
use crate::controller::quorum::{Contact, Contacts};
use crate::metadata::{FeatureLevel, Release};

impl ControllerClient {
    pub(super) fn add_contacts(self: &Rc<Self>, mut contacts: Contacts) {
        contacts.extend(self.heartbeat_tasks.borrow().keys().cloned());
        self.set_contacts(contacts);
    }

    /// From now on, heartbeats go to these voters and to no others.
    pub(super) fn set_contacts(self: &Rc<Self>, contacts: Contacts) {
        let mut tasks = self.heartbeat_tasks.borrow_mut();
        if tasks.keys().eq(&contacts) {
            return;
        }
        for (contact, task) in tasks.extract_if(.., |contact, _| !contacts.contains(contact)) {
            task.abort();
            self.forget_if_active(&contact);
        }
        let may_vote = contacts.iter().any(|contact| contact.node == self.network.identity.node);
        self.network.connect_to_voters(if may_vote { &contacts } else { const { &Contacts::new() } });
        for contact in contacts {
            tasks
                .entry(contact.clone())
                .or_insert_with(|| spawn_local(self.clone().heartbeat_loop(contact)).abort_handle());
        }
    }

    fn forget_if_active(&self, contact: &Contact) {
        self.active.send_if_modified(|active| active.take_if(|active| active.contact == *contact).is_some());
    }

    /// Sends heartbeats to one voter, and connects again whenever that fails.
    async fn heartbeat_loop(self: Rc<Self>, contact: Contact) {
        let mut last_error = None;
        loop {
            let Err(error) = self.connect_and_send_heartbeats(&contact).await;
            self.forget_if_active(&contact);
            match &error {
                // Another process has taken this node's id, or this binary does not support the cluster's level.
                NetError::Refused(refusal) if refusal.code() == ErrorCode::StaleBrokerEpoch => crate::fatal(refusal),
                NetError::Refused(refusal) if refusal.code() == ErrorCode::BrokerIdNotRegistered => {
                    return self.is_removed.send_modify(|is_removed| *is_removed = true);
                }
                NetError::Refused(refusal) if refusal.code() == ErrorCode::InconsistentClusterId => {
                    self.on_other_cluster(&contact, &error, last_error.as_ref() != Some(&error)).await
                }
                NetError::Lost(_) => {}
                _ if last_error.as_ref() != Some(&error) => {
                    let Contact { node: voter, address } = &contact;
                    tracing::warn!(peer = voter.0, "voter {voter} at {address}: {error}")
                }
                _ => {}
            }
            last_error = Some(error);
            sleep(RETRY_DELAY).await;
        }
    }

    /// Finds out why a voter has another cluster's id. Stops the process if this node's quorum has been replaced.
    async fn on_other_cluster(&self, contact: &Contact, error: &NetError, is_news: bool) {
        let Contact { node: voter, address } = contact;
        let cause = match founding::ask(&self.network.dialer, contact).await {
            Ok(Standing::Blank { .. }) => return,
            Ok(Standing::Member { former, .. }) if former.contains(&self.network.identity.cluster) => {
                crate::fatal(format_args!(
                    "the cluster was recovered on voter {voter}, and this node's data directory is from before that. To bring it \
                 into the recovered cluster, run `abreast cluster recover --join` here"
                ))
            }
            Ok(Standing::Member { name, .. }) if name == self.config.node.cluster_id.to_string() => {
                "its data and this node's are from different foundings of the cluster, so the two never work together. \
                 Nothing is deleted. If a volume is missing, mount it again"
                    .into()
            }
            _ => error.to_string(),
        };
        if is_news {
            tracing::warn!(peer = voter.0, "voter {voter} at {address}: {cause}");
        }
        sleep(HEARTBEAT_TIMEOUT).await;
    }

    async fn connect_and_send_heartbeats(self: &Rc<Self>, contact: &Contact) -> Result<Infallible, NetError> {
        let no_answer = |_| NetError::lost("no answer");
        let connect = async {
            let connection = self.network.dialer.connect(&contact.address, Some(contact.node)).await?;
            let open = async || {
                let (stream, _) = hello::open(&connection, Purpose::Requests, Some(self.network.identity)).await?;
                Ok::<_, NetError>(Caller::spawn(stream))
            };
            // Heartbeats have a stream of their own, so that none waits behind metadata.
            tokio::try_join!(open(), open())
        };
        let (heartbeats, other_requests) = timeout(2 * HEARTBEAT_TIMEOUT, connect).await.map_err(no_answer)??;
        let mut view = self.view.subscribe();
        let mut unanswered = FuturesUnordered::new();
        let mut next_due = Instant::now();
        loop {
            tokio::select! {
                biased;
                Some(response) = unanswered.next() => {
                    let frame = Result::map_err(response, no_answer)??;
                    self.on_heartbeat_response(contact, &other_requests, protocol::decode(&frame)?);
                    continue;
                }
                _ = view.changed() => {}
                () = tokio::time::sleep_until(next_due) => {}
            }
            let view = view.borrow_and_update().clone();
            let heartbeat = self.heartbeat(&view);
            let interval = view.image.cluster_settings().heartbeat_interval;
            let is_relayed = self.active.borrow().as_ref().is_some_and(ActiveController::is_relayed);
            let is_searching = heartbeat.lacks_controller || (self.is_controller_overdue() && !is_relayed);
            let interval = if heartbeat.leaving || is_searching { interval.min(RETRY_DELAY / 2) } else { interval };
            let intervals = self.started.elapsed().div_duration_f64(interval).floor();
            next_due = self.started + interval.mul_f64(intervals + 1.0);
            unanswered
                .push(timeout(HEARTBEAT_TIMEOUT, heartbeats.send(protocol::encode(&Control::Heartbeat(heartbeat)))));
        }
    }

    /// Whether the active controller has left a heartbeat unanswered, or there is none.
    pub(super) fn is_controller_overdue(&self) -> bool {
        self.last_direct_response.get().elapsed() > overdue_after(&self.view.borrow().image.cluster_settings())
    }

    fn heartbeat(&self, view: &MetadataView) -> Heartbeat {
        let own_address = self.config.node.controller_address().map(ToString::to_string);
        Heartbeat {
            epoch: view.epoch.filter(|_| !self.handle.has_hung_shard()),
            version: view.image.version,
            leaving: self.is_leaving.get(),
            voter: self.voter.as_ref().map(|voter| voter.id()).zip(own_address),
            lacks_controller: self.active.borrow().is_none(),
            release: Some(Release::this_build()),
            is_disk_full: view.image.level >= FeatureLevel(2) && self.handle.is_disk_full(),
            wants_relay: self.network.level_mark.get() >= FeatureLevel(2) && self.is_controller_overdue(),
        }
    }

    fn on_heartbeat_response(self: &Rc<Self>, contact: &Contact, caller: &Caller, response: HeartbeatResponse) {
        if !response.voters.is_empty() {
            self.add_contacts(self.address_book.contacts_for(&response.voters));
        }
        self.voting.send_replace(self.voter.as_ref().map(|voter| voter.is_voting()));
        self.active.send_if_modified(|active| {
            let Some(term) = response.active_term else {
                return active.take_if(|active| active.contact.node == contact.node).is_some();
            };
            let node = response.relays_to.unwrap_or(contact.node);
            let offered = ActiveController { node, contact: contact.clone(), term, caller: caller.clone() };
            let is_better = match &*active {
                Some(active) if active.term != term => active.term < term,
                Some(active) if active.is_relayed() => !offered.is_relayed(),
                Some(_) => offered.is_relayed() && self.is_controller_overdue(),
                None => true,
            };
            if !offered.is_relayed() && active.as_ref().is_none_or(|active| active.term <= term) {
                self.last_direct_response.set(Instant::now());
            }
            if is_better {
                *active = Some(offered);
            }
            is_better
        });
        self.seen_by_all.send_if_modified(|seen| std::mem::replace(seen, response.seen_by_all.max(*seen)) != *seen);
    }
}
