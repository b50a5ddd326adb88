//! The native requests of `abreast cluster export`, `import` and `abreast mirror`.

use std::rc::Rc;

use abreast_config::Overrides;
use abreast_net::mirror::{MirrorReply, MirrorRequest};
use abreast_net::{ErrorCode, Refusal, backup as wire};

use super::duration;
use crate::broker::ClientSession;
use crate::controller::GroupEdits;
use crate::metadata::Topic;

fn pairs(settings: &Overrides) -> Vec<(String, String)> {
    settings.clone().into_iter().collect()
}

pub(super) async fn export(
    session: Rc<ClientSession>,
    _: wire::ExportMetadata,
) -> Result<wire::ExportedMetadata, Refusal> {
    let image = session.export_metadata()?;
    let export_topic = |topic: &Topic| wire::ExportedTopic {
        name: topic.name.to_string(),
        partitions: topic.partitions.len() as u32,
        replication_factor: topic
            .partitions
            .iter()
            .map(|state| state.target_replicas().len() as u32)
            .max()
            .unwrap_or(1),
        settings: pairs(&topic.overrides),
    };
    Ok(wire::ExportedMetadata {
        version: image.version,
        settings: pairs(&image.settings),
        topics: image
            .topics_by_name()
            .filter(|topic| !image.is_internal_topic(&topic.name))
            .map(export_topic)
            .collect(),
        users: image.users.names().map(|name| (name.to_owned(), image.users.get(name).to_vec())).collect(),
        group_settings: image
            .group_overrides
            .iter()
            .map(|(group, settings)| (group.to_string(), pairs(settings)))
            .collect(),
    })
}

pub(super) async fn alter_group_settings(
    session: Rc<ClientSession>,
    wire::AlterGroupSettings { group, settings, timeout }: wire::AlterGroupSettings,
) -> Result<wire::GroupSettingsAltered, Refusal> {
    session.alter_group_settings(GroupEdits { group, settings, dry_run: false }, duration(timeout)).await?;
    Ok(wire::GroupSettingsAltered { version: session.image().version })
}

pub(super) async fn mirror(
    session: Rc<ClientSession>,
    MirrorRequest(json): MirrorRequest,
) -> Result<MirrorReply, Refusal> {
    let command = serde_json::from_slice(&json).ok();
    let grant = session.authorize_mirror(!matches!(command, Some(crate::mirror::Command::Status)))?;
    // The parser's own message could quote a password.
    let command = command
        .ok_or_else(|| Refusal::new(ErrorCode::InvalidRequest, "this node does not know the mirror's command"))?;
    let reply = crate::mirror::carry_out(session.broker(), grant, command).await?;
    Ok(MirrorReply { version: session.image().version, json: reply.to_string().into_bytes() })
}
