//! Passing each request to what answers it, and encoding the response.

use std::cell::Cell;

use bytes::{BufMut, BytesMut};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use tokio::time::Instant;

use super::connection::{Connection, Hangup, Response};
use super::memory::Held;
use super::requests::{Header, Request};

/// Room that must be free before a response is built whose length the request does not bound.
const LONG_RESPONSE: usize = 256 << 10;

/// The length and the header, for a body of `len` bytes.
pub(super) fn head(correlation: i32, flexible: bool, len: usize) -> BytesMut {
    let mut head = BytesMut::new();
    head.put_u32((4 + usize::from(flexible) + len) as u32);
    head.put_i32(correlation);
    head.put_bytes(0, flexible.into());
    head
}

impl Header {
    pub(super) fn respond<R: Encodable + HeaderVersion>(&self, response: &R) -> Response {
        let encode = || {
            let len = response.compute_size(self.version)?;
            let mut frame = head(self.correlation, R::header_version(self.version) > 0, len);
            frame.reserve(len);
            response.encode(&mut frame, self.version).map(|()| vec![frame.freeze()])
        };
        encode().map_err(|error| Hangup::Refused(format!("its response cannot be encoded: {error}")))
    }
}

impl Connection {
    /// `held` is the request's memory.
    pub(super) async fn answer(&self, header: Header, request: Request, mut held: Held) -> Response {
        use Request::*;
        // These wait for the group's other members, and by then the coordinator has taken what it keeps.
        if let JoinGroup(_) | SyncGroup(_) = request {
            held.set(0);
        }
        let (memory, nothing_moved) = (&self.memory, Cell::new(0));
        let answering = async {
            // These gather from other tasks, so any number could pass the check below before one is counted.
            let gathers = matches!(request, OffsetFetch(_) | DescribeGroups(_) | ListGroups(_) | DescribeLogDirs(_));
            let _turn = if gathers { memory.gathering.acquire().await.ok() } else { None };
            // A long request has waited for room already, and must not wait again while it holds some.
            if !held.is_something()
                && !matches!(
                    request,
                    Fetch(_) | Heartbeat(_) | OffsetCommit(_) | ApiVersions(_) | SaslHandshake(_) | SaslAuthenticate(_)
                )
            {
                memory.nothing().grow(LONG_RESPONSE).await;
            }
            self.route(&header, request, held.is_something()).await
        };
        tokio::select! {
            biased;
            response = answering => response,
            () = memory.overdue(Instant::now(), &nothing_moved), if held.is_something() => Err(Hangup::TooSlow),
        }
    }

    async fn route(&self, header: &Header, request: Request, holds_memory: bool) -> Response {
        let version = header.version;
        match request {
            Request::Produce(_) => unreachable!("a write is begun as it arrives"),
            Request::Fetch(request) => Ok(self.fetch(header, request, holds_memory).await),
            Request::ListOffsets(request) => header.respond(&self.list_offsets(version, request).await),
            Request::OffsetForLeaderEpoch(request) => header.respond(&self.epoch_ends(request).await),
            Request::DeleteRecords(request) => header.respond(&self.delete_records(request).await),
            Request::InitProducerId(request) => header.respond(&self.init_producer(request)),
            Request::ApiVersions(request) => header.respond(&self.api_versions(version, request)),
            Request::Metadata(request) => header.respond(&self.metadata(version, request).await),
            Request::DescribeTopicPartitions(request) => header.respond(&self.describe_partitions(request)),
            Request::DescribeCluster(request) => header.respond(&self.describe_cluster(request)),
            Request::DescribeLogDirs(request) => header.respond(&self.describe_log_dirs(request).await),
            Request::ElectLeaders(request) => header.respond(&self.elect_leaders(request).await),
            Request::ListPartitionReassignments(request) => header.respond(&self.list_moves(request)),
            Request::AlterPartitionReassignments(request) => header.respond(&self.reassign(request).await),

            Request::SaslHandshake(request) => header.respond(&self.begin_login(version, request)),
            Request::SaslAuthenticate(request) => header.respond(&self.log_in(request).await),
            Request::DescribeAcls(request) => header.respond(&self.describe_acls(request)),
            Request::CreateAcls(request) => header.respond(&self.create_acls(request).await),
            Request::DeleteAcls(request) => header.respond(&self.delete_acls(request).await),
            Request::DescribeClientQuotas(request) => header.respond(&self.describe_quotas(request)),
            Request::DescribeUserScramCredentials(request) => header.respond(&self.describe_users(request)),
            Request::AlterUserScramCredentials(request) => header.respond(&self.alter_users(request).await),

            Request::CreateTopics(request) => header.respond(&self.create_topics(request).await),
            Request::CreatePartitions(request) => header.respond(&self.create_partitions(request).await),
            Request::DeleteTopics(request) => header.respond(&self.delete_topics(request).await),
            Request::DescribeConfigs(request) => header.respond(&self.describe_configs(request)),
            Request::AlterConfigs(request) => header.respond(&self.replace_configs(request).await),
            Request::IncrementalAlterConfigs(request) => header.respond(&self.edit_configs(request).await),
            Request::FindCoordinator(request) => header.respond(&self.find_coordinators(version, request).await),
            Request::JoinGroup(request) => header.respond(&self.join_group(header, request).await),
            Request::SyncGroup(request) => header.respond(&self.sync_group(version, request).await),
            Request::Heartbeat(request) => header.respond(&self.heartbeat(request).await),
            Request::LeaveGroup(request) => header.respond(&self.leave_group(version, request).await),
            Request::OffsetCommit(request) => header.respond(&self.commit_offsets(request).await),
            Request::OffsetFetch(request) => header.respond(&self.fetch_offsets(version, request).await),
            Request::OffsetDelete(request) => header.respond(&self.delete_offsets(request).await),
            Request::DescribeGroups(request) => header.respond(&self.describe_groups(request).await),
            Request::ListGroups(request) => header.respond(&self.list_groups(request).await),
            Request::DeleteGroups(request) => header.respond(&self.delete_groups(request).await),
        }
    }
}
