//! Warnings about settings that a node takes, but that may not do what the operator hopes.

use abreast_config::{CertificateSource, KeySource, Listener, ListenerName, NodeConfig, ReplicationTransport};

use crate::controller::client::ControllerHandle;

pub(super) fn warn_at_start(config: &NodeConfig) {
    if !config.without_effect.is_empty() {
        let names: Vec<_> = config.without_effect.iter().map(String::as_str).collect();
        tracing::info!("these settings of Kafka have no effect here: {}", names.join(", "));
    }
    if config.node.founds_alone()
        && matches!(config.certificates, CertificateSource::SharedSecret(_) | CertificateSource::Files)
    {
        tracing::info!(
            "this node is the only voter, so the internal topics have one replica unless offsets.topic.replication.factor is set"
        );
    }
    if std::process::id() == 1 && config.node.roles.broker && !config.own.contains_key("listeners") {
        tracing::warn!(
            "this node listens only on loopback, which a container's published port does not reach; set \
             KAFKA_ADVERTISED_LISTENERS, for example to PLAINTEXT://localhost:9092"
        );
    }
    for listener in &config.listeners {
        if matches!(&listener.settings.jwks, Some(KeySource::Url(url)) if url.starts_with("http:")) {
            tracing::warn!("the issuer's keys are read over plain HTTP, so whoever can change that traffic can log in");
        }
        let Listener { name: Some(ListenerName(name)), address, .. } = listener else { continue };
        if !address.is_loopback() && !listener.requires_login {
            let rights = if config.node.authentication { "what the user ANONYMOUS may do" } else { "anything" };
            tracing::warn!("the listener {name} needs no login, so anyone who reaches {address} may do {rights}");
        }
        if !address.is_loopback() && listener.takes_secrets_in_clear() {
            tracing::warn!("the listener {name} on {address} takes passwords or tokens with no TLS");
        }
    }
}

/// Waits until the node has registered.
pub(super) async fn warn_of_feature_level(config: &NodeConfig, controller: &ControllerHandle) {
    let mut view = controller.view.clone();
    let Ok(image) = view.wait_for(|view| view.epoch.is_some()).await.map(|view| view.image.clone()) else { return };
    if !image.level.is_first() {
        return;
    }
    if config.node.replication_transport == ReplicationTransport::Tcp {
        tracing::warn!(
            "replication.transport=tcp needs feature level 2, so this node uses QUIC until `abreast cluster upgrade` \
             is run"
        );
    }
    if config.listeners.len() > 1 {
        tracing::warn!(
            "several listeners need feature level 2, so clients can use only the main one; run `abreast cluster \
             upgrade`, and then restart this node"
        );
    }
}
