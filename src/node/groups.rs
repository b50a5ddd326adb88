//! Requests about groups, by either protocol. All but `find_coordinator` and `list_groups` are for the shard that
//! leads the group's partition, which [`crate::groups::partition_of`] names.

use abreast_net::access::Operation;
use abreast_net::admin::AdminChange;
use abreast_net::groups::{self as api, ByTopic, OFFSETS_TOPIC};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{MAX_BATCH_LEN, PartitionId};

use super::Visit;
use crate::access::On;
use crate::controller::Image;
use crate::groups::{Later, each, locate, partition_of};

fn unavailable(message: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::CoordinatorNotAvailable, message)
}

/// Keeps the offsets topic fit for its job, whoever makes or alters it.
pub(super) fn guard_offsets_topic(image: &Image, change: &mut AdminChange) -> Result<(), Refusal> {
    match change {
        AdminChange::CreateTopic { name, settings, .. } if name == OFFSETS_TOPIC => {
            let own = [
                ("cleanup.policy", "compact".to_owned()),
                ("segment.bytes", image.cluster_settings().offsets_segment_bytes.to_string()),
                ("max.message.bytes", MAX_BATCH_LEN.to_string()),
            ];
            settings.splice(..0, own.map(|(name, value)| (name.to_owned(), Some(value))));
        }
        AdminChange::AlterTopic { name, partitions, assignment, .. }
            if name == OFFSETS_TOPIC && (partitions.is_some() || !assignment.is_empty()) =>
        {
            let message = format!("{OFFSETS_TOPIC} cannot grow, because groups would lose their offsets");
            return Err(Refusal::new(ErrorCode::InvalidPartitions, message));
        }
        _ => {}
    }
    Ok(())
}

impl Visit {
    fn check_member(&self, operation: Operation, group: &str) -> Result<(), Refusal> {
        self.check(operation, On::Group(group))?;
        if group.is_empty() {
            Err(Refusal::new(ErrorCode::InvalidGroupId, "the group's name is empty"))
        } else {
            Ok(())
        }
    }

    /// Takes out the topics on which the client lacks the right.
    fn withhold<T>(&self, operation: Operation, topics: &mut ByTopic<T>) -> ByTopic<T> {
        topics.extract_if(.., |(topic, _)| self.check(operation, On::Topic(topic)).is_err()).collect()
    }

    /// Only coordinators write to the offsets topic.
    pub(super) fn check_writable(&self, partition: PartitionId) -> Result<(), Refusal> {
        match self.control.view.borrow().image.topics.get(&partition.topic) {
            Some(topic) if &*topic.name == OFFSETS_TOPIC => {
                Err(Refusal::new(ErrorCode::InvalidTopic, format!("{OFFSETS_TOPIC} is internal, and takes no records")))
            }
            _ => Ok(()),
        }
    }

    pub async fn find_coordinator(&self, request: api::FindCoordinator) -> Result<api::Coordinator, Refusal> {
        self.check(Operation::Describe, On::Group(&request.group))?;
        if self.image().topic_named(OFFSETS_TOPIC).is_none() {
            let made = self.create_offsets_topic().await;
            made.map_err(|refusal| unavailable(format_args!("{OFFSETS_TOPIC} could not be made: {refusal}")))?;
        }
        let image = self.image();
        let leader = partition_of(&image, &request.group).and_then(|id| image.partition(id)?.leader);
        let offline = || unavailable(format_args!("the group's partition of {OFFSETS_TOPIC} has no leader"));
        Ok(api::Coordinator { node: leader.ok_or_else(offline)? })
    }

    async fn answer<T>(&self, later: Later<T>) -> Result<T, Refusal> {
        later.await.unwrap_or_else(|_| Err(self.groups.not_coordinator()))
    }

    pub async fn join_group(&self, mut request: api::JoinGroup) -> Result<api::Joined, Refusal> {
        request.client_host = crate::groups::host_name(self.visitor().address);
        self.check_member(Operation::Read, &request.group)?;
        self.answer(self.groups.ask(&request.group.clone(), |it, context| it.join(context, request))?).await
    }

    pub async fn sync_group(&self, request: api::SyncGroup) -> Result<api::Synced, Refusal> {
        self.check_member(Operation::Read, &request.group)?;
        match self.groups.ask(&request.group.clone(), |it, context| it.sync(context, request)) {
            // The rebalance was lost with the last coordinator, and Kafka's clients expect no other error here.
            Err(refusal) if refusal.code() == ErrorCode::CoordinatorLoadInProgress => {
                Err(Refusal::new(ErrorCode::RebalanceInProgress, refusal.message))
            }
            later => self.answer(later?).await,
        }
    }

    pub async fn heartbeat(&self, request: api::Heartbeat) -> Result<api::Heard, Refusal> {
        self.check_member(Operation::Read, &request.group)?;
        match self.groups.ask(&request.group, |it, context| it.heartbeat(context, &request)) {
            // No session runs out while the groups are being read.
            Err(refusal) if refusal.code() == ErrorCode::CoordinatorLoadInProgress => Ok(api::Heard),
            outcome => outcome,
        }
    }

    pub async fn leave_group(&self, request: api::LeaveGroup) -> Result<api::Left, Refusal> {
        self.check_member(Operation::Read, &request.group)?;
        let (left, later) = self.groups.ask(&request.group.clone(), |it, context| Ok(it.leave(context, request)))?;
        self.answer(later).await.map(|()| left)
    }

    /// A partition that does not exist is reported as such, whatever else is wrong. If there is one, a refusal of the
    /// rest becomes the outcome of each.
    pub async fn commit_offsets(&self, mut request: api::CommitOffsets) -> Result<api::OffsetsCommitted, Refusal> {
        self.check(Operation::Read, On::Group(&request.group))?;
        let denied = self.withhold(Operation::Read, &mut request.topics);
        let image = self.image();
        let exists = |topic: &str, offset: &api::PartitionOffset| locate(&image, topic, offset.partition).is_some();
        let all_exist = request.topics.iter().all(|(topic, offsets)| offsets.iter().all(|it| exists(topic, it)));
        let asked = (!all_exist).then(|| request.topics.clone());
        let committing = async {
            let (topics, later) = self.groups.ask(&request.group.clone(), |it, context| it.commit(context, request))?;
            self.answer(later).await.map(|()| topics)
        };
        let mut topics = match (committing.await, asked) {
            (Err(refusal), Some(asked)) => each(asked, |topic, offset| {
                let code = if exists(topic, &offset) { refusal.code() } else { ErrorCode::UnknownTopicOrPartition };
                (offset.partition, code.into())
            }),
            (outcome, _) => outcome?,
        };
        topics.extend(each(denied, |_, offset| (offset.partition, ErrorCode::TopicAuthorizationFailed.into())));
        Ok(api::OffsetsCommitted { topics })
    }

    pub async fn fetch_offsets(&self, mut request: api::FetchOffsets) -> Result<api::FetchedOffsets, Refusal> {
        self.check(Operation::Describe, On::Group(&request.group))?;
        let denied =
            request.topics.as_mut().map(|topics| self.withhold(Operation::Describe, topics)).unwrap_or_default();
        let mut topics =
            self.groups.ask(&request.group.clone(), |it, context| it.fetch_offsets(context, request))?.topics;
        topics.retain(|(topic, _)| self.may(Operation::Describe, On::Topic(topic)));
        Ok(api::FetchedOffsets { topics, denied })
    }

    pub async fn describe_group(&self, request: api::DescribeGroup) -> Result<api::DescribedGroup, Refusal> {
        self.check(Operation::Describe, On::Group(&request.group))?;
        self.groups.ask(&request.group, |it, _| Ok(it.describe(&request.group)))
    }

    pub async fn list_groups(&self, request: api::ListGroups) -> Result<api::ListedGroups, Refusal> {
        self.check_known()?;
        let mut listed = self.groups.list(&request)?;
        if !self.may(Operation::Describe, On::Cluster) {
            listed.groups.retain(|it| self.may(Operation::Describe, On::Group(&it.group)));
        }
        Ok(listed)
    }

    pub async fn delete_group(&self, request: api::DeleteGroup) -> Result<api::GroupDeleted, Refusal> {
        self.check(Operation::Delete, On::Group(&request.group))?;
        let later = self.groups.ask(&request.group, |it, context| it.delete(context, &request.group))?;
        self.answer(later).await.map(|()| api::GroupDeleted)
    }

    pub async fn delete_offsets(&self, mut request: api::DeleteOffsets) -> Result<api::OffsetsDeleted, Refusal> {
        self.check_member(Operation::Delete, &request.group)?;
        let denied = self.withhold(Operation::Read, &mut request.topics);
        let (mut topics, later) =
            self.groups.ask(&request.group.clone(), |it, context| it.delete_offsets(context, request))?;
        topics.extend(each(denied, |_, index| (index, ErrorCode::TopicAuthorizationFailed.into())));
        self.answer(later).await.map(|()| api::OffsetsDeleted { topics })
    }
}
