//! Carrying out a change to client quotas.

use std::net::IpAddr;

use abreast_config::{Overrides, Scope};
use abreast_net::quotas::{QuotaEntity, QuotaName};
use abreast_net::{ErrorCode, Refusal};

use super::admin::apply_edits;
use super::{Draft, QuotaEdits};
use crate::metadata::{Change, FeatureLevel, quoted};

const MAX_ENTITIES: usize = 10_000;
const MAX_NAME_LEN: usize = 255;
/// The only quota for an address, and the only one that is not for a user or a client id.
const CONNECTION_QUOTA: &str = "connection_creation_rate";

fn invalid(message: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::InvalidRequest, message)
}

/// Checks the entity, and gives its address the one spelling by which a node looks it up.
fn canonical(mut entity: QuotaEntity) -> Result<QuotaEntity, Refusal> {
    let is_too_long = |name: &QuotaName| matches!(name, QuotaName::Named(name) if name.len() > MAX_NAME_LEN);
    if entity.parts().any(|(_, name)| is_too_long(name)) {
        return Err(invalid(format!("a name in a quota has at most {MAX_NAME_LEN} bytes")));
    }
    if entity.ip.is_some() == (entity.user.is_some() || entity.client_id.is_some()) {
        return Err(invalid("a quota is for a user, for a client id, for both together, or for an IP address alone"));
    }
    if let Some(QuotaName::Named(text)) = &mut entity.ip {
        let address: IpAddr = text.parse().map_err(|_| invalid(format!("{} is not an IP address", quoted(text))))?;
        *text = address.to_canonical().to_string();
    }
    Ok(entity)
}

pub(super) fn alter_quotas(
    draft: &mut Draft,
    QuotaEdits { entity, quotas, dry_run }: QuotaEdits,
) -> Result<(), Refusal> {
    let image = draft.image();
    image.require_level(FeatureLevel(2), "a quota")?;
    let entity = canonical(entity)?;
    let old = image.quotas.get(&entity);
    let new = apply_edits(Scope::Quota, old.unwrap_or(&Overrides::new()), &quotas);
    let new = new.map_err(|refusal| invalid(refusal.message))?;
    if let Some(name) = new.keys().find(|name| (*name == CONNECTION_QUOTA) != entity.ip.is_some()) {
        let users = if entity.ip.is_some() { "a user or a client id" } else { "an IP address" };
        return Err(invalid(format!("{name} can be set only for {users}")));
    }
    if old.is_none() && !new.is_empty() && image.quotas.len() >= MAX_ENTITIES {
        let message = format!("at most {MAX_ENTITIES} users, client ids and addresses can have quotas");
        return Err(Refusal::new(ErrorCode::PolicyViolation, message));
    }
    if !dry_run {
        draft.push(Change::Quotas(entity, new));
    }
    Ok(())
}
