//! `abreast serve`: loads a node's settings, starts logging, and runs the node.

use std::path::PathBuf;

use abreast_config::{Environment, LogFormat, NodeConfig};
use clap::Args;

/// The environment variables that Abreast uses for something other than a setting, without their `ABREAST_` prefix.
const NON_SETTING_VARIABLES: [&str; 11] = [
    "AS_NODE",
    "TRANSPORT",
    "BOOTSTRAP_SERVER",
    "CA_FILE",
    "CERT_FILE",
    "KEY_FILE",
    "USERNAME",
    "PASSWORD",
    "PASSWORD_FILE",
    "LOG",
    "WITNESS_SYNCS",
];

/// The options of `abreast serve`.
#[derive(Args)]
#[command(
    after_help = "An environment variable overrides the file: for example, ABREAST_NUM_SHARDS sets num.shards.\n\
                        Unless the file is TOML, the variables of Kafka's image count too, such as KAFKA_NODE_ID and CLUSTER_ID.\n\
                        With no file and no variables, the node is a cluster of one on localhost:9092, with its data in ./data."
)]
pub(super) struct Serve {
    /// The node's file, in TOML, or in Kafka's format if its name ends in .properties
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long, hide = true)]
    stop_with_parent: bool,
}

impl Serve {
    pub fn run(self) -> anyhow::Result<()> {
        if self.stop_with_parent {
            nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGTERM)?;
        }
        let (config, environment) = NodeConfig::for_process(self.config.as_deref(), std::env::vars_os())?;
        let format = config.node.log_format;
        super::logging::start(format, config.node.node_id);
        log_environment(&environment);
        match crate::node::serve(config) {
            Err(error) if format == LogFormat::Json => crate::fatal(format_args!("{error:#}")),
            outcome => outcome,
        }
    }
}

fn log_environment(environment: &Environment) {
    for (name, variable) in &environment.own_variables {
        tracing::info!("{name} is set by {variable}");
    }
    for (variable, nearest) in &environment.unknown {
        if !NON_SETTING_VARIABLES.contains(&variable.trim_start_matches("ABREAST_")) {
            let hint = nearest.as_ref().map_or(String::new(), |nearest| format!("; the nearest is {nearest}"));
            tracing::warn!("the environment variable {variable:?} names no setting, and is ignored{hint}");
        }
    }
}
