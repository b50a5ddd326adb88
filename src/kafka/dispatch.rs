//! Passing each request to its handler, and encoding the response.

use std::cell::Cell;

use bytes::{BufMut, BytesMut};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use tokio::time::Instant;

use super::connection::{Connection, ConnectionError, EncodedResponse};
use super::memory::Reservation;
use super::requests::{Header, Request};

/// How much memory must be free before the node builds a response that may be much longer than its request.
const RESPONSE_HEADROOM_BYTES: usize = 256 << 10;

/// Encodes the length prefix and the response header, for a body of `len` bytes.
pub(super) fn response_header(correlation_id: i32, flexible: bool, len: usize) -> BytesMut {
    let mut response_header = BytesMut::new();
    response_header.put_u32((4 + usize::from(flexible) + len) as u32);
    response_header.put_i32(correlation_id);
    response_header.put_bytes(0, flexible.into());
    response_header
}

impl Header {
    /// Encodes the response to the request that had this header.
    pub(super) fn respond<R: Encodable + HeaderVersion>(&self, response: &R) -> EncodedResponse {
        let encode = || {
            let len = response.compute_size(self.version)?;
            let mut frame = response_header(self.correlation_id, R::header_version(self.version) > 0, len);
            frame.reserve(len);
            response.encode(&mut frame, self.version).map(|()| vec![frame.freeze()])
        };
        encode().map_err(|error| ConnectionError::Refused(format!("the response cannot be encoded: {error}")))
    }
}

impl Connection {
    /// Handles any request except Produce. `reservation` is the memory of the request itself.
    pub(super) async fn handle_request(
        &self,
        header: Header,
        request: Request,
        mut reservation: Reservation,
    ) -> EncodedResponse {
        use Request::*;
        // These requests wait for the group's other members. By then the coordinator has taken the data that it keeps,
        // so the request is no longer counted.
        if let JoinGroup(_) | SyncGroup(_) = request {
            reservation.set(0);
        }
        let memory = &self.memory;
        let transferred = Cell::new(0);
        let handling = async {
            // These requests collect their responses from other tasks. Without the lock, any number of them could pass
            // the memory check below before the first response is counted.
            let collects = matches!(
                request,
                OffsetFetch(_)
                    | DescribeGroups(_)
                    | ConsumerGroupDescribe(_)
                    | ListGroups(_)
                    | DescribeLogDirs(_)
                    | DescribeProducers(_)
                    | DescribeTransactions(_)
                    | ListTransactions(_)
            );
            let _lock = if collects { memory.collect_lock.acquire().await.ok() } else { None };
            // A long request has already waited for memory. It must not wait again while it holds a reservation.
            if !reservation.holds_memory()
                && !matches!(
                    request,
                    Fetch(_)
                        | Heartbeat(_)
                        | ConsumerGroupHeartbeat(_)
                        | OffsetCommit(_)
                        | TxnOffsetCommit(_)
                        | EndTxn(_)
                        | ApiVersions(_)
                        | SaslHandshake(_)
                        | SaslAuthenticate(_)
                )
            {
                memory.empty_reservation().grow(RESPONSE_HEADROOM_BYTES).await;
            }
            self.route(&header, request, reservation.holds_memory()).await
        };
        tokio::select! {
            biased;
            response = handling => response,
            () = memory.wait_until_overdue(Instant::now(), &transferred), if reservation.holds_memory() => {
                Err(ConnectionError::TooSlow)
            }
        }
    }

    async fn route(&self, header: &Header, request: Request, holds_memory: bool) -> EncodedResponse {
        let version = header.version;
        match request {
            Request::Produce(_) => unreachable!("a Produce request is started as soon as it is read"),
            Request::Fetch(request) => Ok(self.fetch(header, request, holds_memory).await),
            Request::ListOffsets(request) => header.respond(&self.list_offsets(version, request).await),
            Request::OffsetForLeaderEpoch(request) => header.respond(&self.offset_for_leader_epoch(request).await),
            Request::DeleteRecords(request) => header.respond(&self.delete_records(request).await),
            Request::InitProducerId(request) => header.respond(&self.init_producer_id(version, request).await),
            Request::AddPartitionsToTxn(request) => {
                header.respond(&self.add_partitions_to_txn(version, request).await?)
            }
            Request::AddOffsetsToTxn(request) => header.respond(&self.add_offsets_to_txn(version, request).await?),
            Request::EndTxn(request) => header.respond(&self.end_txn(version, request).await?),
            Request::TxnOffsetCommit(request) => header.respond(&self.commit_offsets_in_txn(version, request).await),
            Request::WriteTxnMarkers(request) => header.respond(&self.write_txn_markers(request).await),
            Request::DescribeProducers(request) => header.respond(&self.describe_producers(request).await),
            Request::DescribeTransactions(request) => header.respond(&self.describe_transactions(request).await),
            Request::ListTransactions(request) => header.respond(&self.list_transactions(request).await),
            Request::ApiVersions(request) => header.respond(&self.api_versions(version, request)),
            Request::Metadata(request) => header.respond(&self.metadata(version, request).await),
            Request::DescribeTopicPartitions(request) => header.respond(&self.describe_topic_partitions(request)),
            Request::DescribeCluster(request) => header.respond(&self.describe_cluster(request)),
            Request::DescribeLogDirs(request) => header.respond(&self.describe_log_dirs(request).await),
            Request::DescribeQuorum(request) => header.respond(&self.describe_quorum(version, request).await),
            Request::UnregisterBroker(request) => header.respond(&self.unregister_broker(request).await),
            Request::UpdateFeatures(request) => header.respond(&self.update_features(version, request).await),
            Request::ElectLeaders(request) => header.respond(&self.elect_leaders(request).await),
            Request::ListPartitionReassignments(request) => header.respond(&self.list_reassignments(request)),
            Request::AlterPartitionReassignments(request) => header.respond(&self.alter_reassignments(request).await),

            Request::SaslHandshake(request) => header.respond(&self.sasl_handshake(version, request)),
            Request::SaslAuthenticate(request) => header.respond(&self.sasl_authenticate(request).await?),
            Request::DescribeAcls(request) => header.respond(&self.describe_acls(request)),
            Request::CreateAcls(request) => header.respond(&self.create_acls(request).await),
            Request::DeleteAcls(request) => header.respond(&self.delete_acls(request).await),
            Request::DescribeClientQuotas(request) => header.respond(&self.describe_client_quotas(request)),
            Request::AlterClientQuotas(request) => header.respond(&self.alter_client_quotas(request).await),
            Request::DescribeUserScramCredentials(request) => header.respond(&self.describe_users(request)),
            Request::AlterUserScramCredentials(request) => header.respond(&self.alter_users(request).await),

            Request::CreateTopics(request) => header.respond(&self.create_topics(request).await),
            Request::CreatePartitions(request) => header.respond(&self.create_partitions(request).await),
            Request::DeleteTopics(request) => header.respond(&self.delete_topics(request).await),
            Request::DescribeConfigs(request) => header.respond(&self.describe_configs(request)),
            Request::ListConfigResources(request) => header.respond(&self.list_config_resources(version, request)),
            Request::AlterConfigs(request) => header.respond(&self.alter_configs(request).await),
            Request::IncrementalAlterConfigs(request) => header.respond(&self.incremental_alter_configs(request).await),
            Request::FindCoordinator(request) => header.respond(&self.find_coordinators(version, request).await),
            Request::JoinGroup(request) => header.respond(&self.join_group(header, request).await),
            Request::SyncGroup(request) => header.respond(&self.sync_group(version, request).await),
            Request::Heartbeat(request) => header.respond(&self.heartbeat(request).await),
            Request::ConsumerGroupHeartbeat(request) => header.respond(&self.consumer_heartbeat(header, request).await),
            Request::ConsumerGroupDescribe(request) => header.respond(&self.describe_consumer_groups(request).await),
            Request::LeaveGroup(request) => header.respond(&self.leave_group(version, request).await),
            Request::OffsetCommit(request) => header.respond(&self.commit_offsets(version, request).await),
            Request::OffsetFetch(request) => header.respond(&self.fetch_offsets(version, request).await),
            Request::OffsetDelete(request) => header.respond(&self.delete_offsets(request).await),
            Request::DescribeGroups(request) => header.respond(&self.describe_groups(request).await),
            Request::ListGroups(request) => header.respond(&self.list_groups(request).await),
            Request::DeleteGroups(request) => header.respond(&self.delete_groups(request).await),
        }
    }
}
