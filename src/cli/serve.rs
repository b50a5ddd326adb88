//! `abreast serve`: loads a node's settings, starts logging, and runs the node.

use std::path::PathBuf;

use abreast_config::{Environment, LogFormat, NodeConfig};
use clap::Args;

/// The environment variables that Abreast uses for something other than a setting, without their `ABREAST_` prefix.
const NON_SETTING_VARIABLES: [&str; 10] = [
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
#[command(after_help = "An environment variable overrides the file: for example, ABREAST_NUM_SHARDS sets num.shards.")]
pub(super) struct Serve {
    /// The node's TOML file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[arg(long, hide = true)]
    stop_with_parent: bool,
}

impl Serve {
    pub fn run(self) -> anyhow::Result<()> {
        if self.stop_with_parent {
            nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGTERM)?;
        }
        let environment = Environment::read(std::env::vars_os())?;
        let config = NodeConfig::load_with(&self.config, &environment)?;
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
    for name in environment.names() {
        tracing::info!("{name} is set by {}", abreast_config::variable_for(name));
    }
    for (variable, nearest) in &environment.unknown {
        if !NON_SETTING_VARIABLES.contains(&variable.trim_start_matches("ABREAST_")) {
            let hint = nearest.as_ref().map_or(String::new(), |nearest| format!("; the nearest is {nearest}"));
            tracing::warn!("the environment variable {variable:?} names no setting, and is ignored{hint}");
        }
    }
}
