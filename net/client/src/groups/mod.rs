//! The [`Admin`] calls that describe consumer groups and manage their offsets.

mod coordinator;

use std::collections::{BTreeMap, BTreeSet};

use abreast_net::assignment::decode_assignment;
use abreast_net::consuming::group_lag;
use abreast_net::groups::{self as api, CONSUMER, GroupState, MemberIdentity, NO_GENERATION, OFFSETS_TOPIC};
use abreast_record::{NodeId, Offset};

use self::coordinator::no_such_group;
use crate::consumer::Selection;
use crate::coordinator::Coordinator;
use crate::{Admin, ConsumerBuilder, Error, ErrorCode, IsolationLevel, Position};

/// A consumer group, in a list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupSummary {
    /// The group's name.
    pub name: String,
    /// `Empty`, `PreparingRebalance`, `CompletingRebalance` or `Stable`.
    pub state: String,
    /// `consumer` if the group's members read topics. Empty if the group has only ever held offsets.
    pub protocol_type: String,
}

/// A consumer group, its members, and how far it has read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupDescription {
    /// The group's name.
    pub name: String,
    /// The group's state, as in [`GroupSummary::state`].
    pub state: String,
    /// Rises with each rebalance.
    pub generation: i32,
    /// The assignor in use, such as `range`. `None` unless the group is stable.
    pub assignor: Option<String>,
    /// The node that coordinates the group.
    pub coordinator: Option<NodeId>,
    /// The members, in order of id.
    pub members: Vec<GroupMember>,
    /// The partitions that are assigned to a member or have a committed offset, in order of topic.
    pub partitions: Vec<GroupPartition>,
}

/// One member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupMember {
    /// The member id, which the coordinator assigned.
    pub id: String,
    /// The `group.instance.id` of a static member. `None` for any other member.
    pub instance_id: Option<String>,
    /// The `client.id` that the member sent.
    pub client_id: String,
    /// The host that the member joined from.
    pub host: String,
    /// The topics and partitions that are assigned to the member. Empty during a rebalance.
    pub partitions: Vec<(String, u32)>,
}

/// A group's progress in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupPartition {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The committed offset, which is the offset of the next record that the group will read.
    pub committed: Option<Offset>,
    /// The partition's log start offset. `None` if the leader did not answer in time.
    pub log_start: Option<Offset>,
    /// The partition's high watermark. `None` if the leader did not answer in time.
    pub high_watermark: Option<Offset>,
    /// The id of the member that reads the partition.
    pub member: Option<String>,
}

impl GroupPartition {
    /// How many offsets the group has yet to read. The [expired](Self::expired) ones are not counted.
    pub fn lag(&self) -> Option<u64> {
        group_lag(self.committed, self.log_start, self.high_watermark).map(|behind| behind.lag)
    }

    /// How many offsets after the committed one were deleted before the group read them.
    pub fn expired(&self) -> Option<u64> {
        group_lag(self.committed, self.log_start, self.high_watermark).map(|behind| behind.expired)
    }
}

/// What a group's description knows of one partition, before the high watermark is added.
#[derive(Default)]
struct Progress {
    committed: Option<Offset>,
    /// The id of the member that the partition is assigned to.
    member: Option<String>,
}

impl Admin {
    /// Lists all groups, in order of name. If some groups have no coordinator, the call fails rather than return a
    /// partial list.
    pub async fn list_groups(&self) -> Result<Vec<GroupSummary>, Error> {
        let request = api::ListGroups { states: Vec::new() };
        let lists = self.ask_all_coordinators(OFFSETS_TOPIC, request, |listed| &listed.partitions).await?;
        let groups = lists.into_iter().flat_map(|listed| listed.groups);
        let groups: BTreeMap<_, _> = groups.map(|group| (group.group, (group.state, group.protocol_type))).collect();
        let summary =
            |(name, (state, protocol_type))| GroupSummary { name, state: format!("{state:?}"), protocol_type };
        Ok(groups.into_iter().map(summary).collect())
    }

    /// Describes a group's members, offsets and lag.
    pub async fn describe_group(&self, name: &str) -> Result<GroupDescription, Error> {
        let coordinator = Coordinator::existing(&self.cluster, name).await?;
        let group = coordinator.call(&api::DescribeGroup { group: name.into() }).await?;
        if group.state == GroupState::Dead {
            return Err(no_such_group(name));
        }
        let members = group.members.into_iter().map(|member| {
            let assignment = decode_assignment(&member.assignment).filter(|_| group.protocol_type == CONSUMER);
            let partitions = assignment.into_iter().flatten().flat_map(|(topic, indexes)| {
                indexes.into_iter().filter_map(move |index| Some((topic.clone(), index.try_into().ok()?)))
            });
            let MemberIdentity { id, instance } = member.name;
            let partitions = partitions.collect();
            GroupMember { id, instance_id: instance, client_id: member.client_id, host: member.client_host, partitions }
        });
        let members: Vec<_> = members.collect();
        let mut progress = BTreeMap::<(String, u32), Progress>::new();
        for (topic, partition, offset) in coordinator.committed(None, IsolationLevel::ReadUncommitted).await? {
            progress.entry((topic, partition)).or_default().committed = Some(offset);
        }
        for member in &members {
            member
                .partitions
                .iter()
                .for_each(|partition| progress.entry(partition.clone()).or_default().member = Some(member.id.clone()));
        }
        let names: BTreeSet<_> = progress.keys().map(|(topic, _)| topic.clone()).collect();
        let topics = self.describe(self.cluster.metadata(Some(names.into_iter().collect())).await?).await;
        let topics: BTreeMap<_, _> = topics.into_iter().map(|topic| (topic.name, topic.partitions)).collect();
        let partitions = progress.into_iter().map(|((topic, partition), Progress { committed, member })| {
            let described = topics.get(&topic).and_then(|all| all.get(partition as usize));
            let log_start = described.and_then(|described| described.log_start);
            let high_watermark = described.and_then(|described| described.high_watermark);
            GroupPartition { topic, partition, committed, log_start, high_watermark, member }
        });
        Ok(GroupDescription {
            name: name.into(),
            state: format!("{:?}", group.state),
            generation: group.generation,
            assignor: Some(group.protocol).filter(|protocol| !protocol.is_empty()),
            coordinator: coordinator.node(),
            partitions: partitions.collect(),
            members,
        })
    }

    /// Looks up the offset of `position` in each of these partitions.
    pub async fn find_offsets(
        &self,
        topic: &str,
        partitions: Vec<u32>,
        position: Position,
    ) -> Result<BTreeMap<u32, Offset>, Error> {
        ConsumerBuilder::new(self.cluster.clone(), Selection::Names([topic.into()].into()))
            .partitions(partitions)
            .start(position)
            .start_offsets()
            .await
    }

    /// Sets a group's offsets, each given with its topic and partition. Creates the group if it does not exist. Fails
    /// with `NonEmptyGroup` while the group has members.
    pub async fn reset_group_offsets(&self, name: &str, offsets: Vec<(String, u32, Offset)>) -> Result<(), Error> {
        let with_no_metadata = offsets.into_iter().map(|(topic, index, offset)| (topic, index, offset, String::new()));
        self.import_group_offsets(name, with_no_metadata.collect()).await
    }

    /// Like `reset_group_offsets`, with the metadata of each offset.
    #[doc(hidden)]
    pub async fn import_group_offsets(
        &self,
        name: &str,
        offsets: Vec<(String, u32, Offset, String)>,
    ) -> Result<(), Error> {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for (topic, index, offset, metadata) in offsets {
            let offset = offset.0.try_into().unwrap_or(i64::MAX);
            topics.entry(topic).or_default().push(api::PartitionOffset {
                partition: index as i32,
                offset,
                leader_epoch: -1,
                metadata,
            });
        }
        let coordinator = Coordinator::find(&self.cluster, name.into()).await?;
        let mut request = coordinator.commit_request(NO_GENERATION, MemberIdentity::NON_MEMBER, Vec::new());
        request.topics = topics.into_iter().collect();
        match coordinator.change(&request).await.and_then(|reply| coordinator.check(reply.topics)) {
            Err(error) if error.code() == Some(ErrorCode::UnknownMemberId) => {
                Err(coordinator.with_subject(Error::refused(ErrorCode::NonEmptyGroup, "the group has members")))
            }
            outcome => outcome,
        }
    }

    /// Deletes a group's offsets in some partitions of a topic. No member of the group may be reading that topic.
    pub async fn delete_group_offsets(&self, name: &str, topic: &str, partitions: Vec<u32>) -> Result<(), Error> {
        let coordinator = Coordinator::existing(&self.cluster, name).await?;
        let topics = vec![(topic.to_owned(), partitions.into_iter().map(|index| index as i32).collect())];
        coordinator.check(coordinator.call(&api::DeleteOffsets { group: name.into(), topics }).await?.topics)
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(&self, name: &str) -> Result<(), Error> {
        Coordinator::existing(&self.cluster, name).await?.call(&api::DeleteGroup { group: name.into() }).await.map(drop)
    }
}
