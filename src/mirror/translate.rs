//! What the source's topics and ACLs become here. This is pure.

use abreast_config::{Overrides, Scope};
use abreast_net::access::{Acl, Operation, Resource, WILDCARD};
use abreast_record::MAX_BATCH_LEN;

use super::source::{SourceAcl, SourceSetting, SourceTopic};
use crate::controller::{TopicCopy, check_acl};
use crate::metadata::{Image, quoted};

const MAX_BATCH: &str = "max.message.bytes";
const MIN_IN_SYNC: &str = "min.insync.replicas";

/// Also returns what does not carry over. The copy is never less durable than this cluster's defaults would make it.
pub(super) fn topic(
    image: &Image,
    source_cluster: &str,
    topic: &SourceTopic,
    settings: &[SourceSetting],
) -> (TopicCopy, Vec<String>) {
    let mut notes = Vec::new();
    let at_source = topic.partitions.iter().map(|partition| partition.replicas).min().unwrap_or(1);
    let nodes = image.assignable_nodes().count().max(1);
    let factor = at_source.max(image.cluster_settings().replication_factor as usize).min(nodes) as u32;
    if nodes < at_source {
        notes.push(format!("it has {at_source} replicas, and gets only {nodes}; add nodes"));
    }
    let inherited = image.topic_settings(&Overrides::new());
    let mut overrides = Overrides::new();
    for SourceSetting { name, value, is_own, is_default } in settings {
        if name == MAX_BATCH && value.parse().is_ok_and(|bytes: usize| bytes > MAX_BATCH_LEN) {
            notes.push(format!(
                "its {MAX_BATCH} is {value}, and becomes {MAX_BATCH_LEN}; a larger batch cannot be copied"
            ));
            overrides.insert(MAX_BATCH.into(), MAX_BATCH_LEN.to_string());
            continue;
        }
        let (Ok((_, known)), Ok((name, value))) = (Scope::find(&[Scope::Topic], name), Scope::Topic.check(name, value))
        else {
            notes.extend((!is_default).then(|| {
                format!("{}={} is left out, because Abreast has no such setting or value", quoted(name), quoted(value))
            }));
            continue;
        };
        let is_weaker = match name {
            MIN_IN_SYNC => value.parse().is_ok_and(|count: u32| count < inherited.min_in_sync),
            "flush.messages" | "flush.ms" => *is_default,
            _ => false,
        };
        let differs = known.value_in(&[&image.settings, &image.file_settings]) != Some(&value);
        // The throttled replicas are those of a move at the source.
        if (*is_own || differs) && !is_weaker && !name.ends_with(".throttled.replicas") {
            overrides.insert(name.into(), value);
        }
    }
    if let Some(value) =
        overrides.get_mut(MIN_IN_SYNC).filter(|value| value.parse().is_ok_and(|count: u32| count > factor))
    {
        notes.push(format!("its {MIN_IN_SYNC} is {value}, and becomes {factor}; add nodes"));
        *value = factor.to_string();
    }
    let copy = TopicCopy {
        name: topic.name.to_string(),
        source_cluster: source_cluster.into(),
        source_id: topic.id,
        partitions: topic.partitions.len() as u32,
        replication_factor: factor,
        settings: overrides,
    };
    (copy, notes)
}

/// The error says why the ACL has no equivalent.
pub(super) fn acl(acl: &SourceAcl) -> Result<Acl, String> {
    let resource = match acl.resource_type {
        2 => Resource::topic(&*acl.name),
        3 => Resource::group(&*acl.name),
        4 => Resource::cluster(),
        5 => Resource::transactional_id(&*acl.name),
        _ => return Err("Abreast has no such kind of resource".into()),
    };
    let resource = match acl.pattern_type {
        3 => resource,
        4 => resource.prefixed(),
        _ => return Err("Abreast has no such kind of pattern".into()),
    };
    let user = acl.principal.strip_prefix("User:").ok_or("its principal is not a user's name")?;
    let operation = usize::try_from(i16::from(acl.operation) - 2).ok().and_then(|index| Operation::EACH.get(index));
    let operation = *operation.ok_or("Abreast has no such operation")?;
    let translated =
        if acl.permission == 3 { Acl::allow(user, operation, resource) } else { Acl::deny(user, operation, resource) };
    check_acl(match acl.host.as_str() {
        WILDCARD => translated,
        host => translated.at(host.parse().map_err(|_| "its host is not an IP address")?),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::mirror::source::SourcePartition;

    #[test]
    fn settings_keep_their_meaning_and_durability_is_never_weakened_silently() {
        let mut image = Image::default();
        let own = [("log.retention.ms", "1000"), ("log.flush.interval.messages", "1")];
        image.settings = Arc::new(own.map(|(name, value)| (name.into(), value.into())).into());
        let partitions = vec![SourcePartition { leader: None, leader_epoch: 0, replicas: 3 }];
        let setting = |name: &str, value: &str, is_own: bool| SourceSetting {
            name: name.into(),
            value: value.into(),
            is_own,
            is_default: !is_own,
        };
        let settings = [
            setting("retention.ms", "604800000", false),
            setting("cleanup.policy", "delete", false),
            setting("flush.messages", "9223372036854775807", false),
            setting("message.format.version", "3.0-IV1", false),
            setting(MIN_IN_SYNC, "2", true),
            setting("remote.storage.enable", "true", true),
            setting("leader.replication.throttled.replicas", "0:1", true),
        ];
        let (copy, notes) = topic(&image, "c", &SourceTopic { name: "t".into(), id: [1; 16], partitions }, &settings);
        let copied: Vec<_> = copy.settings.iter().map(|(name, value)| (&**name, &**value)).collect();
        assert_eq!(copied, [(MIN_IN_SYNC, "1"), ("retention.ms", "604800000")]);
        let causes = ["3 replicas", "remote.storage.enable", "becomes 1"];
        assert!(notes.len() == 3 && notes.iter().zip(causes).all(|(note, cause)| note.contains(cause)), "{notes:?}");
    }

    #[test]
    fn an_acl_is_copied_for_every_user_that_an_acl_here_can_name() {
        let deny_read = |principal: &str| SourceAcl {
            resource_type: 2,
            name: "t".into(),
            pattern_type: 3,
            principal: principal.into(),
            host: "*".into(),
            operation: 3,
            permission: 2,
        };
        for user in ["alice", "CN=alice,O=shop", "ANONYMOUS", "*"] {
            let copy = Acl::deny(user, Operation::Read, Resource::topic("t"));
            assert_eq!(acl(&deny_read(&format!("User:{user}"))), Ok(copy));
        }
        for principal in ["Group:admins", "alice", "User:", "User: alice"] {
            assert!(acl(&deny_read(principal)).is_err(), "{principal}");
        }
    }
}
