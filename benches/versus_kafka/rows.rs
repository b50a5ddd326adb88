//! What can be measured, and the targets of the comparison.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Name {
    Produce,
    ProduceSmall,
    ProduceSync,
    ProduceKafkaClient,
    Consume,
    #[value(name = "e2e_p99")]
    E2eP99,
    NodeCpu,
    NodeMemory,
    ColdStart,
    FollowerStall,
    LeaderStall,
    Limit,
    OrdinaryNetwork,
    Replicas,
    Partitions,
    Connections,
    LogSize,
    Shards,
    Idle,
    StayingFast,
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.to_possible_value().expect("none is hidden").get_name())
    }
}

/// The group that holds the comparison's figures.
pub const COMPARISON: &str = "comparison";

pub struct Row {
    pub name: Name,
    pub unit: &'static str,
    pub more_is_better: bool,
    /// How many times better than plaintext Kafka it is meant to be.
    pub target: f64,
}

const fn more(name: Name, unit: &'static str, target: f64) -> Row {
    Row { name, unit, more_is_better: true, target }
}

const fn less(name: Name, unit: &'static str, target: f64) -> Row {
    Row { name, unit, more_is_better: false, target }
}

pub static ROWS: [Row; 11] = [
    more(Name::Produce, "MB/s", 2.0),
    more(Name::ProduceSmall, "records/s", 2.0),
    more(Name::ProduceSync, "MB/s", 2.0),
    more(Name::ProduceKafkaClient, "MB/s", 1.3),
    more(Name::Consume, "MB/s", 1.2),
    less(Name::E2eP99, "ms", 3.0),
    less(Name::NodeCpu, "s/GiB", 2.0),
    less(Name::NodeMemory, "MiB", 8.0),
    less(Name::ColdStart, "ms", 10.0),
    less(Name::FollowerStall, "ms", 20.0),
    less(Name::LeaderStall, "ms", 8.0),
];

impl Row {
    pub fn named(name: Name) -> &'static Row {
        ROWS.iter().find(|row| row.name == name).expect("it is a row of the comparison")
    }

    /// How many times better `ours` is. Below 1 it is worse.
    pub fn advantage(&self, ours: f64, theirs: f64) -> f64 {
        if self.more_is_better { ours / theirs } else { theirs / ours }
    }
}
