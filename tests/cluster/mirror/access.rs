//! The login at the source, and who may use the mirror.

use super::*;

const PASSWORD: &str = "s3cret \u{e4}";

#[tokio::test]
async fn a_secured_source_is_copied_with_its_acls_and_its_password_shows_nowhere() {
    let (source, mut target) = tokio::join!(setup(1).secure().start(), setup(1).secure().start());
    source.topic("t", [1], &[]).await;
    source.write("t", 0..3).await;
    source.admin.set_password("mirror", PASSWORD).await.unwrap();
    for rights in ["read --topic t", "describe-configs --topic t", "describe --group *"] {
        source.succeeds(&format!("acls add --user mirror --operation {rights}"), b"");
    }
    let file = target.file("client.properties");
    // This broker is always the last to fail, and must not hide what the other one says.
    let failing = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let servers = format!("{},{}", source.address(1), failing.local_addr().unwrap());
    std::thread::spawn(move || {
        failing.incoming().for_each(|_held| std::thread::sleep(std::time::Duration::from_millis(300)))
    });
    let scope = format!("--source {servers} --source-config {}", file.display());
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
    let clean = format!(
        "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\nssl.truststore.type=PEM\nssl.truststore.location={}\n\
         sasl.jaas.config={module} required \\\n  username=\"mirror\" password=\"{PASSWORD}\";\nacks=all\n",
        source.file("ca.pem").display()
    );
    let mut said = String::new();
    for (from, to, cause) in [
        ("username=\"mirror", "username=\"other", "the user or the password is wrong"),
        ("SASL_SSL", "SASL_PLAINTEXT", "check security.protocol"),
        ("SASL_SSL", "TLS", "security.protocol must be"),
        ("SCRAM-SHA-512", "GSSAPI", "sasl.mechanism must be"),
        ("security.protocol", "security.protocl", "no security.protocol"),
        ("password=", "pasword=", "has no password"),
        ("ssl.truststore.location", "#", "TLS has failed"),
        ("ca.pem", "missing.pem", "missing.pem"),
    ] {
        std::fs::write(&file, clean.replace(from, to)).unwrap();
        let output = target.run(&format!("mirror start {scope}"), b"");
        said += &String::from_utf8_lossy(&output.stderr);
        assert_fails(output, &[cause]);
    }
    std::fs::write(&file, format!("\u{feff}{}\n\n", clean.replace("SASL_SSL", "sasl_ssl ")).replace('\n', "\r\n"))
        .unwrap();
    let hidden = target.run(&format!("mirror check {scope}"), b"");
    assert!(!hidden.status.success() && String::from_utf8_lossy(&hidden.stdout).contains("may hide groups"));
    target.succeeds(&format!("mirror start {scope}"), b"");
    assert_fails(target.run("mirror promote", b""), &["may hide groups"]);
    source.succeeds("acls add --user mirror --operation describe --cluster", b"");
    said += &target.json(&format!("mirror check {scope}")).to_string();
    assert!(said.contains("\\\"mirror\\\" needs a password here"), "{said}");
    target.succeeds(&format!("mirror start {scope}"), b"");
    target.until_copied().await;
    target.succeeds(&format!("mirror verify {scope}"), b"");
    eventually(async || holds(target.json("acls list"), |acls| *acls == source.json("acls list"))).await;

    // A right that is taken away at the source goes here too, also if the node was down. An ACL made here stays.
    let acl =
        |user| abreast_client::Acl::allow(user, abreast_client::Operation::Read, abreast_client::Resource::topic("t"));
    let until_users = async |target: &Cluster, expected: [bool; 2]| {
        let has = |acls: &Value| ["\"leaver\"", "\"local\""].map(|user| acls.to_string().contains(user));
        eventually(async || holds(target.json("acls list"), |acls| has(acls) == expected)).await;
    };
    target.admin.add_acls(vec![acl("local")]).await.unwrap();
    source.admin.add_acls(vec![acl("leaver"), acl("local")]).await.unwrap();
    until_users(&target, [true, true]).await;
    target.stop([1]).await;
    source.admin.remove_acls(vec![acl("leaver"), acl("local")]).await.unwrap();
    target.start([1]).await;
    until_users(&target, [false, true]).await;

    for line in [
        "mirror status",
        "cluster export",
        "cluster describe",
        "configs describe",
        "topics describe --topic t",
        "events",
    ] {
        said += &String::from_utf8_lossy(&target.succeeds(&format!("{line} --json"), b""));
    }
    assert!(!(said + &target.log(1)).contains("s3cret"));

    // The ACLs of the source's user now apply here, and do not let it alter the cluster.
    target.admin.set_password("mirror", "here").await.unwrap();
    let as_user = |line: &str| {
        let mut command = target.command(line);
        command.env("ABREAST_USERNAME", "mirror").env("ABREAST_PASSWORD", "here");
        run(command, b"")
    };
    assert!(as_user("mirror status").status.success());
    for line in
        [&format!("mirror check {scope}"), &format!("mirror start {scope}"), "mirror promote --force", "mirror stop"]
    {
        assert_fails(as_user(line), &["ClusterAuthorizationFailed"]);
    }
}
