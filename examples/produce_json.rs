//! Writes records with keys, headers and timestamps, given as the JSON lines that `abreast consume --json` prints.
//!
//! ```sh
//! echo '{"key": "table 4", "value": "two coffees", "headers": [{"name": "waiter", "value": "Ann"}]}' |
//!     cargo run --example produce_json -- localhost:9092 orders zstd
//! ```

use std::time::{Duration, SystemTime};

use abreast_client::{Client, Compression, Header, Record};
use anyhow::bail;
use serde::Deserialize;

#[derive(Deserialize)]
struct Line {
    key: Option<String>,
    value: Option<String>,
    #[serde(default)]
    headers: Vec<LineHeader>,
    /// Unix milliseconds.
    timestamp: Option<u64>,
}

#[derive(Deserialize)]
struct LineHeader {
    name: String,
    value: Option<String>,
}

impl From<Line> for Record {
    fn from(line: Line) -> Record {
        let headers = line.headers.into_iter().map(|header| Header::new(header.name, header.value.map(Into::into)));
        let mut record = line.value.map_or_else(Record::null, Record::new).headers(headers);
        if let Some(key) = line.key {
            record = record.key(key);
        }
        if let Some(millis) = line.timestamp {
            record = record.timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(millis));
        }
        record
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [bootstrap, topic, codec] = arguments.as_slice() else {
        bail!("usage: produce_json HOST:PORT TOPIC none|gzip|snappy|lz4|zstd");
    };
    let compression = match codec.as_str() {
        "none" => Compression::None,
        "gzip" => Compression::Gzip,
        "snappy" => Compression::Snappy,
        "lz4" => Compression::Lz4,
        "zstd" => Compression::Zstd,
        _ => bail!("there is no codec called {codec}"),
    };
    // Reading blocks the thread, so it is done before the client has any work.
    let lines: Vec<Line> =
        serde_json::Deserializer::from_reader(std::io::stdin()).into_iter().collect::<Result<_, _>>()?;

    let client = Client::connect(bootstrap).await?;
    let producer = client.producer().compression(compression).build();
    let mut deliveries = Vec::new();
    for line in lines {
        deliveries.push(producer.send(topic, line.into()).await?);
    }
    for delivery in deliveries {
        delivery.await?;
    }
    client.close().await;
    Ok(())
}
