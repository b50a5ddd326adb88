//! Requests about the cluster, by either protocol. Changes are checked here, and passed on to the controller.

use std::time::Duration;

use abreast_net::access::Operation;
use abreast_net::admin::{self, AdminChange, Administer, Administered};
use abreast_net::api::NodeStatus;
use abreast_net::groups::OFFSETS_TOPIC;
use abreast_net::{ErrorCode, Refusal};
use tokio::time::timeout;

use super::clients::refusal;
use super::{Visit, wait};
use crate::access::On;

/// How long to wait for this node's metadata to show what has just happened.
const CATCH_UP_MILLIS: u32 = 1000;
/// For making a topic that a client needs and has not asked for in so many words.
const CREATION_MILLIS: u32 = 5000;
const HEALTH_WAIT: Duration = Duration::from_millis(1500);

fn no_controller() -> Refusal {
    let message = "no active controller answered in time; a majority of the controller voters must be running";
    Refusal::new(ErrorCode::RequestTimedOut, message)
}

impl Visit {
    fn check_change(&self, change: &AdminChange) -> Result<(), Refusal> {
        use AdminChange::*;
        match change {
            CreateTopic { .. } if self.may(Operation::Create, On::Cluster) => Ok(()),
            CreateTopic { name, .. } => self.check(Operation::Create, On::Topic(name)),
            AlterTopic { name, partitions, assignment, settings } => {
                let grows = partitions.is_some() || !assignment.is_empty();
                let needed = [(grows, Operation::Alter), (!grows || !settings.is_empty(), Operation::AlterConfigs)];
                needed
                    .into_iter()
                    .filter(|&(is_needed, _)| is_needed)
                    .try_for_each(|(_, it)| self.check(it, On::Topic(name)))
            }
            DeleteTopic { name, .. } => self.check(Operation::Delete, On::Topic(name)),
            AlterCluster { .. } | AlterNode { .. } => self.check(Operation::AlterConfigs, On::Cluster),
            Elect { .. }
            | Reassign { .. }
            | RemoveNode { .. }
            | SetVoters { .. }
            | AlterAcls { .. }
            | AlterUser { .. } => self.check(Operation::Alter, On::Cluster),
        }
    }

    /// Returns once this node's metadata shows the change.
    pub async fn administer(&self, request: Administer) -> Result<Administered, Refusal> {
        self.check_change(&request.change)?;
        self.pass_on(request).await
    }

    async fn pass_on(&self, mut request: Administer) -> Result<Administered, Refusal> {
        super::groups::guard_offsets_topic(&self.image(), &mut request.change)?;
        let call = self.control.call(async |caller| caller.call(&request).await);
        let done = timeout(wait(request.timeout), call).await.map_err(|_| no_controller())?.map_err(refusal)?;
        let _ = self.view_when(CATCH_UP_MILLIS, |view| view.image.version >= done.version).await;
        Ok(done)
    }

    /// Makes a topic with the cluster's defaults, if the settings allow that, and waits for the metadata to show it.
    pub async fn create_automatically(&self, name: &str) -> Result<(), Refusal> {
        self.check(Operation::Describe, On::Topic(name))?;
        match name {
            OFFSETS_TOPIC => self.create_offsets_topic().await,
            _ if self.image().cluster_settings().auto_create_topics => self.create(name, None).await,
            _ => Ok(()),
        }
    }

    /// It is the cluster's own, so this takes no right.
    pub(super) async fn create_offsets_topic(&self) -> Result<(), Refusal> {
        let settings = self.image().cluster_settings();
        self.create(OFFSETS_TOPIC, Some((settings.offsets_partitions, settings.offsets_replication_factor))).await
    }

    async fn create(&self, name: &str, shape: Option<(u32, u32)>) -> Result<(), Refusal> {
        let ((partitions, replication_factor), (assignment, settings)) = (shape.unzip(), Default::default());
        let change =
            AdminChange::CreateTopic { name: name.into(), partitions, replication_factor, assignment, settings };
        if name != OFFSETS_TOPIC {
            self.check_change(&change)?;
        }
        match self
            .pass_on(Administer { token: fastrand::u64(..), timeout: CREATION_MILLIS, dry_run: false, change })
            .await
        {
            Err(refusal) if refusal.code() == ErrorCode::RequestTimedOut => {
                Err(Refusal::new(ErrorCode::LeaderNotAvailable, refusal.message))
            }
            Err(refusal) if refusal.code() != ErrorCode::TopicAlreadyExists => Err(refusal),
            _ => self.view_when(CATCH_UP_MILLIS, |view| view.image.topic_named(name).is_some()).await.map(drop),
        }
    }

    pub(super) async fn health(&self, request: admin::GetHealth) -> Result<admin::Health, Refusal> {
        self.check(Operation::Describe, On::Cluster)?;
        if let Ok(answer) = timeout(HEALTH_WAIT, self.control.call(async |caller| caller.call(&request).await)).await {
            return answer.map_err(refusal);
        }
        let image = self.view_when(0, |_| true).await?.image;
        let objections = request.stopping.map(|_| "no controller is active, so no other node could take over".into());
        Ok(admin::Health { objections: objections.into_iter().collect(), ..crate::controller::health(&image, None) })
    }

    pub fn moves(&self) -> Result<admin::Moves, Refusal> {
        self.check(Operation::Describe, On::Cluster)?;
        let image = self.image();
        Ok(admin::Moves { version: image.version, moves: image.moves() })
    }

    pub fn acls(&self) -> Result<admin::Acls, Refusal> {
        self.check(Operation::Describe, On::Cluster)?;
        let image = self.image();
        Ok(admin::Acls { version: image.version, acls: image.acls.iter().cloned().collect() })
    }

    pub fn users(&self) -> Result<admin::Users, Refusal> {
        self.check(Operation::Describe, On::Cluster)?;
        let image = self.image();
        let passwords = |name| image.users.get(name).iter().map(|it| (it.mechanism, it.iterations)).collect();
        let users = image.users.names().map(|name| (name.to_owned(), passwords(name))).collect();
        Ok(admin::Users { version: image.version, users })
    }

    pub(super) fn status(&self) -> Result<NodeStatus, Refusal> {
        self.check(Operation::Describe, On::Cluster)?;
        let (view, node) = (self.control.view.borrow(), self.claim.node);
        Ok(NodeStatus {
            node,
            serving: view.is_serving(node),
            voting: self.control.voting.borrow().filter(|&is_voting| {
                view.image.voters.contains_key(&node) || is_voting && view.image.voters.is_empty()
            }),
            version: env!("CARGO_PKG_VERSION").into(),
            disk_engine: self.engine.name().into(),
        })
    }
}
