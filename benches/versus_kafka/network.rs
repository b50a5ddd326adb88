//! A network namespace of the benchmark's own, in which it can set the size of packets and drop some of them.

use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::process::Process;

/// Holds the name of the namespace that was left.
const OUTSIDE: &str = "ABREAST_BENCH_OUTER_NAMESPACE";
const NAMESPACE: &str = "/proc/self/ns/net";
/// An address that Abreast does not take for loopback. It is reserved for documentation.
const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const LOOPBACK_MTU: u32 = 65_536;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Loopback,
    /// Packets of at most this many bytes. Segmentation offload stays on for TCP and UDP, as on a network card.
    Mtu(u32),
}

impl Network {
    /// Where Abreast's nodes listen. TCP behaves the same at every address, so Kafka's nodes stay on loopback.
    pub fn host(self) -> Ipv4Addr {
        if self == Network::Loopback { Ipv4Addr::LOCALHOST } else { HOST }
    }

    /// Sets the size of packets, for the connections that are opened from now on.
    pub fn apply(self) -> anyhow::Result<()> {
        match self {
            Network::Loopback if !is_inside() => Ok(()),
            Network::Loopback => run("ip", &format!("link set lo mtu {LOOPBACK_MTU} up")),
            Network::Mtu(bytes) => {
                run("ip", &format!("link set lo mtu {bytes} up"))?;
                run("ip", &format!("address replace {HOST}/32 dev lo"))
            }
        }
    }
}

fn is_inside() -> bool {
    let here = std::fs::read_link(NAMESPACE).map(Into::into).ok();
    std::env::var_os(OUTSIDE).is_some_and(|outside| Some(outside) != here)
}

/// Starts the benchmark again in a new namespace. It returns if this process is already in one, or if this user may not
/// make one. In that case only the measurements that change the network fail.
pub fn enter_namespace() -> anyhow::Result<()> {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]);
        command
    };
    if is_inside() || Process::succeed(unshare().arg("true").stderr(Stdio::null())).is_err() {
        return Network::Loopback.apply();
    }
    let mut again = unshare();
    again.arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    Err(again.env(OUTSIDE, std::fs::read_link(NAMESPACE)?).exec()).context("cannot run unshare")
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default()));
    command
}

/// Runs a command that changes the network.
fn run(program: &str, line: &str) -> anyhow::Result<()> {
    ensure!(is_inside(), "this needs a network namespace, and `unshare --map-root-user --net` fails here");
    Process::succeed(command(program).args(line.split(' ')))
}

/// Drops the packets that one process sends to some ports on its present sockets, until this value is dropped.
pub struct Blockade;

impl Blockade {
    pub fn new(pid: u32, to_ports: &[u16]) -> anyhow::Result<Blockade> {
        let sockets = String::from_utf8(command("ss").arg("-Htunap").output().context("cannot run ss")?.stdout)?;
        let own = sockets.lines().filter(|line| line.contains(&format!("pid={pid},")));
        let from: Vec<_> = own.filter_map(|line| line.split_whitespace().nth(4)?.rsplit(':').next()).collect();
        let to: Vec<_> = to_ports.iter().map(u16::to_string).collect();
        run("nft", "add table inet blockade")?;
        let blockade = Blockade;
        run("nft", "add chain inet blockade input { type filter hook input priority 0 ; }")?;
        let ports = format!("th sport {{ {} }} th dport {{ {} }}", from.join(","), to.join(","));
        run("nft", &format!("add rule inet blockade input {ports} drop")).map(|()| blockade)
    }
}

impl Drop for Blockade {
    fn drop(&mut self) {
        let _ = run("nft", "delete table inet blockade");
    }
}
