//! `abreast doctor`: checks this host, a node's files and the cluster's addresses, and suggests remedies.

mod files;
mod host;
mod network;

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::options::{ConnectionOptions, node_config};
use super::output::{self, pluralize};

/// Where the Debian package keeps the node's file.
const DEFAULT_CONFIG_FILE: &str = "/etc/abreast/node.toml";

/// The options of `abreast doctor`.
#[derive(Args)]
#[command(
    after_help = "With a node's file, the cluster is checked as that node sees it. Otherwise it is checked as a client \
                  sees it, using the connection options."
)]
pub(super) struct Doctor {
    /// The node's file [default: /etc/abreast/node.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// Whether a check passed. Only a failure makes the command fail.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// The node works, but it is slower than it could be, or will soon stop working.
    Warning,
    Failure,
}

/// The result of one check. `--json` prints these field names.
///
/// Build it with [`ok`](Self::ok), and then call [`warning`](Self::warning) or [`failure`](Self::failure) if the check
/// found a problem.
#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    text: String,
    remedy: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, text: impl ToString) -> Finding {
        Finding { check, verdict: Verdict::Ok, text: text.to_string(), remedy: None }
    }

    fn warning(self, remedy: impl ToString) -> Finding {
        Finding { verdict: Verdict::Warning, remedy: Some(remedy.to_string()), ..self }
    }

    fn failure(self, remedy: impl ToString) -> Finding {
        Finding { verdict: Verdict::Failure, ..self.warning(remedy) }
    }

    fn warning_if(self, condition: bool, remedy: impl ToString) -> Finding {
        if condition { self.warning(remedy) } else { self }
    }
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<()> {
        let path = self.config.or_else(|| Some(PathBuf::from(DEFAULT_CONFIG_FILE)).filter(|path| path.exists()));
        let config = (path.is_some() || self.connection.as_node).then(|| node_config(path.as_deref())).transpose()?;
        let mut findings = host::check();
        match &config {
            Some(config) => {
                findings.extend(files::check_node(config));
                findings.extend(crate::block_on(network::check_as_node(config))?);
            }
            None => {
                findings.extend(
                    self.connection.cert_file.as_deref().map(|path| files::check_expiry(path, "abreast certs issue")),
                );
                findings.extend(crate::block_on(network::check_as_client(&self.connection))?);
            }
        }
        if self.connection.json {
            output::line(json!({"findings": findings}))?;
        } else {
            findings.iter().try_for_each(print)?;
        }
        let failures = findings.iter().filter(|finding| finding.verdict == Verdict::Failure).count();
        anyhow::ensure!(failures == 0, "{} failed", pluralize(failures as u64, "check"));
        Ok(())
    }
}

fn print(Finding { check, verdict, text, remedy }: &Finding) -> std::io::Result<()> {
    let label = match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "WARN",
        Verdict::Failure => "FAIL",
    };
    output::line(format_args!("{label:4}  {:14}  {text}", check.replace('_', " ").replace("io uring", "io_uring")))?;
    remedy.iter().try_for_each(|remedy| output::line(format_args!("{:22}-> {remedy}", "")))
}
