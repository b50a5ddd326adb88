//! The active controller's decisions about the mirror.

use std::sync::Arc;

use abreast_config::Overrides;
use abreast_net::access::Acl;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::{Draft, accounts, admin};
use crate::metadata::{
    Change, EventKind, FeatureLevel, Image, Mirror, MirrorOptions, MirrorState, MirroredTopic, Reason, quoted,
};

/// A topic as it should be here, to match the source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicCopy {
    pub name: String,
    pub source_cluster: String,
    pub source_id: [u8; 16],
    pub partitions: u32,
    pub replication_factor: u32,
    pub settings: Overrides,
}

/// A change to the mirror. Each is safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MirrorEdit {
    /// Starts the mirror, or gives it new options.
    Start {
        options: MirrorOptions,
        source_cluster: String,
    },
    Pause,
    /// Also lets the halted partitions try again.
    Resume,
    /// The topics that have not been promoted stay as they are, so that a later mirror can go on.
    Stop,
    /// Creates the topic, or brings its settings and its number of partitions up to date.
    Topic(TopicCopy),
    /// Only ACLs that a mirror has added are removed.
    Acls {
        add: Vec<Acl>,
        remove: Vec<Acl>,
    },
    Halt(PartitionId, String),
    /// Records something at the source that an operator has to know.
    Alert(PartitionId, String),
    Drain {
        topics: Vec<TopicId>,
        until: i64,
    },
    /// Each topic comes with its ends at the source.
    Promote(Vec<(TopicId, Vec<Offset>)>),
}

fn invalid(message: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::InvalidRequest, message)
}

fn record(draft: &mut Draft, text: String) {
    draft.record_event(None, None, EventKind::Mirror, Reason::Requested, text);
}

/// Does nothing if the topic has been deleted or promoted. Returns whether the topic has changed.
fn edit_copying(draft: &mut Draft, id: TopicId, edit: impl FnOnce(&mut MirroredTopic)) -> bool {
    let Some(old) = draft.image().mirrored.get(&id).filter(|topic| topic.is_copying()).cloned() else { return false };
    let mut new = MirroredTopic::clone(&old);
    edit(&mut new);
    let has_changed = new != *old;
    if has_changed {
        draft.push(Change::MirroredTopic(id, Arc::new(new)));
    }
    has_changed
}

/// The mirror would undo a change of a setting, and could never fill a partition that the source lacks.
pub(super) fn check_alterable(image: &Image, name: &str, adds_partitions: bool) -> Result<(), Refusal> {
    if image.topic_named(name).is_some_and(|topic| image.is_mirrored(topic.id))
        && (adds_partitions || image.mirror.is_some())
    {
        let message = format!(
            "the topic {} is a mirror; change it at the source, or after `abreast mirror promote`",
            quoted(name)
        );
        return Err(Refusal::new(ErrorCode::PolicyViolation, message));
    }
    Ok(())
}

pub(super) fn alter_mirror(draft: &mut Draft, edit: MirrorEdit) -> Result<(), Refusal> {
    draft.image().require_level(FeatureLevel(2), "a mirror")?;
    let mirror = draft.image().mirror.clone().ok_or_else(|| invalid("this cluster has no mirror"));
    match edit {
        MirrorEdit::Start { options, source_cluster } => start(draft, options, source_cluster)?,
        MirrorEdit::Pause | MirrorEdit::Resume => {
            let is_paused = matches!(edit, MirrorEdit::Pause);
            draft.push(Change::Mirror(Some(Arc::new(Mirror { is_paused, ..Mirror::clone(&*mirror?) }))));
            for id in draft.image().mirrored.clone().keys().filter(|_| !is_paused) {
                edit_copying(draft, *id, |topic| topic.halted.clear());
            }
            record(draft, format!("the mirror was {}", if is_paused { "paused" } else { "resumed" }));
        }
        MirrorEdit::Stop if mirror.is_ok() => {
            draft.push(Change::Mirror(None));
            record(draft, "the mirror was stopped".into());
        }
        MirrorEdit::Stop => {}
        MirrorEdit::Topic(copy) if mirror?.source_cluster == copy.source_cluster => copy_topic(draft, copy)?,
        MirrorEdit::Topic(_) => return Err(invalid("the mirror has another source now")),
        MirrorEdit::Acls { mut add, mut remove } if draft.image().follows_source_acls() => {
            add.retain(|acl| !draft.image().acls.contains(acl));
            remove.retain(|acl| draft.image().mirrored_acls.contains(acl));
            accounts::alter_acls(draft, add.clone(), remove)?;
            add.into_iter().for_each(|acl| draft.push(Change::MirroredAcl(acl)));
        }
        MirrorEdit::Acls { .. } => {}
        MirrorEdit::Halt(id, reason) => {
            if edit_copying(draft, id.topic, |topic| _ = topic.halted.entry(id.index).or_insert(reason.clone())) {
                let text = format!("the mirror has stopped copying {}: {reason}", draft.partition_name(id));
                draft.record_event(Some(id), None, EventKind::Alert, Reason::Source, text);
            }
        }
        MirrorEdit::Alert(id, text) => {
            let text = format!("{}: {text}", draft.partition_name(id));
            draft.record_event(Some(id), None, EventKind::Alert, Reason::Source, text);
        }
        MirrorEdit::Drain { topics, until } => {
            for id in topics {
                edit_copying(draft, id, |topic| topic.state = MirrorState::Copying { draining_until: until });
            }
        }
        MirrorEdit::Promote(topics) => {
            for (id, source_ends) in topics {
                if edit_copying(draft, id, |topic| topic.state = MirrorState::Promoted { source_ends }) {
                    let name = quoted(draft.image().topic_name(PartitionId { topic: id, index: 0 }));
                    record(draft, format!("the mirrored topic {name} was promoted, and takes writes"));
                }
            }
        }
    }
    Ok(())
}

/// The first option that `old` has and `new` lacks, of those that must not be dropped by mistake. That would cut off the
/// producers that have moved, or copy much more than was meant.
fn dropped_option(old: &MirrorOptions, new: &MirrorOptions) -> Option<&'static str> {
    let options = [
        ("--forward-writes", old.forwards && !new.forwards),
        ("--topics", old.topics.is_some() && new.topics.is_none()),
        ("--exclude-topics", old.excluded_topics.is_some() && new.excluded_topics.is_none()),
        ("--groups", old.groups.is_some() && new.groups.is_none()),
    ];
    options.into_iter().find_map(|(name, is_dropped)| is_dropped.then_some(name))
}

fn start(draft: &mut Draft, options: MirrorOptions, source_cluster: String) -> Result<(), Refusal> {
    let image = draft.image();
    let running = image.mirror.iter().map(|mirror| &mirror.source_cluster);
    let mut sources =
        running.chain(image.mirrored.values().filter(|topic| topic.is_copying()).map(|topic| &topic.source_cluster));
    if let Some(other) = sources.find(|other| **other != source_cluster) {
        return Err(invalid(format!(
            "this cluster mirrors the cluster {}; stop that mirror, and promote or delete its topics",
            quoted(other)
        )));
    }
    if let Some(name) = image.mirror.as_ref().and_then(|mirror| dropped_option(&mirror.options, &options)) {
        return Err(invalid(format!(
            "the running mirror has {name}; give that option again, or run `abreast mirror stop` first to drop it"
        )));
    }
    let verb = if image.mirror.is_some() { "has new options" } else { "was started" };
    let text = format!("the mirror of {} {verb}", quoted(&options.access.servers.join(",")));
    draft.push(Change::Mirror(Some(Arc::new(Mirror { options, source_cluster, is_paused: false }))));
    record(draft, text);
    Ok(())
}

fn copy_topic(draft: &mut Draft, copy: TopicCopy) -> Result<(), Refusal> {
    let TopicCopy { name, source_cluster, source_id, partitions, replication_factor, settings } = copy;
    let set = settings.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
    let Some(topic) = draft.image().topic_named(&name).cloned() else {
        admin::create_topic(
            draft,
            &name,
            Some(partitions),
            Some(replication_factor),
            Vec::new(),
            &set.collect::<Vec<_>>(),
        )?;
        let state = MirrorState::Copying { draining_until: 0 };
        let topic = MirroredTopic { source_cluster, source_id, state, halted: Default::default() };
        draft.push(Change::MirroredTopic(draft.image().last_topic, Arc::new(topic)));
        return Ok(());
    };
    if draft.image().mirrored.get(&topic.id).is_none_or(|own| !own.is_copying() || own.source_id != source_id) {
        return Err(invalid(format!("the topic {} here is no copy of the source's", quoted(&name))));
    }
    let grown = Some(partitions).filter(|&count| count as usize > topic.partitions.len());
    if grown.is_some() || *topic.overrides != settings {
        let edits: Vec<_> = topic.overrides.keys().map(|name| (name.clone(), None)).chain(set).collect();
        admin::alter_topic(draft, &name, grown, Vec::new(), &edits)?;
    }
    Ok(())
}
