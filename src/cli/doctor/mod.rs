//! `abreast doctor`

mod files;
mod host;
mod network;

use std::path::{Path, PathBuf};

use abreast_config::{Environment, NodeConfig};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::options::Connection;
use super::output::{self, counted};

/// Where the Debian package keeps it.
const USUAL_CONFIG: &str = "/etc/abreast/node.toml";

#[derive(Args)]
#[command(
    after_help = "With a node's file, it looks at the cluster as that node. Without, it looks as a client, by the options below."
)]
pub(super) struct Doctor {
    /// The node's TOML file [default: /etc/abreast/node.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// It works, but not as well as it could, or not for long.
    Warning,
    Failure,
}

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

    fn warning_if(self, is_amiss: bool, remedy: impl ToString) -> Finding {
        if is_amiss { self.warning(remedy) } else { self }
    }
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<()> {
        let path = self.config.or_else(|| Some(PathBuf::from(USUAL_CONFIG)).filter(|path| path.exists()));
        let load = |path: &Path| NodeConfig::load_with(path, &Environment::read(std::env::vars_os())?);
        let config = path.as_deref().map(load).transpose()?;
        let mut findings = host::check();
        match &config {
            Some(NodeConfig { node, .. }) => {
                findings.extend(files::of_node(node));
                findings.extend(crate::block_on(network::as_node(node))?);
            }
            None => {
                findings.extend(
                    self.connection.cert_file.as_deref().map(|path| files::expiry(path, "abreast certs issue")),
                );
                findings.extend(crate::block_on(network::as_client(&self.connection))?);
            }
        }
        if self.connection.json {
            output::line(json!({"findings": findings}))?;
        } else {
            findings.iter().try_for_each(print)?;
        }
        let failures = findings.iter().filter(|finding| finding.verdict == Verdict::Failure).count();
        anyhow::ensure!(failures == 0, "{} failed", counted(failures as u64, "check"));
        Ok(())
    }
}

fn print(Finding { check, verdict, text, remedy }: &Finding) -> std::io::Result<()> {
    let word = match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "WARN",
        Verdict::Failure => "FAIL",
    };
    output::line(format_args!("{word:4}  {:14}  {text}", check.replace('_', " ").replace("io uring", "io_uring")))?;
    remedy.iter().try_for_each(|remedy| output::line(format_args!("{:22}-> {remedy}", "")))
}
