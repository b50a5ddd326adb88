//! The further measurements.

mod fetch_sessions;
mod growth;
mod limit;
mod mirror;
mod replicas;
mod staying_fast;
mod transactions;

use crate::rig::Rig;
use crate::rows::Name;

type Part = for<'a> fn(&'a Rig<'a>) -> anyhow::Result<()>;

pub fn run<'a>(rig: &'a Rig<'a>) -> anyhow::Result<()> {
    let parts: [(Name, Part); 12] = [
        (Name::Limit, limit::run),
        (Name::Replicas, replicas::run),
        (Name::Partitions, growth::partitions),
        (Name::Connections, growth::connections),
        (Name::LogSize, growth::log_size),
        (Name::Shards, growth::shards),
        (Name::Idle, growth::idle),
        (Name::StayingFast, staying_fast::run),
        (Name::Transactions, transactions::run),
        (Name::TransactionalIds, transactions::many_ids),
        (Name::FetchSessions, fetch_sessions::run),
        (Name::Mirror, mirror::run),
    ];
    let mut wanted = parts.into_iter().filter(|&(name, _)| rig.options.wants(name));
    wanted.try_for_each(|(name, part)| rig.attempt(name.to_string(), || part(rig)))
}
