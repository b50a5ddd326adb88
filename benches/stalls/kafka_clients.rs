//! A steady load from one of Kafka's producers with its default settings. The programs are `versus_kafka`'s.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
/// The load measures from its start plus this time.
pub const WARM_UP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Client {
    Native,
    Java,
    Librdkafka,
}

fn tools() -> PathBuf {
    std::env::var_os("KAFKA_TOOLS_DIR").unwrap_or(format!("{REPOSITORY}/target/kafka").into()).into()
}

/// Installs the clients, and builds the programs.
pub fn build() -> anyhow::Result<()> {
    let status = Command::new(format!("{REPOSITORY}/benches/versus_kafka/generators/build")).status()?;
    ensure!(status.success(), "cannot build the load generators");
    Ok(())
}

/// A running producer. It ends by itself.
pub struct KafkaLoad(Child);

impl KafkaLoad {
    /// Sends keyed records to topic `t`, for `WARM_UP` and then for `duration`.
    pub fn start(client: Client, bootstrap: &str, duration: Duration) -> anyhow::Result<KafkaLoad> {
        let line = format!(
            "produce --defaults --topic t --keyed --rate 1000 --record-size 200 --memory-bytes 33554432 \
             --bootstrap-server {bootstrap} --warmup {} --duration {}",
            WARM_UP.as_secs(),
            duration.as_secs()
        );
        let mut command =
            Command::new(if client == Client::Java { "java".into() } else { tools().join("generators/load") });
        if client == Client::Java {
            command.arg("-cp").arg(format!("{0}/jars/*:{0}/generators", tools().display()));
            // The optimising compiler would take one of the cores for the whole of so short a run.
            command.args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-XX:TieredStopAtLevel=1", "Main"]);
        } else {
            command.args(line.split(' '));
        }
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        writeln!(child.stdin.take().context("there is no pipe")?, "{}", line.replace(' ', "\t"))?;
        Ok(KafkaLoad(child))
    }

    /// The longest wait for an ack. Fails if a record was not delivered.
    pub async fn finish(self) -> anyhow::Result<Duration> {
        let output = tokio::task::spawn_blocking(|| self.0.wait_with_output()).await??;
        let result: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let failure = || format!("the load failed: {result} {}", String::from_utf8_lossy(&output.stderr));
        Ok(Duration::from_secs_f64(result["latency_ms"]["max"].as_f64().with_context(failure)? / 1000.0))
    }
}
