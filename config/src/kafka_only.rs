//! The settings of Kafka's brokers that Abreast lacks.
//!
//! A node's file may have them, so that a file from Kafka works as it is. But a value is taken only if Abreast keeps its
//! promise, or if it is about Kafka's own inner workings.

/// A name that ends in `*` stands for all names that start with the rest.
const WITHOUT_EFFECT: &[&str] = &[
    // Threads, queues, buffers and caches.
    "background.threads",
    "num.io.threads",
    "num.network.threads",
    "num.recovery.threads.per.data.dir",
    "num.replica.*",
    "queued.max.*",
    "socket.connection.setup.*",
    "socket.listen.backlog.size",
    "socket.receive.buffer.bytes",
    "socket.send.buffer.bytes",
    "delete.records.purgatory.*",
    "fetch.purgatory.*",
    "producer.purgatory.*",
    "fetch.max.bytes",
    "max.incremental.fetch.session.cache.slots",
    "max.request.partition.size.limit",
    "group.coordinator.append.linger.ms",
    "group.coordinator.background.threads",
    "group.coordinator.cached.buffer.max.bytes",
    "group.coordinator.threads",
    "group.consumer.max.assignment.interval.ms",
    "group.consumer.min.assignment.interval.ms",
    "log.cleaner.io.*",
    "log.cleaner.threads",
    "offsets.load.buffer.size",
    "offsets.topic.compression.codec",
    "transaction.state.log.load.buffer.size",
    // Timers and retries between brokers.
    "add.partitions.to.txn.retry.*",
    "connection.failed.authentication.delay.ms",
    "controlled.shutdown.*",
    "controller.quorum.append.*",
    "controller.quorum.election.backoff.max.ms",
    "controller.quorum.fetch.*",
    "controller.quorum.request.timeout.ms",
    "controller.quorum.retry.backoff.ms",
    "controller.socket.timeout.ms",
    "early.start.listeners",
    "initial.broker.registration.timeout.ms",
    "log.dir.failure.timeout.ms",
    "log.flush.offset.checkpoint.interval.ms",
    "log.flush.scheduler.interval.ms",
    "log.flush.start.offset.checkpoint.interval.ms",
    "metadata.log.max.*",
    "metadata.log.segment.*",
    "metadata.max.*",
    "offsets.commit.timeout.ms",
    "offsets.retention.check.interval.ms",
    "replica.fetch.*",
    "replica.high.watermark.checkpoint.interval.ms",
    "replica.socket.*",
    "request.timeout.ms",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms",
    "transaction.remove.expired.transaction.cleanup.interval.ms",
    // Metrics, and the windows in which quotas are measured.
    "alter.log.dirs.replication.quota.window.*",
    "controller.quota.window.*",
    "kafka.metrics.*",
    "metric.reporters",
    "metrics.*",
    "quota.window.*",
    "replication.quota.window.*",
    "telemetry.max.bytes",
    // Features that no client can use here.
    "delegation.token.expiry.*",
    "delegation.token.max.lifetime.ms",
    "errors.deadletterqueue.*",
    "follower.fetch.last.tiered.offset.enable",
    "group.share.*",
    "group.streams.*",
    "remote.fetch.*",
    "remote.list.*",
    "remote.log.*",
    "sasl.kerberos.*",
    "share.*",
    // How one broker logs in to another. Nodes always use their certificates.
    "inter.broker.protocol.version",
    "sasl.client.callback.handler.class",
    "sasl.login.*",
    "sasl.mechanism.controller.protocol",
    "sasl.mechanism.inter.broker.protocol",
    "sasl.oauthbearer.assertion.*",
    "sasl.oauthbearer.client.credentials.*",
    "sasl.oauthbearer.jwt.retriever.class",
    "sasl.oauthbearer.scope",
    "sasl.oauthbearer.token.endpoint.url",
    "ssl.endpoint.identification.algorithm",
    // Java's security libraries.
    "sasl.oauthbearer.jwks.endpoint.retry.*",
    "sasl.oauthbearer.scope.claim.name",
    "sasl.server.max.receive.size",
    "security.providers",
    "ssl.allow.*",
    "ssl.key.password",
    "ssl.keymanager.algorithm",
    "ssl.protocol",
    "ssl.provider",
    "ssl.secure.random.implementation",
    "ssl.trustmanager.algorithm",
];

const NO_PLUGINS: &str = "Abreast cannot load Java classes";
const ONLY_FILES: &str = "Abreast reads certificates and keys only from files";

/// Each setting, the ends of the values that mean what Abreast does anyway, and why any other value is refused.
const FIXED: &[(&str, &[&str], &str)] = &[
    ("alter.config.policy.class.name", &[], NO_PLUGINS),
    ("client.quota.callback.class", &[], NO_PLUGINS),
    ("config.providers*", &[], NO_PLUGINS),
    ("create.topic.policy.class.name", &[], NO_PLUGINS),
    ("principal.builder.class", &[".DefaultKafkaPrincipalBuilder"], NO_PLUGINS),
    ("replica.selector.class", &[".RackAwareReplicaSelector"], NO_PLUGINS),
    ("sasl.oauthbearer.jwt.validator.class", &[".DefaultJwtValidator", ".BrokerJwtValidator"], NO_PLUGINS),
    ("sasl.server.callback.handler.class", &[".OAuthBearerValidatorCallbackHandler"], NO_PLUGINS),
    ("ssl.engine.factory.class", &[], NO_PLUGINS),
    ("sasl.oauthbearer.allow.unverified.*", &["false"], "a token's issuer and audience are always checked"),
    ("ssl.cipher.suites", &[], "the ciphers cannot be chosen; all of them have forward secrecy and AEAD"),
    ("ssl.keystore.certificate.chain", &[], ONLY_FILES),
    ("ssl.keystore.key", &[], ONLY_FILES),
    ("ssl.truststore.certificates", &[], ONLY_FILES),
    ("controller.quorum.auto.join.enable", &["false"], "voters are changed with `abreast cluster set-voters`"),
    ("cordoned.log.dirs", &[], "a node is emptied with `abreast cluster drain`"),
    ("delegation.token.secret.key", &[], "Abreast has no delegation tokens"),
    ("group.consumer.assignors", &["uniform,range"], "the assignors are uniform and range"),
    (
        "group.coordinator.rebalance.protocols",
        &["classic,consumer", "classic,consumer,streams", "classic,consumer,share"],
        "both group protocols are always on",
    ),
    ("log.cleaner.enable", &["true"], "compaction cannot be turned off"),
    (
        "max.connection.creation.rate",
        &["2147483647"],
        "limit new connections with `abreast quotas alter --ip-defaults`",
    ),
    ("max.connections.per.ip.overrides", &[], "max.connections.per.ip is the same for all addresses"),
    ("remote.log.storage.system.enable", &["false"], "Abreast has no tiered storage"),
    ("transaction.partition.verification.enable", &["true"], "transactions are always verified"),
    ("transaction.two.phase.commit.enable", &["false"], "Abreast has no two-phase commit"),
    ("zookeeper.*", &[], "Abreast has controllers in place of ZooKeeper; give them in controller.quorum.voters"),
];

fn covers(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
}

/// `None` if this is no such setting. Otherwise whether the value can be taken, with the reason if it cannot.
pub(crate) fn check(name: &str, value: &str) -> Option<Result<(), &'static str>> {
    match FIXED.iter().find(|(pattern, ..)| covers(pattern, name)) {
        Some((_, ends, _)) if value.is_empty() || ends.iter().any(|end| value.replace(' ', "").ends_with(end)) => {
            Some(Ok(()))
        }
        Some((.., reason)) => Some(Err(reason)),
        None => WITHOUT_EFFECT.iter().any(|pattern| covers(pattern, name)).then_some(Ok(())),
    }
}
