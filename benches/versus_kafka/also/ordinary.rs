//! `produce` with packets of 1500 bytes. The benchmark runs itself again in a network namespace of its own, where the
//! nodes listen on an address that they do not take for loopback.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::ensure;

use crate::cluster::{System, Topic};
use crate::load::Load;
use crate::options::Options;
use crate::process::{self, Process};
use crate::results::Results;
use crate::rig::Rig;
use crate::trial::{Measured, Trial};
use crate::warm;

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
    let mut systems = systems(options).into_iter();
    systems.try_for_each(|system| rig.attempt(format!("{GROUP} on {}", system.name()), || measure(&rig, system)))
}

fn measure(rig: &Rig, system: System) -> anyhow::Result<()> {
    let (cluster, load) = (rig.found(system)?, Load::flat_out(rig.options.seconds));
    cluster.launch(&Topic::usual())?;
    warm::warm_up(rig, &*cluster)?;
    let speed = |measured: &Measured| measured.outcome.mb_per_second();
    for _ in 0..rig.options.runs() {
        let produce = |client| Trial::on(rig, &*cluster, &Topic::usual(), |trial| trial.counted(client, &load));
        let measured = rig.with_best_client((GROUP, system), ("MB/s", true), speed, produce)?;
        rig.record([GROUP, "produce", system.name()], speed(&measured), "MB/s")?;
        rig.record([GROUP, "node_cpu", system.name()], measured.cpu_per_gib, "s/GiB")?;
    }
    Ok(())
}
