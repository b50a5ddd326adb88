//! A node's dealings with the controller: heartbeats, registration, and keeping its metadata current.
//!
//! Heartbeats go to every voter, and the answers say which is active. So a new controller is found within one
//! interval, however the old one went.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_config::{NodeConfig, Scope};
use abreast_net::hello::{self, Purpose};
use abreast_net::rpc::Caller;
use abreast_net::{ErrorCode, NetError};
use abreast_record::{NodeEpoch, PartitionId};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::contacts::{AddressBook, Contact, Contacts};
use super::control::{ActiveController, ControlHandle, RETRY, View};
use crate::controller::protocol::{self, Control, Heartbeat, Pulse, Update};
use crate::controller::quorum::Network;
use crate::controller::{Image, NodeStatus, Registration};
use crate::replication::ReplicaRequest;

/// A voter that answers no heartbeat for this long is dialled again.
const PATIENCE: Duration = Duration::from_secs(1);
const QUEUED_REQUESTS: usize = 65_536;
const REQUESTS_PER_CALL: usize = 8192;
/// How long a stopping node waits for its partitions to be handed over.
const LEAVE_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Session {
    config: NodeConfig,
    network: Network,
    voter: Option<Rc<crate::controller::Voter>>,
    handle: ControlHandle,
    view: watch::Sender<View>,
    active: watch::Sender<Option<ActiveController>>,
    seen_by_all: watch::Sender<u64>,
    voting: watch::Sender<Option<bool>>,
    registered: Cell<Option<NodeEpoch>>,
    leaving: Cell<bool>,
    is_removed: watch::Sender<bool>,
    book: AddressBook,
    attending: RefCell<BTreeMap<Contact, AbortHandle>>,
}

impl Session {
    pub fn start(
        config: NodeConfig,
        network: Network,
        voter: Option<Rc<crate::controller::Voter>>,
        book: AddressBook,
    ) -> (Rc<Session>, ControlHandle) {
        let (view, active) = (watch::Sender::default(), watch::Sender::default());
        let voting = watch::Sender::new(voter.as_ref().map(|_| false));
        let (requests, queue) = mpsc::channel(QUEUED_REQUESTS);
        let handle = ControlHandle {
            view: view.subscribe(),
            active: active.subscribe(),
            voting: voting.subscribe(),
            requests,
            shard_pulses: watch::Sender::default(),
        };
        let (seen_by_all, registered, leaving, is_removed, attending) = Default::default();
        let session = Rc::new(Session {
            config,
            network,
            voter,
            handle: handle.clone(),
            view,
            active,
            voting,
            seen_by_all,
            registered,
            leaving,
            is_removed,
            book,
            attending,
        });
        session.attend_only(session.book.all());
        spawn_local(session.clone().follow_metadata());
        spawn_local(session.clone().forward(queue));
        spawn_local(session.clone().warn_of_absence());
        (session, handle)
    }

    pub fn epoch(&self) -> Option<NodeEpoch> {
        self.registered.get()
    }

    /// Ends if the controller says that this node is no longer in the cluster.
    pub async fn removal(&self) {
        let _ = self.is_removed.subscribe().wait_for(|&is_removed| is_removed).await;
    }

    pub async fn register(self: &Rc<Self>, registration: Registration) -> anyhow::Result<()> {
        let (request, began) = (Control::Register(registration), Instant::now());
        let epoch = loop {
            match self.handle.call(async |caller| protocol::ask(caller, &request).await).await {
                Ok(epoch) => break epoch,
                // If the other process is in fact dead, its session runs out meanwhile.
                Err(NetError::Refused(refusal))
                    if refusal.code() == ErrorCode::DuplicateBrokerRegistration
                        && began.elapsed()
                            < 2 * self.view.borrow().image.cluster_settings().session_timeout + PATIENCE => {}
                Err(error) => return Err(error.into()),
            }
            sleep(RETRY).await;
        };
        self.registered.set(Some(epoch));
        let image = self.view.borrow().image.clone();
        self.publish(image);
        Ok(())
    }

    /// Asks the controller to move this node's leaderships, and waits until every node knows of it.
    pub async fn leave(&self) {
        self.leaving.set(true);
        self.view.send_modify(|_| ());
        if self.view.borrow().epoch.is_none() || *self.is_removed.borrow() {
            return;
        }
        let (me, mut view) = (self.network.claim.node, self.view.subscribe());
        let handed_over = async {
            let has_left =
                |view: &View| view.image.nodes.get(&me).is_some_and(|node| node.status == NodeStatus::Leaving);
            let version = view.wait_for(has_left).await.map_or(0, |view| view.image.version);
            let _ = self.seen_by_all.subscribe().wait_for(|&seen| seen >= version).await;
        };
        tokio::select! {
            () = handed_over => {}
            () = self.absent_for(PATIENCE) => tracing::warn!("no controller is active, so this node stops without handing over"),
            () = sleep(LEAVE_WAIT) => tracing::warn!("the hand-over was not confirmed in time"),
        }
    }

    async fn absent_for(&self, duration: Duration) {
        let mut active = self.active.subscribe();
        loop {
            let _ = active.wait_for(Option::is_none).await;
            if timeout(duration, active.wait_for(Option::is_some)).await.is_err() {
                return;
            }
        }
    }

    async fn warn_of_absence(self: Rc<Self>) {
        loop {
            self.absent_for(Duration::from_secs(5)).await;
            tracing::warn!(
                "no controller is active; a majority of the voters must be running. `abreast doctor` tries them"
            );
            self.attend_also(self.book.all());
            let _ = self.active.subscribe().wait_for(Option::is_some).await;
        }
    }

    fn attend_also(self: &Rc<Self>, mut contacts: Contacts) {
        contacts.extend(self.attending.borrow().keys().cloned());
        self.attend_only(contacts);
    }

    fn attend_only(self: &Rc<Self>, contacts: Contacts) {
        let mut attending = self.attending.borrow_mut();
        if attending.keys().eq(&contacts) {
            return;
        }
        for (contact, task) in attending.extract_if(.., |contact, _| !contacts.contains(contact)) {
            task.abort();
            self.lose(&contact);
        }
        let may_vote = contacts.iter().any(|(node, _)| *node == self.network.claim.node);
        self.network.befriend(if may_vote { &contacts } else { const { &Contacts::new() } });
        for contact in contacts {
            attending
                .entry(contact.clone())
                .or_insert_with(|| spawn_local(self.clone().attend(contact)).abort_handle());
        }
    }

    fn lose(&self, contact: &Contact) {
        self.active.send_if_modified(|active| active.take_if(|active| active.contact == *contact).is_some());
    }

    /// Keeps sending heartbeats to one voter.
    async fn attend(self: Rc<Self>, contact: Contact) {
        let mut last_error = None;
        loop {
            let Err(error) = self.beat(&contact).await;
            self.lose(&contact);
            match &error {
                NetError::Refused(refusal) if refusal.code() == ErrorCode::StaleBrokerEpoch => crate::fatal(refusal),
                NetError::Refused(refusal) if refusal.code() == ErrorCode::BrokerIdNotRegistered => {
                    return self.is_removed.send_modify(|is_removed| *is_removed = true);
                }
                NetError::Lost(_) => {}
                _ if last_error.as_ref() != Some(&error) => {
                    tracing::warn!("voter {} at {}: {error}", contact.0, contact.1)
                }
                _ => {}
            }
            last_error = Some(error);
            sleep(RETRY).await;
        }
    }

    async fn beat(self: &Rc<Self>, contact: &Contact) -> Result<std::convert::Infallible, NetError> {
        let connect = async {
            let connection = self.network.dialer.connect(&contact.1, Some(contact.0)).await?;
            let open = async || {
                Ok::<_, NetError>(Caller::spawn(
                    hello::open(&connection, Purpose::Requests, Some(self.network.claim)).await?.0,
                ))
            };
            // Heartbeats have a stream of their own, so that none waits behind metadata.
            tokio::try_join!(open(), open())
        };
        let (beats, caller) = timeout(2 * PATIENCE, connect).await.map_err(|_| NetError::lost("no answer"))??;
        let (mut view, mut unanswered) = (self.view.subscribe(), FuturesUnordered::new());
        let mut next_beat = Instant::now();
        loop {
            tokio::select! {
                biased;
                Some(pulse) = unanswered.next() => {
                    let pulse: Result<Result<Pulse, NetError>, _> = pulse;
                    self.on_pulse(contact, &caller, pulse.map_err(|_| NetError::lost("no answer"))??);
                    continue;
                }
                _ = view.changed() => {}
                () = tokio::time::sleep_until(next_beat) => {}
            }
            let View { image, epoch } = view.borrow_and_update().clone();
            let epoch = epoch.filter(|_| !self.handle.has_hung_shard());
            let (leaving, is_lost) = (self.leaving.get(), self.active.borrow().is_none());
            let interval = image.cluster_settings().heartbeat_interval;
            next_beat = Instant::now() + if leaving || is_lost { interval.min(RETRY / 2) } else { interval };
            let own_address = self.config.node.controller_address().map(ToString::to_string);
            let voter = self.voter.as_ref().map(|voter| voter.id()).zip(own_address);
            let beat = Control::Heartbeat(Heartbeat { epoch, version: image.version, leaving, voter, is_lost });
            let beats = &beats;
            unanswered.push(timeout(PATIENCE, async move { protocol::ask(beats, &beat).await }));
        }
    }

    fn on_pulse(self: &Rc<Self>, contact: &Contact, caller: &Caller, pulse: Pulse) {
        if !pulse.voters.is_empty() {
            self.attend_also(self.book.of(&pulse.voters));
        }
        self.voting.send_replace(self.voter.as_ref().map(|voter| voter.is_voting()));
        self.active.send_if_modified(|active| match pulse.active_term {
            None => active.take_if(|active| active.contact.0 == contact.0).is_some(),
            Some(term) if active.as_ref().is_some_and(|active| active.term >= term) => false,
            Some(term) => {
                *active = Some(ActiveController { contact: contact.clone(), term, caller: caller.clone() });
                true
            }
        });
        self.seen_by_all.send_if_modified(|seen| std::mem::replace(seen, pulse.seen_by_all.max(*seen)) != *seen);
    }

    async fn follow_metadata(self: Rc<Self>) {
        let mut compared = Arc::default();
        loop {
            let mut image = self.view.borrow().image.clone();
            let request = Control::Changes { after: image.version };
            match self.handle.call(async |caller| protocol::ask(caller, &request).await).await {
                Ok(Update::Changes(sets)) if sets.is_empty() => continue,
                Ok(Update::Changes(sets)) => sets.iter().for_each(|set| _ = Arc::make_mut(&mut image).apply(set)),
                Ok(Update::Whole(whole)) => image = whole,
                Err(error) => crate::fatal(format_args!("cannot read the cluster's metadata: {error}")),
            }
            if std::mem::replace(&mut compared, image.file_settings.clone()) != image.file_settings {
                self.warn_of_unused_settings(&image);
            }
            self.publish(image);
        }
    }

    fn warn_of_unused_settings(&self, image: &Image) {
        for setting in Scope::Cluster.settings() {
            let (own, used) =
                (self.config.cluster.get(setting.cluster_name), setting.value_in(&[&image.file_settings]));
            if let (Some(own), Some(used)) = (own, used)
                && own != used
            {
                tracing::warn!(
                    "{} is {own} in this node's file, but the active controller's gives {used}",
                    setting.cluster_name
                );
            }
        }
    }

    fn publish(self: &Rc<Self>, image: Arc<Image>) {
        if !image.voters.is_empty() {
            let contacts = self.book.of(&image.voters);
            self.book.remember(contacts.clone(), image.removed.iter().copied().collect());
            self.attend_only(contacts);
        }
        let shown = image.nodes.get(&self.network.claim.node).map(|node| node.epoch);
        if self.registered.get().is_some_and(|epoch| shown > Some(epoch)) {
            crate::fatal(format_args!("another process has registered as node {}", self.network.claim.node));
        }
        let epoch = self.registered.get().filter(|&epoch| shown == Some(epoch));
        self.view.send_replace(View { image, epoch });
    }

    /// Passes on what the replicas ask, all that is waiting in one call.
    async fn forward(self: Rc<Self>, mut queue: mpsc::Receiver<(PartitionId, ReplicaRequest)>) {
        let mut waiting = Vec::new();
        while queue.recv_many(&mut waiting, REQUESTS_PER_CALL).await > 0 {
            let (requests, active) = (std::mem::take(&mut waiting), self.active.borrow().clone());
            if let (Some(epoch), Some(active)) = (self.registered.get(), active) {
                let _ =
                    timeout(PATIENCE / 4, protocol::ask::<()>(&active.caller, &Control::Replicas { epoch, requests }))
                        .await;
            }
        }
    }
}
