//! Every setting: its name, type, default, range and explanation.

use std::path::PathBuf;
use std::time::Duration;

use abreast_record::{Compression, NodeId};

use crate::setting::SettingValue;
use crate::setting::ValueKind::{Boolean, Hidden, Number, NumberOrNone, Text};
use crate::{
    Address, Cleanup, ClientAuth, ClusterName, CompressionType, ConfigError, Disabled, JaasUsers, KeySource, List,
    ListenerAddresses, ListenerName, LogFormat, MigrationPolicy, Overrides, Percentage, PrincipalRules, ProtocolMap,
    Ratio, ReplicaList, ReplicationTransport, Roles, SaslMechanism, Secret, Setting, StoreFormat, TimestampType,
    TlsVersions, Users, Voter,
};

const MAX_LONG: i64 = i64::MAX;
const MAX_INT: i64 = i32::MAX as i64;
const DAY_MILLIS: i64 = 86_400_000;

/// Declares a struct of typed settings, and the constant `ALL` with a [`Setting`] for each field. A field's doc comment
/// is the explanation that users see.
macro_rules! settings {
    ($(#[$doc:meta])* $struct:ident {$(
        $(#[doc = $text:literal])+
        $field:ident: $type:ty = $name:literal $(or $cluster_name:literal)?, $kind:expr $(, default $default:literal)? $(, since level $level:literal)?;
    )*}) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $struct {
            $($(#[doc = $text])+ pub $field: $type,)*
        }

        impl $struct {
            pub const ALL: &[Setting] = &[$(Setting {
                name: $name,
                cluster_name: [$($cluster_name,)? $name][0],
                default: [$(Some($default),)? None][0],
                level: [$($level,)? 1][0],
                explanation: concat!($($text),+).trim_ascii(),
                kind: $kind,
                value_type: <$type as SettingValue>::TYPE,
                is_valid: |text| <$type as SettingValue>::parse(text).is_some(),
            }),*];

            pub(crate) fn read(layers: &[&Overrides]) -> Result<$struct, ConfigError> {
                let mut all = Self::ALL.iter();
                Ok($struct { $($field: all.next().expect("there is a setting for each field").typed(layers)?,)* })
            }
        }
    };
}

settings! {
    /// The settings of one node, which it reads from its file when it starts.
    NodeSettings {
        /// This node's number, unique in the cluster.
        node_id: NodeId = "node.id", Number(0, MAX_INT);
        /// The cluster that this node belongs to. 16 hexadecimal digits are the id of a cluster that exists. Any other value,
        /// such as Kafka's `CLUSTER_ID`, is a name, under which [blank voters found a cluster](containers.md#founding).
        cluster_id: ClusterName = "cluster.id", Text("16 hexadecimal digits, or a name of up to 64 letters, digits, dots, hyphens and underscores");
        /// A secret that all nodes share, from which each makes its own certificate. It takes the place of the
        /// certificate files.
        secret: Option<Secret> = "cluster.secret", Hidden("at least 16 random characters");
        /// A file that has `cluster.secret`.
        secret_file: Option<PathBuf> = "cluster.secret.file", Text("a path");
        /// A broker holds partitions. A controller votes in the metadata quorum, or is a standby that can replace a
        /// voter.
        roles: Roles = "process.roles", Text("broker, controller, or both with a comma"), default "broker,controller";
        /// The data directory. Unlike Kafka, a node has only one. Relative paths in the file start from the file's own directory.
        data_directory: PathBuf = "log.dirs", Text("one path"), default "data";
        /// A directory for a controller's Raft log, which is otherwise in the data directory. Every change of a leader
        /// waits for a sync of that log, so a disk of its own keeps failover fast while the data disk is busy. When
        /// this setting changes, the node moves the log as it starts.
        metadata_directory: Option<PathBuf> = "metadata.log.dir", Text("one path");
        /// A file to write the process id to.
        pid_file: Option<PathBuf> = "pid.file", Text("a path");
        /// The addresses for clients. Kafka's clients use the TCP ports, and so does the native protocol's TCP transport.
        /// QUIC uses the UDP port of the main listener, for the first shard. A listener with no host is on all addresses.
        listeners: ListenerAddresses = "listeners", Text("HOST:PORT, or up to 16 of NAME://HOST:PORT with commas and different names"), default "127.0.0.1:9092";
        /// The addresses that clients and other nodes are told to use. The default is `listeners`, with the machine's name
        /// for a named listener that has no host.
        advertised: Option<ListenerAddresses> = "advertised.listeners", Text("HOST:PORT, or NAME://HOST:PORT with commas and different names");
        /// The security protocol of each named listener. A listener that is named after its protocol needs no entry.
        protocols: Option<ProtocolMap> = "listener.security.protocol.map", Text("NAME:PROTOCOL with commas, where PROTOCOL is PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL");
        /// The main listener, which other nodes use. The default is `PLAINTEXT` if there is such a listener, or else the
        /// first.
        main_listener: Option<ListenerName> = "inter.broker.listener.name", Text("a listener's name");
        /// The listeners that are the controller's, and not for clients. The controller always uses QUIC with the nodes'
        /// certificates, whatever their protocol is.
        controller_listeners: Option<List<ListenerName>> = "controller.listener.names", Text("names, separated by commas");
        /// The address of the dashboard, `/health`, `/ready` and `/metrics`. The default is loopback, with the main
        /// listener's port plus 10.
        http_listener: Option<Address> = "http.listener", Text("HOST:PORT");
        /// The controllers to contact first. The node learns the current voters from them. A node with the controller
        /// role must be listed, and listens on the port given for it here.
        voters: Vec<Voter> = "controller.quorum.voters", Text("ID@HOST:PORT, separated by commas");
        /// The number of threads that hold partitions. The default is the number of cores that the process may use, but at most
        /// one for each 256 MiB of its cgroup's memory.
        shards: Option<usize> = "num.shards", Number(1, 256);
        /// The UDP port of the second shard. Further shards use the ports after it. The default is the main
        /// listener's port plus 100.
        shard_port: Option<u16> = "shard.port.base", Number(1, 65_535);
        /// How this node's followers fetch from their leaders. `tcp` takes less CPU on a network with small packets, and is
        /// used from feature level 2. Every node serves both, so nodes can be changed one at a time.
        replication_transport: ReplicationTransport = "replication.transport", Text("quic or tcp"), default "quic";
        /// This node's rack. The replicas of a partition are spread across racks.
        rack: Option<String> = "broker.rack", Text("a name of up to 255 bytes");
        /// The certificate of the cluster's certificate authority, in PEM.
        authority: PathBuf = "ssl.ca.location", Text("a path"), default "ca.pem";
        /// This node's certificate, in PEM. A running node reloads changed certificate files within two seconds.
        certificate: PathBuf = "ssl.certificate.location", Text("a path"), default "node.pem";
        /// This node's private key, in PEM.
        key: PathBuf = "ssl.key.location", Text("a path"), default "node.key";
        /// Further host names and addresses for this node's certificate, such as a load balancer's. `abreast init` and
        /// `abreast certs renew` read this setting.
        certificate_names: Option<List<String>> = "ssl.certificate.names", Text("names, separated by commas");
        /// The revocation lists (CRLs) of any of the CAs, in PEM. The default is `crl.pem` beside `ssl.ca.location`, if that
        /// file exists.
        revocations: Option<PathBuf> = "ssl.crl.location", Text("a path");
        /// Whether ACLs are enforced. On HTTP, and on a listener with no name, it also makes clients log in and turns on
        /// `ssl.enable`.
        authentication: bool = "authentication.enable", Boolean, default "false";
        /// Whether HTTP, and Kafka's protocol on a listener with no name, use TLS. The native protocol always does.
        tls: bool = "ssl.enable", Boolean, default "false";
        /// Users who may do anything, whatever the ACLs say.
        super_users: Option<Users> = "super.users", Text("User:NAME, separated by semicolons");
        /// Whether every user may do anything to a resource that has no ACL at all. Otherwise only super users may.
        allow_without_acl: bool = "allow.everyone.if.no.acl.found", Boolean, default "false";
        /// For HTTP and a listener with no name. Without authentication, they are on an address other than loopback only
        /// if this is set. With authentication, this lets clients that do not log in act as the user `ANONYMOUS`.
        allow_anonymous: bool = "allow.anonymous", Boolean, default "false";
        /// The maximum number of TCP connections from clients. It is capped at half the process's limit on open
        /// files.
        max_connections: usize = "max.connections", Number(1, MAX_INT), default "2147483647";
        /// The maximum number of client connections from one IP address, over all protocols together.
        max_connections_per_address: usize = "max.connections.per.ip", Number(1, MAX_INT), default "10000";
        /// The format of the node's own log on standard error. `json` writes one object per line.
        log_format: LogFormat = "logging.format", Text("text or json"), default "text";
        /// The maximum size of a request from a Kafka client. A larger request closes the connection.
        max_request_bytes: usize = "socket.request.max.bytes", Number(1024, MAX_INT), default "104857600";
        /// Memory for the requests and responses of Kafka clients, divided among the shards. Half is for Produce requests.
        /// When it runs low, the node closes connections that hold some of it and are slow to send or to read. The default
        /// is 32 MiB for each shard, and at least 128 MiB.
        kafka_memory_bytes: Option<usize> = "kafka.memory.bytes", Number(1_048_576, MAX_LONG);
        /// Whether to use io_uring where the kernel allows it. Otherwise disk I/O goes through blocking threads.
        io_uring: bool = "io.uring.enable", Boolean, default "true";
        /// The most kernel threads that io_uring may start, divided among the shards. The default is 16 for each shard and at
        /// least 256, but at most a quarter of the cgroup's limit on processes.
        io_workers: Option<usize> = "io.uring.max.workers", Number(1, 65_536);
        /// Memory for the newest batches of the partitions that this node leads, divided among the shards. The default is
        /// 8 MiB for each shard, and at least 32 MiB.
        tail_cache_bytes: Option<usize> = "log.tail.cache.bytes", Number(0, MAX_LONG);
        /// Whether followers write large appends with direct I/O. This saves CPU, but their acks then wait for the
        /// disk. Turn it off if a write to the disk takes more than a few milliseconds.
        direct_writes: bool = "log.direct.writes.enable", Boolean, default "true";
        /// Memory for the keys that one pass of compaction tracks, divided among the shards. With less memory,
        /// compacting a log takes more passes. The default is 16 MiB for each shard, and at least 128 MiB.
        cleaner_memory_bytes: Option<usize> = "log.cleaner.dedupe.buffer.size", Number(65_536, MAX_LONG);
        /// The voters elect a new controller when a majority of them have heard nothing from its node for one and a
        /// half times this long, or sooner if its port is closed. If the node still sends heartbeats and its Raft does
        /// not answer, they wait three to four times this long.
        election_timeout: Duration = "controller.quorum.election.timeout.ms", Number(50, 60_000), default "300";
    }
}

settings! {
    /// The settings of one listener. Each is a node setting for all listeners, and can be set for one listener too.
    ListenerSettings {
        /// The certificate that Kafka's clients are shown, followed by its intermediates. The default is the node's own.
        keystore: Option<PathBuf> = "ssl.keystore.location", Text("a path");
        /// The private key of that certificate, if it is not in the same file.
        keystore_key: Option<PathBuf> = "ssl.keystore.key.location", Text("a path");
        /// The format of the keystore. The default is PKCS12 if it has a password, and otherwise PEM.
        keystore_format: Option<StoreFormat> = "ssl.keystore.type", Text("PEM, PKCS12, or JKS for a file in PKCS #12");
        /// The password of the keystore and of its key.
        keystore_password: Option<Secret> = "ssl.keystore.password", Hidden("a password");
        /// The CAs whose client certificates are accepted on Kafka's protocol. The default is the cluster's CA.
        truststore: Option<PathBuf> = "ssl.truststore.location", Text("a path");
        /// The format of the truststore. The default is PKCS12 if it has a password, and otherwise PEM.
        truststore_format: Option<StoreFormat> = "ssl.truststore.type", Text("PEM, PKCS12, or JKS for a file in PKCS #12");
        /// The password of the truststore.
        truststore_password: Option<Secret> = "ssl.truststore.password", Hidden("a password");
        /// Whether Kafka's clients show a certificate. The default is `none` for a named listener, and otherwise
        /// `requested`.
        client_auth: Option<ClientAuth> = "ssl.client.auth", Text("none, requested or required");
        /// The versions of TLS for Kafka's clients.
        tls_versions: TlsVersions = "ssl.enabled.protocols", Text("TLSv1.2, TLSv1.3, or both with a comma"), default "TLSv1.2,TLSv1.3";
        /// How the subject of a Kafka client's certificate becomes its user. Without rules, the user is the whole subject if
        /// `ssl.truststore.location` is set, and otherwise the common name.
        principal_rules: Option<PrincipalRules> = "ssl.principal.mapping.rules", Text("RULE:PATTERN/REPLACEMENT/ with an optional L or U, or DEFAULT, separated by commas");
        /// The ways to log in. A listener with no name offers PLAIN and OAUTHBEARER only with TLS or on loopback.
        mechanisms: List<SaslMechanism> = "sasl.enabled.mechanisms", Text("SCRAM-SHA-256, SCRAM-SHA-512, PLAIN or OAUTHBEARER, separated by commas"), default "SCRAM-SHA-256,SCRAM-SHA-512,PLAIN";
        /// Users who may log in with PLAIN, besides those of `abreast users set`.
        jaas_users: Option<JaasUsers> = "sasl.jaas.config", Hidden("a PlainLoginModule with options such as user_NAME=\"PASSWORD\", and no backslash");
        /// A Kafka client must log in again on its open connection after this long. 0 sets no limit. A login with a token
        /// also ends when the token expires.
        max_session: Duration = "connections.max.reauth.ms", Number(0, MAX_LONG), default "0";
        /// The issuer's public keys, as a JWKS.
        jwks: Option<KeySource> = "sasl.oauthbearer.jwks.endpoint.url", Text("an https or http URL, or file: and an absolute path");
        /// The keys are read again when they are this old, and also when a token names an unknown key.
        jwks_refresh: Duration = "sasl.oauthbearer.jwks.endpoint.refresh.ms", Number(1, MAX_LONG), default "3600000";
        /// The `iss` that a token must have.
        issuer: Option<String> = "sasl.oauthbearer.expected.issuer", Text("a name of up to 255 bytes");
        /// A token's `aud` must have one of these.
        audiences: Option<List<String>> = "sasl.oauthbearer.expected.audience", Text("names, separated by commas");
        /// The claim of a token that names its user.
        user_claim: String = "sasl.oauthbearer.sub.claim.name", Text("a name of up to 255 bytes"), default "sub";
        /// How far the issuer's clock may differ from the node's.
        clock_skew_seconds: u64 = "sasl.oauthbearer.clock.skew.seconds", Number(0, 86_400), default "30";
    }
}

settings! {
    /// The settings that apply to the whole cluster. The controller stores them.
    ClusterSettings {
        /// The number of partitions of a topic that is created without a partition count.
        partitions: u32 = "num.partitions", Number(1, 10_000), default "1";
        /// The replication factor of a topic that is created without a replication factor.
        replication_factor: u32 = "default.replication.factor", Number(1, 32), default "1";
        /// Whether a topic that does not exist is created when a Kafka client requests automatic creation.
        auto_create_topics: bool = "auto.create.topics.enable", Boolean, default "true";
        /// Whether topics can be deleted.
        delete_topics: bool = "delete.topic.enable", Boolean, default "true", since level 2;
        /// A connection from a Kafka client is closed after this long without a request.
        connection_idle_timeout: Duration = "connections.max.idle.ms", Number(100, MAX_INT), default "600000";
        /// How often a node sends a heartbeat to the controller.
        heartbeat_interval: Duration = "broker.heartbeat.interval.ms", Number(10, 60_000), default "100";
        /// A node that sends no heartbeat for this long is fenced: it leaves every ISR and leads no partition. If a
        /// majority of the voters miss its heartbeats, it is fenced up to three heartbeat intervals sooner, but after no
        /// fewer than four. The timeout must be at least twice the heartbeat interval.
        session_timeout: Duration = "broker.session.timeout.ms", Number(100, DAY_MILLIS), default "700";
        /// A follower leaves the ISR if it has not caught up, or has sent nothing to the leader, for this long.
        lag_timeout: Duration = "replica.lag.time.max.ms", Number(100, MAX_INT), default "30000";
        /// Whether leadership returns to each partition's first replica once that replica is in sync.
        rebalance_leaders: bool = "auto.leader.rebalance.enable", Boolean, default "true";
        /// How often leadership is returned to the first replicas, if `auto.leader.rebalance.enable` is on.
        rebalance_interval_seconds: u64 = "leader.imbalance.check.interval.seconds", Number(1, MAX_INT), default "300";
        /// The bytes per second that a node may send to replicas that a move is adding. It can also be set for one
        /// node.
        move_send_rate: u64 = "leader.replication.throttled.rate", Number(1, MAX_LONG), default "50000000";
        /// The bytes per second that a node may receive for replicas that a move is adding. It can also be set for one
        /// node.
        move_receive_rate: u64 = "follower.replication.throttled.rate", Number(1, MAX_LONG), default "50000000";
        /// How often each node scrubs its logs, which means reading them all to check for damage. The first scrub
        /// begins within ten minutes of the node's start. -1 turns scrubbing off.
        scrub_interval: Option<Duration> = "log.scrub.interval.ms", NumberOrNone(100, MAX_LONG), default "86400000";
        /// How fast a node reads its logs during a scrub.
        scrub_rate: u64 = "log.scrub.bytes.per.second", Number(65_536, MAX_LONG), default "8388608";
        /// How often retention is applied.
        retention_interval: Duration = "log.retention.check.interval.ms", Number(100, MAX_INT), default "300000";
        /// How often each node looks for logs to compact.
        cleaner_interval: Duration = "log.cleaner.backoff.ms", Number(10, MAX_INT), default "15000";
        /// A partition forgets an idempotent producer that has not written to it for this long, and no longer recognises
        /// that producer's retries. Keep it far above the producers' `delivery.timeout.ms`. A restart of a node starts
        /// the time again on that node.
        producer_expiry: Duration = "producer.id.expiration.ms", Number(1, MAX_INT), default "86400000", since level 2;
        /// The longest time between two checks for expired producers.
        producer_expiry_interval: Duration = "producer.id.expiration.check.interval.ms", Number(1, MAX_INT), default "600000", since level 2;
        /// The number of partitions of `__consumer_offsets`, which is created when a group is first used.
        offsets_partitions: u32 = "offsets.topic.num.partitions", Number(1, 10_000), default "50";
        /// The replication factor of `__consumer_offsets`. Groups cannot be used until the cluster has that many nodes.
        offsets_replication_factor: u32 = "offsets.topic.replication.factor", Number(1, 32), default "3";
        /// The `segment.bytes` of `__consumer_offsets`.
        offsets_segment_bytes: u64 = "offsets.topic.segment.bytes", Number(16_384, MAX_INT), default "104857600";
        /// A group's committed offsets are forgotten once it has had no members, and no commits, for this long.
        offsets_retention_minutes: u64 = "offsets.retention.minutes", Number(1, MAX_INT), default "10080";
        /// The maximum size of the metadata that a consumer may commit with an offset.
        offset_metadata_bytes: usize = "offset.metadata.max.bytes", Number(0, 32_767), default "4096";
        /// How long an empty group waits for further members before its first assignment.
        initial_rebalance_delay: Duration = "group.initial.rebalance.delay.ms", Number(0, MAX_INT), default "3000";
        /// The shortest session timeout that a group's member may ask for.
        min_group_session_timeout: Duration = "group.min.session.timeout.ms", Number(1, MAX_INT), default "6000";
        /// The longest session timeout that a group's member may ask for.
        max_group_session_timeout: Duration = "group.max.session.timeout.ms", Number(1, MAX_INT), default "1800000";
        /// The most members that a group of the classic protocol may have. A value above 10,000 counts as 10,000. A lower
        /// value removes no member that has already joined.
        max_group_size: usize = "group.max.size", Number(1, MAX_INT), default "2147483647", since level 2;
        /// The same for a group of the consumer protocol.
        max_consumer_group_size: usize = "group.consumer.max.size", Number(1, MAX_INT), default "2147483647", since level 2;
        /// The least `consumer.session.timeout.ms` that one group may be given.
        min_consumer_session_timeout: Duration = "group.consumer.min.session.timeout.ms", Number(1, MAX_INT), default "45000", since level 2;
        /// The greatest `consumer.session.timeout.ms` that one group may be given.
        max_consumer_session_timeout: Duration = "group.consumer.max.session.timeout.ms", Number(1, MAX_INT), default "60000", since level 2;
        /// The least `consumer.heartbeat.interval.ms` that one group may be given.
        min_consumer_heartbeat_interval: Duration = "group.consumer.min.heartbeat.interval.ms", Number(1, MAX_INT), default "5000", since level 2;
        /// The greatest `consumer.heartbeat.interval.ms` that one group may be given.
        max_consumer_heartbeat_interval: Duration = "group.consumer.max.heartbeat.interval.ms", Number(1, MAX_INT), default "15000", since level 2;
        /// In which directions a group with members may change between the classic protocol and the consumer protocol.
        group_migration: MigrationPolicy = "group.consumer.migration.policy", Text("bidirectional, upgrade, downgrade or disabled"), default "bidirectional", since level 2;
        /// The number of partitions of `__transaction_state`, which is created when a transactional id is first used.
        transactions_partitions: u32 = "transaction.state.log.num.partitions", Number(1, 10_000), default "50", since level 2;
        /// The replication factor of `__transaction_state`. By default it is `offsets.topic.replication.factor`.
        /// Transactions cannot be used until the cluster has that many nodes.
        transactions_replication_factor: Option<u32> = "transaction.state.log.replication.factor", Number(1, 32), since level 2;
        /// The `min.insync.replicas` of `__transaction_state`. It is capped at that topic's replication factor.
        transactions_min_in_sync: u32 = "transaction.state.log.min.isr", Number(1, 32), default "2", since level 2;
        /// The `segment.bytes` of `__transaction_state`.
        transactions_segment_bytes: u64 = "transaction.state.log.segment.bytes", Number(16_384, MAX_INT), default "104857600", since level 2;
        /// The longest timeout that a producer may ask for its transactions.
        max_transaction_timeout: Duration = "transaction.max.timeout.ms", Number(1, MAX_INT), default "900000", since level 2;
        /// A transactional id that has had no transaction for this long is forgotten. A change of this setting can take an
        /// hour to reach every id.
        transactional_id_expiry: Duration = "transactional.id.expiration.ms", Number(1, MAX_INT), default "604800000", since level 2;
    }
}

settings! {
    /// The settings of one group, for its members with `group.protocol=consumer`. Each falls back to a cluster-wide default.
    GroupSettings {
        /// A member that sends no heartbeat for this long is removed from its group.
        session_timeout: Duration = "consumer.session.timeout.ms" or "group.consumer.session.timeout.ms", Number(1, MAX_INT), default "45000", since level 2;
        /// How often members send heartbeats. A member learns of a new assignment in its next heartbeat.
        heartbeat_interval: Duration = "consumer.heartbeat.interval.ms" or "group.consumer.heartbeat.interval.ms", Number(1, MAX_INT), default "5000", since level 2;
        /// The shortest time between two assignments of a group.
        assignment_interval: Duration = "consumer.assignment.interval.ms" or "group.consumer.assignment.interval.ms", Number(0, 15_000), default "1000", since level 2;
    }
}

settings! {
    /// The settings of one topic. Each falls back to a cluster-wide default.
    TopicSettings {
        /// With fewer replicas in sync, `acks=all` writes fail and the high watermark does not advance. A topic's value
        /// cannot exceed its replication factor. The cluster's value is capped at each topic's replication factor.
        min_in_sync: u32 = "min.insync.replicas", Number(1, MAX_INT), default "1";
        /// Whether a replica that may lack committed records can become leader when no replica with all of them is
        /// alive.
        unclean_election: bool = "unclean.leader.election.enable", Boolean, default "false";
        /// A follower leaves the ISR if it is the only replica that holds back the high watermark for this long,
        /// provided that at least two replicas and `min.insync.replicas` remain. If load slows the other replicas too,
        /// the follower is given up to two seconds. -1 turns this off, and also turns off the pacing of producers and
        /// the hand-over of leadership by a leader in trouble.
        stall_timeout: Option<Duration> = "replica.stall.time.max.ms", NumberOrNone(10, MAX_INT), default "250";
        /// The log is synced once this many records are unsynced. With 1, a record is on disk on every in-sync replica
        /// before it is acked.
        flush_records: u64 = "flush.messages" or "log.flush.interval.messages", Number(1, MAX_LONG), default "9223372036854775807";
        /// Records are synced this long after they are written. A value above one second counts as one second.
        flush_interval: Duration = "flush.ms" or "log.flush.interval.ms", Number(0, MAX_LONG), default "9223372036854775807";
        /// The largest batch that is accepted, after compression.
        max_batch_bytes: usize = "max.message.bytes" or "message.max.bytes", Number(0, 33_554_432), default "1048588";
        /// Whether records keep the producer's timestamp, or are given the leader's time.
        timestamp_type: TimestampType = "message.timestamp.type" or "log.message.timestamp.type", Text("CreateTime or LogAppendTime"), default "CreateTime";
        /// A record with a timestamp further in the future than this is refused, because it would delay retention.
        max_timestamp_ahead: Duration = "message.timestamp.after.max.ms" or "log.message.timestamp.after.max.ms", Number(0, MAX_LONG), default "3600000";
        /// A record with a timestamp further in the past than this is refused.
        max_timestamp_behind: Duration = "message.timestamp.before.max.ms" or "log.message.timestamp.before.max.ms", Number(0, MAX_LONG), default "9223372036854775807", since level 2;
        /// The largest record that is accepted in a compressed batch, before compression.
        max_decompressed_record_bytes: usize = "max.decompressed.message.bytes", Number(1, 2_147_483_639), default "2147483639", since level 2;
        /// With `producer`, batches are stored as they arrive. With any other value, which needs feature level 2, the
        /// leader compresses a batch again if the producer has used another codec.
        compression: CompressionType = "compression.type", Text("producer, uncompressed, gzip, snappy, lz4 or zstd"), default "producer";
        /// The level at which the leader compresses with gzip. -1 means 6.
        gzip_level: Option<u32> = "compression.gzip.level", NumberOrNone(1, 9), default "-1", since level 2;
        /// The level at which the leader compresses with LZ4. As in Kafka, 9 chooses the fast compressor, and every other
        /// level chooses the slow one.
        lz4_level: u32 = "compression.lz4.level", Number(1, 17), default "9", since level 2;
        /// The level at which the leader compresses with zstd.
        zstd_level: i32 = "compression.zstd.level", Number(-131_072, 22), default "3", since level 2;
        /// How old records are removed. `delete` applies retention, and `compact` keeps the latest record of each key.
        /// An empty list, which needs feature level 2, keeps all records.
        cleanup: Cleanup = "cleanup.policy" or "log.cleanup.policy", Text("delete, compact, both with a comma, or nothing"), default "delete";
        /// How long a tombstone is kept after compaction first reaches it. A tombstone is a record with no value, which
        /// deletes its key.
        tombstone_retention: Duration = "delete.retention.ms" or "log.cleaner.delete.retention.ms", Number(0, MAX_LONG), default "86400000";
        /// Compaction leaves records alone until they are this old.
        min_compaction_lag: Duration = "min.compaction.lag.ms" or "log.cleaner.min.compaction.lag.ms", Number(0, MAX_LONG), default "0";
        /// A log with an uncompacted record this old is compacted, whatever `min.cleanable.dirty.ratio` says.
        max_compaction_lag: Duration = "max.compaction.lag.ms" or "log.cleaner.max.compaction.lag.ms", Number(1, MAX_LONG), default "9223372036854775807";
        /// A log is compacted once this share of it is uncompacted.
        dirty_ratio: Ratio = "min.cleanable.dirty.ratio" or "log.cleaner.min.cleanable.ratio", Text("a number from 0 to 1"), default "0.5";
        /// A segment is deleted once its newest record is this old. If none of its records has a timestamp, its last write counts. -1 sets no limit.
        retention_age: Option<Duration> = "retention.ms" or "log.retention.ms", NumberOrNone(0, MAX_LONG), default "604800000";
        /// The oldest segment is deleted if the partition would still hold this many bytes without it. -1 sets no
        /// limit.
        retention_bytes: Option<u64> = "retention.bytes" or "log.retention.bytes", NumberOrNone(0, MAX_LONG), default "-1";
        /// A new segment is started when the active segment reaches this size.
        segment_bytes: u64 = "segment.bytes" or "log.segment.bytes", Number(16_384, MAX_INT), default "1073741824";
        /// A new segment is started once the active segment is this old.
        segment_age: Duration = "segment.ms" or "log.roll.ms", Number(1, MAX_LONG), default "604800000";
        /// Each segment ends a random time of up to this long before `segment.ms`, so that partitions do not all start new
        /// segments at once.
        segment_jitter: Duration = "segment.jitter.ms" or "log.roll.jitter.ms", Number(0, MAX_LONG), default "0", since level 2;
        /// The minimum number of log bytes between two entries of a segment's index.
        index_interval_bytes: u64 = "index.interval.bytes" or "log.index.interval.bytes", Number(0, 16_777_216), default "4096";
        /// Has no effect. The replicas that a move is adding are always throttled, and no others are.
        throttled_leaders: Option<ReplicaList> = "leader.replication.throttled.replicas", Text("PARTITION:NODE, separated by commas, or *"), default "";
        /// Has no effect, like `leader.replication.throttled.replicas`.
        throttled_followers: Option<ReplicaList> = "follower.replication.throttled.replicas", Text("PARTITION:NODE, separated by commas, or *"), default "";
        /// Has no effect. A segment's index grows as it needs to.
        index_bytes: u64 = "segment.index.bytes" or "log.index.size.max.bytes", Number(4, MAX_INT), default "10485760", since level 2;
        /// Has no effect. A segment's file is deleted at once, and reads that have begun still finish.
        file_delete_delay: Duration = "file.delete.delay.ms" or "log.segment.delete.delay.ms", Number(0, MAX_LONG), default "60000", since level 2;
        /// Has no effect. Disk space is always preallocated, in steps.
        preallocate: bool = "preallocate" or "log.preallocate", Boolean, default "false", since level 2;
        /// Has no effect, because there are no share groups.
        dead_letter_queue: bool = "errors.deadletterqueue.group.enable", Boolean, default "false", since level 2;
        /// Tiered storage cannot be turned on.
        remote_storage: Disabled = "remote.storage.enable", Text("only false, because Abreast has no tiered storage"), default "false", since level 2;
        /// Has no effect without tiered storage.
        local_retention_millis: i64 = "local.retention.ms" or "log.local.retention.ms", Number(-2, MAX_LONG), default "-2", since level 2;
        /// Has no effect without tiered storage.
        local_retention_bytes: i64 = "local.retention.bytes" or "log.local.retention.bytes", Number(-2, MAX_LONG), default "-2", since level 2;
        /// Has no effect without tiered storage.
        remote_copy_lag_millis: i64 = "remote.copy.lag.ms" or "log.remote.copy.lag.ms", Number(-1, MAX_LONG), default "0", since level 2;
        /// Has no effect without tiered storage.
        remote_copy_lag_bytes: i64 = "remote.copy.lag.bytes" or "log.remote.copy.lag.bytes", Number(-1, MAX_LONG), default "-1", since level 2;
        /// Has no effect without tiered storage.
        remote_copy_disabled: bool = "remote.log.copy.disable", Boolean, default "false", since level 2;
        /// Has no effect without tiered storage.
        remote_delete_on_disable: bool = "remote.log.delete.on.disable", Boolean, default "false", since level 2;
    }
}

settings! {
    /// The quotas of one user, client id or address. Each node applies them to its own clients.
    QuotaSettings {
        /// For a user or a client id: the bytes per second that it may write to one node.
        produce_rate: Option<u64> = "producer_byte_rate", Number(1, MAX_LONG), since level 2;
        /// For a user or a client id: the bytes per second that it may read from one node.
        fetch_rate: Option<u64> = "consumer_byte_rate", Number(1, MAX_LONG), since level 2;
        /// For a user or a client id: the time that one node may spend on its connections, in percent of one thread.
        request_share: Option<Percentage> = "request_percentage", Text("a number above 0"), since level 2;
        /// For an IP address: the connections per second that it may open to one node.
        connection_rate: Option<u32> = "connection_creation_rate", Number(1, MAX_INT), since level 2;
    }
}

impl NodeSettings {
    /// Whether HTTP and a listener with no name use TLS.
    pub fn uses_tls(&self) -> bool {
        self.tls || self.authentication
    }

    /// Where this node's controller listens, if it has that role.
    pub fn controller_address(&self) -> Option<&Address> {
        self.voters.iter().find(|voter| voter.node == self.node_id).map(|voter| &voter.address)
    }

    pub fn http_address(&self) -> Address {
        self.http_listener.clone().unwrap_or_else(|| {
            let host = if self.listener().is_loopback() { self.listener().host.clone() } else { "127.0.0.1".into() };
            Address { host, port: self.listener().port.saturating_add(10) }
        })
    }

    pub fn dashboard_url(&self) -> String {
        let address = self.http_address();
        let address = if address.is_unspecified() { self.public_address().with_port(address.port) } else { address };
        format!("{}://{address}/", if self.uses_tls() { "https" } else { "http" })
    }
}

impl ClusterSettings {
    /// The cluster settings that can also be set for a single node while it runs.
    pub const PER_NODE: [&str; 2] = ["leader.replication.throttled.rate", "follower.replication.throttled.rate"];

    /// The first layer that sets a value wins.
    pub fn resolve(layers: &[&Overrides]) -> ClusterSettings {
        ClusterSettings::read(layers).expect("every cluster setting has a default")
    }

    /// Checks that the values in force, which come from these layers, suit each other.
    pub fn check(layers: &[&Overrides]) -> Result<(), ConfigError> {
        let cluster = ClusterSettings::resolve(layers);
        if cluster.session_timeout >= 2 * cluster.heartbeat_interval {
            return GroupSettings::resolve(layers).check(&Overrides::new(), &cluster);
        }
        Err(ConfigError::Conflict(format!(
            "broker.session.timeout.ms ({}) must be at least twice broker.heartbeat.interval.ms ({})",
            cluster.session_timeout.as_millis(),
            cluster.heartbeat_interval.as_millis(),
        )))
    }
}

impl GroupSettings {
    /// The first layer that sets a value wins.
    pub fn resolve(layers: &[&Overrides]) -> GroupSettings {
        GroupSettings::read(layers).expect("every group setting has a default")
    }

    /// Checks the values in force. Those that the group has as its `own` must be within the cluster's limits.
    pub fn check(&self, own: &Overrides, cluster: &ClusterSettings) -> Result<(), ConfigError> {
        let sessions = cluster.min_consumer_session_timeout..=cluster.max_consumer_session_timeout;
        let heartbeats = cluster.min_consumer_heartbeat_interval..=cluster.max_consumer_heartbeat_interval;
        let limited = [
            ("session.timeout.ms", self.session_timeout, sessions),
            ("heartbeat.interval.ms", self.heartbeat_interval, heartbeats),
        ];
        for (name, value, allowed) in limited {
            if own.contains_key(&format!("consumer.{name}")) && !allowed.contains(&value) {
                return Err(ConfigError::Conflict(format!(
                    "consumer.{name} must be from group.consumer.min.{name} ({}) to group.consumer.max.{name} ({})",
                    allowed.start().as_millis(),
                    allowed.end().as_millis(),
                )));
            }
        }
        if self.heartbeat_interval < self.session_timeout {
            return Ok(());
        }
        Err(ConfigError::Conflict(format!(
            "consumer.session.timeout.ms ({}) must be greater than consumer.heartbeat.interval.ms ({})",
            self.session_timeout.as_millis(),
            self.heartbeat_interval.as_millis(),
        )))
    }
}

impl QuotaSettings {
    pub fn resolve(overrides: &Overrides) -> QuotaSettings {
        QuotaSettings::read(&[overrides]).expect("every quota is optional")
    }
}

impl TopicSettings {
    /// The codec that `compression.type` forces, if any. This parses no other setting, so it is cheap enough for each batch.
    pub fn forced_codec(layers: &[&Overrides]) -> Option<Compression> {
        layers.iter().find_map(|layer| layer.get("compression.type")).and_then(|text| CompressionType::parse(text)?.0)
    }

    /// The first layer that sets a value wins.
    pub fn resolve(layers: &[&Overrides]) -> TopicSettings {
        TopicSettings::read(layers).expect("every topic setting has a default")
    }
}
