//! Options that several commands share.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use abreast_client::{Acks, Client, ClientBuilder, Compression, ErrorKind, Transport};
use abreast_config::NodeConfig;
use abreast_net::quotas::DEFAULT_CLIENT_ID;
use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};

use crate::node::{OwnCertificate, read_pem};

const MAX_PASSWORD_LEN: usize = 1024;
const DEFAULT_TIMEOUT_MILLIS: u32 = 30_000;
const DEFAULT_SERVER: &str = "localhost:9092";

/// The configuration that `abreast serve` would have with this file, or with none, in this environment.
pub(super) fn node_config(file: Option<&Path>) -> anyhow::Result<NodeConfig> {
    Ok(NodeConfig::for_process(file, std::env::vars_os())?.0)
}

/// The options of every command that connects to a cluster.
#[derive(Args)]
#[command(next_help_heading = "Connection and output")]
pub(super) struct ConnectionOptions {
    /// Nodes to contact first. One live node is enough
    #[arg(
        long,
        global = true,
        value_name = "HOST:PORT[,...]",
        env = "ABREAST_BOOTSTRAP_SERVER",
        default_value = DEFAULT_SERVER
    )]
    pub bootstrap_server: String,
    /// The cluster's CA certificate, needed for any address but loopback
    #[arg(long, global = true, value_name = "FILE", env = "ABREAST_CA_FILE")]
    pub ca_file: Option<PathBuf>,
    /// Log in with this client certificate
    #[arg(long, global = true, value_name = "FILE", env = "ABREAST_CERT_FILE")]
    pub cert_file: Option<PathBuf>,
    /// The client certificate's key, if it is not in the same file
    #[arg(long, global = true, value_name = "FILE", env = "ABREAST_KEY_FILE")]
    key_file: Option<PathBuf>,
    /// Log in as this user, with the password in --password-file or in ABREAST_PASSWORD
    #[arg(long, global = true, value_name = "NAME", env = "ABREAST_USERNAME")]
    username: Option<String>,
    /// A file whose first line is the password
    #[arg(long, global = true, value_name = "FILE", env = "ABREAST_PASSWORD_FILE")]
    password_file: Option<PathBuf>,
    /// Use the address and the certificate of the node that this process's environment describes, as in its container
    #[arg(long, global = true, env = "ABREAST_AS_NODE", value_parser = clap::builder::FalseyValueParser::new())]
    pub as_node: bool,
    /// The same for the node that has this file
    #[arg(long, global = true, value_name = "FILE")]
    node_config: Option<PathBuf>,
    /// How to reach the nodes. TCP also works where UDP is blocked, and through a forwarded port
    #[arg(long, global = true, env = "ABREAST_TRANSPORT", default_value = "quic", ignore_case = true)]
    pub transport: TransportOption,
    /// The client id, which chooses a quota, and which descriptions of groups show
    #[arg(long, global = true, value_name = "ID", default_value = DEFAULT_CLIENT_ID)]
    pub client_id: String,
    /// How long to keep trying a request or a record
    #[arg(long, global = true, value_name = "N", default_value_t = DEFAULT_TIMEOUT_MILLIS, value_parser = clap::value_parser!(u32).range(1..))]
    timeout_ms: u32,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl ConnectionOptions {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.into())
    }

    /// For a command whose requests take long, unless `--timeout-ms` was given.
    pub fn raise_timeout(&mut self, timeout: Duration) {
        if self.timeout_ms == DEFAULT_TIMEOUT_MILLIS {
            self.timeout_ms = timeout.as_millis() as u32;
        }
    }

    /// The client's certificate and its key.
    pub fn identity(&self) -> anyhow::Result<Option<(Vec<u8>, Vec<u8>)>> {
        ensure!(self.cert_file.is_some() || self.key_file.is_none(), "--key-file needs --cert-file");
        let read = |path: &PathBuf| Ok((read_pem(path)?, read_pem(self.key_file.as_ref().unwrap_or(path))?));
        self.cert_file.as_ref().map(read).transpose()
    }

    /// Reads the password from a file or the environment. No option takes the password itself, because other users of
    /// the machine can see a process's arguments.
    fn password(&self) -> anyhow::Result<String> {
        let Some(path) = &self.password_file else {
            return std::env::var("ABREAST_PASSWORD")
                .ok()
                .context("--username needs --password-file, or ABREAST_PASSWORD");
        };
        read_password(std::fs::File::open(path).with_context(|| format!("cannot read {path:?}"))?, &format!("{path:?}"))
    }

    /// An address, a CA or a login that is given replaces the node's.
    fn builder_as_node(&self) -> anyhow::Result<ClientBuilder> {
        let config = node_config(self.node_config.as_deref())?;
        let OwnCertificate { authority, certificate, key } = OwnCertificate::read(&config)?;
        let own = config.node.public_address().to_string();
        let server = if self.bootstrap_server == DEFAULT_SERVER { &own } else { &self.bootstrap_server };
        let builder = Client::builder(server).ca_certificate(authority);
        Ok(if self.username.is_some() { builder } else { builder.client_certificate(certificate, key) })
    }

    pub async fn connect(&self) -> anyhow::Result<Client> {
        let builder = if self.as_node || self.node_config.is_some() {
            self.builder_as_node()?
        } else {
            Client::builder(&self.bootstrap_server)
        };
        let mut builder =
            builder.client_id(&self.client_id).transport(self.transport.into()).request_timeout(self.timeout());
        if let Some(path) = &self.ca_file {
            builder = builder.ca_certificate(read_pem(path)?);
        }
        if let Some((certificate, key)) = self.identity()? {
            builder = builder.client_certificate(certificate, key);
        }
        match &self.username {
            Some(_) if self.prefers_certificate() => {}
            Some(user) => builder = builder.password(user, self.password()?),
            None => ensure!(
                self.password_file.is_none() && std::env::var_os("ABREAST_PASSWORD").is_none(),
                "a password, from --password-file, ABREAST_PASSWORD_FILE or ABREAST_PASSWORD, needs --username"
            ),
        }
        builder.connect_timeout(self.timeout().min(Duration::from_secs(5))).connect().await.map_err(|error| {
            let files =
                [("--ca-file", &self.ca_file), ("--cert-file", &self.cert_file), ("--key-file", &self.key_file)];
            let files: Vec<_> =
                files.iter().filter_map(|(flag, path)| Some(format!("{flag} {:?}", path.as_ref()?))).collect();
            match error.kind() {
                ErrorKind::Untrusted if !files.is_empty() => {
                    anyhow::Error::new(error).context(format!("with {}", files.join(", ")))
                }
                _ => error.into(),
            }
        })
    }

    /// Whether the certificate was given as an option and the user name came from the environment. In that case the
    /// client logs in with the certificate.
    fn prefers_certificate(&self) -> bool {
        self.cert_file.is_some()
            && self.cert_file != std::env::var_os("ABREAST_CERT_FILE").map(PathBuf::from)
            && self.username == std::env::var("ABREAST_USERNAME").ok()
    }

    /// Connects, runs `action`, and closes the connections cleanly.
    pub async fn with_client<T>(&self, action: impl AsyncFnOnce(&Client) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let client = self.connect().await?;
        let outcome = action(&client).await;
        client.close().await;
        outcome
    }
}

/// The value of `--transport`.
#[derive(Clone, Copy, ValueEnum)]
pub enum TransportOption {
    // An empty variable counts as unset.
    #[value(alias = "")]
    Quic,
    Tcp,
}

impl From<TransportOption> for Transport {
    fn from(option: TransportOption) -> Transport {
        match option {
            TransportOption::Quic => Transport::Quic,
            TransportOption::Tcp => Transport::Tcp,
        }
    }
}

/// Reads the first line of `source`, and removes its line ending and any byte order mark.
pub(super) fn read_password(source: impl Read, source_name: &str) -> anyhow::Result<String> {
    let mut line = Vec::new();
    BufReader::new(source.take(MAX_PASSWORD_LEN as u64 + 6))
        .read_until(b'\n', &mut line)
        .with_context(|| format!("cannot read {source_name}"))?;
    let line = String::from_utf8(line).ok().filter(|line| !line.contains('\0'));
    let line = line.with_context(|| format!("the password in {source_name} is not UTF-8 text; save it as UTF-8"))?;
    let password = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(
        (1..=MAX_PASSWORD_LEN).contains(&password.len()),
        "the first line of {source_name} must be a password of 1 to {MAX_PASSWORD_LEN} bytes"
    );
    Ok(password.to_owned())
}

/// Moves an action flag such as `--create` in front of the other options. Kafka's tools accept the flag in any
/// position, but clap accepts it only in the first.
pub(super) fn put_action_first(arguments: &mut [OsString], command_name: &str, actions: &[&str]) {
    if let [_, command, options @ ..] = arguments
        && command == command_name
        && let Some(index) = options.iter().position(|argument| actions.iter().any(|action| argument == action))
    {
        options[..=index].rotate_right(1);
    }
}

pub(super) fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().to_owned(), value.to_owned())).ok_or("expected KEY=VALUE")
}

/// The values of `--acks`.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum AcksOption {
    /// Do not wait for a reply
    #[value(name = "0")]
    None,
    /// The leader has written the record
    #[value(name = "1")]
    Leader,
    /// Every in-sync replica has written the record
    #[value(alias = "-1")]
    All,
}

impl From<AcksOption> for Acks {
    fn from(option: AcksOption) -> Acks {
        match option {
            AcksOption::None => Acks::None,
            AcksOption::Leader => Acks::Leader,
            AcksOption::All => Acks::All,
        }
    }
}

/// The values of `--compression`.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum CompressionOption {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

impl From<CompressionOption> for Compression {
    fn from(option: CompressionOption) -> Compression {
        match option {
            CompressionOption::None => Compression::None,
            CompressionOption::Gzip => Compression::Gzip,
            CompressionOption::Snappy => Compression::Snappy,
            CompressionOption::Lz4 => Compression::Lz4,
            CompressionOption::Zstd => Compression::Zstd,
        }
    }
}

/// Returns a future that completes on SIGINT or SIGTERM. After this call, those signals no longer end the process.
pub(super) fn shutdown_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
