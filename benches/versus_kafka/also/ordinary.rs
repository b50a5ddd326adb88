//! `produce` with packets of 1500 bytes. The benchmark runs itself again in a network namespace of its own, where the
//! nodes listen on an address that they do not take for loopback.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::ensure;

use crate::cluster::{Cluster, System, Topic};
use crate::compare;
use crate::load::Way;
use crate::options::Options;
use crate::process::{self, Process};
use crate::results::Results;
use crate::rig::Rig;
use crate::trial::{Measured, Trial};

/// Holds the name of the namespace that was left.
const OUTSIDE: &str = "ABREAST_BENCH_OUTER_NAMESPACE";
const NAMESPACE: &str = "/proc/self/ns/net";
const GROUP: &str = "ordinary_network";
/// Reserved for documentation.
const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// TLS is left out unless it is the only Kafka asked for.
fn systems(options: &Options) -> Vec<System> {
    let all = options.systems();
    all.iter().copied().filter(|&system| system != System::KafkaTls || !all.contains(&System::Kafka)).collect()
}

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    if systems(rig.options) != [System::Abreast] {
        rig.tools.build()?;
    }
    let mut again = Command::new("unshare");
    again.args(["--map-root-user", "--net"]).arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    let mut child = Process::start(again.env(OUTSIDE, std::fs::read_link(NAMESPACE)?))?;
    let status = loop {
        if let Some(status) = child.0.try_wait()? {
            break status;
        }
        if process::check_interrupt().is_err() {
            process::send(child.0.id(), nix::sys::signal::Signal::SIGTERM)?;
        }
        std::thread::sleep(std::time::Duration::from_millis(200));
    };
    rig.results.replace(Results::read(&rig.options.json)?);
    ensure!(status.success(), "the run in a network namespace failed with {status}");
    Ok(())
}

pub fn is_inside() -> bool {
    std::env::var_os(OUTSIDE).is_some()
}

pub fn inside(options: &Options) -> anyhow::Result<()> {
    let here = std::fs::read_link(NAMESPACE)?.into_os_string();
    ensure!(std::env::var_os(OUTSIDE) != Some(here), "this changes the network, and needs a namespace of its own");
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    for line in ["link set lo mtu 1500 up", &format!("address add {HOST}/32 dev lo")] {
        Process::succeed(Command::new("ip").env("PATH", &path).args(line.split(' ')))?;
    }
    let mut rig = Rig::new(options, Results::read(&options.json)?)?;
    rig.host = HOST;
    rig.attempt(GROUP.into(), || compare::on_warm_clusters(&rig, &systems(options), |cluster| measure(&rig, cluster)))
}

fn measure(rig: &Rig, cluster: &dyn Cluster) -> anyhow::Result<()> {
    let (system, speed) = (cluster.system(), |measured: &Measured| measured.outcome.mb_per_second());
    let produce = |way: Way| {
        Trial::on(rig, cluster, &Topic::usual(), |trial| trial.counted(way.client, &way.flat_out(rig.options.seconds)))
    };
    let ways = Way::alone_and_several(system.clients());
    let measured = rig.in_best_way((GROUP, system, &ways), ("MB/s", true), speed, produce)?;
    rig.record([GROUP, "produce", system.name()], speed(&measured), "MB/s")?;
    rig.record([GROUP, "node_cpu", system.name()], measured.cpu_per_gib, "s/GiB")
}
