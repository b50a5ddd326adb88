//! The native requests of `abreast cluster export` and `import`.

use std::rc::Rc;

use abreast_config::Overrides;
use abreast_net::{Refusal, backup as wire};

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
