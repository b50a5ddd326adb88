//! The command line: parses the arguments, runs the command, and turns its result into an exit code.

mod acls;
mod backup;
mod bench;
mod certs;
mod chaos;
mod cluster;
mod configs;
mod consume;
mod delete_records;
mod demo;
mod dev;
mod doctor;
mod events;
mod groups;
mod init;
mod lines;
mod logging;
mod mirror;
mod moves;
mod offsets;
mod options;
mod output;
mod produce;
mod quotas;
mod record_format;
mod record_json;
mod recover;
mod serve;
mod status;
mod time;
mod topics;
mod transactions;
mod users;
mod verify;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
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

/// The top-level commands.
#[derive(Subcommand)]
enum Command {
    /// Run a cluster on this machine, one process per node
    Dev(dev::Dev),
    /// Freeze a follower and kill the leader under load, and show how long clients wait
    Demo(demo::Demo),
    /// Write the settings and certificates of a new cluster, or of an added node
    Init(init::Init),
    /// Run one node
    Serve(serve::Serve),
    /// Check this host, a node's files and the cluster's addresses, and say what to change
    Doctor(doctor::Doctor),
    /// Renew, issue and revoke certificates, and replace the CA
    Certs(certs::Certs),
    /// Create, describe, list, alter and delete topics
    Topics(topics::Topics),
    /// Send each line of a file or standard input as a record
    Produce(produce::Produce),
    /// Print a topic's records, one per line
    Consume(consume::Consume),
    /// List, describe, reset and delete consumer groups
    Groups(groups::Groups),
    /// List, describe and abort transactions
    Transactions(transactions::Transactions),
    /// Show and change settings
    Configs(configs::Configs),
    /// Show the cluster's health, move replicas, and change its nodes
    Cluster(cluster::Cluster),
    /// Copy a Kafka or Abreast cluster into this one, with the same offsets
    Mirror(mirror::Mirror),
    /// Set, list and delete users' passwords
    Users(users::Users),
    /// Add, list and remove access control rules (ACLs)
    Acls(acls::Acls),
    /// Limit the bytes, time and connections of users, client ids and addresses
    Quotas(quotas::Quotas),
    /// Show each change of leader and ISR, and its reason
    Events(events::Events),
    /// Compare a topic's replicas by checksum
    Verify(verify::Verify),
    /// Inject faults into a temporary cluster under load, and check that no record is lost
    Chaos(chaos::Chaos),
    /// Measure throughput and latency
    Bench(bench::Bench),
    /// Print the reference of all settings
    Settings,
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a directory
    ManPages {
        /// The directory, which must exist
        directory: std::path::PathBuf,
    },
}

/// The command worked, and has printed that the answer to its question is no. The process exits with code 3.
#[derive(Debug, thiserror::Error)]
#[error("no")]
struct NegativeAnswer;

pub fn main() -> ExitCode {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    options::put_action_first(&mut arguments, "topics", topics::ACTION_FLAGS);
    options::put_action_first(&mut arguments, "groups", groups::ACTION_FLAGS);
    match run(Arguments::parse_from(arguments).command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<NegativeAnswer>() => ExitCode::from(3),
        // The reader of the output closed the pipe, as `head` does. That is not a failure.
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
        Command::Quotas(command) => block_on(command.run()),
        Command::Completions { shell } => {
            // The library panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "abreast", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::ManPages { directory } => clap_mangen::generate_to(Arguments::command(), &directory)
            .with_context(|| format!("cannot write into {directory:?}")),
        Command::Settings => Ok(std::io::stdout().write_all(abreast_config::reference_page().as_bytes())?),
        Command::Dev(command) => block_on(command.run()),
        Command::Demo(command) => block_on(command.run()),
        Command::Topics(command) => block_on(command.run()),
        Command::Produce(command) => block_on(command.run()),
        Command::Consume(command) => block_on(command.run()),
        Command::Groups(command) => block_on(command.run()),
        Command::Transactions(command) => block_on(command.run()),
        Command::Configs(command) => block_on(command.run()),
        Command::Cluster(command) => block_on(command.run()),
        Command::Mirror(command) => block_on(command.run()),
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
