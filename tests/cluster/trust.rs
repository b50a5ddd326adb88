//! Changes to what a running cluster trusts: revoked certificates, a new CA, and nodes' certificates from another PKI.

use abreast_net::certificate::CertificateSubject;

use crate::company::Company;
use crate::credentials::Pem;
use crate::harness::*;
use crate::under_load::*;

impl Cluster {
    /// Runs `abreast certs` in the cluster's folder.
    fn certs(&self, options: &str) -> std::process::Output {
        let mut command = program(&format!("certs {options} --dir ."));
        command.current_dir(self.file(""));
        run(command, b"")
    }

    async fn connect_to(&self, node: u32, authority: &[u8], identity: &Pem) -> Result<Client, Error> {
        let builder = Client::builder(self.address(node)).ca_certificate(authority);
        builder.client_certificate(identity.clone(), identity.clone()).connect().await
    }

    /// Waits until each of the three nodes accepts this client, or until each refuses it.
    async fn until_trusted(&self, authority: &[u8], identity: &Pem, expected: bool) {
        for node in 1..=3 {
            let is_trusted = async || match self.connect_to(node, authority, identity).await {
                Err(error) if error.kind() == ErrorKind::Untrusted => Ok(false),
                outcome => outcome.map(|_| true).map_err(|_| expected),
            };
            eventually(async || holds(is_trusted().await?, |&is| is == expected)).await;
        }
    }
}

#[tokio::test]
async fn a_revoked_certificate_loses_its_open_connections_and_gets_no_new_ones() {
    let cluster = nodes(3).secure().start().await;
    let read = |name| std::fs::read(cluster.file(name)).unwrap();
    let note = String::from_utf8(cluster.certs("issue ann").stderr).unwrap();
    assert!(cluster.certs("issue bo").status.success());
    let (authority, [ann, bo]) = (read("ca.pem"), ["ann.pem", "bo.pem"].map(read));
    let open = cluster.connect_to(1, &authority, &ann).await.unwrap();

    assert!(cluster.certs(note.trim().split_once("abreast certs ").unwrap().1).status.success());
    cluster.until_trusted(&authority, &ann, false).await;
    let refusal = eventually(async || open.admin().list_topics().await.err().ok_or(())).await;
    assert!(
        refusal.to_string().to_lowercase().contains("revoked") || refusal.kind() == ErrorKind::Untrusted,
        "{refusal}"
    );
    cluster.until_trusted(&authority, &bo, true).await;

    assert!(cluster.certs("revoke bo.pem").status.success());
    cluster.until_trusted(&authority, &bo, false).await;
    cluster.until_trusted(&authority, &ann, false).await;
    cluster.until_trusted(&authority, &cluster.certificate("ann"), true).await;
    std::fs::write(cluster.file("foreign.pem"), Company::new().issue("ann", "Apps", &[])).unwrap();
    assert_fails(cluster.certs("revoke foreign.pem"), &["not from the cluster's present CA"]);
}

#[tokio::test]
async fn the_ca_is_replaced_under_load() {
    let mut cluster = nodes(3).secure().start().await;
    let workload = loaded(&cluster).await;
    let read = |name| std::fs::read(cluster.file(name)).unwrap();
    let (old_authority, old_client) = (read("ca.pem"), cluster.certificate("ann"));
    assert_fails(cluster.certs("replace-ca use"), &["replace-ca add"]);

    assert!(cluster.certs("replace-ca add").status.success());
    let both = read("ca.pem");
    assert!(cluster.certs("replace-ca add").status.success() && read("ca.pem") == both);
    assert_fails(cluster.certs("replace-ca finish"), &["replace-ca use"]);

    assert!(cluster.certs("replace-ca use").status.success());
    let new_client = cluster.certificate("ann");
    cluster.until_trusted(&old_authority, &old_client, false).await;
    cluster.until_trusted(&both, &old_client, true).await;
    cluster.until_trusted(&both, &new_client, true).await;

    assert!(cluster.certs("replace-ca finish").status.success());
    cluster.until_trusted(&both, &old_client, false).await;
    cluster.until_trusted(&read("ca.pem"), &new_client, true).await;
    assert_eq!(cluster.reasons("t", "isr_leave").await, []);
    assert_nothing_amiss(workload).await;
    // The others now have to connect to it afresh.
    cluster.stop([1]).await;
    cluster.start([1]).await;
    cluster.succeeds("cluster status --wait", b"");
}

#[tokio::test]
async fn nodes_run_on_certificates_from_another_pki() {
    let mut cluster = nodes(3).secure().start().await;
    cluster.stop([1, 2, 3]).await;
    let company = Company::new();
    for node in 1..=3 {
        let pem =
            company.issue("broker", "Kafka", &[&format!("node-{node}.abreast.internal"), "node.abreast.internal"]);
        let settings = cluster.settings(node);
        for (path, content) in
            [(&settings.authority, company.root.as_bytes()), (&settings.certificate, &pem), (&settings.key, &pem)]
        {
            std::fs::write(path, content).unwrap();
        }
    }
    std::fs::write(cluster.file("admin.pem"), company.issue("admin", "People", &[])).unwrap();
    cluster.start([1, 2, 3]).await;
    cluster.succeeds("topics create --topic t --replication-factor 3 --config min.insync.replicas=3", b"");
    cluster.succeeds("produce --topic t", b"on three nodes\n");
}

#[test]
fn further_names_are_in_a_nodes_certificate_also_after_a_renewal() {
    let directory = scratch();
    for line in ["init one.example --names kafka.example,10.0.0.9", "certs renew"] {
        let mut command = program(line);
        command.current_dir(&directory);
        assert!(run(command, b"").status.success());
        let certificate = std::fs::read(directory.path().join("abreast-cluster/node-1/node.pem")).unwrap();
        let subject = CertificateSubject::in_pem(&certificate).unwrap();
        assert!(["one.example", "kafka.example", "10.0.0.9"].iter().all(|host| subject.is_valid_for(host)), "{line}");
    }
}
