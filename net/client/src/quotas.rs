//! The [`Admin`] calls that manage client quotas.

use std::collections::BTreeMap;

use abreast_net::quotas::{AlterQuotas, ListQuotas, QuotaEntity};

use crate::cluster::{Fanout, millis};
use crate::{Admin, Error};

impl Admin {
    /// Changes an entity's quotas, such as `producer_byte_rate`. `None` removes a quota. The change applies at once, also
    /// to open connections. The cluster needs feature level 2.
    pub async fn alter_quotas(
        &self,
        entity: QuotaEntity,
        quotas: impl IntoIterator<Item = (String, Option<String>)>,
    ) -> Result<(), Error> {
        let timeout = millis(self.cluster.request_timeout.mul_f32(0.9));
        let request = AlterQuotas { entity, quotas: quotas.into_iter().collect(), timeout };
        let reply = self.cluster.call(&request, Fanout::FORWARDED, |_| Ok(())).await;
        let altered = reply.map_err(|error| error.clone().with_may_have_landed(!error.is_definite_failure()))?;
        self.cluster.require_version(altered.version);
        Ok(())
    }

    /// The quotas of each entity that has any, by their names.
    pub async fn list_quotas(&self) -> Result<BTreeMap<QuotaEntity, BTreeMap<String, String>>, Error> {
        let entities = self.cluster.call_fresh(&ListQuotas, |reply| reply.version).await?.entities;
        Ok(entities.into_iter().map(|(entity, quotas)| (entity, quotas.into_iter().collect())).collect())
    }
}
