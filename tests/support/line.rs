//! A slow, lossy line for chosen packets within this host, in a network namespace of this process's own. They are routed out
//! of a TUN device, held, and written back in. That needs no netem in the kernel.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use abreast::local::LocalCluster;
use abreast_client::NodeId;
use anyhow::{Context, ensure};

/// Set in the environment of a process that has a network namespace of its own.
pub const INSIDE: &str = "ABREAST_IN_NAMESPACES";
/// An address of this host that a node does not take for loopback, so it sends to it as on a real network. It is reserved
/// for documentation, and exists while a [`Line`] does.
pub const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const DEVICE: &str = "line0";
const MTU: usize = 1500;
const PACKETS_ON_THE_LINE: usize = 100_000;

pub fn ip(line: &str) -> anyhow::Result<()> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let status = Command::new("ip").env("PATH", path).args(line.split(' ')).status().context("cannot run ip")?;
    ensure!(status.success(), "`ip {line}` failed");
    Ok(())
}

#[allow(unsafe_code)]
fn open_device() -> anyhow::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as i16).to_ne_bytes());
    // SAFETY: the descriptor is open, and the kernel reads and writes one `ifreq`, which is the buffer's size.
    let outcome = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    ensure!(outcome == 0, "cannot make a TUN device: {}", std::io::Error::last_os_error());
    Ok(device)
}

pub struct Line(());

impl Line {
    /// `loss` is the share of packets to drop. No packet takes the line until it is diverted.
    pub fn open(delay: Duration, loss: f64) -> anyhow::Result<Line> {
        ensure!(std::env::var_os(INSIDE).is_some(), "this changes routes, and needs a namespace of its own");
        let mut incoming = open_device()?;
        let mut outgoing = incoming.try_clone()?;
        for (setting, value) in [("route_localnet", "1"), ("accept_local", "1"), ("rp_filter", "0")] {
            for device in ["all", DEVICE] {
                std::fs::write(format!("/proc/sys/net/ipv4/conf/{device}/{setting}"), value)?;
            }
        }
        ip(&format!("link set {DEVICE} mtu {MTU} txqueuelen 10000 up"))?;
        ip(&format!("address add {HOST}/32 dev lo"))?;
        for host in [Ipv4Addr::LOCALHOST, HOST] {
            ip(&format!("route add {host} dev {DEVICE} src {host} table 100"))?;
        }
        ip(&format!("rule add pref 10 iif {DEVICE} lookup local"))?;
        ip("rule add pref 30 lookup local")?;
        ip("rule del pref 0")?;

        let (line, far_end) = mpsc::sync_channel::<(Instant, Vec<u8>)>(PACKETS_ON_THE_LINE);
        std::thread::spawn(move || {
            let mut packet = [0; MTU];
            while let Ok(len) = incoming.read(&mut packet) {
                if fastrand::f64() >= loss {
                    let _ = line.try_send((Instant::now() + delay, packet[..len].to_vec()));
                }
            }
        });
        std::thread::spawn(move || {
            for (due, packet) in far_end {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = outgoing.write(&packet);
            }
        });
        Ok(Line(()))
    }

    /// Sends the UDP and TCP packets that match over the line. `selector` is as for `ip rule`, such as `dport 9092`.
    pub fn divert(&self, selector: &str) -> anyhow::Result<()> {
        ["udp", "tcp"].iter().try_for_each(|it| ip(&format!("rule add pref 20 ipproto {it} {selector} lookup 100")))
    }

    /// Diverts what a leader's shards send to a follower, and none of the follower's heartbeats.
    pub fn divert_replication(&self, nodes: &LocalCluster, leader: NodeId, follower: NodeId) -> anyhow::Result<()> {
        let leader = nodes.layout.settings(leader).context("there is no such node")?;
        let further = leader.shard_port.map_or(0..0, |base| base..base + leader.shards.unwrap_or(1) as u16 - 1);
        for from in further.chain([leader.listener().port]) {
            ports_of(nodes, follower)?.iter().try_for_each(|to| self.divert(&format!("sport {from} dport {to}")))?;
        }
        Ok(())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let _ = ip("rule flush table 100").and_then(|()| ip("rule add pref 0 lookup local"));
        let _ = ["rule del pref 10", "rule del pref 30", &format!("link del {DEVICE}")].map(ip);
        let _ = ip(&format!("address del {HOST}/32 dev lo"));
    }
}

/// Every UDP and TCP port that a node holds, for connections both in and out.
pub fn ports_of(nodes: &LocalCluster, node: NodeId) -> anyhow::Result<Vec<u16>> {
    let pid = nodes.pid(node).context("the node is not running")?;
    let open = std::fs::read_dir(format!("/proc/{pid}/fd"))?;
    let sockets: Vec<_> = open.flatten().filter_map(|entry| entry.path().read_link().ok()).collect();
    let table = std::fs::read_to_string("/proc/self/net/udp")? + &std::fs::read_to_string("/proc/self/net/tcp")?;
    let own_port = |row: &str| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let port = u16::from_str_radix(fields.get(1)?.split_once(':')?.1, 16).ok()?;
        sockets.contains(&format!("socket:[{}]", fields.get(9)?).into()).then_some(port)
    };
    Ok(table.lines().filter_map(own_port).collect::<std::collections::BTreeSet<_>>().into_iter().collect())
}
