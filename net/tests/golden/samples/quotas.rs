//! Protocol 2: quotas and client ids.

use abreast_net::quotas::*;

use super::Variants;
use crate::sample::Sample;

pub fn names() -> Variants<QuotaName> {
    vec![("named", "ann".into()), ("default", QuotaName::Default)]
}

pub fn samples() -> Vec<Sample> {
    let entity = QuotaEntity::user("a long user name").with_client_id(QuotaName::Default);
    let quotas = vec![("producer_byte_rate".into(), Some("12".into())), ("other".into(), None)];
    let entities = vec![(QuotaEntity::ip("::1"), vec![("connection_creation_rate".into(), "13".into())])];
    vec![
        Sample::frame("set_client_id", SetClientId("billing".into())),
        Sample::frame("set_client_id.reply", ClientIdSet),
        Sample::frame("alter_quotas", AlterQuotas { entity, quotas, timeout: 11 }),
        Sample::frame("alter_quotas.reply", QuotasAltered { version: 11 }),
        Sample::frame("list_quotas", ListQuotas),
        Sample::frame("list_quotas.reply", ListedQuotas { version: 11, entities }),
    ]
}
