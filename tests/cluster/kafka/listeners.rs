//! Several named listeners, each with its own addresses, protocol and certificates.

use abreast_net::scram::Mechanism;

use super::access::Secured;
use super::*;
use crate::company::Company;
use crate::credentials::{Pem, connect, tls_trusting};

impl Cluster {
    /// The address of the listener `OUTSIDE`.
    fn outside(&self, node: u32) -> String {
        format!("127.0.0.1:{}", self.settings(node).listener().port + 70)
    }

    /// Gives the node the listeners `INSIDE`, which is SSL and takes the cluster's certificates, and `OUTSIDE`.
    async fn add_outside(&mut self, node: u32, protocol: &str, settings: &[(&str, &str)]) {
        let (inside, outside) = (self.address(node), self.outside(node));
        let listeners = format!("INSIDE://{inside},OUTSIDE://{outside}");
        let advertised = format!("OUTSIDE://{}", outside.replace("127.0.0.1", "localhost"));
        let protocols = format!("INSIDE:SSL,OUTSIDE:{protocol}");
        let common = [
            ("listeners", &*listeners),
            ("advertised.listeners", &advertised),
            ("listener.security.protocol.map", &protocols),
            ("listener.name.inside.ssl.client.auth", "required"),
        ];
        self.restart_with(node, &[&common, settings].concat()).await;
    }

    fn plain_outside(&self, node: u32) -> Secured {
        Wire(Box::new(connect(&self.outside(node))))
    }
}

impl Secured {
    fn read_code(&mut self, topic: &'static str) -> i16 {
        self.ask(12, &fetch(topic, [0])).responses[0].partitions[0].error_code
    }
}

fn everything() -> MetadataRequest {
    MetadataRequest::default().with_topics(None)
}

#[tokio::test]
async fn a_client_is_told_the_addresses_of_the_listener_that_it_came_by() {
    let setup = nodes(2).set(("offsets.topic.replication.factor", "1")).set(("group.initial.rebalance.delay.ms", "0"));
    let mut cluster = setup.set(("offsets.topic.num.partitions", "1")).start().await;
    cluster.admin.create_topic(NewTopic::new("t").assignment(vec![ids([2]); 9])).await.unwrap();
    cluster.add_outside(1, "PLAINTEXT", &[]).await;
    // Node 2 has no such listener yet.
    let metadata = cluster.plain_outside(1).ask(12, &everything());
    let partition = &metadata.topics[0].partitions[0];
    assert_eq!((metadata.brokers.len(), partition.error_code, partition.leader_id.0), (1, 72, -1));

    cluster.add_outside(2, "PLAINTEXT", &[]).await;
    let told = |wire: &mut Secured| {
        let brokers = wire.ask(12, &everything()).brokers;
        brokers.iter().map(|node| format!("{}:{}", node.host, node.port)).collect::<Vec<_>>()
    };
    let outside = [1, 2].map(|node| cluster.outside(node).replace("127.0.0.1", "localhost"));
    let mut wire = cluster.plain_outside(1);
    eventually(async || holds(told(&mut wire), |told| *told == outside)).await;
    let admin = cluster.certificate("admin");
    assert_eq!(
        told(&mut Wire(Box::new(cluster.tls(&cluster.address(1), Some(&admin))))),
        [1, 2].map(|node| cluster.address(node))
    );
    let hint = wire.ask(11, &produce("t", 0, batch(b"x", None))).node_endpoints.remove(0);
    assert_eq!(format!("{}:{}", hint.host, hint.port), outside[1]);
    let find = FindCoordinatorRequest::default().with_key("g".into());
    let found = eventually(async || holds(wire.ask(3, &find), |found| found.error_code == 0)).await;
    assert!(outside.contains(&format!("{}:{}", found.host, found.port)));

    // The main listener would refuse this native client, which has no certificate.
    let client = Client::builder(cluster.outside(1)).transport(Transport::Tcp).connect().await.unwrap();
    let producer = client.producer().build();
    for partition in 0..9 {
        producer.send("t", Record::new("x").partition(partition)).await.unwrap();
    }
    producer.close().await.unwrap();
    let refusal = Client::connect(cluster.address(1)).await.unwrap_err();
    assert_eq!(refusal.code(), Some(ErrorCode::SaslAuthenticationFailed));
}

#[tokio::test]
async fn sasl_needs_a_login_with_no_acls_and_plaintext_obeys_acls_with_no_login() {
    let mut cluster = nodes(1).start().await;
    cluster.topic("t", [1], &[]).await;
    cluster.write("t", 0..1).await;
    cluster.admin.set_password("ann", "right").await.unwrap();
    cluster.add_outside(1, "SASL_PLAINTEXT", &[]).await;
    assert!(cluster.plain_outside(1).is_ignored(&frame(12, &everything())));
    let native = || Client::builder(cluster.outside(1)).transport(Transport::Tcp);
    assert_eq!(native().connect().await.unwrap_err().code(), Some(ErrorCode::SaslAuthenticationFailed));
    native().password("ann", "right").connect().await.unwrap();
    let mut wire = cluster.plain_outside(1);
    assert_eq!((wire.log_in(1, Mechanism::Sha256, "ann", "right"), wire.read_code("t")), (0, 0));

    cluster.add_outside(1, "PLAINTEXT", &[("authentication.enable", "true"), ("super.users", "User:admin")]).await;
    let mut wire = cluster.plain_outside(1);
    assert_eq!(wire.ask(1, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into())).error_code, 34);
    assert_eq!(wire.read_code("t"), 29);
    cluster.admin.add_acls([Acl::allow("ANONYMOUS", Operation::Read, Resource::topic("t"))]).await.unwrap();
    assert_eq!((wire.read_code("t"), wire.write("t", 0, batch(b"x", None)).error_code), (0, 29));
    let with_password = Client::builder(cluster.outside(1)).transport(Transport::Tcp).password("ann", "right");
    assert_eq!(with_password.connect().await.unwrap_err().code(), Some(ErrorCode::UnsupportedSaslMechanism));
}

#[tokio::test]
async fn a_companys_certificates_name_users_by_rules_and_never_a_node() {
    let mut cluster = Cluster::with_secrets().await;
    let company = Company::new();
    let directory = cluster.file("node-1");
    std::fs::write(directory.join("company.pem"), &company.root).unwrap();
    std::fs::write(directory.join("outside.pem"), company.issue("kafka", "Apps", &["127.0.0.1"])).unwrap();
    let settings = [
        ("listener.name.outside.ssl.keystore.location", "outside.pem"),
        ("listener.name.outside.ssl.truststore.location", "company.pem"),
        ("listener.name.outside.ssl.client.auth", "required"),
    ];
    cluster.add_outside(1, "SSL", &settings).await;
    let readers =
        ["CN=ann,OU=Apps,O=Shop", "bo"].map(|user| Acl::allow(user, Operation::Read, Resource::topic("secret")));
    cluster.admin.add_acls(readers).await.unwrap();
    let address = cluster.outside(1);
    let dial = |identity: Option<&Pem>| -> Secured {
        Wire(Box::new(tls_trusting(company.root.as_bytes(), &address, identity)))
    };
    let is_refused = |identity: Option<&Pem>| dial(identity).is_ignored(&frame(12, &everything()));

    let ann = company.issue("ann", "Apps", &[]);
    assert_eq!(dial(Some(&ann)).read_code("secret"), 0);
    for (name, unit, hosts) in
        [("admin", "Apps", &[][..]), ("ann,OU=Apps", "Apps", &[]), ("x", "Apps", &["node-1.abreast.internal"])]
    {
        assert_eq!(dial(Some(&company.issue(name, unit, hosts))).read_code("secret"), 29, "{name}");
    }
    assert!(is_refused(None) && is_refused(Some(&cluster.certificate("admin"))));

    cluster
        .restart_with(1, &[("listener.name.outside.ssl.principal.mapping.rules", "RULE:CN=(.*?),OU=Apps,.*/$1/L")])
        .await;
    let bo = company.issue("Bo", "Apps", &[]);
    let mut open = dial(Some(&bo));
    assert_eq!([open.read_code("secret"), dial(Some(&ann)).read_code("secret")], [0, 29]);
    assert!(is_refused(Some(&company.issue("bo", "Guests", &[]))));

    std::fs::write(directory.join("crl.pem"), company.revoke(&bo)).unwrap();
    eventually(async || holds(cluster.log(1), |log| log.contains("the new certificate is in use"))).await;
    assert!(is_refused(Some(&bo)) && open.is_ignored(&frame(12, &everything())) && !is_refused(Some(&ann)));
}
