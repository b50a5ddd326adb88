//! What a shard reports of its replicas, groups and transactions, for the metrics and the dashboard. Nodes also ask each other for
//! this, as JSON.

use std::time::Duration;

use abreast_net::Refusal;
use abreast_record::{NodeId, Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use super::{Broker, ClientSession};
use crate::access::grant::ClusterGrant;
use crate::groups::{GroupProgress, ShardProgress};
use crate::metrics::MetricsSnapshot;
use crate::replica::BlockingTransaction;

/// The most committed offsets that one shard reports.
const MAX_OFFSETS: usize = 200_000;
/// The most open transactions that one shard reports.
const MAX_TRANSACTIONS: usize = 20;
/// After this long, a report of the mirror's lag no longer counts, and the lag is unknown.
const MAX_MIRROR_REPORT_AGE: Duration = Duration::from_secs(10);
const DISK_TIMEOUT: Duration = Duration::from_secs(5);

/// What one shard is asked to report on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StatsRequest {
    pub(super) logs: Vec<PartitionId>,
    /// Whether to report the groups and the transactions that the shard coordinates.
    pub(super) groups: bool,
    /// Whether to fill in the fields that are new in level 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_detailed: bool,
    /// The group whose members to list. Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) members_of: Option<String>,
    /// Whether to report the free space of the node's disk. Since level 2.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) disk: bool,
}

/// The mirror's progress, in offsets. `None` stands for unknown.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MirrorReport {
    pub lag: Option<u64>,
    pub total: Option<u64>,
    pub seconds_left: Option<u64>,
    pub topics: Vec<MirrorLag>,
    pub problem_count: u64,
    pub problems: Vec<String>,
}

/// One topic of a [`MirrorReport`].
#[derive(Clone, Serialize, Deserialize)]
pub struct MirrorLag {
    pub name: String,
    pub lag: Option<u64>,
    pub total: Option<u64>,
}

/// How far one replica has got.
#[derive(Serialize, Deserialize)]
pub struct LogStats {
    pub partition: PartitionId,
    pub high_watermark: Offset,
    pub end: Offset,
    pub size_bytes: u64,
    /// On a leader, how many records each follower is behind.
    pub lags: Vec<(NodeId, u64)>,
    /// The log start offset. Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Offset>,
    /// Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocker: Option<BlockingTransaction>,
}

/// An open transaction, as its coordinator knows it.
#[derive(Serialize, Deserialize)]
pub struct TransactionStats {
    pub id: String,
    pub state: String,
    pub producer: ProducerId,
    pub age_ms: u64,
}

/// The report of one shard, or the merged reports of all the shards of a node.
#[derive(Default, Serialize, Deserialize)]
pub struct ShardStats {
    pub logs: Vec<LogStats>,
    pub groups: Vec<GroupProgress>,
    /// How many groups did not fit into the report.
    pub groups_left_out: usize,
    /// The traffic of the whole node. Only its first shard reports this.
    #[serde(rename = "readings")]
    pub metrics: Option<MetricsSnapshot>,
    /// The partitions of the offsets topic whose groups are not loaded yet. Since level 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub loading: Vec<PartitionId>,
    /// The address of the node's dashboard. Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dashboard_url: Option<String>,
    /// The oldest open transactions of the shard's loaded coordinators. Since level 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub transactions: Vec<TransactionStats>,
    /// Only the first shard of the node that oversees the mirror reports this. Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mirror: Option<MirrorReport>,
    /// Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_free_bytes: Option<u64>,
}

impl ShardStats {
    pub(super) fn merge(mut self, other: ShardStats) -> ShardStats {
        self.logs.extend(other.logs);
        self.groups.extend(other.groups);
        self.groups_left_out += other.groups_left_out;
        self.transactions.extend(other.transactions);
        self.loading.extend(other.loading);
        self.dashboard_url = self.dashboard_url.or(other.dashboard_url);
        self.metrics = self.metrics.or(other.metrics);
        self.mirror = self.mirror.or(other.mirror);
        self
    }
}

impl Broker {
    async fn own_free_space(&self) -> Option<u64> {
        let path = self.shared.config.node.data_directory.clone();
        let space = tokio::task::spawn_blocking(move || nix::sys::statvfs::statvfs(&path)).await.ok()?.ok()?;
        Some(space.blocks_available() * space.fragment_size())
    }

    /// The free bytes on a broker's disk, or `None` if it does not answer.
    pub async fn free_space(&self, grant: ClusterGrant, node: &crate::metadata::NodeInfo) -> Option<u64> {
        let request = StatsRequest { disk: true, ..StatsRequest::default() };
        let asking = async {
            match node.id == self.node_id() {
                true => self.own_free_space().await,
                false => self.peers.stats(grant, node, 0, &request).await?.disk_free_bytes,
            }
        };
        tokio::time::timeout(DISK_TIMEOUT, asking).await.ok()?
    }

    pub(super) async fn stats(&self, grant: ClusterGrant, request: StatsRequest) -> ShardStats {
        let grants: Vec<_> = request.logs.into_iter().map(|id| grant.describe(id)).collect();
        let logs = self.router.statuses(&grants).await.into_iter().map(|status| LogStats {
            partition: status.partition,
            high_watermark: status.high_watermark,
            end: status.end,
            size_bytes: status.size_bytes,
            lags: status.follower_lags,
            start: request.is_detailed.then_some(status.start),
            blocker: status.blocker,
        });
        let ShardProgress { groups, left_out: groups_left_out, loading } = match request.groups {
            true => self.router.group_progress(grant, MAX_OFFSETS, request.members_of.as_deref()),
            false => ShardProgress::default(),
        };
        let loading = if request.is_detailed { loading } else { Vec::new() };
        let dashboard_url = request.is_detailed.then(|| self.shared.config.node.dashboard_url());
        let clock = abreast_record::unix_millis(std::time::SystemTime::now());
        let oldest = self.router.oldest_transactions(grant, if request.groups { MAX_TRANSACTIONS } else { 0 });
        let transactions = oldest.into_iter().map(|open| TransactionStats {
            id: open.id.to_string(),
            state: format!("{:?}", open.state),
            producer: open.producer.id,
            age_ms: open.started_at.map_or(0, |started_at| clock.saturating_sub(started_at).max(0) as u64),
        });
        self.router.flush_metrics();
        let metrics = (self.router.shard == 0).then(|| self.shared.metrics.snapshot());
        let mirror = self
            .shared
            .mirror_report
            .load_full()
            .filter(|it| self.router.shard == 0 && it.0.elapsed() < MAX_MIRROR_REPORT_AGE);
        let disk_free_bytes = if request.disk { self.own_free_space().await } else { None };
        ShardStats {
            mirror: mirror.map(|it| it.1.clone()),
            disk_free_bytes,
            logs: logs.collect(),
            groups,
            groups_left_out,
            metrics,
            loading,
            dashboard_url,
            transactions: transactions.collect(),
        }
    }
}

impl ClientSession {
    /// Only another node may ask for this. `read` gives the request, and is not called for any other client.
    pub async fn shard_stats(
        &self,
        read: impl FnOnce() -> Result<StatsRequest, Refusal>,
    ) -> Result<ShardStats, Refusal> {
        let grant = self.authorize_node()?.cluster();
        Ok(self.broker.stats(grant, read()?).await)
    }
}
