//! Runs every command of `docs/operations.md`, as it is written, on four hosts that are namespaces.
//!
//! `tests/support/hosts` makes the hosts. The package is the real one, and `dpkg` installs it. `ssh`, `scp`, `sudo` and
//! `systemctl` are stand-ins.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::harness::*;
use crate::under_load::*;

struct Hosts(tempfile::TempDir);

impl Hosts {
    fn tool(&self) -> Command {
        let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/support/hosts"));
        command.env("HOSTS_DIRECTORY", self.0.path()).stdin(Stdio::null());
        command
    }

    /// On the operator's machine, as in a shell that has run the guide's earlier commands. Returns what they print.
    async fn run(&self, script: &str) -> String {
        let earlier = "if [ -e abreast-cluster/admin.env ]; then . abreast-cluster/admin.env; fi";
        // A loop that gives up must fail the test, and not only end.
        let script = format!("set -e -o pipefail; break() {{ exit 1; }}; {earlier}; set -x\n{script}");
        let mut command = self.tool();
        command.args(["ssh", "root@operator", &script]);
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        let said = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(output.status.success(), "{}\n{said}", String::from_utf8_lossy(&output.stderr));
        said
    }

    fn home(&self, file: &str) -> PathBuf {
        self.0.path().join("operator/home").join(file)
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        let _ = self.tool().arg(if std::thread::panicking() { "down-with-logs" } else { "down" }).status();
    }
}

/// Each section's title, and its commands.
fn sections() -> Vec<(&'static str, String)> {
    let sections = include_str!("../../docs/operations.md").split("\n## ").skip(1).map(|section| {
        let blocks = section.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0);
        (section.lines().next().unwrap(), blocks.collect())
    });
    sections.collect()
}

#[tokio::test]
#[ignore = "needs tests/in-namespaces"]
async fn the_guide_works_word_for_word_under_load_and_nothing_is_lost() {
    assert!(std::env::var_os("ABREAST_IN_NAMESPACES").is_some(), "run this through tests/in-namespaces");
    let hosts = Hosts(scratch());
    assert!(hosts.tool().args(["up", PROGRAM]).status().unwrap().success());
    let (mut loaded, mut checked) = (None, 0);
    for (title, commands) in sections() {
        let said = hosts.run(&commands).await;
        let expected = match title {
            "Set up" => "bytes reach node 3\n                      -> with an MTU of 9000",
            "Let an application in" => "two coffees",
            "Add a node" => "Done.",
            "Restart or upgrade, one node at a time" => "It is safe to stop node 4.",
            "Remove a node" => "Node 1 is removed",
            "When something is wrong" => "Healthy: 3 nodes",
            _ => "",
        };
        assert!(said.contains(expected), "{title}: {said}");
        checked += usize::from(!expected.is_empty());
        if title == "Set up" {
            let read = |name| std::fs::read(hosts.home("abreast-cluster").join(name)).unwrap();
            let client = Client::builder("host1:9092,host2:9092").ca_certificate(read("ca.pem"));
            let client = client.client_certificate(read("admin.pem"), read("admin.pem")).connect().await.unwrap();
            client.admin().create_topic(NewTopic::new("load").partitions(8)).await.unwrap();
            loaded = Some((abreast::chaos::Workload::start(&client, "load").await.unwrap(), client.admin()));
        }
        let Some((workload, admin)) = &loaded else { continue };
        acks_resume(workload).await;
        let partitions = admin.describe_topic("load").await.unwrap().partitions;
        let held_by = |node| partitions.iter().filter(|it| it.replicas.contains(&NodeId(node))).count();
        match title {
            "Add a node" => assert_eq!([1, 2, 3, 4].map(held_by), [6; 4]),
            "Remove a node" => assert_eq!([1, 2, 3, 4].map(held_by), [0, 8, 8, 8]),
            "Renew certificates" => {
                let log = || std::fs::read_to_string(hosts.0.path().join("host4/journal")).unwrap();
                eventually(async || holds(log(), |log| log.contains("the new certificate is in use"))).await;
            }
            _ => {}
        }
    }
    assert_eq!(checked, 6);
    let (workload, admin) = loaded.unwrap();
    assert_nothing_amiss(workload).await;
    assert_eq!(admin.health().await.unwrap().possible_losses, 0);
    hosts.run("abreast verify --topic load").await;

    // One host's interface now takes larger packets than the network carries.
    let said = hosts.run("ssh root@host2 'ip link set eth0 mtu 9000 && abreast doctor'").await;
    assert!(said.contains("this host's route takes 9000"), "{said}");
}
