//! The command line that all three load generators take, and the result that they give.

use anyhow::Context;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Client {
    Native,
    Java,
    Librdkafka,
}

/// A way to put a load on a system.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Way {
    pub client: Client,
    /// Kafka serves one request of a connection at a time, so a single producer may not reach its peak.
    pub several: bool,
}

impl Way {
    pub fn alone(clients: &[Client]) -> Vec<Way> {
        clients.iter().map(|&client| Way { client, several: false }).collect()
    }

    pub fn alone_and_several(clients: &[Client]) -> Vec<Way> {
        clients.iter().flat_map(|&client| [false, true].map(|several| Way { client, several })).collect()
    }

    fn producers(self) -> u32 {
        if self.several { crate::host::cores().max(4) as u32 } else { 1 }
    }

    pub fn flat_out(self, seconds: u32) -> Load {
        Load { producers: self.producers(), ..Load::flat_out(seconds) }
    }
}

impl std::fmt::Display for Way {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self.client {
            Client::Native => "native",
            Client::Java => "Java",
            Client::Librdkafka => "librdkafka",
        })?;
        if self.several { write!(f, " x {}", self.producers()) } else { Ok(()) }
    }
}

/// For Kafka's clients, whose own defaults are slower. The native client keeps its own.
#[derive(Clone, Copy)]
pub struct Batching {
    pub batch_bytes: u32,
    pub linger_ms: u32,
    pub memory_bytes: u32,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub mode: &'static str,
    pub record_size: u32,
    pub keyed: bool,
    pub producers: u32,
    pub acks: &'static str,
    /// Records a second, or else flat out.
    pub rate: Option<u64>,
    pub warmup: u32,
    pub seconds: u32,
    /// Instead of a time.
    pub records: Option<u64>,
    pub batching: Batching,
    /// Whether the native client takes `batching` too.
    pub batching_for_all: bool,
    /// The Java client keeps its own settings, except for the memory in `batching`.
    pub defaults: bool,
}

impl Load {
    pub fn flat_out(seconds: u32) -> Load {
        Load {
            mode: "produce",
            record_size: 1024,
            keyed: false,
            producers: 1,
            acks: "all",
            rate: None,
            warmup: 1,
            seconds,
            records: None,
            batching: Batching { batch_bytes: 1_000_000, linger_ms: 10, memory_bytes: 64 << 20 },
            batching_for_all: false,
            defaults: false,
        }
    }

    pub fn small(seconds: u32) -> Load {
        Load {
            record_size: 100,
            keyed: true,
            producers: 20,
            warmup: 2,
            batching: Batching { batch_bytes: 32 << 10, linger_ms: 100, memory_bytes: 8 << 20 },
            batching_for_all: true,
            ..Load::flat_out(seconds)
        }
    }

    /// The Java producer as it comes.
    pub fn with_defaults(seconds: u32) -> Load {
        let flat_out = Load::flat_out(seconds);
        Load { defaults: true, batching: Batching { memory_bytes: 32 << 20, ..flat_out.batching }, ..flat_out }
    }

    /// One JVM holds all these producers, so each has less memory than it would by default.
    pub fn many_with_defaults(seconds: u32) -> Load {
        let small = Load::small(seconds);
        Load { producers: 100, defaults: true, batching: Batching { memory_bytes: 4 << 20, ..small.batching }, ..small }
    }

    pub fn steady(rate: u64, seconds: u32) -> Load {
        let batching = Batching { batch_bytes: 256 << 10, linger_ms: 1, memory_bytes: 64 << 20 };
        Load { rate: Some(rate), batching, ..Load::flat_out(seconds) }
    }

    pub fn end_to_end(rate: u64, seconds: u32) -> Load {
        Load { mode: "e2e", warmup: 2, ..Load::steady(rate, seconds) }
    }

    pub fn records(count: u64) -> Load {
        Load { records: Some(count), ..Load::flat_out(0) }
    }

    pub fn consume() -> Load {
        Load { mode: "consume", ..Load::flat_out(0) }
    }

    pub fn words(&self, client: Client) -> Vec<String> {
        let Load { mode, record_size, producers, acks, warmup, seconds, .. } = self;
        let mut line = format!("{mode} --timeout-ms 120000");
        line.extend(self.defaults.then_some(" --defaults"));
        if *mode != "consume" {
            line += &format!(" --record-size {record_size} --producers {producers} --acks {acks}");
            line +=
                &self.records.map_or(format!(" --warmup {warmup} --duration {seconds}"), |n| format!(" --records {n}"));
            line.extend(self.rate.map(|rate| format!(" --rate {rate}")));
            line.extend(self.keyed.then_some(" --keyed"));
            if self.batching_for_all || client != Client::Native {
                let Batching { batch_bytes, linger_ms, memory_bytes } = self.batching;
                line += &format!(" --batch-bytes {batch_bytes} --linger-ms {linger_ms} --memory-bytes {memory_bytes}");
            }
        }
        line.split(' ').map(String::from).collect()
    }
}

/// All but `sent` are of the measured period.
#[derive(Clone, Copy, Deserialize)]
pub struct Outcome {
    pub sent: u64,
    pub records: u64,
    pub bytes: u64,
    pub seconds: f64,
    latency_ms: Option<Latency>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Latency {
    pub p99: f64,
    pub max: f64,
}

impl Outcome {
    pub fn mb_per_second(&self) -> f64 {
        self.bytes as f64 / 1e6 / self.seconds
    }

    pub fn records_per_second(&self) -> f64 {
        self.records as f64 / self.seconds
    }

    pub fn latency(&self) -> anyhow::Result<Latency> {
        self.latency_ms.context("the load gave no latency")
    }
}
