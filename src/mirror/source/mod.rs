//! A client of the mirror's source, which speaks Kafka's protocol. Only [`Source::produce`] changes anything there.

mod connection;
mod describe;
mod records;
mod wire;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use abreast_net::{ErrorCode, listener_tls};
use abreast_record::Offset;
use anyhow::{Context, anyhow, ensure};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::RootCertStore;

use self::connection::Connection;
pub use self::describe::{SourceAcl, SourceCommit, SourceGroup, SourceSetting};
pub use self::records::{Bound, FetchLimits, Fetched, Wanted};
use self::wire::{Reader, Writer};
use crate::metadata::{Mirror, SourceAccess, SourceLogin, SourceTls, quoted};

/// One of Kafka's requests.
struct Api {
    name: &'static str,
    key: i16,
    /// The versions that this client speaks, the preferred one first.
    versions: &'static [i16],
    flexible_from: i16,
}

const METADATA: Api = Api { name: "Metadata", key: 3, versions: &[10, 7], flexible_from: 9 };
/// How many of the source's brokers are asked at once for its metadata.
const MAX_BOOTSTRAP_ATTEMPTS: usize = 8;

/// An error code in a response of the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the source answers {} (error {})", ErrorCode::from_number(*.0), .0)]
pub struct SourceError(pub i16);

fn check_code(code: i16) -> Result<(), SourceError> {
    if code == 0 { Ok(()) } else { Err(SourceError(code)) }
}

/// The source's brokers and topics.
pub struct Metadata {
    pub cluster: String,
    /// `HOST:PORT` by broker id.
    pub brokers: BTreeMap<i32, String>,
    /// Without the internal topics, and without those that the source has refused to describe.
    pub topics: BTreeMap<String, SourceTopic>,
}

/// One topic of the source.
pub struct SourceTopic {
    pub name: Arc<str>,
    /// All zeros for a source before Kafka 2.8.
    pub id: [u8; 16],
    /// In order of index. There is at least one.
    pub partitions: Vec<SourcePartition>,
}

/// One partition of a [`SourceTopic`].
pub struct SourcePartition {
    /// `HOST:PORT`, or `None` if the partition is offline.
    pub leader: Option<String>,
    pub leader_epoch: i32,
    pub replicas: usize,
}

impl SourceTopic {
    /// The partition's leader, and what to ask that leader for. `None` if the partition is missing or offline.
    pub fn route(&self, index: u32) -> Option<(&str, Wanted)> {
        let SourcePartition { leader, leader_epoch, .. } = self.partitions.get(index as usize)?;
        Some((
            leader.as_deref()?,
            Wanted { topic: self.name.clone(), topic_id: self.id, index, leader_epoch: *leader_epoch },
        ))
    }
}

/// A client of the source. It owns an idle connection to each broker that it has used, and stays on one thread.
pub struct Source {
    servers: Vec<String>,
    tls: Option<TlsConnector>,
    login: Option<SourceLogin>,
    /// The id that the cluster must have.
    cluster: Option<String>,
    /// The brokers of the latest metadata.
    brokers: RefCell<Vec<String>>,
    idle: RefCell<HashMap<String, Connection>>,
}

fn connector(SourceTls { authorities, identity }: &SourceTls) -> anyhow::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        Some(pem) => listener_tls::authorities_in(pem.as_bytes())?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    Ok(Arc::new(listener_tls::client_config(roots, identity.as_deref().map(str::as_bytes))?).into())
}

impl Source {
    pub fn new(access: &SourceAccess, cluster: Option<String>) -> anyhow::Result<Source> {
        ensure!(!access.servers.is_empty(), "the source has no address");
        Ok(Source {
            servers: access.servers.clone(),
            tls: access.tls.as_ref().map(connector).transpose()?,
            login: access.login.clone(),
            cluster,
            brokers: RefCell::default(),
            idle: RefCell::default(),
        })
    }

    pub fn of_mirror(mirror: &Mirror) -> anyhow::Result<Source> {
        Source::new(&mirror.options.access, Some(mirror.source_cluster.clone()))
    }

    /// A second call to the same broker at the same time gets a connection of its own.
    async fn call<T>(
        &self,
        address: &str,
        api: &Api,
        write: impl FnOnce(&mut Writer),
        read: impl FnOnce(&mut Reader) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let calling = async {
            let idle = self.idle.borrow_mut().remove(address);
            let mut connection = match idle {
                Some(connection) => connection,
                None => Connection::open(address, self.tls.as_ref(), self.login.as_ref()).await?,
            };
            let mut response = connection.call(api, write).await?;
            self.idle.borrow_mut().insert(address.into(), connection);
            read(&mut response).with_context(|| format!("in the response to {}", api.name))
        };
        calling.await.with_context(|| format!("the source's broker {}", quoted(address)))
    }

    /// Asks a broker that has answered before. If that fails, it asks several at once, and the first answer counts.
    async fn call_any<T>(
        &self,
        api: &Api,
        write: impl Fn(&mut Writer),
        read: impl Fn(&mut Reader) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let connected = self.idle.borrow().keys().next().cloned();
        if let Some(address) = connected
            && let Ok(answer) = self.call(&address, api, &write, &read).await
        {
            return Ok(answer);
        }
        let mut addresses = self.servers.clone();
        addresses.extend(self.brokers.borrow().iter().filter(|known| !self.servers.contains(known)).cloned());
        fastrand::shuffle(&mut addresses);
        let attempts = addresses.iter().take(MAX_BOOTSTRAP_ATTEMPTS);
        let mut attempts: FuturesUnordered<_> =
            attempts.map(|address| self.call(address, api, &write, &read)).collect();
        // Each cause is reported, so that one broker that is down does not hide why the others refuse.
        let mut errors_by_cause = BTreeMap::new();
        while let Some(outcome) = attempts.next().await {
            match outcome {
                Ok(answer) => return Ok(answer),
                Err(error) => errors_by_cause.insert(error.root_cause().to_string(), format!("{error:#}")),
            };
        }
        Err(anyhow!(errors_by_cause.into_values().collect::<Vec<_>>().join("; ")))
    }

    /// Describes these topics, or all of them. Fails if the addresses lead to another cluster.
    pub async fn metadata(&self, topics: Option<&[&str]>) -> anyhow::Result<Metadata> {
        let write = |request: &mut Writer| {
            let id_len = if request.version >= 10 { 16 } else { 0 };
            match topics {
                Some(names) => request.array(names, |topic, name| _ = topic.raw(&[0; 16][..id_len]).text(name)),
                None => request.length(None),
            };
            // No topic is to be created, and no rights are to be listed.
            request.raw(if request.version >= 10 { &[0; 3] } else { &[0] });
        };
        let read = |response: &mut Reader| {
            let metadata = read_metadata(response)?;
            match self.cluster.as_ref().filter(|&pinned| *pinned != metadata.cluster) {
                Some(pinned) => Err(anyhow!(
                    "its cluster is {}, and the mirror's source is {}",
                    quoted(&metadata.cluster),
                    quoted(pinned)
                )),
                None => Ok(metadata),
            }
        };
        let metadata = self.call_any(&METADATA, write, read).await?;
        self.brokers.replace(metadata.brokers.values().cloned().collect());
        Ok(metadata)
    }

    /// One bound of each partition of these topics. It is `None` where the leader has not said it.
    pub async fn bounds_of(&self, topics: &[&SourceTopic], bound: Bound) -> Vec<Vec<Option<Offset>>> {
        let mut by_leader = BTreeMap::<&str, (Vec<usize>, Vec<Wanted>)>::new();
        for (position, topic) in topics.iter().enumerate() {
            for (leader, wanted) in (0..topic.partitions.len() as u32).filter_map(|index| topic.route(index)) {
                let (positions, partitions) = by_leader.entry(leader).or_default();
                positions.push(position);
                partitions.push(wanted);
            }
        }
        let answers = join_all(by_leader.iter().map(|(leader, (_, wanted))| self.bounds(leader, wanted, bound))).await;
        let mut bounds: Vec<_> = topics.iter().map(|topic| vec![None; topic.partitions.len()]).collect();
        for ((positions, wanted), answer) in by_leader.values().zip(answers) {
            for ((&position, wanted), found) in positions.iter().zip(wanted).zip(answer.unwrap_or_default()) {
                bounds[position][wanted.index as usize] = found.ok();
            }
        }
        bounds
    }
}

fn read_metadata(response: &mut Reader) -> anyhow::Result<Metadata> {
    let _throttle_time = response.i32()?;
    let brokers = response.array(|broker| {
        let (id, host, port, _rack) = (broker.i32()?, broker.text()?, broker.i32()?, broker.text()?);
        Ok((id, if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }))
    })?;
    let brokers: BTreeMap<_, _> = brokers.into_iter().collect();
    let (cluster, _controller) = (response.text()?, response.i32()?);
    let topics = response.array(|topic| {
        let (code, name) = (topic.i16()?, topic.text()?);
        let id = if topic.version >= 10 { topic.uuid()? } else { [0; 16] };
        let is_internal = topic.i8()? != 0;
        let mut partitions = topic.array(|partition| {
            let (_code, index, leader, leader_epoch) =
                (partition.i16()?, partition.i32()?, partition.i32()?, partition.i32()?);
            let (replicas, _isr, _offline) = (partition.numbers()?, partition.numbers()?, partition.numbers()?);
            Ok((
                index,
                SourcePartition { leader: brokers.get(&leader).cloned(), leader_epoch, replicas: replicas.len() },
            ))
        })?;
        if topic.version >= 8 {
            let _rights = topic.i32()?;
        }
        partitions.sort_by_key(|&(index, _)| index);
        let is_whole =
            !partitions.is_empty() && partitions.iter().zip(0..).all(|(&(index, _), expected)| index == expected);
        let partitions = partitions.into_iter().map(|(_, partition)| partition).collect();
        Ok((code == 0 && !is_internal && is_whole)
            .then(|| (name.clone(), SourceTopic { name: name.into(), id, partitions })))
    })?;
    Ok(Metadata { cluster, brokers, topics: topics.into_iter().flatten().collect() })
}
