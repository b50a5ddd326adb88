//! The further measurements.

mod growth;
mod limit;
pub mod ordinary;
mod replicas;
mod staying_fast;

use crate::rig::Rig;
use crate::rows::Name;

/// A target for one figure of a group.
pub struct Bound {
    pub group: &'static str,
    pub figure: &'static str,
    pub words: &'static str,
    pub value: f64,
    pub holds: fn(&f64, &f64) -> bool,
}

pub const BOUNDS: [Bound; 4] = [
    Bound { group: "limit", figure: "share of the limit", words: "at least", value: 70.0, holds: f64::ge },
    Bound { group: "idle", figure: "CPU", words: "under", value: 2.0, holds: f64::lt },
    Bound { group: "idle", figure: "memory", words: "under", value: 300.0, holds: f64::lt },
    Bound { group: "staying_fast", figure: "p99 against quiet", words: "at most", value: 3.0, holds: f64::le },
];

type Part = fn(&Rig) -> anyhow::Result<()>;

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let parts: [(Name, Part); 9] = [
        (Name::Limit, limit::run),
        (Name::OrdinaryNetwork, ordinary::run),
        (Name::Replicas, replicas::run),
        (Name::Partitions, growth::partitions),
        (Name::Connections, growth::connections),
        (Name::LogSize, growth::log_size),
        (Name::Shards, growth::shards),
        (Name::Idle, growth::idle),
        (Name::StayingFast, staying_fast::run),
    ];
    let mut wanted = parts.into_iter().filter(|&(name, _)| rig.options.wants(name));
    wanted.try_for_each(|(name, part)| rig.attempt(name.to_string(), || part(rig)))
}
