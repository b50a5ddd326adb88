//! `abreast serve`

use std::path::PathBuf;

use abreast_config::{Environment, LogFormat, NodeConfig};
use clap::Args;

/// Variables that are Abreast's and name no setting, after `ABREAST_`.
const NOT_SETTINGS: [&str; 9] = [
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

#[derive(Args)]
#[command(after_help = "A variable such as ABREAST_NUM_SHARDS takes the place of the file's num.shards.")]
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
        report(&environment);
        match crate::node::serve(config) {
            Err(error) if format == LogFormat::Json => crate::fatal(format_args!("{error:#}")),
            outcome => outcome,
        }
    }
}

fn report(environment: &Environment) {
    for name in environment.names() {
        tracing::info!("{name} is set by {}", abreast_config::variable_for(name));
    }
    for (variable, nearest) in &environment.unknown {
        if !NOT_SETTINGS.contains(&variable.trim_start_matches("ABREAST_")) {
            let hint = nearest.as_ref().map_or(String::new(), |nearest| format!("; the nearest is {nearest}"));
            tracing::warn!("the environment variable {variable:?} names no setting, and is ignored{hint}");
        }
    }
}
