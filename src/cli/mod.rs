//! The command line.

mod acls;
mod bench;
mod certs;
mod chaos;
mod cluster;
mod configs;
mod consume;
mod demo;
mod dev;
mod doctor;
mod events;
mod groups;
mod init;
mod lines;
mod logging;
mod moves;
mod offsets;
mod options;
mod output;
mod produce;
mod serve;
mod status;
mod topics;
mod users;
mod verify;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::block_on;

/// A replicated log broker for Linux.
#[derive(Parser)]
#[command(
    name = "abreast",
    version,
    after_help = "To try it, run `abreast dev`, and in another terminal `abreast topics create --help`.\n\
                  To set up hosts of your own, begin with `abreast init --help`."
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
    /// Write the settings and certificates of a cluster, or of a further node
    Init(init::Init),
    /// Run one node
    Serve(serve::Serve),
    /// Check this host, a node's files and the cluster's addresses, and say what to change
    Doctor(doctor::Doctor),
    /// Renew the nodes' certificates, and issue them to clients
    Certs(certs::Certs),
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
    /// Show how the cluster is, move replicas, and change its nodes
    Cluster(cluster::Cluster),
    /// Set, list and delete users' passwords
    Users(users::Users),
    /// Add, list and remove the rules of who may do what
    Acls(acls::Acls),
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
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

/// The answer to a question is no, and that has been printed. It is not a failure of the command.
#[derive(Debug, thiserror::Error)]
#[error("no")]
struct No;

pub fn main() -> ExitCode {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    options::put_action_first(&mut words, "topics", topics::ACTIONS);
    options::put_action_first(&mut words, "groups", groups::ACTIONS);
    match run(Arguments::parse_from(words).command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<No>() => ExitCode::from(3),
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
        Command::Init(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Certs(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Users(command) => block_on(command.run()),
        Command::Acls(command) => block_on(command.run()),
        Command::Completions { shell } => {
            // The library panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "abreast", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_of_a_command_clash() {
        Arguments::command().debug_assert();
    }
}
