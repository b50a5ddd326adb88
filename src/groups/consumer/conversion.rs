//! A group's conversion from the classic protocol to the consumer protocol, and back. Its offsets stay, and each member
//! keeps its partitions.

use std::collections::BTreeSet;

use abreast_config::GroupSettings;
use abreast_net::assignment::{decode_assignment, encode_assignment};
use abreast_net::groups::CONSUMER;
use abreast_net::{ErrorCode, Refusal};

use super::describe::with_names;
use super::member::ConsumerMember;
use super::{ConsumerGroup, MemberState, RecordKey};
use crate::groups::Context;
use crate::groups::coordinator::OnCommit;
use crate::groups::group::{Group, rebalancing};
use crate::groups::offsets::partition_ids;
use crate::groups::records::{GroupMetadata, MemberProfile};

fn cannot_convert(cause: &str) -> Refusal {
    let message = format!("the group has members of the classic protocol, and cannot be converted, because {cause}");
    Refusal::new(ErrorCode::GroupIdNotFound, message)
}

impl Group {
    pub(super) fn convert_to_consumer_protocol(
        &mut self,
        context: &Context,
        settings: &GroupSettings,
    ) -> Result<(), Refusal> {
        let epoch = if self.members.is_empty() { 1 } else { self.generation.max(1) };
        let mut consumer = ConsumerGroup::new(epoch);
        let mut owned = Vec::new();
        for (id, member) in &self.members {
            let profile = &member.profile;
            if !context.settings.group_migration.allows_upgrade() {
                return Err(cannot_convert("group.consumer.migration.policy does not allow that"));
            }
            let subscription = profile.subscription().filter(|_| self.protocol_type == CONSUMER);
            let subscription = subscription.ok_or_else(|| cannot_convert("they are not plain consumers"))?;
            let assignment = decode_assignment(&profile.assignment).filter(|_| !self.has_user_data);
            let assignment = assignment.ok_or_else(|| cannot_convert("their assignor has data of its own"))?;
            let mut target = partition_ids(context.image, &assignment);
            owned.push((id, partition_ids(context.image, &subscription.owned)));
            target.retain(|partition| !consumer.held.contains(partition));
            let assigned = target.iter().map(|&partition| (partition, epoch)).collect();
            let state = MemberState {
                epoch: self.generation,
                previous_epoch: self.generation,
                assigned,
                target,
                ..Default::default()
            };
            let mut member = ConsumerMember::new(profile.clone().update(subscription.topics, state), context.now);
            member.renew_session(context.now, settings);
            consumer.insert(id.clone(), member);
        }
        // A cooperative member goes on reading what it had before a rebalance, until it has joined again without it.
        for (id, mut partitions) in owned {
            partitions.retain(|partition| !consumer.held.contains(partition));
            consumer.change_member(id, |member| {
                member.state.assigned.extend(partitions.iter().map(|&partition| (partition, epoch)));
                member.state.target.extend(partitions);
            });
        }
        context.check_memory(consumer.memory_bytes().saturating_sub(self.member_bytes()))?;
        if !consumer.is_empty() {
            consumer.raise_epoch();
            tracing::info!(group = &*self.name, "the group now uses the consumer protocol");
        }
        self.members.values_mut().for_each(|member| member.fail_requests(&rebalancing()));
        self.pending_members.clear();
        let empty =
            GroupMetadata { protocol_type: CONSUMER.into(), formed_at: context.clock, ..GroupMetadata::default() };
        self.restore(empty, context.now);
        self.consumer = Some(Box::new(consumer));
        Ok(())
    }

    /// The stored generation has no leader. By that, a later coordinator knows that the group still has to rebalance.
    pub fn convert_to_classic_protocol(&mut self, context: &Context) {
        let Some(consumer) = self.consumer.take() else { return };
        let keys = consumer.members.keys().cloned().map(RecordKey::Member);
        self.journal.note(keys.chain(consumer.changed).chain([RecordKey::Group]));
        let members = consumer.members.into_iter().filter_map(|(id, ConsumerMember { state, .. })| {
            let held: BTreeSet<_> = state.held().collect();
            let classic = state.classic?;
            let profile = MemberProfile {
                instance: state.instance,
                client_id: state.client_id,
                client_host: state.client_host,
                session_timeout_ms: classic.session_timeout_ms,
                rebalance_timeout_ms: state.rebalance_timeout_ms,
                protocols: classic.protocols,
                assignment: encode_assignment(&with_names(context.image, &held)),
            };
            Some((id, profile))
        });
        let members: Vec<_> = members.collect();
        let generation = if members.is_empty() { 0 } else { consumer.state.target_epoch };
        self.restore(GroupMetadata { generation, members, ..self.to_metadata() }, context.now);
        let mut offered = self.members.values().take(1).flat_map(|member| &member.profile.protocols);
        self.protocol =
            offered.find(|(name, _)| self.all_support(name)).map(|(name, _)| name.clone()).unwrap_or_default();
        self.pending_store = Some(OnCommit::Nothing);
        if !self.members.is_empty() {
            tracing::info!(group = &*self.name, "the group now uses the classic protocol");
            self.rebalance(context);
        }
    }

    /// Must follow each change that may have removed a member of a group of the consumer protocol.
    pub fn after_members_changed(&mut self, context: &Context) {
        let Some(consumer) = self.consumer.as_ref().filter(|consumer| !consumer.changed.is_empty()) else { return };
        if consumer.is_empty() {
            // The retention of the group's offsets counts from now.
            self.formed_at = context.clock;
        } else if context.settings.group_migration.allows_downgrade()
            && consumer.members.values().all(|member| member.state.classic.is_some())
        {
            self.convert_to_classic_protocol(context);
        }
    }
}
