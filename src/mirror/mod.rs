//! Copies the topics of another cluster, the source, at their own offsets. The source speaks Kafka's protocol.
//!
//! - On each shard, the [`copier`] fetches the partitions that the shard leads, and the [`forwarder`] refuses their writes
//!   or passes them on.
//! - On one node, the [`overseer`] copies what is not records: topics, settings, ACLs and committed offsets.
//! - Any node carries out an operator's [`Command`]. It asks both clusters afresh, so no node keeps state for another.

mod acls;
mod batches;
mod check;
mod copier;
mod forecast;
mod forwarder;
mod offsets;
mod overseer;
mod promotion;
pub mod source;
mod status;
mod translate;

use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_client::Client;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{Offset, PartitionId};
use abreast_storage::Batch;
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::spawn_local;
use tokio::time::timeout;

pub use self::check::{Finding, Verdict};
pub use self::forecast::Forecast;
pub use self::promotion::Promotion;
use self::source::Source;
pub use self::status::{Status, TopicStatus};
use crate::access::grant::ClusterGrant;
use crate::broker::Broker;
use crate::controller::MirrorEdit;
use crate::metadata::{MirrorOptions, NamePattern};
use crate::replica::{FetchPosition, FetchRequest, ReplicaManager, ReplyFuture, SendBudget};
use crate::replication::IsolationLevel;

const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);
/// If the controller takes longer to say its version of the metadata, a command goes on with this node's version.
const VERSION_TIMEOUT: Duration = Duration::from_secs(2);
const NOTHING_SELECTED: &str =
    "--topics selects none of the source's topics; it is a regular expression for the whole name, such as 'a|b.*'";
const GROUPS_HIDDEN: &str = "the source does not list its ACLs, so the mirror's user may lack Describe on its cluster. The source \
                             then may hide groups, whose offsets are not copied";
/// A command that takes longer fails. The command line waits a little longer than this.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

/// What an operator asks of the mirror. This is JSON in a native request.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// The reply is a list of [`Finding`]s.
    Check(MirrorOptions),
    Start(MirrorOptions),
    /// The reply is a [`Status`].
    Status,
    /// The reply is a [`Promotion`].
    Promote {
        topics: Option<String>,
        force: bool,
    },
    Pause,
    Resume,
    Stop,
}

/// Selects the names that match one pattern and not another. The default selects all.
#[derive(Default)]
pub struct Selection {
    included: Option<NamePattern>,
    excluded: Option<NamePattern>,
}

impl Selection {
    pub fn new(pattern: Option<&str>) -> Result<Selection, Refusal> {
        Ok(Selection { included: pattern.map(NamePattern::new).transpose()?, excluded: None })
    }

    pub fn of_topics(options: &MirrorOptions) -> Result<Selection, Refusal> {
        let excluded = options.excluded_topics.as_deref().map(NamePattern::new).transpose()?;
        Ok(Selection { excluded, ..Selection::new(options.topics.as_deref())? })
    }

    pub fn has(&self, name: &str) -> bool {
        self.included.as_ref().is_none_or(|pattern| pattern.is_match(name))
            && !self.excluded.as_ref().is_some_and(|pattern| pattern.is_match(name))
    }
}

/// Starts one shard's tasks. They do nothing while the cluster has no mirrored topic.
pub fn spawn(broker: Rc<Broker>, replicas: Rc<ReplicaManager>, shard: usize) {
    let progress = Rc::new(copier::Progress::default());
    spawn_local(copier::run(broker.clone(), replicas.clone(), shard, progress.clone()));
    spawn_local(forwarder::run(broker.clone(), replicas, progress));
    if shard == 0 {
        spawn_local(overseer::run(broker));
    }
}

/// Returns once this node's metadata shows the change.
async fn edit(broker: &Broker, edit: MirrorEdit) -> Result<(), Refusal> {
    catch_up_to(broker, broker.controller().alter_mirror(edit, CONTROLLER_TIMEOUT).await?).await;
    Ok(())
}

async fn catch_up_to(broker: &Broker, version: u64) {
    let _ = broker.wait_for_image(CONTROLLER_TIMEOUT, |image| image.version >= version).await;
}

/// Reads the committed batch that has this offset from a replica on this shard. `None` if that fails.
async fn read_own_batch(replicas: &ReplicaManager, id: PartitionId, offset: Offset) -> Option<Batch> {
    let isolation = IsolationLevel::ReadUncommitted;
    let request = FetchRequest {
        position: FetchPosition { current_leader_epoch: None, offset, last_epoch: None, isolation },
        max_bytes: 1,
        deadline: Instant::now(),
        budget: SendBudget::default(),
        is_urgent: true,
    };
    let replica = replicas.replica(id)?;
    ReplyFuture::new(|reply| replica.fetch(request, reply)).await.ok()?.batches.into_iter().next()
}

/// A client of this node's own cluster, which has every right.
async fn own_client(broker: &Broker) -> anyhow::Result<Client> {
    let [authority, certificate, key] = (**broker.shared.own_pem.load()).clone();
    let addresses: Vec<_> = broker.image().nodes.values().map(|node| node.shards[0].clone()).collect();
    let builder = Client::builder(addresses.join(",")).ca_certificate(authority).client_certificate(certificate, key);
    Ok(builder.request_timeout(CONTROLLER_TIMEOUT).connect().await?)
}

/// The caller must have checked the client's right to this command.
pub async fn carry_out(broker: &Broker, grant: ClusterGrant, command: Command) -> Result<Value, Refusal> {
    let work = async {
        // The operator's last command may have gone through another node, and this one must see its effect.
        if let Ok(quorum) = broker.controller().describe_quorum(VERSION_TIMEOUT).await {
            catch_up_to(broker, quorum.version).await;
        }
        match command {
            Command::Check(options) => return Ok(json!(check::check(broker, grant, &options).await?)),
            Command::Status => {
                let source = broker.image().mirror.as_deref().map(Source::of_mirror).transpose()?;
                return Ok(json!(status::status(broker, source.as_ref(), &own_client(broker).await?.admin()).await?));
            }
            Command::Promote { topics, force } => {
                return Ok(json!(promotion::promote(broker, topics.as_deref(), force).await?));
            }
            Command::Start(options) => start(broker, options).await?,
            Command::Pause => edit(broker, MirrorEdit::Pause).await?,
            Command::Resume => edit(broker, MirrorEdit::Resume).await?,
            Command::Stop => edit(broker, MirrorEdit::Stop).await?,
        }
        anyhow::Ok(Value::Null)
    };
    let outcome = timeout(COMMAND_TIMEOUT, Box::pin(work)).await.context("the command took too long").flatten();
    outcome.map_err(|error| {
        error
            .downcast::<Refusal>()
            .unwrap_or_else(|error| Refusal::new(ErrorCode::InvalidRequest, format!("{error:#}")))
    })
}

/// Returns once the topics that the source has now exist here.
async fn start(broker: &Broker, options: MirrorOptions) -> anyhow::Result<()> {
    Selection::of_topics(&options)?;
    Selection::new(options.groups.as_deref())?;
    let metadata = Source::new(&options.access, None)?.metadata(Some(&[])).await?;
    let image = broker.image();
    let mut own_addresses =
        image.nodes.values().flat_map(|node| node.shards.iter().take(1).chain(node.listeners.values()));
    ensure!(
        metadata.cluster != broker.cluster_name().to_string()
            || !own_addresses.any(|own| metadata.brokers.values().any(|other| other == own)),
        "the source is this cluster itself"
    );
    edit(broker, MirrorEdit::Start { options, source_cluster: metadata.cluster }).await?;
    let mirror = broker.image().mirror.clone().context("the mirror has been stopped again")?;
    overseer::TopicSync::default().run(broker, &mirror, &Source::of_mirror(&mirror)?).await
}
