//! Certificates, good and bad, and TCP connections that present them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::SystemTime;

use abreast_net::issue::{Authority, DAY};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::harness::*;

pub trait Duplex: Read + Write + Send {}
impl<T: Read + Write + Send> Duplex for T {}

/// A key and its certificate, in one.
pub type Pem = Vec<u8>;

fn issue(authority: &Authority, user: &str, expires: SystemTime) -> Pem {
    let issued = authority.issue_user(user, expires).unwrap();
    (issued.key + &issued.certificate).into_bytes()
}

pub fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).and(stream.set_write_timeout(Some(PATIENCE))).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub fn tls_trusting(
    authority: &[u8],
    address: &str,
    identity: Option<&Pem>,
) -> StreamOwned<ClientConnection, TcpStream> {
    let certificates = |pem| CertificateDer::pem_slice_iter(pem).map(Result::unwrap).collect::<Vec<_>>();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(authority));
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let config = match identity {
        Some(pem) => {
            builder.with_client_auth_cert(certificates(pem), PrivateKeyDer::from_pem_slice(pem).unwrap()).unwrap()
        }
        None => builder.with_no_client_auth(),
    };
    StreamOwned::new(
        ClientConnection::new(Arc::new(config), "127.0.0.1".try_into().unwrap()).unwrap(),
        connect(address),
    )
}

impl Cluster {
    pub fn authority(&self) -> Authority {
        let read = |name| std::fs::read_to_string(self.file(name)).unwrap();
        Authority::from_pem(read("ca.pem"), &read("ca.key")).unwrap()
    }

    pub fn certificate(&self, user: &str) -> Pem {
        issue(&self.authority(), user, SystemTime::now() + DAY)
    }

    /// Both are for the super user, and another CA's has the same subject as this one's.
    pub fn bad_certificates(&self) -> [(&'static str, Pem); 2] {
        let twin = Authority::generate(self.settings(1).cluster_id.id().unwrap()).unwrap();
        [
            ("another CA's", issue(&twin, "admin", SystemTime::now() + DAY)),
            ("an expired one", issue(&self.authority(), "admin", SystemTime::now() - DAY)),
        ]
    }

    pub fn stranger(&self) -> ClientBuilder {
        Client::builder(self.nodes.layout.bootstrap()).ca_certificate(std::fs::read(self.file("ca.pem")).unwrap())
    }

    /// It checks the node's certificate against its address, as Kafka's clients and browsers do.
    pub fn tls(&self, address: &str, identity: Option<&Pem>) -> StreamOwned<ClientConnection, TcpStream> {
        tls_trusting(&std::fs::read(self.file("ca.pem")).unwrap(), address, identity)
    }

    /// For each right that a request needs, a user who has every right but that. Then one who has only those.
    pub async fn users_around(&self, name: &str, needed: &[(Operation, Resource)]) -> (Vec<Pem>, Pem) {
        let (mut acls, mut lacking) = (Vec::new(), Vec::new());
        for (at, (operation, resource)) in needed.iter().enumerate() {
            let user = format!("{name}-lacking-{at}");
            let everything =
                [Resource::topic("*"), Resource::group("*"), Resource::transactional_id("*"), Resource::cluster()];
            acls.extend(everything.map(|it| Acl::allow(&user, Operation::All, it)));
            // For some requests a right on the cluster will do instead of one on a topic.
            let stand_in = match operation {
                Operation::Write => Operation::IdempotentWrite,
                other => *other,
            };
            let whole_kind = if resource.kind == ResourceKind::Topic { Resource::topic("*") } else { resource.clone() };
            acls.extend([Acl::deny(&user, *operation, whole_kind), Acl::deny(&user, stand_in, Resource::cluster())]);
            acls.push(Acl::allow(name, *operation, resource.clone()));
            lacking.push(self.certificate(&user));
        }
        self.admin.add_acls(acls).await.unwrap();
        (lacking, self.certificate(name))
    }

    /// Topics `secret`, with a record, and `doomed`; a group `secret` with an offset; a transactional id `secret`; and a
    /// user `ann`.
    pub async fn with_secrets() -> Cluster {
        let cluster =
            nodes(1).secure().set(("offsets.topic.num.partitions", "1")).set(("group.initial.rebalance.delay.ms", "0"));
        let cluster = cluster.set(ONE_SHARD).set(("transaction.state.log.num.partitions", "1")).start().await;
        cluster.topic("secret", [1], &[]).await;
        cluster.topic("doomed", [1], &[]).await;
        cluster.write("secret", 0..1).await;
        cluster.admin.reset_group_offsets("secret", vec![("secret".into(), 0, Offset(1))]).await.unwrap();
        cluster.client.producer().build_transactional("secret").await.unwrap();
        cluster.admin.set_password("ann", "right").await.unwrap();
        cluster
    }

    /// All that a refused request might have changed.
    pub async fn everything(&self) -> String {
        let acls = self.admin.list_acls().await.unwrap();
        let (topics, users) = (self.admin.describe_topics().await.unwrap(), self.admin.list_users().await.unwrap());
        let (group, settings) =
            (self.admin.describe_group("secret").await, self.admin.describe_cluster().await.unwrap().settings);
        let transactions = self.admin.list_transactions(false).await.unwrap();
        let quotas = self.admin.list_quotas().await.unwrap();
        format!("{:?}", (acls, topics, users, group, settings, transactions, quotas))
    }
}
