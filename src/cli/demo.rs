//! `abreast demo`: freezes a follower and kills the leader of a temporary cluster, and shows how long clients wait.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use abreast_client::{Admin, Client, NewTopic, NodeId};
use anyhow::{Context, ensure};
use clap::Args;

use super::options::shutdown_signal;
use super::output::{self, comma_list};
use crate::chaos::{MaxLatencies, Workload};
use crate::local::{Layout, LocalCluster, Plan, Signal};

const TOPIC: &str = "orders";
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
const ROW_INTERVAL: Duration = Duration::from_millis(250);

/// The options of `abreast demo`.
#[derive(Args)]
pub(super) struct Demo {
    /// A directory to create for the cluster. It is removed afterwards [default: a new temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The first of the 100 ports that the cluster uses
    #[arg(long, default_value_t = 9392)]
    port: u16,
}

impl Demo {
    pub async fn run(self) -> anyhow::Result<()> {
        let interrupted = shutdown_signal()?;
        let directory =
            self.dir.unwrap_or_else(|| std::env::temp_dir().join(format!("abreast-demo-{:08x}", fastrand::u32(..))));
        ensure!(
            !directory.exists(),
            "{directory:?} exists, and the demo would remove it afterwards; give a --dir that does not exist yet"
        );
        // The controller is dedicated, so the stalls that are shown never include a controller election.
        let plan = Plan { nodes: Some(3), dedicated_controllers: Some(1), port: Some(self.port), settings: Vec::new() };
        let mut cluster = LocalCluster::new(Layout::open(&directory, &plan)?, &std::env::current_exe()?);
        let outcome = tokio::select! {
            outcome = run_scenario(&mut cluster) => outcome,
            () = interrupted => Err(anyhow::anyhow!("interrupted")),
        };
        drop(cluster);
        outcome.and(std::fs::remove_dir_all(&directory).with_context(|| format!("cannot remove {directory:?}")))
    }
}

async fn run_scenario(cluster: &mut LocalCluster) -> anyhow::Result<()> {
    output::line(
        "Three nodes and a controller, default settings, replication factor 3, min.insync.replicas=2, acks=all.",
    )?;
    cluster.start_all()?;
    cluster.ready(RECOVERY_TIMEOUT).await?;
    let client = Client::connect(cluster.layout.bootstrap()).await?;
    client.admin().create_topic(NewTopic::new(TOPIC).replication_factor(3).set("min.insync.replicas", 2)).await?;
    let first = client.admin().describe_topic(TOPIC).await?.partitions.remove(0);
    let workload = Workload::start(&client, TOPIC).await?;
    workload.progress().await?;
    let mut timeline = Timeline {
        admin: client.admin(),
        workload: &workload,
        started: Instant::now(),
        next_event: 0,
        leader: first.leader.map(|node| node.0),
        isr: first.isr.iter().map(|node| node.0).collect(),
    };
    output::line("\n   time  leader  ISR     acked  slowest ack")?;
    timeline.show_until(|_| true).await?;

    output::line(">> freezing node 3, a follower (SIGSTOP)")?;
    cluster.signal(NodeId(3), Signal::SIGSTOP);
    let frozen = timeline.show_until(|timeline| !timeline.isr.contains(&3)).await?;
    output::line(">> waking node 3")?;
    cluster.signal(NodeId(3), Signal::SIGCONT);
    timeline.show_until(|timeline| timeline.isr.len() == 3).await?;
    let leader = timeline.leader.context("the partition has no leader")?;
    output::line(format_args!(">> killing node {leader}, the leader (SIGKILL)"))?;
    cluster.kill(&[NodeId(leader)]);
    let killed = timeline.show_until(|timeline| timeline.leader.is_some_and(|new| new != leader)).await?;

    let report = workload.finish(RECOVERY_TIMEOUT).await?;
    output::line("")?;
    let row = |(fault, waits): (&str, MaxLatencies)| {
        [fault.to_owned(), format!("{} ms", waits.ack.as_millis()), format!("{} ms", waits.record.as_millis())]
    };
    output::table(
        ["Fault", "Producer waited", "Consumer waited"],
        [("follower frozen", frozen), ("leader killed", killed)].map(row),
    )?;
    output::line(format_args!(
        "\n{} records acked: {} lost, {} duplicated",
        report.acked, report.lost, report.duplicated
    ))?;
    ensure!(report.is_clean(), "the check of the records failed: {report:?}");
    Ok(())
}

/// Prints the partition's state over time. It learns the leader and the ISR from the controller's events, because any
/// live node can return those without delay.
struct Timeline<'a> {
    admin: Admin,
    workload: &'a Workload,
    started: Instant,
    next_event: u64,
    leader: Option<u32>,
    isr: Vec<u32>,
}

impl Timeline<'_> {
    /// Prints rows until `condition` has been true, with acks arriving, for one second in total. Returns the longest
    /// latencies of that whole time.
    async fn show_until(&mut self, condition: impl Fn(&Self) -> bool) -> anyhow::Result<MaxLatencies> {
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        let mut longest = MaxLatencies::default();
        let mut steady_rows = 0;
        while steady_rows < 4 {
            ensure!(Instant::now() < deadline, "the cluster did not recover in {RECOVERY_TIMEOUT:?}");
            let acked_before = self.workload.acked();
            tokio::time::sleep(ROW_INTERVAL).await;
            self.apply_events().await?;
            let waits = self.workload.take_latencies();
            let acked = self.workload.acked();
            let millis = waits.ack.as_millis() as usize;
            let latency = if acked == acked_before {
                "    waiting".into()
            } else {
                format!("{millis:8} ms  {}", "#".repeat((millis / 10).min(40)))
            };
            let time = self.started.elapsed().as_secs_f64();
            let leader = comma_list(self.leader);
            output::line(
                format!("{time:5.1} s  {leader:6}  {:5}  {acked:6}  {latency}", comma_list(&self.isr)).trim_end(),
            )?;
            longest = longest.max(waits);
            steady_rows += u32::from(condition(self) && acked > acked_before);
        }
        Ok(longest)
    }

    async fn apply_events(&mut self) -> anyhow::Result<()> {
        let page = self.admin.events(Some(TOPIC), self.next_event, Duration::ZERO).await?;
        self.next_event = page.next;
        for event in page.events {
            output::line(format_args!("   {}", event.text))?;
            let node = event.node.unwrap_or_default().0;
            match event.kind.as_str() {
                "isr_leave" => self.isr.retain(|&member| member != node),
                "isr_join" => self.isr.push(node),
                "leader" => {
                    self.leader = Some(node);
                    self.isr.push(node);
                }
                "offline" => self.leader = None,
                _ => {}
            }
            self.isr.sort_unstable();
            self.isr.dedup();
        }
        Ok(())
    }
}
