//! `abreast chaos`: runs the chaos test on a temporary cluster, and prints its report.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use serde_json::json;

use super::options::{parse_key_value, shutdown_signal};
use super::output::{self, note};
use crate::chaos::{self, ChaosOptions, ChaosReport, HistoryReport, TransferReport};
use crate::local::{Layout, LocalCluster, Plan};

/// The options of `abreast chaos`.
#[derive(Args)]
pub(super) struct Chaos {
    /// How long to run. The run continues past this time until every kind of fault has taken effect
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    duration: u32,
    /// How many nodes to run
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(3..=10))]
    nodes: u32,
    /// Use flush.messages=1, and also cut the power of all nodes at once
    #[arg(long)]
    sync: bool,
    /// The seed that decides the faults and their order. The default is a random seed
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// A directory to create for the cluster, on the disk to be tested. It is removed if the run passes
    #[arg(long, default_value = "abreast-chaos")]
    dir: PathBuf,
    /// The first of the 100 ports that the cluster uses
    #[arg(long, default_value_t = 9492)]
    port: u16,
    /// A setting for every node
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    settings: Vec<(String, String)>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Chaos {
    pub async fn run(self) -> anyhow::Result<()> {
        let interrupted = shutdown_signal()?;
        let directory = &self.dir;
        ensure!(
            !directory.exists(),
            "{directory:?} exists, and this command wipes disks; give a --dir that does not exist yet"
        );
        let plan = Plan {
            nodes: Some(self.nodes),
            dedicated_controllers: None,
            port: Some(self.port),
            settings: self.settings,
        };
        let mut cluster = LocalCluster::new(Layout::open(directory, &plan)?, &std::env::current_exe()?);
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let options = ChaosOptions { duration: Duration::from_secs(self.duration.into()), seed, sync: self.sync };
        note(format_args!(
            "{} nodes, replication factor 3, min.insync.replicas=2, seed {seed}\nThe run lasts until every kind of fault has taken effect.",
            self.nodes
        ));
        let report = tokio::select! {
            report = chaos::run(&mut cluster, &options, note) => report,
            () = interrupted => Err(anyhow::anyhow!("interrupted")),
        };
        drop(cluster);
        let failure_message = || format!("the run failed, and its logs and data are kept in {directory:?}");
        let report = report.with_context(failure_message)?;
        print_report(&report, seed, self.json)?;
        ensure!(report.has_passed(), failure_message());
        std::fs::remove_dir_all(directory).with_context(|| format!("cannot remove {directory:?}"))
    }
}

fn print_report(report: &ChaosReport, seed: u64, json: bool) -> std::io::Result<()> {
    let ChaosReport { faults, discarded_bytes, isr_departures, records, transfers } = report;
    if json {
        let faults: serde_json::Map<_, _> =
            faults.iter().map(|(fault, count)| (fault.to_string().replace(' ', "_"), json!(count))).collect();
        return output::line(json!({
            "passed": report.has_passed(), "seed": seed, "faults": faults, "discarded_bytes": discarded_bytes, "records": records,
            "departures": isr_departures, "transfers": transfers,
        }));
    }
    output::table(["Fault", "Times"], faults.iter().map(|(fault, count)| [fault.to_string(), count.to_string()]))?;
    let isr_departures = isr_departures.iter().map(|(reason, count)| [reason.clone(), count.to_string()]);
    output::table(["Left an ISR as", "Times"], isr_departures)?;
    let HistoryReport { acked, lost, duplicated, reordered, vanished, skipped, errors } = records;
    let verdict = if report.has_passed() { "Passed" } else { "FAILED" };
    errors.iter().take(5).for_each(note);
    let TransferReport { committed, aborted, balance, lost: lost_transfers, torn, aborted_reads } = transfers;
    output::line(format_args!(
        "{committed} transactions committed and {aborted} aborted: {lost_transfers} lost, {torn} torn, {aborted_reads} aborted but read; the accounts sum to {balance}"
    ))?;
    output::line(format_args!(
        "{verdict}. {acked} records acked: {lost} lost, {duplicated} duplicated, {reordered} reordered, {vanished} vanished, {skipped} skipped"
    ))
}
