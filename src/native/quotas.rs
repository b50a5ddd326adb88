//! The native requests about quotas.

use std::future::ready;
use std::rc::Rc;

use abreast_net::{ErrorCode, Refusal, quotas as wire};

use super::duration;
use crate::broker::ClientSession;
use crate::controller::QuotaEdits;

/// This is no `async fn`, so that the id is set before the stream's next request is read.
pub(super) fn set_client_id(
    session: Rc<ClientSession>,
    wire::SetClientId(id): wire::SetClientId,
) -> impl Future<Output = Result<wire::ClientIdSet, Refusal>> {
    if id.len() > wire::MAX_CLIENT_ID_LEN {
        let message = format!("a client id has at most {} bytes", wire::MAX_CLIENT_ID_LEN);
        return ready(Err(Refusal::new(ErrorCode::InvalidRequest, message)));
    }
    session.set_client_id(&id);
    ready(Ok(wire::ClientIdSet))
}

pub(super) async fn alter(
    session: Rc<ClientSession>,
    wire::AlterQuotas { entity, quotas, timeout }: wire::AlterQuotas,
) -> Result<wire::QuotasAltered, Refusal> {
    let version = session.alter_quotas(QuotaEdits { entity, quotas, dry_run: false }, duration(timeout)).await?;
    Ok(wire::QuotasAltered { version })
}

pub(super) async fn list(session: Rc<ClientSession>, _: wire::ListQuotas) -> Result<wire::ListedQuotas, Refusal> {
    let image = session.describe_cluster_configs()?;
    let entities = image.quotas.iter().map(|(entity, quotas)| (entity.clone(), quotas.clone().into_iter().collect()));
    Ok(wire::ListedQuotas { version: image.version, entities: entities.collect() })
}
