//! The native async client for Abreast, a replicated log broker. It runs on any tokio runtime.
//!
//! ```no_run
//! use abreast_client::{Client, NewTopic, Position, Record};
//! use futures_util::TryStreamExt;
//!
//! # async fn example() -> Result<(), abreast_client::Error> {
//! let client = Client::connect("localhost:9092").await?;
//! client.admin().create_topic(NewTopic::new("orders").replication_factor(3)).await?;
//!
//! let producer = client.producer().build();
//! let delivery = producer.send("orders", Record::new("two coffees").key("table 4")).await?;
//! println!("stored at offset {:?}", delivery.await?.offset);
//!
//! let mut consumer = client.consumer("orders").start(Position::Beginning).build().await?;
//! while let Some(record) = consumer.try_next().await? {
//!     println!("{:?}", record.value);
//! }
//! # Ok(()) }
//! ```
//!
//! Every call has a deadline. Every [`Error`] says whether a failed write may still have taken effect. Dropping a value
//! never blocks.
//!
//! Some types implement rkyv's and serde's traits for the broker's own use. Those implementations are not part of this
//! API.

#![warn(missing_docs)]

mod access;
mod admin;
mod backup;
mod client;
mod cluster;
mod connections;
mod consumer;
mod coordinator;
mod description;
mod error;
mod groups;
mod health;
mod moves;
mod producer;
mod quotas;
mod streams;
mod topic;
mod transactions;
mod upgrade;
mod verify;

pub use abreast_net::ErrorCode;
pub use abreast_net::access::{Acl, Operation, Resource, ResourceKind};
pub use abreast_net::admin::NodeState;
pub use abreast_net::api::Acks;
pub use abreast_net::groups::OFFSETS_TOPIC;
pub use abreast_net::quotas::{QuotaEntity, QuotaName};
pub use abreast_net::transactions::TRANSACTIONS_TOPIC;
pub use abreast_net::transport::Transport;
pub use abreast_record::{Compression, Header, NodeId, Offset};
pub use access::User;
pub use admin::{Admin, Election, NewTopic, TopicChange};
pub use client::{Client, ClientBuilder};
pub use consumer::{
    Committer, ConsumedRecord, Consumer, ConsumerBuilder, IsolationLevel, Position, Rebalance, TopicPartition,
};
pub use description::{ClusterDescription, Event, EventPage, NodeDescription, PartitionDescription, TopicDescription};
pub use error::{Error, ErrorKind};
pub use groups::{GroupDescription, GroupMember, GroupPartition, GroupSummary};
pub use health::{Health, NodeHealth};
pub use moves::{Move, Reassignment};
pub use producer::{
    Delivered, Delivery, Partitioner, Producer, ProducerBuilder, Record, Transaction, TransactionalProducer,
    partition_for_key,
};
pub use transactions::{OpenTransaction, TransactionDescription};
pub use upgrade::{NodeVersion, Upgrade, Versions};
pub use verify::Verification;
