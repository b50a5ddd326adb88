//! What a slow or dead node costs clients, and that a healthy one is left alone. Three nodes that are also the
//! controller voters, default settings, replication factor 3 and `min.insync.replicas=2`.

mod cluster;
mod faults;
mod kafka_clients;
#[path = "../../tests/support/line.rs"]
mod line;
mod neighbours;
mod quotas;
mod steady;

use abreast::block_on;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(bin_name = "cargo bench --bench stalls --")]
struct Arguments {
    /// The default is `faults`
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(Subcommand)]
enum Part {
    /// The longest wait when a node is frozen, killed or stopped
    Faults(faults::Options),
    /// Latency before and after a follower becomes a steady second late. Needs unshare and ip
    Late,
    /// Evictions and elections under full load, with no fault
    FlatOut(steady::FlatOutOptions),
    /// One client's p99, while another tries to write ten times its quota
    Quotas,
}

fn main() -> anyhow::Result<()> {
    let part = Arguments::parse_from(std::env::args().filter(|word| word != "--bench")).part;
    match part.unwrap_or_else(|| Part::Faults(faults::Options::parse_from(["faults"]))) {
        Part::Faults(options) => faults::run(&options),
        Part::Late => block_on(steady::late_follower()),
        Part::Quotas => block_on(quotas::neighbour_over_quota()),
        Part::FlatOut(options) => block_on(steady::flat_out(options)),
    }
}
