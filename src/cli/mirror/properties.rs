//! Reads how to reach the source from a Kafka client's file. Settings that are not about that are ignored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use abreast_config::{Address, SaslMechanism, jaas_options, read_properties};
use abreast_net::keystore;
use anyhow::{Context, bail, ensure};
use clap::Args;
use regex_lite::Regex;

use crate::metadata::{SourceAccess, SourceLogin, SourceTls};
use crate::node::read_pem;

/// The options that say how to reach the source.
#[derive(Args)]
pub(super) struct SourceOptions {
    /// Some brokers of the source, which is a Kafka or Abreast cluster
    #[arg(long, value_name = "HOST:PORT[,...]", value_delimiter = ',', required = true)]
    source: Vec<String>,
    /// A Kafka client's properties, with TLS and the login for the source
    #[arg(long, value_name = "FILE")]
    source_config: Option<PathBuf>,
}

impl SourceOptions {
    pub fn access(&self) -> anyhow::Result<SourceAccess> {
        let address = |server: &String| {
            server.parse::<Address>().ok().with_context(|| format!("--source has {server:?}, which is not HOST:PORT"))
        };
        let servers =
            self.source.iter().map(|server| Ok(address(server)?.to_string())).collect::<anyhow::Result<_>>()?;
        let Some(path) = &self.source_config else { return Ok(SourceAccess { servers, ..SourceAccess::default() }) };
        Properties(read_properties(path)?).access(servers).with_context(|| format!("in {path:?}"))
    }
}

/// A client's settings, in the spelling of Java or of librdkafka.
struct Properties(BTreeMap<String, String>);

impl Properties {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn access(&self, servers: Vec<String>) -> anyhow::Result<SourceAccess> {
        let protocol = self.get("security.protocol").unwrap_or("PLAINTEXT").to_ascii_uppercase();
        ensure!(
            ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"].contains(&&*protocol),
            "security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
        );
        ensure!(
            self.get("security.protocol").is_some()
                || !self.0.keys().any(|name| name.starts_with("sasl.") || name.starts_with("ssl.")),
            "there are settings of SASL or SSL, but no security.protocol"
        );
        let tls = protocol.ends_with("SSL").then(|| self.tls()).transpose()?;
        Ok(SourceAccess { servers, tls, login: protocol.starts_with("SASL").then(|| self.login()).transpose()? })
    }

    fn login(&self) -> anyhow::Result<SourceLogin> {
        let mechanism = self
            .get("sasl.mechanism")
            .or(self.get("sasl.mechanisms"))
            .and_then(|name| name.parse::<SaslMechanism>().ok());
        let mechanism = mechanism.filter(|&mechanism| mechanism != SaslMechanism::OAuthBearer);
        let mechanism =
            mechanism.context("sasl.mechanism must be PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")?.name().into();
        let entry = self.get("sasl.jaas.config").unwrap_or_default();
        ensure!(
            !entry.contains('\\'),
            "sasl.jaas.config has a backslash; give the login in sasl.username and sasl.password"
        );
        let options = jaas_options(entry);
        let find = |name: &str| {
            let value = options.get(name).map(String::as_str).or(self.get(&format!("sasl.{name}")));
            value
                .map(String::from)
                .with_context(|| format!("the login has no {name}, in sasl.jaas.config or in sasl.{name}"))
        };
        Ok(SourceLogin { mechanism, user: find("username")?, password: find("password")? })
    }

    /// A keystore or a truststore in PEM. `convert` reads one in PKCS #12.
    fn store(
        &self,
        kind: &str,
        convert: fn(&[u8], &str) -> Result<Vec<u8>, abreast_net::tls::TlsError>,
    ) -> anyhow::Result<Option<Vec<u8>>> {
        let Some(path) = self.get(&format!("ssl.{kind}.location")) else { return Ok(None) };
        let bytes = read_pem(Path::new(path))?;
        if self.get(&format!("ssl.{kind}.type")).is_some_and(|format| format.eq_ignore_ascii_case("PEM")) {
            return Ok(Some(bytes));
        }
        let password = self.get(&format!("ssl.{kind}.password")).unwrap_or_default();
        Ok(Some(
            convert(&bytes, password)
                .with_context(|| format!("for a PEM file at {path:?}, set ssl.{kind}.type=PEM"))?,
        ))
    }

    /// Joins the PEM of those of the settings that are set. One that ends in `location` names a file.
    fn pem(&self, store: Option<Vec<u8>>, names: &[&str]) -> anyhow::Result<Option<String>> {
        let mut parts = Vec::from_iter(store);
        for (name, value) in names.iter().filter_map(|&name| Some((name, self.get(name)?))) {
            parts.push(match name.ends_with("location") {
                true => read_pem(Path::new(value))?,
                // A value in a properties file has lost its line breaks.
                false => Regex::new("-----(BEGIN|END) [A-Z ]+-----")?.replace_all(value, "\n$0\n").as_bytes().to_vec(),
            });
        }
        let Ok(text) = String::from_utf8(parts.join(&b'\n')) else { bail!("a certificate or a key is not in PEM") };
        Ok(Some(text.replace('\u{feff}', "")).filter(|text| !text.is_empty()))
    }

    fn tls(&self) -> anyhow::Result<SourceTls> {
        let identity =
            ["ssl.keystore.certificate.chain", "ssl.keystore.key", "ssl.certificate.location", "ssl.key.location"];
        Ok(SourceTls {
            authorities: self.pem(
                self.store("truststore", keystore::authorities_as_pem)?,
                &["ssl.truststore.certificates", "ssl.ca.location"],
            )?,
            identity: self.pem(self.store("keystore", keystore::identity_as_pem)?, &identity)?,
        })
    }
}
