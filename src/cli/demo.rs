//! `abreast demo`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use abreast_client::{Admin, Client, NewTopic, NodeId};
use anyhow::{Context, ensure};
use clap::Args;

use super::options::interruption;
use super::output::{self, listed};
use crate::chaos::{Waits, Workload};
use crate::local::{Layout, LocalCluster, Plan, Signal};

const TOPIC: &str = "orders";
const PATIENCE: Duration = Duration::from_secs(60);
const ROW_EVERY: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(super) struct Demo {
    /// A directory to make for the cluster. It is removed afterwards [default: one under the temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The first of the 100 ports that the cluster takes
    #[arg(long, default_value_t = 9392)]
    port: u16,
}

impl Demo {
    pub async fn run(self) -> anyhow::Result<()> {
        let interrupted = interruption()?;
        let directory =
            self.dir.unwrap_or_else(|| std::env::temp_dir().join(format!("abreast-demo-{:08x}", fastrand::u32(..))));
        ensure!(
            !directory.exists(),
            "{directory:?} exists, and is removed afterwards; give a --dir that does not exist yet"
        );
        // With a controller of its own, the stalls shown never include an election of that too.
        let plan = Plan { nodes: Some(3), dedicated_controllers: Some(1), port: Some(self.port), settings: Vec::new() };
        let mut cluster = LocalCluster::new(Layout::open(&directory, &plan)?, &std::env::current_exe()?);
        let outcome = tokio::select! {
            outcome = play(&mut cluster) => outcome,
            () = interrupted => Err(anyhow::anyhow!("interrupted")),
        };
        drop(cluster);
        outcome.and(std::fs::remove_dir_all(&directory).with_context(|| format!("cannot remove {directory:?}")))
    }
}

async fn play(cluster: &mut LocalCluster) -> anyhow::Result<()> {
    output::line(
        "Three nodes and a controller, default settings, replication factor 3, min.insync.replicas=2, acks=all.",
    )?;
    cluster.start_all()?;
    cluster.ready(PATIENCE).await?;
    let client = Client::connect(cluster.layout.bootstrap()).await?;
    client.admin().create_topic(NewTopic::new(TOPIC).replication_factor(3).set("min.insync.replicas", 2)).await?;
    let first = client.admin().describe_topic(TOPIC).await?.partitions.remove(0);
    let workload = Workload::start(&client, TOPIC).await?;
    workload.progress().await?;
    let mut screen = Screen {
        admin: client.admin(),
        workload: &workload,
        began: Instant::now(),
        next_event: 0,
        leader: first.leader.map(|node| node.0),
        isr: first.isr.iter().map(|node| node.0).collect(),
    };
    output::line("\n   time  leader  ISR     acked  slowest ack")?;
    screen.show_until(|_| true).await?;

    output::line(">> freezing node 3, a follower (SIGSTOP)")?;
    cluster.signal(NodeId(3), Signal::SIGSTOP);
    let frozen = screen.show_until(|screen| !screen.isr.contains(&3)).await?;
    output::line(">> waking node 3")?;
    cluster.signal(NodeId(3), Signal::SIGCONT);
    screen.show_until(|screen| screen.isr.len() == 3).await?;
    let leader = screen.leader.context("the partition has no leader")?;
    output::line(format_args!(">> killing node {leader}, the leader (SIGKILL)"))?;
    cluster.kill(&[NodeId(leader)]);
    let killed = screen.show_until(|screen| screen.leader.is_some_and(|new| new != leader)).await?;

    let findings = workload.finish(PATIENCE).await?;
    output::line("")?;
    let row = |(fault, waits): (&str, Waits)| {
        [fault.to_owned(), format!("{} ms", waits.ack.as_millis()), format!("{} ms", waits.record.as_millis())]
    };
    output::table(
        ["Fault", "Producer waited", "Consumer waited"],
        [("follower frozen", frozen), ("leader killed", killed)].map(row),
    )?;
    output::line(format_args!(
        "\n{} records acked: {} lost, {} duplicated",
        findings.acked, findings.lost, findings.duplicated
    ))?;
    ensure!(findings.is_clean(), "the check of the records failed: {findings:?}");
    Ok(())
}

/// It follows the controller's events, which any live node can give at once.
struct Screen<'a> {
    admin: Admin,
    workload: &'a Workload,
    began: Instant,
    next_event: u64,
    leader: Option<u32>,
    isr: Vec<u32>,
}

impl Screen<'_> {
    /// Prints rows until the condition has held for a second of flowing acks. Returns the longest waits meanwhile.
    async fn show_until(&mut self, condition: impl Fn(&Self) -> bool) -> anyhow::Result<Waits> {
        let (deadline, mut longest, mut calm_rows) = (Instant::now() + PATIENCE, Waits::default(), 0);
        while calm_rows < 4 {
            ensure!(Instant::now() < deadline, "the cluster did not recover in {PATIENCE:?}");
            let acked_before = self.workload.acked();
            tokio::time::sleep(ROW_EVERY).await;
            self.catch_up().await?;
            let (waits, acked) = (self.workload.take_waits(), self.workload.acked());
            let millis = waits.ack.as_millis() as usize;
            let latency = if acked == acked_before {
                "    waiting".into()
            } else {
                format!("{millis:8} ms  {}", "#".repeat((millis / 10).min(40)))
            };
            let (time, leader) = (self.began.elapsed().as_secs_f64(), listed(self.leader));
            output::line(
                format!("{time:5.1} s  {leader:6}  {:5}  {acked:6}  {latency}", listed(&self.isr)).trim_end(),
            )?;
            (longest, calm_rows) = (longest.max(waits), calm_rows + u32::from(condition(self) && acked > acked_before));
        }
        Ok(longest)
    }

    async fn catch_up(&mut self) -> anyhow::Result<()> {
        let page = self.admin.events(Some(TOPIC), self.next_event, Duration::ZERO).await?;
        self.next_event = page.next;
        for event in page.events {
            output::line(format_args!("   {}", event.text))?;
            let node = event.node.unwrap_or_default().0;
            match event.kind.as_str() {
                "isr_leave" => self.isr.retain(|&member| member != node),
                "isr_join" => self.isr.push(node),
                "leader" => (self.leader, self.isr) = (Some(node), [&self.isr[..], &[node]].concat()),
                "offline" => self.leader = None,
                _ => {}
            }
            self.isr.sort_unstable();
            self.isr.dedup();
        }
        Ok(())
    }
}
