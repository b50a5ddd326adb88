//! What can be measured, and the tables that compare the systems.

use clap::ValueEnum;

use crate::network::Network;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Name {
    JavaDefault,
    JavaDefaultCpu,
    #[value(name = "java_steady_p99")]
    JavaSteadyP99,
    JavaSteadyCpu,
    JavaLarge,
    JavaLargeCpu,
    JavaConsume,
    JavaConsumeCpu,
    JavaMany,
    JavaManyCpu,
    OwnClient,
    OwnClientCpu,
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
    SlowFollowerStall,
    LeaderStall,
    OrdinaryNetwork,
    JumboFrames,
    Loopback,
    Limit,
    Replicas,
    Partitions,
    Connections,
    LogSize,
    Shards,
    Idle,
    StayingFast,
    Transactions,
    TransactionalIds,
    FetchSessions,
    Mirror,
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.to_possible_value().expect("none is hidden").get_name())
    }
}

pub struct Row {
    pub name: Name,
    pub unit: &'static str,
    pub more_is_better: bool,
}

impl Row {
    /// How many times better `ours` is. Below 1 it is worse.
    pub fn advantage(&self, ours: f64, theirs: f64) -> f64 {
        if self.more_is_better { ours / theirs } else { theirs / ours }
    }
}

const fn more(name: Name, unit: &'static str) -> Row {
    Row { name, unit, more_is_better: true }
}

const fn less(name: Name, unit: &'static str) -> Row {
    Row { name, unit, more_is_better: false }
}

/// A comparison of the systems on one kind of network.
pub struct Table {
    /// Chooses all the rows in `--only`.
    pub name: Name,
    /// The group that holds the figures.
    pub group: &'static str,
    pub network: Network,
    pub rows: &'static [Row],
}

impl Table {
    pub fn row(&self, name: Name) -> &'static Row {
        self.rows.iter().find(|row| row.name == name).expect("it is a row of this table")
    }

    pub fn of_group(group: &str) -> Option<&'static Table> {
        TABLES.into_iter().find(|table| table.group == group)
    }
}

/// In the order in which they are shown.
pub static TABLES: [&Table; 3] = [&ORDINARY_NETWORK, &LOOPBACK, &JUMBO_FRAMES];

pub static ORDINARY_NETWORK: Table =
    Table { name: Name::OrdinaryNetwork, group: "ordinary_network", network: Network::Mtu(1500), rows: &NETWORK_ROWS };
pub static JUMBO_FRAMES: Table =
    Table { name: Name::JumboFrames, group: "jumbo_frames", network: Network::Mtu(9000), rows: &NETWORK_ROWS };
pub static LOOPBACK: Table =
    Table { name: Name::Loopback, group: "comparison", network: Network::Loopback, rows: &LOOPBACK_ROWS };

static NETWORK_ROWS: [Row; 12] = [
    more(Name::JavaDefault, "MB/s"),
    less(Name::JavaDefaultCpu, "s/GiB"),
    less(Name::JavaSteadyP99, "ms"),
    less(Name::JavaSteadyCpu, "s/GiB"),
    more(Name::JavaLarge, "MB/s"),
    less(Name::JavaLargeCpu, "s/GiB"),
    more(Name::JavaConsume, "MB/s"),
    less(Name::JavaConsumeCpu, "s/GiB"),
    more(Name::JavaMany, "records/s"),
    less(Name::JavaManyCpu, "s/GiB"),
    more(Name::OwnClient, "MB/s"),
    less(Name::OwnClientCpu, "s/GiB"),
];

static LOOPBACK_ROWS: [Row; 12] = [
    more(Name::Produce, "MB/s"),
    more(Name::ProduceSmall, "records/s"),
    more(Name::ProduceSync, "MB/s"),
    more(Name::ProduceKafkaClient, "MB/s"),
    more(Name::Consume, "MB/s"),
    less(Name::E2eP99, "ms"),
    less(Name::NodeCpu, "s/GiB"),
    less(Name::NodeMemory, "MiB"),
    less(Name::ColdStart, "ms"),
    less(Name::FollowerStall, "ms"),
    less(Name::SlowFollowerStall, "ms"),
    less(Name::LeaderStall, "ms"),
];
