//! DescribeClientQuotas and AlterClientQuotas.

use abreast_net::access::Operation;
use abreast_net::quotas::{QuotaEntity, QuotaName};
use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use kafka_protocol::messages::{
    AlterClientQuotasResponse, DescribeClientQuotasResponse, alter_client_quotas_response as altered,
    describe_client_quotas_response as described,
};

use super::connection::Connection;
use super::convert::{self, DEFAULT_TIMEOUT_MS, invalid_request};
use super::requests::{AlterClientQuotas, DescribeClientQuotas, QuotaEntry, QuotaFilter};
use crate::access::ResourceRef;
use crate::controller::QuotaEdits;
use crate::metadata::quoted;

// The ways in which a filter matches a name.
const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const ANY: i8 = 2;

/// The part of `entity` that has this type, or `None` for an unknown type.
fn part<'a>(entity: &'a mut QuotaEntity, entity_type: &str) -> Option<&'a mut Option<QuotaName>> {
    match entity_type {
        "user" => Some(&mut entity.user),
        "client-id" => Some(&mut entity.client_id),
        "ip" => Some(&mut entity.ip),
        _ => None,
    }
}

fn check_filters(filters: &[QuotaFilter]) -> Result<(), Refusal> {
    let mut named = QuotaEntity::default();
    for QuotaFilter { entity_type, match_type, name } in filters {
        let unknown =
            || Refusal::new(ErrorCode::UnsupportedVersion, format!("{} is no type of entity", quoted(entity_type)));
        if part(&mut named, entity_type).ok_or_else(unknown)?.replace(QuotaName::Default).is_some() {
            return Err(invalid_request("the filter names a type of entity twice"));
        }
        if !matches!((*match_type, name), (EXACT, Some(_)) | (DEFAULT | ANY, None)) {
            return Err(invalid_request("a filter has a name if, and only if, it asks for an exact match"));
        }
    }
    if named.ip.is_some() && filters.len() > 1 {
        return Err(invalid_request("an IP address cannot be combined with a user or a client id"));
    }
    Ok(())
}

fn matches(request: &DescribeClientQuotas, entity: &QuotaEntity) -> bool {
    let passes = |filter: &QuotaFilter| {
        entity.parts().filter(|(kind, _)| *kind == &*filter.entity_type).any(|(_, name)| match name {
            _ if filter.match_type == ANY => true,
            QuotaName::Named(name) => filter.name.as_deref() == Some(name),
            QuotaName::Default => filter.match_type == DEFAULT,
        })
    };
    request.components.iter().all(passes) && !(request.strict && entity.parts().count() > request.components.len())
}

fn to_edits(entry: &QuotaEntry, dry_run: bool) -> Result<QuotaEdits, Refusal> {
    let mut entity = QuotaEntity::default();
    for given in &entry.entity {
        let unknown = || invalid_request(format!("{} is no type of entity", quoted(&given.entity_type)));
        let name = given.entity_name.as_deref().map_or(QuotaName::Default, QuotaName::from);
        if part(&mut entity, &given.entity_type).ok_or_else(unknown)?.replace(name).is_some() {
            return Err(invalid_request("the entity has a type twice"));
        }
    }
    let quotas = convert::deduplicate(entry.ops.iter().collect(), |op| &op.key)
        .into_iter()
        .map(|(op, unique)| unique.map(|()| (op.key.to_string(), (!op.remove).then(|| op.value.to_string()))));
    Ok(QuotaEdits { entity, quotas: quotas.collect::<Result<_, _>>()?, dry_run })
}

impl Connection {
    pub(super) fn describe_client_quotas(&self, request: DescribeClientQuotas) -> DescribeClientQuotasResponse {
        let image = self.session.describe_cluster_configs();
        let image = image.and_then(|image| check_filters(&request.components).map(|()| image));
        let entries = image.as_ref().ok().map(|image| {
            let entries =
                image.quotas.iter().filter(|(entity, _)| matches(&request, entity)).map(|(entity, quotas)| {
                    let parts = entity.parts().map(|(kind, name)| {
                        let name = if let QuotaName::Named(name) = name { Some(convert::text(name)) } else { None };
                        described::EntityData::default().with_entity_type(kind.into()).with_entity_name(name)
                    });
                    let values = quotas.iter().filter_map(|(key, value)| {
                        Some(
                            described::ValueData::default()
                                .with_key(convert::text(key))
                                .with_value(value.parse().ok()?),
                        )
                    });
                    described::EntryData::default().with_entity(parts.collect()).with_values(values.collect())
                });
            entries.collect()
        });
        DescribeClientQuotasResponse::default()
            .with_error_code(convert::error_code(&image))
            .with_error_message(convert::error_message(&image))
            .with_entries(entries)
    }

    pub(super) async fn alter_client_quotas(&self, request: AlterClientQuotas) -> AlterClientQuotasResponse {
        let alter = async |entry: &QuotaEntry| {
            let altering = async {
                self.session.check(Operation::AlterConfigs, ResourceRef::Cluster)?;
                let edits = to_edits(entry, request.validate_only)?;
                self.session.alter_quotas(edits, convert::duration(DEFAULT_TIMEOUT_MS)).await
            };
            let outcome = altering.await;
            let entity = entry.entity.iter().map(|part| {
                let data = altered::EntityData::default().with_entity_type(part.entity_type.clone());
                data.with_entity_name(part.entity_name.clone())
            });
            altered::EntryData::default()
                .with_entity(entity.collect())
                .with_error_code(convert::error_code(&outcome))
                .with_error_message(convert::error_message(&outcome))
        };
        AlterClientQuotasResponse::default().with_entries(join_all(request.entries.iter().map(alter)).await)
    }
}
