//! The cluster's client quotas, and the rule that says which of them applies to a client.

use std::net::IpAddr;

use abreast_config::{Overrides, QuotaSettings};
use abreast_net::quotas::{QuotaEntity, QuotaName};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// What a quota limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QuotaKind {
    ProducedBytes,
    FetchedBytes,
    /// In seconds of a thread's time.
    RequestTime,
    Connections,
}

impl QuotaKind {
    /// How much of this kind the quotas allow in one second.
    fn rate_in(self, quotas: &Overrides) -> Option<f64> {
        let quotas = QuotaSettings::resolve(quotas);
        match self {
            QuotaKind::ProducedBytes => quotas.produce_rate.map(|rate| rate as f64),
            QuotaKind::FetchedBytes => quotas.fetch_rate.map(|rate| rate as f64),
            QuotaKind::RequestTime => quotas.request_share.map(|share| share.as_fraction()),
            QuotaKind::Connections => quotas.connection_rate.map(f64::from),
        }
    }
}

/// The quota that applies to a client.
#[derive(Debug, PartialEq)]
pub struct Allowance {
    pub kind: QuotaKind,
    /// The clients that share the allowance. It has no default name, because a default gives each name its own allowance.
    pub shared_by: QuotaEntity,
    pub per_second: f64,
}

/// The quotas of each entity that has any. In JSON it is a list of pairs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(QuotaEntity, Overrides)>", into = "Vec<(QuotaEntity, Overrides)>")]
pub struct Quotas(OrdMap<QuotaEntity, Overrides>);

impl From<Vec<(QuotaEntity, Overrides)>> for Quotas {
    fn from(list: Vec<(QuotaEntity, Overrides)>) -> Quotas {
        Quotas(list.into_iter().collect())
    }
}

impl From<Quotas> for Vec<(QuotaEntity, Overrides)> {
    fn from(quotas: Quotas) -> Self {
        quotas.0.into_iter().collect()
    }
}

impl Quotas {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&QuotaEntity, &Overrides)> {
        self.0.iter()
    }

    pub fn get(&self, entity: &QuotaEntity) -> Option<&Overrides> {
        self.0.get(entity)
    }

    pub(super) fn set(&mut self, entity: QuotaEntity, quotas: Overrides) {
        if quotas.is_empty() {
            self.0.remove(&entity)
        } else {
            self.0.insert(entity, quotas)
        };
    }

    /// As in Kafka, the user decides first and then the client id. For each of the two, the order is: this name, the
    /// default, and none.
    pub fn for_client(&self, kind: QuotaKind, user: &str, client_id: &str) -> Option<Allowance> {
        let choices = |name: &str| [Some(name.into()), Some(QuotaName::Default), None];
        let mut pairs = choices(user).into_iter().flat_map(|user| choices(client_id).map(|id| (user.clone(), id)));
        pairs.find_map(|(quota_user, quota_client_id)| {
            let mut entity = QuotaEntity::default();
            entity.user = quota_user;
            entity.client_id = quota_client_id;
            let per_second = kind.rate_in(self.0.get(&entity)?)?;
            entity.user = entity.user.map(|_| user.into());
            entity.client_id = entity.client_id.map(|_| client_id.into());
            Some(Allowance { kind, shared_by: entity, per_second })
        })
    }

    pub fn for_address(&self, address: IpAddr) -> Option<Allowance> {
        let kind = QuotaKind::Connections;
        let own = QuotaEntity::ip(&*address.to_canonical().to_string());
        let quotas = self.0.get(&own).or_else(|| self.0.get(&QuotaEntity::ip(QuotaName::Default)))?;
        Some(Allowance { kind, shared_by: own, per_second: kind.rate_in(quotas)? })
    }
}

#[cfg(test)]
mod tests {
    use QuotaName::Default;

    use super::*;

    #[test]
    fn the_most_specific_entity_with_that_kind_of_quota_wins() {
        let (pair, user, client) =
            (QuotaEntity::user("ann").with_client_id("app"), QuotaEntity::user("ann"), QuotaEntity::client_id("app"));
        let in_order = [
            (pair.clone(), &pair),
            (QuotaEntity::user("ann").with_client_id(Default), &pair),
            (user.clone(), &user),
            (QuotaEntity::user(Default).with_client_id("app"), &pair),
            (QuotaEntity::user(Default).with_client_id(Default), &pair),
            (QuotaEntity::user(Default), &user),
            (client.clone(), &client),
            (QuotaEntity::client_id(Default), &client),
        ];
        let rate = |name: &str, rate: usize| Overrides::from([(name.into(), rate.to_string())]);
        let mut quotas = Quotas::default();
        for ((entity, _), number) in in_order.iter().zip(1..) {
            quotas.set(entity.clone(), rate("producer_byte_rate", number));
        }
        let kind = QuotaKind::ProducedBytes;
        for ((entity, shared_by), number) in in_order.into_iter().zip(1..) {
            let expected = Allowance { kind, shared_by: shared_by.clone(), per_second: number.into() };
            assert_eq!(quotas.for_client(kind, "ann", "app"), Some(expected));
            quotas.set(entity, rate("consumer_byte_rate", 1));
        }
        assert_eq!(quotas.for_client(kind, "ann", "app"), None);
        assert_eq!(serde_json::from_str::<Quotas>(&serde_json::to_string(&quotas).unwrap()).unwrap(), quotas);
    }
}
