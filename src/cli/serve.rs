//! `abreast serve`

use std::io::IsTerminal;
use std::path::PathBuf;

use abreast_config::{Environment, LogFormat, NodeConfig};
use clap::Args;
use tracing_subscriber::EnvFilter;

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
        start_logging(format);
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

fn start_logging(format: LogFormat) {
    let asked = std::env::var("ABREAST_LOG").ok();
    // The parser would take a mistyped level for the name of a module, and log nothing.
    let is_sound = |text: &&str| {
        text.split(',').all(|part| part.contains('=') || part.parse::<tracing::Level>().is_ok() || part == "off")
    };
    let filter = asked.as_deref().filter(is_sound).and_then(|text| EnvFilter::try_new(text).ok());
    let unread = asked.filter(|_| filter.is_none());
    let filter = filter.unwrap_or_else(|| EnvFilter::new("error,abreast=info,openraft=off"));
    // A log on a full disk must not take the node down with it.
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).log_internal_errors(false);
    match format {
        LogFormat::Text => logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).with_current_span(false).with_span_list(false).init(),
    }
    if let Some(text) = unread {
        tracing::warn!("ABREAST_LOG={text:?} is ignored; expected a level, such as debug, or abreast=debug");
    }
}
