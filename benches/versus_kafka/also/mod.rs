//! The further measurements.

mod growth;
mod limit;
mod replicas;
mod staying_fast;

use crate::rig::Rig;
use crate::rows::Name;

type Part = fn(&Rig) -> anyhow::Result<()>;

pub fn run(rig: &Rig) -> anyhow::Result<()> {
    let parts: [(Name, Part); 8] = [
        (Name::Limit, limit::run),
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
