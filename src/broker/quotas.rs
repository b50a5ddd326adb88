//! Applies client quotas to a session.
//!
//! A front end calls `wait_for_quota` before it reads or handles a request, and charges the quota afterwards. So a request
//! is never refused for a quota: the next one is delayed.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_net::Refusal;
use abreast_net::access::Operation;
use abreast_net::quotas::DEFAULT_CLIENT_ID;
use tokio::time::sleep;

use super::{Broker, ClientSession, limit_wait};
use crate::access::{Meter, ResourceRef};
use crate::controller::QuotaEdits;
use crate::metadata::{FeatureLevel, Image, QuotaKind};

/// How soon a waiting client notices that its quota has been changed.
const RECHECK_INTERVAL: Duration = Duration::from_millis(500);
/// As in Kafka, a new connection that would have to wait longer is closed.
const MAX_CONNECTION_DELAY: Duration = Duration::from_secs(1);
const CLIENT_KINDS: [QuotaKind; 3] = [QuotaKind::ProducedBytes, QuotaKind::FetchedBytes, QuotaKind::RequestTime];

/// A session's client id, and the meters that were last found for the session.
pub(super) struct SessionQuotas {
    client_id: String,
    /// The version of the metadata that `meters` were found in. `None` if they have to be found again.
    version: Option<u64>,
    /// In the order of [`CLIENT_KINDS`].
    meters: [Option<Arc<Meter>>; 3],
}

impl Default for SessionQuotas {
    fn default() -> SessionQuotas {
        SessionQuotas { client_id: DEFAULT_CLIENT_ID.into(), version: None, meters: Default::default() }
    }
}

impl SessionQuotas {
    /// To be called when the session's user has changed.
    pub fn forget_meters(&mut self) {
        self.version = None;
    }
}

impl ClientSession {
    pub fn set_client_id(&self, client_id: &str) {
        let mut quotas = self.quotas.borrow_mut();
        if quotas.client_id != client_id {
            client_id.clone_into(&mut quotas.client_id);
            quotas.forget_meters();
        }
    }

    /// `None` if the client has no quota of this kind. Another node never has one.
    pub fn meter(&self, kind: QuotaKind) -> Option<Arc<Meter>> {
        let image = self.image();
        if image.quotas.is_empty() {
            return None;
        }
        let mut quotas = self.quotas.borrow_mut();
        if quotas.version.replace(image.version) != Some(image.version) {
            let principal = self.principal();
            quotas.meters = CLIENT_KINDS.map(|kind| {
                let allowance = image.quotas.for_client(kind, principal.user_name()?, &quotas.client_id)?;
                Some(self.broker.shared.meters.get(&allowance))
            });
        }
        quotas.meters.get(kind as usize)?.clone()
    }

    pub fn charge_bytes(&self, kind: QuotaKind, bytes: usize) {
        self.meter(kind).inspect(|meter| meter.charge(Instant::now(), bytes as f64));
    }

    /// The most bytes that one fetch should return: what the client's quota allows in a second.
    pub fn max_fetch_bytes(&self) -> usize {
        self.meter(QuotaKind::FetchedBytes).map_or(usize::MAX, |meter| meter.per_second as usize)
    }

    /// How long the client's next request of this kind would wait, for that quota or for its request time.
    pub fn throttle_time(&self, kind: QuotaKind) -> Duration {
        let meters = [kind, QuotaKind::RequestTime].into_iter().filter_map(|kind| self.meter(kind));
        meters.map(|meter| meter.delay(Instant::now())).max().unwrap_or_default()
    }

    /// Waits until what has been charged so far is paid for, or until the quota changes. It does not wait for what other
    /// connections charge in the meantime, so that each connection gets its turn.
    pub async fn wait_for_quota(&self, kind: QuotaKind) {
        let Some(meter) = self.meter(kind) else { return };
        let mut remaining = meter.delay(Instant::now());
        while !remaining.is_zero() && self.meter(kind).is_some_and(|current| Arc::ptr_eq(&current, &meter)) {
            let step = remaining.min(RECHECK_INTERVAL);
            self.broker.wait_throttled(kind, step).await;
            remaining -= step;
        }
    }

    /// Runs `work`, and charges the time that it keeps this thread busy to the client's request quota.
    pub async fn charging_time<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        std::future::poll_fn(|context| {
            let timing = self.meter(QuotaKind::RequestTime).map(|meter| (meter, Instant::now()));
            let polled = work.as_mut().poll(context);
            if let Some((meter, began)) = timing {
                meter.charge(began, began.elapsed().as_secs_f64());
            }
            polled
        })
        .await
    }

    /// Returns the version of the metadata that shows the change, once this node has it.
    pub async fn alter_quotas(&self, edits: QuotaEdits, timeout: Duration) -> Result<u64, Refusal> {
        self.check(Operation::AlterConfigs, ResourceRef::Cluster)?;
        // A controller of the first release could not even read the request.
        self.image().require_level(FeatureLevel(2), "a quota")?;
        let version = self.broker.controller.alter_quotas(edits, limit_wait(timeout)).await?;
        self.catch_up_to(version).await;
        Ok(version)
    }

    /// The current metadata, for a request that lists quotas or the resources that have settings.
    pub fn describe_cluster_configs(&self) -> Result<Arc<Image>, Refusal> {
        self.check(Operation::DescribeConfigs, ResourceRef::Cluster).map(|()| self.image())
    }
}

impl Broker {
    /// Charges a client's new connection to the quota of its address, and waits for its turn. The error says why the
    /// connection has to be closed.
    pub async fn wait_for_connection_quota(&self, address: IpAddr) -> Result<(), String> {
        let Some(allowance) = self.image().quotas.for_address(address) else { return Ok(()) };
        let meter = self.shared.meters.get(&allowance);
        let now = Instant::now();
        let delay = meter.delay(now);
        if delay > MAX_CONNECTION_DELAY {
            self.shared.metrics.refused_connections.inc();
            return Err(format!("{address} is above its connection_creation_rate of {}", allowance.per_second));
        }
        meter.charge(now, 1.0);
        if !delay.is_zero() {
            self.wait_throttled(allowance.kind, delay).await;
        }
        Ok(())
    }

    async fn wait_throttled(&self, kind: QuotaKind, time: Duration) {
        self.shared.metrics.throttled_seconds[kind as usize].inc_by(time.as_secs_f64());
        sleep(time).await;
    }
}
