//! The command line.

mod bench;
mod chaos;
mod cluster;
mod configs;
mod consume;
mod demo;
mod dev;
mod events;
mod groups;
mod lines;
mod options;
mod output;
mod produce;
mod topics;
mod verify;

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use abreast_config::NodeConfig;
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// A replicated log broker for Linux.
#[derive(Parser)]
#[command(
    name = "abreast",
    version,
    after_help = "To begin, run `abreast dev`, and in another terminal `abreast topics create --help`."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a cluster on this machine, one process per node
    Dev(dev::Dev),
    /// Freeze a follower and kill the leader under load, and watch how briefly clients wait
    Demo(demo::Demo),
    /// Run one node
    Serve {
        /// The node's TOML file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[arg(long, hide = true)]
        stop_with_parent: bool,
    },
    /// Create, describe, list, alter and delete topics
    Topics(topics::Topics),
    /// Send each line of a file or standard input as a record
    Produce(produce::Produce),
    /// Print a topic's records, one per line
    Consume(consume::Consume),
    /// List, describe, reset and delete consumer groups
    Groups(groups::Groups),
    /// Show and change settings
    Configs(configs::Configs),
    /// Show the nodes, and hold elections
    Cluster(cluster::Cluster),
    /// Show each change of leader and ISR, and its reason
    Events(events::Events),
    /// Compare a topic's replicas by checksum
    Verify(verify::Verify),
    /// Hurt a cluster of its own under load, and check that nothing is lost
    Chaos(chaos::Chaos),
    /// Measure throughput and latency
    Bench(bench::Bench),
    /// Print the reference of all settings
    Settings,
}

pub fn main() -> ExitCode {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    options::put_action_first(&mut words, "topics", topics::ACTIONS);
    options::put_action_first(&mut words, "groups", groups::ACTIONS);
    match run(Arguments::parse_from(words).command) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever was reading has seen enough, as `head` does.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}{}", output::remedy(&error));
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve { config, stop_with_parent } => {
            if stop_with_parent {
                nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGTERM)?;
            }
            start_logging();
            crate::node::serve(NodeConfig::load(&config)?)
        }
        Command::Settings => Ok(std::io::stdout().write_all(abreast_config::reference_page().as_bytes())?),
        Command::Dev(command) => block_on(command.run()),
        Command::Demo(command) => block_on(command.run()),
        Command::Topics(command) => block_on(command.run()),
        Command::Produce(command) => block_on(command.run()),
        Command::Consume(command) => block_on(command.run()),
        Command::Groups(command) => block_on(command.run()),
        Command::Configs(command) => block_on(command.run()),
        Command::Cluster(command) => block_on(command.run()),
        Command::Events(command) => block_on(command.run()),
        Command::Verify(command) => block_on(command.run()),
        Command::Chaos(command) => block_on(command.run()),
        Command::Bench(command) => block_on(command.run()),
    }
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A name lookup that is still blocked must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn start_logging() {
    let filter =
        EnvFilter::try_from_env("ABREAST_LOG").unwrap_or_else(|_| EnvFilter::new("error,abreast=info,openraft=off"));
    let format = tracing_subscriber::fmt().with_target(false).with_ansi(std::io::stderr().is_terminal());
    // A log on a full disk must not take the node down with it.
    format.with_env_filter(filter).with_writer(std::io::stderr).log_internal_errors(false).init();
}
