//! The native requests that show or change the cluster.

use std::rc::Rc;

use abreast_net::{Refusal, admin as wire, api, level};

use super::duration;
use crate::broker::ClientSession;
use crate::controller::moves_under_way;
use crate::metadata::{Release, acl_level};

pub(super) async fn administer(
    session: Rc<ClientSession>,
    request: wire::Administer,
) -> Result<wire::Administered, Refusal> {
    session.administer(request.into()).await.map(Into::into)
}

pub(super) async fn health(session: Rc<ClientSession>, request: wire::GetHealth) -> Result<wire::Health, Refusal> {
    session.health(request.stopping).await.map(Into::into)
}

pub(super) async fn moves(session: Rc<ClientSession>, _: wire::GetMoves) -> Result<wire::Moves, Refusal> {
    let image = session.describe_cluster()?;
    Ok(wire::Moves { version: image.version, moves: moves_under_way(&image).into_iter().map(Into::into).collect() })
}

/// A client is not sent the ACLs that its protocol version cannot read.
pub(super) async fn acls(session: Rc<ClientSession>, _: wire::ListAcls, protocol: u16) -> Result<wire::Acls, Refusal> {
    let image = session.describe_cluster()?;
    let readable = image.acls.iter().filter(|acl| acl_level(acl).0 <= protocol);
    Ok(wire::Acls { version: image.version, acls: readable.cloned().collect() })
}

pub(super) async fn users(session: Rc<ClientSession>, _: wire::ListUsers) -> Result<wire::Users, Refusal> {
    let image = session.describe_cluster()?;
    let passwords =
        |name| image.users.get(name).iter().map(|verifier| (verifier.mechanism, verifier.iterations)).collect();
    let users = image.users.names().map(|name| (name.to_owned(), passwords(name))).collect();
    Ok(wire::Users { version: image.version, users })
}

pub(super) async fn node_status(session: Rc<ClientSession>, _: api::GetNodeStatus) -> Result<api::NodeStatus, Refusal> {
    let report = session.node_report()?;
    Ok(api::NodeStatus {
        node: session.broker().node_id(),
        version: Release::this_build().version,
        serving: report.is_serving,
        voting: report.is_voting,
        disk_engine: report.disk_engine.into(),
    })
}

pub(super) async fn release(session: Rc<ClientSession>, _: level::GetRelease) -> Result<Release, Refusal> {
    session.release()
}

pub(super) async fn releases(session: Rc<ClientSession>, _: level::GetReleases) -> Result<level::Releases, Refusal> {
    let (image, nodes) = session.releases().await?;
    Ok(level::Releases { version: image.version, level: image.level, nodes })
}

pub(super) async fn raise_level(
    session: Rc<ClientSession>,
    request: level::RaiseLevel,
) -> Result<level::LevelRaised, Refusal> {
    Ok(level::LevelRaised { version: session.raise_level(request.level, duration(request.timeout)).await? })
}
