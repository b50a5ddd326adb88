//! Finds a group's coordinator, and commits and fetches the group's offsets.

use std::sync::Arc;

use abreast_net::groups::{self as api, ByTopic, OFFSETS_TOPIC, Outcome};
use abreast_net::transactions::FetchStableOffsets;
use abreast_record::Offset;

use crate::cluster::Cluster;
use crate::coordinator::Coordinator;
use crate::{Error, ErrorCode, IsolationLevel};

impl Coordinator {
    /// Finds a group's coordinator. If the offsets topic does not exist, a node is asked to create it.
    pub async fn find(cluster: &Arc<Cluster>, group: String) -> Result<Coordinator, Error> {
        Coordinator::find_in(cluster, OFFSETS_TOPIC, &group, &api::FindCoordinator { group: group.clone() }).await
    }

    /// Finds the coordinator without creating the offsets topic. If that topic does not exist, neither does the group.
    pub async fn existing(cluster: &Arc<Cluster>, group: &str) -> Result<Coordinator, Error> {
        Coordinator::existing_in(cluster, OFFSETS_TOPIC, group).await.map_err(|error| match error.code() {
            Some(ErrorCode::UnknownTopicOrPartition) => no_such_group(group),
            _ => error,
        })
    }

    pub async fn commit(
        &self,
        generation: i32,
        member: api::MemberIdentity,
        offsets: ByTopic<(u32, Offset)>,
    ) -> Result<(), Error> {
        self.check(self.change(&self.commit_request(generation, member, offsets)).await?.topics)
    }

    /// Like [`commit`](Self::commit), but a topic that does not exist is no error.
    pub async fn commit_existing(
        &self,
        generation: i32,
        member: api::MemberIdentity,
        offsets: ByTopic<(u32, Offset)>,
    ) -> Result<(), Error> {
        let mut topics = self.change(&self.commit_request(generation, member, offsets)).await?.topics;
        for (_, outcomes) in &mut topics {
            outcomes.retain(|(_, outcome)| outcome.error() != Some(ErrorCode::UnknownTopicOrPartition));
        }
        self.check(topics)
    }

    pub fn commit_request(
        &self,
        generation: i32,
        member: api::MemberIdentity,
        offsets: ByTopic<(u32, Offset)>,
    ) -> api::CommitOffsets {
        let to_wire = |(partition, offset): (u32, Offset)| api::PartitionOffset {
            partition: partition as i32,
            offset: offset.0.try_into().unwrap_or(i64::MAX),
            leader_epoch: -1,
            metadata: String::new(),
        };
        let topics = offsets.into_iter().map(|(topic, offsets)| (topic, offsets.into_iter().map(to_wire).collect()));
        api::CommitOffsets { group: self.key.clone(), generation, member, retention: None, topics: topics.collect() }
    }

    /// Fails with the error of the first partition that was refused. Other partitions may have been accepted.
    pub fn check(&self, topics: ByTopic<(i32, Outcome)>) -> Result<(), Error> {
        for (topic, outcomes) in topics {
            if let Some((index, code)) = outcomes.iter().find_map(|&(index, outcome)| Some((index, outcome.error()?))) {
                let cause = match code {
                    ErrorCode::UnknownTopicOrPartition => "there is no such partition",
                    ErrorCode::TopicAuthorizationFailed => "this user is not allowed to read the topic",
                    ErrorCode::GroupSubscribedToTopic => "a member of the group reads the topic",
                    _ => "the coordinator refused the request for this partition",
                };
                return Err(self.with_subject(Error::refused(code, format!("{topic}-{index}: {cause}"))));
            }
        }
        Ok(())
    }

    /// Fetches the group's committed offsets, each with its topic and partition. Under `ReadCommitted`, this waits while
    /// an open transaction has one of the offsets.
    pub async fn committed(
        &self,
        topics: Option<ByTopic<i32>>,
        isolation: IsolationLevel,
    ) -> Result<Vec<(String, u32, Offset)>, Error> {
        let denied = |index| (index, ErrorCode::TopicAuthorizationFailed.into());
        let request = api::FetchOffsets { group: self.key.clone(), topics };
        let fetched = match isolation {
            IsolationLevel::ReadUncommitted => self.call(&request).await?,
            IsolationLevel::ReadCommitted => self.call(&FetchStableOffsets(request)).await?.0,
        };
        self.check(
            fetched
                .denied
                .into_iter()
                .map(|(topic, indexes)| (topic, indexes.into_iter().map(denied).collect()))
                .collect(),
        )?;
        let offsets = fetched.topics.into_iter().flat_map(|(topic, offsets)| {
            offsets.into_iter().filter_map(move |entry| {
                Some((topic.clone(), entry.partition.try_into().ok()?, Offset(entry.offset.try_into().ok()?)))
            })
        });
        Ok(offsets.collect())
    }
}

pub(super) fn no_such_group(name: &str) -> Error {
    Error::refused(ErrorCode::GroupIdNotFound, format!("there is no group {name:?}"))
}
