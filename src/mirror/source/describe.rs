//! The requests that ask the source about all but its records.

use std::collections::BTreeMap;
use std::sync::Arc;

use abreast_record::Offset;
use anyhow::Context;

use super::wire::{Reader, Writer};
use super::{Api, Source, check_code};
use crate::metadata::quoted;

const OFFSET_FETCH: Api = Api { name: "OffsetFetch", key: 9, versions: &[3], flexible_from: 6 };
const LIST_GROUPS: Api = Api { name: "ListGroups", key: 16, versions: &[4, 1], flexible_from: 3 };
const DESCRIBE_ACLS: Api = Api { name: "DescribeAcls", key: 29, versions: &[1], flexible_from: 2 };
const DESCRIBE_CONFIGS: Api = Api { name: "DescribeConfigs", key: 32, versions: &[1], flexible_from: 4 };
const DESCRIBE_LOG_DIRS: Api = Api { name: "DescribeLogDirs", key: 35, versions: &[1], flexible_from: 2 };
const DESCRIBE_USERS: Api = Api { name: "DescribeUserScramCredentials", key: 50, versions: &[0], flexible_from: 0 };

const TOPIC_RESOURCE: i8 = 2;
/// In a filter of ACLs, this matches everything.
const ANY: i8 = 1;
const SECURITY_DISABLED: i16 = 54;

/// One setting of a topic at the source.
pub struct SourceSetting {
    pub name: String,
    pub value: String,
    /// The topic has this value itself, and does not inherit it.
    pub is_own: bool,
    /// Nobody has set the value, on the topic or on a broker.
    pub is_default: bool,
}

/// One ACL at the source, with Kafka's codes.
#[derive(Debug)]
pub struct SourceAcl {
    pub resource_type: i8,
    pub name: Arc<str>,
    pub pattern_type: i8,
    pub principal: String,
    pub host: String,
    pub operation: i8,
    pub permission: i8,
}

/// One group at the source.
pub struct SourceGroup {
    pub name: String,
    pub protocol: String,
    /// Always false for a source before Kafka 2.6, which does not list this.
    pub has_members: bool,
}

/// A group's committed offset in one partition.
pub struct SourceCommit {
    pub topic: String,
    pub index: u32,
    pub offset: Offset,
    /// Kafka Streams keeps its stream time here.
    pub metadata: String,
}

/// The name is copied for each partition, so a long one could take much more memory than its response.
fn topic_name(topic: &mut Reader) -> anyhow::Result<String> {
    Some(topic.text()?).filter(|name| name.len() <= 255).context("the response has a topic's name that is too long")
}

impl Source {
    /// Each topic's settings, or why the source does not tell them.
    pub async fn settings(
        &self,
        topics: &[&str],
    ) -> anyhow::Result<BTreeMap<String, anyhow::Result<Vec<SourceSetting>>>> {
        let write = |request: &mut Writer| {
            _ = request.array(topics, |resource, name| _ = resource.i8(TOPIC_RESOURCE).text(name).length(None)).i8(0)
        };
        let read_setting = |setting: &mut Reader| {
            let (name, value) = (setting.text()?, setting.optional_text()?);
            let (_read_only, origin, _sensitive) = (setting.i8()?, setting.i8()?, setting.i8()?);
            setting.array(|synonym| Ok((synonym.text()?, synonym.text()?, synonym.i8()?)))?;
            Ok(value.map(|value| SourceSetting { name, value, is_own: origin == 1, is_default: origin == 5 }))
        };
        let read = |response: &mut Reader| {
            let _throttle_time = response.i32()?;
            response.array(|resource| {
                let (code, _message, _type, name) =
                    (resource.i16()?, resource.text()?, resource.i8()?, resource.text()?);
                let settings = resource.array(read_setting)?.into_iter().flatten().collect();
                Ok((name, check_code(code).map(|()| settings).context("its settings cannot be read")))
            })
        };
        Ok(self.call_any(&DESCRIBE_CONFIGS, write, read).await?.into_iter().collect())
    }

    /// Empty if the source has no authorizer.
    ///
    /// This needs Describe on the cluster. A user without that right is also shown only the groups that it may describe, and
    /// gets no error there. So only a success here proves that the source hides no group.
    pub async fn acls(&self) -> anyhow::Result<Vec<SourceAcl>> {
        let write = |request: &mut Writer| {
            _ = request.i8(ANY).optional_text(None).i8(ANY).optional_text(None).optional_text(None).i8(ANY).i8(ANY)
        };
        let read = |response: &mut Reader| {
            let (_throttle_time, code, _message) = (response.i32()?, response.i16()?, response.text()?);
            check_code(if code == SECURITY_DISABLED { 0 } else { code })?;
            response.array(|resource| {
                let (resource_type, name, pattern_type) =
                    (resource.i8()?, Arc::<str>::from(resource.text()?), resource.i8()?);
                resource.array(|acl| {
                    let (principal, host, operation, permission) = (acl.text()?, acl.text()?, acl.i8()?, acl.i8()?);
                    Ok(SourceAcl {
                        resource_type,
                        name: name.clone(),
                        pattern_type,
                        principal,
                        host,
                        operation,
                        permission,
                    })
                })
            })
        };
        Ok(self.call_any(&DESCRIBE_ACLS, write, read).await?.into_iter().flatten().collect())
    }

    /// The users who have SCRAM passwords.
    pub async fn users(&self) -> anyhow::Result<Vec<String>> {
        let read = |response: &mut Reader| {
            let (_throttle_time, code, _message) = (response.i32()?, response.i16()?, response.text()?);
            check_code(code)?;
            response.array(|user| {
                let (name, _code, _message) = (user.text()?, user.i16()?, user.text()?);
                user.array(|credential| Ok((credential.i8()?, credential.i32()?))).map(|_| name)
            })
        };
        self.call_any(&DESCRIBE_USERS, |request| _ = request.length(None), read).await
    }

    /// The groups that this broker coordinates.
    pub async fn groups(&self, broker: &str) -> anyhow::Result<Vec<SourceGroup>> {
        let in_any_state = |request: &mut Writer| {
            if request.version >= 4 {
                request.length(Some(0));
            }
        };
        let read = |response: &mut Reader| {
            let (_throttle_time, code) = (response.i32()?, response.i16()?);
            check_code(code)?;
            response.array(|group| {
                let (name, protocol) = (group.text()?, group.text()?);
                let has_members = group.version >= 4 && !["Empty", "Dead"].contains(&&*group.text()?);
                Ok(SourceGroup { name, protocol, has_members })
            })
        };
        self.call(broker, &LIST_GROUPS, in_any_state, read).await
    }

    /// A group's committed offsets.
    pub async fn committed(&self, coordinator: &str, group: &str) -> anyhow::Result<Vec<SourceCommit>> {
        let read = |response: &mut Reader| {
            let _throttle_time = response.i32()?;
            let topics = response.array(|topic| {
                let name = topic_name(topic)?;
                topic.array(|partition| {
                    let (index, offset, metadata, code) =
                        (partition.i32()?, partition.i64()?, partition.text()?, partition.i16()?);
                    check_code(code)?;
                    Ok(u64::try_from(offset).ok().map(|offset| SourceCommit {
                        topic: name.clone(),
                        index: index as u32,
                        offset: Offset(offset),
                        metadata,
                    }))
                })
            })?;
            check_code(response.i16()?)?;
            Ok(topics.into_iter().flatten().flatten().collect())
        };
        let calling = self.call(coordinator, &OFFSET_FETCH, |request| _ = request.text(group).length(None), read);
        calling.await.with_context(|| format!("the offsets of the group {}", quoted(group)))
    }

    /// The size in bytes of each replica on this broker, by topic and partition.
    pub async fn sizes(&self, broker: &str) -> anyhow::Result<Vec<((String, u32), u64)>> {
        let read = |response: &mut Reader| {
            let _throttle_time = response.i32()?;
            response.array(|directory| {
                let (_code, _path) = (directory.i16()?, directory.text()?);
                directory.array(|topic| {
                    let name = topic_name(topic)?;
                    topic.array(|replica| {
                        let (index, size, _lag, _is_future) =
                            (replica.i32()?, replica.i64()?, replica.i64()?, replica.i8()?);
                        Ok(((name.clone(), index as u32), size.max(0) as u64))
                    })
                })
            })
        };
        let directories = self.call(broker, &DESCRIBE_LOG_DIRS, |request| _ = request.length(None), read).await?;
        Ok(directories.into_iter().flatten().flatten().collect())
    }
}
